"""A function with the programs that were traced from it, each kept for as long as its guards hold."""

import copy
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from .errors import TraceError
from .guards import Guard, check_guards, collect_guards
from .kinds import BOOL, DOUBLE, FLOAT, INT, Node
from .program import Program
from .recorder import Recorder, active_recorder
from .typed import TypedBuilder
from .variables import bind_variables, deepcopy_function, read_variables

Function = Callable[..., Any]


class _GateBuilder(TypedBuilder):
    """A gate's only parameters are floats, so the numbers of its integer arithmetic are literals."""

    def add_float(self, value: float, kind: int) -> Node:
        self.floats.append(float(value))
        return self.emit(self.type_names[kind], kind)

    def cast_integer(self, value: int, kind: int) -> Node:
        return self.cast(float(value) if kind > INT else self.literal(int(value)), kind)

    def capture(self, tensor: torch.Tensor, kind: int, rank: int) -> Node:
        raise TraceError("a gate or activation cannot read other tensors; use Python numbers, or apply them outside")


def record_program(
    function: Function, inputs: Sequence[str], kind: int, device: torch.device | None
) -> tuple[Program, bool]:
    """The program for float inputs of `kind`, and whether it stays right when captured tensors are edited."""
    builder = _GateBuilder(kind) if inputs[0] == "g" else TypedBuilder(kind)
    recorder = Recorder(builder, device)
    result = recorder.record(function, inputs)
    if inputs[0] == "g":
        # This instruction makes every program's text hold a ";", which no gate's name does.
        result = builder.apply("to_float", FLOAT, result)
    return builder.finish(result, BOOL if inputs[0] == "b" else FLOAT), recorder.reusable


def get_score_kind(query: torch.Tensor | None) -> int:
    return DOUBLE if query is not None and query.dtype is torch.float64 else FLOAT


class GuardedProgram(NamedTuple):
    program: Program
    guards: tuple[Guard, ...]


class TracedFunction:
    """With a `fixed_program`, the function depends on nothing that can change, and that program serves every dtype."""

    inputs: Sequence[str]
    variables: dict[str, Any]
    """The values of the function's variables when `trace_now` ran."""

    def __init__(self, function: Function, fixed_program: Program | None) -> None:
        self.function = function
        self.fixed_program = fixed_program
        # By the kind of the float inputs. None if the function has to be traced on each use.
        self.programs: dict[int, GuardedProgram] | None = {}

    def get_dependencies(self) -> tuple[str, ...]:
        """The attributes that the guards of a function which calls this one must follow."""
        return ("function",) if self.fixed_program is None else ()

    def find_program(self, kind: int) -> GuardedProgram | None:
        """A kept program that is still right."""
        if self.fixed_program is not None:
            return GuardedProgram(self.fixed_program, ())
        # Under torch.compile the function is always traced, so that Dynamo guards on what it reads.
        if torch.compiler.is_compiling() or not self.programs:
            return None
        kept = self.programs.get(kind)
        return kept if kept is not None and check_guards(kept.guards) else None

    def get_program(self, kind: int, device: torch.device | None) -> Program:
        """The program that gives what the function would give now."""
        kept = self.find_program(kind)
        # Under torch.compile, tracing again turns floats into tensors.
        if kept is not None and not (kept.program.floats and torch.compiler.is_compiling()):
            return kept.program
        program, is_reusable = record_program(self.function, self.inputs, kind, device)
        if not torch.compiler.is_compiling() and self.programs is not None:
            guards = collect_guards(self.function) if is_reusable else None
            # Replaced and not edited, so that another thread may be reading it.
            self.programs = None if guards is None else {**self.programs, kind: GuardedProgram(program, guards)}
        return program

    def trace_now(self) -> None:
        """Traces a new handle, so that errors show where it is made."""
        # Inside another trace, the function may close over that trace's values.
        if not torch.compiler.is_compiling() and active_recorder() is None:
            self.get_program(FLOAT, None)
            if isinstance(self.function, FunctionType):
                _siblings.setdefault(self.function.__code__, _Siblings()).add(self, self.function)

    def describe(self) -> str:
        program = None if self.programs is None else self.get_program(FLOAT, None)
        return "traced on each use" if program is None or self.programs is None else program.text

    def __getstate__(self) -> dict[str, Any]:
        """Guards refer to the original objects, so a copy traces again."""
        return {**vars(self), "programs": {}, "variables": {}}

    def __deepcopy__(self, memo: dict[int, Any]) -> "TracedFunction":
        result = memo[id(self)] = type(self).__new__(type(self))
        state = self.__getstate__()
        result.function = deepcopy_function(state.pop("function"), memo)
        vars(result).update(copy.deepcopy(state, memo))
        return result


class _Siblings:
    """The handles that were made from one `def` or `lambda`, and the values that its variables had for each.

    If a variable is rebound and the definition then runs again, it is a loop variable, and each handle keeps its value.
    """

    def __init__(self) -> None:
        self._handles: weakref.WeakSet[TracedFunction] = weakref.WeakSet()
        self._latest: Callable[[], TracedFunction | None] = lambda: None

    def add(self, handle: TracedFunction, function: FunctionType) -> None:
        latest = self._latest()
        if latest is not None and latest.function is not function and _has_rebound_variable(latest):
            for earlier in list(self._handles):
                if isinstance(earlier.function, FunctionType) and _has_rebound_variable(earlier):
                    earlier.function = bind_variables(earlier.function, earlier.variables)
            self._handles.clear()
        handle.variables = read_variables(function)
        self._handles.add(handle)
        self._latest = weakref.ref(handle)


def _has_rebound_variable(handle: TracedFunction) -> bool:
    current = read_variables(handle.function) if isinstance(handle.function, FunctionType) else {}
    return any(current.get(name) is not value for name, value in handle.variables.items())


_siblings: weakref.WeakKeyDictionary[CodeType, _Siblings] = weakref.WeakKeyDictionary()
