"""What a Linux shared library needs of the system that loads it."""

import re
from dataclasses import dataclass
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

_CPUS = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}


@dataclass(frozen=True)
class Needs:
    cpu: str
    libraries: list[str]
    search_paths: list[str]
    # The newest symbol version of each family, such as {"GLIBC": (2, 28)}.
    versions: dict[str, tuple[int, ...]]


def needs_of(library: Path) -> Needs:
    """Raises ValueError for a file of another kind."""
    try:
        with library.open("rb") as stream:
            return _read(ELFFile(stream))
    except ELFError as error:
        raise ValueError(f"{library} is not a Linux shared library: {error}") from error


def parse_version(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")))


def _read(elf: ELFFile) -> Needs:
    sections = list(elf.iter_sections())
    tags = [vars(tag) for section in sections if isinstance(section, DynamicSection) for tag in section.iter_tags()]
    names = [
        version.name
        for section in sections
        if isinstance(section, GNUVerNeedSection)
        for _, versions in section.iter_versions()
        for version in versions
    ]
    # This marker of packed relocations has no number, but only glibc 2.36 and later know it.
    names = ["GLIBC_2.36" if name == "GLIBC_ABI_DT_RELR" else name for name in names]
    numbered = [match for name in names if (match := re.fullmatch(r"(\w+)_(\d+(?:\.\d+)*)", name))]
    return Needs(
        cpu=_CPUS.get(elf["e_machine"], elf["e_machine"]),
        libraries=[tag["needed"] for tag in tags if "needed" in tag],
        search_paths=[
            path for tag in tags for key in ("rpath", "runpath") if key in tag for path in tag[key].split(":")
        ],
        versions=dict(sorted((match[1], parse_version(match[2])) for match in numbered)),
    )
