"""Hopper's products with quantised weights: decoded in registers, and on FP8 instructions."""

import pytest
import torch

import moe_reference
import tilewright as tw
from quant_reference import FORMATS, check_linear, numbers, random_quantized, same
from reference import assert_matches
from test_quantized_linear import KINDS, every_code

BF16, FP16 = torch.bfloat16, torch.float16
full = pytest.mark.full


def _columns(device):
    """Enough tiles for half the card, and a ragged one."""
    return 8456 if device == "cuda" else 264


@pytest.mark.parametrize("format", [name if name == "int4" else pytest.param(name, marks=full) for name in FORMATS])
def test_decoding(hopper, format):
    x = torch.randn(150, 352 if format != "int4" else 384).to(hopper, BF16)
    weight = random_quantized(hopper, format, _columns(hopper), x.shape[1])
    assert tw.explain_linear(x, weight).startswith("hopper")
    check_linear(x, weight, torch.randn(_columns(hopper)).to(hopper, BF16))


@full
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_code_decodes_exactly(hopper, kind, dtype):
    weight = every_code(hopper, kind)
    x = torch.eye(32, dtype=dtype, device=hopper).repeat(270 if hopper == "cuda" else 5, 1)
    assert tw.explain_linear(x, weight).startswith("hopper")
    assert same(tw.linear(x, weight), x.cpu().double() @ numbers(weight).T)


@pytest.mark.parametrize(
    ("of_x", "of_weight"),
    [
        ("fp8-group", "fp8-block"),
        *[pytest.param(*pair, marks=full) for pair in [("fp8-row", "fp8-block"), ("fp8-group", "fp8-row")]],
    ],
)
def test_fp8_products(hopper, of_x, of_weight):
    x = tw.quantize(torch.randn(150, 400, device=hopper) * torch.rand(150, 1, device=hopper), of_x)
    weight = random_quantized(hopper, of_weight, _columns(hopper), 400)
    assert "FP8 products" in tw.explain_linear(x, weight)
    check_linear(x, weight)


@full
def test_a_long_fp8_sum_keeps_its_accuracy(hopper):
    x = tw.quantize(torch.rand(17, 8192, device=hopper) + 1, "fp8-row")
    weight = tw.quantize(torch.rand(2 * _columns(hopper), 8192, device=hopper) + 1, "fp8-row")
    assert "FP8 products" in tw.explain_linear(x, weight)
    check_linear(x, weight)


@full
@pytest.mark.parametrize(
    ("format", "interleaved"), [("int4", False), ("fp8-row", False), ("mxfp4", True), ("fp8-block", False)]
)
def test_moe(hopper, format, interleaved):
    E = 96 if hopper == "cuda" else 3
    ids, (x, _, _, weights, b_up, b_down) = moe_reference.layer(
        hopper, BF16, T=50 * E, E=E, H=128, inner=256, biased=True, skew=1 / E
    )
    up, down = random_quantized(hopper, format, E, 512, 128), random_quantized(hopper, format, E, 128, 256)
    out = tw.moe(x, up, down, ids, weights, b_up=b_up, b_down=b_down, interleaved=interleaved)
    tensors = [numbers(t) for t in (x, up, down, weights, b_up, b_down)]
    exact, plain = (
        moe_reference.moe(*[t.to(dtype) for t in tensors], ids=ids.cpu(), interleaved=interleaved)
        for dtype in (torch.float64, BF16)
    )
    assert_matches(out.cpu(), exact, plain)
