"""What can be checked of PyTorch's XPU build without one. `.ci/sycl` runs the kernels."""

import os
import shlex
import subprocess
import sys
import types

import pytest
import torch

from tilewright import _arguments

# A library of this name is what tells an XPU build from the others.
SCRIPT = """
import ctypes, torch
ctypes.CDLL({library!r})
from tilewright._native import ops
print(ops.gpu_info())
"""


def _empty_library(path):
    path.parent.mkdir(exist_ok=True)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    subprocess.run([*compiler, "-shared", "-xc++", os.devnull, "-o", path], check=True)
    return str(path)


@pytest.mark.skipif(torch.version.xpu is not None, reason="this PyTorch has a SYCL runtime")
@pytest.mark.parametrize(
    ("runtime", "advice"),
    [
        (None, "need the SYCL runtime (libsycl.so), which was not found. Install an XPU build of PyTorch"),
        ("libsycl.so.71.0.0", "need the SYCL driver (libtilewright_sycl.so.71), which was not found. Install"),
    ],
)
def test_what_is_missing_is_named_with_a_remedy(tmp_path, runtime, advice):
    if runtime:
        _empty_library(tmp_path / "lib" / runtime)
    script = f"import sys; sys.path[:] = {sys.path!r}" + SCRIPT.format(
        library=_empty_library(tmp_path / "libtorch_xpu.so")
    )
    environment = {**os.environ, "TILEWRIGHT_SYCL_ROOT": str(tmp_path), "LD_LIBRARY_PATH": ""}
    report = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
    facts = dict(line.split(": ", 1) for line in report.splitlines())
    assert advice in facts["driver"]
    assert "nvidia compiler" not in facts
    if runtime:
        assert f"scripts/build-sycl-driver {tmp_path} " in facts["driver"]
        assert "libsycl-jit.so), which was not found" in facts["intel compiler"]


@pytest.mark.parametrize("allowed", [False, True])
def test_xpu_tensors_follow_onednns_flag(monkeypatch, allowed):
    monkeypatch.setattr(torch._C, "_get_onednn_allow_tf32", lambda: allowed)
    tensor = types.SimpleNamespace(is_cpu=False, device=torch.device("xpu"), dtype=torch.float32)
    assert _arguments.precision_flags(tensor, None) == (_arguments.FRAMEWORK_TF32 if allowed else 0)
