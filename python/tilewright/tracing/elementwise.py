"""PyTorch's element-wise operations as instructions. A rule's parameters are named as PyTorch names them."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .errors import TraceError
from .kinds import BFLOAT16, BOOL, DTYPES, FLOAT, FLOAT16, INT, Node, Operand, get_default_kind, get_result_kind
from .typed import TypedBuilder

Rule = Callable[..., Node]

_FLOAT_FUNCTIONS = (
    *("sqrt", "rsqrt", "reciprocal", "exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh", "erf"),
    *("sigmoid", "silu"),
)
# Powers that the kernels turn into multiplies or a square root.
_LITERAL_EXPONENTS = (2, 3, 4, 5, 6, 7, 8, 1, 0, -1, -2, 0.5, -0.5)


def _promote(input: Operand, other: Operand) -> int:
    """`get_result_kind`, with the common cases first."""
    if type(input) is tuple:
        kind: int = input[1]
        if (other[1] == kind) if type(other) is tuple else (type(other) is int and kind != BOOL):
            return kind
    return get_result_kind((input, other))


def _get_float_kind(kind: int) -> int:
    return kind if kind > INT else get_default_kind()


def _select(p: TypedBuilder, name: str, kind: int, *operands: Operand) -> Node:
    """An operation whose result needs no narrowing."""
    return p.apply(name, kind, *[p.cast(x, kind) for x in operands])


def _cast_exactly(p: TypedBuilder, kind: int, input: Operand, other: Operand) -> tuple[Node, Node]:
    """The operands of a discontinuous operation."""
    first, second = p.cast(input, kind), p.cast(other, kind)
    return (first, second) if kind <= INT else (p.get_exact(first), p.get_exact(second))


def _float_function(name: str) -> Rule:
    return lambda p, input: p.compute(name, _get_float_kind(input[1]), input)


def _composite(rule: Rule) -> Rule:
    """A function of several instructions, which PyTorch computes in float32 or float64 and rounds once."""

    def rounded_rule(p: TypedBuilder, input: Node, *args: Any, **options: Any) -> Node:
        kind = _get_float_kind(input[1])
        return p.narrow(rule(p, p.cast(p.cast(input, kind), max(kind, FLOAT)), *args, **options), kind)

    return rounded_rule


def _comparison(name: str) -> Rule:
    return lambda p, input, other: p.apply(name, BOOL, *_cast_exactly(p, _promote(input, other), input, other))


def _remainder(name: str) -> Rule:
    def rule(p: TypedBuilder, input: Operand, other: Operand) -> Node:
        kind = _promote(input, other)
        result = p.apply(name, kind, *_cast_exactly(p, kind, input, other))
        return p.narrow(result, kind) if kind > INT else result

    return rule


def _reflected(rule: Rule) -> Rule:
    return lambda p, input, other: rule(p, other, input)


def _logical(name: str) -> Rule:
    return lambda p, input, other: _select(p, name, BOOL, input, other)


def _rounding(name: str) -> Rule:
    return lambda p, input: p.apply(name, input[1], p.get_exact(input)) if input[1] > INT else input


def _bitwise(name: str, *, may_overflow: bool = False) -> Rule:
    def rule(p: TypedBuilder, input: Operand, other: Operand) -> Node:
        kind = _check_bitwise(name, _promote(input, other))
        result = p.apply(name, kind, p.cast(input, kind), p.cast(other, kind))
        return p.narrow(result, kind) if may_overflow else result

    return rule


def _check_bitwise(name: str, kind: int) -> int:
    if kind > INT:
        raise TraceError(f"cannot trace bitwise `{name}` on a float; bracket comparisons, as in (x > 0) & (i > j)")
    if kind == BOOL and name in ("shl", "shr"):
        raise TraceError("cannot trace a shift of one bool by another; cast either to an integer")
    return kind


def _minimum(p: TypedBuilder, input: Operand, other: Operand) -> Node:
    return _select(p, "min", _promote(input, other), input, other)


def _maximum(p: TypedBuilder, input: Operand, other: Operand) -> Node:
    return _select(p, "max", _promote(input, other), input, other)


def _add(p: TypedBuilder, input: Operand, other: Operand, *, alpha: Operand = None) -> Node:
    kind = _promote(input, other)
    return p.compute("add", kind, input, other if alpha is None else _select(p, "mul", kind, other, alpha))


def _sub(p: TypedBuilder, input: Operand, other: Operand, *, alpha: Operand = None) -> Node:
    kind = _promote(input, other)
    if kind == BOOL:
        raise TraceError("cannot trace `sub` on two bools; write a & ~b or a ^ b")
    return p.compute("sub", kind, input, other if alpha is None else _select(p, "mul", kind, other, alpha))


def _cast_factor(p: TypedBuilder, kind: int, other: Operand) -> Operand:
    """PyTorch multiplies and divides a 16-bit float by a Python number without rounding that number to 16 bits."""
    return (p.cast(other, FLOAT)[0], kind) if type(other) is not tuple and kind in (FLOAT16, BFLOAT16) else other


def _mul(p: TypedBuilder, input: Operand, other: Operand) -> Node:
    kind = _promote(input, other)
    return p.compute("mul", kind, input, _cast_factor(p, kind, other))


def _neg(p: TypedBuilder, input: Node) -> Node:
    if input[1] == BOOL:
        raise TraceError("cannot trace `neg` on a bool; write ~a")
    return _change_sign(p, "neg", input)


def _change_sign(p: TypedBuilder, name: str, input: Node) -> Node:
    """Only an integer can overflow."""
    return p.compute(name, input[1], input) if input[1] <= INT else p.apply(name, input[1], input)


def _sign(p: TypedBuilder, input: Node) -> Node:
    return input if input[1] == BOOL else p.apply("sign", input[1], p.get_exact(input))


def _div(p: TypedBuilder, input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode not in (None, "floor", "trunc"):
        raise TraceError(f"cannot trace `div` with rounding_mode={rounding_mode!r}; use None, 'floor' or 'trunc'")
    kind = _promote(input, other)
    if rounding_mode is None:
        kind = _get_float_kind(kind)
        return p.compute("div", kind, input, _cast_factor(p, kind, other))
    if rounding_mode == "trunc" and kind > INT and (kind >= FLOAT or type(other) is tuple):
        return p.apply("trunc", kind, p.get_exact(p.compute("div", kind, input, other)))
    kind = INT if kind == BOOL else kind
    return p.compute(f"{rounding_mode}_div", kind, *_cast_exactly(p, kind, input, _cast_factor(p, kind, other)))


def _reflected_div(p: TypedBuilder, input: Node, other: Operand) -> Node:
    """`other / input`, which PyTorch computes as a product."""
    return _mul(p, p.compute("reciprocal", _get_float_kind(input[1]), input), other)


def _pow(p: TypedBuilder, input: Operand, exponent: Operand) -> Node:
    kind = _promote(input, exponent)
    kind = INT if kind == BOOL else kind
    if type(exponent) is not tuple:
        for literal in _LITERAL_EXPONENTS:
            if exponent == literal:
                return p.compute("pow", kind, input, p.literal(literal, kind))
    return p.compute("pow", kind, input, exponent)


def _clamp(p: TypedBuilder, input: Operand, min: Operand = None, max: Operand = None) -> Node:
    kind = get_result_kind([x for x in (input, min, max) if x is not None])
    result = p.cast(input, kind)
    for name, bound in (("max", min), ("min", max)):
        if bound is not None:
            result = _select(p, name, kind, result, _saturate(bound, kind))
    return result


def _saturate(bound: Operand, kind: int) -> Operand:
    """A Python number beyond a narrow integer's range clamps nothing; other operations wrap it."""
    if type(bound) is tuple or not BOOL < kind < INT:
        return bound
    limits = torch.iinfo(DTYPES[kind])
    return min(max(bound, limits.min), limits.max)


