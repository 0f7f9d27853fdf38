"""Writes to paged caches, and copies between their blocks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._cache import append_cache
from ._layouts import check_rank, flavour, pages, stored


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
) -> None:
    """Writes `key` and `value` [T,Hk,D] to their slots in the caches of `paged_attention_v1`; a negative one skips."""
    _write(key, value, slot_mapping, *stored(*pages(key_cache, value_cache), kv_cache_dtype, k_scale, v_scale))


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
) -> None:
    """`reshape_and_cache` for caches of [blocks,block_size,Hk,D]."""
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        check_rank(name, cache, ("blocks", "block_size", "heads", "size"))
    caches = stored(key_cache.transpose(1, 2), value_cache.transpose(1, 2), kv_cache_dtype, k_scale, v_scale)
    _write(key, value, slot_mapping, *caches)


def _write(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    keys: Tensor,
    values: Tensor,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
) -> None:
    check_rank("key", key, ("tokens", "heads", "size"))
    check_rank("value", value, ("tokens", "heads", "size"))
    check_rank("slot_mapping", slot_mapping, ("tokens",))
    tokens = slot_mapping.shape[0]
    if key.shape[0] > tokens:  # servers pad keys and values to the sizes of their CUDA graphs
        key, value = key[:tokens], value[:tokens]
    rows, slots = (key.unsqueeze(2), value.unsqueeze(2)), slot_mapping.unsqueeze(1)
    append_cache(keys, values, *rows, slots=slots, key_scale=key_scale, value_scale=value_scale)


def copy_blocks(key_caches: Sequence[Tensor], value_caches: Sequence[Tensor], block_mapping: Tensor) -> None:
    """In every cache, copies each (source, destination) pair of blocks. All sources are read first."""
    if len(key_caches) != len(value_caches):
        raise ValueError(f"copy_blocks: there are {len(key_caches)} key_caches, but {len(value_caches)} value_caches")
    caches = [*key_caches, *value_caches]
    if caches:
        blocks = min(cache.shape[0] for cache in caches)
        sources, destinations = _checked_pairs("copy_blocks", block_mapping, blocks, blocks)
        for cache in caches:
            _copy(cache, sources, cache, destinations)


def swap_blocks(src: Tensor, dst: Tensor, block_mapping: Tensor) -> None:
    """Copies each (source, destination) pair of blocks from `src` to `dst`, which may be on another device."""
    if src.shape[1:] != dst.shape[1:] or src.dtype != dst.dtype:
        raise ValueError(
            f"swap_blocks: src ({src.dtype} {list(src.shape)}) and dst ({dst.dtype} {list(dst.shape)}) "
            "must have blocks of one shape and dtype"
        )
    sources, destinations = _checked_pairs("swap_blocks", block_mapping, src.shape[0], dst.shape[0])
    _copy(src, sources, dst, destinations)


def _checked_pairs(operation: str, mapping: Tensor, sources: int, destinations: int) -> tuple[Tensor, ...]:
    """Indexing would wrap a negative block round, and would fail halfway through on a large one."""
    if mapping.dim() != 2 or mapping.shape[1] != 2 or mapping.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{operation}: block_mapping must be integers [n, 2], not {mapping.dtype} {list(mapping.shape)}"
        )
    for source, destination in mapping.tolist():
        if not (0 <= source < sources and 0 <= destination < destinations):
            raise IndexError(
                f"{operation}: block_mapping holds ({source}, {destination}), "
                f"but there are {sources} source and {destinations} destination blocks"
            )
    return mapping.unbind(1)


def _copy(src: Tensor, sources: Tensor, dst: Tensor, destinations: Tensor) -> None:
    dst[destinations.to(dst.device)] = src.index_select(0, sources.to(src.device)).to(dst.device)


def convert_fp8(output: Tensor, input: Tensor, scale: float = 1.0, kv_dtype: str = "fp8") -> None:
    """Stores `input / scale` as FP8, saturating, or reads FP8 back times `scale`: whichever the dtypes imply."""
    if output.shape != input.shape:
        raise ValueError(f"convert_fp8: output has shape {list(output.shape)}, but input has {list(input.shape)}")
    if (input.itemsize == 1) == (output.itemsize == 1):
        raise ValueError(f"convert_fp8: exactly one of input ({input.dtype}) and output ({output.dtype}) must be FP8")
    if input.itemsize == 1:
        output.copy_(input.view(flavour("input", input, kv_dtype)).float() * scale)
    else:
        if not 0 < scale < math.inf:
            raise ValueError(f"convert_fp8: scale must be positive and finite, not {scale}")
        dtype = flavour("output", output, kv_dtype)
        largest = torch.finfo(dtype).max
        output.copy_((input.float() / scale).clamp(-largest, largest).to(dtype).view(output.dtype))
