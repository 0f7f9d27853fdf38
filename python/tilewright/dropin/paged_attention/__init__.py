"""Stands in for the Hub's `kernels-community/paged-attention`. Every function works in place and returns None."""

from . import ops, platforms
from ._attend import paged_attention_v1, paged_attention_v2
from ._caches import convert_fp8, copy_blocks, reshape_and_cache, reshape_and_cache_flash, swap_blocks

__all__ = [
    "convert_fp8",
    "copy_blocks",
    "ops",
    "paged_attention_v1",
    "paged_attention_v2",
    "platforms",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "swap_blocks",
]