def _where(p: TypedBuilder, condition: Operand, input: Operand, other: Operand) -> Node:
    kind = _promote(input, other)
    return p.apply("where", kind, p.cast(condition, BOOL), p.cast(input, kind), p.cast(other, kind))


def _fill(p: TypedBuilder, input: Node, value: Operand) -> Node:
    return p.cast(value, input[1])


def _compare_with_infinity(name: str) -> Rule:
    def rule(p: TypedBuilder, input: Node) -> Node:
        return p.apply(name, BOOL, p.apply("abs", input[1], p.get_exact(input)), p.literal(math.inf, FLOAT))

    return rule


def _gelu(p: TypedBuilder, input: Node, approximate: str = "none") -> Node:
    if approximate not in ("none", "tanh"):
        raise TraceError(f"cannot trace `gelu` with approximate={approximate!r}; use 'none' or 'tanh'")
    return p.compute("gelu" if approximate == "none" else "gelu_tanh", _get_float_kind(input[1]), input)


def _softplus(p: TypedBuilder, input: Node, beta: Operand = None, threshold: Operand = None) -> Node:
    kind = input[1]
    scaled = input if beta is None else _select(p, "mul", kind, input, beta)
    smooth = p.apply("softplus", kind, scaled)
    if threshold is not None:
        smooth = _where(p, p.apply("gt", BOOL, scaled, p.cast(threshold, kind)), scaled, smooth)
    return smooth if beta is None else _select(p, "div", kind, smooth, beta)


