"""Recognises scalar arithmetic and plain loads, which are nearly all of a trace, in a third of the general time."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from .elementwise import RULES, Rule
from .kinds import BOOL, INT, Node, get_load_kind
from .names import identify
from .placeholders import Placeholders

_GETITEM = Tensor.__getitem__


@lru_cache(maxsize=512)
def _rule_for(func: Callable[..., Any]) -> Rule | None:
    name, in_place = identify(func, {})
    return None if in_place or func is Tensor.where else RULES.get(name)


def shortcut(trace: Placeholders, func: Callable[..., Any], args: Sequence[Any]) -> Node | None:
    """The call's node, or None, with nothing recorded, if it is anything less simple."""
    if func is _GETITEM:
        return _load(trace, args[0], args[1] if type(args[1]) is tuple else (args[1],))
    rule = _rule_for(func)
    if rule is None:
        return None
    operands, traced = [], False
    for argument in args:
        if type(argument) is Tensor:
            argument = trace.values.get(argument)
            if type(argument) is not tuple:
                return None
            traced = True
        elif type(argument) not in (int, float):
            return None
        operands.append(argument)
    try:
        return rule(trace.builder, *operands) if traced else None
    except TypeError:  # wrong arguments, which the general path reports
        return None


def _load(trace: Placeholders, tensor: Tensor, items: tuple[Any, ...]) -> Node | None:
    if tensor.is_meta or not 0 < len(items) == tensor.dim():
        return None
    indices: list[Any] = []
    for item in items:
        node: Any = trace.values.get(item) if type(item) is Tensor else None
        if type(node) is not tuple or not BOOL < node[1] <= INT:
            return None
        indices.append(node)
    if tensor in trace.values:  # a temporary that was updated in place
        return None
    kind = get_load_kind(tensor.dtype)
    return trace.builder.apply("load", kind, trace.builder.capture(tensor, kind, len(items)), *indices)
