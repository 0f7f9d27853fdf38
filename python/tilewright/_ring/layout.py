"""Which tokens of a sequence each process holds."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from .._builtin import checked_int

LAYOUTS = ("zigzag", "contiguous")


class Chunk(NamedTuple):
    """A run of tokens."""

    start: int
    """Its place in the whole sequence."""
    offset: int
    """Its place among its process's tokens."""
    length: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(2, self.offset, self.length)


def check_layout(operation: str, layout: str) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"{operation}: layout must be 'zigzag' or 'contiguous', not {layout!r}")


def place_in(operation: str, group: Any) -> tuple[int, int]:
    """This process's rank, and the size of the group."""
    if (rank := distributed.get_rank(group)) < 0:
        raise ValueError(f"{operation}: this process is not in group")
    return rank, distributed.get_world_size(group)


def chunks_of(rank: int, size: int, length: int, layout: str) -> list[Chunk]:
    """Zigzag pairs an early chunk with a late one, so that all processes see equally much under a causal mask."""
    count, numbers = (2 * size, (rank, 2 * size - 1 - rank)) if layout == "zigzag" else (size, (rank,))
    chunks: list[Chunk] = []
    for number in numbers:
        start, end = number * length // count, (number + 1) * length // count
        chunks.append(Chunk(start, held(chunks), end - start))
    return chunks


def held(chunks: list[Chunk]) -> int:
    return sum(chunk.length for chunk in chunks)


def ring_positions(length: int, group: Any = None, *, layout: str = "zigzag", device: Any = None) -> Tensor:
    """The positions, in a sequence of `length` tokens, of those that this process gives to `ring_attention`."""
    check_layout("ring_positions", layout)
    length = checked_int("ring_positions: length", length, 0)
    chunks = chunks_of(*place_in("ring_positions", group), length, layout)
    return torch.cat([torch.arange(chunk.start, chunk.start + chunk.length, device=device) for chunk in chunks])
