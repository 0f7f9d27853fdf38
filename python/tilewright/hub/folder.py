"""A kernel in a local folder."""

import os
import warnings
from pathlib import Path
from types import ModuleType

from .choice import choose, target_system
from .importer import import_build
from .integrity import IntegrityError, find_faults
from .metadata import FILE, Metadata
from .variants import System, resolve


def get_local_kernel(
    repo_path: str | os.PathLike[str], backend: str | None = None, *, check_arch: bool = True
) -> ModuleType:
    """Imports a kernel from a repository's folder, its `build` folder, or one variant's."""
    source = Folder(repo_path)
    variant, metadata = choose(source, target_system(backend, check_arch))
    return import_build(source.install(variant, metadata), metadata)


class Folder:
    """A repository, its `build` folder, or a single variant."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().resolve()
        if not self._path.is_dir():
            raise FileNotFoundError(f"{path} is not a folder")
        found = {entry.name: entry for place in ("build", ".") for entry in (self._path / place).glob("*/")}
        names = [decision.variant for decision in resolve(found, System()) if decision.well_formed]
        self._variants = {name: found[name] for name in names if found[name].is_dir()}
        self.is_one_variant = not self._variants and (self._path / FILE).exists()
        if self.is_one_variant:
            self._variants = {self._path.name: self._path}

    def __str__(self) -> str:
        return str(self._path)

    def variants(self) -> list[str]:
        return list(self._variants)

    def metadata(self, variant: str) -> Metadata:
        return Metadata.read(self._variants[variant])

    def install(self, variant: str, metadata: Metadata) -> Path:
        folder = self._variants[variant]
        if metadata.digest is None:
            warnings.warn(f"{folder / FILE} has no digest, so the build cannot be verified", stacklevel=3)
        elif faults := find_faults(folder, metadata.digest):
            raise IntegrityError.about(folder, faults)
        return folder
