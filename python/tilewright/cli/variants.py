"""Show which of a Hub kernel's builds suit this system, or another, and why the rest do not."""

import argparse
import json
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .. import hub

_VERSIONED_BACKENDS = ("cuda", "rocm", "xpu", "cann")
_FACTS = ("torch", "gpu", "cpu", "os", "python", "free_threaded", "macos", "tvm_ffi")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="REPO_OR_DIR", help="a folder, or a repository on the Hub")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--version", type=int, help="default: the repository's newest")
    which.add_argument("--revision", help="a branch, a tag or a commit")
    parser.add_argument("--json", action="store_true", help="print JSON instead of lines")

    system = parser.add_argument_group("another system", "What is not given is taken from this one.")
    system.add_argument("--torch", metavar="X.Y")
    backend = system.add_mutually_exclusive_group()
    for name in _VERSIONED_BACKENDS:
        backend.add_argument(f"--{name}", metavar="X.Y")
    backend.add_argument("--backend", choices=["cpu", "metal", "neuron", "tpu"])
    system.add_argument("--gpu", help="a compute capability such as 9.0, or a target such as gfx942")
    system.add_argument("--cpu", help="such as x86_64 or aarch64")
    system.add_argument("--os", choices=["linux", "darwin", "windows"])
    system.add_argument("--abi", choices=["cxx11", "cxx98"], help="PyTorch's C++ ABI")
    system.add_argument("--python", metavar="X.Y")
    system.add_argument("--free-threaded", action="store_const", const=True)
    system.add_argument("--macos", metavar="X.Y")
    system.add_argument("--tvm-ffi", metavar="X.Y")


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if no build suits the system, and 2 if the builds cannot be listed."""
    system = _system(arguments)
    try:
        decisions = _decide(arguments, system)
    except Exception as error:  # The errors of huggingface_hub's HTTP client have no base in common with its own.
        print(f"tilewright variants: {error}", file=sys.stderr)
        return 2
    if arguments.json:
        print(json.dumps({"system": asdict(system), "decisions": list(map(asdict, decisions))}, indent=2))
    else:
        parts = [system.backend, system.backend_version, system.gpu and f"({system.gpu})"]
        print(f"Torch {system.torch}, {' '.join(filter(None, parts))}, {system.cpu} {system.os}")
        width = max((len(decision.variant) for decision in decisions), default=0)
        lines = [f"{'yes' if d.accepted else 'no':3}  {d.variant:{width}}  {d.reason}" for d in decisions]
        print("\n".join(lines) or "There are no builds.")
    return 0 if any(decision.accepted for decision in decisions) else 1


def _system(arguments: argparse.Namespace) -> "hub.System":
    from .. import hub

    flags: dict[str, Any] = {name: value for name, value in vars(arguments).items() if value is not None}
    system = hub.System.detect()
    if backend := next((name for name in _VERSIONED_BACKENDS if name in flags), arguments.backend):
        system = replace(system, backend=backend, backend_version=flags.get(backend, ""), gpu="")
    if arguments.os or arguments.abi:
        is_linux = (arguments.os or system.os) == "linux"
        system = replace(system, cxx11_abi=arguments.abi != "cxx98" if is_linux else None)
    system = replace(system, **{name: flags[name] for name in _FACTS if name in flags})
    try:
        hub.resolve([], system)
    except ValueError as error:
        raise argparse.ArgumentError(None, str(error).removeprefix("resolve: ")) from error
    return system


def _decide(arguments: argparse.Namespace, system: "hub.System") -> "list[hub.Decision]":
    from .. import hub
    from ..hub.choice import decide
    from ..hub.folder import Folder

    source, revision, version = arguments.source, arguments.revision, arguments.version
    if not Path(source).exists() and re.fullmatch(r"\w[^/]*/[^/]+", source):
        return hub.get_kernel_variants(source, revision, version, system=system)
    if revision is not None or version is not None:
        raise ValueError("--version and --revision are for a repository on the Hub, not for a folder")
    return decide(Folder(source), system)
