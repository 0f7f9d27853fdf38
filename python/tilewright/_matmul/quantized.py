"""Products with quantised weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._inference import refuse_backward
from .._native import ops
from .._quant.native import number_of
from .._quant.tensor import Quantized, split
from .arguments import operand

# With fewer rows, reading the weights is all that counts, and our kernel does that faster.
_VENDOR_ROWS = 128


def weights_operand(weights: Any) -> Any:
    return weights if isinstance(weights, Quantized) else operand(weights)


def dequantize_operand(operation: str, codes: Tensor, format: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """Undoes `split`, and dequantizes the result for a backward pass."""
    if format[0] is None and format[2] is None:
        return codes
    values: Tensor = ops.dequantize.default(codes, *format, number_of(operation, "x's dtype", dtype))
    sources = [x for x in (codes, *format[:3]) if x is not None and x.requires_grad]
    return refuse_backward(f"{operation}'s dequantization of weights", (values,), sources)[0] if sources else values


def multiply_groups(x: Any, weight: Any, *arguments: Any, dtype: torch.dtype) -> Tensor:
    """`arguments` are the rest of the operator `grouped_linear`'s. `dtype` is the result's if x is quantised too."""
    (rows, x_format), (codes, format) = split(x), split(weight)
    if isinstance(x, Quantized) and dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"linear: dtype must be bfloat16, float16 or float32, not {dtype}")
    number = number_of("linear", "dtype", dtype)
    out: Tensor = ops.quantized_grouped_linear.default(rows, codes, *arguments, *format, *x_format, number)
    return out


def _fp8_of_card(index: int) -> torch.dtype | None:
    """The flavour in which PyTorch multiplies with row scales there."""
    capability = torch.cuda.get_device_capability(index)
    if torch.version.hip is None:
        return torch.float8_e4m3fn if capability[0] in (9, 10) else None
    return {(9, 4): torch.float8_e4m3fnuz, (9, 5): torch.float8_e4m3fn}.get(capability)


_fp8_of_card._dynamo_marked_constant = True  # type: ignore[attr-defined]


def suits_vendor(x: Quantized, weight: Quantized, bias: Tensor | None, dtype: torch.dtype) -> bool:
    """Whether this is a large, valid FP8 product with row scales, on a card whose vendor's library takes it."""
    rows, (columns, depth) = x.codes.shape[0], weight.codes.shape
    if not x.codes.is_cuda or rows < _VENDOR_ROWS or dtype is not torch.bfloat16 or x.codes.shape[1] != depth:
        return False
    if bias is not None and (bias.shape, bias.dtype, bias.device) != ((columns,), dtype, x.device):
        return False
    flavour = _fp8_of_card(x.device.index)
    return (
        columns * depth > 0
        and columns % 16 == depth % 16 == 0
        and all(_has_row_scales(each, flavour, x.device) for each in (x, weight))
    )


def _has_row_scales(matrix: Quantized, flavour: torch.dtype | None, device: torch.device) -> bool:
    codes, scales = matrix.codes, matrix.row_scales
    if scales is None or matrix.scales is not None or codes.dtype is not flavour or scales.dtype is not torch.float32:
        return False
    is_aligned = codes.is_contiguous() and (torch.compiler.is_compiling() or codes.data_ptr() % 16 == 0)
    return is_aligned and codes.device == scales.device == device and scales.shape in ((1,), codes.shape[:1])


def multiply_by_vendor(x: Quantized, weight: Quantized, bias: Tensor | None, fast_sums: bool) -> Tensor:
    """cuBLASLt, or hipBLASLt."""
    rows, columns = (each.row_scales.expand(len(each)).contiguous() for each in (x, weight))  # type: ignore[union-attr]
    bias = None if bias is None else bias.contiguous()
    scales = rows[:, None], columns[None]
    return torch._scaled_mm(x.codes, weight.codes.T, *scales, bias, out_dtype=torch.bfloat16, use_fast_accum=fast_sums)
