"""Tilewright: transformer kernels for PyTorch."""

import importlib
from typing import Any

from . import _fake, _fake_rows, _flops, gates, masks, scores  # noqa: F401 (importing the first three registers them)
from ._attention import attention, explain
from ._cache import Append, append_cache
from ._compile_for import gpu_compile_for
from ._gated import activation, gated
from ._matmul import Groups, explain_linear, explain_moe, grouped_linear, linear, moe, route, sort_by_expert
from ._norm import rms_norm
from ._quant import Quantized, quantize
from ._ring import ring_attention, ring_positions
from ._rotary import rotary
from .tracing import Gate, Mask, Score, TraceError, key_length, query_length, trace

__version__ = "0.1.0"

__all__ = [
    "Append",
    "Gate",
    "Groups",
    "Mask",
    "Quantized",
    "Score",
    "TraceError",
    "activation",
    "append_cache",
    "attention",
    "explain",
    "explain_linear",
    "explain_moe",
    "gated",
    "gates",
    "gpu_compile_for",
    "grouped_linear",
    "key_length",
    "linear",
    "load_quantized",
    "masks",
    "moe",
    "patch",
    "patch_report",
    "quantize",
    "query_length",
    "ring_attention",
    "ring_positions",
    "rms_norm",
    "rotary",
    "route",
    "save_quantized",
    "scores",
    "sort_by_expert",
    "trace",
    "unpatch",
]


def patch(model: Any, **options: Any) -> Any:
    """Makes a transformers model use Tilewright's kernels, in place, and returns it."""
    return importlib.import_module(".integrations.transformers", __name__).patch(model, **options)


def patch_report(model: Any) -> Any:
    """Says which layers `patch` replaced in this model, and why it left the others."""
    return importlib.import_module(".integrations.transformers", __name__).patch_report(model)


def unpatch(model: Any) -> Any:
    """Undoes `patch`, and returns the model."""
    return importlib.import_module(".integrations.transformers", __name__).unpatch(model)


def save_quantized(tensors: dict[str, Any], path: Any) -> None:
    """Writes tensors, quantised or not, to a safetensors file."""
    importlib.import_module(".integrations.safetensors", __name__).save(tensors, path)


def load_quantized(path: Any, device: Any = "cpu") -> dict[str, Any]:
    """Reads what `save_quantized` wrote."""
    return dict(importlib.import_module(".integrations.safetensors", __name__).load(path, device))
