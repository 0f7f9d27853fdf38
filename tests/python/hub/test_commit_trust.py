"""A commit that is on no branch or tag is refused, by Tilewright and by the `kernels` client alike."""

import json
import shutil
from pathlib import Path

import kernels
import pytest
from huggingface_hub.errors import HfHubHTTPError

from tilewright.hub import get_kernel, has_kernel, lock

from .builds import HERE, build
from .stand_in import Response

REPO = "trusted/tiny"
REFUSAL = "is not on any published branch or tag"
PULL_REQUEST_ANSWER = 7

# The bytes that `lock` of version 0.1.0 writes.
LOCK_TEMPLATE = json.dumps([{"dependency": {"repo-id": REPO, "version": 1}, "lock": {"commit": "%s"}}], indent=2) + "\n"


def load_with_kernels_client(repo_id, *, lockfile=None, **options):
    if lockfile:
        return kernels.get_locked_kernel(repo_id, lockfile=lockfile, **options)
    return kernels.get_kernel(repo_id, **options)


@pytest.fixture(params=[get_kernel, load_with_kernels_client], ids=["tilewright", "kernels"])
def load(request):
    return request.param


@pytest.fixture(params=["ref", "hash", "abbreviated hash", "upper-case hash", "lock file"])
def select_commit(request, tmp_path):
    """Returns the arguments that select `commit`, which `ref` points to."""

    def select(commit, ref):
        (tmp_path / "kernels.lock").write_text(LOCK_TEMPLATE % commit)
        revisions = {"ref": ref, "hash": commit, "abbreviated hash": commit[:10], "upper-case hash": commit.upper()}
        if request.param == "lock file":
            return {"lockfile": tmp_path / "kernels.lock"}
        return {"revision": revisions[request.param]}

    return select


@pytest.fixture
def pull_request(hub, imports):
    """The commit of refs/pr/1."""
    hub.publish(REPO, "v1", build())
    return hub.open_pull_request(REPO, "v1", build(answer=PULL_REQUEST_ANSWER))


def make_redirection(destination, revision):
    status = f'kind = "redirect"\ndestination = "{destination}"\nrevision = "{revision}"\n'
    return {"kernel-status.toml": status.encode()}


def test_a_pull_request_needs_trust_remote_code_even_when_cached(hub, imports, pull_request, load, select_commit):
    arguments = select_commit(pull_request, "refs/pr/1")
    for trust_remote_code in (False, [REPO]):
        with pytest.raises(ValueError, match=f"{pull_request} .*{REFUSAL}"):
            load(REPO, **arguments, trust_remote_code=trust_remote_code)
    assert imports == hub.sent("HEAD") == []
    assert load(REPO, **arguments, trust_remote_code=True).answer == PULL_REQUEST_ANSWER
    with pytest.raises(ValueError, match=REFUSAL):
        load(REPO, **arguments)


def test_a_merged_pull_request_loads_from_a_later_page_of_history(hub, pull_request, load, select_commit):
    hub.page_size = 4
    hub.branches[REPO]["v1"] = pull_request
    for _ in range(2 * hub.page_size):
        hub.publish(REPO, "v1", {})
    assert load(REPO, **select_commit(pull_request, "refs/pr/1")).answer == PULL_REQUEST_ANSWER


@pytest.mark.parametrize("later_commit_count", [0, 1])
def test_a_deleted_branch_loads_only_while_it_is_tagged(hub, imports, load, later_commit_count):
    commit = hub.publish(REPO, "experiment", build())
    for _ in range(later_commit_count):
        hub.publish(REPO, "experiment", {})
    hub.tags[REPO] = {"release": hub.branches[REPO].pop("experiment")}
    assert load(REPO, revision=commit).answer == 42
    hub.tags.clear()
    with pytest.raises(ValueError, match=REFUSAL):
        load(REPO, revision=commit)


def test_a_commit_of_another_repository_is_refused(hub, pull_request, load):
    with pytest.raises(ValueError, match=REFUSAL):
        load(REPO, revision=hub.publish("unproven/fork", "v1", build()))


@pytest.mark.parametrize("repo_id", ["unproven/tiny", "a-user/tiny"])
def test_a_branch_of_an_untrusted_publisher_is_refused(hub, imports, load, select_commit, repo_id, tmp_path):
    arguments = select_commit(hub.publish(repo_id, "v1", build()), "v1")
    lock({repo_id: 1}, tmp_path / "kernels.lock")
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        load(repo_id, **arguments)
    assert imports == []
    assert load(repo_id, **arguments, trust_remote_code=[repo_id]).answer == 42


