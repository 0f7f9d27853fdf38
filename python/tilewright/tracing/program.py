"""Program text: instructions joined by ";", whose operands are distances back, so that texts concatenate."""

import math
from typing import NamedTuple

import torch

from .kinds import BOOL, DOUBLE, FLOAT, INT, TYPE_NAMES, Node

# The instructions whose words are not distances.
LEAVES_WITH_WORDS = ("tensor", "int_literal", "float_literal", "double_literal")
_KINDS_BY_TYPE_NAME = {"bool": BOOL, "int": INT, "float": FLOAT, "double": DOUBLE}


class Program(NamedTuple):
    """A traced function: its structure as text, and its run-time parameters in order of appearance."""

    text: str
    captures: tuple[torch.Tensor, ...] = ()
    ints: tuple[int, ...] = ()
    floats: tuple[float, ...] = ()

    def joined(self, text: str, other: "Program") -> "Program":
        """A program of the given text that takes this one's parameters, then the other's."""
        return Program(text, self.captures + other.captures, self.ints + other.ints, self.floats + other.floats)


class Builder:
    """Writes one program, instruction by instruction. `TypedBuilder` adds PyTorch's conversions."""

    def __init__(self) -> None:
        self.instructions: list[str] = []
        self.captures: dict[torch.Tensor, Node] = {}
        self.ints: list[int] = []
        self.floats: list[float] = []
        self.type_names: tuple[str, ...] = TYPE_NAMES

    def emit(self, instruction: str, kind: int) -> Node:
        self.instructions.append(instruction)
        return len(self.instructions) - 1, kind

    def apply(self, name: str, kind: int, *operands: Node) -> Node:
        """Emits an operation whose result is of `kind`."""
        position = len(self.instructions)
        for operand in operands:
            name = f"{name} {position - operand[0]}"
        self.instructions.append(name)
        return position, kind

    def add_int(self, value: int) -> Node:
        """A run-time parameter, so that a new value needs no new kernel."""
        self.ints.append(value)
        return self.emit("int", INT)

    def add_float(self, value: float, kind: int) -> Node:
        """A run-time parameter of kind FLOAT or DOUBLE."""
        if value == math.inf or value == -math.inf:
            return self.literal(math.inf if value > 0 else -math.inf, kind)
        if torch.compiler.is_compiling():
            # The one way of passing a float that torch.compile does not specialise on.
            tensor = torch.ones((), dtype=torch.float64, device="cpu") * value
            return self.apply("load", kind, self.capture(tensor, kind, 0))
        self.floats.append(value)
        return self.emit(self.type_names[kind], kind)

    def literal(self, value: float, kind: int = INT) -> Node:
        """A number that belongs to the program's structure. `kind` must represent it exactly."""
        return self.emit(f"{self.type_names[kind]}_literal {value}", kind)

    def capture(self, tensor: torch.Tensor, kind: int, rank: int) -> Node:
        node = self.captures.get(tensor)
        if node is None:
            node = self.captures[tensor] = self.emit(f"tensor {self.type_names[kind]} {rank}", kind)
        return node

    def splice(self, program: Program, inputs: dict[str, Node], kind: int) -> Node:
        """Copies in a program whose result is of `kind`, with the given nodes in place of its score and indices."""
        captures, ints, floats = list(program.captures), list(program.ints), list(program.floats)
        nodes: list[Node] = []
        for instruction in program.text.split(";"):
            name, *words = instruction.split(" ")
            if name in inputs:
                node = inputs[name]
            elif name == "tensor":
                node = self.capture(captures.pop(0), _KINDS_BY_TYPE_NAME[words[0]], int(words[1]))
            elif name == "int":
                node = self.add_int(ints.pop(0))
            elif name in ("float", "double"):
                node = self.add_float(floats.pop(0), _KINDS_BY_TYPE_NAME[name])
            elif name in LEAVES_WITH_WORDS:
                node = self.emit(instruction, kind)
            elif name == "rescore":
                node = inputs["score"] = nodes[-int(words[0])]
            else:
                node = self.apply(name, kind, *[nodes[-int(word)] for word in words])
            nodes.append(node)
        return nodes[-1][0], kind

    def finish(self, result: Node, kind: int) -> Program:
        """The program that gives `result`, as `kind` BOOL or FLOAT."""
        if result != (len(self.instructions) - 1, kind):
            self.apply(f"to_{TYPE_NAMES[kind]}", kind, result)
        return Program(";".join(self.instructions), tuple(self.captures), tuple(self.ints), tuple(self.floats))
