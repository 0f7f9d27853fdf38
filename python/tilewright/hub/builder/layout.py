"""Writes a kernel's variants."""

import hashlib
import json
import os
import shutil
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from string import Template

from ..._native import EMBEDDED_AS, LIBRARY
from ..integrity import digest_of
from ..metadata import FILE
from .catalogue import Kernel
from .sources import PACKAGE, files_needed_by
from .targets import ARCHS, variant_names

_TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Binaries:
    library: Path
    cpu: str
    # One per SYCL runtime, for the XPU variants.
    sycl_drivers: list[Path]


def write_kernel(kernel: Kernel, backends: frozenset[str], binaries: Binaries, out: Path) -> list[Path]:
    """Replaces those backends' variants in `out/<kernel>/build`, each by a rename. They share files by hard links."""
    variants = [(backend, name) for backend in sorted(backends) for name in variant_names(backend, binaries.cpu)]
    build = out / kernel.name / "build"
    build.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=build.parent) as scratch_name:
        scratch = Path(scratch_name)
        _write_shared_files(kernel, binaries.library, scratch / "shared")
        drivers = [Path(shutil.copy(driver, scratch)) for driver in binaries.sycl_drivers]
        for backend, name in variants:
            draft = shutil.copytree(scratch / "shared", scratch / name, copy_function=os.link)
            for driver in drivers if backend == "xpu" else []:
                os.link(driver, draft / EMBEDDED_AS / driver.name)
            _write_metadata(kernel, backend, draft)
            if (build / name).exists():
                (build / name).rename(scratch / f"replaced-{name}")
            draft.rename(build / name)
    return [build / name for _, name in variants]


def _write_shared_files(kernel: Kernel, library: Path, folder: Path) -> None:
    def write(name: str | Path, content: bytes) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)

    for file in files_needed_by(kernel.source):
        write(EMBEDDED_AS / file, (PACKAGE / file).read_bytes())
    write(f"{EMBEDDED_AS}/{LIBRARY.name}", library.read_bytes())

    words = {"name": kernel.name, "package": EMBEDDED_AS, "source": kernel.source.replace("/", ".")}
    places = {"exports": "__init__.py", "ops": "_ops.py", "older_clients": f"{kernel.module_name}/__init__.py"}
    for template, place in places.items():
        write(place, Template((_TEMPLATES / f"{template}.py.in").read_text()).substitute(words).encode())


def _write_metadata(kernel: Kernel, backend: str, folder: Path) -> None:
    digest = asdict(digest_of(folder, "sha256"))
    # The same files give the same id, and any other build another.
    unique = hashlib.sha256(json.dumps([folder.name, kernel.version, digest]).encode()).hexdigest()[:7]
    metadata = {
        "name": kernel.name,
        "id": f"_{kernel.module_name}_{backend}_{unique}",
        "version": kernel.version,
        "license": kernel.license,
        "python-depends": [],
        "backend": {"type": backend} | ({"archs": ARCHS[backend]} if backend in ARCHS else {}),
        "digest": digest,
    }
    (folder / FILE).write_text(json.dumps(metadata, indent=2) + "\n")
