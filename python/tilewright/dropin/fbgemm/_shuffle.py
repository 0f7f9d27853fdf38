"""The preshuffled int4 layouts, which CUTLASS defines: each thread's part of a wgmma fragment is contiguous.

A matrix [N, K] is stored as tiles of 16 rows by 16 (bf16) or 32 (fp8) columns, in the order [column tile][row tile].
Within a tile, the offset in nibbles of row `8 * n1 + n0` is:

    bf16, column 8 * k2 + 2 * k1 + k0:   32 * n0 +  8 * k1 + 4 * k0 + 2 * k2 + n1
    fp8,  column 16 * k2 + 4 * k1 + k0:  64 * n0 + 16 * k1 + 8 * k2 + 4 * n1 + k0

FBGEMM has no layout for a matrix that is not whole tiles, so such a matrix keeps the plain packing.
"""

import torch
from torch import Tensor

from ._common import operator

_TILE_ROWS = 16
_TILE_ROW_BYTES = {"bf16": 8, "fp8": 16}
# Each FP8 group scale is stored as a lookup table of its products with -8 to -1.
_TABLE_SIZE = 8


def _count_tiles(name: str, qweight: Tensor, dtype: str) -> tuple[int, int] | None:
    """The numbers of row tiles and column tiles, or None if `qweight` is not whole tiles."""
    if dtype not in _TILE_ROW_BYTES:
        raise ValueError(f"dtype must be 'fp8' or 'bf16', not {dtype!r}")
    if qweight.dim() < 2 or qweight.dtype not in (torch.int8, torch.uint8):
        raise ValueError(f"{name} must be [..., N, K / 2] of int8, not {list(qweight.shape)} of {qweight.dtype}")
    row_count, row_bytes = qweight.shape[-2:]
    if row_count % _TILE_ROWS or row_bytes % _TILE_ROW_BYTES[dtype] or qweight.numel() == 0:
        return None
    return row_count // _TILE_ROWS, row_bytes // _TILE_ROW_BYTES[dtype]


def _reverse_positive_values(packed: Tensor) -> Tensor:
    """Maps each nibble v in 1..7 to 8 - v, its index in the lookup table. It is its own inverse."""
    negated = (0x88 - (packed & 0x77)).bitwise_xor_(packed)
    non_negative_mask = (~packed).bitwise_right_shift_(3).bitwise_and_(0x11).mul_(7)
    return negated.bitwise_and_(non_negative_mask).bitwise_xor_(packed)


def _transpose_nibbles(packed: Tensor, source_dim: int, destination_dim: int) -> Tensor:
    """Swaps the nibble index with the dimension `source_dim` of size 2, which moves to `destination_dim`."""
    first, second = packed.unbind(source_dim)
    return torch.stack([first & 0x0F | second << 4, first >> 4 | second & 0xF0], destination_dim)


def _shuffle_int4(name: str, qweight: Tensor, dtype: str) -> Tensor:
    if (tile_counts := _count_tiles(name, qweight, dtype)) is None:
        return qweight.clone()
    row_tiles, column_tiles = tile_counts
    packed = qweight.contiguous().view(torch.uint8)
    if dtype == "fp8":
        # [matrix, row tile, n1, n0, column tile, k2, k1], of four nibbles each.
        words = _reverse_positive_values(packed).view(torch.int16).view(-1, row_tiles, 2, 8, column_tiles, 2, 4)
        shuffled = words.permute(0, 4, 1, 3, 6, 5, 2)
    else:
        # [matrix, row tile, n0, k0, column tile, k2, k1], where a byte holds both n1.
        pairs = _transpose_nibbles(packed.view(-1, row_tiles, 2, 8, column_tiles, 2, 4), 2, 3)
        shuffled = pairs.permute(0, 4, 1, 2, 6, 3, 5)
    return shuffled.flatten().view(qweight.dtype).view(qweight.shape)


def _permute_within_row_tiles(shuffled: Tensor, row_tiles: int, column_tiles: int, dims: tuple[int, ...]) -> Tensor:
    """Returns one row per row tile, whose elements [column tile, 8, 4, 2, 2] are permuted by `dims`.

    On a CPU, a gather is several times faster than a strided copy with such short inner dimensions.
    """
    row_size = column_tiles * 128
    rows = shuffled.view(-1, column_tiles, row_tiles, 128).transpose(1, 2).reshape(-1, row_size)
    index = torch.arange(row_size, device=shuffled.device).view(column_tiles, 8, 4, 2, 2).permute(dims).flatten()
    return rows.gather(1, index.expand_as(rows))


