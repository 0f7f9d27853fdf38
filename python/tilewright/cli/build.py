"""Pack this library as Hub kernels, in DIR/<kernel>/build/<variant>/, and upload them if asked."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from .._native import LIBRARY

if TYPE_CHECKING:
    from ..hub.builder.catalogue import Kernel

    Variants = dict[Kernel, list[Path]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kernels", nargs="*", metavar="kernel[backends]", help="such as relu or flash-attn2[cpu,cuda] (default: all)")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--library", type=Path, default=LIBRARY, metavar="FILE", help="another build of this version's native library")
    purpose = parser.add_mutually_exclusive_group()
    purpose.add_argument("--local", action="store_true", help="accept a library that older systems cannot load")
    purpose.add_argument("--upload", metavar="OWNER", help="upload each kernel to OWNER/<kernel> on the Hub")
    add("--branch", help="where to upload (default: v<version>)")
    add("--skip-build", action="store_true", help="upload the variants that DIR already holds")


def run(arguments: argparse.Namespace) -> int:
    from ..bot.selection import parse_selection
    from ..hub.builder.catalogue import select

    if (arguments.branch or arguments.skip_build) and not arguments.upload:
        raise argparse.ArgumentError(None, "--branch and --skip-build need --upload")
    try:
        kernels = select(parse_selection(arguments.kernels))
    except ValueError as error:
        raise argparse.ArgumentError(None, str(error)) from error
    try:
        variants = _find(kernels, arguments.out) if arguments.skip_build else _build(kernels, arguments)
        if arguments.upload:
            _upload(variants, arguments.upload, arguments.branch)
    except (OSError, ValueError) as error:
        print(f"tilewright build: {error}", file=sys.stderr)
        return 1
    return 0


def _build(kernels: "dict[Kernel, frozenset[str]]", arguments: argparse.Namespace) -> "Variants":
    from ..hub.builder.layout import Binaries, write_kernel
    from ..hub.builder.portability import check_portable
    from ..hub.elf import needs_of

    library = arguments.library
    binaries = Binaries(library, needs_of(library).cpu, sorted(library.parent.glob("libtilewright_sycl.so.*")))
    for binary in [] if arguments.local else [library, *binaries.sycl_drivers]:
        check_portable(binary, "Install the wheel that scripts/portable-wheel builds, or give --local.")

    variants = {}
    for kernel, backends in kernels.items():
        variants[kernel] = write_kernel(kernel, backends, binaries, arguments.out)
        print(f"{arguments.out / kernel.name}: {len(variants[kernel])} variants for {binaries.cpu}")
    if not binaries.sycl_drivers and any("-xpu" in path.name for paths in variants.values() for path in paths):
        print(f"No SYCL driver lies beside {library}, so the XPU variants run only on the CPU.", file=sys.stderr)
    return variants


def _find(kernels: "dict[Kernel, frozenset[str]]", out: Path) -> "Variants":
    from ..hub.builder.targets import all_variant_names

    return {
        kernel: [path for name in all_variant_names(backends) if (path := out / kernel.name / "build" / name).exists()]
        for kernel, backends in kernels.items()
    }


def _upload(variants: "Variants", owner: str, branch: str | None) -> None:
    from ..hub.builder.upload import check_variants, upload

    versions = {kernel: check_variants(kernel, folders) for kernel, folders in variants.items()}
    for kernel, folders in variants.items():
        print(upload(f"{owner}/{kernel.name}", branch or f"v{versions[kernel]}", folders))
