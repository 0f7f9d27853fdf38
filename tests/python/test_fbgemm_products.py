"""FBGEMM's quantisers and products, against the formulas of their interface."""

import pytest
import torch

from quant_reference import assert_product, same, spread, unpack
from tilewright.dropin import fbgemm

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
SIZES = [3, 0, 130, 7]


@pytest.fixture(autouse=True)
def _on_device(device):
    with torch.device(device):
        yield


def sample(*shape):
    return (torch.randn(shape) * 2 ** torch.randn(*shape[:-1], 1)).to(BF16)


def cast(x):
    return x.clamp(-448, 448).to(E4M3)


def fp8(*shape):
    """Codes, row scales, and what they stand for."""
    codes, scales = cast(torch.randn(shape) * 50), torch.rand(shape[:-1]) / 100
    return codes, scales, codes.double() * scales.double()[..., None]


def check(out, x, w, bias=None):
    with torch.device("cpu"):
        assert_product(out, x, w, bias)


def check_groups(out, x, w, sizes=SIZES):
    for parts in zip(out.split(sizes), x.split(sizes), w, strict=True):
        check(*parts)


def by_blocks(codes, scales, block):
    with torch.device("cpu"):
        return codes.cpu().double() * spread(scales, block, codes.shape)


def test_operators_divide_by_the_scale():
    x, cap = sample(2, 5, 33), torch.tensor([2.0])
    x[0, 0] = 0
    rows = x.float().flatten(0, 1)
    for operator, largest in [
        (fbgemm.quantize_fp8_per_row, rows.abs().amax(1, keepdim=True)),
        (fbgemm.quantize_fp8_per_col, rows.abs().amax(0)),
        (fbgemm.quantize_fp8_per_tensor, rows.abs().amax()),
    ]:
        codes, scales = operator(x, None, cap)
        expected = (largest.clamp(max=2) / torch.tensor(448.0)).clamp(min=1 / (512 * 448))
        assert same(scales, expected.squeeze()) and same(codes, cast(rows / expected).view(x.shape))
    assert same(
        fbgemm.get_fp8_per_tensor_scale(rows, torch.tensor(2)), rows[:2].abs().amax()[None] / torch.tensor(448.0)
    )
    assert same(fbgemm.quantize_fp8_per_tensor_fixed_scale(x, torch.tensor([2.0**-7])), cast(x.float() * 128))
    assert fbgemm.quantize_fp8_per_row(x, output_dtype=torch.float8_e5m2)[0].double().abs().max() == 57344


@pytest.mark.parametrize("transposed", [False, True])
def test_scales_of_many_rows(set_threads, transposed):
    """Threads start within a block, and the columns take more than one pass."""
    set_threads(3)
    x = sample(4200, 50).T if transposed else sample(50, 4200)
    x[7, 4199] = -1e4
    largest, reach = x.float().abs().amax(0), torch.tensor(448.0)
    assert all(map(same, fbgemm.quantize_fp8_per_col(x), (cast(x / (largest / reach)), largest / reach)))
    assert same(fbgemm.get_fp8_per_tensor_scale(x), largest[-1:] / reach)
    factors = reach / x.float().reshape(2, 25, 42, 100).abs().amax((1, 3), keepdim=True)
    codes = cast(x.reshape(2, 25, 42, 100) * factors).view(50, 4200)
    assert all(map(same, fbgemm.quantize_fp8_block(x, 25, 100), (codes, 1 / factors.squeeze())))
    x[9, 3] = torch.nan
    assert fbgemm.quantize_fp8_per_col(x)[1].isnan().nonzero().tolist() == [[3]]
    assert fbgemm.get_fp8_per_tensor_scale(x).isnan()


def test_an_input_without_rows():
    x = sample(0, 32)
    assert fbgemm.quantize_fp8_per_tensor_fixed_scale(x, torch.ones(1), None, True).shape == (0, 32)
    assert fbgemm.get_fp8_per_tensor_scale(x).tolist() == [1]


