"""Values with dimensions: partly indexed captures, and short vectors, which are unrolled into scalars."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .elementwise import RULES, Rule
from .errors import TraceError
from .kinds import BOOL, DTYPES, FLOAT, INT, UINT8, Node, Operand, get_load_kind, get_result_kind, mark_broadcast
from .typed import TypedBuilder

MAX_LANES = 1024


class View(NamedTuple):
    """A captured tensor with an index for some of its dimensions, and None for those still open."""

    tensor: torch.Tensor
    indices: tuple[Operand, ...]
    casts: tuple[int, ...] = ()
    """The kinds to which each element is cast in turn, once it is loaded."""

    def get_dtype(self) -> torch.dtype:
        return DTYPES[self.casts[-1]] if self.casts else self.tensor.dtype

    def open_dims(self) -> list[int]:
        return [dim for dim, position in enumerate(self.indices) if position is None]


Value = Node | list[Node] | View


def whole(tensor: torch.Tensor) -> View:
    return View(tensor, (None,) * tensor.dim())


def lanewise(p: TypedBuilder, rule: Rule, operands: Sequence[Any], options: dict[str, Any]) -> Node | list[Node]:
    """Applies a rule for scalars to each lane of the vectors among its arguments."""
    sizes = {len(x) for x in (*operands, *options.values()) if isinstance(x, list)}
    if not sizes:
        return rule(p, *operands, **options)
    if len(sizes - {1}) > 1:
        raise TraceError(f"cannot combine vectors of sizes {sorted(sizes)}")
    return [
        rule(p, *[_lane(x, lane) for x in operands], **{name: _lane(x, lane) for name, x in options.items()})[:2]
        for lane in range(max(sizes))
    ]


def _lane(value: Any, lane: int) -> Any:
    return value[lane % len(value)] if isinstance(value, list) else mark_broadcast(value)


def read(p: TypedBuilder, view: View) -> Node | list[Node]:
    """Loads a view's elements."""
    tensor, indices, open_dims = view.tensor, list(view.indices), view.open_dims()
    if open_dims:
        sizes = [tensor.shape[dim] for dim in open_dims]
        if len(sizes) > 1 or not 0 < sizes[0] <= MAX_LANES or any(isinstance(x, list) for x in indices):
            raise TraceError(
                f"cannot compute with a tensor of shape {sizes}; "
                f"index it down to one element, as in t[i, j], or to a vector of 1 to {MAX_LANES}"
            )
        indices[open_dims[0]] = [p.literal(lane) for lane in range(sizes[0])]
    kind = get_load_kind(tensor.dtype)
    source = p.capture(tensor, kind, len(indices))
    value = lanewise(p, lambda p, *at: p.apply("load", kind, source, *at), indices, {})
    for cast_kind in view.casts:
        value = lanewise(p, TypedBuilder.cast, (value, cast_kind), {})
    return value


def index(p: TypedBuilder, base: Value, items: list[Any]) -> Value:
    """`base[items]`. Chained subscripts fold into one load."""
    if isinstance(base, View):
        return _index_view(p, base, items)
    items = [item for item in items if item is not Ellipsis]
    if not items:
        return base
    if len(items) == 1 and isinstance(base, list) and isinstance(items[0], (int, slice)):
        return base[items[0]]
    if len(items) == 1 and not isinstance(base, list) and items[0] is None:
        return [base]
    raise TraceError("cannot trace this subscript of a computed value; index the captured tensor first, then compute")


def _index_view(p: TypedBuilder, view: View, items: list[Any]) -> Value:
    tensor, indices, dims = view.tensor, list(view.indices), view.open_dims()
    for at, item in enumerate(items):
        if item is Ellipsis:
            items = [*items[:at], *[slice(None)] * (len(dims) - len(items) + 1), *items[at + 1 :]]
            break
    if len(items) > len(dims):
        raise TraceError(f"too many indices: {len(items)} for a tensor with {len(dims)} dimensions")
    for dim, item in zip(dims, items, strict=False):
        if not isinstance(item, slice):
            indices[dim] = _position(p, item)
        elif item.start is not None or item.stop is not None or item.step is not None:
            tensor = tensor[(*[slice(None)] * dim, item)]
    result = View(tensor, tuple(indices), view.casts)
    return result if result.open_dims() else read(p, result)


