"""Choosing experts, and sorting the choices."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._gradients import check_tensors, differentiable, is_learning
from .._native import ops

# Bits of the operator's `flags`.
SIGMOID, RENORMALIZE, NARROW_IDS = 1, 2, 4


class Groups(NamedTuple):
    """Pairs of a token and one of its `top_k` experts, sorted by expert. Pair `p` belongs to token `p // top_k`.

    `ends` [E] says where each expert's pairs end; pairs after the last are skipped. `order` [P] names the pair at each
    sorted position, and without it the pairs are in order already.
    """

    ends: Tensor
    order: Tensor | None = None
    top_k: int = 1


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    ids_dtype: torch.dtype = torch.int64,
) -> tuple[Tensor, Tensor]:
    """The weights and ids of each token's best experts, both [T, top_k], from logits [T, E].

    Weights are the "softmax" or "sigmoid" scores in float32, made to add up to 1 if `renormalize`, times `scale`.
    `bias` [E] is added to the scores for the choice only. With `groups`, experts form that many equal runs and come
    from the best `top_groups` runs. Of equal scores, the lower id wins.
    """
    if bias is not None or not isinstance(logits, Tensor):
        check_tensors("route", {"logits": logits}, bias=bias)
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"route: scoring must be 'softmax' or 'sigmoid', not {scoring!r}")
    if ids_dtype not in (torch.int32, torch.int64):
        raise TypeError(f"route: ids_dtype must be torch.int32 or torch.int64, not {ids_dtype}")
    flags = SIGMOID * (scoring == "sigmoid") + RENORMALIZE * bool(renormalize) + NARROW_IDS * (ids_dtype == torch.int32)
    options = top_k, groups, groups if top_groups is None else top_groups, scale, flags
    weights, ids = (_differentiable if is_learning(logits, bias) else ops.route.default)(logits, bias, *options)
    return weights, ids


def _apply(logits: Tensor, bias: Tensor | None, *options: Any) -> list[Tensor]:
    scale, flags = options[-2:]
    weights, ids = ops.route.default(logits.detach(), None if bias is None else bias.detach(), *options)
    weights = _scores_of(logits.to(weights.dtype), ids.long(), flags)
    return [weights if scale == 1 else weights * scale, ids]


_differentiable = differentiable("route", _apply)


def _scores_of(logits: Tensor, ids: Tensor, flags: int) -> Tensor:
    """The weights again, for autograd. These tensors are tiny beside the experts' work."""
    renormalize = flags & RENORMALIZE
    if not flags & SIGMOID:
        return logits.gather(1, ids).softmax(1) if renormalize else logits.softmax(1).gather(1, ids)
    scores = logits.gather(1, ids).sigmoid()
    return scores / (scores.sum(1, keepdim=True) + 1e-20) if renormalize else scores


def sort_by_expert(expert_ids: Tensor, num_experts: int) -> Groups:
    """A stable sort of ids [T, top_k] or [P], in int32. Pairs with an id of -1 or `num_experts` come last."""
    check_tensors("sort_by_expert", {"expert_ids": expert_ids})
    ends, order = ops.sort_by_expert.default(expert_ids, num_experts)
    return Groups(ends, order, max(expert_ids.shape[1], 1) if expert_ids.dim() == 2 else 1)
