"""The cases for activations, norms and rotary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .. import gated, rms_norm, rotary


@dataclass(frozen=True)
class RowCase:
    name: str
    dtype: torch.dtype
    shapes: tuple[tuple[int, ...], ...]
    results: tuple[str, ...]
    """The names of the outputs, and then of the leading inputs' gradients."""
    ours: Callable[..., Sequence[Tensor]]
    plain: Callable[..., Sequence[Tensor]]


def _plain_norm(x: Tensor, weight: Tensor, residual: Tensor) -> list[Tensor]:
    total = x + residual
    return [functional.rms_norm(total, weight.shape, weight, 1e-6), total]


def _plain_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    halves = (x.chunk(2, -1) for x in (query, key))
    return [torch.cat((a * cos - b * sin, a * sin + b * cos), -1) for a, b in halves]


ROW_CASES = (
    RowCase(
        "bf16 SwiGLU",
        torch.bfloat16,
        ((67, 2 * 2200),),
        ("out", "dx"),
        lambda x: [gated(x)],
        lambda x: [functional.silu(x[:, :2200]) * x[:, 2200:]],
    ),
    RowCase(
        "bf16 RMS norm with a residual",
        torch.bfloat16,
        ((67, 4096), (4096,), (67, 4096)),
        ("out", "sum", "dx", "dweight"),
        lambda x, weight, residual: rms_norm(x, weight, residual=residual),
        _plain_norm,
    ),
    RowCase(
        "fp16 rotary",
        torch.float16,
        ((2, 4, 33, 128), (2, 1, 33, 128), (33, 64), (33, 64)),
        ("q", "k", "dq", "dk"),
        lambda query, key, cos, sin: rotary(query, cos, sin, key=key),
        _plain_rotary,
    ),
)
