"""`gpu_compile_for` fills the kernel cache, changes no result, and applies only to its own block and thread."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilewright as tw
from every_operation import OPERATIONS, assert_identical

QUICK_OPERATIONS = ("append_cache", "linear", "rms_norm", "route")


@pytest.fixture(autouse=True)
def _require_nvrtc():
    try:
        with tw.gpu_compile_for("sm_80"):
            pass
    except RuntimeError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


def _get_architecture():
    """The GPU architecture that this thread compiles for, or None."""
    rows = torch.ones(1, 1, 2, 16)
    return tw.explain(rows, rows, rows).get("architecture")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK_OPERATIONS else pytest.mark.full) for name in OPERATIONS]
)
def test_results_are_those_of_the_cpu(name):
    operation = OPERATIONS[name]
    inputs = operation.inputs(5, "cpu")
    expected = operation.run(inputs)
    with tw.gpu_compile_for("sm_80"):
        assert_identical(operation.run(inputs), expected)


def test_kernels_reach_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    with tw.gpu_compile_for("sm_86"):
        tw.rms_norm(torch.ones(2, 64))
    assert list((tmp_path / "kernels").glob("*norm*-sm_86-*"))


def test_other_threads_are_unaffected():
    with tw.gpu_compile_for("sm_80"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(_get_architecture).result() is None
        assert _get_architecture() == "sm_80"


def test_an_exception_restores_the_enclosing_architecture():
    with tw.gpu_compile_for("sm_80"):
        with pytest.raises((ValueError, RuntimeError), match="weight"), tw.gpu_compile_for("sm_90"):
            tw.rms_norm(torch.ones(2, 64), torch.ones(3))
        with pytest.raises(RuntimeError, match="not supported"), tw.gpu_compile_for("sm_70"):
            pass
        assert _get_architecture() == "sm_80"
    assert _get_architecture() is None
