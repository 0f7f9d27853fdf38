"""Quantised tensors, and the operations that make them."""

from .formats import FORMATS, quantize
from .tensor import Quantized

__all__ = ["FORMATS", "Quantized", "quantize"]
