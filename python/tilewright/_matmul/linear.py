"""A linear layer whose weights may be quantised."""

from typing import Any

import torch
from torch import Tensor

from .._gradients import check_tensors, differentiable, is_learning, is_recording
from .._inference import refuse_backward, wanting_grad
from .._native import BATCH_INVARIANT, NAMES_IEEE, NAMES_TF32, ops
from .._quant.native import DTYPES
from .._quant.tensor import Quantized, split
from .arguments import SINGLE, flags_of, operand
from .grouped_linear import PAIR, TOKEN
from .quantized import multiply_by_vendor, multiply_groups, suits_vendor, weights_operand

_native = ops.linear.default
_ONE_GROUP = None, None, None, None, 1, TOKEN, PAIR, "", None, SINGLE
# With this many rows, writing the weights out costs less than the vendor's product gains over ours.
_DEQUANTISING_ROWS = 512


def _dequantises(x: Tensor, codes: Tensor, flags: int) -> bool:
    if x.is_cpu or x.element_size() != 2 or flags & BATCH_INVARIANT:
        return False
    return codes.element_size() == 1 and x.shape[:-1].numel() >= _DEQUANTISING_ROWS


def _is_left_to_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Of plain weights. On a GPU the vendor's product is at the hardware's limit."""
    return not x.is_cpu or (is_learning(x, weight, bias) and not is_recording())


def _forward(x: Tensor, codes: Tensor, bias: Tensor | None, *arguments: Any) -> Any:
    """`arguments` describe the codes, and end with the flags."""
    if _dequantises(x, codes, arguments[-1]):
        # With no rows, this only checks the arguments.
        _native(x.flatten(0, -2)[:0], codes, bias, *arguments)
        return torch.nn.functional.linear(x, ops.dequantize.default(codes, *arguments[:-1], DTYPES[x.dtype]), bias)
    return _native(x, codes, bias, *arguments)


class _Linear(torch.autograd.Function):
    """Only the codes are kept, and the backward pass decodes them again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
        ctx.save_for_backward(codes, *arguments[:3])
        ctx.blocks = arguments[3:6]
        out: Tensor = _forward(x, codes, bias, *arguments)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        of_x, of_codes, of_bias, *of_scales = ctx.needs_input_grad
        if of_codes or any(of_scales):
            raise RuntimeError("linear: quantised weights have no gradient; detach their codes and scales")
        grad_x = grad_bias = None
        if of_x:
            grad_x = grad_out @ ops.dequantize.default(*ctx.saved_tensors, *ctx.blocks, DTYPES[grad_out.dtype])
        if of_bias:
            grad_bias = grad_out.reshape(-1, grad_out.shape[-1]).sum(0)
        return grad_x, None, grad_bias, *[None] * 7


def _apply(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Any:
    if arguments[0] is not None or arguments[2] is not None:
        return _Linear.apply(x, weight, bias, *arguments)
    if arguments[-1] & (BATCH_INVARIANT | NAMES_IEEE | NAMES_TF32):
        raise ValueError("linear: with plain weights, batch_invariant and precision are only for inference")
    return torch.nn.functional.linear(x, weight, bias)


_differentiable = differentiable("linear", _apply, _forward)


def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    precision: str | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, for x [..., in] and weight [out, in], with sums in float32.

    Quantised weights are decoded as they are read. x is quantised only if it is given so; the result is then of
    `dtype`, by default bfloat16. Gradients flow to a plain x and to the bias.
    """
    if isinstance(x, Quantized):
        product = linear_of_codes(x, weight, bias, dtype or torch.bfloat16, batch_invariant, precision)
        anchor = None if x.grad_anchor is None else x.grad_anchor.tensor
        sources = wanting_grad(anchor, x.codes, *x.format[:3], weight.codes, *weight.format[:3])  # type: ignore[union-attr]
        if not sources:
            return product
        return refuse_backward("linear with a quantised x", (product,), sources + wanting_grad(bias))[0]
    codes, format = split(weight)
    if not (isinstance(x, Tensor) and isinstance(codes, Tensor) and (bias is None or isinstance(bias, Tensor))):
        check_tensors("linear", {"x": x, "weight": codes}, bias=bias)
    x, bias = operand(x.contiguous() if x.dim() > 2 else x), operand(bias)
    if dtype is not None and dtype is not x.dtype:
        raise ValueError(f"linear: dtype is for a quantised x; this one gives {x.dtype}, not {dtype}")
    flags = flags_of("linear", x, batch_invariant, precision)
    if not isinstance(weight, Quantized):
        if not (batch_invariant or precision) and _is_left_to_torch(x, codes, bias):
            return torch.nn.functional.linear(x, codes, bias)
        codes = operand(codes.mT).mT if codes.dim() == 2 and codes.stride(0) == 1 else operand(codes)
    if is_learning(x, codes, bias, *format[:3]):
        return _differentiable(x, codes, bias, *format, flags)  # type: ignore[no-any-return]
    out: Tensor = _forward(x, codes, bias, *format, flags)
    return out


def explain_linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    precision: str | None = None,
) -> str:
    """Names the kernels that `linear` would run on these arguments."""
    check_tensors("linear", {"x": split(x)[0], "weight": split(weight)[0]}, bias=bias)
    matrix = x.as_matrix() if isinstance(x, Quantized) else operand(x.reshape(x.shape[:-1].numel(), x.shape[-1]))
    (rows, x_format), (codes, format) = split(matrix), split(weights_operand(weight[None]))
    flags, dtype = flags_of("linear", rows, batch_invariant, precision), dtype or torch.bfloat16
    biases = None if bias is None else operand(bias)[None]
    ours = ops.grouped_linear_explain.default(
        rows, codes, biases, *_ONE_GROUP, flags, *format, *x_format, DTYPES[dtype]
    )
    if not isinstance(weight, Quantized):
        is_left = not (batch_invariant or precision) and _is_left_to_torch(rows, weight, bias)
        return "PyTorch's linear" if is_left else str(ours)
    if isinstance(matrix, Quantized):
        return (
            "cuBLASLt, through torch._scaled_mm"
            if not batch_invariant and suits_vendor(matrix, weight, bias, dtype)
            else str(ours)
        )
    return "the weights are dequantised first; PyTorch's linear" if _dequantises(rows, codes, flags) else str(ours)


def linear_of_codes(
    x: Quantized,
    weight: Any,
    bias: Tensor | None,
    dtype: torch.dtype,
    batch_invariant: bool = False,
    precision: str | None = None,
    fast_sums: bool = False,
) -> Tensor:
    """With `fast_sums`, a vendor's FP8 product may keep its sums in less than float32."""
    check_tensors("linear", {}, bias=bias)
    if not isinstance(weight, Quantized) or weight.dim() != 2:
        raise ValueError("linear: x is quantised, so weight must be one quantised matrix")
    if bias is not None and is_learning(bias):
        return linear_of_codes(x, weight, None, dtype, batch_invariant, precision, fast_sums) + bias  # type: ignore[operator]
    rows = x.as_matrix()
    if not batch_invariant and suits_vendor(rows, weight, bias, dtype):
        out = multiply_by_vendor(rows, weight, bias, fast_sums)
    else:
        flags = flags_of("linear", rows.codes, batch_invariant, precision)
        bias = None if bias is None else bias.contiguous()[None]
        out = multiply_groups(rows, weight[None], bias, *_ONE_GROUP, flags, dtype=dtype)
    return out if rows is x else out.unflatten(0, x.codes.shape[:-1])
