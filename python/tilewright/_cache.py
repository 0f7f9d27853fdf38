"""`append_cache`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._fake_devices import register_fake
from ._gradients import differentiable, is_recording
from ._native import ops

_append = ops.append_cache.default
register_fake("append_cache", lambda *_: None)


def _reject_gradients(*tensors: Tensor | None) -> None:
    for name, tensor in zip(("key", "value", "query", "cos", "sin"), tensors, strict=True):
        if tensor is not None and tensor.requires_grad:
            raise RuntimeError(f"append_cache: {name} requires grad, but there is no backward; use torch.no_grad()")


def _append_with_grad_enabled(*arguments: Any) -> None:
    _reject_gradients(*arguments[2:4], arguments[11], *arguments[13:15])
    _append(*arguments)


_recorded_append = differentiable("append_cache", _append_with_grad_enabled)


def append_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    key_lengths: Tensor | None = None,
    key_starts: Tensor | None = None,
    page_table: Tensor | None = None,
    offsets: Tensor | None = None,
    slots: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    positions: Tensor | None = None,
    query_positions: Tensor | None = None,
) -> Tensor | None:
    """Writes new keys and values into the caches that `attention` reads. Bad input raises before any write.

    Args:
        key_cache, value_cache: [N or pages,Hk,slots,E], in the key's dtype or FP8; `key_cache` may be [...,E/x,x].
        key, value: [B,Hk,T,E] and [B,Hk,T,Ev].
        key_lengths: [N], the slots in use before this call, which the tokens follow. It is not updated.
        key_starts, page_table: as for `attention`.
        offsets: [N+1], where each sequence starts if the tokens are packed in a batch of 1.
        slots: [B,T], in place of the four above: each token's `page * page_size + offset`, or negative to skip it.
        key_scale, value_scale: one-element fp32 divisors. FP8 saturates.
        query: [B,Hq,L,E], to be rotated like the keys.
        cos, sin: [positions,R]; they rotate the first 2R elements of each key and query.
        interleaved: rotate pairs (2n, 2n+1), not (n, n+R).
        positions, query_positions: [B,T] and [B,L] rows of `cos` and `sin`; by default, places in the cache.

    Returns:
        The query, as a new tensor if it was rotated.
    """
    if torch.is_grad_enabled():
        _reject_gradients(key, value, query, cos, sin)
    rotated = None if query is None or cos is None else _dense_like(query)
    (_recorded_append if is_recording() else _append)(
        *(key_cache, value_cache, key, value, slots, key_lengths, key_starts, page_table, offsets),
        *(key_scale, value_scale, query, rotated, cos, sin, positions, query_positions, int(interleaved)),
    )
    if not torch.compiler.is_compiling():
        # So that a backward pass that saved the caches notices.
        torch.autograd.graph.increment_version((key_cache, value_cache))
    return query if rotated is None else rotated


class Append(NamedTuple):
    """New keys and values for `attention` to write into its caches first. The fields are those of `append_cache`."""

    key: Tensor
    value: Tensor
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False


def append_before_attention(
    new: Append, query: Tensor, key_cache: Tensor, value_cache: Tensor, key_lengths: Tensor | None, **placement: Any
) -> tuple[Tensor, Tensor]:
    """The query to attend with, and the new lengths."""
    if not isinstance(new, Append):
        raise TypeError(f"attention: append must be a tw.Append, not {type(new).__name__}")
    if key_lengths is None:
        raise ValueError("attention: append needs key_lengths, the slots that are in use before it")
    rotation: dict[str, Any] = {"cos": new.cos, "sin": new.sin, "interleaved": new.interleaved}
    rotated = append_cache(
        key_cache, value_cache, new.key, new.value, key_lengths=key_lengths, query=query, **rotation, **placement
    )
    offsets = placement["offsets"]
    return query if rotated is None else rotated, key_lengths + (
        new.key.shape[2] if offsets is None else offsets.diff()
    )


def _dense_like(query: Tensor) -> Tensor:
    """Keeps the order of the dimensions, which attention's output copies."""
    rows = torch.empty_like(query)
    return rows if rows.stride()[-1:] == (1,) else query.new_empty(query.shape)
