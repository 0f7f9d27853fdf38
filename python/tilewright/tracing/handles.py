"""Traced functions that can be kept, reused and composed."""

import inspect
import types
from functools import partial
from typing import Any, ClassVar

import torch

from .errors import TraceError
from .functions import Function, GuardedProgram, TracedFunction, get_score_kind, record_program
from .kinds import BOOL, FLOAT, INT
from .program import Program
from .recorder import Recorder, active_recorder


class Handle(TracedFunction):
    """A mask or a score function."""

    role: ClassVar[str]
    result_kind: ClassVar[int]

    @property
    def program(self) -> Program | None:
        """The program for float32 scores, or None if the function has to be traced first."""
        if self.fixed_program is not None:
            return self.fixed_program
        kept = self.find_program(FLOAT)
        return None if kept is None else kept.program

    def _call(self, *arguments: Any) -> Any:
        recorder = active_recorder()
        result = None if recorder is None else self._splice(recorder, arguments)
        if result is not None:
            return result
        # Copies, because a program never writes to its arguments.
        return self.function(*[x.clone() if isinstance(x, torch.Tensor) else x for x in arguments])

    def _splice(self, recorder: Recorder, arguments: tuple[Any, ...]) -> torch.Tensor | None:
        """Copies the program into the current trace, if it was traced for these arguments' dtypes."""
        program = self.program if recorder.builder.input_kind == FLOAT and not recorder.is_detaching() else None
        # A final conversion means that the function's result has another dtype.
        if program is None or program.text.rpartition(";")[2].startswith("to_float"):
            return None
        inputs = {}
        for name, argument in zip(self.inputs, arguments, strict=True):
            if isinstance(argument, torch.Tensor) and argument.dim() > 0:
                return None
            inputs[name] = recorder.scalar(argument)
            if inputs[name][1] != (FLOAT if name == "score" else INT):
                return None
        return recorder.placeholder(recorder.builder.splice(program, inputs, self.result_kind))

    def _join(self, other: "Handle", function: Function, template: str) -> Any:
        """A handle for `function`, whose program is `template` filled in with this one's and the other's."""
        first, second = self.find_program(FLOAT), other.find_program(FLOAT)
        result = type(self)(function, None)
        if first is not None and second is not None:
            text = template.format(first.program.text, second.program.text, second.program.text.count(";") + 2)
            program = first.program.joined(text, second.program)
            if self.fixed_program is not None and other.fixed_program is not None:
                result.fixed_program = program
            else:
                result.programs = {FLOAT: GuardedProgram(program, first.guards + second.guards)}
        return result

    @classmethod
    def check(cls, function: Any) -> None:
        """Raises unless the function has this role's parameters."""
        expected = f"{cls.role} must be a function of ({', '.join(cls.inputs)})"
        if isinstance(function, torch.Tensor):
            advice = "mask=lambda b, h, i, j: t[i, j]" if cls is Mask else "score=tw.scores.bias(t)"
            raise TypeError(f"{expected}, not a tensor; to read a tensor, write {advice}")
        if not callable(function):
            raise TypeError(f"{expected}, not {type(function).__name__}")
        count = parameter_count(function)
        if count is not None and count != len(cls.inputs):
            raise TraceError(f"{expected}, but this one has {count} parameters without defaults")

    @classmethod
    def of(cls, function: Function) -> Any:
        """The function as a handle of this class."""
        if isinstance(function, cls):
            return function
        cls.check(function)
        handle = cls(function, None)
        handle.trace_now()
        return handle

    @classmethod
    def freeze(cls, function: Function) -> Any:
        """A handle without guards, for a function whose variables keep their values for as long as it is used."""
        program, is_reusable = record_program(function, cls.inputs, FLOAT, None)
        return cls(function, program if is_reusable else None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.describe()})"


class Mask(Handle):
    """A traced `mask(b, h, i, j)`. Combine masks with `&`, `|` and `~`."""

    role = "mask"
    inputs = ("b", "h", "i", "j")
    result_kind = BOOL

    def __call__(self, b: Any, h: Any, i: Any, j: Any) -> Any:
        return self._call(b, h, i, j)

    def _combine(self, name: str, function: Function) -> "Mask":
        other = Mask.of(function)
        combined = partial(_both if name == "and" else _either, self, other)
        result: Mask = self._join(other, combined, "{0};{1};" + name + " {2} 1")
        return result

    def __and__(self, other: Function) -> "Mask":
        return self._combine("and", other)

    def __or__(self, other: Function) -> "Mask":
        return self._combine("or", other)

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> "Mask":
        result: Mask = self._join(_EMPTY, partial(_opposite, self), "{0};not 1")
        return result

    def __bool__(self) -> bool:
        raise TypeError("a mask has no truth value; combine masks with &, | and ~, and test for one with `is None`")


# The second operand of an operation that has only one.
_EMPTY = Mask(bool, Program(""))


class Score(Handle):
    """A traced `score(x, b, h, i, j)`."""

    role = "score"
    inputs = ("score", "b", "h", "i", "j")
    result_kind = FLOAT
    # Tensors that must broadcast to [B,H,L,S], which only the attention call can check.
    biases: tuple[torch.Tensor, ...] = ()

    def __call__(self, score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return self._call(score, b, h, i, j)

    def then(self, function: Function) -> "Score":
        """This change, followed by another."""
        other = Score.of(function)
        result: Score = self._join(other, partial(_in_turn, self, other), "{0};rescore 1;{1}")
        result.biases = self.biases + other.biases
        return result


def _both(first: Mask, second: Mask, b: Any, h: Any, i: Any, j: Any) -> Any:
    return first(b, h, i, j) & second(b, h, i, j)


def _either(first: Mask, second: Mask, b: Any, h: Any, i: Any, j: Any) -> Any:
    return first(b, h, i, j) | second(b, h, i, j)


def _opposite(mask: Mask, b: Any, h: Any, i: Any, j: Any) -> Any:
    return ~mask(b, h, i, j)


def _in_turn(first: Score, second: Score, score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    changed = first(score, b, h, i, j)
    changed = changed.to(score.dtype) if isinstance(changed, torch.Tensor) else torch.full_like(score, changed)
    return second(changed, b, h, i, j)


def parameter_count(function: Function) -> int | None:
    """Parameters without defaults; None if it takes *args or does not say."""
    if isinstance(function, Handle):
        return len(function.inputs)
    if isinstance(function, torch.nn.Module):
        function = function.forward
    if isinstance(function, types.FunctionType):  # inspect.signature costs as much as a short trace
        code = function.__code__
        return None if code.co_flags & inspect.CO_VARARGS else code.co_argcount - len(function.__defaults__ or ())
    if isinstance(function, types.BuiltinFunctionType):  # such as torch.tanh, which has no signature
        return None
    parameters = inspect.signature(function).parameters.values()
    if any(p.kind == p.VAR_POSITIONAL for p in parameters):
        return None
    return sum(p.default is p.empty and p.kind != p.VAR_KEYWORD for p in parameters)


def program_of(function: Function, role: type[Handle], like: torch.Tensor | None = None) -> Program:
    """The program to run now for a function or a handle, given as a `Mask` or a `Score`; `like` is the query."""
    if isinstance(function, role):
        program = function.fixed_program
        if program is not None and not program.floats:
            return program
        return function.get_program(get_score_kind(like), None if like is None else like.device)
    role.check(function)
    return record_program(function, role.inputs, get_score_kind(like), None if like is None else like.device)[0]
