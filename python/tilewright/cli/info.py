"""Show the versions, devices, compilers and kernel cache that Tilewright finds here."""

import argparse
import json
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from .._native import ops


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of lines")


def run(arguments: argparse.Namespace) -> int:
    facts = gather()
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        width = max(map(len, facts))
        print("\n".join(f"{name:{width}}  {value}" for name, value in facts.items()))
    return 0


def gather() -> dict[str, str]:
    cpu, gpu = _fields(ops.cpu_info()), _fields(ops.gpu_info())
    return {
        "tilewright": _own_version(),
        "torch": torch.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "cpu": f"{cpu['isa']} on {torch.get_num_threads()} threads (supported: {cpu['supported']})",
        **gpu,
        "cache": _describe_cache(gpu["cache"]),
    }


def _fields(text: str) -> dict[str, str]:
    return {name: value for name, _, value in (line.partition(": ") for line in text.splitlines())}


def _own_version() -> str:
    try:
        return version("tilewright")
    except PackageNotFoundError:
        return "not installed"


def _describe_cache(directory: str) -> str:
    if not directory:
        return "in memory only; set TILEWRIGHT_CACHE to keep kernels on disk"
    sizes = [entry.stat().st_size for entry in Path(directory).glob("[!.]*")]
    return f"{directory} ({len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB)"
