"""Turns transformers' description of a mask into a traced one, once per forward pass."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from ... import Mask, TraceError, masks

# The methods that do not read a tensor's values, besides those named is_*; and the properties that do.
_METADATA_METHODS = frozenset(
    {"size", "dim", "numel", "stride", "storage_offset", "untyped_storage", "get_device", "_is_view", "__len__"}
)
_VALUE_PROPERTIES = frozenset({"data", "real", "T", "mT", "H", "mH"})


class LazyMask(Tensor):
    """Stands in for a [batch, 1, queries, keys] mask, additive as eager's or boolean as SDPA's, and takes no memory.

    transformers hands a prepared mask back to the model and recognises it only as a 4-D tensor. A few models also
    compute with it; those get the real values, which they may then modify, so attention reads those from then on.
    """

    traced: Mask | None
    """The mask for `tw.attention`, or None if every key is visible."""
    arguments: dict[str, Any]
    built: Tensor | None
    has_empty_rows: bool | None
    """Whether any query has no visible key, or None while that is unknown."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name in ("contiguous", "detach"):
            return args[0]
        if name == "__get__":
            reads_values = func.__self__.__name__ in _VALUE_PROPERTIES
        else:
            reads_values = name not in _METADATA_METHODS and not name.startswith("is_")
        is_built = len(args) > 0 and isinstance(args[0], LazyMask) and args[0].built is not None
        if (not reads_values or name == "to") and not is_built:
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **(kwargs or {}))
            if not reads_values or result is args[0]:
                return result
        args, kwargs = tree_map_only(LazyMask, LazyMask.dense, (args, kwargs or {}))
        return func(*args, **kwargs)

    def is_traced_for(self, query: Tensor, key: Tensor) -> bool:
        """False if the model has read the values, relies on broadcasting the mask, or has since changed the keys."""
        made_for = self.arguments["batch_size"], self.arguments["q_length"], self.arguments["kv_length"]
        return self.built is None and made_for == (query.shape[0], query.shape[2], key.shape[2])

    def dense(self) -> Tensor:
        if self.built is None:
            warnings.warn("Tilewright is building a dense attention mask, because the model reads it", stacklevel=3)
            self.built = _build_dense_mask(self.arguments)
        return self.built


def _build_dense_mask(arguments: dict[str, Any]) -> Tensor:
    build = masking_utils.sdpa_mask if arguments["dtype"] is torch.bool else masking_utils.eager_mask
    mask = cast(Tensor, build(**arguments, allow_is_causal_skip=False))
    return mask.contiguous()


def build_mask(
    *,
    is_sdpa: bool = False,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    **_: Any,
) -> Tensor | None:
    """The function that AttentionMaskInterface calls. Offsets are the positions of the first query and key.

    It returns None where the replaced implementation does, because models branch on that. SDPA also does for the
    prefill of a static cache, which keeps its mask here so that the empty slots are never read.
    """
    if isinstance(q_offset, Tensor):
        # A static cache advances this tensor in place, before the first layer attends.
        q_offset = q_offset.clone()
    padding = _trace_padding(attention_mask, kv_length, kv_offset)
    if padding is None and (local_size is None or kv_length < local_size):
        skips_causal = is_sdpa and allow_is_causal_skip and (q_length == 1 or q_length == kv_length)
        if skips_causal or allow_is_bidirectional_skip:
            return None
    dtype = torch.bool if is_sdpa else dtype
    arguments = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": None if attention_mask is None else attention_mask.clone(),
        "dtype": dtype,
        "device": device,
        "use_vmap": use_vmap,
    }
    try:
        traced = both(_trace_positions(mask_function, q_length, kv_length, q_offset, kv_offset), padding)
    except TraceError as error:
        warnings.warn(f"Tilewright is building a dense attention mask: {error}", stacklevel=2)
        return _build_dense_mask(arguments)

    # NaN, so that nothing could use an additive stand-in's own values unnoticed.
    nothing = torch.full((), False if is_sdpa else torch.nan, dtype=dtype, device=device)
    mask = nothing.expand(batch_size, 1, q_length, kv_length).as_subclass(LazyMask)
    mask.traced, mask.arguments, mask.built = traced, arguments, None
    mask.has_empty_rows = False if padding is None and not use_vmap else None
    return mask


build_sdpa_mask = partial(build_mask, is_sdpa=True)


def both(first: Mask | None, second: Mask | None) -> Mask | None:
    """The intersection of two traced masks, where None hides nothing."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


def _trace_positions(
    function: Callable[..., Any], q_length: int, kv_length: int, q_offset: int | Tensor, kv_offset: int
) -> Mask | None:
    if function is masking_utils.bidirectional_mask_function:
        return None
    # The common case needs no tracing at all, which matters when one token is generated at a time.
    ends_together = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    if function is masking_utils.causal_mask_function and ends_together:
        return None if q_length == 1 else masks.causal
    traced: Mask = Mask.freeze(lambda b, h, i, j: function(b, h, i + q_offset, j + kv_offset))
    return traced


def _trace_padding(present: Tensor | None, kv_length: int, kv_offset: int) -> Mask | None:
    if present is None:
        return None
    # A static cache has more slots than the mask has columns, and those slots are empty.
    if (missing := kv_offset + kv_length - present.shape[1]) > 0:
        present = torch.nn.functional.pad(present, (0, missing))
    present = present[:, kv_offset : kv_offset + kv_length]
    # The copy keeps the mask independent of later writes to the caller's tensor.
    return None if can_look_at(present) and present.all() else masks.padding(present.clone())


def can_look_at(tensor: Tensor) -> bool:
    """False where reading the values would break a graph. On a GPU it is one wait per forward pass, as in stock."""
    return not torch.compiler.is_compiling() and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
