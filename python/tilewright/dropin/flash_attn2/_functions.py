"""The six differentiable functions. Each returns the output, or `(output, lse, S_dmask)` with `return_attn_probs`."""

from typing import Any

from torch import Tensor

from ..._attention import attention
from ._passes import forward
from ._translate import as_number, dense, packed, parts, pattern, sequences, unpacked


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `q` [B,Sq,Hq,D] and `k`, `v` [B,Sk,Hk,D]. Masks align to the bottom right."""
    qkv = dense("q", q), dense("k", k), dense("v", v)
    options = pattern(qkv[0], None, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["deterministic"] = deterministic
    if not return_attn_probs:
        return attention(*qkv, dropout=as_number(dropout_p), **options).transpose(1, 2)
    out, lse, dmask, _ = forward(qkv, options, dropout_p, (q.shape[0], q.shape[1], k.shape[1]))
    return out.transpose(1, 2), lse, dmask


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `kv` [B,Sk,2,Hk,D]."""
    k, v = parts("kv", kv, 5, 2)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `qkv` [B,S,3,H,D]."""
    q, k, v = parts("qkv", qkv, 5, 3)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on packed `q` [Tq,Hq,D] and `k`, `v` [Tk,Hk,D], or [blocks,page,Hk,D] with a `block_table`."""
    keys = packed if block_table is None else dense
    qkv = packed("q", q), keys("k", k), keys("v", v)
    options = pattern(qkv[0], cu_seqlens_q, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, block_table), deterministic=deterministic)
    if not return_attn_probs:
        return unpacked(attention(*qkv, dropout=as_number(dropout_p), **options))
    out, lse, dmask, _ = forward(qkv, options, dropout_p, (cu_seqlens_q.shape[0] - 1, max_seqlen_q, max_seqlen_k))
    return unpacked(out), lse.squeeze(0), dmask


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `kv` [Tk,2,Hk,D]."""
    k, v = parts("kv", kv, 4, 2)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `qkv` [T,3,H,D]."""
    q, k, v = parts("qkv", qkv, 4, 3)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)
