"""The cache of downloads: offline, damaged, shared, and left by a killed writer."""

import multiprocessing
import resource
import shutil
import sys
import threading
from dataclasses import replace

import kernels
import pytest

from tilewright.hub import IntegrityError, get_kernel

from .builds import HERE, build
from .stand_in import Response

REPO = "trusted/tiny"

# A forked child has PyTorch imported already, and touches none of the stand-in's locks.
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def commit(hub, imports):
    return hub.publish(REPO, "v1", build())


@pytest.fixture
def folder(commit, tmp_path):
    return tmp_path / "cache/kernels--trusted--tiny/snapshots" / commit / "build" / HERE


def start(prepare=lambda: None):
    """A process that loads the kernel. Its exit code is the answer, or the errno of its failure."""

    def load():
        prepare()
        try:
            sys.exit(get_kernel(REPO, version=1).answer)
        except OSError as error:
            sys.exit(error.errno or 1)

    process = FORK.Process(target=load, daemon=True)
    process.start()
    return process


def result(process):
    process.join(60)
    return process.exitcode


def test_a_warm_cache_loads_offline_with_no_request(hub, commit, go_offline):
    assert result(start()) == 42
    hub.requests.clear()
    go_offline()
    assert get_kernel(REPO, version=1).answer == get_kernel(REPO, revision=commit).answer == 42
    with pytest.raises(FileNotFoundError, match=r"no revision v2 in .*cache, and HF_HUB_OFFLINE is set.*there: 1"):
        get_kernel(REPO, version=2)
    with pytest.raises(FileNotFoundError, match=r"(?s)revision: 0{40}\) as cached in .*There are no builds"):
        get_kernel(REPO, revision="0" * 40)
    assert hub.requests == []


def test_shares_its_cache_with_the_kernels_client(hub, commit, go_offline):
    hub.publish(REPO, "v2", build(answer=2))
    assert result(start()) == 42
    kernels.install_kernel(REPO, version=2)
    go_offline()
    assert (kernels.get_kernel(REPO, version=1).answer, get_kernel(REPO, version=2).answer) == (42, 2)


def test_a_copied_cache_needs_no_links(commit, go_offline, tmp_path, monkeypatch):
    assert result(start()) == 42
    monkeypatch.setenv("KERNELS_CACHE", str(shutil.copytree(tmp_path / "cache", tmp_path / "copy")))
    go_offline()
    assert get_kernel(REPO, version=1).answer == 42


@pytest.mark.parametrize("offline", [False, True])
def test_reading_a_warm_cache_writes_nothing(hub, commit, go_offline, tmp_path, offline):
    def state():
        return {path: path.lstat().st_mtime_ns for path in (tmp_path / "cache").rglob("*")}

    assert result(start()) == 42
    before, downloads = state(), hub.sent("GET", "/resolve/")
    go_offline(offline)
    assert get_kernel(REPO, version=1).answer == 42
    assert state() == before
    assert hub.sent("GET", "/resolve/") == downloads


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights.so.bin", lambda path: path.write_bytes(b"")),
        ("parts/inner.py", flip_a_byte),
        ("parts/inner.py", lambda path: path.resolve().unlink()),
        ("parts/planted.py", lambda path: path.touch()),
        ("metadata.json", lambda path: path.unlink()),
        ("metadata.json", lambda path: path.write_text(path.read_text().replace('"digest"', '"ignore"'))),
    ],
)
def test_damage_is_an_error_offline_and_repaired_online(folder, imports, go_offline, name, damage):
    assert result(start()) == 42
    damage(folder / name)
    go_offline()
    with pytest.raises(IntegrityError, match=f"(?s){name}.*HF_HUB_OFFLINE"):
        get_kernel(REPO, version=1)
    assert imports == []
    go_offline(False)
    assert get_kernel(REPO, version=1).answer == 42


def test_a_partial_build_without_a_digest_is_not_imported(hub, folder, imports, go_offline):
    commit = hub.publish(REPO, "v1", build(algorithm=None))
    assert result(start()) == 42
    (folder.parents[2] / commit / "build" / HERE / "weights.so.bin").unlink()
    go_offline()
    with pytest.raises(IntegrityError, match=r"weights\.so\.bin"):
        get_kernel(REPO, version=1)
    assert imports == []


def test_a_broken_update_leaves_the_last_version_in_force(hub, commit, go_offline):
    assert result(start()) == 42
    hub.publish(REPO, "v1", build(answer=43))
    hub.fail("GET", "inner.py", Response(403))
    assert result(start()) == 1
    go_offline()
    assert get_kernel(REPO, version=1).answer == 42


def test_a_full_disk_leaves_no_partial_file(folder):
    assert result(start(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)))) == 27
    assert not (folder / "weights.so.bin").exists()
    assert get_kernel(REPO, version=1).answer == 42


def test_eight_processes_fill_one_cache(hub, commit):
    barrier = FORK.Barrier(8)
    assert [result(process) for process in [start(barrier.wait) for _ in range(8)]] == [42] * 8
    assert len(hub.sent("GET", "weights")) == 1


def test_recovers_from_a_writer_killed_in_mid_download(hub, commit, tmp_path):
    halfway, killed = threading.Event(), threading.Event()
    hub.fail("GET", "weights", lambda response: replace(response, midway=lambda: halfway.set() or killed.wait(60)))
    writer = start()
    assert halfway.wait(60)
    writer.kill()
    writer.join()
    killed.set()
    assert list(tmp_path.rglob("*.incomplete"))
    assert result(start()) == 42
