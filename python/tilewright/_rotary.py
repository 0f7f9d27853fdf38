"""`rotary`."""

from typing import Any, overload

import torch
from torch import Tensor

from ._gradients import check_tensors, copy_out, differentiable, is_learning, mark_written
from ._native import ops

# Bits of the operators' `flags`.
INTERLEAVED, FULL_TABLES, INVERSE = 1, 2, 4

_forward = ops.rotary.default
_in_place = ops.rotary_in_place.default
_pairs = ops.rotate_pairs.default


def _table_gradients(x: Tensor, grad: Tensor, table: Tensor, flags: int) -> list[Tensor]:
    """Those of cos and sin. Few models learn their angles, so PyTorch does this."""
    width = table.shape[-1] * (1 if flags & FULL_TABLES else 2)
    dim, shape = (-1, (width // 2, 2)) if flags & INTERLEAVED else (-2, (2, width // 2))
    wide = torch.promote_types(x.dtype, torch.float32)
    (x1, x2), (g1, g2) = (t[..., :width].to(wide).unflatten(-1, shape).unbind(dim) for t in (x, grad))
    by_sin = (-x1 * g2, x2 * g1) if flags & INVERSE else (-g1 * x2, g2 * x1)
    joined = [
        torch.stack(p, dim).flatten(-2) if flags & FULL_TABLES else p[0] + p[1] for p in ((g1 * x1, g2 * x2), by_sin)
    ]
    return [each.sum_to_size(table.shape) for each in joined]


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, flags: int, axis: int | None
    ) -> tuple[Tensor, ...]:
        learns_tables = ctx.needs_input_grad[2] or ctx.needs_input_grad[3]
        ctx.save_for_backward(cos, sin, *((x, key) if learns_tables else ()))
        ctx.options = flags, axis
        return tuple(_forward(x, key, cos, sin, flags, axis))

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_key: Tensor | None = None) -> tuple[Tensor | None, ...]:
        cos, sin, *inputs = ctx.saved_tensors
        flags, axis = ctx.options
        gradients = rotate(grad, grad_key, cos, sin, flags ^ INVERSE, axis)
        tables: list[Tensor | None] = [None, None]
        if inputs:
            table = cos if axis is None else cos.unsqueeze(axis)
            pairs = zip(inputs, (grad, grad_key), strict=True)
            parts = [_table_gradients(x, g, table, flags) for x, g in pairs if g is not None]
            tables = [sum(each[1:], each[0]).reshape(cos.shape).to(cos.dtype) for each in zip(*parts, strict=True)]
        return gradients[0], None if grad_key is None else gradients[1], *tables, None, None


_differentiable = differentiable("rotary", lambda *arguments: list(_Rotary.apply(*arguments)))


def rotate(x: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, flags: int, axis: int | None) -> list[Tensor]:
    """The native operator, with gradients where they are wanted. The tables are unsqueezed at `axis`."""
    results: list[Tensor] = (_differentiable if is_learning(x, key, cos, sin) else _forward)(
        x, key, cos, sin, flags, axis
    )
    return results


def rotate_pairs(x1: Tensor, x2: Tensor, cos: Tensor, sin: Tensor, out1: Tensor, out2: Tensor, inverse: bool) -> None:
    """For pairs that lie in two tensors."""
    if not is_learning(x1, x2, cos, sin, out1, out2):
        _pairs(x1, x2, cos, sin, out1, out2, inverse)
        mark_written(out1, out2)
        return
    tables = [table.expand(x1.shape) for table in (cos, sin)]
    (both,) = rotate(torch.cat((x1, x2), -1), None, tables[0], tables[1], INVERSE if inverse else 0, None)
    copy_out("rotary", {"out1": out1, "out2": out2}, list(both.tensor_split(2, -1)))


@overload
def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = ...,
    full_tables: bool = ...,
    inverse: bool = ...,
    inplace: bool = ...,
) -> Tensor: ...


@overload
def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    key: Tensor,
    interleaved: bool = ...,
    full_tables: bool = ...,
    inverse: bool = ...,
    inplace: bool = ...,
) -> tuple[Tensor, Tensor]: ...


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    key: Tensor | None = None,
    interleaved: bool = False,
    full_tables: bool = False,
    inverse: bool = False,
    inplace: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Turns R pairs `(a, b)` of each row into `(a * cos - b * sin, a * sin + b * cos)`, in fp32.

    Args:
        x: [..., width]. The pairs are its first 2R columns; the rest pass through.
        cos, sin: [..., R], broadcast over the rows of x; in its dtype or in float32.
        key: a second tensor to turn in the same call, which then returns both. Its head count may differ.
        interleaved: pairs are columns (2n, 2n + 1), not (n, n + R).
        full_tables: the tables are [..., 2R], with an entry for each column, as transformers makes them.
        inverse: turn the other way.
        inplace: write the results over the inputs, and return those.
    """
    if not (isinstance(x, Tensor) and isinstance(cos, Tensor) and isinstance(sin, Tensor)) or not (
        key is None or isinstance(key, Tensor)
    ):
        check_tensors("rotary", {"x": x, "cos": cos, "sin": sin}, key=key)
    flags = (INTERLEAVED if interleaved else 0) | (FULL_TABLES if full_tables else 0) | (INVERSE if inverse else 0)
    if not inplace:
        results = rotate(x, key, cos, sin, flags, None)
        return results[0] if key is None else (results[0], results[1])
    if is_learning(x, key, cos, sin):
        # The tables' gradients need the inputs as they were.
        kept = is_learning(cos, sin)
        sources = x.clone() if kept else x, key.clone() if kept and key is not None else key
        copy_out("rotary", {"x": x} if key is None else {"x": x, "key": key}, rotate(*sources, cos, sin, flags, None))
    else:
        _in_place(x, key, cos, sin, flags, None)
        mark_written(x, key)
    return x if key is None else (x, key)
