"""The masks and score changes that the attention rows use, each stated for Tilewright and in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import masks, scores

WINDOW = 256
DOCUMENT_SHARES = (3, 21, 7, 12, 5, 16, 9, 2, 14, 11)
SOFT_CAP = 30.0


@dataclass(frozen=True)
class Pattern:
    mask: Callable[..., Tensor] | None = None
    score: Callable[..., Tensor] | None = None
    """What `tw.attention` is given."""
    mask_mod: Callable[..., Tensor] | None = None
    score_mod: Callable[..., Tensor] | None = None
    """The same, written independently, as FlexAttention takes it."""


def is_causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return i >= j


def full(length: int, heads: int, device: torch.device) -> Pattern:
    return Pattern()


def causal(length: int, heads: int, device: torch.device) -> Pattern:
    return Pattern(masks.causal, mask_mod=is_causal)


def window(length: int, heads: int, device: torch.device, size: int = WINDOW) -> Pattern:
    return Pattern(masks.sliding_window(size), mask_mod=lambda b, h, i, j: (i >= j) & (i - j < size))


def documents(length: int, heads: int, device: torch.device) -> Pattern:
    ends = torch.tensor(DOCUMENT_SHARES).cumsum(0) * length // sum(DOCUMENT_SHARES)
    ids = torch.bucketize(torch.arange(length), ends, right=True).to(device)
    return Pattern(masks.causal & masks.documents(ids), mask_mod=lambda b, h, i, j: (i >= j) & (ids[i] == ids[j]))


def alibi(length: int, heads: int, device: torch.device) -> Pattern:
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)
    return Pattern(masks.causal, scores.alibi(slopes), is_causal, lambda x, b, h, i, j: x + slopes[h] * (j - i))


def softcap(length: int, heads: int, device: torch.device) -> Pattern:
    def capped(x: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return SOFT_CAP * torch.tanh(x / SOFT_CAP)

    return Pattern(masks.causal, scores.softcap(SOFT_CAP), is_causal, capped)


def own_score(length: int, heads: int, device: torch.device) -> Pattern:
    def ten_operations(x: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        distance = (i - j).abs()
        penalty = distance * 0.002 * (h + 1)
        return torch.where(distance < 64, x * 1.25, x - penalty) + 0.5

    return Pattern(masks.causal, ten_operations, is_causal, ten_operations)
