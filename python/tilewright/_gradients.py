"""What the operations share of autograd.

Native operators have no autograd kernel, which would slow every call. Each has a `differentiable_` twin that has one.
Compilers trace through a twin whose inputs require grad. Exported graphs hold the twin, which decides in each call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from ._native import NAMESPACE, ops

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_is_exporting, _get_tracing_state = torch.compiler.is_exporting, torch._C._get_tracing_state


def is_recording() -> bool:
    """Whether torch.export or torch.jit.trace is making a graph, whose later inputs may require grad."""
    return _is_exporting() or _get_tracing_state() is not None


def is_learning(*tensors: Tensor | None) -> bool:
    """Whether the call must go through autograd.

    Forward-mode tangents do not set requires_grad; autograd must see them in order to refuse them.
    """
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            return True
    return forward_ad._current_level >= 0 or is_recording()


def define_operator(
    schema: str,
    forward: Callable[..., Any],
    apply: Callable[..., Any] | None = None,
    fake: Callable[..., Any] | None = None,
) -> Any:
    """Defines an operator that runs `apply` if an input requires grad, and otherwise `forward`, or else `fake`."""
    name = _library.define(schema)
    operator = getattr(ops, name).default

    def dispatch_autograd(*arguments: Any) -> Any:
        needs_grad = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tree_leaves(arguments))
        if apply is not None and (needs_grad or forward_ad._current_level >= 0):
            return apply(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    _library.impl(name, dispatch_autograd, "Autograd")
    _library.impl(name, forward, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake or forward, lib=_library)
    return operator


def differentiable(
    name: str, apply: Callable[..., Any], forward: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Defines the twin of a native operator, and returns a function that calls it."""
    native = getattr(ops, name).default
    schema = f"differentiable_{name}({str(native._schema).partition('(')[2]}"
    operator = define_operator(schema, forward or (lambda *arguments: native(*arguments)), apply)

    def call(*arguments: Any) -> Any:
        return operator(*arguments) if torch.compiler.is_compiling() or is_recording() else apply(*arguments)

    return call


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, operator: Callable[..., list[Tensor]], *arguments: Any) -> tuple[Tensor, ...]:
        ctx.operation = name
        return tuple(operator(*arguments))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(f"{ctx.operation}: double backward is not supported")


def run_backward(name: str, operator: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
    """Calls a backward operator so that differentiating its results raises instead of giving zero."""
    return list(_Final.apply(name, operator, *arguments)) if torch.is_grad_enabled() else operator(*arguments)


def mark_written(*tensors: Tensor | None) -> None:
    """Tells autograd of a native operator's write, so that it notices if it had saved the old values."""
    if not torch.compiler.is_compiling():
        torch._C._increment_version([tensor for tensor in tensors if tensor is not None])


def copy_out(operation: str, outputs: dict[str, Tensor | None], results: list[Tensor]) -> list[Tensor]:
    """Puts results where the caller wants them, in a way that autograd can follow."""
    for (name, out), result in zip(outputs.items(), results, strict=True):
        if out is not None and (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
            wanted, found = [f"{list(x.shape)} of {x.dtype} on {x.device}" for x in (result, out)]
            raise ValueError(f"{operation}: {name} must be {wanted}, but is {found}")
    return [result if out is None else out.copy_(result) for out, result in zip(outputs.values(), results, strict=True)]


def check_tensors(operation: str, required: dict[str, Any], **optional: Any) -> None:
    for name, argument in (required | optional).items():
        if not isinstance(argument, Tensor) and (argument is not None or name in required):
            raise TypeError(f"{operation}: {name} must be a tensor, not {type(argument).__name__}")
