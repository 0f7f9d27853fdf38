"""Shapes, dtypes and strides of the matmul engine's results, for torch.compile and the meta device."""

from typing import Any

import torch
from torch import Tensor

from .._fake_devices import register_fake
from .._quant.native import result_of
from .arguments import SINGLE
from .grouped_linear import TOKEN
from .routing import NARROW_IDS


def _gradient_of(x: Tensor) -> Tensor:
    if x.dim() == 3 and x.stride(2) != 1 and x.shape[2] > 1:
        return x.new_empty_strided(x.shape, (x.shape[1] * x.shape[2], 1, x.shape[1]))
    return x.new_empty(x.shape)


def _gradients(wanted: int, *arguments: Any) -> list[Tensor]:
    return [_gradient_of(x) for at, x in enumerate(arguments) if wanted >> at & 1 and x is not None]


def _moe(x: Tensor, w_up: Tensor, w_down: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], w_down.shape[1])


def _moe_saving(
    x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Any, b_down: Any, weights: Tensor, *_: Any
) -> list[Tensor]:
    return [_moe(x, w_up, w_down), x.new_empty(weights.numel(), w_up.shape[1])]


def _grouped_linear(x: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    _, _, ids, _, _, top_k, x_rows, out_rows, _, _, layout, _ = arguments
    rows = x.shape[0]
    if ids is not None and ids.dim() == 2:
        rows = ids.shape[0] if out_rows == TOKEN else ids.numel()
    elif (x_rows == TOKEN) != (out_rows == TOKEN):
        rows = rows * top_k if x_rows == TOKEN else rows // top_k
    return x.new_empty(rows, weight.shape[1] // (1 if layout == SINGLE else 2))


def _quantized_grouped_linear(x: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    like = x.new_empty(x.shape, dtype=result_of(arguments)) if x.element_size() == 1 else x
    return _grouped_linear(like, weight, *arguments[:12])


def _route(logits: Tensor, bias: Tensor | None, top_k: int, *arguments: Any) -> list[Tensor]:
    dtypes = (
        torch.promote_types(logits.dtype, torch.float32),
        torch.int32 if arguments[-1] & NARROW_IDS else torch.int64,
    )
    return [logits.new_empty(logits.shape[0], top_k, dtype=dtype) for dtype in dtypes]


def _sort_by_expert(expert_ids: Tensor, num_experts: int) -> list[Tensor]:
    return [expert_ids.new_empty(size, dtype=torch.int32) for size in (num_experts, expert_ids.numel())]


register_fake("moe", _moe)
register_fake("moe_saving", _moe_saving)
register_fake("moe_backward", lambda grad_out, before_gate, *rest: _gradients(*rest))
register_fake("grouped_linear", _grouped_linear)
register_fake("grouped_linear_backward", lambda grad_out, *rest: _gradients(*rest))
register_fake("quantized_moe", _moe)
register_fake("quantized_grouped_linear", _quantized_grouped_linear)
register_fake("linear", lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]))
register_fake("route", _route)
register_fake("sort_by_expert", _sort_by_expert)