def _position(p: TypedBuilder, item: Any) -> Any:
    if isinstance(item, list):
        return [_position(p, lane) for lane in item]
    if item is None or not BOOL < get_result_kind((item,)) <= INT:
        raise TraceError("cannot index a tensor with a float, a bool or None; use an integer, as in t[i // 2]")
    return p.cast(item, INT)


def _reduction(reduce: Callable[[TypedBuilder, list[Node]], Node]) -> Callable[..., Value]:
    def rule(p: TypedBuilder, input: Node | list[Node], dim: int | None = None, keepdim: bool = False) -> Value:
        if dim not in (None, 0, -1):
            raise TraceError(f"cannot reduce a vector over dim={dim}; use dim=-1")
        total = reduce(p, _lanes(input))
        return [total] if keepdim and isinstance(input, list) else total

    return rule


def _lanes(value: Node | list[Node]) -> list[Node]:
    return value if isinstance(value, list) else [value]


def _fold(p: TypedBuilder, name: str, kind: int, lanes: list[Node]) -> Node:
    """Combines the lanes as `kind`, without narrowing."""
    total = p.cast(lanes[0], kind)
    for lane in lanes[1:]:
        total = p.apply(name, kind, total, p.cast(lane, kind))
    return total


def _sum(p: TypedBuilder, lanes: list[Node]) -> Node:
    kind = max(lanes[0][1], INT)
    return p.narrow(_fold(p, "add", kind, lanes), kind)


def _mean(p: TypedBuilder, lanes: list[Node]) -> Node:
    kind = lanes[0][1] if lanes[0][1] > INT else FLOAT
    return p.narrow(p.apply("div", kind, _fold(p, "add", kind, lanes), p.literal(len(lanes))), kind)


def _logical_reduction(name: str) -> Callable[..., Value]:
    return _reduction(lambda p, lanes: p.cast(_fold(p, name, BOOL, lanes), UINT8 if lanes[0][1] == UINT8 else BOOL))


def _extreme_reduction(name: str) -> Callable[..., Value]:
    return _reduction(lambda p, lanes: _fold(p, name, lanes[0][1], lanes))


def _dot(p: TypedBuilder, input: list[Node], other: list[Node]) -> Value:
    if not isinstance(input, list) or not isinstance(other, list) or len(input) != len(other):
        raise TraceError("cannot trace `dot` or `@` except on two vectors of one size; use * for single values")
    kind = get_result_kind((input[0], other[0]))
    products = [p.apply("mul", kind, p.cast(a, kind), p.cast(b, kind)) for a, b in zip(input, other, strict=True)]
    return p.narrow(_fold(p, "add", kind, products), kind)


def _extreme(name: str) -> Callable[..., Value]:
    def rule(p: TypedBuilder, input: Node | list[Node], other: Any = None) -> Value:
        if isinstance(other, int):
            raise TraceError(f"cannot trace `{name[:3]}` with a dim; use a{name[:3]}(dim), or clamp() with a number")
        return _extreme_reduction(name[:3])(p, input) if other is None else lanewise(p, RULES[name], (input, other), {})

    return rule


def _stack(p: TypedBuilder, tensors: list[Any], dim: int = 0) -> Value:
    if any(isinstance(lane, list) for lane in tensors):
        raise TraceError("cannot trace `stack` on a vector; work on one vector at a time")
    kind = get_result_kind(tensors)
    return [p.cast(lane, kind) for lane in tensors]


# Rules that take whole vectors.
VECTOR_RULES: dict[str, Callable[..., Value]] = {
    "sum": _reduction(_sum),
    "mean": _reduction(_mean),
    "any": _logical_reduction("or"),
    "all": _logical_reduction("and"),
    "amin": _extreme_reduction("min"),
    "amax": _extreme_reduction("max"),
    "min": _extreme("minimum"),
    "max": _extreme("maximum"),
    "dot": _dot,
    "inner": _dot,
    "matmul": _dot,
    "__matmul__": _dot,
    "stack": _stack,
}
