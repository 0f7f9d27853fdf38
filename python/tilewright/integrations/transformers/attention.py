"""The attention function that transformers calls in each layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from ... import Mask, Score, attention, masks, scores
from ..._builtin import broadcast_load
from ..._gradients import is_learning
from ...tracing.templates import instantiate
from .masks import LazyMask, both, can_look_at

_UNSUPPORTED = {
    "output_attentions": "Tilewright never forms the attention weights",
    "head_mask": "Tilewright does not mask heads",
    "block_indices": "this model's block selection needs its own kernel",
}
# In fp32 and fp64, adding this to any realistic score gives exactly this, as adding eager's mask gives the minimum.
_ABSORBING_BIAS = -(2.0**100)


def refuse_unsupported(options: Mapping[str, Any]) -> None:
    """Raises for an option that changes what attention computes or returns, and that we cannot honour."""
    for name, reason in _UNSUPPORTED.items():
        if (option := options.get(name)) is not None and option is not False:
            raise ValueError(f"{name} cannot be used with a patched model: {reason}; call tw.unpatch(model) first")


def forward_as_eager(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """Eager attention reads only the mask, and gives a query with no visible key the mean of the values."""
    options |= {"is_causal": False, "sliding_window": None, "averages_empty_rows": True}
    return attention_forward(module, query, key, value, attention_mask, **options)


def forward_as_sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """Without a mask SDPA reads `is_causal`, but no window. With a position bias it makes the mask additive."""
    selects_keys = options.get("indices") is not None or getattr(module, "indexer", None) is not None
    if selects_keys and attention_mask is not None and attention_mask.is_floating_point():
        # transformers makes the mask of the selected keys boolean only if the implementation's name is "sdpa".
        attention_mask = attention_mask == 0
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options |= {
        "is_causal": is_causal and query.shape[2] > 1,
        # Gemma 4's layers that share a cache receive only the last queries, unless the implementation's name is "sdpa".
        "aligns_top_left": not getattr(module, "is_kv_shared_layer", False),
        "sliding_window": None,
        "averages_empty_rows": options.get("position_bias") is not None,
    }
    return attention_forward(module, query, key, value, attention_mask, **options)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    tilewright_sequence_ids: Tensor | None = None,
    averages_empty_rows: bool = False,
    aligns_top_left: bool = False,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, size] and returns [batch, length, heads, size].

    A mask says everything: `is_causal` and `sliding_window` count only without one. `s_aux` holds a sink for each head,
    and `sinks` one for each query, [batch, heads, length, 1]. `tilewright_sequence_ids` comes from `packing`.
    """
    refuse_unsupported(options)
    changes: list[Score] = [] if softcap is None else [scores.softcap(softcap)]
    if position_bias is not None:
        changes.append(scores.bias(position_bias))

    mask: Mask | None = None
    lazy = attention_mask if isinstance(attention_mask, LazyMask) and attention_mask.is_traced_for(query, key) else None
    arguments: dict[str, Any] = {"scale": scaling, "dropout": dropout}
    is_batching = "read_index" in options
    if is_batching:
        # Continuous batching. The layer has gathered each request's keys from the cache, one request after another.
        if options.get("cache") is not None:
            raise ValueError("continuous batching of a patched model needs a newer transformers; 5.27 is known to work")
        if attention_mask is not None:
            raise ValueError(f"continuous batching cannot use the attention_mask that {type(module).__name__} builds")
        arguments |= {"query_offsets": options["cu_seq_lens_q"], "key_offsets": options["cu_seq_lens_k"]}
        mask = _implied_mask(True, _get_batching_window(module))
    elif attention_mask is None:
        mask = _implied_mask(getattr(module, "is_causal", False) if is_causal is None else is_causal, sliding_window)
        if mask is not None and aligns_top_left and query.shape[2] != key.shape[2]:
            mask = instantiate(Mask, _top_left_causal)
    elif lazy is not None:
        mask = lazy.traced
    elif (dense := _checked_dense(attention_mask, query, key)).is_floating_point():
        changes.append(scores.bias(dense))
    else:
        mask = instantiate(Mask, broadcast_load, dense)

    may_have_empty_rows = (
        mask is not None and attention_mask is not None and (lazy is None or lazy.has_empty_rows is not False)
    )
    averages_empty_rows = averages_empty_rows and may_have_empty_rows and s_aux is None and sinks is None
    if tilewright_sequence_ids is not None:
        mask = both(mask, _build_packed_mask(tilewright_sequence_ids, key.shape[2], lazy is not None))

    score = scores.chain(*changes) if changes else None
    if averages_empty_rows or sinks is not None:
        output, lse = attention(query, key, value, mask=mask, score=score, sinks=s_aux, return_lse=True, **arguments)
        if sinks is not None:
            output = output * torch.sigmoid(lse[..., None] - sinks).to(output.dtype)
        elif _has_empty_rows(is_empty := lse == -torch.inf, lazy):
            # SDPA replaces the position bias where a boolean mask is false, so the bias gets no gradient there.
            changes = [] if lazy is not None and lazy.arguments["dtype"] is torch.bool else changes
            output = output + _attend_uniformly(query, key, value, is_empty, changes, arguments).to(output.dtype)
    elif not query.is_cpu and score is None and s_aux is None and not is_batching and _is_plain(mask, query, key):
        # The vendor's kernel does this well, and ours has not been measured to be faster.
        grouped = query.shape[1] != key.shape[1]
        output = scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=mask is not None, scale=scaling, enable_gqa=grouped
        )
    else:
        output = attention(query, key, value, mask=mask, score=score, sinks=s_aux, **arguments)
    return output.transpose(1, 2).contiguous(), None


