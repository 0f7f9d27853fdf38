"""Prepares arguments for the native operators, which check shapes, dtypes and devices."""

from typing import Any

import torch
from torch import Tensor

from .._arguments import _autocast, precision_flags
from .._native import BATCH_INVARIANT

# The operators' `layout`.
SINGLE, CONCATENATED, INTERLEAVED = range(3)


def operand(tensor: Any) -> Any:
    """Rows, biases or weights, as autocast wants them. They are copied only if no kernel can read them as they lie."""
    if tensor is None:
        return None
    if torch._C._is_any_autocast_enabled():
        tensor = _autocast(tensor)
    strides = tensor.stride()
    return tensor if 1 in strides[-1:] or (len(strides) == 3 and strides[1] == 1) else tensor.contiguous()


def flags_of(operation: str, x: Tensor, batch_invariant: bool, precision: str | None) -> int:
    if precision not in (None, "ieee", "tf32"):
        raise ValueError(f"{operation}: precision must be 'ieee', 'tf32' or None, not {precision!r}")
    return precision_flags(x, precision) | (BATCH_INVARIANT if batch_invariant else 0)
