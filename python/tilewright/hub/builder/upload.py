"""Publishes a kernel's variants on the Hub."""

from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from ..integrity import IntegrityError, files_of, find_faults
from ..metadata import Metadata
from .catalogue import Kernel
from .portability import check_portable


def check_variants(kernel: Kernel, folders: list[Path]) -> int:
    """Returns the version that they all have."""
    versions = {_check_variant(kernel, folder).version for folder in folders}
    if len(versions) != 1:
        raise ValueError(f"{kernel.name} has {'variants of several versions' if versions else 'no variants to upload'}")
    return versions.pop()


def _check_variant(kernel: Kernel, folder: Path) -> Metadata:
    """The folder may come from a job that ran somebody else's code, so nothing in it is imported or followed."""
    if link := next((path for path in [folder, *folder.rglob("*")] if path.is_symlink()), None):
        raise ValueError(f"{link} is a symbolic link")
    metadata = Metadata.read(folder)
    if metadata.name != kernel.name or metadata.digest is None:
        raise ValueError(f"{folder} is not a build of {kernel.name} with a digest")
    if faults := find_faults(folder, metadata.digest):
        raise IntegrityError.about(folder, faults)
    for path in folder.rglob("*.so*"):
        check_portable(path)
    return metadata


def upload(repo_id: str, branch: str, variants: list[Path]) -> str:
    """Replaces these variants in one commit, and leaves the others. Returns the commit's address."""
    try:
        return _commit(HfApi(library_name="tilewright"), repo_id, branch, variants)
    except httpx.TransportError as error:
        raise ConnectionError(f"the Hub did not answer during the upload of {repo_id}: {error}") from error


def _commit(api: HfApi, repo_id: str, branch: str, variants: list[Path]) -> str:
    api.create_repo(repo_id, repo_type="kernel", exist_ok=True)
    api.create_branch(repo_id, branch=branch, repo_type="kernel", exist_ok=True)

    files = {f"build/{folder.name}/{name}": path for folder in variants for name, path in files_of(folder).items()}
    replaced = tuple(f"build/{folder.name}/" for folder in variants)
    present = api.list_repo_files(repo_id, revision=branch, repo_type="kernel")
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(name) for name in present if name.startswith(replaced) and name not in files),
        *(CommitOperationAdd(name, path) for name, path in files.items()),
    ]
    message = f"Upload {len(variants)} variants"
    return api.create_commit(
        repo_id, operations, commit_message=message, revision=branch, repo_type="kernel"
    ).commit_url
