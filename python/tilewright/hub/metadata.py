"""A build's metadata.json."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FILE = "metadata.json"


@dataclass(frozen=True)
class Digest:
    algorithm: str
    # Base64, by relative path.
    files: dict[str, str]


@dataclass(frozen=True)
class Metadata:
    name: str
    id: str
    version: int
    python_depends: list[str]
    kernel_depends: list[Any]
    archs: list[str]
    digest: Digest | None
    is_zipped: bool

    @property
    def module_name(self) -> str:
        return self.name.replace("-", "_")

    @staticmethod
    def read(folder: Path) -> "Metadata":
        """Raises FileNotFoundError or ValueError, naming the file."""
        try:
            return _parse(json.loads((folder / FILE).read_bytes()))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{folder / FILE} is not valid: {error}") from error


def _parse(table: Any) -> Metadata:
    if not isinstance(table, dict):
        raise ValueError("it must hold an object")
    # Both become parts of file names.
    name, identifier = _field(table, "name", str), _field(table, "id", str)
    if not re.fullmatch(r"[a-z][-a-z0-9]*[a-z0-9]", name):
        raise ValueError(f"name must be lower-case letters, digits and hyphens, not {name!r}")
    if not identifier.isidentifier():
        raise ValueError(f"id must be a Python identifier, not {identifier!r}")
    layout = _field(table, "build-layout", str, "files")
    if layout not in ("files", "zip"):
        raise ValueError(f"build-layout must be files or zip, not {layout!r}")
    return Metadata(
        name=name,
        id=identifier,
        version=_field(table, "version", int),
        python_depends=_strings(table, "python-depends"),
        kernel_depends=_field(table, "kernel-depends", list, []),
        archs=_strings(_field(table, "backend", dict), "archs"),
        digest=None if table.get("digest") is None else _parse_digest(_field(table, "digest", dict)),
        is_zipped=layout == "zip",
    )


def _parse_digest(table: dict[str, Any]) -> Digest:
    digest = Digest(_field(table, "algorithm", str), _field(table, "files", dict))
    if digest.algorithm not in ("sha256", "sha512"):
        raise ValueError(f"the digest's algorithm must be sha256 or sha512, not {digest.algorithm!r}")
    for path in digest.files:
        if re.search(r"[\\\0]|^\w:", path) or {"", ".", ".."}.intersection(path.split("/")):
            raise ValueError(f"the digest names {path!r}, which is not a path inside the build")
    return digest


def _field(table: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = default if table.get(key) is None else table[key]
    if type(value) is not kind:
        raise ValueError(f"{key} is missing" if value is None else f"{key} must be of type {kind.__name__}")
    return value


def _strings(table: dict[str, Any], key: str) -> list[str]:
    items: list[str] = _field(table, key, list, [])
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"{key} must be a list of strings")
    return items
