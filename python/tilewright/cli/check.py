"""Check attention on this machine's devices against an fp64 reference, and print a report for a bug."""

import argparse
import os
import platform
import textwrap
from importlib import metadata

import torch

from ..bench import DEVICES
from ..conformance import CASES, Outcome, judge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", metavar="WORD", help="run only the cases whose names contain every WORD")
    parser.add_argument(
        "--device",
        action="append",
        help="cpu, cuda, cuda:N, xpu or xpu:N; repeatable (default: the CPU and one GPU of each model)",
    )


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if a case fails. Lines are printed as they come, so that a crash leaves the report up to there."""
    cases = [case for case in CASES if all(word in case.name for word in arguments.words)]
    if not cases:
        raise argparse.ArgumentError(None, f"no case's name contains {' and '.join(arguments.words)}")
    devices = [_named(name) for name in arguments.device] if arguments.device else _one_of_each_model()

    print(_software())
    width, failed = max(len(case.name) for case in cases), 0
    for device in devices:
        print(f"\n{device}: {_hardware(device)}")
        for case in cases:
            print(f"  {case.name:{width}}  ", end="", flush=True)
            outcome = judge(case, device)
            print(_verdict(outcome), flush=True)
            failed += not outcome.passed
    total = len(devices) * len(cases)
    print(f"\n{total - failed} of {total} cases pass. Percentages are of the error that is allowed against fp64.")
    return 1 if failed else 0


def _gpus() -> dict[torch.device, str]:
    """Each GPU and its model."""
    return {
        torch.device(kind, index): module.get_device_name(index)
        for kind, module in (("cuda", torch.cuda), ("xpu", torch.xpu))
        for index in range(module.device_count())
    }


def _named(name: str) -> torch.device:
    gpus = _gpus()
    known = ["cpu", *{gpu.type for gpu in gpus}, *map(str, gpus)]
    if name not in known:
        raise argparse.ArgumentError(None, f"--device must be one of {', '.join(known)}, not {name}")
    return torch.device(name)


def _one_of_each_model() -> list[torch.device]:
    first = {model: gpu for gpu, model in reversed(_gpus().items())}
    return [torch.device("cpu"), *sorted(first.values(), key=lambda gpu: gpu.index)]


def _software() -> str:
    version = next((package.version for package in metadata.distributions(name="tilewright")), "(not installed)")
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("TILEWRIGHT_")]
    parts = [f"Tilewright {version}", f"PyTorch {torch.__version__}", f"Python {platform.python_version()}"]
    return "\n".join([", ".join([*parts, platform.platform()]), *settings])


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return DEVICES["cpu"].describe()
    if device.type == "xpu":
        return f"{torch.xpu.get_device_name(device)}, SYCL {torch.version.xpu}"
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return f"{gpu.name}, {gpu.gcnArchName}, HIP {torch.version.hip}"
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, CUDA {torch.version.cuda}"


def _verdict(outcome: Outcome) -> str:
    if outcome.exception is not None:
        return "FAILED\n" + textwrap.indent(outcome.exception, "    ")
    shown = outcome.failures or [max(outcome.errors, key=outcome.errors.__getitem__)]
    errors = ", ".join(f"{name} {outcome.errors[name]:.0%}" for name in shown)
    return f"{'ok' if outcome.passed else 'FAILED':6}  {errors:10}  {outcome.kernel}"
