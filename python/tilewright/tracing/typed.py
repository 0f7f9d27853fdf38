"""Writes programs whose values wrap and round as PyTorch's dtypes do."""

from typing import Any

import torch

from .errors import TraceError
from .kinds import (
    BFLOAT16,
    BOOL,
    DOUBLE,
    FLOAT,
    FLOAT16,
    INT,
    INT8,
    NARROWINGS,
    TYPE_NAMES,
    Node,
    Operand,
    promote_kinds,
)
from .program import LEAVES_WITH_WORDS, Builder

# With float64 inputs, a program's "float" is float64, and float32 is a narrowing of it.
_FLOAT64_TYPE_NAMES = (*TYPE_NAMES[:DOUBLE], "float")
_FLOAT64_NARROWINGS = (*NARROWINGS[:FLOAT], "round_float32", "")


class TypedBuilder(Builder):
    """`input_kind` is that of the score, or of a gate's inputs.

    One kind keeps the kernel's higher precision through continuous arithmetic: a gate's own 16-bit kind, or float32
    beside float64 inputs. Its roundings are deferred, and `get_exact` applies them for a discontinuous operation.
    """

    def __init__(self, input_kind: int) -> None:
        super().__init__()
        self.input_kind = input_kind
        self.narrowings: tuple[str, ...] = NARROWINGS
        self.deferred_kind = input_kind if input_kind in (FLOAT16, BFLOAT16) else None
        if input_kind == DOUBLE:
            self.type_names, self.narrowings, self.deferred_kind = _FLOAT64_TYPE_NAMES, _FLOAT64_NARROWINGS, FLOAT
        self._deferred_roundings: dict[int, str] = {}
        self._exact_positions: dict[int, int] = {}
        self._exact_count = 0

    def compute(self, name: str, kind: int, *operands: Operand) -> Node:
        """An operation on operands that are cast to `kind`, whose result wraps or rounds to `kind`."""
        for operand in operands:
            if type(operand) is not tuple or operand[1] != kind:
                operands = tuple([self.cast(x, kind) for x in operands])
                break
        node = self.apply(name, kind, *operands)
        return self.narrow(node, kind) if self.narrowings[kind] else node

    def narrow(self, node: Node, kind: int, *, may_defer: bool = True) -> Node:
        """Wraps or rounds a value that has the program type of `kind`."""
        instruction = self.narrowings[kind]
        if may_defer and kind == self.deferred_kind:
            self._deferred_roundings[node[0]] = instruction
        elif instruction:
            return self.apply(instruction, kind, node)
        return node[0], kind

    def cast(self, value: Operand, kind: int) -> Node:
        """`value.to(kind)`, or a Python number as `kind`."""
        if type(value) is not tuple:
            return self._add_number(value, kind)
        source = value[1]
        if source == kind:
            return value[0], kind
        if self.type_names[source] != self.type_names[kind]:
            value = self.apply(f"to_{self.type_names[kind]}", kind, self.get_exact(value) if kind <= INT else value)
        is_lossless = promote_kinds(source, kind) == kind and (kind <= INT or not INT8 < source <= INT)
        return (value[0], kind) if is_lossless else self.narrow(value, kind, may_defer=source <= INT)

    def get_exact(self, node: Node) -> Node:
        """The value that `node` has when every deferred rounding is applied."""
        if not self._deferred_roundings:
            return node
        exact = self._exact_positions
        for position in range(self._exact_count, len(self.instructions)):
            name, *words = self.instructions[position].split(" ")
            operands = [] if name in LEAVES_WITH_WORDS else [position - int(word) for word in words]
            if any(operand in exact for operand in operands):
                exact[position] = self.apply(name, node[1], *[(exact.get(x, x), node[1]) for x in operands])[0]
            if position in self._deferred_roundings:
                rounding = self._deferred_roundings[position]
                exact[position] = self.apply(rounding, node[1], (exact.get(position, position), node[1]))[0]
        self._exact_count = len(self.instructions)
        return exact.get(node[0], node[0]), node[1]

    def _add_number(self, value: Any, kind: int) -> Node:
        if isinstance(value, bool):
            return self.cast(self.emit("true" if value else "false", BOOL), kind)
        if not isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
            raise TraceError(f"cannot trace a value of type {type(value).__name__}; use tensors and Python numbers")
        if kind == BOOL:
            return self._add_number(bool(value), BOOL)
        is_float = isinstance(value, (float, torch.SymFloat))
        if is_float and kind <= INT:
            value, is_float = int(value), False
        if not is_float and _exceeds_int64(value):
            value, is_float = (float(value), True) if kind > INT else (value - 2**64, False)
        if is_float:
            return self.narrow(self.add_float(value, max(kind, FLOAT)), kind)
        return self.cast_integer(value, kind)

    def cast_integer(self, value: int, kind: int) -> Node:
        return self.cast(self.add_int(value), kind)


def _exceeds_int64(value: int) -> bool:
    """PyTorch also takes integers that fit only uint64, and wraps them."""
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

        if not has_static_value(value):  # a comparison would constrain a dynamic size
            return False
    if not -(2**63) <= value < 2**64:
        raise TraceError(f"cannot trace the integer {value}, which does not fit 64 bits; write it as a float")
    return value >= 2**63
