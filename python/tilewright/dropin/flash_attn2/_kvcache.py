"""`flash_attn_with_kvcache`."""

from typing import Any

import torch
from torch import Tensor

from ..._attention import attention
from ..._cache import append_cache
from ..._inference import refuse_backward, wanting_grad
from ._translate import dense, flash_lse, pattern


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to the caches in place, after `cache_seqlens`, and attends to all of it. No backward."""
    scale_tensor = softmax_scale if isinstance(softmax_scale, Tensor) else None
    sources = wanting_grad(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes, scale_tensor)
    if sources:
        q, k_cache, v_cache = q.detach(), k_cache.detach(), v_cache.detach()
        optional = k, v, rotary_cos, rotary_sin, alibi_slopes
        k, v, rotary_cos, rotary_sin, alibi_slopes = (None if x is None else x.detach() for x in optional)

    query, keys, values = dense("q", q), dense("k_cache", k_cache), dense("v_cache", v_cache)
    batch, rows, _, _ = q.shape
    options = pattern(query, None, softmax_scale, causal, window_size, softcap, alibi_slopes)
    scale, splits = None if options["scale"] is None else float(options["scale"]), max(0, int(num_splits))
    pages = block_table if cache_batch_idx is None else _as_page_table(cache_batch_idx, block_table)
    if pages is None and k_cache.shape[0] != batch:
        if k_cache.shape[0] < batch:
            raise ValueError(f"flash_attn: k_cache has batch {k_cache.shape[0]}, but q has {batch}")
        keys, values = keys[:batch], values[:batch]
    lengths = cache_seqlens
    if not (lengths is None or isinstance(lengths, Tensor)):
        lengths = torch.full((batch,), lengths, dtype=torch.int64, device=q.device)

    if k is not None and v is not None and lengths is not None:
        # Without a mask, all queries stand at the first new key's position.
        together = rotary_cos is not None and options["mask"] is None and rows > 1 and lengths.shape == (batch,)
        rotated = append_cache(
            keys,
            values,
            dense("k", k),
            dense("v", v),
            key_lengths=lengths,
            key_starts=cache_leftpad,
            page_table=pages,
            query=query,
            cos=rotary_cos,
            sin=rotary_sin,
            interleaved=rotary_interleaved and rotary_cos is not None,
            query_positions=lengths[:, None].expand(batch, rows) if together else None,
        )
        query, lengths = query if rotated is None else rotated, lengths + k.shape[1]
    elif k is not None or v is not None or rotary_cos is not None or rotary_sin is not None:
        raise ValueError("flash_attn: appending to the cache, with or without rotary, needs k, v and cache_seqlens")

    result = attention(
        query,
        keys,
        values,
        mask=options["mask"],
        score=options["score"],
        scale=scale,
        return_lse=return_softmax_lse,
        key_starts=cache_leftpad,
        key_lengths=lengths,
        page_table=pages,
        key_splits=splits,
    )
    results: tuple[Tensor, ...]
    results = (result[0].transpose(1, 2), flash_lse(result[1])) if return_softmax_lse else (result.transpose(1, 2),)
    if sources:
        results = refuse_backward("flash_attn_with_kvcache", results, sources)
    return results if return_softmax_lse else results[0]


def _as_page_table(cache_batch_idx: Tensor, block_table: Tensor | None) -> Tensor:
    if block_table is not None:
        raise ValueError("flash_attn: give cache_batch_idx or block_table, not both")
    if cache_batch_idx.dim() != 1:
        raise ValueError(f"flash_attn: cache_batch_idx must be [batch], not {list(cache_batch_idx.shape)}")
    return cache_batch_idx.unsqueeze(1)  # each row of a dense cache is one page
