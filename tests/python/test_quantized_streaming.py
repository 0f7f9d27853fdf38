"""NVIDIA's kernel for quantised weights and few rows, against dequantising and then multiplying."""

import pytest
import torch

import moe_reference
import tilewright as tw
from conftest import DEVICES, EMULATED, _use
from quant_reference import FORMATS, assert_product, check_linear, numbers, random_quantized, same
from reference import assert_matches
from test_gpu_compile import NVIDIA, _cases, _compiling_for
from test_quantized_linear import BF16, FP16, rows_of

CARDS = ["cuda"] if "cuda" in DEVICES and not torch.version.hip else []


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture(params=CARDS + EMULATED[:1])
def nvidia(request):
    yield from _use(request.param)


def check_streamed(x, weight, tiles=""):
    bias = torch.randn(weight.codes.shape[0]).to(x.device, x.dtype)
    explanation = tw.explain_linear(x, weight, bias)
    assert explanation.startswith("streaming") and tiles in explanation
    check_linear(x, weight, bias)


@pytest.mark.parametrize(
    ("format", "rows", "columns", "depth", "dtype"),
    [
        ("int4", 13, 264, 1408, BF16),
        ("fp8-block", 3, 136, 1104, BF16),
        full("int4", 1, 72, 4096, FP16),
        full("int4", 9, 40, 128, BF16),
        full("nvfp4", 16, 264, 1056, FP16),
        full("mxfp4", 8, 72, 2880, BF16),
        full("fp8-row", 16, 264, 1040, FP16),
        full("mxfp8", 11, 8, 1056, BF16),
        full("int8", 2, 40, 16, BF16),
    ],
)
def test_each_tiling(nvidia, format, rows, columns, depth, dtype):
    weight = random_quantized(nvidia, format, columns, depth, dtype=dtype)
    check_streamed(rows_of(nvidia, rows, depth, dtype), weight, "8 x 32" if rows <= 8 else "16 x")


@pytest.mark.full
@pytest.mark.parametrize("group", [16, 32, 64, 256])
def test_groups_with_scales_stored_by_depth(nvidia, group):
    dense = random_quantized(nvidia, "int4", 40, 768, group_size=group)
    scales, offsets = dense.scales.mT.contiguous().mT, dense.offsets.mT.contiguous().mT
    weight = tw.Quantized(dense.codes, scales, offsets, packing=dense.packing, block=dense.block)
    check_streamed(rows_of(nvidia, 4, 768), weight)


@pytest.mark.full
def test_infinities_and_nan_stay_in_their_rows(nvidia):
    """The infinity is in the last chunk, which lanes past the depth read again."""
    weight, x = random_quantized(nvidia, "int4", 40, 160, group_size=32), rows_of(nvidia, 3, 160)
    x[0, -1], x[2, 5] = torch.inf, torch.nan
    out = tw.linear(x, weight)
    assert same(out[::2], x[::2].cpu().double() @ numbers(weight).T)
    assert_product(out[1], x[1], weight)


@pytest.mark.parametrize(
    ("format", "tokens", "interleaved"),
    [("int4", 3, False), full("fp8-row", 15, False), full("mxfp4", 16, True), full("fp8-block", 36, False)],
)
def test_moe(nvidia, format, tokens, interleaved):
    experts = 4 if tokens <= 16 else 16
    shapes = [(tokens, 256), (tokens, 2), (experts, 256), (experts, 256)]
    x, weights, b_up, b_down = (torch.randn(shape).to(nvidia, BF16) for shape in shapes)
    # The first expert has more rows than a tile, and one pair is skipped.
    ids = torch.stack([torch.zeros(tokens), torch.randint(experts, (tokens,))], 1).to(nvidia, torch.int32)
    ids[0, 1] = -1
    up, down = (random_quantized(nvidia, format, experts, *shape) for shape in [(256, 256), (256, 128)])
    options = {"b_up": b_up, "b_down": b_down, "interleaved": interleaved}
    assert "streaming" in str(tw.explain_moe(x, up, down, ids, weights, **options))
    exact = [numbers(each) for each in (x, up, down, weights, b_up, b_down)]
    runs = [
        moe_reference.moe(*[each.to(dtype) for each in exact], ids=ids.cpu(), interleaved=interleaved)
        for dtype in (torch.float64, BF16)
    ]
    assert_matches(tw.moe(x, up, down, ids, weights, **options).cpu(), *runs)


def test_other_products_keep_the_portable_kernel(nvidia):
    weight, x = random_quantized(nvidia, "int4", 32, 128), rows_of(nvidia, 17, 128)
    assert tw.explain_linear(x[:1], weight, batch_invariant=True).startswith("portable")
    for other in (x, x[:1].float(), rows_of(nvidia, 1, 129)[:, 1:]):
        assert not tw.explain_linear(other, weight).startswith("streaming")


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("format", ["int4", "fp8-row"])
def test_layers_that_fill_a_card(card, format):
    for columns, depth in [(14336, 1024), (4096, 4096)]:
        weight = random_quantized(card, format, columns, depth)
        for rows in (1, 16):
            check_streamed(rows_of(card, rows, depth), weight)


VARIANTS = {f"{format}-{rows}": (format, rows) for format in FORMATS[1:] for rows in (1, 16)}


@pytest.mark.skipif(not EMULATED, reason="needs a build with the tests")
@pytest.mark.parametrize(("architecture", "variant"), _cases(NVIDIA, VARIANTS, quick=[("sm_90", "int4-16")]))
def test_spills_nothing(architecture, variant):
    format, rows = VARIANTS[variant]
    weight = tw.quantize(torch.zeros(256, 1024, dtype=BF16), format)
    with _compiling_for(architecture) as reports:
        tw.linear(torch.zeros(rows, 1024, dtype=BF16), weight)
    assert reports["quantized_product"]["spill_bytes"] == reports["quantized_product"]["stack_bytes"] == "0"
