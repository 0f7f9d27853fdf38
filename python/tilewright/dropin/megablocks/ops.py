"""Sorting, counting, and moving rows between the order of tokens and that of experts. PyTorch's own operations do it.

`indices` is the stable argsort of the flattened expert ids, `bin_ids` the sorted ids, and `bins` where each id ends.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._experts import counts_of, shift_groups


def sort(x: Tensor, end_bit: int | None = None) -> tuple[Tensor, Tensor]:
    """Stably, by the low `end_bit` bits. The indices have the dtype of x."""
    keys = x if end_bit is None or end_bit >= 8 * x.itemsize else x & (1 << end_bit) - 1
    order = keys.argsort(stable=True)
    return x.gather(-1, order), order.to(x.dtype)


def histogram(x: Tensor, max_val: int) -> Tensor:
    """Counts over the last dimension. Values outside 0 to `max_val - 1` are not counted."""
    counts = x.new_zeros(*x.shape[:-1], max_val + 2, dtype=torch.int32)
    places = x.long().clamp(-1, max_val) + 1
    return counts.scatter_add_(-1, places, counts.new_ones(()).expand_as(x))[..., 1:-1].contiguous()


def inclusive_cumsum(x: Tensor, dim: int) -> Tensor:
    return x.cumsum(dim, dtype=x.dtype)


def exclusive_cumsum(x: Tensor, dim: int) -> Tensor:
    return inclusive_cumsum(x, dim) - x


def round_up(x: Tensor, value: int) -> Tensor:
    return (x + (value - 1)) // value * value


def repeat(x: Tensor, tiling: tuple[int, ...]) -> Tensor:
    return x if all(count == 1 for count in tiling) else x.repeat(*tiling)


def sum(x: Tensor, dim: int = 0) -> Tensor:
    return x.squeeze(dim) if x.shape[dim] == 1 else x.sum(dim)


def _owners(ends: Tensor, count: int, step: int = 1) -> Tensor:
    """The group of each `step`-th position."""
    return torch.searchsorted(ends, torch.arange(count, device=ends.device) * step, right=True)


def _combine(rows: Tensor, places: Tensor, indices: Tensor, weights: Tensor | None, top_k: int) -> Tensor:
    """Sums by token the row at each sorted position's place."""
    pairs = rows.index_select(0, torch.empty_like(places).scatter_(0, indices.long(), places))
    if weights is not None:
        pairs = pairs * weights.reshape(-1, 1)
    return sum(pairs.unflatten(0, (-1, top_k)), 1).to(rows.dtype)


def gather(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int) -> Tensor:
    return x.index_select(0, indices // top_k)


def scatter(x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, top_k: int) -> Tensor:
    return _combine(x, torch.arange(len(indices), device=x.device), indices, weights, top_k)


def _padded_places(bin_ids: Tensor, bins: Tensor, padded_bins: Tensor) -> Tensor:
    return shift_groups(bin_ids, bins, padded_bins - counts_of(padded_bins))


def padded_gather(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, padded_bins: Tensor, top_k: int) -> Tensor:
    rows = gather(x, indices, bin_ids, bins, top_k)
    return x.new_zeros(int(padded_bins[-1]), x.shape[1]).index_copy(0, _padded_places(bin_ids, bins, padded_bins), rows)


def padded_scatter(
    x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, padded_bins: Tensor, top_k: int
) -> Tensor:
    return _combine(x, _padded_places(bin_ids, bins, padded_bins), indices, weights, top_k)


def _binned_places(count: int, bins: Tensor, bin_size: int) -> Tensor:
    """What overflows its bin goes to one spare row after all bins."""
    owners = _owners(bins, count)
    ranks = shift_groups(owners, bins, torch.zeros_like(bins))
    return torch.where(ranks < bin_size, owners * bin_size + ranks, len(bins) * bin_size)


def binned_gather(x: Tensor, indices: Tensor, bins: Tensor, bin_size: int, top_k: int) -> Tensor:
    places, rows = _binned_places(len(indices), bins, bin_size), x.index_select(0, indices // top_k)
    binned = x.new_zeros(len(bins) * bin_size + 1, x.shape[1]).index_copy(0, places, rows)
    return binned[:-1].view(len(bins), bin_size, x.shape[1])


def binned_scatter(x: Tensor, indices: Tensor, weights: Tensor | None, bins: Tensor, top_k: int) -> Tensor:
    places = _binned_places(len(indices), bins, x.shape[1])
    return _combine(pad(x.flatten(0, 1), (0, 0, 0, 1)), places, indices, weights, top_k)


def replicate(x: Tensor, bins: Tensor, num_outputs: int) -> Tensor:
    """Column e of x, repeated across bin e."""
    return pad(x, (0, 1))[:, _owners(bins, num_outputs)]


def topology(padded_bins: Tensor, block_size: int, output_block_rows: int, output_block_columns: int) -> Tensor:
    """The block columns of a block-diagonal matrix, row by row."""
    firsts = _owners(padded_bins, output_block_rows, block_size) * output_block_columns
    return (firsts[:, None] + torch.arange(output_block_columns, device=firsts.device)).flatten().short()
