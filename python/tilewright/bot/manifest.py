"""A kernel's build.toml."""

from dataclasses import dataclass
from typing import Any

import tomli


@dataclass(frozen=True)
class Manifest:
    backends: frozenset[str]
    tables: dict[str, Any]

    @staticmethod
    def parse(content: bytes) -> "Manifest":
        """Raises ValueError. It asks only for the backends, which every edition of the format has."""
        tables = parse_toml(content)
        general = tables.get("general")
        backends = general.get("backends") if isinstance(general, dict) else None
        if not isinstance(backends, list) or not all(isinstance(backend, str) for backend in backends):
            raise ValueError("general.backends must be a list of names")
        return Manifest(frozenset(backends), tables)


def parse_toml(content: bytes) -> dict[str, Any]:
    try:
        return tomli.loads(content.decode("utf-8-sig"))
    except RecursionError as error:
        raise ValueError("values are nested too deeply") from error
