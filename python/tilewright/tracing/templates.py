"""Built-in masks and scores: a formula is traced once per signature, and later uses only rebind its parameters."""

from functools import partial
from typing import Any, TypeVar

import torch

from .functions import Function, record_program
from .handles import Handle
from .kinds import FLOAT
from .program import Program
from .recorder import active_recorder

H = TypeVar("H", bound=Handle)

# Stand-ins for a formula's numbers start here, clear of the constants in any formula.
_FIRST_MARKER = 1 << 40


class _Template:
    """A program's text, and for each parameter its place among the formula's arguments and constants."""

    def __init__(self, role: type[Handle], formula: Function, arguments: tuple[Any, ...]) -> None:
        pool = [x if isinstance(x, torch.Tensor) else type(x)(_FIRST_MARKER + n) for n, x in enumerate(arguments)]
        device = next((x.device for x in pool if isinstance(x, torch.Tensor)), None)
        program, _ = record_program(partial(formula, *pool), role.inputs, FLOAT, device)
        pool += [*program.ints, *program.floats]
        self.text = program.text
        self.constants = tuple(pool[len(arguments) :])
        self.places = [[[id(x) for x in pool].index(id(value)) for value in group] for group in program[1:]]

    def bind(self, arguments: tuple[Any, ...]) -> Program:
        pick = (arguments + self.constants).__getitem__
        captures, ints, floats = self.places
        return Program(self.text, tuple(map(pick, captures)), tuple(map(pick, ints)), tuple(map(pick, floats)))


_templates: dict[tuple[Any, ...], _Template] = {}


def instantiate(role: type[H], formula: Function, *arguments: Any) -> H:
    """A handle for `formula(*arguments, ...)`.

    The formula must use its arguments only as operands. It may look at a tensor's dtype, rank and sizes of 1.
    Its floats must have the score's dtype, so that one program serves float32 and float64.
    """
    function = partial(formula, *arguments)
    if active_recorder() is not None:
        return role(function, None)
    if torch.compiler.is_compiling():
        return role(function, record_program(function, role.inputs, FLOAT, None)[0])
    signature: list[Any] = [formula]
    for x in arguments:
        if isinstance(x, torch.Tensor):
            signature += (x.dtype, *[size == 1 for size in x.shape])
        else:
            signature.append(type(x))
    key = tuple(signature)
    template = _templates.get(key)
    if template is None:
        template = _templates[key] = _Template(role, formula, arguments)
    return role(function, template.bind(arguments))