def test_functions_multiply_by_its_reciprocal():
    x = sample(6, 96)

    def expected(blocks):
        factors = torch.tensor(448.0) / blocks.float().abs().amax((1, 3), keepdim=True)
        return cast(blocks * factors).view(6, 96), (1 / factors)[:, 0, :, 0]

    codes, scales = expected(x.view(6, 1, 1, 96))
    assert all(map(same, fbgemm.quantize_fp8_row(x), (codes, scales[:, 0])))
    assert all(map(same, fbgemm.quantize_fp8_block(x, 2, 32), expected(x.view(3, 2, 3, 32))))
    codes, scales = expected(x.view(6, 1, 3, 32))
    assert all(map(same, fbgemm.quantize_fp8_group(x, 32, k_major=False), (codes, scales.T)))
    moved = fbgemm.quantize_fp8_group(x, 32, m_sizes=torch.tensor([4, 0, 2]))[1]
    assert same(moved.flatten(), torch.cat([scales[:4].T.flatten(), scales[4:].T.flatten()]))
    codes, scales = fbgemm.quantize_fp8_row(x.view(2, 3, 96), zero_start_index_M=torch.tensor([1, 3]), align_rows_to=64)
    assert codes.shape == (2, 3, 128) and codes.float().any(2).tolist() == [[True, False, False], [True] * 3]


def test_rowwise_and_tensorwise():
    (xq, xs, x), (wq, ws, w), bias = fp8(2, 70, 48), fp8(32, 48), torch.randn(32).to(BF16)
    check(fbgemm.f8f8bf16_rowwise(xq, wq, xs.flatten(), ws[:, None], bias.float(), False), x, w, bias)
    check(fbgemm.f8f8f16_rowwise(xq, wq, xs, ws), x, w)
    fbgemm.f8f8bf16_rowwise_out(xq, wq, xs, ws, out := torch.empty(2, 70, 32, dtype=BF16))
    check(out, x, w)
    check(fbgemm.f8f8bf16_tensorwise(xq, wq, 0.25), xq.double() / 4, wq.double())
    with pytest.raises(ValueError, match=r"x_scale must have \[2, 70\] elements"):
        fbgemm.f8f8bf16_rowwise(xq, wq, xs[0], ws)
    with pytest.raises((ValueError, RuntimeError), match="mix FP8 flavours"):
        fbgemm.f8f8bf16_rowwise(xq.view(torch.float8_e4m3fnuz), wq, xs, ws)


@pytest.mark.parametrize("row_count", [1, 130])
def test_a_float32_bias_is_not_rounded(row_count):
    """The bias cancels the product, except for a quarter that 16 bits cannot hold."""
    xq, wq, bias = cast(torch.full((row_count, 16), 16.0)), cast(torch.full((16, 16), 8.0)), torch.full((16,), -2047.75)
    xs, ws = torch.ones(row_count), torch.ones(16)
    for dtype, out in [
        (BF16, fbgemm.f8f8bf16_rowwise(xq, wq, xs, ws, bias)),
        (torch.float16, fbgemm.f8f8f16_rowwise(xq, wq, xs, ws, bias)),
        (BF16, fbgemm.f8f8bf16_rowwise_batched(xq[None], wq[None], xs, ws, bias)[0]),
    ]:
        assert out.dtype is dtype and same(out, torch.full((row_count, 16), 0.25))


def test_blocks():
    xq, wq = fp8(140, 384)[0], fp8(4, 256, 384)[0]
    of_blocks, of_rows, ws = torch.rand(2, 3), torch.rand(140, 3), torch.rand(4, 2, 3) / 1e4
    w, x = by_blocks(wq, ws, (128, 128)), by_blocks(xq, of_rows, (1, 128))
    check(fbgemm.f8f8bf16_blockwise(xq, wq[0], of_blocks, ws[0]), by_blocks(xq, of_blocks, (128, 128)), w[0])
    check(fbgemm.f8f8bf16_groupwise(xq, wq[0], of_rows.T.contiguous(), ws[0].T.contiguous()), x, w[0])
    laid = torch.cat([part.T.flatten() for part in of_rows.split(SIZES)])
    check_groups(fbgemm.f8f8bf16_groupwise_grouped(xq, wq, laid, ws.mT.contiguous(), torch.tensor(SIZES)), x, w)


