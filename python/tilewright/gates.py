"""The built-in gates that take numbers. The others are given by name, as in `gate="swiglu"`."""

import math
from typing import Any

from .tracing import Gate

__all__ = ["clamped_swiglu", "fatrelu"]


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not -math.inf <= value <= math.inf:
        raise ValueError(f"{name} must not be NaN")
    return float(value)


def clamped_swiglu(alpha: float = 1.702, limit: float = 7.0) -> Gate:
    """GPT-OSS's gate: `g * sigmoid(alpha * g) * (u + 1)`, after clamping g to `limit` and u to `±limit`."""
    return Gate("clamped_swiglu", (_number("clamped_swiglu: alpha", alpha), _number("clamped_swiglu: limit", limit)), 2)


def fatrelu(threshold: float = 0.0) -> Gate:
    """`where(g > threshold, g, 0) * u`."""
    return Gate("fatrelu", (_number("fatrelu: threshold", threshold),), 2)
