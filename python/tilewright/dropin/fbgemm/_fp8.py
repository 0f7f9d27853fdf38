"""FP8 products. Sums are in float32, unless `use_fast_accum` lets a vendor's kernel keep fewer bits."""

import torch
from torch import Tensor

from ..._matmul.linear import linear_of_codes
from ..._quant import Quantized
from ._common import into, operator, shaped
from ._groups import batched, check_stack, places_by_group, stacked

BLOCK = 128


def fp8(name: str, codes: Tensor) -> Tensor:
    if codes.element_size() != 1 or not codes.is_floating_point():
        raise ValueError(f"{name} must have an FP8 dtype, but has {codes.dtype}")
    return codes


def by_rows(name: str, codes: Tensor, scales: Tensor) -> Quantized:
    return Quantized(fp8(name, codes), row_scales=shaped(f"{name[0].lower()}_scale", scales, *codes.shape[:-1]))


def _rowwise(
    XQ: Tensor, WQ: Tensor, scales: tuple[Tensor, Tensor], bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    x, w = by_rows("XQ", XQ, scales[0]), by_rows("WQ", WQ, scales[1])
    if bias is None or bias.dtype is dtype:
        return linear_of_codes(x, w, bias, dtype, fast_sums=fast)
    # The kernels take a bias of the result's dtype, and rounding it to that first would lose accuracy.
    return linear_of_codes(x, w, bias.float(), torch.float32).to(dtype)


@operator()
def f8f8bf16_rowwise(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None, use_fast_accum: bool = True
) -> Tensor:
    return _rowwise(XQ, WQ, (x_scale, w_scale), bias, torch.bfloat16, use_fast_accum)


@operator()
def f8f8f16_rowwise(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None, use_fast_accum: bool = True
) -> Tensor:
    return _rowwise(XQ, WQ, (x_scale, w_scale), bias, torch.float16, use_fast_accum)


@operator("output")
def f8f8bf16_rowwise_out(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    output: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> None:
    into("f8f8bf16_rowwise_out", output, f8f8bf16_rowwise(XQ, WQ, x_scale, w_scale, bias, use_fast_accum))


@operator("output")
def f8f8bf16_rowwise_batched(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    """bias is [N] or [B, N]."""
    check_stack("WQ", WQ)
    dtype = torch.bfloat16 if bias is None or bias.dtype is torch.bfloat16 else torch.float32
    bias = None if bias is None else bias.to(dtype).expand(len(WQ), -1)
    result = batched(by_rows("XQ", XQ, x_scale), by_rows("WQ", WQ, w_scale), bias, dtype=dtype)
    return into("f8f8bf16_rowwise_batched", output, result.bfloat16())


@operator()
def f8f8bf16(XQ: Tensor, WQ: Tensor, scale: Tensor, use_fast_accum: bool = True) -> Tensor:
    scales = scale.new_ones(()).expand(XQ.shape[:-1]), shaped("scale", scale, 1).expand(len(WQ))
    return _rowwise(XQ, WQ, scales, None, torch.bfloat16, use_fast_accum)


@operator()
def f8f8bf16_tensorwise(XQ: Tensor, WQ: Tensor, scale: float, use_fast_accum: bool = True) -> Tensor:
    return f8f8bf16(XQ, WQ, XQ.new_full((), scale, dtype=torch.float32), use_fast_accum)


def _by_blocks(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, m: int, n: int, k: int) -> Tensor:
    x = Quantized(fp8("XQ", XQ).flatten(0, -2), x_scale, block=(m, k))
    out = linear_of_codes(x, Quantized(fp8("WQ", WQ), w_scale, block=(n, k)), None, torch.bfloat16)
    return torch.unflatten(out, 0, XQ.shape[:-1])


@operator()
def f8f8bf16_blockwise(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, block_m: int = 128, block_n: int = 128, block_k: int = 128
) -> Tensor:
    return _by_blocks(XQ, WQ, x_scale, w_scale, block_m, block_n, block_k)


@operator()
def f8f8bf16_groupwise(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    return _by_blocks(XQ, WQ, x_scale.t(), w_scale.t(), 1, BLOCK, BLOCK)


@operator()
def f8f8bf16_groupwise_grouped(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor) -> Tensor:
    check_stack("w_scale", w_scale)
    rows, groups = len(XQ), -(-XQ.shape[-1] // BLOCK)
    # Sizes that add up to too much are the product's to report.
    places = places_by_group(M_sizes, rows, groups).clamp(0, rows * groups - 1)
    x = Quantized(fp8("XQ", XQ), shaped("x_scale", x_scale, rows * groups)[places], block=(1, BLOCK))
    return stacked(x, Quantized(fp8("WQ", WQ), w_scale.mT, block=(BLOCK, BLOCK)), M_sizes)


@operator()
def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    return stacked(by_rows("XQ", XQ, x_scale), by_rows("WQ", WQ, w_scale), M_sizes)


@operator()
def f8f8bf16_rowwise_grouped_dynamic(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    zero_start_index_M: Tensor,
    zeroing_output_tensor: bool = True,
) -> Tensor:
    """Rows that are not live always become zeros."""
    return batched(by_rows("XQ", XQ, x_scale), by_rows("WQ", WQ, w_scale), live=zero_start_index_M)


@operator()
def f8f8bf16_rowwise_grouped(
    XQ: list[Tensor], WQ: list[Tensor], x_scale: list[Tensor], w_scale: list[Tensor]
) -> list[Tensor]:
    return [f8f8bf16_rowwise(*group) for group in zip(XQ, WQ, x_scale, w_scale, strict=True)]


@operator()
def f8f8bf16_rowwise_grouped_cat(
    XQ: list[Tensor], WQ: list[Tensor], x_scale: list[Tensor], w_scale: list[Tensor]
) -> Tensor:
    return torch.cat(f8f8bf16_rowwise_grouped(XQ, WQ, x_scale, w_scale))
