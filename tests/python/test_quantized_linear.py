"""Products with quantised weights, against dequantising and then multiplying."""

import ctypes
import itertools
import mmap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_reference
import tilewright as tw
from quant_reference import FORMATS, assert_product, check_linear, numbers, random_quantized, same
from reference import assert_matches

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
KINDS = [E4M3, FNUZ, torch.int8, "int4", "uint4", "e2m1"]
# From this depth, AVX-512 multiplies some dozens of rows by a kernel of its own.
STRIP_DEPTH = 512


def rows_of(device, rows, depth, dtype=BF16):
    return torch.randn(rows, depth).to(device, dtype)


def every_code(device, kind, depth=32):
    """Each byte, in each place of a row. A NaN would hide the rest of its row, so each has a row of its own."""
    codes = ((torch.arange(256)[:, None] + 37 * torch.arange(depth)) % 256).to(torch.uint8)
    if isinstance(kind, str):
        return tw.Quantized(codes[:, : depth // 2].contiguous(), torch.full((256, 1), 2.0), packing=kind).to(device)
    is_nan = codes.view(kind).float().isnan()
    codes[is_nan & (torch.arange(256) % 8 != 0)[:, None]] = 1
    return tw.Quantized(codes.view(kind), row_scales=torch.full((256,), 2.0)).to(device)


def check_every_code(device, kind, rows, dtype, depth=32):
    weight = every_code(device, kind, depth)
    x = torch.eye(depth, dtype=dtype, device=device)[-32:]
    out = torch.cat([tw.linear(some, weight) for some in x.split(rows)])
    assert same(out, x.cpu().double() @ numbers(weight).T)
    assert out.isnan().any() == (kind in (E4M3, FNUZ))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_code_decodes_exactly(isa, kind):
    for rows, dtype in [(1, BF16), (32, BF16), (3, FP16), (1, FP32)]:
        check_every_code("cpu", kind, rows, dtype)
    for dtype in (BF16, FP32):
        check_every_code("cpu", kind, 32, dtype, STRIP_DEPTH)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_code_decodes_exactly_on_gpus(gpu, kind, dtype):
    check_every_code(gpu, kind, 16, dtype)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_streamed_and_packed(isa, format):
    weight = random_quantized("cpu", format, 83, 672)
    for rows in (1, 2, 3, 7, 19):
        check_linear(rows_of("cpu", rows, 672), weight, torch.randn(83).to(BF16))
    for dtype in (FP16, FP32):
        for rows in (1, 19):
            check_linear(rows_of("cpu", rows, 672, dtype), weight)


def weights_with_zero_features(kind, features, depth):
    """Random codes whose `features` are exactly zero in every second column. The unsigned kinds have offsets."""
    zero_code = {"e2m1": 0, "int4": 0, "uint4": 7, torch.uint8: 113}[kind]
    codes = torch.randint(256 if kind is torch.uint8 else 16, (83, depth), dtype=torch.uint8)
    codes[::2, features] = zero_code
    scales = torch.randint(64, 256, (83, depth // 32)) / 1024
    offsets = -zero_code * scales if zero_code else None
    if kind is torch.uint8:
        return tw.Quantized(codes, scales, offsets, block=(1, 32))
    return tw.Quantized(codes[:, ::2] | codes[:, 1::2] << 4, scales, offsets, packing=kind, block=(1, 32))


@pytest.mark.parametrize("kind", ["e2m1", "int4", "uint4", torch.uint8], ids=str)
@pytest.mark.parametrize("features", [[5], [0, 1, 130, 671], list(range(3, 672, 8))], ids=len)
def test_outliers_that_meet_zero_weights_cost_no_accuracy(isa, kind, features):
    weight = weights_with_zero_features(kind, features, 672)
    for (dtype, magnitude), rows in itertools.product([(FP32, 1e2), (FP32, 1e6), (BF16, 1e9)], (1, 3, 7, 19)):
        x = rows_of("cpu", rows, 672, dtype)
        x[-1, features] *= magnitude
        exact = x.double() @ numbers(weight).T
        plain = x @ numbers(weight).to(dtype).T
        out = tw.linear(x, weight)
        for columns in (slice(0, None, 2), slice(1, None, 2)):
            assert_matches(out[:, columns], exact[:, columns], plain[:, columns])


@pytest.mark.parametrize(
    "format", ["int4", *[pytest.param(name, marks=pytest.mark.full) for name in FORMATS if name != "int4"]]
)
def test_each_format_on_gpus(gpu, format):
    check_linear(rows_of(gpu, 5, 1024), random_quantized(gpu, format, 72, 1024), torch.randn(72).to(gpu, BF16))


@pytest.mark.full
@pytest.mark.parametrize(
    ("format", "rows", "columns", "depth", "dtype"),
    [
        ("int4", 17, 136, 768, BF16),
        ("nvfp4", 64, 136, 320, FP16),
        ("fp8-block", 131, 136, 336, BF16),
        ("mxfp4", 131, 72, 96, FP32),
        ("int4", 3, 37, 48, FP16),
        ("fp8-row", 3, 37, 45, BF16),
        ("int4", 2, 64, 4224, BF16),
        ("fp8-block", 40, 72, 4112, BF16),
    ],
)
def test_each_tiling(gpu, format, rows, columns, depth, dtype):
    weight = random_quantized(gpu, format, columns, depth, dtype=dtype)
    check_linear(rows_of(gpu, rows, depth, dtype), weight, torch.randn(columns).to(gpu, dtype))


@settings(max_examples=60)
@given(
    st.sampled_from(FORMATS),
    st.integers(0, 40),
    st.integers(0, 150),
    st.integers(1, 700),
    st.integers(0, 7),
    st.booleans(),
)
def test_any_shape_and_strides(isa, format, rows, columns, depth, shift, turned):
    depth = -(-depth // 32) * 32 if "4" in format else depth
    options = {"group_size": 16 << shift % 4} if format in ("int8", "fp8-group", "fp8-block") and shift < 6 else {}
    dense = random_quantized("cpu", format, columns, depth, **options)
    wider = torch.full((columns, dense.codes.shape[1] + shift), 0xFF, dtype=torch.uint8).view(dense.codes.dtype)
    parts = {name: x.mT.contiguous().mT if turned and x.dim() == 2 else x for name, x in dense.parts().items()}
    parts["codes"] = wider[:, shift:].copy_(dense.codes)
    check_linear(
        rows_of("cpu", rows, depth + 1)[:, 1:], tw.Quantized(**parts, packing=dense.packing, block=dense.block)
    )


@pytest.mark.parametrize(("group", "depth"), [(16, 48), (32, 96), (96, 96), (256, 4608), (128, 9216)])
def test_int4_groups(isa, group, depth):
    weight = random_quantized("cpu", "int4", 33, depth, group_size=group, dtype=FP32)
    for rows in (1, 6, 9):
        check_linear(rows_of("cpu", rows, depth), weight)


@pytest.mark.parametrize(
    ("of_x", "of_weight"),
    [("fp8-row", "fp8-row"), ("fp8-group", "fp8-block"), ("fp8-row", "int4"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4")],
)
def test_quantised_activations(backend, of_x, of_weight):
    weight = random_quantized(backend, of_weight, 144, 256)
    for rows in (3, 130):
        x = tw.quantize(torch.randn(2, rows, 256, device=backend) * torch.rand(2, rows, 1, device=backend), of_x)
        assert check_linear(x, weight, torch.randn(144).to(backend, BF16)).dtype == BF16


def test_fnuz_products(backend):
    x = tw.quantize(rows_of(backend, 9, 128), "fp8-row", fp8=FNUZ)
    check_linear(x, random_quantized(backend, "fp8-row", 40, 128, fp8=FNUZ), dtype=FP16)


@pytest.mark.parametrize(
    ("format", "interleaved"), [("int4", False), ("fp8-row", False), ("nvfp4", True), ("fp8-block", False)]
)
@pytest.mark.parametrize("tokens", [2, 70])
def test_moe(backend, format, interleaved, tokens):
    ids, (x, _, _, weights, b_up, b_down) = moe_reference.layer(backend, BF16, T=tokens, H=64, inner=96, biased=True)
    ids[0, 0] = -1
    up, down = random_quantized(backend, format, 4, 192, 64), random_quantized(backend, format, 4, 64, 96)
    out = tw.moe(x, up, down, ids, weights, b_up=b_up, b_down=b_down, interleaved=interleaved)
    exact = [numbers(each) for each in (x, up, down, weights, b_up, b_down)]
    runs = [
        moe_reference.moe(*[each.to(dtype) for each in exact], ids=ids.cpu(), interleaved=interleaved)
        for dtype in (torch.float64, BF16)
    ]
    assert_matches(out.cpu(), *runs)


def test_grouped_linear(device):
    weight, x = random_quantized(device, "mxfp4", 3, 40, 64), rows_of(device, 30, 64)
    out = tw.grouped_linear(x, weight, tw.Groups(torch.tensor([2, 2, 25], device=device)))
    assert_product(out[:2], x[:2], weight[0])
    assert_product(out[2:25], x[2:25], weight[2])
    assert not out[25:].any()


def test_gradients_reach_x_and_the_bias(device):
    weight = random_quantized(device, "int4", 24, 64)
    tensors = [torch.randn(2, 3, 64).to(device, BF16), torch.randn(24).to(device, BF16)]
    dense = numbers(weight).to(device)
    moe_reference.check(lambda x, b: tw.linear(x, weight, b), lambda x, b: x @ dense.to(x.dtype).T + b, tensors)
    weight.scales.requires_grad_()
    with pytest.raises(RuntimeError, match="have no gradient"):
        tw.linear(tensors[0], weight).sum().backward()


def test_a_gradient_is_not_lost_through_a_quantised_x(device):
    x, weight = rows_of(device, 2, 32).requires_grad_(), rows_of(device, 32, 32).requires_grad_()
    codes = tw.quantize(weight, "fp8-row")
    tw.linear(x, codes).sum().backward()
    assert x.grad.any() and weight.grad is None
    with pytest.raises(RuntimeError, match="quantised x has no backward"):
        (tw.linear(tw.quantize(x, "fp8-row"), codes) + x).sum().backward()


def test_gradients_pass_through_quantised_experts(device):
    ids, (x, _, _, weights) = moe_reference.layer(device, FP32, H=32, inner=32)
    up, down = random_quantized(device, "int8", 4, 64, 32), random_quantized(device, "int8", 4, 32, 32)
    dense = [numbers(each).to(device) for each in (up, down)]
    moe_reference.check(
        lambda x, w: tw.moe(x, up, down, ids, w),
        lambda x, w: moe_reference.moe(x, *[each.to(x.dtype) for each in dense], w, ids=ids),
        [x, weights],
    )


def test_bits_depend_on_neither_threads_nor_other_rows(device, set_threads):
    weight, x = random_quantized(device, "int4", 520, 4096), rows_of(device, 40, 4096)
    results = []
    for threads in (1, 2):
        set_threads(threads)
        results.append([tw.linear(x[:rows], weight) for rows in (1, 40)])
    assert all(map(torch.equal, *results))
    assert torch.equal(tw.linear(x[:1], weight, batch_invariant=True), tw.linear(x, weight, batch_invariant=True)[:1])


def test_activations_keep_all_their_bits(isa):
    """The only weight that counts meets an element far smaller than its neighbours."""
    codes = torch.zeros(16, 64, dtype=torch.uint8)
    codes[:, 1] = torch.arange(16)
    weight = tw.Quantized(codes, torch.ones(16, 1), packing="int4")
    for ratio in (1, 2.0**-7, 2.0**-13):
        x = torch.full((1, 128), 3.0, dtype=BF16)
        x[0, 2] = 1.0078125 * ratio
        assert torch.equal(tw.linear(x, weight), (x.double() @ numbers(weight).T).to(BF16))


@pytest.mark.parametrize("rows", [7, 40])
@pytest.mark.parametrize("kind", [torch.int8, "int4", "e2m1"], ids=str)
def test_no_element_is_lost_among_far_larger_ones(isa, kind, rows):
    """The weights copy x, a few of whose elements are too small or too large to share an exponent with the rest."""
    ones = torch.eye(288, dtype=torch.uint8) * (2 if kind == "e2m1" else 1)
    if kind is torch.int8:
        weight = tw.Quantized(ones.view(kind), row_scales=torch.ones(288))
    else:
        weight = tw.Quantized(ones[:, ::2] | ones[:, 1::2] << 4, torch.ones(288, 9), packing=kind, block=(1, 32))
    powers = torch.randint(-60, 60, (rows, 288)) * (torch.rand(rows, 288) < 0.02)
    x = (torch.randn(rows, 288) * 2.0**powers).to(BF16)
    assert ("as integers" in tw.explain_linear(x, weight)) == (isa in ("avx2", "neon-bf16-i8mm"))
    assert torch.equal(tw.linear(x, weight), x)


@pytest.mark.parametrize("format", ["int4", "int8", "mxfp4", "nvfp4"])
def test_rows_of_any_spread_and_size(isa, format):
    weight = random_quantized("cpu", format, 40, 416)
    for rows, spread, size in itertools.product((1, 7, 20), (0, 1, 8), (2.0**-90, 1, 2.0**100)):
        x = torch.randn(rows, 416).relu() * 2 ** (spread * torch.rand(rows, 416)) * size
        check_linear(x.to(BF16), weight)


@pytest.mark.parametrize("rows", [1, 3, 7, 20])
@pytest.mark.parametrize("format", ["int4", "int8", "mxfp4", "fp8-block"])
def test_infinities_and_nan_pass_as_in_a_plain_product(isa, format, rows):
    for depth, special in itertools.product((256, STRIP_DEPTH + 32), (torch.inf, -torch.inf, torch.nan)):
        weight, x = random_quantized("cpu", format, 40, depth), rows_of("cpu", rows, depth)
        x[-1, 133] = special
        out = tw.linear(x, weight)
        assert same(out[-1], x[-1].double() @ numbers(weight).T)
        assert_product(out[:-1], x[:-1], weight)


def test_plain_weights_and_any_rank(device):
    weight = random_quantized(device, "fp8-row", 8, 32)
    for shape in [(32,), (2, 3, 4, 32), (2, 0, 32)]:
        x = torch.randn(shape).to(device, BF16)
        check_linear(x, weight)
        check_linear(x.transpose(0, -2) if x.dim() > 2 else x, weight.dequantize())
        check_linear(x, weight.dequantize().T.contiguous().T)
    with torch.autocast(device, BF16):
        assert tw.linear(torch.randn(2, 32, device=device), weight).dtype == BF16


def test_explain_names_the_path():
    weight = random_quantized("cpu", "int4", 32, 64)
    assert "1 experts streamed" in tw.explain_linear(rows_of("cpu", 1, 64), weight)
    assert tw.explain_linear(tw.quantize(rows_of("cpu", 40, 64), "fp8-row"), weight).startswith(
        "x is decoded first; cpu"
    )


def test_many_rows(device):
    """A GPU hands these to its vendor's library."""
    x, bias = torch.randn(2, 260, 64).to(device, BF16), torch.randn(32).to(device, BF16)
    check_linear(x, random_quantized(device, "nvfp4", 32, 64), bias)
    for format in ("fp8-row", "fp8-tensor"):
        check_linear(tw.quantize(x, format), random_quantized(device, format, 32, 64), bias)


@pytest.mark.parametrize("rows", [1, 20])
def test_unsigned_bytes_with_offsets(backend, rows):
    codes, scales = torch.randint(256, (40, 192), dtype=torch.uint8), torch.randint(1, 256, (40, 3)) / 65536
    weight = tw.Quantized(codes, scales, -scales * torch.randint(100, 150, (40, 3)), block=(1, 64)).to(backend)
    check_linear(rows_of(backend, rows, 192), weight)
    assert same(weight.dequantize(), numbers(weight).to(BF16))


def test_compiles_whole(device):
    weight, experts = random_quantized(device, "int4", 32, 64), random_quantized(device, "mxfp4", 2, 32, 32)

    def model(x):
        hidden = tw.linear(tw.quantize(x, "fp8-row"), weight) + tw.linear(x, weight)
        ids = torch.zeros(len(x), 1, dtype=torch.int32, device=device)
        return tw.moe(hidden, experts, experts, ids, hidden[:, :1], gate="gelu")

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 11):
        x = rows_of(device, rows, 64)
        assert torch.equal(compiled(x), model(x))


def _codes(*shape, dtype=E4M3):
    return torch.zeros(shape, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (tw.Quantized(_codes(8, 96), row_scales=torch.ones(7)), r"row scales of weight must have shape \[1,8\]"),
        (tw.Quantized(_codes(8, 96), row_scales=torch.ones(8).half()), "must have dtype float32"),
        (tw.Quantized(_codes(8, 96), torch.ones(3, 8), block=(1, 32)), r"scales of weight must have shape \[1,8,3\]"),
        (tw.Quantized(_codes(8, 96), torch.ones(8, 2), block=(1, 48)), "power of two"),
        (tw.Quantized(_codes(8, 96), torch.ones(8, 1), torch.ones(8, 1)), "FP8 weights cannot"),
        (tw.Quantized(_codes(8, 96), torch.ones(8, 1).long()), "scales of weight must have dtype"),
        (tw.Quantized(_codes(8, 64), row_scales=torch.ones(8)), "takes 64 features"),
        (tw.Quantized(_codes(96, 8).T, row_scales=torch.ones(8)), "last stride 1"),
        (tw.Quantized(_codes(8, 96, dtype=torch.uint8), row_scales=torch.ones(8)), "FP8 dtype or int8"),
        (tw.Quantized(_codes(8, 96, dtype=torch.float8_e5m2), row_scales=torch.ones(8)), "only activations"),
        (tw.Quantized(_codes(8, 48, dtype=torch.int8), torch.ones(8, 2), packing="int4", block=(1, 64)), "ragged"),
        (tw.Quantized(_codes(2, 8, 96), row_scales=torch.ones(2, 8)), "2 dimensions"),
        (tw.Quantized(_codes(8, 96), row_scales=torch.ones(8)).to("meta"), "weight is on meta, but x is on cpu"),
        (_codes(8, 96), "weight must have dtype bfloat16"),
    ],
)
def test_bad_weights_raise(weight, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        tw.linear(rows_of("cpu", 2, 96), weight)


def test_mixed_flavours_raise():
    x = tw.quantize(rows_of("cpu", 2, 32), "fp8-row", fp8=FNUZ)
    with pytest.raises((ValueError, RuntimeError), match="mix FP8 flavours"):
        tw.linear(x, random_quantized("cpu", "fp8-row", 8, 32))


@pytest.mark.parametrize("format", ["fp8-block", "int8", "int4", "nvfp4"])
@pytest.mark.parametrize("depth", [48, STRIP_DEPTH + 48])
def test_nothing_is_read_past_a_tensor(isa, format, depth):
    def before_a_guard(tensor):
        """A copy that ends where an unreadable page begins."""
        end = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = torch.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), dtype=torch.uint8)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + end), mmap.PAGESIZE, 0) == 0
        return pages[end - tensor.nbytes : end].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    plain = before_a_guard(rows_of("cpu", 5, depth))
    weight = tw.quantize(plain, format).map(before_a_guard)
    assert same(weight.dequantize(), tw.quantize(plain.clone(), format).dequantize())
    for rows, weights in itertools.product((1, 9, 20), (weight, plain)):
        check_linear(before_a_guard(rows_of("cpu", rows, depth)), weights)


def test_assigned_fields_take_effect(device):
    x, weight = rows_of(device, 3, 64), random_quantized(device, "int4", 8, 64)
    for format in ("mxfp4", "fp8-row", "nvfp4"):
        source = random_quantized(device, format, 8, 64)
        for name in ("codes", "scales", "offsets", "row_scales", "packing", "block"):
            setattr(weight, name, getattr(source, name))
        assert torch.equal(tw.linear(x, weight), tw.linear(x, source))
        assert torch.equal(weight.dequantize(), source.dequantize())
    with pytest.raises(TypeError, match="scales must be a tensor"):
        weight.scales = 2.0
