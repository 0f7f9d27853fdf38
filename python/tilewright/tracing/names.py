"""PyTorch's names and calling conventions for operations that are not arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .elementwise import IN_PLACE_OPERATORS

SIZES = frozenset({"shape", "size", "numel", "__len__"})
RANDOM = frozenset(
    {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "random", "uniform", "normal"}
    | {"bernoulli", "multinomial", "poisson", "exponential", "dropout", "rrelu", "gumbel_softmax"}
)
_PROPERTIES = frozenset(
    {"dtype", "device", "ndim", "dim", "layout", "requires_grad", "is_floating_point", "is_meta", "is_cuda", "is_cpu"}
    | {"__repr__", "__hash__", "_set_grad_enabled"}
)
SPECIAL = SIZES | RANDOM | _PROPERTIES

FILLS = frozenset({"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "new_tensor"})
FACTORIES = FILLS | {"tensor", "scalar_tensor", "empty", "zeros", "ones", "full", "arange", "linspace"}

_CAST_METHODS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
CASTS = frozenset({*_CAST_METHODS, "to", "type", "type_as", "as_tensor", "contiguous", "positive", "pos", "__pos__"})
_PYTHON_TYPES = ((bool, torch.bool), (int, torch.int64), (float, torch.float64), (complex, torch.complex128))

# The operations whose results may share their input's memory.
VIEWS = frozenset(
    {"__getitem__", "select", "unbind", "squeeze", "unsqueeze", "view", "view_as", "reshape", "reshape_as", "flatten"}
    | {"ravel", "unflatten", "expand", "expand_as", "broadcast_to", "narrow", "split", "tensor_split", "chunk", "t"}
    | {"T", "mT", "transpose", "permute", "movedim", "diagonal", "unfold", "as_strided", "detach", "data", "real"}
    | {"atleast_1d"}
)


def identify(func: Callable[..., Any], options: dict[str, Any]) -> tuple[str, bool]:
    """The name of an operation's out-of-place form, and whether this call is in place."""
    name = f"{func.__name__}"  # formatting gives Dynamo a constant string
    if name == "__get__":
        return func.__self__.__name__, False  # type: ignore[attr-defined]
    if isinstance(func, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        namespace, name = str(func).split(".")[:2]
        if namespace != "aten":
            return f"{namespace}::{name}", False
    if name[-1] != "_":
        return name, options.pop("inplace", False) if options else False
    if name[-2] != "_":
        return name[:-1], True
    return IN_PLACE_OPERATORS.get(name, name), name in IN_PLACE_OPERATORS or name == "__setitem__"


def is_float(result: Any) -> bool:
    return isinstance(result, torch.Tensor) and result.is_floating_point()


def holds_tensor(arguments: Sequence[Any]) -> bool:
    return any(isinstance(x, torch.Tensor) or (isinstance(x, (tuple, list)) and holds_tensor(x)) for x in arguments)


def _index_subscript(input: torch.Tensor, index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _select_subscript(input: torch.Tensor, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * range(input.dim())[dim], index)


def _squeeze_subscript(input: torch.Tensor, dim: int | None = None) -> tuple[Any, ...]:
    dims = range(input.dim())
    return tuple(0 if input.shape[n] == 1 and (dim is None or n == dims[dim]) else slice(None) for n in dims)


def _unsqueeze_subscript(input: torch.Tensor, dim: int) -> tuple[Any, ...]:
    return (None,)


# The views that are traced, each with a function of its arguments that gives the equivalent subscript.
SUBSCRIPTS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "__getitem__": _index_subscript,
    "select": _select_subscript,
    "squeeze": _squeeze_subscript,
    "unsqueeze": _unsqueeze_subscript,
}


def unbind_dim(input: torch.Tensor, dim: int = 0) -> int:
    return dim


def _find_dtype(arguments: Sequence[Any]) -> torch.dtype | None:
    for argument in arguments:
        if isinstance(argument, (torch.dtype, torch.Tensor)):
            return argument if isinstance(argument, torch.dtype) else argument.dtype
        for python_type, dtype in _PYTHON_TYPES:
            if argument is python_type:
                return dtype
    return None


def cast_dtype(name: str, args: Sequence[Any], options: dict[str, Any]) -> torch.dtype:
    dtype = _find_dtype((*args[1:], *options.values()))
    if dtype is None and name == "type":
        raise TypeError("it needs a torch.dtype")
    return dtype or _CAST_METHODS.get(name, args[0].dtype)


def requests_copy(args: Sequence[Any], options: dict[str, Any]) -> bool:
    """Whether a cast has `copy=True`, which follows `non_blocking` if both are positional."""
    flags = [x for x in args[1:] if isinstance(x, bool)]
    return bool(options.get("copy", len(flags) == 2 and flags[1]))


def fill(name: str, args: Sequence[Any], options: dict[str, Any]) -> tuple[Any, torch.dtype, Sequence[int]]:
    """The value, dtype and shape of a constant made from a traced value, such as `i.new_ones((), dtype=torch.bool)`."""
    dtype = _find_dtype((options.get("dtype"),)) or args[0].dtype
    if name == "new_tensor":
        return args[1], dtype, ()
    shape = args[0].shape if name.endswith("_like") else args[1] if len(args) > 1 else options["size"]
    value = options.get("fill_value", args[-1]) if "full" in name else "ones" in name
    return value, dtype, (shape,) if isinstance(shape, int) else shape
