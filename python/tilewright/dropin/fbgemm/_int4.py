"""Products with int4 weights [..., N, K / 2], whose scales and zeros are [..., K / group, N].

The kernels read the plain packing, so the `_shuffled` operators restore it in every call.
"""

from torch import Tensor

from ..._matmul import linear
from ..._quant import Quantized
from ._common import operator, shaped
from ._fp8 import by_rows
from ._groups import batched, stacked
from ._shuffle import unpack_scale_tables, unshuffle_int4


def _weights(codes: Tensor, scales: Tensor, zeros: Tensor | None, row_scales: Tensor | None = None) -> Quantized:
    *matrices, columns, width = codes.shape
    groups = scales.numel() // max(codes.shape[:-1].numel(), 1)
    if scales.shape[-1:] != (columns,) or groups == 0 or 2 * width % groups:
        raise ValueError(
            f"the scales must be [K / group, N] for whole groups, but have shape {list(scales.shape)} "
            f"(N {columns}, K {2 * width})"
        )
    if zeros is not None and zeros.shape != scales.shape:
        raise ValueError(f"the zeros must have the scales' shape {list(scales.shape)}, but have {list(zeros.shape)}")
    lists = [None if x is None else shaped("the scales", x, *matrices, groups, columns).mT for x in (scales, zeros)]
    return Quantized(codes, lists[0], lists[1], row_scales, packing="int4", block=(1, 2 * width // groups))


def _twice_scaled(WQ: Tensor, w_scale: Tensor, w_scale_group: Tensor) -> Quantized:
    row_scales = shaped("w_scale", w_scale, *WQ.shape[:-1])
    return _weights(unshuffle_int4(WQ, "fp8"), unpack_scale_tables(w_scale_group), None, row_scales)


@operator()
def bf16i4bf16_rowwise(X: Tensor, W: Tensor, w_scale_group: Tensor, w_zero_group: Tensor) -> Tensor:
    return linear(X, _weights(W, w_scale_group, w_zero_group))


@operator()
def bf16i4bf16_rowwise_batched(X: Tensor, WQ: Tensor, w_scale: Tensor, w_zp: Tensor) -> Tensor:
    return batched(X, _weights(WQ, w_scale, w_zp))


@operator()
def f8i4bf16_rowwise(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, w_zp: Tensor) -> Tensor:
    return linear(by_rows("XQ", XQ, x_scale), _weights(WQ, w_scale, w_zp))


@operator()
def bf16i4bf16_shuffled(X: Tensor, W: Tensor, w_scale_group: Tensor, w_zero_group: Tensor) -> Tensor:
    return bf16i4bf16_rowwise(X, unshuffle_int4(W, "bf16"), w_scale_group, w_zero_group)


@operator()
def bf16i4bf16_shuffled_batched(X: Tensor, WQ: Tensor, w_scale: Tensor, w_zp: Tensor) -> Tensor:
    return bf16i4bf16_rowwise_batched(X, unshuffle_int4(WQ, "bf16"), w_scale, w_zp)


@operator()
def bf16i4bf16_shuffled_grouped(
    X: Tensor, WQ: Tensor, w_scale_group: Tensor, w_zero_group: Tensor, M_sizes: Tensor
) -> Tensor:
    return stacked(X, _weights(unshuffle_int4(WQ, "bf16"), w_scale_group, w_zero_group), M_sizes)


@operator()
def f8i4bf16_shuffled(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, w_scale_group: Tensor) -> Tensor:
    return linear(by_rows("XQ", XQ, x_scale), _twice_scaled(WQ, w_scale, w_scale_group))


@operator()
def f8i4bf16_shuffled_grouped(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, w_scale_group: Tensor, M_sizes: Tensor
) -> Tensor:
    return stacked(by_rows("XQ", XQ, x_scale), _twice_scaled(WQ, w_scale, w_scale_group), M_sizes)
