"""Stands in for the Hub's `kernels-community/rotary`."""

from . import layers, ops
from ._transformers import apply_rotary_transformers
from .ops import apply_rotary

__all__ = ["apply_rotary", "apply_rotary_transformers", "layers", "ops"]
