"""Common masks. Combine them with `&`, `|` and `~`.

Query `i` stands at position `p = i + key_length - query_length`, so the last query lines up with the last key.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ._builtin import broadcast_load, check_tensor, checked_int, position
from .tracing import Mask, key_length, query_length
from .tracing.templates import instantiate

__all__ = ["all_of", "any_of", "causal", "chunked", "documents", "padding", "prefix", "sliding_window", "window"]


def _causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= position(i)


def _anywhere(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> bool:
    return True


def _from_left(left: int, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return position(i) - j <= left


def _to_right(right: int, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j - position(i) <= right


def _between(left: int, right: int, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return _from_left(left, b, h, i, j) & _to_right(right, b, h, i, j)


def _documents(ids: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    # With more queries than keys the first positions are negative, and would wrap round.
    placed = i >= query_length() - key_length()
    return placed & (broadcast_load(ids, b, position(i)) == broadcast_load(ids, b, j))


def _prefix(length: int | Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j < (broadcast_load(length, b) if isinstance(length, Tensor) else length)) | _causal(b, h, i, j)


def _padding(keep: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return broadcast_load(keep, b, j).bool()


def _chunked(size: int, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return _causal(b, h, i, j) & (position(i) // size == j // size)


causal: Mask = instantiate(Mask, _causal)
"""Keys `j <= p`."""

_everything = instantiate(Mask, _anywhere)


def sliding_window(size: int) -> Mask:
    """The last `size` keys up to the query's own: `0 <= p - j < size`."""
    return instantiate(Mask, _between, checked_int("sliding_window: size", size, 1) - 1, 0)


def window(left: int | None, right: int | None) -> Mask:
    """Keys `p - left <= j <= p + right`. None leaves that side unbounded."""
    if left is None:
        return _everything if right is None else instantiate(Mask, _to_right, checked_int("window: right", right, 0))
    left = checked_int("window: left", left, 0)
    if right is None:
        return instantiate(Mask, _from_left, left)
    return instantiate(Mask, _between, left, checked_int("window: right", right, 0))


def documents(ids: Tensor) -> Mask:
    """Keys in the query's own document, before or after it. `ids` is [S] or [B,S]."""
    check_tensor("documents: ids", ids, "[S] or [B,S]", (1, 2), floating=False)
    return instantiate(Mask, _documents, ids)


def prefix(length: int | Tensor) -> Mask:
    """A prefix language model: the first `length` keys, and the others causally. `length` is an int or [B]."""
    if isinstance(length, torch.Tensor):
        check_tensor("prefix: length", length, "[] or [B]", (0, 1), floating=False)
        return instantiate(Mask, _prefix, length)
    return instantiate(Mask, _prefix, checked_int("prefix: length", length, 0))


def padding(keep: Tensor) -> Mask:
    """Keys where `keep` [B,S] is true or non-zero."""
    check_tensor("padding: keep", keep, "[B,S]", (2,), floating=False)
    return instantiate(Mask, _padding, keep)


def chunked(size: int) -> Mask:
    """Causal within chunks of `size` positions: `j <= p` and `j // size == p // size`."""
    return instantiate(Mask, _chunked, checked_int("chunked: size", size, 1))


def all_of(*masks: Callable[..., Any]) -> Mask:
    """Keys that every mask shows; with no masks, all keys."""
    return reduce(operator.and_, masks[1:], Mask.of(masks[0])) if masks else _everything


def any_of(*masks: Callable[..., Any]) -> Mask:
    """Keys that at least one mask shows; with no masks, none."""
    return reduce(operator.or_, masks[1:], Mask.of(masks[0])) if masks else ~_everything
