"""Compares a build's files with the digest in its metadata."""

import base64
import hashlib
from pathlib import Path

from .metadata import FILE, Digest

UNLISTED = "is not in the digest"


class IntegrityError(OSError):
    """A build is damaged or has been altered. None of it has been imported."""

    @staticmethod
    def about(folder: Path, faults: dict[str, str], advice: str = "") -> "IntegrityError":
        lines = [f"  {name} {fault}" for name, fault in sorted(faults.items())]
        more = [f"  and {len(lines) - 10} more"] if len(lines) > 10 else []
        return IntegrityError("\n".join([f"{folder} is damaged or altered:", *lines[:10], *more, advice]).rstrip())


def files_of(folder: Path) -> dict[str, Path]:
    """By relative path. Bytecode, which is never imported, is left out. A link to a folder counts as a file."""
    entries = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}
    return {
        name: path
        for name, path in entries.items()
        if (path.is_symlink() or not path.is_dir()) and path.suffix != ".pyc" and "__pycache__" not in name.split("/")
    }


def digest_of(folder: Path, algorithm: str) -> Digest:
    files = {name: path for name, path in files_of(folder).items() if name not in (FILE, f"{FILE}.sigstore")}
    return Digest(algorithm, {name: _hash(path, algorithm) for name, path in files.items()})


def find_faults(folder: Path, expected: Digest) -> dict[str, str]:
    """What is wrong with each file. Only the folder's own entries are opened, never a name from the digest."""
    found = digest_of(folder, expected.algorithm).files
    return {
        name: "is missing" if name not in found else UNLISTED if name not in expected.files else "has changed"
        for name in found.keys() | expected.files.keys()
        if not found.get(name) or found[name] != expected.files.get(name)
    }


def _hash(path: Path, algorithm: str) -> str:
    """Empty for anything but a file, such as a broken link or a pipe."""
    return base64.b64encode(hashlib.new(algorithm, path.read_bytes()).digest()).decode() if path.is_file() else ""
