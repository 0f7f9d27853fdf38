"""The tensors that stand for a program's values while a function is traced.

They are plain tensors and not proxy objects, because Dynamo must follow the tracer under torch.compile. They live on
the meta device, so that one that escapes has no value to be read by mistake; but Dynamo, which reads `x.device` without
asking the recorder, gets them on the real device.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from .elementwise import RULES
from .errors import TraceError, untraceable
from .kinds import DTYPES, Node, get_result_kind
from .typed import TypedBuilder
from .vectors import Value, View, index, lanewise, read, whole

META = torch.device("meta")
_CPU = torch.device("cpu")
_PYTHON_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


class Placeholders:
    """`device` is the query's, if known, and is the one that the function sees."""

    def __init__(self, builder: TypedBuilder, device: torch.device | None) -> None:
        self.builder = builder
        self.device = _CPU if device is None else device
        self.home = self.device if torch.compiler.is_dynamo_compiling() else META
        self.prototypes: list[Any] = [None] * len(DTYPES)
        self.values: dict[torch.Tensor, Value] = {}
        # For each view of a computed value: its base, and a value whose nodes are (lane of the base,).
        self.aliases: dict[torch.Tensor, tuple[torch.Tensor, Any]] = {}
        # Each tensor that an in-place operation changed, its value before, and the operation's result.
        self.edits: list[tuple[torch.Tensor, Value, torch.Tensor]] = []
        # False once the program rests on a tensor's present contents or sizes.
        self.reusable = True

    def quick_placeholder(self, node: Node) -> torch.Tensor:
        """A quarter of the cost of `placeholder`, for use where the recorder is not listening."""
        prototype = self.prototypes[node[1]]
        if prototype is None:
            tensor = self.prototypes[node[1]] = self.placeholder(node)
        else:
            tensor = prototype.detach()
            self.values[tensor] = node
        return tensor

    def placeholder(self, value: Any) -> torch.Tensor:
        if type(value) is tuple:
            tensor = torch.empty((), dtype=DTYPES[value[1]], device=self.home)
        else:
            view = isinstance(value, View)
            shape = [value.tensor.shape[dim] for dim in value.open_dims()] if view else [len(value)]
            dtype = value.get_dtype() if view else DTYPES[value[0][1]]
            tensor = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=self.home)
        self.values[tensor] = value
        return tensor

    def operand(self, argument: Any) -> Any:
        """A tensor's node or nodes, a NumPy number as a Python one, and any other argument as it is."""
        if isinstance(argument, torch.Tensor):
            return self._elements(self.value(argument))
        if isinstance(argument, (tuple, list)):
            return [self.operand(x) for x in argument]
        if isinstance(argument, _PYTHON_NUMBERS) or not isinstance(argument, numbers.Real):
            return argument
        return int(argument) if isinstance(argument, numbers.Integral) else float(argument)

    def _elements(self, value: Value) -> Node | list[Node]:
        if not isinstance(value, View):
            return value
        self.reusable = self.reusable and not value.open_dims()
        return read(self.builder, value)

    def scalar(self, argument: Any, kind: int | None = None) -> Node:
        """The argument's single value, cast to `kind` if that is given."""
        value = self.operand(argument)
        if isinstance(value, list) and len(value) != 1:
            raise TraceError(f"expected one value, got {len(value)}; index the vector, or reduce it with sum or any")
        value = value[0] if isinstance(value, list) else value
        return self.builder.cast(value, get_result_kind((value,)) if kind is None else kind)

    def value(self, tensor: torch.Tensor) -> Any:
        if tensor in self.values or self._recover(tensor):
            return self.values[tensor]
        if tensor.is_meta and self.device != META:
            raise TraceError("cannot trace a tensor that is on the meta device, or that was kept from another trace")
        return whole(tensor)

    def get_alias(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """The entry of `aliases` for a computed value, which is its own base unless it is a view."""
        if tensor in self.aliases:
            return self.aliases[tensor]
        value = self.values[tensor]
        return tensor, [(lane,) for lane in range(len(value))] if isinstance(value, list) else (0,)

    def add_alias(self, view: torch.Tensor, source: torch.Tensor, items: list[Any]) -> None:
        """Notes that `view` is `source[items]`, so that each follows writes to the other."""
        base, lanes = self.get_alias(source)
        self.aliases[view] = base, index(self.builder, lanes, items)

    def write(self, target: torch.Tensor, result: torch.Tensor) -> None:
        """Gives `target`, its base and every view of that base the values that an in-place operation stores."""
        base, lanes = self.get_alias(target)
        nodes = list(_as_list(self.values[base]))
        for lane, node in zip(_as_list(lanes), _as_list(self.values[result]), strict=True):
            nodes[lane[0]] = node
        for tensor in [base, *[view for view in self.aliases if self.aliases[view][0] is base]]:
            lanes = self.get_alias(tensor)[1]
            self.edits.append((tensor, self.values[tensor], result))
            self.values[tensor] = [nodes[lane[0]] for lane in lanes] if isinstance(lanes, list) else nodes[lanes[0]]

    def _recover(self, tensor: torch.Tensor) -> bool:
        """Records the operations that made this tensor from a placeholder, if Dynamo hid any."""
        if not torch.compiler.is_dynamo_compiling():
            return False
        from .hidden import origin

        known = list(self.values)
        position, earlier, steps = origin(tensor, known, [result for _, _, result in self.edits])
        if position < 0:
            return False
        source = known[position]
        value = self.values[source]
        if not isinstance(value, View) and all(step == "pos" or step.isdigit() for step in steps):
            self.add_alias(tensor, source, [int(step) for step in steps if step.isdigit()])
        else:
            since = [before for target, before, _ in self.edits[earlier:] if target is source]
            value = since[0] if since else value
        for step in steps:
            if step.isdigit():
                value = index(self.builder, value, [int(step)])
            elif step == "abs":
                value = lanewise(self.builder, RULES[step], (self._elements(value),), {})
            elif step != "pos":
                raise untraceable(step)
        self.values[tensor] = value
        return True

    def is_traced(self, arguments: Sequence[Any]) -> bool:
        for x in arguments:
            if isinstance(x, torch.Tensor):
                if x in self.values or self._recover(x):
                    return True
            elif isinstance(x, slice):
                if self.is_traced((x.start, x.stop, x.step)):
                    return True
            elif isinstance(x, (tuple, list)) and self.is_traced(x):
                return True
        return False


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
