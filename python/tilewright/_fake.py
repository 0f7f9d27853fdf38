"""Shapes, dtypes and strides of the native operators' results, for torch.compile and the meta device."""

from typing import Any

import torch
from torch import Tensor

from ._fake_devices import register_fake
from ._native import RETURN_LSE, RETURN_MAX, RETURN_RESIDUAL


def _ordered_like(tensor: Tensor, width: int) -> Tensor:
    """A dense tensor whose first three dimensions have the sizes, and the order in memory, of the given one's."""
    strides = tensor.stride()
    order = [0, 1, 2]
    if all(stride != 0 for stride in strides[:3]):
        for at in (0, 1, 0):  # a stable sort that compares symbolic strides without fixing their values
            if strides[order[at]] < strides[order[at + 1]]:
                order[at], order[at + 1] = order[at + 1], order[at]
    dense = [0, 0, 0, 1]
    step: Any = width
    for dim in reversed(order):
        dense[dim] = step
        step = step * torch.sym_max(tensor.shape[dim], 1)
    return tensor.new_empty_strided((*tensor.shape[:3], width), dense)


def _per_row(query: Tensor) -> Tensor:
    return query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))


def _attention(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> list[Tensor]:
    for name, tensor in (("query", query), ("value", value)):
        if tensor.dim() != 4:
            raise RuntimeError(f"attention: {name} must have 4 dimensions, not shape {list(tensor.shape)}")
    flags = arguments[6]
    statistics = [_per_row(query) for bit in (RETURN_LSE, RETURN_MAX, RETURN_RESIDUAL) if flags & bit]
    return [_ordered_like(query, value.shape[3]), *statistics]


def _attention_backward(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, wanted: list[int], *arguments: Any, **_: Any
) -> list[Tensor]:
    captures, sinks = arguments[5], [x for x in arguments[10:11] if x is not None]
    # A 5-D key is paged, which the native operator refuses when it runs.
    gradients = [_ordered_like(x, x.shape[3]) if x.dim() == 4 else x.new_empty(x.shape) for x in arguments[:3]]
    others = [*sinks, *[captures[n] for n in wanted]]
    return [*gradients, _per_row(arguments[0]), *[x.new_empty(x.shape) for x in others]]


register_fake("attention", _attention)
register_fake("attention_backward", _attention_backward)
register_fake("attention_plain", lambda q, k, v, *_: _attention(q, k, v, *[0] * 7)[0])
