"""What codes stand for, worked out from the formats' definitions in plain PyTorch."""

import torch

import tilewright as tw
from reference import assert_matches

FORMATS = ["fp8-tensor", "fp8-row", "fp8-group", "fp8-block", "mxfp8", "int8", "int4", "mxfp4", "nvfp4"]
E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
NIBBLES = {"int4": [*range(8), *range(-8, 0)], "uint4": list(range(16)), "e2m1": E2M1 + [-x for x in E2M1]}


def unpack(codes, packing):
    if packing is None:
        return codes.cpu().double()
    both = codes.cpu().view(torch.uint8).long()
    return torch.tensor(NIBBLES[packing], dtype=torch.float64)[torch.stack([both % 16, both // 16], -1).flatten(-2)]


def spread(grid, block, shape):
    """A scale or an offset for each element."""
    grid = grid.cpu()
    values = (
        torch.where(grid == 255, torch.nan, 2 ** (grid.double() - 127)) if grid.dtype == torch.uint8 else grid.double()
    )
    rows, depths = (torch.arange(size) // (step or max(size, 1)) for size, step in zip(shape[-2:], block, strict=True))
    return values[..., rows, :][..., depths]


def numbers(q):
    """In float64, on the CPU."""
    if isinstance(q, torch.Tensor):
        return q.cpu().double()
    values = unpack(q.codes, q.packing)
    if q.scales is not None:
        values = values * spread(q.scales, q.block, values.shape)
    if q.offsets is not None:
        values = values + spread(q.offsets, q.block, values.shape)
    return values if q.row_scales is None else values * q.row_scales.cpu().double()[..., None]


def random_quantized(device, format, *shape, dtype=torch.bfloat16, **options):
    """Rows and groups of unlike sizes, so that a scale in the wrong place shows. Results are near 1."""
    sizes = (
        2 ** torch.randn(*shape[:-1], 1) * (2 ** torch.randn(shape[-1] // 16 + 1)).repeat_interleave(16)[: shape[-1]]
    )
    values = (torch.randn(shape) + 0.3) * sizes / max(shape[-1], 1) ** 0.5
    return tw.quantize(values.to(device, dtype), format, **options)


def assert_product(out, x, weight, bias=None):
    """Holds `out` to the accuracy rule, against dequantising and then multiplying."""
    operands = [numbers(x), numbers(weight), *([] if bias is None else [numbers(bias)])]
    plain = torch.nn.functional.linear(*[operand.to(out.dtype) for operand in operands])
    assert_matches(out.cpu(), torch.nn.functional.linear(*operands), plain)


def check_linear(x, weight, bias=None, **options):
    out = tw.linear(x, weight, bias, **options)
    assert_product(out, x, weight, bias)
    return out


def same(a, b):
    """Equal, with NaN in the same places."""
    a, b = a.cpu().double(), b.cpu().double()
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
