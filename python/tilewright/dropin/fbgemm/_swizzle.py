"""The order of MX and NVFP4 scales: tiles of 128 rows by 4 blocks, each as [row % 32][row / 32][block]."""

import torch
from torch import Tensor

from ._groups import locate

TILE_ROWS, TILE_BLOCKS = 128, 4


def padded(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def swizzle(scales: Tensor) -> Tensor:
    """From [rows, blocks], as flat bytes."""
    rows, blocks = scales.shape
    whole = torch.nn.functional.pad(scales.view(torch.uint8), (0, -blocks % TILE_BLOCKS, 0, -rows % TILE_ROWS))
    return (
        whole.view(len(whole) // TILE_ROWS, 4, 32, whole.shape[1] // TILE_BLOCKS, TILE_BLOCKS).transpose(1, 3).flatten()
    )


def _bytes(name: str, scales: Tensor, count: int) -> Tensor:
    flat = scales.contiguous().view(-1).view(torch.uint8)
    if len(flat) < count:
        raise ValueError(f"{name} must hold {count} bytes of swizzled scales, but has {len(flat)}")
    return flat


def unswizzle(name: str, scales: Tensor, matrices: int, rows: int, blocks: int) -> Tensor:
    """Bytes [matrices, rows, blocks]. A tile's four blocks move as one word."""
    down, across = -(-rows // TILE_ROWS), -(-blocks // TILE_BLOCKS)
    count = matrices * down * across * TILE_ROWS * TILE_BLOCKS
    flat = _bytes(name, scales, count)
    if len(flat) > count:
        raise ValueError(f"{name} must hold {count} bytes of swizzled scales, but has {len(flat)}")
    words = flat.view(torch.int32).view(matrices, down, across, 32, 4).transpose(2, 4).flatten()
    return words.view(torch.uint8).view(matrices, down * TILE_ROWS, across * TILE_BLOCKS)[:, :rows, :blocks]


def _padded_starts(sizes: Tensor, unit: int) -> Tensor:
    return torch.nn.functional.pad((-(-sizes // unit) * unit).cumsum(0), (1, 0))


def _gather(
    name: str, scales: Tensor, first: Tensor | int, rows: Tensor, blocks: Tensor, across: Tensor | int
) -> Tensor:
    """Places past the end belong to no group, and their results are dropped."""
    flat = _bytes(name, scales, len(rows) * len(blocks))
    tiles = rows[:, None] // TILE_ROWS * across + blocks // TILE_BLOCKS
    places = first + tiles * 512 + (rows % 32 * 16 + rows % TILE_ROWS // 32 * 4)[:, None] + blocks % TILE_BLOCKS
    return flat[places.clamp(0, len(flat) - 1)]


def unswizzle_row_groups(
    name: str, scales: Tensor, sizes: Tensor, starts: Tensor | None, rows: int, blocks: int
) -> Tensor:
    """[rows, blocks], where each group of rows starts a tile."""
    groups, within = locate(sizes, rows)
    starts = _padded_starts(sizes, TILE_ROWS) if starts is None else starts
    if starts.shape != (len(sizes) + 1,):
        raise ValueError(f"starting_row_after_padding must have {len(sizes) + 1} entries, not {list(starts.shape)}")
    columns = torch.arange(blocks, device=sizes.device)
    return _gather(name, scales, 0, starts[groups] + within, columns, -(-blocks // TILE_BLOCKS))


def unswizzle_depth_groups(name: str, scales: Tensor, sizes: Tensor, rows: int, blocks: int) -> Tensor:
    """[rows, blocks], where each group of `sizes` blocks was swizzled by itself."""
    groups, within = locate(sizes, blocks)
    across = torch.nn.functional.pad(-(-sizes // TILE_BLOCKS), (0, 1))[groups]
    first = _padded_starts(sizes, TILE_BLOCKS)[groups] * padded(rows, TILE_ROWS)
    return _gather(name, scales, first, torch.arange(rows, device=sizes.device), within, across)
