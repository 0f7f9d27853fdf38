"""Our kernels, each described by `kernels/<name>/build.toml`."""

from dataclasses import dataclass
from pathlib import Path

from ...bot.manifest import Manifest
from ...bot.selection import Selection, describe_unknown

FOLDER = Path(__file__).parents[1] / "kernels"


@dataclass(frozen=True)
class Kernel:
    name: str
    version: int
    license: str
    backends: frozenset[str]
    # The package within Tilewright whose names the kernel exports, such as "dropin/rotary".
    source: str

    @property
    def module_name(self) -> str:
        return self.name.replace("-", "_")


def all_kernels() -> dict[str, Kernel]:
    return {path.parent.name: _read(path) for path in sorted(FOLDER.glob("*/build.toml"))}


def select(selection: Selection) -> dict[Kernel, frozenset[str]]:
    """Each kernel's backends. An empty selection means everything."""
    known = all_kernels()
    for name, asked in selection.items():
        if name not in known:
            raise ValueError(f"{describe_unknown(name, known)} (the kernels are {', '.join(known)})")
        if lacking := sorted((asked or frozenset()) - known[name].backends):
            raise ValueError(f"`{name}` has no {lacking[0]} backend")
    return {known[name]: selection.get(name) or known[name].backends for name in selection or known}


def _read(path: Path) -> Kernel:
    manifest = Manifest.parse(path.read_bytes())
    general, (source,) = manifest.tables["general"], manifest.tables["torch"]["src"]
    return Kernel(general["name"], general["version"], general["license"], manifest.backends, source)
