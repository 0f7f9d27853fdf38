"""Choosing experts, and the bookkeeping around vLLM's own kernels."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._gradients import copy_out
from ..._matmul import route, sort_by_expert
from .._experts import counts_of, shift_groups


def fused_topk(hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    return grouped_topk(hidden_states, gating_output, topk, renormalize)


def grouped_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str = "softmax",
    e_score_correction_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Weights in float32 and ids in int32."""
    if len(hidden_states) != len(gating_output):
        raise ValueError(f"hidden_states has {len(hidden_states)} tokens, but gating_output has {len(gating_output)}")
    return route(
        gating_output,
        topk,
        scoring=scoring_func,
        renormalize=renormalize,
        bias=e_score_correction_bias,
        groups=num_expert_group or 1,
        top_groups=topk_group or None,
        ids_dtype=torch.int32,
    )


def topk_softmax(topk_weights: Tensor, topk_ids: Tensor, token_expert_indicies: Tensor, gating_output: Tensor) -> None:
    """Fills its first three arguments, the third with `k * tokens + token`."""
    weights, ids = route(gating_output, topk_weights.shape[-1], ids_dtype=topk_ids.dtype)
    places = torch.arange(ids.numel(), dtype=token_expert_indicies.dtype, device=ids.device).view(ids.shape[::-1]).T
    outputs = {"topk_weights": topk_weights, "topk_ids": topk_ids, "token_expert_indicies": token_expert_indicies}
    copy_out("topk_softmax", {**outputs}, [weights, ids, places])


def moe_sum(input: Tensor, output: Tensor) -> None:
    copy_out("moe_sum", {"output": output}, [input.sum(1)])


def moe_align_block_size(
    topk_ids: Tensor, block_size: int, num_experts: int, expert_map: Tensor | None = None, pad_sorted_ids: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Pairs grouped by expert and padded to whole blocks, each block's expert, and the length in use."""
    if block_size < 1:
        raise ValueError(f"moe_align_block_size: block_size must be positive, not {block_size}")
    ends, order, _ = sort_by_expert(topk_ids, num_experts)
    assert order is not None
    length = len(order) + num_experts * (block_size - 1)
    blocks = -(-length // block_size)
    length = blocks * block_size if pad_sorted_ids else length
    padded_ends = (-(-counts_of(ends) // block_size) * block_size).cumsum(0, dtype=torch.int32)
    # Skipped pairs count as one more expert's, and land past the end.
    experts = topk_ids.flatten()[order] % (num_experts + 1)
    starts = torch.cat([pad(padded_ends[:-1], (1, 0)), ends.new_full((1,), length)])
    places = shift_groups(experts, pad(ends, (0, 1), value=len(order)), starts).clamp(max=length)
    sorted_ids = order.new_full((length + 1,), len(order)).scatter_(0, places, order)[:length]
    firsts = torch.arange(blocks, dtype=torch.int32, device=order.device) * block_size
    expert_ids = torch.searchsorted(padded_ends, firsts, right=True, out_int32=True) % num_experts
    return sorted_ids, expert_ids if expert_map is None else expert_map[expert_ids], padded_ends[-1:]
