"""Experts in plain PyTorch, one at a time, and the harness that holds ours to them."""

import torch
import torch.nn.functional as F

import tilewright as tw
from reference import assert_matches


def clamped_swiglu(g, u, alpha=1.702, limit=7.0):
    g = g.clamp(max=limit)
    return g * torch.sigmoid(alpha * g) * (u.clamp(-limit, limit) + 1)


def swiglu(g, u):
    return F.silu(g) * u


def halves(x, interleaved):
    return (x[:, 0::2], x[:, 1::2]) if interleaved else x.chunk(2, -1)


def linear_by_pair(rows, weight, bias, ids):
    """A row per pair; zeros where its id is not an expert's."""
    out = rows.new_zeros(len(rows), weight.shape[1]) + 0 * (rows.sum() + weight.sum())
    for e in range(len(weight)):
        (chosen,) = torch.where(ids == e)
        out = out.index_copy(0, chosen, F.linear(rows[chosen], weight[e], None if bias is None else bias[e]))
    return out


def moe(x, w_up, w_down, weights, b_up=None, b_down=None, *, ids, gate=swiglu, interleaved=False, tokens=None):
    if tokens is None:
        tokens = torch.arange(len(x), device=x.device).repeat_interleave(ids.shape[1])
    before = linear_by_pair(x[tokens], w_up, b_up, ids.flatten())
    gated = gate(before) if w_up.shape[1] == w_down.shape[2] else gate(*halves(before, interleaved))
    results = linear_by_pair(gated, w_down, b_down, ids.flatten()) * weights.flatten()[:, None]
    return x.new_zeros(len(x), w_down.shape[1]).index_add(0, tokens, results.to(x.dtype))


def random_weights(device, dtype, experts, columns, depth, transposed=False):
    """Scaled so that results are near 1. If `transposed`, columns are consecutive in memory."""
    weights = (torch.randn(experts, columns, depth) / max(depth, 1) ** 0.5).to(device, dtype)
    return weights.mT.contiguous().mT if transposed else weights


def random_ids(device, tokens, experts, top_k, skew=0.0):
    return (torch.rand(tokens, experts) - skew * torch.arange(experts)).topk(top_k).indices.to(device)


def layer(device, dtype, *, T=37, H=48, inner=40, E=4, K=2, transposed=False, biased=False, gated=True, skew=0.0):
    """The ids, and the tensors that have gradients, in the order of `moe` above."""
    columns = inner * (2 if gated else 1)
    tensors = [
        torch.randn(T, H).to(device, dtype),
        random_weights(device, dtype, E, columns, H, transposed),
        random_weights(device, dtype, E, H, inner, transposed),
        (torch.rand(T, K) + 0.5).to(device, dtype),
    ]
    if biased:
        tensors += [torch.randn(E, size).to(device, dtype) for size in (columns, H)]
    return random_ids(device, T, E, K, skew), tensors


def check(ours, expected, tensors, backward=True):
    """Holds `ours(*tensors)`, and its gradients, to the accuracy rule. Gives them."""
    runs, cotangent = [], None
    for function, widen in ((ours, False), (expected, True), (expected, False)):
        leaves = [(x.double() if widen else x).detach().requires_grad_(backward) for x in tensors]
        out = function(*leaves)
        cotangent = torch.randn_like(out) if cotangent is None else cotangent
        gradients = torch.autograd.grad(out, leaves, cotangent.to(out.dtype, copy=True)) if backward else ()
        runs.append([out, *gradients])
    for at, results in enumerate(zip(*runs, strict=True)):
        assert_matches(*results, factor=3 if at else 2, name=f"gradient {at - 1}" if at else "out")
    return runs[0]


def check_moe(ids, tensors, *, same_gate=swiglu, backward=True, **options):
    def ours(x, w_up, w_down, weights, b_up=None, b_down=None):
        return tw.moe(x, w_up, w_down, ids, weights, b_up=b_up, b_down=b_down, **options)

    same = {"gate": same_gate, "interleaved": options.get("interleaved"), "tokens": options.get("token_ids")}
    return check(ours, lambda *given: moe(*given, ids=ids, **same), tensors, backward)


def prime_allocator(device, *like):
    """Leaves NaN in the memory that results of these sizes are likely to get."""
    for tensor in like:
        torch.full_like(tensor, torch.nan, device=device)
