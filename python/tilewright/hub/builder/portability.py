"""The limits of manylinux_2_28."""

import re
from pathlib import Path

from ..elf import Needs, needs_of

_NEWEST = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}
# The system's own, and those that PyTorch has loaded already.
_LIBRARIES = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|torch_cpu|sycl)|ld-linux[\w-]*)\.so[.\d]*")


def check_portable(library: Path, advice: str = "") -> None:
    if problems := violations(needs_of(library)):
        raise ValueError(f"{library} does not keep to manylinux_2_28: {'; '.join(problems)}. {advice}".rstrip())


def violations(needs: Needs) -> list[str]:
    def text(family: str, version: tuple[int, ...]) -> str:
        return f"{family}_{'.'.join(map(str, version))}"

    return [
        *(
            f"it needs {text(family, version)}, past {text(family, _NEWEST[family])}"
            for family, version in needs.versions.items()
            if version > _NEWEST.get(family, version)
        ),
        *(f"it needs {name}" for name in needs.libraries if not _LIBRARIES.fullmatch(name)),
        *(f"it searches {path}" for path in needs.search_paths if not path.startswith("$ORIGIN")),
    ]
