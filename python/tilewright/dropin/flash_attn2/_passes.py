"""The forward and backward passes behind every function but those with a cache. Tensors are [B,H,L,D] here."""

import torch
from torch import Tensor

from ..._arguments import OPTIONS, leading_arguments, precision_flags
from ..._attention import attention
from ..._native import DETERMINISTIC, ops
from ._translate import Options, as_number, engine_lse, flash_lse

_DMASK_ROUNDING = 128
_DMASK_KEYS_PER_PASS = 64


def draw_rng_state(query: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """FlashAttention's seed and offset. The engine's pattern follows from the seed alone."""
    return torch.randint(1 << 62, (2,), dtype=torch.int64, device=query.device, generator=generator)


def forward(
    qkv: tuple[Tensor, Tensor, Tensor],
    options: Options,
    dropout: float,
    dmask_sizes: tuple[int, int, int] | None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp, `S_dmask` if given its batch and two lengths, and the generator's state."""
    query, dropout = qkv[0], as_number(dropout)
    state = draw_rng_state(query, generator) if dropout else query.new_zeros(2, dtype=torch.int64)
    seed = state[:1] if dropout else None
    out, lse = attention(*qkv, return_lse=True, dropout=dropout, seed=seed, **options)
    dmask = query.new_empty(0) if seed is None or not dmask_sizes else _dropout_signs(query, dropout, seed, dmask_sizes)
    return out, flash_lse(lse), dmask, state


def _dropout_signs(query: Tensor, dropout: float, seed: Tensor, sizes: tuple[int, int, int]) -> Tensor:
    """Reads the pattern off the engine: with equal scores and one-hot values, an output is a weight."""
    (batch, rows, keys), heads, step = sizes, query.shape[1], _DMASK_KEYS_PER_PASS
    padded = [-(-length // _DMASK_ROUNDING) * _DMASK_ROUNDING for length in (rows, keys)]
    signs = query.new_zeros(batch, heads, *padded)
    zeros = torch.zeros(step, device=query.device)
    one_hot = torch.eye(step, device=query.device).repeat(padded[1] // step, 1)[None, None, :keys]
    for first in range(0, keys, step):
        weights = attention(
            zeros.expand(batch, heads, rows, step),
            zeros.expand_as(one_hot),
            one_hot,
            mask=lambda b, h, i, j, first=first: (j >= first) & (j < first + step),
            dropout=dropout,
            seed=seed,
        )
        signs[:, :, :rows, first : min(keys, first + step)] = torch.where(weights[..., : keys - first] > 0, 1, -1)
    return signs


def backward(
    grad: Tensor,
    qkv: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    lse: Tensor,
    options: Options,
    dropout: float,
    deterministic: bool,
    generator: torch.Generator | None,
    rng_state: Tensor | None,
) -> list[Tensor]:
    """The three gradients, and each row's sum of `grad * out`."""
    given = {"dropout": as_number(dropout), "key_splits": 0, **options}
    if dropout:
        if rng_state is None and generator is None:
            raise ValueError("flash_attn: dropout needs the forward pass's rng_state, or a gen in the state it had")
        given["seed"] = (draw_rng_state(grad, generator) if rng_state is None else rng_state)[:1]
    arguments = leading_arguments(*qkv, given["mask"], given["score"], given["scale"])
    flags = DETERMINISTIC if deterministic or torch.are_deterministic_algorithms_enabled() else 0
    flags |= precision_flags(qkv[0], None)
    trailing = [given.get(name) for name in OPTIONS]
    results: list[Tensor] = ops.attention_backward(grad, None, out, engine_lse(lse), [], *arguments, flags, *trailing)
    return results
