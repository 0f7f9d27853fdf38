"""The decoding rows: one query per sequence against a long cache, where reading memory is the limit."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .._attention import attention
from .attention.cases import forward
from .attention.peers import CUDNN, Attend, forced_kernels
from .rows import READ, Case, Row, Setting, Target

HEADS, KEY_HEADS, SIZE, PAGE = 32, 8, 128, 16
FP8 = torch.float8_e4m3fn
LAYOUT_NAMES = {"dense": "dense", "paged": "paged", "vllm": "paged vllm", "fp8": "paged fp8"}


def inputs(batch: int, keys: int, setting: Setting, key_heads: int = KEY_HEADS) -> list[Tensor]:
    """A query, and dense keys and values of whole pages."""
    length = -(-keys // setting.shrink**2 // PAGE) * PAGE
    shapes = (batch, key_heads * HEADS // KEY_HEADS, 1, SIZE), *[(batch, key_heads, length, SIZE)] * 2
    return [torch.randn(shape, dtype=torch.bfloat16, device=setting.device) for shape in shapes]


def paged(key: Tensor, value: Tensor, layout: str) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The same keys and values in shuffled pages, stored as FlashAttention or as vLLM stores them."""
    batch, heads, length, size = key.shape
    table = torch.randperm(batch * length // PAGE, device=key.device)
    keys, values = (x.transpose(1, 2).reshape(-1, PAGE, heads, size)[table.argsort()] for x in (key, value))
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    if layout == "vllm":
        keys = keys.unflatten(3, (-1, 16 // key.itemsize)).transpose(2, 3).contiguous().transpose(2, 3)
        values = values.mT.contiguous().mT
    lengths = torch.full((batch,), length, dtype=torch.int32, device=key.device)
    return keys, values, {"page_table": table.view(batch, -1).int(), "key_lengths": lengths}


def folded_sdpa(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The query heads that share a key head become its rows, so that each key is read once."""
    rows = query.view(query.shape[0], key.shape[1], -1, query.shape[3])
    return scaled_dot_product_attention(rows, key, value).reshape(query.shape)


def _case(batch: int, keys: int, layout: str, setting: Setting) -> Case:
    """The peers always get dense bf16 keys."""
    q, k, v = inputs(batch, keys, setting)
    if layout == "fp8":
        k, v = (x.to(FP8).to(x.dtype) for x in (k, v))
    key, value, options = (k, v, {}) if layout == "dense" else paged(k, v, layout)
    if layout == "fp8":
        key, value, one = key.to(FP8), value.to(FP8), torch.ones(1, device=setting.device)
        options |= {"key_scale": one, "value_scale": one}
    grouped = partial(scaled_dot_product_attention, enable_gqa=True)
    peers: dict[str, Attend] = {"SDPA": grouped} if q.is_cpu else forced_kernels(grouped)
    peers["SDPA folded"] = folded_sdpa
    return Case(
        ours=lambda: [attention(q, key, value, **options)],
        peers={name: forward(attend, (q, k, v)) for name, attend in peers.items()},
        work=key.nbytes + value.nbytes,
        limit=READ,
    )


def _row(batch: int, keys: int, layout: str, target: Target, *, full_only: bool) -> Row:
    name, shape = f"decoding bf16 {LAYOUT_NAMES[layout]} {batch}x{keys}", f"bf16 {HEADS}/{KEY_HEADS} heads of {SIZE}"
    return Row(name, shape, partial(_case, batch, keys, layout), target, full_only=full_only)


def _cpu_rows() -> Iterator[Row]:
    for batch, keys, in_short_run in ((8, 4096, "dense"), (1, 16384, "paged")):
        for layout in ("dense", "paged", "vllm"):
            yield _row(batch, keys, layout, Target(share_of_limit=0.8), full_only=layout != in_short_run)


def _gpu_rows() -> Iterator[Row]:
    for batch, keys, speedup in ((32, 8192, 1), (1, 32768, 1.15)):
        for layout in LAYOUT_NAMES:
            target = Target(speedup=1.7 if layout == "fp8" else speedup, over=CUDNN)
            yield _row(batch, keys, layout, target, full_only=layout == "vllm")


ROWS = {"cpu": tuple(_cpu_rows()), "cuda": tuple(_gpu_rows())}
