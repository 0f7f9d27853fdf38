"""The few `kernel_options` that decide how results are rounded. The others tune Triton, and change nothing here."""

from collections.abc import Mapping
from typing import Any

from .._builtin import checked_int

_BACKENDS = ("AUTO", "TRITON", "TRITON_DECODE", "FLASH", "FLYDSL")
_PRECISIONS = ("ieee", "tf32", "'ieee'", "'tf32'")


def engine_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The same wishes as arguments of `tilewright.attention`."""
    for name in ("OUTPUT_LOGSUMEXP", "OUTPUT_MAX"):
        if name in options:
            raise AssertionError(f"flex_attention: {name} must not be in kernel_options; use return_aux")
    forced = _forward(options, "FORCE_USE_FLEX_ATTENTION", False)
    backend = _forward(options, "BACKEND", None)
    if backend is not None and forced:
        raise RuntimeError("flex_attention: BACKEND cannot be combined with FORCE_USE_FLEX_ATTENTION; give one of them")
    if backend is not None and backend not in _BACKENDS:
        raise ValueError(f"flex_attention: BACKEND must be one of {_BACKENDS}, not {backend!r}")
    for name in ("FLOAT32_PRECISION", "fwd_FLOAT32_PRECISION", "bwd_FLOAT32_PRECISION"):
        if options.get(name, "ieee") not in _PRECISIONS:
            raise ValueError(f"flex_attention: {name} must be 'ieee' or 'tf32', not {options[name]!r}")
    named = {options.get(f"{prefix}_FLOAT32_PRECISION", options.get("FLOAT32_PRECISION")) for prefix in ("fwd", "bwd")}
    # Both passes have one precision, so where they are asked for different ones, they get the finer.
    wishes: dict[str, Any] = {} if named == {None} else {"precision": "tf32" if named <= {"tf32", "'tf32'"} else "ieee"}
    if forced or backend == "TRITON":
        return wishes | {"batch_invariant": True}
    splits = _forward(options, "SPLIT_KV", None)
    return wishes if splits is None else wishes | {"key_splits": checked_int("flex_attention: SPLIT_KV", splits, 1)}


def _forward(options: Mapping[str, Any], name: str, default: Any) -> Any:
    return options.get(f"fwd_{name}", options.get(name, default))
