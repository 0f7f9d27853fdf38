"""`gated` and `activation`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._gradients import check_tensors, copy_out, differentiable, is_learning, mark_written, run_backward
from ._native import ops
from .tracing import Gate, gate_arguments

# The operators' `packing`: where a gate's two inputs are.
APART, HALVES, SWAPPED_HALVES, INTERLEAVED = range(4)

_forward = ops.gated.default
_into = ops.gated_into.default
_backward = ops.gated_backward.default


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor | None, *options: Any) -> Any:
        ctx.save_for_backward(x, up)
        ctx.options = options
        return _forward(x, up, *options)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        gradients = run_backward("gated", _backward, grad_out, *ctx.saved_tensors, *ctx.options)
        return *gradients, *[None] * (5 - len(gradients))


_differentiable = differentiable("gated", _Gated.apply)


def apply_gate(
    x: Tensor, up: Tensor | None, text: str, numbers: tuple[float, ...] | None, packing: int, out: Tensor | None
) -> Tensor:
    """The native operators, with gradients where they are wanted."""
    if not isinstance(x, Tensor) or not isinstance(x if up is None else up, Tensor):
        check_tensors("gated" if packing or up is not None else "activation", {"x": x}, up=up)
    if out is None:
        result: Tensor = (_differentiable if is_learning(x, up) else _forward)(x, up, text, numbers, packing)
        return result
    operation = "gated" if packing or up is not None else "activation"
    if not isinstance(out, Tensor):
        check_tensors(operation, {"out": out})
    if is_learning(x, up, out):
        return copy_out(operation, {"out": out}, [_differentiable(x, up, text, numbers, packing)])[0]
    _into(out, x, up, text, numbers, packing)
    mark_written(out)
    return out


def gated(
    x: Tensor,
    up: Tensor | None = None,
    *,
    gate: str | Gate | Callable[..., Any] = "swiglu",
    interleaved: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`gate(g, u)` of each element, in one pass. The default is `silu(g) * u`.

    Args:
        x: g, or without `up` [..., 2 * width], whose first half is g and second half u.
        up: u, of the shape and dtype of x.
        gate: "swiglu", "geglu", "geglu_tanh", "reglu", one of `tilewright.gates`, or a function of (g, u).
        interleaved: x holds g in its even columns and u in its odd ones.
        out: where to put the result. It may be g or u, but not overlap them otherwise.
    """
    if up is None:
        packing = INTERLEAVED if interleaved else HALVES
    elif interleaved:
        raise ValueError("gated: interleaved means that x holds both inputs, so up must be None")
    else:
        packing = APART
    text, numbers = gate_arguments(gate, 2, x)
    return apply_gate(x, up, text, numbers, packing, out)


def activation(x: Tensor, function: str | Gate | Callable[..., Any], *, out: Tensor | None = None) -> Tensor:
    """`function(x)` of each element, in one pass.

    Args:
        x: any shape.
        function: "silu", "gelu", "gelu_tanh", "gelu_quick", "relu", "relu2", "sigmoid", or a function of one tensor.
        out: where to put the result. It may be x, but not overlap it otherwise.
    """
    text, numbers = gate_arguments(function, 1, x)
    return apply_gate(x, None, text, numbers, APART, out)
