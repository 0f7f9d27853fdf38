"""vLLM's cache layouts and FP8 names, in the terms of `tilewright.attention`."""

import torch
from torch import Tensor

# The flavour that bytes stand for, then the others that a cache with an FP8 dtype of its own may have.
_E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_FLAVOURS = {"fp8": _E4M3, "fp8_e4m3": _E4M3, "fp8_e5m2": (torch.float8_e5m2,)}


def check_rank(name: str, tensor: Tensor, dimensions: tuple[str, ...]) -> None:
    if tensor.dim() != len(dimensions):
        raise ValueError(f"paged_attention: {name} must be [{', '.join(dimensions)}], not {list(tensor.shape)}")


def pages(key_cache: Tensor, value_cache: Tensor) -> tuple[Tensor, Tensor]:
    """Both caches with their slots along dimension 2."""
    if key_cache.ndim != 5 or value_cache.ndim != 4:
        check_rank("key_cache", key_cache, ("blocks", "heads", "size / x", "block_size", "x"))
        check_rank("value_cache", value_cache, ("blocks", "heads", "size", "block_size"))
    return key_cache.transpose(2, 3), value_cache.transpose(2, 3)


def flavour(name: str, tensor: Tensor, kv_cache_dtype: str) -> torch.dtype:
    """The FP8 dtype that a tensor holds."""
    flavours = _FLAVOURS.get(kv_cache_dtype)
    if flavours is None:
        raise ValueError(f"paged_attention: the FP8 formats are {list(_FLAVOURS)}, not {kv_cache_dtype!r}")
    if tensor.dtype == torch.uint8:
        return flavours[0]
    if tensor.dtype not in flavours:
        raise ValueError(f"paged_attention: {name} is {tensor.dtype}, which cannot hold {kv_cache_dtype!r}")
    return tensor.dtype


def stored(
    keys: Tensor, values: Tensor, kv_cache_dtype: str, k_scale: Tensor | float, v_scale: Tensor | float
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The caches in their true dtype, and their scales. Only FP8 caches are scaled."""
    if kv_cache_dtype == "auto":
        if keys.itemsize == 1:
            raise ValueError(f"paged_attention: key_cache is {keys.dtype}, so kv_cache_dtype must name its FP8 format")
        return keys, values, None, None
    return (
        keys.view(flavour("key_cache", keys, kv_cache_dtype)),
        values.view(flavour("value_cache", values, kv_cache_dtype)),
        _as_tensor(k_scale, keys),
        _as_tensor(v_scale, values),
    )


def _as_tensor(scale: Tensor | float, cache: Tensor) -> Tensor:
    return scale if isinstance(scale, Tensor) else cache.new_full((), scale, dtype=torch.float32)
