"""For operations that have no backward pass, yet may be called with gradients enabled."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ._gradients import define_operator, is_recording


def _raise_gradient_error(name: str) -> NoReturn:
    raise RuntimeError(f"{name} has no backward pass")


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, results: tuple[Tensor, ...], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.operation = name
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        _raise_gradient_error(ctx.operation)


def _check_gradient(name: str, grad: Tensor) -> Tensor:
    """A compiled backward graph passes zeros for the outputs that the loss does not use."""
    if grad.float().any():
        _raise_gradient_error(name)
    return grad.new_zeros((), dtype=torch.float32)


_check_gradient_operator = define_operator(
    "check_zero_gradient(str name, Tensor grad) -> Tensor",
    _check_gradient,
    fake=lambda name, grad: grad.new_empty((), dtype=torch.float32),
)


class _TraceableNoBackward(torch.autograd.Function):
    """Compilers trace the backward pass ahead of time, so the error comes from an operator in it."""

    @staticmethod
    def forward(ctx: Any, name: str, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.operation, ctx.sources = name, [(x.shape, x.device, x.dtype) for x in sources]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        zero = _check_gradient_operator(ctx.operation, grad)
        return None, grad, *[zero.to(device, dtype).expand(shape) for shape, device, dtype in ctx.sources]


def _tie_to_sources(name: str, result: Tensor, sources: list[Tensor]) -> Any:
    sources = [x for x in sources if x.requires_grad]
    return _TraceableNoBackward.apply(name, result, *sources) if sources else result.clone()


_refuse_backward_operator = define_operator(
    "refuse_backward(str name, Tensor result, Tensor[] sources) -> Tensor",
    lambda name, result, sources: result.clone(),
    _tie_to_sources,
)


def wanting_grad(*arguments: Tensor | None) -> list[Tensor]:
    """Returns the arguments that need a gradient, or that may need one when a recorded graph runs."""
    if is_recording():
        return [x for x in arguments if x is not None and x.is_floating_point()]
    return [x for x in arguments if x is not None and x.requires_grad] if torch.is_grad_enabled() else []


def refuse_backward(name: str, results: tuple[Tensor, ...], sources: list[Tensor]) -> tuple[Tensor, ...]:
    """Ties results to their sources, so that a backward pass raises instead of losing a gradient."""
    if torch.compiler.is_compiling() or is_recording():
        return tuple(_refuse_backward_operator(name, x, sources) if x.is_floating_point() else x for x in results)
    tied: tuple[Tensor, ...] = _NoBackward.apply(name, results, *sources)
    return tied
