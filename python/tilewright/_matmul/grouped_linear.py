"""A linear layer per expert."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _gated
from .._gradients import check_tensors, differentiable, is_learning
from .._native import ops
from .._quant.native import DTYPES
from .._quant.tensor import UNQUANTIZED, Quantized, split
from ..tracing import Gate, gate_arguments
from .arguments import CONCATENATED, INTERLEAVED, SINGLE, flags_of, operand
from .autograd import apply_grouped_linear
from .quantized import dequantize_operand, multiply_groups, weights_operand
from .routing import Groups, sort_by_expert

TOKEN, PAIR, SORTED = range(3)
_ROWS = {"token": TOKEN, "pair": PAIR, "sorted": SORTED}


def grouped_linear(
    x: Tensor,
    weight: Tensor | Quantized,
    experts: Tensor | Groups,
    *,
    bias: Tensor | None = None,
    expert_weights: Tensor | None = None,
    x_rows: str = "token",
    out_rows: str | None = None,
    gate: str | Gate | Callable[..., Any] | None = None,
    interleaved: bool = False,
    batch_invariant: bool = False,
    precision: str | None = None,
) -> Tensor:
    """`expert_weights * gate(x @ weight[e].T + bias[e])` for each pair of a token and one of its experts e.

    weight is [E, out, in], and may be a transposed view or quantised. `experts` is ids [T, K] or [P], or `Groups`.
    `x_rows` and `out_rows` say what those matrices have a row for: each "token", each "pair", or each pair "sorted" by
    expert. A token's row of the result is the sum of its pairs', and is the default with `expert_weights`; otherwise
    the default is "pair". A skipped pair gives zeros.
    """
    ids, (ends, order, top_k) = (None, experts) if isinstance(experts, Groups) else (experts, (None, None, 1))
    check_tensors(
        "grouped_linear",
        {"x": x, "weight": split(weight)[0], "experts": ends if ids is None else ids},
        bias=bias,
        expert_weights=expert_weights,
        order=order,
    )
    if out_rows is None:
        out_rows = "pair" if expert_weights is None else "token"
    for name, rows in (("x_rows", x_rows), ("out_rows", out_rows)):
        if rows not in _ROWS:
            raise ValueError(f"grouped_linear: {name} must be 'token', 'pair' or 'sorted', not {rows!r}")
    if gate is None and interleaved:
        raise ValueError("grouped_linear: interleaved needs a gate")
    x, (codes, format) = operand(x), split(weights_operand(weight))
    layout = SINGLE if gate is None else INTERLEAVED if interleaved else CONCATENATED
    function = ("", None) if gate is None else gate_arguments(gate, 2, x)
    routing = ids, ends, order, top_k, _ROWS[x_rows], _ROWS[out_rows]
    flags = flags_of("grouped_linear", x, batch_invariant, precision)
    arguments = x, codes, operand(bias), expert_weights, *routing, *function, layout, flags
    learning = is_learning(x, codes, bias, expert_weights, *format[:3])
    if isinstance(weight, Quantized):
        operator = _differentiable_quantized if learning else ops.quantized_grouped_linear.default
        out: Tensor = operator(*arguments, *format, *UNQUANTIZED, DTYPES[torch.bfloat16])
    else:
        out = (_differentiable if learning else ops.grouped_linear.default)(*arguments)
    return out


def _apply(x: Tensor, weight: Tensor, bias: Tensor | None, expert_weights: Tensor | None, *rest: Any) -> Any:
    ids, ends, order, top_k, _, out_rows, gate, gate_numbers, layout, flags = rest
    if layout == SINGLE:
        return apply_grouped_linear(x, weight, bias, expert_weights, *rest)
    # The gate's gradient needs its inputs in memory, so it runs apart.
    before = apply_grouped_linear(x, weight, bias, None, *rest[:5], PAIR, "", None, SINGLE, flags)
    packing = _gated.INTERLEAVED if layout == INTERLEAVED else _gated.HALVES
    groups = Groups(ends, order, top_k) if ids is None else sort_by_expert(ids, len(weight))
    return _arrange(
        _gated.apply_gate(before, None, gate, gate_numbers, packing, None), groups, expert_weights, out_rows
    )


def _apply_quantized(x: Tensor, codes: Tensor, *rest: Any) -> Any:
    return _apply(x, dequantize_operand("grouped_linear", codes, rest[12:18], x.dtype), *rest[:12])


_differentiable = differentiable("grouped_linear", _apply)
_differentiable_quantized = differentiable("quantized_grouped_linear", _apply_quantized)


def grouped_inference(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    experts: Tensor | Groups,
    *,
    bias: Tensor | None = None,
    expert_weights: Tensor | None = None,
    x_rows: str = "token",
    out_rows: str = "pair",
    gate: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """For drop-ins: without gradients, and x may be quantised too. The result is then of `dtype`."""
    routing = (None, *experts) if isinstance(experts, Groups) else (experts, None, None, 1)
    function = ("", None, SINGLE) if gate is None else (gate, None, CONCATENATED)
    flags = flags_of("grouped_linear", split(x)[0], False, None)
    operands = weights_operand(x), weights_operand(weight), operand(bias), expert_weights
    return multiply_groups(*operands, *routing, _ROWS[x_rows], _ROWS[out_rows], *function, flags, dtype=dtype)


def _arrange(pairs: Tensor, groups: Groups, weights: Tensor | None, out_rows: int) -> Tensor:
    """What the engine's epilogue does after the gate."""
    positions = torch.arange(len(pairs), device=pairs.device)
    order = positions if groups.order is None else groups.order.long()
    kept = torch.zeros_like(positions, dtype=torch.bool).scatter(0, order, positions < groups.ends[-1])
    if weights is not None:
        pairs = (pairs * weights.reshape(len(pairs), 1)).to(pairs.dtype)
    pairs = torch.where(kept[:, None], pairs, 0)
    if out_rows == TOKEN:
        return pairs.view(len(pairs) // groups.top_k, groups.top_k, pairs.shape[1]).sum(1)
    return pairs if out_rows == PAIR else pairs[order]


def weight_gradient(grad_out: Tensor, x: Tensor, groups: Groups, with_bias: bool = False) -> list[Tensor]:
    """Each expert's `grad_out.T @ x` over sorted rows, and if asked its sum of `grad_out`."""
    grad_out, x = operand(grad_out), operand(x)
    weight = x.new_empty(x.shape[-1]).expand(len(groups.ends), grad_out.shape[-1], -1)
    bias = x.new_empty(grad_out.shape[-1]).expand(len(groups.ends), -1) if with_bias else None
    rest = (
        None,
        None,
        groups.ends,
        None,
        1,
        SORTED,
        SORTED,
        "",
        None,
        SINGLE,
        flags_of("grouped_linear", x, False, None),
    )
    gradients: list[Tensor] = ops.grouped_linear_backward.default(grad_out, 0b110, x, weight, bias, *rest)
    return gradients
