"""`ring_attention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arguments import check_biases, leading_arguments, precision_flags
from .._gradients import check_tensors, is_learning
from .._native import DETERMINISTIC, RETURN_LSE, RETURN_RESIDUAL, ops
from ..tracing import Mask, Program, Score, program_of
from .layout import check_layout
from .passes import Kernel, RingAttention
from .plan import Plan


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: Any = None,
    *,
    mask: Callable[..., Any] | None = None,
    score: Callable[..., Any] | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    layout: str = "zigzag",
    return_lse: bool = False,
    deterministic: bool = False,
    precision: str | None = None,
) -> Any:
    """`attention` over a sequence that is spread over a `torch.distributed` group, by default all processes.

    Each process gives the queries, keys and values at its `ring_positions`, and gets its own queries' results. `mask`
    and `score` see positions in the whole sequence. Gradients of `sinks` and of the tensors that `score` reads cover
    this process's queries only, so sum them over the group like those of any shared parameter.
    """
    if torch.compiler.is_compiling():
        # What is sent depends on the mask's values, which no graph can hold.
        options = {"mask": mask, "score": score, "scale": scale, "sinks": sinks, "layout": layout}
        options |= {"return_lse": return_lse, "deterministic": deterministic, "precision": precision}
        return torch.compiler.disable(ring_attention)(query, key, value, group, **options)
    check_layout("ring_attention", layout)
    check_tensors("ring_attention", {"query": query, "key": key, "value": value}, sinks=sinks)
    query, key, value, *plain = leading_arguments(query, key, value, None, None, scale)
    flags = RETURN_LSE | RETURN_RESIDUAL | (DETERMINISTIC if deterministic else 0) | precision_flags(query, precision)
    # This checks the tensors before any is sent.
    ops.attention_explain(query, key, value, *plain, flags, sinks)
    if key.dtype is not query.dtype or value.dtype is not query.dtype:
        raise ValueError(f"ring_attention: key and value must be {query.dtype}, as query is")
    mask_program = Program("") if mask is None else program_of(mask, Mask, query)
    score_program = Program("") if score is None else program_of(score, Score, query)
    inputs = query, key, value, sinks, *score_program.captures, *mask_program.captures

    plan = Plan(query, key, value, group, layout, is_learning(*inputs))
    if isinstance(score, Score):
        whole = (query.new_empty(()).expand(*query.shape[:2], length, 1) for length in plan.lengths)
        check_biases(score, *whole)
    plan.look(mask_program, score_program, *query.shape[:2])
    dtype = query.dtype
    if score_program.captures and is_learning(*score_program.captures):
        # For such gradients a 16-bit kernel recomputes each row's sums, which it cannot do from a part of the row.
        dtype = torch.promote_types(dtype, torch.float32)
    out, lse = RingAttention.apply(plan, Kernel(scale, flags, dtype), *inputs)
    return (out, lse) if return_lse else out
