"""The rows of FBGEMM's caches, [B, slots, heads, bytes]: pairs of a float16 scale and shift, and then the codes."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._cache import append_cache
from ..._quant import Quantized
from ..._quant.native import WITH_OFFSETS, encode, fp8_of
from ._common import leading_rows, operator, shaped

BF16, FP8, INT4 = range(3)


def _group_of(depth: int, groups: int) -> int:
    if groups < 1 or depth % (2 * groups):
        raise ValueError(f"num_groups is {groups}, which does not divide a head of {depth} into even groups")
    return depth // groups


def encode_rows(x: Tensor, kind: int, groups: int) -> tuple[Tensor, Tensor]:
    """The bytes of the pairs and of the codes, for x [tokens, heads, D]."""
    if kind == INT4:
        parts = encode(x, "uint4", (1, _group_of(x.shape[-1], groups)), torch.float16, flags=WITH_OFFSETS)
    else:
        dtype = fp8_of(x.device)
        parts = encode(
            x, dtype, (1, 0), torch.float16, flags=WITH_OFFSETS, least_scale=1 / (512 * torch.finfo(dtype).max)
        )
    return torch.stack(parts[1:], -1).flatten(-2).view(torch.uint8), parts[0].view(torch.uint8)


def _holds_words(x: Tensor) -> bool:
    *steps, last = x.stride()
    return last == 1 and not any(n % 4 for n in (*steps, x.shape[-1], x.storage_offset()))


def _as_floats(caches: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Bytes in a form that `append_cache` leaves as it is."""
    if rows[0].is_cpu and not torch.compiler.is_compiling() and all(map(_holds_words, caches + rows)):
        # A CPU copies floats bit for bit.
        return [x.view(torch.float32) for x in caches], [x.view(torch.float32) for x in rows]
    # A GPU moves numbers, and as e4m3fnuz every byte is a number of its own.
    dtype, ones = torch.float8_e4m3fnuz, rows[0].new_ones(len(rows[0]), 1, dtype=torch.float32)
    return [x.view(dtype) for x in caches], [Quantized(x.view(dtype), row_scales=ones).dequantize() for x in rows]


def write_rows(caches: list[Tensor], rows: list[Tensor], slots: Tensor) -> None:
    """Of keys and values. A negative slot is skipped, and one that is too large is reported as `append_cache` does."""
    if rows[0].element_size() == 1:
        caches, rows = _as_floats(caches, rows)
    key, value = (x.unsqueeze(2) for x in rows)
    append_cache(caches[0].transpose(1, 2), caches[1].transpose(1, 2), key, value, slots=slots.unsqueeze(1))


def pair_bytes(name: str, qparam: Tensor, cache: Tensor, groups: int) -> Tensor:
    """A view of pairs that are kept apart, one int32 each."""
    if qparam.element_size() != 4 or qparam.numel() != cache.shape[:3].numel() * groups:
        raise ValueError(
            f"{name} must be {[*cache.shape[:3], groups]} of int32, not {list(qparam.shape)} of {qparam.dtype}"
        )
    return qparam.view(*cache.shape[:3], groups).view(torch.uint8)


class _SlotUsage(NamedTuple):
    # [B, slots], true for the slots that lie within a sequence's kv_seqlen.
    is_used: Tensor
    # For a paged cache, the page of each [sequence, table entry]. Entries past kv_seqlen hold the page count.
    pages: Tensor | None = None
    page_size: int = 0


def _find_used_slots(cache: Tensor, kv_seqlen: Tensor, block_tables: Tensor | None, page_size: int) -> _SlotUsage:
    _check_cache("K", cache)
    if block_tables is None:
        if kv_seqlen.numel() > len(cache):
            raise ValueError(f"kv_seqlen has {kv_seqlen.numel()} sequences, but cache_K has {len(cache)}")
        lengths = torch.nn.functional.pad(kv_seqlen.flatten(), (0, len(cache) - kv_seqlen.numel()))
        return _SlotUsage(leading_rows(cache.shape[1], lengths))
    if len(cache) != 1 or block_tables.dim() != 2 or page_size < 1 or cache.shape[1] % page_size:
        shapes = f"cache_K {list(cache.shape)}, block_tables {list(block_tables.shape)}"
        raise ValueError(f"a paged cache must be [1, pages * {page_size}, heads, D], and its table 2-D ({shapes})")
    page_count = cache.shape[1] // page_size
    first_positions = torch.arange(block_tables.shape[1], device=cache.device) * page_size
    token_counts = shaped("kv_seqlen", kv_seqlen, len(block_tables), 1) - first_positions
    # A page id of page_count must fail the bounds check of scatter_reduce_, as every larger one does.
    pages = block_tables.long()
    pages = torch.where(token_counts > 0, pages + (pages >= page_count), page_count)
    used_counts = pages.new_zeros(page_count + 1).scatter_reduce_(0, pages.flatten(), token_counts.flatten(), "amax")
    return _SlotUsage(leading_rows(page_size, used_counts[:-1]).view(1, -1), pages, page_size)


