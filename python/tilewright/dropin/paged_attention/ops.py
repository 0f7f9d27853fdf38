"""The names of the original's native module."""

import torch

from ._attend import paged_attention_v1, paged_attention_v2
from ._caches import convert_fp8, copy_blocks, reshape_and_cache, reshape_and_cache_flash, swap_blocks

__all__ = [
    "convert_fp8",
    "copy_blocks",
    "get_device_attribute",
    "get_max_shared_memory_per_block_device_attribute",
    "paged_attention_v1",
    "paged_attention_v2",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "swap_blocks",
]

_LARGEST_SHARED_MEMORY = 97
# The values of CUDA's cudaDeviceAttr that PyTorch reports.
_PROPERTIES = {
    8: "shared_memory_per_block",
    10: "warp_size",
    16: "multi_processor_count",
    38: "L2_cache_size",
    39: "max_threads_per_multi_processor",
    75: "major",
    76: "minor",
    81: "shared_memory_per_multiprocessor",
    82: "regs_per_multiprocessor",
    _LARGEST_SHARED_MEMORY: "shared_memory_per_block_optin",
}


def get_device_attribute(attribute: int, device_id: int) -> int:
    """A GPU's property, by its number in CUDA's `cudaDeviceAttr`."""
    if attribute not in _PROPERTIES:
        raise ValueError(f"get_device_attribute: attribute must be one of {list(_PROPERTIES)}, not {attribute}")
    if not torch.cuda.is_available():
        raise RuntimeError(f"get_device_attribute: device_id {device_id} names a GPU, but there is none")
    return int(getattr(torch.cuda.get_device_properties(device_id), _PROPERTIES[attribute]))


def get_max_shared_memory_per_block_device_attribute(device_id: int) -> int:
    """Bytes. AMD GPUs have nothing to opt in to."""
    return get_device_attribute(8 if torch.version.hip else _LARGEST_SHARED_MEMORY, device_id)