def unshuffle_int4(WQ: Tensor, dtype: str = "fp8") -> Tensor:
    """The plain packing of weights [..., N, K / 2] that were preshuffled for "fp8" or "bf16" activations."""
    if (tile_counts := _count_tiles("WQ", WQ, dtype)) is None:
        return WQ
    packed = WQ.contiguous().view(torch.uint8)
    if dtype == "fp8":
        # From [column tile, n0, k1, k2, n1] to [n1, n0, column tile, k2, k1], of four nibbles each.
        words = _reverse_positive_values(packed).view(torch.int16)
        plain = _permute_within_row_tiles(words, *tile_counts, (4, 1, 0, 3, 2))
    else:
        # From [column tile, n0, k1, k0, k2] to [k0, n0, column tile, k2, k1], where a byte holds both n1.
        pairs = _permute_within_row_tiles(packed, *tile_counts, (3, 1, 0, 4, 2))
        plain = _transpose_nibbles(pairs.unflatten(1, (2, -1)), 1, 1)
    return plain.flatten().view(WQ.dtype).view(WQ.shape)


def _pack_scale_tables(scales: Tensor) -> Tensor:
    """The result has the shape [..., K / group, 8, N], but each table is contiguous in its memory."""
    largest = torch.finfo(scales.dtype).max
    products = scales.float()[..., None] * torch.arange(-_TABLE_SIZE, 0, device=scales.device)
    tables = products.clamp(-largest, largest).to(scales.dtype)
    return tables.reshape(*scales.shape[:-1], _TABLE_SIZE, scales.shape[-1])


def unpack_scale_tables(tables: Tensor) -> Tensor:
    """The scales [..., K / group, N]. Only a table's last entry, the negated scale, is free of rounding."""
    if tables.dim() < 3 or tables.shape[-2] != _TABLE_SIZE or tables.dtype is not torch.float8_e4m3fn:
        raise ValueError(
            "w_scale_group must come from preshuffle_i4, as [K / group, 8, N] of float8_e4m3fn, "
            f"but is {list(tables.shape)} of {tables.dtype}"
        )
    negated_scales = tables.view(torch.uint8).flatten(-2)[..., _TABLE_SIZE - 1 :: _TABLE_SIZE]
    return (negated_scales ^ 0x80).view(tables.dtype)


@operator()
def preshuffle_i4(WQ: Tensor, w_scale: Tensor) -> tuple[Tensor, Tensor]:
    """The dtype of `w_scale` selects the layout: float8_e4m3fn for "fp8" activations, or a wider float for "bf16"."""
    if w_scale.dim() < 2 or w_scale.dtype not in (torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(
            "preshuffle_i4: w_scale must be [K / group, N] of float8_e4m3fn, bfloat16, float16 or float32, "
            f"not {list(w_scale.shape)} of {w_scale.dtype}"
        )
    if w_scale.dtype is torch.float8_e4m3fn:
        return _shuffle_int4("WQ", WQ, "fp8"), _pack_scale_tables(w_scale)
    return _shuffle_int4("WQ", WQ, "bf16"), w_scale.clone()


def shuffle_slice(x: Tensor, dim: int, start: int, length: int, dtype: str = "fp8") -> Tensor:
    """Slices preshuffled weights [..., N, K / 2] along N or K. `start` and `length` count int4 elements."""
    _count_tiles("x", x, dtype)
    if dim not in (-2, -1, x.dim() - 2, x.dim() - 1):
        raise ValueError(f"shuffle_slice: dim must be one of the last two of x {list(x.shape)}, not {dim}")
    elements_per_index = 2 if dim in (-1, x.dim() - 1) else 1
    size = x.shape[dim] * elements_per_index
    if not 0 <= start <= start + length <= size or start % elements_per_index or length % elements_per_index:
        raise ValueError(f"shuffle_slice: start {start} and length {length} must select whole bytes of {size} elements")
    plain = unshuffle_int4(x, dtype).narrow(dim, start // elements_per_index, length // elements_per_index)
    return _shuffle_int4("x", plain, dtype).contiguous()
