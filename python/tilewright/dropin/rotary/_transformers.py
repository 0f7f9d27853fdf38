"""Rotary with the arguments of transformers' `apply_rotary_pos_emb`."""

import torch
from torch import Tensor

from ..._rotary import FULL_TABLES, rotate


def apply_rotary_transformers(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Applies RoPE to q and k [..., D], with tables [..., W]. It is differentiable.

    Tables with an entry per column rotate the pairs (i, i + W/2) of the first W columns, and the rest pass through.
    GPT-OSS's tables have an entry per pair (W = D/2), and rotate the pairs (i, i + D/2).
    """
    flags, table_width = FULL_TABLES, cos.shape[-1]
    if table_width == q.shape[-1] // 2:
        if table_width % 2 or sin.shape != cos.shape:
            flags = 0
        elif not sin.is_cpu or torch.compiler.is_compiling() or torch._C._is_tracing():
            return _select_rotation_on_device(q, k, cos, sin, unsqueeze_dim)
        elif not _is_partial_rope(sin):
            flags = 0
    rotated_q, rotated_k = rotate(q, k, cos, sin, flags, unsqueeze_dim)
    return rotated_q, rotated_k


def _is_partial_rope(sin: Tensor) -> Tensor:
    """For W = D/2, only the values identify partial RoPE: its tables hold every angle twice, once in each half."""
    return torch.eq(*sin.chunk(2, -1)).all() & sin.any()


def _select_rotation_on_device(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int
) -> tuple[Tensor, Tensor]:
    """A branch on the tables' values would synchronize with a GPU, and a captured graph would not repeat it."""
    is_partial = _is_partial_rope(sin)
    partial_q, partial_k = rotate(q, k, cos, sin, FULL_TABLES, unsqueeze_dim)
    rotated_q, rotated_k = rotate(q, k, cos, sin, 0, unsqueeze_dim)
    return torch.where(is_partial, partial_q, rotated_q), torch.where(is_partial, partial_k, rotated_k)


apply_rotary_transformers.can_torch_compile = True  # type: ignore[attr-defined]
