"""FlashAttention's formulas, on top of the plain reference."""

import math

import torch

import reference


def inputs(device, dtype=torch.float32, **sizes):
    """Random q, k and v as [B,S,H,D]."""
    return [x.transpose(1, 2).contiguous() for x in reference.inputs(device, dtype, **sizes)]


def attention(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0, alibi_slopes=None, kept=None):
    """(out, lse) for [B,S,H,D]."""
    shift = k.shape[1] - q.shape[1]
    left, right = window_size[0], 0 if causal else window_size[1]
    slopes = None if alibi_slopes is None else alibi_slopes.expand(q.shape[0], q.shape[2])

    def mask(b, h, i, j):
        return ((j >= i + shift - left) | (left < 0)) & ((j <= i + shift + right) | (right < 0))

    def score(s, b, h, i, j):
        s = softcap * torch.tanh(s / softcap) if softcap else s
        return s if slopes is None else s - slopes[b, h] * (i + shift - j).abs()

    qkv = (x.transpose(1, 2) for x in (q, k, v))
    out, lse, _ = reference.attention(*qkv, mask=mask, score=score, scale=softmax_scale, kept=kept)
    return out.transpose(1, 2), torch.where(lse == -math.inf, math.inf, lse)


def each_sequence(queries, keys, values, alibi_slopes=None, kept=None, **options):
    """Lists of (out [L,H,D], lse [H,L]) for lists of sequences."""
    outs, lses = [], []
    for b, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        slopes = alibi_slopes if alibi_slopes is None or alibi_slopes.dim() == 1 else alibi_slopes[b]
        factors = None if kept is None else kept[b, :, : len(q), : len(k)]
        out, lse = attention(q[None], k[None], v[None], alibi_slopes=slopes, kept=factors, **options)
        outs.append(out[0])
        lses.append(lse[0])
    return outs, lses


def varlen(q, k, v, cu_q, cu_k, **options):
    """(out [T,H,D], lse [H,T])."""
    parts = (x.split(cu.diff().tolist()) for x, cu in ((q, cu_q), (k, cu_k), (v, cu_k)))
    outs, lses = each_sequence(*parts, **options)
    return torch.cat(outs), torch.cat(lses, 1)


def gradients(function, tensors, grad):
    """The function's results, then the gradients of its first."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    out, lse, *_ = function(*leaves)
    return [out, lse, *torch.autograd.grad(out, leaves, grad.to(out.dtype))]


def assert_results(results, expected, tensors, grad=None):
    """Holds (out, lse), followed by the gradients if there is a `grad`, to the accuracy rule."""
    exact, plain = (
        expected(*x) if grad is None else gradients(expected, x, grad) for x in ([x.double() for x in tensors], tensors)
    )
    for n, triple in enumerate(zip(results, exact, plain, strict=True)):
        reference.assert_matches(*triple, factor=2 if n < 2 else 3, name=f"result {n}")


def option_sets(device, batch=2, heads=4):
    slopes = torch.rand(batch, heads, generator=torch.Generator().manual_seed(1)).to(device) / 4
    return {
        "plain": {},
        "causal": {"causal": True, "softmax_scale": 0.4},
        "window": {"window_size": (7, 3)},
        "left window": {"window_size": (5, -1), "softcap": 1.5},
        "right window": {"window_size": (-1, 0), "alibi_slopes": slopes[0]},
        "everything": {"causal": True, "window_size": (9, 4), "softcap": 2.0, "alibi_slopes": slopes},
    }


OPTION_NAMES = list(option_sets("cpu"))
