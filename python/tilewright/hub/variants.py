"""Describes this system to the native resolver."""

import importlib
import platform
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from importlib import metadata, util

import torch

from .._native import ops

_CPU_NAMES = {"arm64": "aarch64", "AMD64": "x86_64"}


@dataclass(frozen=True, kw_only=True)
class System:
    """Where a build is to run. A version starts with "major.minor"; an empty one means "absent"."""

    cpu: str = "x86_64"
    os: str = "linux"
    torch: str = ""
    cxx11_abi: bool | None = True
    backend: str = "cpu"
    backend_version: str = ""
    # A compute capability such as "9.0", or an AMD target such as "gfx942". Empty if there is no card to check.
    gpu: str = ""
    python: str = "3.10"
    free_threaded: bool = False
    macos: str = ""
    tvm_ffi: str = ""
    mlx: bool = False

    @staticmethod
    def detect(backend: str | None = None) -> "System":
        """This one. Its backend is what PyTorch was built for, unless `backend` is "cpu"."""
        name, version = ("cpu", "") if backend == "cpu" else _backend_of_torch()
        if backend not in (None, name):
            choices = " or ".join(map(repr, dict.fromkeys(["cpu", name])))
            raise ValueError(f"backend must be {choices} with this PyTorch, not {backend!r}")
        os = platform.system().lower()
        return System(
            cpu=_CPU_NAMES.get(platform.machine(), platform.machine()),
            os=os,
            torch=str(torch.__version__),
            cxx11_abi=torch.compiled_with_cxx11_abi() if os == "linux" else None,
            backend=name,
            backend_version=version,
            gpu=_current_gpu() if name in ("cuda", "rocm") else "",
            python=platform.python_version(),
            free_threaded=bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
            macos=platform.mac_ver()[0],
            tvm_ffi=next((package.version for package in metadata.distributions(name="apache-tvm-ffi")), ""),
            mlx=util.find_spec("mlx") is not None,
        )


@dataclass(frozen=True)
class Decision:
    variant: str
    accepted: bool
    reason: str
    # Whether the name is a variant's at all.
    well_formed: bool = True

    def __str__(self) -> str:
        return f"{self.variant}: {self.reason}"


def resolve(
    names: Iterable[str], system: System | None = None, *, archs: Mapping[str, Sequence[str]] | None = None
) -> list[Decision]:
    """One decision per name, the accepted ones first, in order of preference.

    `archs` gives the GPU architectures that a name's metadata lists.
    """
    listed = list(names)
    if isinstance(names, str) or not all(isinstance(name, str) for name in listed):
        raise TypeError("resolve: names must be a list of strings")
    arguments = (
        [_printable(name) for name in listed],
        [_printable(" ".join((archs or {}).get(name, ()))) for name in listed],
        *[_printable(fact) if isinstance(fact, str) else fact for fact in astuple(system or System.detect())],
    )
    try:
        lines = ops.resolve_variants(*arguments)
    except RuntimeError as error:
        # Some releases of PyTorch give every native error this type.
        raise ValueError(str(error)) from None
    rows = (line.split(" ", 3) for line in lines.splitlines())
    return [Decision(listed[int(at)], accepted == "1", reason, formed == "1") for at, accepted, formed, reason in rows]


def _printable(text: str) -> str:
    """A folder's name may hold line breaks, or bytes that are not UTF-8."""
    return text.encode("unicode_escape").decode()


def _backend_of_torch() -> tuple[str, str]:
    accelerator = getattr(torch.accelerator.current_accelerator(), "type", None)
    if accelerator == "tpu":
        return "tpu", ""
    if hasattr(torch, "neuron"):
        return "neuron", ""
    if torch.version.cuda:
        return "cuda", torch.version.cuda
    if torch.version.hip:
        # HIP has its own numbers: ROCm 10.1 comes with HIP 7.16.
        return "rocm", getattr(torch.version, "rocm", None) or torch.version.hip
    if torch.backends.mps.is_available():
        return "metal", ""
    if torch.version.xpu:
        return "xpu", f"{torch.version.xpu[:4]}.{int(torch.version.xpu[4:6])}"
    if torch._C._get_privateuse1_backend_name() == "npu":
        return "cann", importlib.import_module("torch_npu.utils.collect_env").get_cann_version()
    return "cpu", ""


def _current_gpu() -> str:
    if not torch.cuda.is_available():
        return ""
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return str(card.gcnArchName) if torch.version.hip else f"{card.major}.{card.minor}"
