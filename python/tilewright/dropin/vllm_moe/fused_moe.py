"""Whole layers. w1 is [E, 2I, H], with the gate's half first, and w2 [E, H, I]."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._inference import refuse_backward, wanting_grad
from ..._matmul import moe
from ._quantized import fp8_experts, scaled_weights, unsigned_weights
from ._routing import fused_topk, grouped_topk, moe_align_block_size

__all__ = ["fused_experts", "fused_moe", "fused_topk", "grouped_topk", "moe_align_block_size"]

_GATES = {"silu": "swiglu", "gelu": "geglu"}


def _refuse_unused(are_used: bool, **options: Any) -> None:
    for name, option in options.items():
        if option is not None and not are_used:
            raise ValueError(
                f"fused_experts: {name} does not go with this choice of use_fp8_w8a8 and the other use_ options"
            )


def _local_ids(ids: Tensor, expert_map: Tensor, held: int) -> Tensor:
    """An id outside the map stays one that `moe` skips, or one that it refuses."""
    inside = ids.clamp(0, len(expert_map) - 1)
    outside = torch.where(ids < 0, ids, ids - len(expert_map) + held)
    return torch.where(inside == ids, expert_map[inside], outside)


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool = False,
    activation: str = "silu",
    apply_router_weight_on_input: bool = False,
    use_fp8_w8a8: bool = False,
    use_int8_w8a16: bool = False,
    use_int4_w4a16: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w1_zp: Tensor | None = None,
    w2_zp: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_shape: list[int] | None = None,
) -> Tensor:
    """`expert_map` gives each global expert's place in w1 and w2, or -1."""
    kinds = use_fp8_w8a8 + use_int8_w8a16 + use_int4_w4a16
    has_points = use_int4_w4a16 or (use_int8_w8a16 and block_shape is not None)
    if kinds > 1:
        raise ValueError("fused_experts: use_fp8_w8a8, use_int8_w8a16 and use_int4_w4a16 exclude each other")
    _refuse_unused(kinds > 0, w1_scale=w1_scale, w2_scale=w2_scale, block_shape=block_shape)
    _refuse_unused(has_points, w1_zp=w1_zp, w2_zp=w2_zp)
    _refuse_unused(use_fp8_w8a8, a1_scale=a1_scale, a2_scale=a2_scale)
    known = len(w1 if expert_map is None else expert_map)
    if global_num_experts not in (-1, known):
        source = "w1" if expert_map is None else "expert_map"
        raise ValueError(f"fused_experts: global_num_experts is {global_num_experts}, but {source} has {known}")
    ids = topk_ids if expert_map is None else _local_ids(topk_ids, expert_map, len(w1))
    weights: list[Any] = [w1, w2]
    given = ("w1", w1, w1_scale, w1_zp), ("w2", w2, w2_scale, w2_zp)
    if has_points:
        weights = [unsigned_weights(*each, 4 if use_int4_w4a16 else 8, block_shape, ids) for each in given]
    elif kinds:
        if w1.is_floating_point() != use_fp8_w8a8:
            raise ValueError(f"fused_experts: w1 has dtype {w1.dtype}, which is not what the use_ option names")
        weights = [scaled_weights(*each[:3], block_shape, ids) for each in given]
    if activation not in _GATES:
        raise ValueError(f"fused_experts: activation must be 'silu' or 'gelu', not {activation!r}")
    gate, weigh_input = _GATES[activation], apply_router_weight_on_input
    if use_fp8_w8a8:
        with torch.no_grad():
            out = fp8_experts(
                hidden_states, weights, ids, topk_weights, gate, weigh_input, [a1_scale, a2_scale], block_shape
            )
        if sources := wanting_grad(hidden_states, topk_weights):
            (out,) = refuse_backward("fused_experts with use_fp8_w8a8", (out,), sources)
    else:
        out = moe(hidden_states, weights[0], weights[1], ids, topk_weights, gate=gate, weigh_input=weigh_input)
    return hidden_states.copy_(out) if inplace else out


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    inplace: bool = False,
    activation: str = "silu",
    apply_router_weight_on_input: bool = False,
    use_grouped_topk: bool = False,
    num_expert_group: int | None = None,
    topk_group: int | None = None,
    custom_routing_function: Callable[..., tuple[Tensor, Tensor]] | None = None,
    *more: Any,
    **options: Any,
) -> Tensor:
    """Routes, and calls `fused_experts`, whose arguments from `use_fp8_w8a8` on it takes too."""
    given = hidden_states, gating_output, topk, renormalize
    if not use_grouped_topk:
        weights, ids = (custom_routing_function or fused_topk)(*given)
    elif num_expert_group is None or topk_group is None or custom_routing_function is not None:
        raise ValueError("fused_moe: use_grouped_topk needs num_expert_group and topk_group, and no routing function")
    else:
        weights, ids = grouped_topk(*given, num_expert_group, topk_group)
    return fused_experts(
        hidden_states, w1, w2, weights, ids, inplace, activation, apply_router_weight_on_input, *more, **options
    )
