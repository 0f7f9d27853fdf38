"""Decides whose code may run: a trusted publisher's, at a commit that is on one of its branches or tags."""

import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, paginate  # type: ignore[attr-defined]

from .revisions import get_json, repository_folder, update_cache_file


def check_publisher(repo_id: str, trust_remote_code: bool | list[str]) -> None:
    """Offline, only what is cached can be loaded, and the Hub cannot be queried."""
    is_listed = isinstance(trust_remote_code, list) and repo_id in trust_remote_code
    if trust_remote_code is True or is_listed or constants.HF_HUB_OFFLINE:
        return
    try:
        overview = get_json(f"organizations/{repo_id.partition('/')[0]}/overview")
    except HfHubHTTPError as error:
        if error.response.status_code != 404:
            raise
        overview = {}
    if overview.get("trustedKernelPublisher") is not True:
        raise ValueError(f"{repo_id} is not from a trusted publisher. To run its code, pass trust_remote_code=True")


def check_commit(repo_id: str, revision: str, commit: str, trust_remote_code: bool | list[str]) -> None:
    """Anybody can open a pull request, so neither the publisher's trust nor a list of repositories covers one.

    The result is recorded for offline calls, also with `trust_remote_code=True`, which permits this call alone.
    """
    repository = repository_folder(repo_id)
    record_path = repository / ".tilewright" / commit
    if constants.HF_HUB_OFFLINE:
        is_published = _is_published_in_cache(repository, record_path, commit)
    else:
        is_published = re.fullmatch(r"v[0-9]+", revision) is not None or _is_published_on_hub(repo_id, commit)
        if is_published or trust_remote_code is True or (repository / "snapshots" / commit).exists():
            update_cache_file(record_path, "published" if is_published else "unpublished")
    if not is_published and trust_remote_code is not True:
        raise ValueError(
            f"commit {commit} of {repo_id} is not on any published branch or tag, and may be from an unmerged pull "
            "request. To run its code, pass trust_remote_code=True"
        )


def _is_published_on_hub(repo_id: str, commit: str) -> bool:
    refs = get_json(f"kernels/{repo_id}/refs")
    heads = dict.fromkeys(ref["targetCommit"] for ref in [*refs["branches"], *refs["tags"]])
    url = f"{constants.ENDPOINT}/api/kernels/{repo_id}/commits"
    return commit in heads or any(
        entry["id"] == commit
        for head in heads
        for entry in paginate(f"{url}/{head}", params={}, headers=build_hf_headers())
    )


def _is_published_in_cache(repository: Path, record_path: Path, commit: str) -> bool:
    """Other clients leave no record. Their commit is refused if the only cached refs to it are pull requests."""
    with suppress(FileNotFoundError):
        return record_path.read_bytes() == b"published"
    refs = [path for path in repository.glob("refs/**/*") if path.is_file() and commit.encode() in path.read_bytes()]
    return not refs or not all(path.is_relative_to(repository / "refs/refs/pr") for path in refs)
