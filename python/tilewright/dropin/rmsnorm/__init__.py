"""Stands in for the Hub's `kernels-community/rmsnorm`."""

from torch import Tensor

from ..._norm import rms_norm
from . import layers, ops
from .ops import apply_rms_norm_backward

__all__ = ["apply_rms_norm", "apply_rms_norm_backward", "apply_rms_norm_forward", "layers", "ops"]


def apply_rms_norm(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`input * rsqrt(mean(input * input) + eps) * weight` over the last dimension. It is differentiable."""
    return rms_norm(input, weight, eps)


# The original exports this name without defining it.
apply_rms_norm_forward = apply_rms_norm
