"""Kernels on the Hub."""

import os
from types import ModuleType

from .choice import Source, choose, decide, target_system
from .folder import Folder
from .importer import import_build
from .lockfile import locked_commit
from .revisions import check_repo_id, find_commit, list_versions, name_revision, remember_commit
from .snapshot import Snapshot
from .trust import check_commit, check_publisher
from .variants import Decision, System

_MOST_REDIRECTIONS = 5

# Each repository on the way, with the revision that was asked of it and that revision's commit.
_Trail = list[tuple[str, str, str]]


def get_kernel(
    repo_id: str,
    revision: str | None = None,
    version: int | None = None,
    backend: str | None = None,
    user_agent: str | dict[str, str] | None = None,
    trust_remote_code: bool | list[str] = False,
    *,
    lockfile: str | os.PathLike[str] | None = None,
    check_arch: bool = True,
) -> ModuleType:
    """Imports a kernel from the Hub, or from the cache alone if HF_HUB_OFFLINE is set.

    Give one of `version`, `revision` and `lockfile`. A publisher whom the Hub does not mark as trusted needs
    `trust_remote_code`: True, or a list of repositories. A commit that is on no branch or tag, such as that of an
    unmerged pull request, needs `trust_remote_code=True`.
    """
    system = target_system(backend, check_arch)
    if lockfile is not None:
        if revision is not None or version is not None:
            raise ValueError("give exactly one of version, revision and lockfile")
        revision = locked_commit(repo_id, lockfile)
    source, trail = _find(repo_id, name_revision(revision, version), trust_remote_code, user_agent)
    variant, metadata = choose(source, system)
    folder = source.install(variant, metadata)
    for step in trail:
        remember_commit(*step)
    return import_build(folder, metadata)


def get_kernel_variants(
    repo_id: str, revision: str | None = None, version: int | None = None, *, system: System | None = None
) -> list[Decision]:
    """The decision on each of a repository's builds, by default in its newest version. Only metadata is downloaded."""
    if revision is None and version is None:
        revision = ["main", *(f"v{number}" for number in list_versions(repo_id))][-1]
    return decide(_find(repo_id, name_revision(revision, version), True)[0], system or System.detect())


def has_kernel(
    repo_id: str, revision: str | None = None, version: int | None = None, backend: str | None = None
) -> bool:
    """Whether some build suits this system and its GPU."""
    decisions = get_kernel_variants(repo_id, revision, version, system=System.detect(backend))
    return any(decision.accepted for decision in decisions)


def _find(
    repo_id: str, revision: str, trust_remote_code: bool | list[str], user_agent: str | dict[str, str] | None = None
) -> tuple[Source, _Trail]:
    trail: _Trail = []
    while len(trail) <= _MOST_REDIRECTIONS:
        check_repo_id(repo_id)
        if path := _local_kernels().get(repo_id):
            return Folder(path), trail
        check_publisher(repo_id, trust_remote_code)
        commit = find_commit(repo_id, revision)
        check_commit(repo_id, revision, commit, trust_remote_code)
        snapshot = Snapshot(repo_id, commit, user_agent)
        trail.append((repo_id, revision, commit))
        redirection = snapshot.redirection()
        if redirection is None:
            return snapshot, trail
        repo_id, revision = redirection[0], name_revision(redirection[1], None)
    raise ValueError(f"{trail[0][0]} is redirected more than {_MOST_REDIRECTIONS} times")


def _local_kernels() -> dict[str, str]:
    entries = [entry.partition("=") for entry in os.environ.get("LOCAL_KERNELS", "").split(":") if entry]
    if not all(repo_id and path for repo_id, _, path in entries):
        raise ValueError("LOCAL_KERNELS must be of the form owner/a=/path:owner/b=/path")
    return {repo_id: path for repo_id, _, path in entries}
