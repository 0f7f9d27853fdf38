"""Tables that hold one state per block, and their conversion to and from FlexAttention's lists."""

from typing import Any

import torch
from torch import Tensor

from .._fake_devices import register_fake
from .._native import ops
from ..tracing import Mask, program_of

HIDDEN, PARTIAL, FULL = 0, 1, 2

Pair = tuple[int, int]
Lists = tuple[Tensor, Tensor, Tensor | None, Tensor | None]
"""The counts and the indices of the partial blocks, then those of the full ones."""

# The operator checks this too, but only once its table is allocated.
_LONGEST = 2**30
_tabulate = ops.tabulate_blocks.default


def block_count(length: int, size: int) -> int:
    return (length + size - 1) // size


def classify(mask: Any, batch: int, heads: int, lengths: Pair, block_size: Pair, device: Any) -> Tensor:
    """The exact state of each block, [B,H,rows,columns]. A block at an edge is judged by the pairs that exist."""
    if lengths[0] > _LONGEST or lengths[1] > _LONGEST:
        raise ValueError(f"block mask: the lengths are {lengths[0]} and {lengths[1]}; the limit is {_LONGEST}")
    rows, columns = block_count(lengths[0], block_size[0]), block_count(lengths[1], block_size[1])
    states = torch.empty(batch, heads, rows, columns, dtype=torch.uint8, device=device)
    ops.classify_blocks.default(states, *program_of(mask, Mask, states), *lengths, *block_size)
    return states


def tabulate(lists: Lists, columns: int) -> list[Tensor]:
    """The states [B,H,rows,columns], and for each row the range of columns that it lists, [B,H,rows,2].

    Users edit lists in place, in ways that no cache could see, so this is done for every use.
    """
    if lists[0].dim() >= 3:
        table: list[Tensor] = _tabulate(*lists, columns)
        return table
    counts, indices, full_counts, full_indices = lists
    full = [None if x is None else x[None] for x in (full_counts, full_indices)]
    return tabulate((counts[None], indices[None], full[0], full[1]), columns)


def as_lists(states: Tensor, with_full: bool) -> Lists:
    """Each row's listed columns in ascending order, followed by the others."""
    return (*_list(states == PARTIAL), *_list(states == FULL)) if with_full else (*_list(states != HIDDEN), None, None)


def _list(chosen: Tensor) -> tuple[Tensor, Tensor]:
    chosen = chosen.to(torch.uint8, memory_format=torch.contiguous_format)
    return chosen.sum(-1, dtype=torch.int32), chosen.argsort(dim=-1, descending=True, stable=True).int()


def _fake_table(counts: Tensor, indices: Tensor, full_counts: Any, full_indices: Any, columns: int) -> list[Tensor]:
    return [
        counts.new_empty((*counts.shape, columns), dtype=torch.uint8),
        counts.new_empty((*counts.shape, 2), dtype=torch.int32),
    ]


register_fake("tabulate_blocks", _fake_table)
register_fake("classify_blocks", lambda *arguments: None)
