"""Common score changes. Query `i` stands at position `p = i + key_length - query_length`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._builtin import broadcast_load, check_tensor, checked_int, position
from .tracing import Score
from .tracing.templates import instantiate

__all__ = ["alibi", "bias", "chain", "softcap"]


def _unchanged(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return score


def _distance(score: Tensor, i: Tensor, j: Tensor) -> Tensor:
    # On a GPU, the magnitude of a float costs no instruction.
    return (position(i) - j).type_as(score).abs()


def _alibi(slopes: Tensor, score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return score - broadcast_load(slopes, b, h).type_as(score) * _distance(score, i, j)


def _standard_alibi(power_of_two: int, score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    # Heads past the largest power of two take the slopes halfway between the others'.
    rank = torch.where(h < power_of_two, h + 1, (h - power_of_two).type_as(score) + 0.5)
    return score - torch.exp2(rank * -8 / power_of_two) * _distance(score, i, j)


def _softcap(cap: float, score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    # The kernel takes the reciprocal once. Taken in Python, it would make Torch 2.10 recompile for each cap.
    limit = score.new_full((), cap)
    return torch.tanh(score * limit.reciprocal()) * limit


def _bias(tensor: Tensor, score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return score + broadcast_load(tensor, b, h, i, j).type_as(score)


def alibi(slopes: Tensor | int) -> Score:
    """Subtracts `slope * |p - j|`. `slopes` is [H] or [B,H], or the number of heads for the standard slopes."""
    if isinstance(slopes, Tensor):
        check_tensor("alibi: slopes", slopes, "[H] or [B,H]", (1, 2), floating=True)
        return instantiate(Score, _alibi, slopes)
    heads = checked_int("alibi: the head count", slopes, 1)
    power_of_two = 1
    while 2 * power_of_two <= heads:
        power_of_two *= 2
    return instantiate(Score, _standard_alibi, power_of_two)


def softcap(cap: float) -> Score:
    """`cap * tanh(score / cap)`."""
    if isinstance(cap, bool) or not isinstance(cap, (int, float)):
        raise TypeError(f"softcap: cap must be a number, not {type(cap).__name__}")
    if not 0 < cap < math.inf:
        raise ValueError(f"softcap: cap must be positive and finite, not {cap}")
    return instantiate(Score, _softcap, cap)


def bias(tensor: Tensor) -> Score:
    """Adds a tensor that broadcasts to [B,H,L,S]."""
    check_tensor("bias: tensor", tensor, "broadcastable to [B,H,L,S]", (0, 1, 2, 3, 4), floating=True)
    score = instantiate(Score, _bias, tensor)
    score.biases = (tensor,)
    return score


def chain(*scores: Callable[..., Any]) -> Score:
    """Applies score changes in turn, first to last."""
    result: Score = Score.of(scores[0]) if scores else instantiate(Score, _unchanged)
    for score in scores[1:]:
        result = result.then(score)
    return result
