"""Asks the Hub which commit a version or a branch is. Offline, the cache's refs answer."""

import os
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]


def cache_folder() -> Path:
    return Path(os.environ.get("KERNELS_CACHE") or constants.HF_HUB_CACHE).expanduser()


def repository_folder(repo_id: str) -> Path:
    return cache_folder() / repo_folder_name(repo_id=repo_id, repo_type="kernel")


def check_repo_id(repo_id: str) -> None:
    if not isinstance(repo_id, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo_id):
        raise ValueError(f"repo_id must be of the form owner/name, not {repo_id!r}")


def is_commit(revision: object) -> bool:
    return isinstance(revision, str) and re.fullmatch(r"[0-9a-f]{40}", revision) is not None


def name_revision(revision: str | None, version: int | None) -> str:
    """Version n is the branch `v<n>`."""
    if (revision is None) == (version is None):
        raise ValueError("give exactly one of version, revision and lockfile")
    if revision is None:
        if type(version) is not int or version < 0:
            raise ValueError(f"version must be a whole number, not {version!r}")
        return f"v{version}"
    if not isinstance(revision, str) or {"", ".", ".."}.intersection(re.split(r"[/\\]", revision)):
        raise ValueError(f"revision must be a branch, a tag or a commit, not {revision!r}")
    return revision


def list_versions(repo_id: str) -> list[int]:
    check_repo_id(repo_id)
    if constants.HF_HUB_OFFLINE:
        names = [path.name for path in repository_folder(repo_id).glob("refs/*")]
    else:
        names = [branch["name"] for branch in get_json(f"kernels/{repo_id}/refs")["branches"]]
    return sorted(int(name[1:]) for name in names if re.fullmatch(r"v[0-9]+", name))


def find_commit(repo_id: str, revision: str) -> str:
    check_repo_id(repo_id)
    if is_commit(revision):
        return revision
    commit = None
    with suppress(FileNotFoundError, RevisionNotFoundError):
        if constants.HF_HUB_OFFLINE:
            commit = (repository_folder(repo_id) / "refs" / revision).read_text(errors="replace").strip()
        else:
            commit = get_json(f"kernels/{repo_id}/revision/{quote(revision, safe='')}")["sha"]
    if not is_commit(commit):
        where = f"in {cache_folder()}, and HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "on the Hub"
        versions = ", ".join(map(str, list_versions(repo_id))) or "none"
        raise FileNotFoundError(f"{repo_id} has no revision {revision} {where}. Versions there: {versions}")
    return str(commit)


def remember_commit(repo_id: str, revision: str, commit: str) -> None:
    """For offline use. Called once a build is whole, so that a broken update leaves the last one in force."""
    if revision != commit:
        update_cache_file(repository_folder(repo_id) / "refs" / revision, commit)


def update_cache_file(path: Path, text: str) -> None:
    """Writes only a change, and ignores a failure: a read-only cache still serves what it has."""
    with suppress(OSError):
        if not path.is_file() or path.read_bytes() != text.encode():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text)


def write_atomically(path: Path, text: str) -> None:
    """A failure keeps the previous contents of `path`."""
    temp_path = path.with_name(f".{uuid.uuid4().hex}")
    try:
        temp_path.write_text(text)
        with suppress(FileNotFoundError):
            shutil.copymode(path, temp_path)
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def get_json(path: str) -> Any:
    """`HfApi` has these calls too, but there they do not wait out a rate limit."""
    response = http_backoff("GET", f"{constants.ENDPOINT}/api/{path}", headers=build_hf_headers(), timeout=30)
    hf_raise_for_status(response)
    return response.json()