def test_a_published_commit_that_contradicts_its_digest_is_refused(hub, imports, load):
    hub.publish(REPO, "v1", build() | {f"build/{HERE}/parts/inner.py": b"answer = 0"})
    with pytest.raises((OSError, RuntimeError), match=r"inner\.py"):
        load(REPO, version=1)
    assert imports == []


@pytest.mark.parametrize("path", ["/refs", "/commits/"])
def test_a_failed_history_request_imports_nothing(hub, imports, pull_request, load, waits, path):
    hub.fail("GET", path, Response(500), times=6)
    with pytest.raises(HfHubHTTPError, match="500"):
        load(REPO, revision=pull_request)
    assert imports == []


def test_a_redirection_in_a_pull_request_is_refused(hub, imports, pull_request, load):
    hub.open_pull_request(REPO, "v1", make_redirection(REPO, "v1"))
    with pytest.raises(ValueError, match=REFUSAL):
        load(REPO, revision="refs/pr/2")
    assert imports == []


@pytest.mark.parametrize("by_hash", [False, True])
def test_a_redirection_to_a_pull_request_is_refused(hub, imports, pull_request, by_hash):
    hub.publish("trusted/moved", "v1", make_redirection(REPO, pull_request if by_hash else "refs/pr/1"))
    with pytest.raises(ValueError, match=f"{REPO} {REFUSAL}"):
        get_kernel("trusted/moved", version=1)
    # The client does not follow redirections, so it finds no build.
    with pytest.raises((FileNotFoundError, HfHubHTTPError)):
        kernels.get_kernel("trusted/moved", version=1)
    assert imports == []
    assert get_kernel("trusted/moved", version=1, trust_remote_code=True).answer == PULL_REQUEST_ANSWER


def test_the_last_online_check_applies_offline(hub, pull_request, select_commit, go_offline):
    arguments = select_commit(pull_request, "refs/pr/1")
    module = get_kernel(REPO, **arguments, trust_remote_code=True)
    go_offline()
    with pytest.raises(ValueError, match=REFUSAL):
        get_kernel(REPO, **arguments)
    assert get_kernel(REPO, **arguments, trust_remote_code=True) is module
    go_offline(False)
    hub.branches[REPO]["v1"] = pull_request
    assert get_kernel(REPO, version=1) is module
    go_offline()
    assert get_kernel(REPO, **arguments) is module


def test_a_pull_request_that_another_client_cached_is_refused_offline(hub, imports, pull_request, go_offline):
    published = hub.branches[REPO]["v1"]
    kernels.install_kernel(REPO, revision=published)
    kernels.install_kernel(REPO, revision="refs/pr/1", trust_remote_code=True)
    go_offline()
    for revision in ("refs/pr/1", pull_request):
        with pytest.raises(ValueError, match=REFUSAL):
            get_kernel(REPO, revision)
    assert imports == []
    assert get_kernel(REPO, published).answer == 42


def test_an_online_refusal_of_a_cached_hash_applies_offline(imports, pull_request, go_offline):
    kernels.install_kernel(REPO, revision=pull_request, trust_remote_code=True)
    for is_offline in (False, True):
        go_offline(is_offline)
        with pytest.raises(ValueError, match=REFUSAL):
            get_kernel(REPO, pull_request)
    assert imports == []


def test_has_kernel_accepts_a_pull_request_and_runs_no_code(imports, pull_request):
    assert has_kernel(REPO, revision="refs/pr/1")
    assert imports == []


def test_a_lock_file_and_cache_of_version_0_1_0_load_offline(hub, imports, tmp_path, go_offline):
    commit = hub.publish(REPO, "v1", build())
    lock({REPO: 1}, tmp_path / "kernels.lock")
    assert (tmp_path / "kernels.lock").read_text() == LOCK_TEMPLATE % commit
    hub.publish(REPO, "v1", {})
    module = get_kernel(REPO, lockfile=tmp_path / "kernels.lock")
    shutil.rmtree(tmp_path / "cache/kernels--trusted--tiny/.tilewright")
    go_offline()
    assert get_kernel(REPO, lockfile=tmp_path / "kernels.lock") is module


def test_a_failed_write_keeps_the_previous_lock_file(hub, tmp_path, monkeypatch):
    def write_to_full_disk(path, text):
        path.write_bytes(text[:10].encode())
        raise OSError("No space left on device")

    hub.publish(REPO, "v1", {})
    (tmp_path / "kernels.lock").write_text("[]")
    monkeypatch.setattr(Path, "write_text", write_to_full_disk)
    with pytest.raises(OSError, match="No space"):
        lock({REPO: 1}, tmp_path / "kernels.lock")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kernels.lock": "[]"}
