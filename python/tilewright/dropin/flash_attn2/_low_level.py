"""The functions of FlashAttention's native module. They know nothing of autograd, and fill the outputs they are given.

`zero_tensors` changes nothing, because every element of every result is written.
"""

import torch
from torch import Tensor

from ._kvcache import flash_attn_with_kvcache
from ._passes import backward, forward
from ._translate import dense, packed, pattern, sequences, unpacked


def _check_output(name: str, given: Tensor | None, like: Tensor, size: int | None = None) -> None:
    """`copy_` would broadcast and convert."""
    shape = [*like.shape[:-1], like.shape[-1] if size is None else size]
    if given is not None and (list(given.shape) != shape or given.dtype != like.dtype or given.device != like.device):
        raise ValueError(
            f"flash_attn: {name} must be {like.dtype} {shape} on {like.device}, "
            f"not {given.dtype} {list(given.shape)} on {given.device}"
        )


def _into(given: Tensor | None, result: Tensor) -> Tensor:
    return result if given is None else given.copy_(result)


@torch.no_grad()
def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    return_softmax: bool = False,
    gen: torch.Generator | None = None,
) -> list[Tensor]:
    """Returns `[out, lse, S_dmask, rng_state]`."""
    qkv, window = (dense("q", q), dense("k", k), dense("v", v)), (window_size_left, window_size_right)
    _check_output("out", out, q, v.shape[-1])
    options = pattern(qkv[0], None, softmax_scale, is_causal, window, softcap, alibi_slopes)
    sizes = (q.shape[0], q.shape[1], k.shape[1]) if return_softmax else None
    result, *rest = forward(qkv, options, p_dropout, sizes, gen)
    return [_into(out, result.transpose(1, 2)), *rest]


@torch.no_grad()
def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    out: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    zero_tensors: bool = False,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    return_softmax: bool = False,
    gen: torch.Generator | None = None,
) -> list[Tensor]:
    """Returns `[out, lse, S_dmask, rng_state]`."""
    keys = packed if block_table is None else dense
    qkv, window = (packed("q", q), keys("k", k), keys("v", v)), (window_size_left, window_size_right)
    _check_output("out", out, q, v.shape[-1])
    options = pattern(qkv[0], cu_seqlens_q, softmax_scale, is_causal, window, softcap, alibi_slopes)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, block_table, seqused_k, leftpad_k))
    sizes = (cu_seqlens_q.shape[0] - 1, max_seqlen_q, max_seqlen_k) if return_softmax else None
    result, lse, *rest = forward(qkv, options, p_dropout, sizes, gen)
    return [_into(out, unpacked(result)), lse.squeeze(0), *rest]


@torch.no_grad()
def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    gen: torch.Generator | None = None,
    rng_state: Tensor | None = None,
) -> list[Tensor]:
    """Returns `[dq, dk, dv, softmax_d]`."""
    qkv, window = (dense("q", q), dense("k", k), dense("v", v)), (window_size_left, window_size_right)
    for name, given, like in (("dq", dq, q), ("dk", dk, k), ("dv", dv, v)):
        _check_output(name, given, like)
    options = pattern(qkv[0], None, softmax_scale, is_causal, window, softcap, alibi_slopes)
    *gradients, delta = backward(
        dense("dout", dout), qkv, dense("out", out), softmax_lse, options, p_dropout, deterministic, gen, rng_state
    )
    return [*[_into(given, x.transpose(1, 2)) for given, x in zip((dq, dk, dv), gradients, strict=True)], delta]


@torch.no_grad()
def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    zero_tensors: bool = False,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    gen: torch.Generator | None = None,
    rng_state: Tensor | None = None,
) -> list[Tensor]:
    """Returns `[dq, dk, dv, softmax_d]`."""
    qkv, window = (packed("q", q), packed("k", k), packed("v", v)), (window_size_left, window_size_right)
    for name, given, like in (("dq", dq, q), ("dk", dk, k), ("dv", dv, v)):
        _check_output(name, given, like)
    options = pattern(qkv[0], cu_seqlens_q, softmax_scale, is_causal, window, softcap, alibi_slopes)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k))
    lse = softmax_lse.unsqueeze(0)
    *gradients, delta = backward(
        packed("dout", dout), qkv, packed("out", out), lse, options, p_dropout, deterministic, gen, rng_state
    )
    return [*[_into(given, unpacked(x)) for given, x in zip((dq, dk, dv), gradients, strict=True)], delta.squeeze(0)]


@torch.no_grad()
def fwd_kvcache(
    q: Tensor,
    kcache: Tensor,
    vcache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    out: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    is_rotary_interleaved: bool = False,
    num_splits: int = 1,
) -> list[Tensor]:
    """Returns `[out, lse]`."""
    _check_output("out", out, q, vcache.shape[-1])
    result, lse = flash_attn_with_kvcache(
        *(q, kcache, vcache, k, v, rotary_cos, rotary_sin, seqlens_k, cache_batch_idx, leftpad_k, block_table),
        *(softmax_scale, is_causal, (window_size_left, window_size_right), softcap, is_rotary_interleaved),
        *(alibi_slopes, num_splits, True),
    )
    return [_into(out, result), lse]
