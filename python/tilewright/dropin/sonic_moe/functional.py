"""Layers as functions. w1 is [2I, H, E] and w2 [H, I, E], as views of tensors that have experts first."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from ..._matmul import moe, route, sort_by_expert
from .._experts import counts_of
from .enums import ActivationType, is_glu


def _experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    w1: Tensor,
    w2: Tensor,
    activation_type: ActivationType | str,
    concat_layout: bool,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    kind = ActivationType(activation_type)
    options |= {"gate": kind.value.replace("_sq", "2"), "interleaved": is_glu(kind) and not concat_layout}
    out = moe(x, w1.permute(2, 0, 1), w2.permute(2, 0, 1), ids, weights, **options)
    return out, counts_of(sort_by_expert(ids, w2.shape[2]).ends)


def moe_general_routing_inputs(
    x: Tensor,
    router_scores: Tensor,
    token_indices: Tensor,
    expert_indices: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    E: int,
    stream_id: int | None,
    activation_type: ActivationType | str,
    is_inference_mode_enabled: bool = False,
    concat_layout: bool = False,
) -> tuple[Tensor, Tensor]:
    """The result, and each expert's number of tokens. `token_indices` ascend, and expert ids from E on add nothing."""
    options = {"b_up": b1, "b_down": b2, "token_ids": token_indices}
    ids = expert_indices.clamp(max=w2.shape[2])
    return _experts(x, ids, router_scores, w1, w2, activation_type, concat_layout, **options)


def moe_TC_softmax_topk_layer(
    x: Tensor,
    router_w: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    K: int,
    stream_id: int | None,
    activation_type: ActivationType | str = ActivationType.SWIGLU,
    is_inference_mode_enabled: bool = False,
    is_softmax_over_topk: bool = True,
    norm_topk_probs: bool = False,
    concat_layout: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the router's logits, and each expert's number of tokens."""
    logits = linear(x, router_w)
    weights, ids = route(logits, K, renormalize=is_softmax_over_topk or norm_topk_probs)
    out, counts = _experts(x, ids, weights, w1, w2, activation_type, concat_layout, b_up=b1, b_down=b2)
    return out, logits, counts
