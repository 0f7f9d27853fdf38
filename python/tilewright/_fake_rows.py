"""Shapes, dtypes and strides of the results of the operators on rows, for torch.compile and the meta device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._fake_devices import register_fake


def _dense_like(tensor: Tensor, by_rows: bool) -> Tensor:
    """Keeps the tensor's order of dimensions in memory. With `by_rows`, the last stays innermost."""
    shape, strides = tensor.shape, tensor.stride()
    order = list(range(tensor.dim()))
    movable = len(order) - by_rows
    if not tensor.is_contiguous() and not any(strides[d] == 0 and shape[d] > 1 for d in range(movable)):
        for last in range(movable):  # a stable sort that compares symbolic strides without fixing their values
            for at in range(last, 0, -1):
                if strides[order[at - 1]] < strides[order[at]]:
                    order[at - 1], order[at] = order[at], order[at - 1]
    return torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)


def _gated(x: Tensor, up: Tensor | None, gate: str, numbers: Any, packing: int) -> Tensor:
    return _dense_like(x[..., : x.shape[-1] // 2] if packing else x, packing != 0)


def _gated_backward(grad_out: Tensor, x: Tensor, up: Tensor | None, gate: str, numbers: Any, packing: int) -> Any:
    return [_dense_like(tensor, packing != 0) for tensor in (x, up) if tensor is not None]


def _norm_with_extras(x: Tensor, weight: Any, eps: float, offset: bool, residual: Any, wants_inverse: bool) -> Any:
    results = [_dense_like(x, True) for _ in range(1 if residual is None else 2)]
    wide = torch.promote_types(x.dtype, torch.float32)
    return [*results, x.new_empty((*x.shape[:-1], 1), dtype=wide)] if wants_inverse else results


def _norm_backward(grad_out: Tensor, grad_sum: Any, x: Tensor, weight: Tensor | None, *options: Any) -> Any:
    return [_dense_like(tensor, True) for tensor in (x, weight if options[2] else None) if tensor is not None]


def _rotary(x: Tensor, key: Tensor | None, *_: Any) -> list[Tensor]:
    return [_dense_like(tensor, True) for tensor in (x, key) if tensor is not None]


def _nothing(*_: Any) -> None:
    return None


_KERNELS: dict[str, Callable[..., Any]] = {
    "gated": _gated,
    "gated_into": _nothing,
    "gated_backward": _gated_backward,
    "rms_norm": lambda x, *_: _dense_like(x, True),
    "rms_norm_with_extras": _norm_with_extras,
    "rms_norm_into": _nothing,
    "rms_norm_backward": _norm_backward,
    "rotary": _rotary,
    "rotary_in_place": _nothing,
    "rotate_pairs": _nothing,
}
for _name, _kernel in _KERNELS.items():
    register_fake(_name, _kernel)
