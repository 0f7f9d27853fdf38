"""The named formats."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._gradients import check_tensors
from .._inference import wanting_grad
from ..tracing import Gate, gate_arguments
from .native import LEAST_NORMAL, ROUNDINGS, WITH_OFFSETS, encode
from .tensor import GradAnchor, Quantized


class Format(NamedTuple):
    codes: torch.dtype | str
    block: tuple[int, int]
    scale_dtype: torch.dtype | None = torch.float32  # None is that of the weights.
    flags: int = 0
    has_fixed_group: bool = True


FORMATS = {
    "fp8-tensor": Format(torch.float8_e4m3fn, (0, 0)),
    "fp8-row": Format(torch.float8_e4m3fn, (1, 0)),
    "fp8-group": Format(torch.float8_e4m3fn, (1, 128), has_fixed_group=False),
    "fp8-block": Format(torch.float8_e4m3fn, (128, 128), has_fixed_group=False),
    "mxfp8": Format(torch.float8_e4m3fn, (1, 32), torch.uint8),
    "int8": Format(torch.int8, (1, 0), has_fixed_group=False),
    "int4": Format("int4", (1, 128), None, WITH_OFFSETS, has_fixed_group=False),
    "mxfp4": Format("e2m1", (1, 32), torch.uint8, ROUNDINGS["even"]),
    "nvfp4": Format("e2m1", (1, 16), torch.float8_e4m3fn),
}
_FLAVOURS = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2
# The largest e4m3 scale times the largest e2m1 code.
_NVFP4_REACH = 448 * 6


def _block_of(name: str, group_size: int | None, depth: int) -> tuple[int, int]:
    rows, group = FORMATS[name].block
    if group_size is None:
        return (1, next((size for size in (128, 64, 32) if depth % size == 0), 16)) if name == "int4" else (rows, group)
    if FORMATS[name].has_fixed_group and group_size != group:
        raise ValueError(f"quantize: the format {name!r} takes no group_size")
    if not isinstance(group_size, int) or not (
        group_size == depth or (group_size >= 16 and group_size.bit_count() == 1)
    ):
        raise ValueError(
            f"quantize: group_size must be a power of two from 16, or all {depth} features, not {group_size}"
        )
    return group_size if rows > 1 else 1, group_size


def _tensor_scales(x: Tensor) -> Tensor:
    """NVFP4's, one per matrix."""
    if x.numel() == 0:
        return x.new_ones(x.shape[:-2], dtype=torch.float32)
    largest = torch.maximum(x.amax((-2, -1)), -x.amin((-2, -1))).float()
    return (largest / _NVFP4_REACH).clamp(LEAST_NORMAL, torch.finfo(torch.float32).max / _NVFP4_REACH)


def quantize(
    x: Tensor,
    format: str,
    *,
    group_size: int | None = None,
    fp8: torch.dtype | None = None,
    up: Tensor | None = None,
    gate: str | Gate | Callable[..., Any] | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
) -> Quantized:
    """Rounds weights [..., out, in], or activations [..., features], to the nearest codes. It has no backward pass.

    Args:
        x: float16, bfloat16 or float32, with two dimensions or more.
        format: "fp8-row", "fp8-block", "fp8-group", "fp8-tensor", "mxfp8", "int8", "int4", "mxfp4" or "nvfp4".
        group_size: how many features share a scale in "int4", "int8", "fp8-group" and "fp8-block".
        fp8: the dtype of FP8 codes, if not float8_e4m3fn.
        up, gate: quantise `gated(x, up, gate=gate)` in the same pass, or without `up` `activation(x, gate)`.
        norm_weight, norm_eps: quantise `rms_norm(x, norm_weight, norm_eps)` in the same pass.
    """
    check_tensors("quantize", {"x": x}, up=up, norm_weight=norm_weight)
    if format not in FORMATS:
        raise ValueError(f"quantize: format must be one of {', '.join(FORMATS)}, not {format!r}")
    if x.dim() < 2:
        raise ValueError(f"quantize: x must have at least 2 dimensions, but has shape {list(x.shape)}")
    codes, _, scale_dtype, flags, _ = FORMATS[format]
    if fp8 is not None and (fp8 not in _FLAVOURS or "fp8" not in format):
        raise ValueError(f"quantize: fp8 must be an FP8 dtype and go with an FP8 format, not {fp8} with {format!r}")
    if up is not None and up.shape != x.shape:
        raise ValueError(f"quantize: up must have the shape of x, {list(x.shape)}, but has {list(up.shape)}")
    if up is not None and gate is None:
        gate = "swiglu"
    if norm_weight is not None and norm_eps is None:
        norm_eps = 1e-6
    if format == "nvfp4" and (gate is not None or norm_eps is not None):
        raise ValueError("quantize: 'nvfp4' needs the largest element of all, so no gate or norm can come first")
    leading, sources = x.shape[:-2], wanting_grad(x, up, norm_weight)
    if x.dim() > 3:
        x, up = x.flatten(0, -3), None if up is None else up.flatten(0, -3)
    block = _block_of(format, group_size, x.shape[-1])
    whole = _tensor_scales(x.detach()) if format == "nvfp4" else None
    parts = encode(
        x,
        fp8 or codes,
        block,
        scale_dtype or (x.dtype if x.element_size() == 2 else torch.float32),
        flags=flags,
        gain=None if whole is None else whole.reciprocal().view(-1),
        up=up,
        gate=("", None) if gate is None else gate_arguments(gate, 1 if up is None else 2, x),
        norm=(norm_weight, norm_eps),
    )
    if len(leading) > 1:
        parts = [part.unflatten(0, leading) for part in parts]
    if block[1] == 0:
        result = Quantized(parts[0], row_scales=parts[1].squeeze(-1))
    else:
        offsets = parts[2] if flags & WITH_OFFSETS else None
        row_scales = None if whole is None else whole.view(*leading, 1)
        packing = codes if isinstance(codes, str) else None
        result = Quantized(parts[0], parts[1], offsets, row_scales, packing=packing, block=block)
    if sources:
        result.grad_anchor = GradAnchor.create(sources)
    return result
