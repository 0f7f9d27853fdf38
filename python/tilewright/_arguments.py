"""Turns the arguments of `attention` into those of the native operators, which check shapes, dtypes and devices."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._native import FRAMEWORK_TF32, NAMES_IEEE, NAMES_TF32
from .tracing import Mask, Program, Score, program_of

# The operators' arguments that follow `flags`.
OPTIONS = (
    *("sinks", "dropout", "seed", "query_offsets", "key_offsets", "key_starts", "key_lengths", "page_table"),
    *("key_scale", "value_scale", "key_splits"),
)
_NO_PROGRAM = Program("")
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def leading_arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Callable[..., Any] | None,
    score: Callable[..., Any] | None,
    scale: float | None,
) -> tuple[Any, ...]:
    """The operators' arguments that come before `flags`."""
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        for name, argument in (("query", query), ("key", key), ("value", value)):
            _check_type(name, argument, Tensor, "a tensor")
    if scale is not None and type(scale) is not float:
        _check_type("scale", scale, (numbers.Real, torch.SymFloat, torch.SymInt), "a number")
    if torch._C._is_any_autocast_enabled():
        query, key, value = _autocast(query), _autocast(key), _autocast(value)
    mask_text, captures, ints, floats = _NO_PROGRAM if mask is None else program_of(mask, Mask, query)
    if score is None:
        return query, key, value, mask_text, "", captures, ints, floats, scale
    text, more_captures, more_ints, more_floats = program_of(score, Score, query)
    return query, key, value, mask_text, text, captures + more_captures, ints + more_ints, floats + more_floats, scale


def precision_flags(query: Tensor, precision: str | None) -> int:
    """What the call and PyTorch's settings say about float32 products. The native library decides."""
    if precision is None:
        matters = not query.is_cpu and query.dtype is torch.float32
        return FRAMEWORK_TF32 if matters and _torch_allows_tf32(query.device.type == "xpu") else 0
    if precision not in ("ieee", "tf32"):
        raise ValueError(f"attention: precision must be 'ieee', 'tf32' or None, not {precision!r}")
    return NAMES_TF32 if precision == "tf32" else NAMES_IEEE


def _torch_allows_tf32(on_xpu: bool) -> bool:
    if on_xpu:
        # What torch.backends.mkldnn.allow_tf32 reads.
        return bool(torch._C._get_onednn_allow_tf32())
    # The older flags set this one too. torch.get_float32_matmul_precision raises if the backends' settings differ.
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


# What torch.compiler.assume_constant_result does, without the second that it takes to import the compiler.
# Compiled code is guarded on these settings already.
_torch_allows_tf32._dynamo_marked_constant = True  # type: ignore[attr-defined]


def check_options(options: tuple[Any, ...]) -> None:
    for name, option in zip(OPTIONS, options, strict=True):
        if name == "dropout":
            _check_type(name, option, (int, float), "a number")
        elif name == "key_splits":
            _check_type(name, option, int, "an int")
        elif option is not None:
            _check_type(name, option, Tensor, "a tensor")


def check_biases(score: Score, query: Tensor, key: Tensor) -> None:
    """A load would take the corner of an oversized bias without complaint."""
    shape = (*query.shape[:3], *key.shape[2:3])
    for bias in score.biases:
        if any(size != 1 and size != full for size, full in zip(bias.shape[::-1], shape[::-1], strict=False)):
            raise ValueError(f"attention: score's bias {list(bias.shape)} does not broadcast to {list(shape)}")


def draw_seed(query: Tensor) -> Tensor:
    """A tensor, not a number, so that each replay of a CUDA graph draws a new one."""
    return torch.randint(1 << 62, (1,), dtype=torch.int64, device=query.device)


def _check_type(name: str, argument: Any, types: Any, description: str) -> None:
    if not isinstance(argument, types):
        raise TypeError(f"attention: {name} must be {description}, not {type(argument).__name__}")


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if tensor.dtype in _AUTOCAST_DTYPES and device != "meta" and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
