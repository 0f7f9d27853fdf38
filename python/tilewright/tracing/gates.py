"""Gates `gate(g, u)` and activations `activation(x)`, as the native operators take them."""

from typing import Any

import torch

from .errors import TraceError
from .functions import Function, TracedFunction, record_program
from .handles import Mask, Score, parameter_count
from .kinds import FLOAT, INT, KINDS

GateArguments = tuple[str, tuple[float, ...] | None]
_FORMS = {1: "an activation of (x)", 2: "a gate of (g, u)"}
_INPUTS = ("g", "u")
_FLOAT_KINDS = {dtype: kind for dtype, kind in KINDS.items() if kind > INT}


class Gate:
    """A traced `gate(g, u)` or `activation(x)`, or a named gate with its numbers."""

    def __init__(self, text: str, numbers: tuple[float, ...], inputs: int) -> None:
        self._arguments: GateArguments = (text, numbers or None)
        self.inputs = inputs

    def get_arguments(self, dtype: torch.dtype | None) -> GateArguments:
        return self._arguments

    def __repr__(self) -> str:
        return f"Gate({self._arguments[0]}, {self._arguments[1] or ()})"


class _TracedGate(Gate):
    def __init__(self, function: Function, inputs: int) -> None:
        self.inputs = inputs
        self._traced = TracedFunction(function, None)
        self._traced.inputs = _INPUTS[:inputs]
        self._traced.trace_now()

    def get_arguments(self, dtype: torch.dtype | None) -> GateArguments:
        program = self._traced.get_program(_get_input_kind(dtype), None)
        return program.text, program.floats or None

    def __repr__(self) -> str:
        return f"Gate({self._traced.describe()})"


def _get_input_kind(dtype: Any) -> int:
    return _FLOAT_KINDS.get(dtype, FLOAT)


def gate_arguments(gate: str | Gate | Function, inputs: int, x: Any = None) -> GateArguments:
    """The operators' `gate` and `gate_numbers` for a name, a handle or a function of this many inputs.

    The inputs have the dtype of `x` if that is a float tensor, and otherwise float32.
    """
    if isinstance(gate, str):
        return gate, None
    dtype = x.dtype if isinstance(x, torch.Tensor) else None
    if isinstance(gate, Gate):
        if gate.inputs != inputs:
            raise TypeError(f"expected {_FORMS[inputs]}, not {_FORMS[gate.inputs]}")
        return gate.get_arguments(dtype)
    if not callable(gate):
        raise TypeError(f"expected a name or {_FORMS[inputs]}, not {type(gate).__name__}")
    count = parameter_count(gate)
    if count is not None and count != inputs:
        raise TraceError(f"expected {_FORMS[inputs]}, but this function has {count} parameters without defaults")
    program, _ = record_program(gate, _INPUTS[:inputs], _get_input_kind(dtype), None)
    return program.text, program.floats or None


def trace(function: Function) -> Any:
    """Traces a function once, for use in many calls. Its parameters say which kind it is.

    `mask(b, h, i, j)` gives a `Mask`, `score(x, b, h, i, j)` a `Score`, and `gate(g, u)` or `activation(x)` a `Gate`.
    The handle gives what the function would give at the time of each use: it traces the function again once a variable
    or attribute that the function reads has changed.
    """
    if isinstance(function, Gate):
        return function
    count = parameter_count(function) if callable(function) else None
    if count == 1 or count == 2:
        return _TracedGate(function, count)
    if count not in (4, 5):
        raise TraceError(
            "trace needs activation(x), gate(g, u), mask(b, h, i, j) or score(x, b, h, i, j): "
            "1, 2, 4 or 5 parameters without defaults"
        )
    return (Mask if count == 4 else Score).of(function)
