"""`rms_norm`."""

from functools import partial
from typing import Any, overload

import torch
from torch import Tensor

from ._dtensor import is_dtensor, map_rows
from ._gradients import check_tensors, copy_out, differentiable, is_learning, mark_written, run_backward
from ._native import ops

_forward = ops.rms_norm.default
_with_extras = ops.rms_norm_with_extras.default
_into = ops.rms_norm_into.default
_backward = ops.rms_norm_backward.default


class _RmsNorm(torch.autograd.Function):
    """The backward pass finds each row's RMS again, which costs no memory traffic."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, eps: float, offset: bool, residual: Tensor | None, inverse: bool
    ) -> tuple[Tensor, ...]:
        results = _with_extras(x, weight, eps, offset, residual, inverse)
        ctx.save_for_backward(x if residual is None else results[1], weight)
        ctx.options = eps, offset
        ctx.has_residual = residual is not None
        ctx.set_materialize_grads(False)
        if inverse:
            ctx.mark_non_differentiable(results[-1])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_x = others[0] if ctx.has_residual else None
        grad_weight = None
        if grad_out is not None:
            wants_weight = ctx.needs_input_grad[1]
            arguments = (grad_out, grad_x, *ctx.saved_tensors, *ctx.options, wants_weight)
            gradients = run_backward("rms_norm", _backward, *arguments)
            grad_x, grad_weight = gradients[0], gradients[1] if wants_weight else None
        return grad_x, grad_weight, None, None, grad_x if ctx.has_residual else None, None


_differentiable = differentiable("rms_norm_with_extras", lambda *arguments: list(_RmsNorm.apply(*arguments)))


def norm_with_extras(
    x: Tensor, weight: Tensor | None, eps: float, unit_offset: bool, residual: Tensor | None, wants_inverse: bool
) -> list[Tensor]:
    """The output, the sum if there is a residual, and if wanted each row's inverse RMS, [..., 1]."""
    operator = _differentiable if is_learning(x, weight, residual) else _with_extras
    results: list[Tensor] = operator(x, weight, eps, unit_offset, residual, wants_inverse)
    return results


@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = ..., eps: float = ..., *, unit_offset: bool = ..., out: Tensor | None = ...
) -> Tensor: ...


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    residual: Tensor,
    unit_offset: bool = ...,
    out: Tensor | None = ...,
    residual_out: Tensor | None = ...,
) -> tuple[Tensor, Tensor]: ...


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    unit_offset: bool = False,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`x * rsqrt(mean(x * x) + eps) * weight` over the last dimension, in fp32, rounded once to the dtype of x.

    Args:
        x: [..., width].
        weight: [width], in any float dtype.
        eps: added to the mean square.
        residual: like x. The norm is then that of `x + residual`, and the result is `(normed, x + residual)`.
        unit_offset: the factor is `1 + weight`, as in Gemma.
        out, residual_out: where to put the results. Each may be x or the residual, but not overlap them otherwise.
    """
    plain = residual is out is residual_out is None
    if not (plain and isinstance(x, Tensor) and isinstance(x if weight is None else weight, Tensor)):
        check_tensors("rms_norm", {"x": x}, weight=weight, residual=residual, out=out, residual_out=residual_out)
    if type(eps) is not float and not isinstance(eps, (int, float, torch.SymFloat)):
        raise TypeError(f"rms_norm: eps must be a number, not {type(eps).__name__}")
    if type(x) is not Tensor and is_dtensor(x):
        if out is not None or residual_out is not None:
            raise ValueError("rms_norm: x is a DTensor, so out and residual_out must be None")
        normalize = partial(rms_norm, eps=eps, unit_offset=unit_offset)
        return map_rows("rms_norm", normalize, {"x": x, "residual": residual}, {"weight": weight})  # type: ignore[no-any-return]
    learning = is_learning(x, weight, residual, out, residual_out) if not plain else is_learning(x, weight)
    if plain and not learning:
        normed: Tensor = _forward(x, weight, eps, unit_offset)
        return normed
    if residual is None and residual_out is not None:
        raise ValueError("rms_norm: residual_out needs a residual")

    if out is residual_out is None:
        results = norm_with_extras(x, weight, eps, unit_offset, residual, False)
    elif learning:
        outputs = {"out": out} if residual is None else {"out": out, "residual_out": residual_out}
        results = copy_out("rms_norm", outputs, norm_with_extras(x, weight, eps, unit_offset, residual, False))
    else:
        results = [torch.empty_like(x) if out is None else out]
        if residual is not None:
            results.append(torch.empty_like(x) if residual_out is None else residual_out)
        _into(results[0], None if residual is None else results[1], x, weight, eps, unit_offset, residual)
        mark_written(*results)
    return results[0] if residual is None else (results[0], results[1])
