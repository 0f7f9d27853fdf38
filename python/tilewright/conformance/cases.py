"""What is checked. A GPU compiles kernels for each case, so each covers several features at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from .. import masks, scores

HEADS = 4
WINDOW, DOCUMENT_LENGTH, SOFT_CAP = 70, 131, 2.0


@dataclass(frozen=True)
class Feature:
    """A mask or a score change, stated twice."""

    handle: Callable[[torch.device], Callable[..., Any]]
    """For Tilewright."""
    plain: Callable[..., Tensor]
    """On a grid: of (p, j) for a mask and (x, h, p, j) for a score, where p is a query's position among the keys."""


def _documents(device: torch.device) -> Callable[..., Any]:
    return masks.causal & masks.documents(torch.arange(1024, device=device) // DOCUMENT_LENGTH)


def _stripes(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (i >= j) & ((i - j < 100) | (j % 256 < 3))


def _wave(x: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return torch.where(i > j, x * 1.25, x) + torch.sin((j + h) / 8)


CAUSAL = Feature(lambda _: masks.causal, lambda p, j: j <= p)
SLIDING = Feature(lambda _: masks.sliding_window(WINDOW), lambda p, j: (j <= p) & (p - j < WINDOW))
DOCUMENTS = Feature(_documents, lambda p, j: (j <= p) & (p // DOCUMENT_LENGTH == j // DOCUMENT_LENGTH))
STRIPES = Feature(lambda _: _stripes, lambda p, j: _stripes(p, p, p, j))
ALIBI = Feature(lambda _: scores.alibi(HEADS), lambda x, h, p, j: x - (p - j).abs() / 4 ** (h + 1))
CAPPED = Feature(lambda _: scores.softcap(SOFT_CAP), lambda x, h, p, j: SOFT_CAP * torch.tanh(x / SOFT_CAP))
WAVE = Feature(lambda _: _wave, lambda x, h, p, j: _wave(x, h, h, p, j.to(x.dtype)))


@dataclass(frozen=True)
class Case:
    name: str
    dtype: torch.dtype
    size: int
    lengths: tuple[tuple[int, int], ...]
    """The queries and the keys of each sequence."""
    layout: Literal["dense", "flex", "packed", "paged"] = "dense"
    mask: Feature | None = None
    score: Feature | None = None
    key_heads: int = 2
    sinks: bool = False
    deterministic: bool = False
    cache_dtype: torch.dtype | None = None
    forward_only: bool = False

    @property
    def backward(self) -> bool:
        return not self.forward_only and self.layout != "paged"


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SQUARE = ((333, 333),) * 2
RAGGED = ((1, 1), (129, 257), (0, 5), (200, 200))
# A short sequence has a larger output, whose allowance would hide an error in a long one.
DECODING = ((1, 3001), (1, 1025), (1, 1600))

CASES = (
    Case("bf16 causal", BF16, 128, ((300, 420),) * 2, mask=CAUSAL),
    Case("fp16 unmasked, deterministic", FP16, 64, ((257, 129),), key_heads=HEADS, deterministic=True),
    Case("fp32 causal, sinks", FP32, 64, SQUARE, mask=CAUSAL, sinks=True),
    Case("bf16 window, ALiBi, one key head", BF16, 64, SQUARE, mask=SLIDING, score=ALIBI, key_heads=1),
    Case("fp16 documents, soft cap", FP16, 128, SQUARE[:1], mask=DOCUMENTS, score=CAPPED),
    Case("bf16 flex, own mask and score", BF16, 64, ((530, 530),), "flex", STRIPES, WAVE),
    Case("bf16 packed causal, head size 80", BF16, 80, RAGGED, "packed", CAUSAL),
    Case("bf16 head size 256", BF16, 256, ((150, 150),), mask=CAUSAL, forward_only=True),
    Case("fp16 head size 33", FP16, 33, ((65, 63),), forward_only=True),
    Case("fp16 dense decoding", FP16, 128, DECODING[:1], forward_only=True),
    Case("bf16 paged prefill", BF16, 128, RAGGED, "paged", CAUSAL),
    Case("bf16 paged decoding, sinks", BF16, 128, DECODING, "paged", sinks=True),
    Case("bf16 paged decoding, FP8 cache", BF16, 128, DECODING, "paged", cache_dtype=torch.float8_e4m3fn),
)
