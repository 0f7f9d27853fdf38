"""Fixtures that run one suite on every backend."""

import os
from pathlib import Path

# Before torch loads OpenMP: on a busy machine, spinning threads make small tests ten times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# The tests' kernels stay out of the user's cache, wherever that is.
os.environ["TILEWRIGHT_CACHE"] = str(Path(__file__).resolve().parents[2] / "build" / "cache")
# The product's objects linked with the emulators. An empty value selects the package's own library.
os.environ.setdefault(
    "TILEWRIGHT_LIBRARY", str(Path(__file__).resolve().parents[2] / "build/tests/libtilewright_torch_test.so")
)

import pytest
import torch
from hypothesis import HealthCheck, settings

from tilewright._native import ops

# The fixtures below hold no state that one example could leave for the next.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def _instruction_sets():
    facts = dict(line.split(": ", 1) for line in ops.cpu_info().splitlines())
    # A software model of an instruction set is too slow for the quick suite.
    return [
        pytest.param(name, marks=pytest.mark.full) if name.endswith("-model") else name
        for name in facts["supported"].split()
    ]


DEVICES = ["cpu", *[name for name in ("cuda", "xpu") if getattr(torch, name).is_available()]]
ARCHITECTURES = ["sm_80", "sm_90", "gfx942", "gfx1100", "gfx1201", "gfx90a", "gfx950", "xe2"]
# Only test builds have the emulator.
EMULATED = ARCHITECTURES if hasattr(ops, "gpu_emulate") else []
# Names for `gpu_emulate`. If there are any, only the tests that take a GPU run, and only on these.
CHOSEN_GPUS = os.environ.get("TILEWRIGHT_TEST_GPUS", "").split()
INSTRUCTION_SETS = _instruction_sets()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device, with its default kernels."""
    return request.param


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request):
    """Forces each CPU instruction set that this machine supports."""
    ops.cpu_select(request.param)
    yield request.param
    ops.cpu_select("")


def _use(backend):
    """Yields the device on which to make tensors. An emulated GPU runs CPU tensors."""
    if backend in DEVICES:
        yield backend
        return
    if backend in ARCHITECTURES and not EMULATED:
        pytest.skip("needs the test library")
    select = ops.gpu_emulate if backend in EMULATED + CHOSEN_GPUS else ops.cpu_select
    select(backend)
    yield "cpu"
    select("")


def _only_in_full_suite(names):
    return [pytest.param(name, marks=pytest.mark.full) for name in names]


@pytest.fixture(
    params=_only_in_full_suite(CHOSEN_GPUS) or INSTRUCTION_SETS + DEVICES[1:] + _only_in_full_suite(EMULATED[:4])
)
def backend(request):
    """The CPU once for each instruction set, each GPU, and then each emulated dialect."""
    yield from _use(request.param)


@pytest.fixture(params=CHOSEN_GPUS or DEVICES[1:] + EMULATED[:4] + _only_in_full_suite(EMULATED[4:]))
def gpu(request):
    """Each real and each emulated GPU."""
    yield from _use(request.param)


@pytest.fixture(params=[name for name in CHOSEN_GPUS if name.endswith("sm_90")] if CHOSEN_GPUS else ["cuda", "sm_90"])
def hopper(request):
    """An H100 or H200, and the emulator's."""
    if request.param == "cuda" and (
        "cuda" not in DEVICES or torch.version.hip or torch.cuda.get_device_capability() != (9, 0)
    ):
        pytest.skip("needs an H100 or H200")
    yield from _use(request.param)


def pytest_collection_modifyitems(items):
    if CHOSEN_GPUS:
        items[:] = [item for item in items if {"gpu", "backend", "hopper"} & set(item.fixturenames)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Tests run in every dtype on every backend, but float64 exists only to check the CPU's gradients."""
    try:
        return (yield)
    except (ValueError, RuntimeError) as error:
        if "float64, which only the CPU supports" in str(error):
            pytest.skip("GPUs have no float64 attention")
        raise


@pytest.fixture
def restore_fp32_precision():
    """`monkeypatch` cannot restore these settings, which are not real attributes."""
    saved = {module: module.fp32_precision for module in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)}
    yield
    for module, precision in saved.items():
        module.fp32_precision = precision


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
