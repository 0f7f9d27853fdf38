"""GPTQ and AWQ experts in Marlin's layout, which a call turns into the plain one."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._gradients import define_operator, is_recording
from ..._matmul import grouped_linear, moe
from ..._quant import Quantized
from ._derived import derived
from ._marlin_layout import awq_codes, from_tiles, pack, permuted
from ._quantized import scales_and_offsets

_LEAST_GROUP = 16


def _spread_out(groups: Tensor, count: int) -> tuple[Tensor, int]:
    """Places for sorted features [E, K], so that each of `count` ragged groups starts a block; and a bound on them."""
    sizes = groups.new_zeros(len(groups), count).scatter_add_(1, groups, torch.ones_like(groups))
    gaps = -sizes % _LEAST_GROUP
    places = torch.arange(groups.shape[1], device=groups.device) + (gaps.cumsum(1) - gaps).gather(1, groups)
    return places, groups.shape[1] + count * _LEAST_GROUP


def _plain(
    tiles: Tensor, scales: Tensor, zeros: Tensor | None, order: Tensor | None, groups: Tensor | None, bits: int
) -> tuple[Tensor, ...]:
    """Codes, scales, offsets, and any feature that each depth reads. With ragged `groups`, feature K is zero."""
    (experts, count, columns), depth = scales.shape, tiles.shape[1] * 16
    points = 1 << bits - 1 if zeros is None else permuted(awq_codes(zeros, bits), True).mT
    lists = [*scales_and_offsets(permuted(scales, count > 1).mT, points)]
    places, order = None, None if order is None else order.to(torch.int64, copy=True)
    if groups is not None and order is not None:
        places, depth = _spread_out(groups.long(), count)
        order = order.new_full((experts, depth), order.shape[1]).scatter_(1, places, order)
        of_blocks = order.new_zeros(experts, depth).scatter_(1, places, groups.long())[:, None, ::_LEAST_GROUP]
        lists = [each.gather(2, of_blocks.expand(-1, columns, -1)) for each in lists]
    codes = tiles.new_empty(experts, columns, depth * bits // 8, dtype=torch.uint8)
    for expert in range(experts):
        own = from_tiles(tiles[expert], bits)
        own = own if places is None else own.new_zeros(columns, depth).index_copy_(1, places[expert], own)
        codes[expert] = pack(own, bits)
    return (codes, *lists) if order is None else (codes, *lists, order)


def _weights(
    n: int, tiles: Tensor, scales: Tensor, lists: list[Tensor | None], bits: int, is_k_full: bool, ids: Tensor
) -> tuple[Quantized, Tensor | None]:
    groups, order, zeros = (x if x is not None and x.numel() else None for x in lists)
    if (
        bits not in (4, 8)
        or (tiles.dim(), scales.dim(), tiles.dtype) != (3, 3, torch.int32)
        or (len(tiles), tiles.shape[2] * 2) != (len(scales), scales.shape[2] * bits)
        or scales.shape[2] % 64
        or not scales.shape[1]
    ):
        shapes = f"w{n} {list(tiles.shape)} of {tiles.dtype}, w{n}_scale {list(scales.shape)}"
        raise ValueError(f"fused_marlin_moe: w{n} is not repacked {bits}-bit codes for its scales ({shapes})")
    shape = len(tiles), tiles.shape[1] * 16
    is_ragged = order is not None and not is_k_full
    if (groups is not None or order is not None) and any(
        x is None or x.shape != shape for x in ([groups, order] if is_ragged else [order])
    ):
        raise ValueError(f"fused_marlin_moe: g_idx{n} and sort_indices{n} must both be {list(shape)}, or empty")
    arguments = tiles, scales, zeros, order, groups if is_ragged else None, bits
    codes, plain_scales, offsets, *features = derived(_plain, ids, *arguments)
    block = 1, codes.shape[2] * 8 // bits // plain_scales.shape[2]
    weights = Quantized(codes, plain_scales, offsets, packing="uint4" if bits == 4 else None, block=block)
    return weights, features[0] if features else None


def _in_order(rows: Tensor, order: Tensor | None, ids: Tensor) -> Tensor:
    if order is None:
        return rows
    rows = pad(rows, (0, 1)) if order.shape[1] > rows.shape[1] else rows
    return rows.gather(1, order[ids.flatten().clamp(0, len(order) - 1)])


def _experts(x: Tensor, given: list[Tensor], lists: list[Tensor | None], bits: int, is_k_full: bool) -> Tensor:
    w1, w2, w1_scale, w2_scale, factors, ids = given
    up, first = _weights(1, w1, w1_scale, lists[::2], bits, is_k_full, ids)
    down, second = _weights(2, w2, w2_scale, lists[1::2], bits, is_k_full, ids)
    if first is None and second is None:
        return moe(x, up, down, ids, factors)
    if (x.shape[-1], w1_scale.shape[2]) != (w1.shape[1] * 16, w2.shape[1] * 32):
        shapes = f"hidden_states {list(x.shape)}, w1 {list(w1.shape)}, w2 {list(w2.shape)}"
        raise ValueError(f"fused_marlin_moe: the numbers of features do not agree ({shapes})")
    rows = _in_order(x.repeat_interleave(ids.shape[1], 0), first, ids)
    inner = _in_order(grouped_linear(rows, up, ids, x_rows="pair", gate="swiglu"), second, ids)
    return grouped_linear(inner, down, ids, expert_weights=factors, x_rows="pair")


# A compiled graph keeps nothing between calls, so tracing into it would convert the weights every time.
_opaque_experts = define_operator(
    torch.library.infer_schema(_experts, mutates_args=(), op_name="marlin_experts"),
    _experts,
    _experts,
    lambda x, given, *_: x.new_empty(len(x), given[3].shape[2]),
)


def fused_marlin_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    gating_output: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    g_idx1: Tensor | None = None,
    g_idx2: Tensor | None = None,
    sort_indices1: Tensor | None = None,
    sort_indices2: Tensor | None = None,
    w1_zeros: Tensor | None = None,
    w2_zeros: Tensor | None = None,
    num_bits: int = 8,
    is_k_full: bool = True,
) -> Tensor:
    """`sort_indices` are the `perm` of repacking. With `is_k_full` groups are then whole, so `g_idx` is unused."""
    is_opaque = torch.compiler.is_compiling() or is_recording()
    given = [w1, w2, w1_scale, w2_scale, topk_weights, topk_ids]
    lists = [g_idx1, g_idx2, sort_indices1, sort_indices2, w1_zeros, w2_zeros]
    return (_opaque_experts if is_opaque else _experts)(hidden_states, given, lists, num_bits, is_k_full)
