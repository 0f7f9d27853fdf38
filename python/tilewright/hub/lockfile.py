"""kernels.lock, which pins repositories to commits."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from .revisions import find_commit, is_commit, name_revision, write_atomically


def lock(versions: Mapping[str, int], lockfile: str | os.PathLike[str] = "kernels.lock") -> None:
    """Pins each repository to the commit that its version has now, in the current format of the `kernels` client."""
    entries = [
        {
            "dependency": {"repo-id": repo_id, "version": version},
            "lock": {"commit": find_commit(repo_id, name_revision(None, version))},
        }
        for repo_id, version in sorted(versions.items())
    ]
    write_atomically(Path(lockfile).resolve(), json.dumps(entries, indent=2) + "\n")


def locked_commit(repo_id: str, lockfile: str | os.PathLike[str]) -> str:
    """Reads the older format too."""
    try:
        commits = [
            entry["sha"] if "sha" in entry else entry["lock"]["commit"]
            for entry in json.loads(Path(lockfile).read_bytes())
            if repo_id == (entry["repo_id"] if "sha" in entry else entry["dependency"]["repo-id"])
        ]
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{lockfile} is not a lock file: {error!r}") from error
    if not commits:
        raise ValueError(f"{lockfile} does not lock {repo_id}")
    if not is_commit(commits[0]):
        raise ValueError(f"{lockfile} locks {repo_id} to {commits[0]!r}, which is not a commit")
    return str(commits[0])