def test_fp8_groups():
    (xq, xs, x), (wq, ws, w) = fp8(140, 48), fp8(4, 24, 48)
    check_groups(fbgemm.f8f8bf16_rowwise_grouped_stacked(xq, wq, xs, ws, torch.tensor(SIZES)), x, w)
    check_groups(fbgemm.f8f8bf16_rowwise_grouped_cat(xq.split(SIZES), list(wq), xs.split(SIZES), list(ws)), x, w)
    stack, bias = xq.view(4, 35, 48), torch.randn(4, 24).to(BF16)
    out = fbgemm.f8f8bf16_rowwise_batched(stack, wq, xs.view(4, 35), ws, bias.float())
    dynamic = fbgemm.f8f8bf16_rowwise_grouped_dynamic(stack, wq, xs, ws, live := torch.tensor([35, 0, 1, 20]))
    for g, rows in enumerate(x.view(4, 35, 48)):
        check(out[g], rows, w[g], bias[g])
        check(dynamic[g], rows * (torch.arange(35) < live[g])[:, None], w[g])


def test_bf16_groups():
    x, w, grad, sizes = sample(140, 48), sample(4, 24, 48), sample(140, 24), torch.tensor(SIZES)
    check_groups(fbgemm.bf16bf16bf16_grouped_stacked(x, w, sizes), x, w)
    check_groups(fbgemm.bf16bf16bf16_grouped_cat(x.split(SIZES), list(w)), x, w)
    check_groups(fbgemm.bf16bf16bf16_grouped_grad(grad, w.permute(0, 2, 1), sizes), grad, w.mT)
    dynamic = fbgemm.bf16bf16bf16_grouped_dynamic(x.view(4, 35, 48), w, torch.tensor([35, 35, 35, 0]))
    check_groups(dynamic[:3].flatten(0, 1), x[:105], w[:3], 35)
    total = fbgemm.bf16bf16bf16_grouped_wgrad(grad, x, sizes, torch.ones(4, 24, 48), True)
    for g, out in enumerate(fbgemm.bf16bf16bf16_grouped_wgrad(grad, x, sizes)):
        left, right = grad.split(SIZES)[g].T, x.split(SIZES)[g].T
        check(out, left, right)
        check(total[g], left, right, torch.ones(48))


def test_int4_quantisers():
    w = sample(5, 96)
    groups = w.float().view(5, 3, 32)
    low, high, largest = groups.amin(2), groups.amax(2), groups.abs().amax(2)
    scale = (high - low) / torch.tensor(15.0)
    codes = ((groups - low[..., None]) / scale[..., None]).round().view(5, 96) - 8
    assert all(map(same, fbgemm.int4_row_quantize_zp(w, 32), (codes, scale.T, (low + 8 * scale).T)))
    symmetric = (groups / (largest[..., None] / 8)).round().clamp(-8, 7).view(5, 96)
    assert all(map(same, fbgemm.int4_row_quantize(w, 32), (symmetric, largest.T / 8)))
    packed = fbgemm.pack_int4(codes.to(torch.int8))
    with torch.device("cpu"):
        assert same(unpack(packed, "int4"), codes)


@pytest.mark.parametrize("n", [24, 48])
def test_int4_products(n):
    codes, sizes = torch.randint(-8, 8, (4, n, 128), dtype=torch.int8), torch.tensor(SIZES, dtype=torch.int32)
    packed, scales, zeros = fbgemm.pack_int4(codes), torch.rand(4, 2, n).to(BF16), torch.randn(4, 2, n).to(BF16)
    w = by_blocks(codes, scales.mT, (1, 64)) + by_blocks(torch.ones_like(codes), zeros.mT, (1, 64))
    x, (xq, xs, x8) = sample(140, 128), fp8(140, 128)
    check(fbgemm.bf16i4bf16_rowwise(x, packed[0], scales[0], zeros[0]), x, w[0])
    check(fbgemm.bf16i4bf16_shuffled(x, *fbgemm.preshuffle_i4(packed[1], scales[1]), zeros[1]), x, w[1])
    check(fbgemm.f8i4bf16_rowwise(xq, packed[0], xs, scales[0].float(), zeros[0].float()), x8, w[0])
    shuffled = fbgemm.preshuffle_i4(packed, scales)[0]
    out = fbgemm.bf16i4bf16_shuffled_batched(x.view(4, 35, 128), shuffled, scales.view(8, n), zeros.view(8, n))
    check_groups(out.flatten(0, 1), x, w, 35)
    check_groups(fbgemm.bf16i4bf16_shuffled_grouped(x, shuffled, scales, zeros, sizes), x, w)
    of_rows, (shuffled, tables) = torch.rand(4, n), fbgemm.preshuffle_i4(packed, scales.to(E4M3))
    w = by_blocks(codes, scales.to(E4M3).mT, (1, 64)) * of_rows.cpu()[..., None]
    check(fbgemm.f8i4bf16_shuffled(xq, shuffled[2], xs, of_rows[2], tables[2]), x8, w[2])
    check_groups(fbgemm.f8i4bf16_shuffled_grouped(xq, shuffled, xs, of_rows, tables, sizes), x8, w)
    with pytest.raises(ValueError, match="whole groups"):
        fbgemm.bf16i4bf16_rowwise(x, packed[0], torch.ones(3, n), torch.ones(3, n))