def _has_empty_rows(is_empty: Tensor, mask: LazyMask | None) -> bool:
    """Reads `is_empty` at most once for each mask, and assumes True where it cannot be read."""
    if mask is None or not can_look_at(is_empty):
        return True
    if mask.has_empty_rows is None:
        mask.has_empty_rows = bool(is_empty.any())
    return mask.has_empty_rows


def _attend_uniformly(
    query: Tensor, key: Tensor, value: Tensor, is_empty: Tensor, changes: list[Score], arguments: dict[str, Any]
) -> Tensor:
    """Returns the mean of the values where `is_empty` [batch, heads, length] is set, and zeros elsewhere."""
    biases = [bias for change in changes for bias in change.biases]
    if not arguments["dropout"] and not is_learning(query, key, *biases):
        mean = value.mean(2, keepdim=True).repeat_interleave(query.shape[1] // value.shape[1], 1)
        return torch.where(is_empty[..., None], mean, 0)
    # The scores are rounded away, but still receive a gradient.
    score = scores.chain(*changes, instantiate(Score, _absorb_score))
    mask = instantiate(Mask, broadcast_load, is_empty[..., None])
    output: Tensor = attention(query, key, value, mask=mask, score=score, **arguments)
    return output


def _absorb_score(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return score + _ABSORBING_BIAS


def _top_left_causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def _get_batching_window(module: Any) -> int | None:
    """The paged cache takes a layer's window from the config, and not every layer passes it on."""
    layer_types = getattr(module.config, "layer_types", None)
    is_sliding = layer_types is None or layer_types[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if is_sliding else None


def _is_plain(mask: Mask | None, query: Tensor, key: Tensor) -> bool:
    return mask is None or (mask is masks.causal and query.shape[2] == key.shape[2])


def _implied_mask(causal: bool, window: int | tuple[int, int] | None) -> Mask | None:
    if window is None:
        return masks.causal if causal else None
    left, right = window if isinstance(window, tuple) else (window - 1, window - 1)
    return masks.window(None if left < 0 else left, 0 if causal else None if right < 0 else right)


def _checked_dense(mask: Any, query: Tensor, key: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        given = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"attention_mask must be a tensor of bools or of floats to add to the scores, not {given}")
    shape = (*query.shape[:3], key.shape[2])
    if mask.ndim > 4 or any(size not in (1, full) for size, full in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"attention_mask {list(mask.shape)} does not broadcast to {list(shape)}")
    return mask.dense() if isinstance(mask, LazyMask) else mask


def _build_packed_mask(sequence_ids: Tensor, key_count: int, is_self_attention: bool) -> Mask | None:
    """`sequence_ids` is [batch or 1, length]. A static cache has further keys, which are empty slots."""
    length = sequence_ids.shape[1]
    if key_count == length:
        return masks.documents(sequence_ids)
    if key_count < length or not is_self_attention:
        return None
    return instantiate(Mask, _is_same_sequence, torch.nn.functional.pad(sequence_ids, (0, key_count - length)))


def _is_same_sequence(sequence_ids: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return broadcast_load(sequence_ids, b, i) == broadcast_load(sequence_ids, b, j)
