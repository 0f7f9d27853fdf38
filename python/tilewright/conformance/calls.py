"""A case computed by Tilewright, and by plain PyTorch.

Both take the sequences end to end, as [1,H,tokens,E], and give the output and the log-sum-exp that way.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._attention import attention, explain
from .._cache import append_cache
from ..flex import AuxRequest, create_block_mask, flex_attention
from .cases import HEADS, Case

PAGE = 16
CACHE_SCALE = 0.25


def ours(
    case: Case, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
) -> tuple[Tensor, Tensor, str]:
    """Also names the kernel."""
    device, count = query.device, len(case.lengths)
    queries, keys = zip(*case.lengths, strict=True)
    mask, score = (feature.handle(device) if feature else None for feature in (case.mask, case.score))
    options: dict[str, Any] = {"mask": mask, "score": score, "sinks": sinks, "deterministic": case.deterministic}
    if case.layout == "packed":
        options.update(query_offsets=_offsets(queries, device), key_offsets=_offsets(keys, device))
    elif case.layout == "paged":
        key, value, cache = _paged(case, keys, key, value)
        options.update(cache, query_offsets=_offsets(queries, device))
    else:
        query, key, value = (x[0].unflatten(1, (count, -1)).transpose(0, 1) for x in (query, key, value))

    if case.layout == "flex" and mask:
        blocks = create_block_mask(mask, None, None, queries[0], keys[0], device)
        out, extra = flex_attention(query, key, value, score, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
        lse = extra.lse
    else:
        out, lse = attention(query, key, value, return_lse=True, **options)
    out, lse = (x.transpose(0, 1).flatten(1, 2)[None] for x in (out, lse))
    return out, lse, explain(query, key, value, return_lse=True, **options)["kernel"]


def _offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def _paged(case: Case, keys: Sequence[int], key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Appends to empty caches of shuffled pages, whose other slots hold NaN."""
    pages = len(keys) * math.ceil(max(keys) / PAGE)
    table = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).view(len(keys), -1)
    options = {"page_table": table.to(key.device)}
    if case.cache_dtype:
        options |= dict.fromkeys(("key_scale", "value_scale"), torch.tensor([CACHE_SCALE], device=key.device))
    pools = key.new_full((2, pages, PAGE, case.key_heads, case.size), math.nan).to(case.cache_dtype or case.dtype)
    key_cache, value_cache = pools.transpose(2, 3)
    offsets = _offsets(keys, key.device)
    lengths = offsets.diff()
    given: dict[str, Any] = {**options, "key_lengths": torch.zeros_like(lengths), "offsets": offsets}
    append_cache(key_cache, value_cache, key, value, **given)
    return key_cache, value_cache, {**options, "key_lengths": lengths}


def plain(case: Case, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """With products in the inputs' dtype, and the softmax in fp32 or wider."""
    queries, keys = zip(*case.lengths, strict=True)
    wide = torch.promote_types(query.dtype, torch.float32)
    if case.cache_dtype:
        key, value = ((x / CACHE_SCALE).to(case.cache_dtype).to(x.dtype) * CACHE_SCALE for x in (key, value))
    key, value = (x.repeat_interleave(HEADS // case.key_heads, 1) for x in (key, value))
    outs, lses = [], []
    for q, k, v in zip(query.split(queries, 2), key.split(keys, 2), value.split(keys, 2), strict=True):
        j = torch.arange(k.shape[2])
        p = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]
        x = (q @ k.mT).to(wide) * case.size**-0.5
        if case.score:
            x = case.score.plain(x, torch.arange(HEADS, dtype=wide)[:, None, None], p, j)
        if case.mask:
            x = x.masked_fill(~case.mask.plain(p, j), -math.inf)
        if sinks is not None:
            x = torch.cat([x, sinks.to(wide)[:, None, None].expand(*x.shape[:3], 1)], -1)
        outs.append(x.softmax(-1)[..., : len(j)].to(v.dtype) @ v)
        lses.append(x.logsumexp(-1))
    return torch.cat(outs, 2), torch.cat(lses, 2)