def _gather_slot_scales(name: str, qparam: Tensor, cache: Tensor, usage: _SlotUsage) -> Tensor:
    """[B, slots, heads]. A page whose sequences differ in scale has no single decoding: a GPU gives it NaN."""
    head_count = cache.shape[2]
    if usage.pages is None:
        return shaped(name, qparam, len(cache), 1, head_count).expand(cache.shape[:3])
    entry_scales = shaped(name, qparam, len(usage.pages), 1, head_count).expand(*usage.pages.shape, -1).flatten(0, 1)
    index = usage.pages.reshape(-1, 1).expand_as(entry_scales)
    initial = qparam.new_zeros(cache.shape[1] // usage.page_size + 1, head_count)
    smallest, largest = (
        initial.scatter_reduce(0, index, entry_scales, reduction, include_self=False)[:-1]
        for reduction in ("amin", "amax")
    )
    is_conflicting = smallest < largest
    # PyTorch 2.10 runs a registered operator on fake tensors without setting is_compiling().
    has_values = type(is_conflicting) is Tensor and not torch.compiler.is_compiling()
    if cache.is_cpu and has_values and is_conflicting.any():
        page, head = is_conflicting.nonzero()[0].tolist()
        raise ValueError(f"the sequences that share page {page} of block_tables differ in {name} for head {head}")
    return largest.masked_fill(is_conflicting, torch.nan).repeat_interleave(usage.page_size, 0)[None]


def _check_cache(name: str, cache: Tensor) -> None:
    if cache.dim() != 4 or cache.element_size() != 1:
        raise ValueError(f"cache_{name} must be [B, slots, heads, bytes], not {list(cache.shape)} of {cache.dtype}")


def _wrap_cache(
    name: str, cache: Tensor, qparam: Tensor | None, kind: int, groups: int, usage: _SlotUsage
) -> Quantized:
    label = f"qparam_{name.lower()}"
    if cache.is_floating_point():
        if qparam is None:
            raise ValueError(f"a cache of {cache.dtype} needs {label}, a scale per sequence and head")
        return Quantized(cache, row_scales=_gather_slot_scales(label, qparam, cache, usage))
    rows = cache.view(torch.uint8)
    pairs, codes = (
        rows.tensor_split([4 * groups], -1) if qparam is None else (pair_bytes(label, qparam, cache, groups), rows)
    )
    scales, shifts = pairs.view(torch.float16).unflatten(-1, (groups, 2)).unbind(-1)
    if kind == FP8:
        return Quantized(codes.view(fp8_of(cache.device)), scales, shifts)
    return Quantized(codes, scales, shifts, packing="uint4", block=(1, _group_of(2 * codes.shape[-1], groups)))


def _decode(name: str, cache: Tensor, qparam: Tensor | None, kind: int, groups: int, usage: _SlotUsage) -> Tensor:
    """Non-finite values of unused slots become zeros, because an attention kernel may propagate them when masked."""
    _check_cache(name, cache)
    if cache.shape[:2] != usage.is_used.shape:
        raise ValueError(f"cache_{name} must have cache_K's slots {list(usage.is_used.shape)}, not {list(cache.shape)}")
    decoded = _wrap_cache(name, cache, qparam, kind, groups, usage).dequantize()
    return decoded.masked_fill_(~(usage.is_used[..., None, None] | decoded.isfinite()), 0)


@operator()
def dequantize_int4_cache(
    cache_K: Tensor,
    cache_V: Tensor,
    kv_seqlen: Tensor,
    num_groups: int | None = 1,
    qparam_k: Tensor | None = None,
    qparam_v: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decodes every slot. Past `kv_seqlen`, non-finite values become zeros."""
    groups, usage = num_groups or 1, _find_used_slots(cache_K, kv_seqlen, None, 0)
    return _decode("K", cache_K, qparam_k, INT4, groups, usage), _decode("V", cache_V, qparam_v, INT4, groups, usage)


@operator()
def dequantize_fp8_cache(
    cache_K: Tensor,
    cache_V: Tensor,
    kv_seqlen: Tensor,
    qparam_k: Tensor | None = None,
    qparam_v: Tensor | None = None,
    block_tables: Tensor | None = None,
    page_size: int = 64,
) -> tuple[Tensor, Tensor]:
    """Decodes every slot, so a paged cache gives pages. Past `kv_seqlen`, non-finite values become zeros."""
    usage = _find_used_slots(cache_K, kv_seqlen, block_tables, page_size)
    return _decode("K", cache_K, qparam_k, FP8, 1, usage), _decode("V", cache_V, qparam_v, FP8, 1, usage)


@operator("cache_K", "cache_V", "qparam_K", "qparam_V")
def convert_e4m3fn_kv_cache_to_e4m3fnuz_inplace(
    cache_K: Tensor, cache_V: Tensor, qparam_K: Tensor, qparam_V: Tensor
) -> None:
    """The same bytes mean half as much, and negative zero would be NaN."""
    for cache, qparam in ((cache_K, qparam_K), (cache_V, qparam_V)):
        if (
            cache.dim() != 5
            or cache.element_size() != 1
            or qparam.dtype is not torch.int32
            or qparam.numel() != cache.shape[:4].numel()
        ):
            raise ValueError(
                "the caches must be [layers, B, slots, heads, D] of bytes, with one int32 of qparam per row"
            )
    for cache, qparam in ((cache_K, qparam_K), (cache_V, qparam_V)):
        for layer in cache.view(torch.uint8):
            layer.masked_fill_(layer == 0x80, 0)
        qparam.view(torch.float16)[..., ::2].mul_(2)
