"""Guards: cheap checks that the Python state which a function can read is as it was when the function was traced.

The state is found by following the function's variables, and from each object the attributes that its code names.
"""

import enum
import functools
import numbers
import operator
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .variables import MISSING, get_cells, get_code_names, read_cell

Guard = tuple[Callable[[Any, Any, Any], Any], Any, Any, Any]
"""`(read, owner, key, expected)`, which holds while `read(owner, key, MISSING) is expected`."""

_IMMUTABLE_TYPES = (
    *(int, float, str, bytes, type(None), type(...), range, slice, frozenset, enum.Enum, numbers.Number),
    *(torch.dtype, torch.device, torch.finfo, torch.iinfo, torch._ops.OperatorBase, torch._ops.OpOverloadPacket),
)
# Packages whose functions depend only on their arguments and closures.
_PURE_PACKAGES = (
    "torch",
    "math",
    "operator",
    "_operator",
    "functools",
    "_functools",
    "itertools",
    "builtins",
    "typing",
)
# Built-in functions that read state which no name in the code leads to.
_DYNAMIC_BUILTINS = frozenset({"getattr", "hasattr", "vars", "globals", "eval", "exec", "open", "input", "__import__"})
_MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
_CALL_ATTRIBUTES = frozenset({"forward", "_forward_hooks", "_forward_pre_hooks"})
_UNCALLED_METHODS = frozenset({"__init__", "__new__", "__repr__", "__setattr__", "__delattr__", "__annotate_func__"})
_NO_ATTRIBUTES: dict[str, Any] = {}
_IMMUTABLE_TYPE_FLAG = 1 << 8  # of a class that is implemented in C
_MAX_GUARD_COUNT = 256  # checking more would cost as much as tracing


class _UnguardableError(Exception):
    """The function reads state that cannot be watched, such as a NumPy array or an iterator."""


def check_guards(guards: Iterable[Guard]) -> bool:
    for read, owner, key, expected in guards:  # noqa: SIM110 (a generator would double the time)
        if read(owner, key, MISSING) is not expected:
            return False
    return True


def collect_guards(function: Callable[..., Any]) -> tuple[Guard, ...] | None:
    """The guards for a program that was just traced from `function`, or None if no guards would be complete."""
    collector = _Collector()
    try:
        collector.visit(function, None)
        collector.visit_objects()
    except (_UnguardableError, RecursionError):
        return None
    collector.guards.append((_get_default_dtype, None, None, torch.get_default_dtype()))
    if not torch.is_grad_enabled():  # a custom derivative is detected only while gradients are enabled
        collector.guards.append((_is_grad_enabled, None, None, False))
    return tuple(collector.guards)


def _get_default_dtype(*_: Any) -> torch.dtype:
    return torch.get_default_dtype()


def _is_grad_enabled(*_: Any) -> bool:
    return torch.is_grad_enabled()


