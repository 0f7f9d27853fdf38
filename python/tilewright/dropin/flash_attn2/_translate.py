"""FlashAttention's layouts, options and conventions, in the terms of `tilewright.attention`."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ... import masks, scores
from ...tracing import Mask, Score
from ...tracing.templates import instantiate

Options = dict[str, Any]
"""Keyword arguments of `tilewright.attention`."""


def dense(name: str, tensor: Tensor) -> Tensor:
    """[B,S,H,D] as [B,H,S,D]."""
    if tensor.dim() != 4:
        raise ValueError(f"flash_attn: {name} must be [batch, length, heads, size], not {list(tensor.shape)}")
    return tensor.transpose(1, 2)


def packed(name: str, tensor: Tensor) -> Tensor:
    """[T,H,D] as [1,H,T,D]."""
    if tensor.dim() != 3:
        raise ValueError(f"flash_attn: {name} must be [tokens, heads, size], not {list(tensor.shape)}")
    if _needs_plain_views(tensor):
        return tensor.unsqueeze(0).transpose(1, 2)
    (tokens, heads, size), (token_step, head_step, step) = tensor.shape, tensor.stride()
    return tensor.as_strided((1, heads, tokens, size), (tokens * token_step, head_step, token_step, step))


def unpacked(tensor: Tensor) -> Tensor:
    """Undoes `packed`."""
    if _needs_plain_views(tensor):
        return tensor.transpose(1, 2).squeeze(0)
    (_, heads, tokens, size), (_, head_step, token_step, step) = tensor.shape, tensor.stride()
    return tensor.as_strided((tokens, heads, size), (token_step, head_step, step))


def _needs_plain_views(tensor: Tensor) -> bool:
    """One view in place of two shows in a tiny call, but the gradient of `as_strided` is a copy."""
    return tensor.requires_grad or torch.compiler.is_compiling()


def parts(name: str, tensor: Tensor, rank: int, count: int) -> tuple[Tensor, ...]:
    """The tensors that are stacked in front of the heads."""
    if tensor.dim() != rank or tensor.shape[-3] != count:
        leading = "batch, length" if rank == 5 else "tokens"
        raise ValueError(f"flash_attn: {name} must be [{leading}, {count}, heads, size], not {list(tensor.shape)}")
    return tensor.unbind(-3)


def pattern(
    query: Tensor,
    offsets: Tensor | None,
    scale: float | Tensor | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
) -> Options:
    """The scale, mask and score for `query` [B,H,L,D], which `offsets` may divide into sequences."""
    if slopes is not None:
        batch, heads = query.shape[0] if offsets is None else offsets.shape[0] - 1, query.shape[1]
        if slopes.shape != (heads,) and slopes.shape != (batch, heads):
            raise ValueError(
                f"flash_attn: alibi_slopes must be [{heads}] or [{batch}, {heads}], not {list(slopes.shape)}"
            )
        if slopes.device != query.device:
            raise ValueError(f"flash_attn: alibi_slopes is on {slopes.device}, but q is on {query.device}")
    make = _handles if torch.compiler.is_compiling() or (slopes is not None and slopes.requires_grad) else _kept_handles
    mask, score = make(bool(causal), as_number(window[0]), as_number(window[1]), as_number(softcap), slopes)
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"flash_attn: softmax_scale must have one element, not shape {list(scale.shape)}")
        # Reading its value would drop its gradient, wait for a GPU or break a graph.
        if scale.requires_grad or not scale.is_cpu or torch.compiler.is_compiling():
            scaled = instantiate(Score, _multiply_score, scale.reshape(()))
            return {"scale": 1.0, "mask": mask, "score": scaled if score is None else scaled.then(score)}
        scale = float(scale)
    return {"scale": scale, "mask": mask, "score": score}


def as_number(value: Any) -> Any:
    """The original's bindings take a one-element tensor or a NumPy scalar for any number."""
    return value if isinstance(value, (int, float)) or not hasattr(value, "item") else value.item()


def _multiply_score(scale: Tensor, score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return score * scale.type_as(score)


def _handles(
    causal: bool, left: int, right: int, softcap: float, slopes: Tensor | None
) -> tuple[Mask | None, Score | None]:
    mask = masks.causal if causal else None
    if left >= 0 or (right >= 0 and not causal):
        mask = masks.window(left if left >= 0 else None, 0 if causal else right if right >= 0 else None)
    score = scores.softcap(softcap) if softcap > 0 else None
    if slopes is not None:
        score = scores.alibi(slopes) if score is None else score.then(scores.alibi(slopes))
    return mask, score


# Making the handles costs as much as a tiny call. They read the slopes' current contents, so identity is the key.
_kept_handles = functools.lru_cache(maxsize=64)(_handles)


def sequences(
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
) -> Options:
    """Where the queries and keys of packed sequences lie."""
    options: Options = {"query_offsets": cu_seqlens_q, "page_table": block_table, "key_starts": leftpad_k}
    if seqused_k is None:
        options["key_offsets"] = cu_seqlens_k
    elif block_table is not None:  # servers pass a dummy cu_seqlens_k here
        options["key_lengths"] = seqused_k
    elif seqused_k.shape != (cu_seqlens_k.numel() - 1,):
        raise ValueError(f"flash_attn: seqused_k must be [{cu_seqlens_k.numel() - 1}], not {list(seqused_k.shape)}")
    else:
        options.update(key_offsets=cu_seqlens_k, key_lengths=torch.minimum(seqused_k, cu_seqlens_k.diff()))
    return options


def flash_lse(lse: Tensor) -> Tensor:
    """FlashAttention marks a row that sees no key with +inf, and the engine with -inf."""
    return lse.nan_to_num(math.nan, math.inf, math.inf)


def engine_lse(lse: Tensor) -> Tensor:
    return lse.nan_to_num(math.nan, -math.inf, -math.inf)