def _leaky_relu(p: TypedBuilder, input: Node, negative_slope: Operand = 0.01) -> Node:
    is_positive = p.apply("gt", BOOL, input, p.literal(0))
    return _where(p, is_positive, input, _select(p, "mul", input[1], input, negative_slope))


def _log10(p: TypedBuilder, input: Node) -> Node:
    return p.apply("div", input[1], p.apply("log", input[1], input), p.literal(math.log(10), input[1]))


_BINARY: dict[str, Rule] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "div": _div,
    "pow": _pow,
    "floordiv": lambda p, input, other: _div(p, input, other, rounding_mode="floor"),
    "mod": _remainder("mod"),
    "and": _bitwise("and"),
    "or": _bitwise("or"),
    "xor": _bitwise("xor"),
    "lshift": _bitwise("shl", may_overflow=True),
    "rshift": _bitwise("shr"),
    "truediv": _div,
}

RULES: dict[str, Rule] = {
    **_BINARY,
    **{f"r{name}": _reflected(rule) for name, rule in _BINARY.items()},
    "rmul": _mul,
    "rdiv": _reflected_div,
    "rtruediv": _reflected_div,
    **{name: _float_function(name) for name in _FLOAT_FUNCTIONS},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc", "round")},
    **{name: _comparison(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
    "logical_not": lambda p, input: _select(p, "not", BOOL, input),
    "invert": lambda p, input: p.compute("not", _check_bitwise("not", input[1]), input),
    "fmod": _remainder("fmod"),
    "neg": _neg,
    "abs": lambda p, input: _change_sign(p, "abs", input),
    "sign": _sign,
    "relu": lambda p, input: input if input[1] == BOOL else p.apply("relu", input[1], input),
    "minimum": _minimum,
    "maximum": _maximum,
    "clamp": _clamp,
    "clamp_min": lambda p, input, min: _clamp(p, input, min=min),
    "clamp_max": lambda p, input, max: _clamp(p, input, max=max),
    "where": _where,
    "masked_fill": lambda p, input, mask, value: _where(p, mask, p.cast(value, input[1]), input),
    "square": lambda p, input: p.compute("mul", INT if input[1] == BOOL else input[1], input, input),
    "log10": _composite(_log10),
    "isnan": lambda p, input: p.apply("ne", BOOL, *_cast_exactly(p, input[1], input, input)),
    "isinf": _compare_with_infinity("eq"),
    "isfinite": _compare_with_infinity("lt"),
    "gelu": _gelu,
    "softplus": _composite(_softplus),
    "leaky_relu": _composite(_leaky_relu),
    "log_sigmoid": lambda p, input: _neg(p, p.compute("softplus", _get_float_kind(input[1]), _neg(p, input))),
    "copy": lambda p, input, other, non_blocking=False: _fill(p, input, other),
    "fill": _fill,
    "zero": lambda p, input: _fill(p, input, False),
    "clone": lambda p, input: input,
}

_SYNONYMS = {
    "sub": ("subtract",),
    "mul": ("multiply",),
    "div": ("divide", "true_divide"),
    "floordiv": ("floor_divide",),
    "mod": ("remainder",),
    "and": ("bitwise_and",),
    "or": ("bitwise_or",),
    "xor": ("bitwise_xor",),
    "invert": ("bitwise_not",),
    "lshift": ("bitwise_left_shift",),
    "rshift": ("bitwise_right_shift",),
    "neg": ("negative",),
    "abs": ("absolute",),
    "sign": ("sgn",),
    "trunc": ("fix",),
    "clamp": ("clip",),
    "ne": ("not_equal",),
    "lt": ("less",),
    "le": ("less_equal",),
    "gt": ("greater",),
    "ge": ("greater_equal",),
    "sigmoid": ("special_expit",),
    "tanh": ("approx::tanh",),
    **{name: (f"special_{name}",) for name in ("erf", "exp2", "expm1", "log1p")},
}
RULES.update({synonym: RULES[name] for name, synonyms in _SYNONYMS.items() for synonym in synonyms})

# Operator methods such as __iadd__; every other in-place operation ends in one underscore.
IN_PLACE_OPERATORS = {f"__i{name}__": name for name in _BINARY}
RULES.update({f"__{name}__": rule for name, rule in RULES.items()})