def _get_metadata(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.ndim, tensor.requires_grad


def _has_metadata(tensor: torch.Tensor, metadata: tuple[Any, ...], _: Any) -> bool:
    return _get_metadata(tensor) == metadata


def _get_items(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _has_items(container: Any, items: tuple[Any, ...], _: Any) -> bool:
    current = _get_items(container)
    return len(current) == len(items) and all(map(operator.is_, current, items))


def _is_pure(module_name: str | None) -> bool:
    return module_name is not None and (
        module_name.partition(".")[0] in _PURE_PACKAGES or module_name.startswith(str(__package__))
    )


class _Collector:
    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self._attributes: set[str] = set()
        self._operands: set[str | None] = {None}
        # Each object that has attributes, with the name under which the code reaches it, if that is known.
        self._objects: list[tuple[Any, str | None]] = []
        self._visited: set[tuple[int, str | None]] = set()
        self._guarded: set[tuple[int, str]] = set()

    def visit(self, value: Any, name: str | None) -> None:
        if isinstance(value, _IMMUTABLE_TYPES) or (id(value), name) in self._visited:
            return
        self._visited.add((id(value), name))
        if len(self.guards) > _MAX_GUARD_COUNT:
            raise _UnguardableError
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self.visit(value.__func__, None)
            code = getattr(value.__func__, "__code__", None)
            self.visit(value.__self__, code.co_varnames[0] if code and code.co_argcount else None)
        elif isinstance(value, functools.partial):
            self._visit_all((value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)):
            owner = getattr(value, "__self__", None)
            self.visit(owner, None)
            if isinstance(owner, types.ModuleType) and not _is_pure(owner.__name__):
                raise _UnguardableError
        elif isinstance(value, (tuple, list, dict, set)):
            self._visit_container(value, name)
        elif isinstance(value, torch.Tensor):
            self.guards.append((_has_metadata, value, _get_metadata(value), True))
            if vars(value):
                self._objects.append((value, name))
        elif isinstance(value, (types.ModuleType, type)):
            if not _is_pure(value.__name__ if isinstance(value, types.ModuleType) else value.__module__):
                self._objects.append((value, name))
        elif _is_pure(type(value).__module__) and hasattr(value, "get_dependencies"):
            self._visit_handle(value)
        elif any(
            x.__flags__ & _IMMUTABLE_TYPE_FLAG for x in type(value).__mro__[:-1] if x is not types.SimpleNamespace
        ):
            raise _UnguardableError
        else:
            self._objects.append((value, name))

    def visit_objects(self) -> None:
        """Repeats until nothing is new, because a method that is found late can name any object's attributes."""
        sizes = None
        while sizes != (sizes := (len(self._attributes), len(self._operands))):
            for value, name in self._objects:  # which grows meanwhile
                self._visit_object(value, name in self._operands or "self" in self._operands)

    def _visit_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self.visit(value, None)

    def _visit_handle(self, handle: Any) -> None:
        for name in handle.get_dependencies():
            self._guard_entry(vars(handle), name, None)

    def _visit_container(self, container: Any, name: str | None) -> None:
        items = _get_items(container)
        if len(items) > _MAX_GUARD_COUNT:
            raise _UnguardableError
        if not isinstance(container, tuple):
            self.guards.append((_has_items, container, items, True))
        self._visit_all(items)
        if not type(container).__flags__ & _IMMUTABLE_TYPE_FLAG:
            self._objects.append((container, name))

    def _visit_function(self, function: types.FunctionType) -> None:
        is_pure = _is_pure(function.__globals__.get("__name__"))
        if not is_pure:
            names = get_code_names(function.__code__)
            if names.has_import or not names.globals.isdisjoint(_DYNAMIC_BUILTINS):
                raise _UnguardableError
            self._attributes |= names.attributes
            self._operands |= names.operands
            for name in names.globals:
                value = function.__globals__.get(name, MISSING)
                if value is not MISSING and not (isinstance(value, types.ModuleType) and _is_pure(value.__name__)):
                    self._guard_entry(function.__globals__, name, name)
            self._visit_all((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))
            if vars(function):
                self._objects.append((function, "__dict__"))
        for name, cell in get_cells(function).items():
            value = read_cell(cell)
            self.guards.append((read_cell, cell, None, value))
            if value is not MISSING and name != "__class__":
                self.visit(value, None if is_pure else name)

    def _guard_entry(self, namespace: dict[str, Any], key: str, name: str | None) -> None:
        value = namespace.get(key, MISSING)
        if (id(namespace), key) not in self._guarded:
            self._guarded.add((id(namespace), key))
            self.guards.append((dict.get, namespace, key, value))
        if value is not MISSING:
            self.visit(value, name)

    def _visit_object(self, value: Any, is_operand: bool) -> None:
        """An operand may be called, indexed or used in arithmetic, so its special methods count too."""
        names = self._attributes | _CALL_ATTRIBUTES if is_operand else set(self._attributes)
        instance = _NO_ATTRIBUTES if isinstance(value, type) else getattr(value, "__dict__", _NO_ATTRIBUTES)
        classes = [
            x for x in (value if isinstance(value, type) else type(value)).__mro__[:-1] if x is not torch.nn.Module
        ]
        # PyTorch's own layers and containers may read any of their attributes, under computed names.
        reads_any = any(x.__module__.startswith("torch.") and not issubclass(x, torch._C.TensorBase) for x in classes)
        if reads_any:
            names.update(key for key in instance if key[0] != "_")
        for key in names.intersection(instance):
            self._guard_entry(instance, key, key)
        if isinstance(value, torch.nn.Module):
            for registry in _MODULE_REGISTRIES:
                if reads_any:
                    self._guard_entry(instance, registry, None)
                for key in names.intersection(instance[registry]):
                    self._guard_entry(instance[registry], key, key)
        for owner in classes:
            if not _is_pure(owner.__module__):
                self._visit_class(owner, value, instance, names, is_operand)

    def _visit_class(
        self, owner: type, value: Any, instance: dict[str, Any], names: set[str], is_operand: bool
    ) -> None:
        namespace: Mapping[str, Any] = vars(owner)
        if any(isinstance(namespace.get(key), types.FunctionType) for key in ("__getattr__", "__getattribute__")):
            raise _UnguardableError
        for key, member in namespace.items():
            is_special = is_operand and key.startswith("__") and isinstance(member, types.FunctionType)
            if not (key in names or (is_special and key not in _UNCALLED_METHODS)):
                continue
            if isinstance(member, types.MemberDescriptorType):  # one of __slots__
                self._guard_attribute(getattr, value, key, getattr(value, key, MISSING))
                continue
            self._guard_entry(instance, key, key)  # which would hide the class's
            self._guard_attribute(_read_class_entry, owner, key, member)

    def _guard_attribute(self, read: Callable[..., Any], owner: Any, key: str, member: Any) -> None:
        if (id(owner), key) not in self._guarded:
            self._guarded.add((id(owner), key))
            self.guards.append((read, owner, key, member))
        if isinstance(member, (property, staticmethod, classmethod)):
            member = member.fget if isinstance(member, property) else member.__func__
        elif hasattr(type(member), "__get__") and not isinstance(member, types.FunctionType):
            if isinstance(owner, type) and issubclass(owner, tuple):
                return  # a field of a named tuple, whose items are visited
            raise _UnguardableError
        if member is not MISSING:
            self.visit(member, key)


def _read_class_entry(owner: type, key: str, default: Any) -> Any:
    return owner.__dict__.get(key, default)
