"""The `create_block_mask` rows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex

from ..flex import create_block_mask
from .rows import Case, Row, Setting, Target

LONGEST_FOR_PYTORCH = 16384
"""Its dense mask and the sums over it take 2.5 GiB here."""


def _case(documents: int, length: int, size: int, setting: Setting) -> Case:
    length //= setting.shrink
    ids = torch.arange(length, device=setting.device) * documents // length

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return i >= j if documents == 1 else (i >= j) & (ids[i] == ids[j])

    def counts(create: Callable[..., Any]) -> list[Tensor]:
        mask = create(mask_mod, None, None, length, length, setting.device, size)
        return [x.view(-1, 1).float() for x in (mask.kv_num_blocks, mask.full_kv_num_blocks)]

    def by_formula() -> list[Tensor]:
        first, last = ids[::size], ids[size - 1 :: size]
        touched, full = ((rows[:, None] == columns).tril(-1) for rows, columns in ((first, last), (last, first)))
        return [x.sum(1, keepdim=True).float() + diagonal for x, diagonal in ((touched & ~full, 1), (full, 0))]

    with_peer = setting.compiled_peers and length <= LONGEST_FOR_PYTORCH
    return Case(
        ours=partial(counts, create_block_mask),
        peers={"PyTorch": partial(counts, torch_flex.create_block_mask)} if with_peer else {},
        expected=by_formula,
    )


def _rows(*, on_gpu: bool) -> Iterator[Row]:
    for tokens, length, size, target in (
        ("16k", 1 << 14, 128, Target(speedup=500)),
        ("1M", 1 << 20, 1024, Target(seconds=1)),
    ):
        for name, documents in (("causal", 1), ("ten documents", 10)):
            yield Row(
                name=f"create_block_mask {name} {tokens}",
                shape=f"{tokens} tokens in blocks of {size}",
                build=partial(_case, documents, length, size),
                target=Target() if on_gpu else target,
                full_only=on_gpu or documents == 1,
            )


ROWS = {"cpu": tuple(_rows(on_gpu=False)), "cuda": tuple(_rows(on_gpu=True))}