def test_int4_quantisers_take_fp8_and_a_short_last_group():
    w = cast(sample(5, 81) * 20)
    for quantize in (fbgemm.int4_row_quantize, fbgemm.int4_row_quantize_zp):
        codes, *lists = zip(quantize(w.float()[:, :64], 32), quantize(w.float()[:, 64:].repeat(1, 2), 34), strict=True)
        assert all(map(same, quantize(w, 32), [torch.cat(codes, 1)[:, :81], *map(torch.cat, lists)]))


@pytest.mark.parametrize(("dtype", "use_zp"), [("fp8", True), ("bf16", True), ("bf16", False)])
def test_weights_that_are_prepared_in_one_call(dtype, use_zp):
    """The steps are those that FBGEMM's own function takes, and torchao's conversion."""
    w, x, (xq, xs, x8) = sample(2, 32, 128), sample(2, 3, 128), fp8(2, 3, 128)
    shuffled, (scales, second) = fbgemm.quantize_int4_preshuffle(w, 64, dtype, use_zp)
    for g, matrix in enumerate(w):
        rows, row_scales = fbgemm.quantize_fp8_row(matrix) if dtype == "fp8" else (matrix, None)
        has_zeros = dtype == "bf16" and use_zp
        codes, *lists = (fbgemm.int4_row_quantize_zp if has_zeros else fbgemm.int4_row_quantize)(rows, 64)
        lists = [each.to(E4M3 if dtype == "fp8" else BF16) for each in lists]
        assert all(map(same, (shuffled[g], scales[g]), fbgemm.preshuffle_i4(fbgemm.pack_int4(codes), lists[0])))
        exact = by_blocks(codes, lists[0].T, (1, 64))
        if dtype == "fp8":
            exact = exact * row_scales.cpu()[:, None]
            check(fbgemm.f8i4bf16_shuffled(xq, shuffled[g], xs, second[g], scales[g]), x8, exact)
        else:
            exact = exact + by_blocks(torch.ones_like(codes), lists[1].T, (1, 64)) if use_zp else exact
            check(fbgemm.bf16i4bf16_shuffled(x, shuffled[g], scales[g], second[g]), x, exact)
        assert (exact - matrix.cpu()).norm() < 0.13 * exact.norm()


