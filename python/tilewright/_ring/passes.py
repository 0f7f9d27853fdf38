"""The forward and backward passes round the ring."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._native import DETERMINISTIC, ops
from .layout import Chunk
from .plan import Piece, Plan
from .traffic import Blocks, Transfer, circulate, send_back


class Kernel(NamedTuple):
    """What every piece's call shares."""

    scale: float | None
    flags: int
    dtype: torch.dtype

    def arguments(self, piece: Piece, query: Tensor, blocks: Blocks, sinks: Tensor | None) -> tuple[Any, ...]:
        _, *parameters = piece.mask.joined("", piece.score)
        programs = piece.mask.text, piece.score.text, *parameters
        tensors = (x.to(self.dtype) for x in (piece.queries.of(query), *blocks[piece.keys]))
        return *tensors, *programs, self.scale, self.flags, sinks if piece.home else None


def _wide_zeros(like: Tensor, *shape: int) -> Tensor:
    dtype = torch.promote_types(like.dtype, torch.float32)
    return like.new_zeros(shape, dtype=dtype) if shape else torch.zeros_like(like, dtype=dtype)


class _Softmax:
    """Merges the results over disjoint keys. The log-sum-exp is `high + low`, which stays exact for huge scores."""

    def __init__(self, query: Tensor, value: Tensor) -> None:
        batch, heads, length, _ = query.shape
        # As `attention` does, so that a model's next transpose is free.
        if query.stride(1) < query.stride(2):
            self.out = _wide_zeros(query, batch, length, heads, value.shape[3]).transpose(1, 2)
        else:
            self.out = _wide_zeros(query, batch, heads, length, value.shape[3])
        self.high = self.out.new_full((batch, heads, length), torch.finfo(self.out.dtype).min)
        self.low = torch.full_like(self.high, -math.inf)

    def add(self, rows: Chunk, out: Tensor, lse: Tensor, residual: Tensor) -> None:
        high, low = rows.of(self.high), rows.of(self.low)
        highest = torch.maximum(high, lse)
        share = lse - highest + residual
        low.copy_(torch.logaddexp(high - highest + low, share))
        high.copy_(highest)
        rows.of(self.out).lerp_(out.to(self.out.dtype), (share - low).exp_().nan_to_num_(0)[..., None])

    def lse(self) -> tuple[Tensor, Tensor]:
        """Rounded, and what the rounding took."""
        lse = self.high + self.low
        return lse, (self.high - lse + self.low).nan_to_num_(0, 0, 0)


class RingAttention(torch.autograd.Function):
    """Saves only this process's own tensors. `captures` are the score's, then the mask's."""

    @staticmethod
    def forward(
        ctx: Any, plan: Plan, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, sinks: Any, *captures: Tensor
    ) -> tuple[Tensor, Tensor]:
        softmax = _Softmax(query, value)
        for step, blocks in enumerate(circulate(plan, key, value)):
            for piece in plan.pieces(step):
                softmax.add(piece.queries, *ops.attention.default(*kernel.arguments(piece, query, blocks, sinks)))
        out, (lse, residual) = softmax.out.to(kernel.dtype), softmax.lse()
        # Saving the captures makes autograd notice an edit of them.
        ctx.save_for_backward(out, lse, residual, query, key, value, sinks, *captures)
        ctx.plan, ctx.kernel = plan, kernel
        return out.to(query.dtype), lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, residual, *inputs = ctx.saved_tensors
        query, key, value, sinks = inputs[:4]
        plan, kernel, needed = ctx.plan, ctx.kernel, ctx.needs_input_grad[2:]
        if torch.are_deterministic_algorithms_enabled():
            kernel = kernel._replace(flags=kernel.flags | DETERMINISTIC)
        grad_out = grad_out.to(kernel.dtype)
        if grad_out.stride(3) != 1 or 0 in grad_out.stride():
            grad_out = grad_out.contiguous()
        learned = [n for n in range(len(plan.score.captures)) if needed[4 + n]]
        places = [0, 1, 2, *[3] * (sinks is not None), *[4 + n for n in learned]]
        totals = {at: _wide_zeros(inputs[at]) for at in places}

        def run(piece: Piece, blocks: Blocks) -> tuple[Tensor, Tensor]:
            """With the whole row's output and log-sum-exp, the kernel gives this piece's terms of each gradient."""
            rows, wanted = piece.queries, [len(piece.mask.captures) + n for n in learned]
            saved = map(rows.of, (grad_out, grad_lse, out, lse))
            dq, dk, dv, _delta, *rest = ops.attention_backward.default(
                *saved, wanted, *kernel.arguments(piece, query, blocks, sinks), lse_residual=rows.of(residual)
            )
            rows.of(totals[0]).add_(dq)
            for at, term in zip(places[len(places) - len(rest) :], rest, strict=True):
                totals[at] += term
            return dk, dv

        def collect(terms: Blocks) -> None:
            for chunk, (dk, dv) in terms.items():
                chunk.of(totals[1]).add_(dk)
                chunk.of(totals[2]).add_(dv)

        returning: Transfer | None = None
        for step, blocks in enumerate(circulate(plan, key, value)):
            terms: Blocks = {}
            for piece in plan.pieces(step):
                dk, dv = run(piece, blocks)
                earlier = terms.get(piece.keys)
                terms[piece.keys] = (dk, dv) if earlier is None else (dk.add_(earlier[0]), dv.add_(earlier[1]))
            if returning is not None:
                collect(returning.wait())
            if step == 0:
                collect(terms)
            else:
                returning = send_back(plan, step, terms, key, value)
        if returning is not None:
            collect(returning.wait())
        gradients = [totals[at].to(x.dtype) if needed[at] and at in totals else None for at, x in enumerate(inputs)]
        return None, None, *gradients
