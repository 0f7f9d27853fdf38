"""The vendors' compilers build the matmul kernels for every family of cards, which needs no card."""

import pytest
import torch

import tilewright as tw
from test_gpu_compile import AMD, NVIDIA, _cases, _compiling_for, _portable_instruction
from tilewright._native import ops

pytestmark = pytest.mark.skipif(not hasattr(ops, "gpu_emulate"), reason="needs a build with the tests")

# Tokens and dtypes, which choose the tiles.
VARIANTS = {
    "few": (1, torch.bfloat16),
    "some": (64, torch.float16),
    "many": (1024, torch.bfloat16),
    "fp32": (1024, torch.float32),
}


@pytest.fixture(autouse=True)
def _portable_kernels(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_GPU", "portable")


@pytest.mark.parametrize(("architecture", "variant"), _cases(NVIDIA + AMD, VARIANTS, quick=[("sm_90", "many")]))
def test_training_spills_nothing(architecture, variant):
    tokens, dtype = VARIANTS[variant]
    shapes = (tokens, 256), (4, 256, 256), (4, 256, 128), (4, 256), (4, 256), (tokens, 4)
    x, w_up, w_down, b_up, b_down, logits = [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    with _compiling_for(architecture):
        weights, ids = tw.route(logits.detach(), 2)
        out = tw.moe(x, w_up, w_down, ids, weights.requires_grad_(), b_up=b_up, b_down=b_down)
        out.backward(torch.zeros_like(out))
        # Several kernels have one name, so each report is read by itself.
        reports = [dict(field.split("=") for field in line.split()) for line in ops.gpu_reports().splitlines()]
    products = [report for report in reports if report["entry"].endswith(("grouped_product", "outer_products"))]
    assert len(products) == 6
    if dtype != torch.float32 or not architecture.startswith("gfx1"):
        assert all(report["matrix"].startswith(_portable_instruction(architecture)) for report in products), products
    for report in reports:
        assert report["spill_bytes"] == report["stack_bytes"] == "0", report