def swizzled(scales):
    rows, blocks = scales.shape
    m, j, across = torch.arange(rows)[:, None], torch.arange(blocks), -(-blocks // 4)
    flat = torch.zeros(-(-rows // 128) * across * 512, dtype=torch.uint8)
    flat[(m // 128 * across + j // 4) * 512 + m % 32 * 16 + m % 128 // 32 * 4 + j % 4] = scales.view(torch.uint8)
    return flat


def microscaled(kind, *shape):
    """Codes, scales in order, and what they stand for."""
    group = 16 if kind == "nvfp4" else 32
    codes = fp8(*shape)[0] if kind == "mxfp8" else torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    grid = *shape[:-1], shape[-1] // group
    scales = cast(torch.rand(grid) * 4) if kind == "nvfp4" else torch.randint(122, 128, grid, dtype=torch.uint8)
    with torch.device("cpu"):
        return codes, scales, by_blocks(unpack(codes, None if kind == "mxfp8" else "e2m1"), scales, (1, group))


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "mxfp8"])
def test_microscaled_products(kind):
    (xq, xs, x), (wq, ws, w) = microscaled(kind, 140, 224), microscaled(kind, 4, 144, 224)
    factors = torch.rand(4) if kind == "nvfp4" else None
    w_scaled = w if factors is None else w * factors.cpu()[:, None, None]
    of_groups, of_matrices = (torch.cat([swizzled(part) for part in parts]) for parts in (xs.split(SIZES), ws))
    sizes = torch.tensor(SIZES)

    def grouped_mm(*given):
        return (
            fbgemm.mx8mx8bf16_grouped_mm(*given)
            if kind == "mxfp8"
            else fbgemm.f4f4bf16_grouped_mm(*given, None, factors)
        )

    check_groups(grouped_mm(xq, wq.mT, of_groups, of_matrices, sizes.cumsum(0).int()), x, w_scaled)
    depths = [160, 0, 32, 32]
    blocks = [depth * xs.shape[1] // 224 for depth in depths]
    lists = [torch.cat([swizzled(part) for part in scales.split(blocks, 1)]) for scales in (xs, ws[0])]
    for g, out in enumerate(grouped_mm(xq, wq[0].T, *lists, torch.tensor(depths).cumsum(0).int())):
        check(out, x.split(depths, 1)[g], w[0].split(depths, 1)[g] * (1 if factors is None else factors[g].item()))
    if kind != "mxfp8":
        check(
            fbgemm.f4f4bf16(xq, wq[1], swizzled(xs), swizzled(ws[1]), None, None if factors is None else factors[1]),
            x,
            w_scaled[1],
        )
        starts = torch.tensor([0, 128, 128, 384, 512])
        out = fbgemm.f4f4bf16_grouped_stacked(xq, wq, of_groups, of_matrices, sizes, factors, starts, factors is None)
        check_groups(out, x, w_scaled)


def test_fp4_quantisers():
    from test_quantize import to_e2m1

    x = sample(130, 96).float()
    blocks = x.view(130, 3, 32).abs().amax(2).log2()
    for mode, rounded in (("ceil", blocks.ceil()), ("floor", blocks.floor()), ("nearest", blocks.round())):
        scales = fbgemm.triton_quantize_mx4_unpack(x, rounding_mode=fbgemm.RoundingMode[mode])[1]
        assert same(scales, swizzled((rounded + 125).to(torch.uint8)))
    gain, codes, scales = torch.tensor(64.0), torch.empty(130, 48, dtype=torch.uint8), torch.empty(256, 2).int()
    fbgemm.scaled_fp4_quant(codes, x.to(BF16), scales, gain)
    expected = cast(gain * x.view(130, 6, 16).abs().amax(2) / 6)
    assert same(scales.view(-1).view(torch.uint8), swizzled(expected))
    scaled = (x * gain / expected.float().repeat_interleave(16, 1)).cpu()
    with torch.device("cpu"):
        assert same(unpack(codes, "e2m1"), to_e2m1(scaled))


def test_backward_raises():
    x = sample(2, 32).requires_grad_()
    out = fbgemm.bf16i4bf16_rowwise(x, torch.zeros(4, 16, dtype=torch.int8), torch.ones(1, 4), torch.ones(1, 4))
    with pytest.raises(RuntimeError, match="bf16i4bf16_rowwise has no backward"):
        out.sum().backward()


@pytest.mark.parametrize("output_requires_grad", [False, True])
def test_backward_through_an_output_argument_raises(output_requires_grad):
    x, w, index = sample(2, 32).requires_grad_(), sample(1, 32, 32), torch.tensor([1, 0])
    for name, write, expected in [
        ("scatter_add_dense_tokens", lambda out: fbgemm.scatter_add_dense_tokens(out, x, index), x.flip(0)),
        ("scatter_add_along_first_dim", lambda out: fbgemm.scatter_add_along_first_dim(out, x, index), x.flip(0)),
        (
            "bf16bf16bf16_grouped_stacked",
            lambda out: fbgemm.bf16bf16bf16_grouped_stacked(x, w, torch.tensor([2]), out=out),
            fbgemm.bf16bf16bf16_grouped_stacked(x, w, torch.tensor([2])),
        ),
    ]:
        out = torch.zeros_like(x, requires_grad=output_requires_grad).clone()
        write(out)
        assert torch.equal(out, expected)
        with pytest.raises(RuntimeError, match=f"{name} has no backward"):
            (out + x).sum().backward()


def test_registered_operators_compile():
    fbgemm.register("fbgemm_under_test")
    operators = torch.ops.fbgemm_under_test
    wq, ws, _ = fp8(16, 32)

    def layer(x, through):
        xq, xs = through.quantize_fp8_per_row(x)
        return through.f8f8bf16_rowwise(xq, wq, xs, ws, use_fast_accum=True)

    x = sample(3, 32)
    for through in (operators, fbgemm):
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x, through), layer(x, fbgemm))
    assert "Tensor(a0!) out_tokens" in str(operators.scatter_add_dense_tokens.default._schema)
