"""The vendors' compilers build the kernels on rows for every family of cards, without spills."""

import pytest
import torch

import tilewright as tw
from test_gpu_compile import AMD, NVIDIA, _cases, _compiling_for, pytestmark  # noqa: F401 (the mark applies here too)

KERNELS = {"gated", "rms_norm", "rms_norm_backward", "finish_weight_gradient", "rotary"}
SHAPES = [(torch.bfloat16, 4096), (torch.float16, 8192), (torch.float32, 4096), (torch.bfloat16, 769)]
SHAPES += [(torch.bfloat16, 128), (torch.bfloat16, 16384), (torch.float32, 50000)]


@pytest.mark.parametrize(
    ("architecture", "shape"),
    _cases(NVIDIA + AMD, SHAPES, quick=[("sm_90", SHAPES[0]), ("gfx942", SHAPES[0])]),
    ids=str,
)
def test_training(architecture, shape):
    dtype, width = shape
    x, weight = (torch.zeros(size, dtype=dtype, requires_grad=True) for size in ((4, width), (width,)))
    table = torch.zeros(4, 64, dtype=dtype)
    calls = [
        lambda: tw.gated(x, x),
        lambda: tw.rms_norm(x, weight),
        lambda: tw.rms_norm(x, weight, residual=x),
        lambda: tw.rotary(x, table, table, key=x, full_tables=True),
    ]
    seen = set()
    for call in calls:
        results = []
        for step in (lambda to=results, f=call: to.append(f()), lambda to=results: _backward(to[0])):
            with _compiling_for(architecture) as reports:
                step()
            seen |= set(reports)
            for report in reports.values():
                assert int(report["spill_bytes"]) == int(report["stack_bytes"]) == 0, report
    assert seen == KERNELS


def _backward(outputs):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.backward(outputs, [torch.zeros_like(x) for x in outputs])
