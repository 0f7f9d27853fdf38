"""Runs a function on placeholder tensors and writes down what it does to them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from . import names
from .elementwise import RULES
from .errors import TraceError, own_derivative, random_operation, untraceable, write_to_capture
from .kinds import BOOL, INT, Node, is_castable, kind_of
from .placeholders import Placeholders
from .shortcut import shortcut
from .typed import TypedBuilder
from .vectors import VECTOR_RULES, View, index, lanewise


class Recorder(Placeholders, TorchFunctionMode):
    """Dynamo traces all of this too, under torch.compile."""

    def __init__(self, builder: TypedBuilder, device: torch.device | None) -> None:
        super().__init__(builder, device)
        # The tensors that the function made and may write to, but whose elements are not nodes yet, and their views.
        # Each maps to the tensor that owns its memory.
        self.temporaries: dict[torch.Tensor, torch.Tensor] = {}
        # The name, arguments, options and results of each call that made such a view.
        self.view_calls: list[tuple[str, Sequence[Any], dict[str, Any], Sequence[torch.Tensor]]] = []
        self.eager = not torch.compiler.is_compiling()
        self.differentiable = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.eager and not kwargs and (torch.is_grad_enabled() or not self.differentiable):
            node = shortcut(self, func, args)
            if node is not None:
                return self.quick_placeholder(node)
        options = dict(kwargs) if kwargs else {}
        name, in_place = names.identify(func, options)
        if name in names.SPECIAL:
            if name in names.RANDOM:
                raise random_operation(name)
            return self._describe(name, func, args, options)
        if not (self.is_traced(args) or (options and self.is_traced(list(options.values())))):
            return self._run(name, in_place, func, args, options)
        if name == "where" and func is torch.Tensor.where:
            args = (*args[1:2], args[0], *args[2:]) if len(args) > 1 else (options.pop("condition"), args[0])
        try:
            result = self._assign(name, args, options) if in_place else self._record(name, args, options)
        except TypeError as error:
            raise TraceError(f"cannot trace `{name}` with these arguments; leave out its options ({error})") from error
        if self.is_detaching() and name != "approx::tanh" and names.is_float(args[0] if in_place else result):
            raise own_derivative(name)
        return result

    def is_detaching(self) -> bool:
        """Whether the function has disabled gradients that the kernel would compute."""
        return self.differentiable and not torch.is_grad_enabled()

    def operand(self, argument: Any) -> Any:
        """A temporary is read from a copy, so that the function may still write to it."""
        is_temporary = isinstance(argument, torch.Tensor) and argument in self.temporaries
        return super().operand(argument.clone() if is_temporary and argument not in self.values else argument)

    def _describe(self, name: str, func: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
        if name == "device" and args[0] in self.values:
            return self.device
        if name in names.SIZES and args[0].dim() > 0:
            self.reusable = False
        return func(*args, **options)

    def _run(
        self, name: str, in_place: bool, func: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        """Operations on ordinary tensors simply run."""
        target = args[0] if in_place else options.get("out")
        if target is not None and not self._is_writable(target):
            raise write_to_capture(name)
        result = func(*args, **options)
        made = name in names.FACTORIES
        constant = made and result.dim() == 0 and result.is_cpu and not names.holds_tensor((*args, *options.values()))
        self.reusable = self.reusable and constant
        if name in names.VIEWS:
            self._note_views(name, args, options, result)
        is_cast = name in names.CASTS and names.holds_tensor(args[:1])
        may_allocate = made or is_cast or name in RULES or name in VECTOR_RULES
        if may_allocate and target is None and isinstance(result, torch.Tensor) and not (args and result is args[0]):
            self.temporaries[result] = result
        return result

    def _is_writable(self, tensor: torch.Tensor) -> bool:
        """Whether the function made this tensor, and the program has not read its memory."""
        if tensor not in self.temporaries:
            return False
        owner = self.temporaries[tensor]
        return not any(x in self.temporaries and self.temporaries[x] is owner for x in self.builder.captures)

    def _note_views(self, name: str, args: Sequence[Any], options: dict[str, Any], result: Any) -> None:
        if args and isinstance(args[0], torch.Tensor) and args[0] in self.temporaries and result is not args[0]:
            views = result if isinstance(result, (tuple, list)) else (result,)
            self.view_calls.append((name, args, options, views))
            for view in views:
                self.temporaries[view] = self.temporaries[args[0]]

    def _load_temporary(self, owner: torch.Tensor) -> None:
        """Turns a temporary and its views into computed values, which traced operations can write to."""
        self.values[owner] = self.operand(owner)
        calls = [call for call in self.view_calls if self.temporaries[call[1][0]] is owner]
        self.view_calls = [call for call in self.view_calls if self.temporaries[call[1][0]] is not owner]
        self.temporaries = {x: other for x, other in self.temporaries.items() if other is not owner}
        for name, args, options, views in calls:
            results = self._record(name, args, options)
            for view, result in zip(views, results if isinstance(results, tuple) else (results,), strict=True):
                self.values[view], self.aliases[view] = self.values[result], self.aliases[result]

    def _assign(self, name: str, args: Sequence[Any], options: dict[str, Any]) -> torch.Tensor | None:
        target: torch.Tensor = args[0]
        if target in self.temporaries:
            self._load_temporary(self.temporaries[target])
        if isinstance(self.value(target), View):
            raise write_to_capture(name)
        if name == "__setitem__":
            # An assignment drops the value's leading dimension if its size is 1.
            is_single = isinstance(args[2], torch.Tensor) and args[2].shape == (1,)
            value = self.placeholder(self.scalar(args[2])) if is_single else args[2]
            self._assign("copy", (self._record("__getitem__", args[:2], {}), value), {})
            return None
        result = self._record(name, args, options)
        if not is_castable(kind_of(result.dtype), kind_of(target.dtype)) or result.shape != target.shape:
            raise TraceError(f"cannot trace in-place `{name}` that changes a type or shape; write x = x + y instead")
        self.write(target, self._cast(result, target.dtype, False))
        return target

    def _record(self, name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
        p = self.builder
        if name in RULES or name in VECTOR_RULES:
            operands = [self.operand(x) for x in args]
            if options:
                options = {key: self.operand(x) for key, x in options.items()}
            if name in VECTOR_RULES:
                return self.placeholder(VECTOR_RULES[name](p, *operands, **options))
            if options or list in map(type, operands):
                return self.placeholder(lanewise(p, RULES[name], operands, options))
            return self.placeholder(RULES[name](p, *operands))
        if name in names.SUBSCRIPTS:
            items = names.SUBSCRIPTS[name](*args, **options)
            result = self._subscript(args[0], items)
            if not self.is_traced(items):  # an index tensor gives a copy
                self._note_views(name, args, options, result)
            return result
        if name == "unbind":
            rows = range(args[0].shape[names.unbind_dim(*args, **options)])
            self.reusable = False
            return tuple(self._record("select", (args[0], names.unbind_dim(*args, **options), n), {}) for n in rows)
        if name in names.CASTS:
            return self._cast(args[0], names.cast_dtype(name, args, options), names.requests_copy(args, options))
        if name in names.FILLS:
            value, dtype, shape = names.fill(name, args, options)
            if len(shape) > 1:
                raise untraceable(name)
            node = self.scalar(value, kind_of(dtype))
            return self.placeholder([node] * shape[0] if shape else node)
        raise untraceable(name)

    def _subscript(self, base: torch.Tensor, items: Sequence[Any]) -> torch.Tensor:
        for item in items:
            if isinstance(item, slice) and self.is_traced((item,)):
                raise TraceError("cannot trace a slice whose bounds depend on an index; load single elements instead")
        source, operands = self.value(base), [self.operand(item) for item in items]
        if isinstance(source, View) and len(items) == 1 and items[0] is None:
            source = self._elements(source)
        value = index(self.builder, source, operands)
        result = self.placeholder(value)
        if not isinstance(self.value(base), View):
            self.add_alias(result, base, operands)
        elif isinstance(value, View) and value.tensor is not source.tensor:
            self.reusable = False
            if source.tensor in self.temporaries:
                self.temporaries[value.tensor] = self.temporaries[source.tensor]
        return result

    def _cast(self, tensor: torch.Tensor, dtype: torch.dtype, copy: bool) -> torch.Tensor:
        if not self.is_traced((tensor,)) and (tensor.dim() > 0 or tensor in self.temporaries):
            self.reusable = False
            return tensor.to(self.device, dtype, copy=copy)
        if dtype == tensor.dtype and not copy:
            return tensor
        value, kind = self.value(tensor) if tensor.dim() > 0 else self.operand(tensor), kind_of(dtype)
        if not isinstance(value, View):
            return self.placeholder(lanewise(self.builder, TypedBuilder.cast, (value, kind), {}))
        result = self.placeholder(View(value.tensor, value.indices, (*value.casts, kind)))
        self.temporaries[result] = result
        return result

    def record(self, function: Callable[..., Any], inputs: Sequence[str]) -> Node:
        p = self.builder
        arguments = [self.quick_placeholder(p.emit(x, INT if x in "bhij" else p.input_kind)) for x in inputs]
        is_mask = inputs[0] == "b"
        self.differentiable = not is_mask and torch.is_grad_enabled()
        with self:
            result = function(*arguments)
        if result is None:
            raise TraceError("the traced function returned None; return its result")
        node = self.scalar(result, p.input_kind if isinstance(result, float) else None)
        if is_mask and node[1] != BOOL:
            raise TraceError("a mask must return a bool; return a comparison, such as i >= j or keep[j] != 0")
        return node


def active_recorder() -> Recorder | None:
    for mode in _get_current_function_mode_stack():
        if isinstance(mode, Recorder):
            return mode
    return None


def _length(name: str) -> torch.Tensor:
    recorder = active_recorder()
    if recorder is None:
        raise TraceError(f"{name}() has a value only inside a mask or score function that is being traced")
    return recorder.placeholder(recorder.builder.emit(name, INT))


def query_length() -> torch.Tensor:
    """Inside a mask or score function: the number of queries in the current sequence."""
    return _length("query_length")


def key_length() -> torch.Tensor:
    """Inside a mask or score function: the number of keys in the current sequence."""
    return _length("key_length")
