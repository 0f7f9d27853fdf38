"""Gradients of the matmul engine's operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._gradients import run_backward
from .._native import ops


class _Product(torch.autograd.Function):
    """`operator` gives a result and what to save for the backward operator, which has a bit per wanted gradient."""

    @staticmethod
    def forward(ctx: Any, name: str, operator: Callable[..., Sequence[Tensor]], *arguments: Any) -> Tensor:
        out, *kept = operator(*arguments)
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in arguments], *kept)
        ctx.constants = [None if isinstance(x, Tensor) else x for x in arguments]
        ctx.operation = name
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        arguments = [constant if x is None else x for constant, x in zip(ctx.constants, saved, strict=False)]
        wanted = sum(1 << at for at, need in enumerate(needed) if need)
        rows = grad_out if grad_out.stride(1) == 1 else grad_out.contiguous()
        operator = getattr(ops, f"{ctx.operation}_backward").default
        gradients = iter(run_backward(ctx.operation, operator, rows, *saved[len(arguments) :], wanted, *arguments))
        return None, None, *[next(gradients) if need else None for need in needed]


def apply_moe(*arguments: Any) -> Any:
    """The operator `moe`, with gradients."""
    return _Product.apply("moe", ops.moe_saving.default, *arguments)


def apply_grouped_linear(*arguments: Any) -> Any:
    """The operator `grouped_linear` without a gate, with gradients."""
    return _Product.apply("grouped_linear", lambda *inputs: [ops.grouped_linear.default(*inputs)], *arguments)
