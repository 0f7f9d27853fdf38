"""The steps of `parallel_linear` and of its backward pass."""

import torch
from torch import Tensor

from ...._gradients import copy_out
from ...._matmul.grouped_linear import weight_gradient
from ...._matmul.routing import Groups
from ..parallel_experts import parallel_linear


def scatter2scatter(
    X: Tensor,
    W: Tensor,
    sorted_expert_idxs: Tensor,
    sorted_scattered_idxs: Tensor,
    k: int,
    b: Tensor | None = None,
    x_grouped: bool = False,
    y_grouped: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    ends = torch.searchsorted(sorted_expert_idxs, torch.arange(len(W), device=W.device), right=True)
    result = parallel_linear(X, W, k, sorted_expert_idxs, sorted_scattered_idxs, ends, b, None, x_grouped, y_grouped)
    return copy_out("scatter2scatter", {"out": out}, [result])[0]


def group(
    A: Tensor, sorted_expert_idxs: Tensor, coeff: Tensor | None = None, fan_out: int = 1, out: Tensor | None = None
) -> Tensor:
    """Row r is `A[index // fan_out] * coeff[index]`, for the r-th index."""
    rows = A[sorted_expert_idxs // fan_out]
    if coeff is not None:
        rows = (rows * coeff[sorted_expert_idxs, None]).to(A.dtype)
    return copy_out("group", {"out": out}, [rows])[0]


def group_bwd_W(
    DY: Tensor, X: Tensor, expert_offsets: Tensor, E: int, has_bias: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the weights, [E, in, out], and of the biases, from grouped rows."""
    if len(expert_offsets) != E:
        raise ValueError(f"group_bwd_W: expert_offsets has {len(expert_offsets)} entries, but E is {E}")
    of_weights, *of_biases = weight_gradient(DY, X, Groups(expert_offsets), has_bias)
    return of_weights.mT, of_biases[0] if has_bias else None
