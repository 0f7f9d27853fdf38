"""Converts experts' tensors to the layouts that the kernels read, and caches the results until an input is written."""

import os
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..._gradients import is_recording

Tensors = tuple[Tensor, ...]


class _StorageState:
    """Is replaced when its storage is written, and dies with the storage."""

    def __init__(self) -> None:
        self.token = object()
        self.results: dict[Any, tuple[list[Any], Tensors]] = {}


_states: WeakKeyDictionary[torch.UntypedStorage, _StorageState] = WeakKeyDictionary()
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _get_storage_state(x: Tensor) -> _StorageState | None:
    """Returns None if a write could go unnoticed.

    Version counters miss writes through `.data`, and inference tensors have none. So the storage is marked
    copy-on-write. It has no other owner, so the next request for a writable pointer clears the mark and copies nothing.
    """
    storage = x.untyped_storage()
    # NumPy, a mapped file or another process can write without PyTorch.
    if not storage.resizable() or (x.is_cpu and x.is_shared()):
        return None
    with _lock:
        if storage not in _states or not torch._C._is_cow_tensor(x):  # type: ignore[attr-defined]
            _states.pop(storage, None)
            try:
                torch._lazy_clone(x.detach())
            except RuntimeError:  # The allocator does not support copy-on-write.
                return None
            _states[storage] = _StorageState()
        return _states[storage]


def _describe(x: Any, state: _StorageState | None) -> Any:
    if state is None:
        return x
    return state.token, x.storage_offset(), x.shape, x.stride(), x.dtype, 0 if x.is_inference() else x._version


def _convert_routed(convert: Callable[..., Tensors], ids: Tensor, arguments: tuple[Any, ...]) -> Tensors:
    """Converts only the experts in `ids`, if that is less work. The others' results are uninitialized."""
    expert_count = len(arguments[0])
    if ids.numel() >= expert_count or any(isinstance(x, Tensor) and len(x) != expert_count for x in arguments):
        return convert(*arguments)
    experts = ids.flatten().clamp(0, expert_count - 1).long()
    routed = convert(*[x[experts] if isinstance(x, Tensor) else x for x in arguments])
    results = tuple(x.new_empty(expert_count, *x.shape[1:]) for x in routed)
    for result, values in zip(results, routed, strict=True):
        result[experts] = values
    return results


def derived(convert: Callable[..., Tensors], ids: Tensor, *arguments: Any) -> Tensors:
    """Returns `convert(*arguments)`, valid at least for the experts in `ids`.

    Every tensor has the experts as its first dimension. The first argument is a tensor, and no result may alias one.
    """
    if torch.compiler.is_compiling() or is_recording():
        return convert(*arguments)
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    # A CUDA graph must convert in each replay, since no Python code runs then to notice a write.
    is_cacheable = not (ids.is_cuda and torch.cuda.is_current_stream_capturing())
    if not is_cacheable or any(x.is_meta or type(x) not in (Tensor, torch.nn.Parameter) for x in tensors):
        return _convert_routed(convert, ids, arguments)
    states = [_get_storage_state(x) if isinstance(x, Tensor) else None for x in arguments]
    if (owner := states[0]) is None or sum(state is not None for state in states) < len(tensors):
        return _convert_routed(convert, ids, arguments)
    signature = [_describe(x, state) for x, state in zip(arguments, states, strict=True)]
    key = convert, signature[0][:-1]
    entry = owner.results.get(key)
    if entry is None or entry[0] != signature:
        with torch.inference_mode(False), torch.no_grad():
            entry = owner.results[key] = signature, convert(*arguments)
    return entry[1]
