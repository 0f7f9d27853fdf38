"""A Python function's closure and global variables: which it reads, and copies of it with other values."""

import copy
import dis
import itertools
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch

MISSING: Any = object()
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


class CodeNames(NamedTuple):
    """The names that a code object, and the code nested in it, loads."""

    globals: frozenset[str]
    attributes: frozenset[str]
    operands: frozenset[str]
    """The variables and attributes that are used other than to load an attribute, as in `f(x)` or `x[0]`."""
    has_import: bool


@lru_cache(maxsize=1024)
def get_code_names(code: CodeType) -> CodeNames:
    global_names: set[str] = set()
    attributes: set[str] = set()
    operands: set[str] = set()
    has_import = False
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for instruction, following in itertools.pairwise(instructions):
        operation, value = instruction.opname, instruction.argval
        has_import = has_import or operation == "IMPORT_NAME"
        if isinstance(value, CodeType):
            nested = get_code_names(value)
            global_names |= nested.globals
            attributes |= nested.attributes
            operands |= nested.operands
            has_import = has_import or nested.has_import
        elif "LOAD_" in operation and operation not in ("LOAD_CONST", "LOAD_CLOSURE"):
            names = value if isinstance(value, tuple) else (value,)  # Python 3.13 fuses two loads
            operands.update(names[:-1] if following.opname in _ATTRIBUTE_LOADS else names)
            if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
                global_names.add(value)
            elif operation in _ATTRIBUTE_LOADS:
                attributes.add(value)
    return CodeNames(frozenset(global_names), frozenset(attributes), frozenset(operands), has_import)


def get_cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def read_cell(cell: CellType, *_: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def read_variables(function: FunctionType) -> dict[str, Any]:
    """The current values of the global and closure variables that the function's own code reads."""
    names = get_code_names(function.__code__).globals
    values = {name: function.__globals__[name] for name in names if name in function.__globals__}
    return values | {
        name: value for name, cell in get_cells(function).items() if (value := read_cell(cell)) is not MISSING
    }


def bind_variables(function: FunctionType, values: dict[str, Any]) -> FunctionType:
    """A copy of the function in which the named variables have the given values."""
    cells = get_cells(function)
    closure = tuple(CellType(values[name]) if name in values else cell for name, cell in cells.items())
    global_values = {name: value for name, value in values.items() if name not in cells}
    namespace = function.__globals__ | global_values if global_values else function.__globals__
    result = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def deepcopy_function(function: Any, memo: dict[int, Any]) -> Any:
    """`copy.deepcopy`, except that a closure's tensors and modules are copied too, as a bound method's are."""
    if not isinstance(function, FunctionType) or id(function) in memo:
        return copy.deepcopy(function, memo)
    memo[id(function)] = function  # ends the recursion of a function that refers to itself

    def copy_value(value: Any) -> Any:
        is_copied = id(value) in memo or isinstance(value, torch.Tensor) or callable(value)
        return deepcopy_function(value, memo) if is_copied else value

    originals = {name: read_cell(cell) for name, cell in get_cells(function).items()}
    copies = {name: copied for name, value in originals.items() if (copied := copy_value(value)) is not value}
    defaults = tuple(map(copy_value, function.__defaults__ or ()))
    if copies or any(new is not old for new, old in zip(defaults, function.__defaults__ or (), strict=True)):
        memo[id(function)] = bind_variables(function, copies)
        memo[id(function)].__defaults__ = defaults
    return memo[id(function)]
