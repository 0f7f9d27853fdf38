"""What all of FBGEMM's operators share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ..._gradients import is_recording
from ..._inference import refuse_backward, wanting_grad

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Each of the original's operators, and the arguments that it writes.
OPERATORS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {}
# The written arguments that receive a result. The others are caches, which must not retain an autograd graph.
_OUTPUT_NAMES = ("out", "output", "out_tokens", "Dst")


def _tensors(arguments: Any) -> list[Tensor]:
    flat = (x for argument in arguments for x in (argument if isinstance(argument, list | tuple) else (argument,)))
    return [x for x in flat if isinstance(x, Tensor)]


def _can_record_write(output: Tensor) -> bool:
    """Autograd forbids an in-place operation on a leaf that requires grad, and on its views."""
    base = output if output._base is None else output._base
    return output.is_floating_point() and not (base.is_leaf and base.requires_grad)


def inference(function: Callable[Arguments, Result], output_names: tuple[str, ...] = ()) -> Callable[Arguments, Result]:
    """It may be called with gradients enabled. A backward pass through a result or an output argument then raises."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Any:
        is_enabled = torch.is_grad_enabled() or is_recording()
        if not is_enabled or not (sources := wanting_grad(*_tensors([*arguments, *options.values()]))):
            return function(*arguments, **options)
        with torch.no_grad():
            results: Any = function(*arguments, **options)
        for name in output_names:
            output = signature.bind(*arguments, **options).arguments.get(name)
            if output is not None and _can_record_write(output):
                output.copy_(refuse_backward(function.__name__, (output.detach(),), sources)[0])
        if results is None:
            return None
        tied = refuse_backward(function.__name__, tuple(_tensors([results])), sources)
        return tied[0] if isinstance(results, Tensor) else type(results)(tied)

    return call


def operator(*written: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    def declare(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        call = inference(function, tuple(name for name in written if name in _OUTPUT_NAMES))
        OPERATORS[function.__name__] = call, written
        return call

    return declare


@functools.cache
def register(namespace: str = "fbgemm") -> torch.library.Library:
    """Defines the operators as `torch.ops.<namespace>.*`, for code that calls them so. The original must be absent."""
    if taken := [name for name in OPERATORS if hasattr(getattr(torch.ops, namespace), name)]:
        raise RuntimeError(f"register: torch.ops.{namespace}.{taken[0]} exists already")
    library = torch.library.Library(namespace, "FRAGMENT")
    for name, (function, written) in OPERATORS.items():
        library.define(torch.library.infer_schema(function, mutates_args=written, op_name=name))
        library.impl(name, function, "CompositeImplicitAutograd")
    return library


def into(operation: str, output: Tensor | None, result: Tensor) -> Tensor:
    if output is None:
        return result
    if (output.shape, output.dtype, output.device) != (result.shape, result.dtype, result.device):
        wanted, found = (f"{list(x.shape)} of {x.dtype} on {x.device}" for x in (result, output))
        raise ValueError(f"{operation}: output must be {wanted}, but is {found}")
    return output.copy_(result)


def shaped(name: str, scales: Tensor, *shape: int) -> Tensor:
    """The originals read scales flat, so any shape with the right number of elements will do."""
    count = 1
    for size in shape:
        count *= size
    if scales.numel() != count:
        raise ValueError(f"{name} must have {list(shape)} elements, but has shape {list(scales.shape)}")
    return scales if scales.shape == shape else scales.reshape(shape)


def leading_rows(count: int, live: Tensor) -> Tensor:
    """[..., count], true for each of the first `live` [...] rows."""
    return torch.arange(count, device=live.device) < live[..., None]
