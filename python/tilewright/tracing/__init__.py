"""Turns Python masks, score changes and gates into programs for the native expression language."""

from .errors import TraceError
from .gates import Gate, gate_arguments, trace
from .handles import Mask, Score, program_of
from .program import Program
from .recorder import key_length, query_length

__all__ = [
    "Gate",
    "Mask",
    "Program",
    "Score",
    "TraceError",
    "gate_arguments",
    "key_length",
    "program_of",
    "query_length",
    "trace",
]
