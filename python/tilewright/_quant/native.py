"""The native quantisers: how their arguments are numbered, and the shapes of their results."""

from typing import Any

import torch
from torch import Tensor

from .._arguments import draw_seed
from .._fake_devices import register_fake
from .._gradients import is_recording
from .._native import ops

# As the library's DType and Packing.
DTYPES = {
    torch.uint8: 1,
    torch.int8: 2,
    torch.float8_e4m3fn: 6,
    torch.float8_e4m3fnuz: 7,
    torch.float8_e5m2: 8,
    torch.float16: 9,
    torch.bfloat16: 10,
    torch.float32: 11,
}
PACKINGS = {None: 0, "int4": 1, "uint4": 2, "e2m1": 3}
ROUNDINGS = {"fit": 0, "floor": 1, "nearest": 2, "even": 3, "ceil": 4, "stochastic": 5}
WITH_OFFSETS, BY_RECIPROCAL, STOCHASTIC = 8, 16, 32
LEAST_NORMAL = 2.0**-126

_ROUNDING = 7
_BY_NUMBER = {number: dtype for dtype, number in DTYPES.items()}


def number_of(operation: str, name: str, dtype: torch.dtype) -> int:
    if dtype not in DTYPES:
        raise ValueError(f"{operation}: {name} cannot be {dtype}")
    return DTYPES[dtype]


def fp8_of(device: torch.device) -> torch.dtype:
    """The flavour of e4m3 that a device multiplies, for interfaces that do not name one."""
    is_mi300 = (
        torch.version.hip is not None and device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 4)
    )
    return torch.float8_e4m3fnuz if is_mi300 else torch.float8_e4m3fn


def encode(
    x: Tensor,
    codes: torch.dtype | str,
    block: tuple[int, int] = (1, 0),
    scale_dtype: torch.dtype = torch.float32,
    *,
    flags: int = 0,
    least_scale: float = LEAST_NORMAL,
    cap: Tensor | None = None,
    gain: Tensor | None = None,
    scales: Tensor | None = None,
    up: Tensor | None = None,
    gate: tuple[str, Any] = ("", None),
    norm: tuple[Tensor | None, float | None] = (None, None),
) -> list[Tensor]:
    """The codes of a matrix or of matrices, and then the scales unless they are given, and any offsets.

    `codes` is a dtype or a packing. A size of 0 in `block` is the whole dimension. No gradient flows through this.
    """
    dtype, packing = (torch.uint8, PACKINGS[codes]) if isinstance(codes, str) else (codes, 0)
    seed = draw_seed(x) if flags & STOCHASTIC or flags & _ROUNDING == ROUNDINGS["stochastic"] else None
    tensors = x, up, norm[0], cap, gain, scales, seed
    if (is_recorded := is_recording()) or torch.is_grad_enabled():
        tensors = tuple(t.detach() if t is not None and (is_recorded or t.requires_grad) else t for t in tensors)  # type: ignore[assignment]
    types = number_of("quantize", "the codes' dtype", dtype), number_of("quantize", "the scales' dtype", scale_dtype)
    results: list[Tensor] = ops.quantize.default(*tensors, *types, packing, *block, flags, least_scale, norm[1], *gate)
    return results


def _quantize(x: Tensor, *arguments: Any) -> list[Tensor]:
    given, _, dtype, scale_dtype, packing, block_rows, block_depth, flags = arguments[4:12]
    *matrices, rows, depth = x.shape
    grid = -(-rows // (block_rows or 1 << 30)), -(-depth // block_depth) if block_depth else 1
    lists = (given is None) + bool(flags & WITH_OFFSETS)
    codes = x.new_empty(*matrices, rows, depth // 2 if packing else depth, dtype=_BY_NUMBER[dtype])
    return [codes, *[x.new_empty(*matrices, *grid, dtype=_BY_NUMBER[scale_dtype]) for _ in range(lists)]]


def _dequantize(codes: Tensor, *arguments: Any) -> Tensor:
    return codes.new_empty(*codes.shape[:-1], codes.shape[-1] * (2 if arguments[3] else 1), dtype=result_of(arguments))


def result_of(arguments: tuple[Any, ...]) -> torch.dtype:
    """The dtype that an operator's last argument names."""
    return _BY_NUMBER[arguments[-1]]


register_fake("quantize", _quantize)
register_fake("dequantize", _dequantize)
