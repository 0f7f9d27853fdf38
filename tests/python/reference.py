"""Attention in plain PyTorch, and the accuracy rule.

Mask and score functions run under `torch.vmap`, so nothing here depends on Tilewright's tracer or kernels.
"""

import math

import torch
from torch.overrides import TorchFunctionMode

import tilewright as tw

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]

# PyTorch's version decides which of these the native library's std::invalid_argument becomes.
INVALID = (ValueError, RuntimeError)

# Rounding errors allowed on top of plain PyTorch's error, in units of eps times the largest expected value. 16-bit
# results are rounded once; fp32 is its own accumulator; in fp64 plain PyTorch is the reference, so its error is zero.
_FLOOR = {torch.bfloat16: 1, torch.float16: 1, torch.float32: 4, torch.float64: 1024}


class _Gather(TorchFunctionMode):
    """Makes `t[i]` a gather, which vmap can batch, and widens captured floats before their gradients are summed."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.Tensor.__getitem__:
            return func(*args, **(kwargs or {}))
        tensor, items = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
        if tensor.is_floating_point():
            tensor = tensor.to(torch.get_default_dtype())
        gathered = [isinstance(item, torch.Tensor) for item in items]
        if not any(gathered):
            return tensor[items]
        tensor = tensor[tuple(slice(None) if flag else item for item, flag in zip(items, gathered, strict=True))]
        indices = [None if isinstance(item, slice) else item for item in items if not isinstance(item, int)]
        return torch.ops.aten.index.Tensor(tensor, indices)


def evaluate(function, shape, device, scores=None, first_batch=0):
    """A mask's values on a [B,H,L,S] grid or, given scores, a score function's."""
    leading = () if scores is None else (scores,)
    for axis in reversed(range(4)):
        function = torch.vmap(function, in_dims=(0,) * len(leading) + tuple(0 if n == axis else None for n in range(4)))
    b, h, i, j = (torch.arange(size, device=device) for size in shape)
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64 if scores is None else scores.dtype)
    try:
        with _Gather():
            return function(*leading, b + first_batch, h, i, j)
    finally:
        torch.set_default_dtype(before)


def attention(q, k, v, *, mask=None, score=None, scale=None, sinks=None, kept=None, first_batch=0):
    """(out, lse, max), with products in the inputs' dtype. `kept` multiplies the weights, as dropout does."""
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT).to(wide) * (q.shape[3] ** -0.5 if scale is None else scale)
    if scores.numel() > 0:
        visible = torch.tensor(True, device=q.device)
        if mask is not None:
            visible = evaluate(mask, scores.shape, q.device, first_batch=first_batch)
        if score is not None:
            scores = evaluate(score, scores.shape, q.device, torch.where(visible, scores, 0), first_batch).to(wide)
        scores = torch.where(visible, scores, -math.inf)
    extra = scores.new_full((*scores.shape[:3], 1), -math.inf)
    maximum = torch.cat([scores, extra], -1).detach().amax(-1)
    logits = torch.cat([scores, extra if sinks is None else sinks.to(wide)[:, None, None].expand_as(extra)], -1)
    empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    weights = logits.softmax(-1).masked_fill(empty, 0)[..., :-1]
    if kept is not None:
        weights = weights * kept.to(wide)
    return weights.to(v.dtype) @ v, logits.logsumexp(-1).masked_fill(empty[..., 0], -math.inf), maximum


def assert_matches(actual, exact, plain, *, factor=2, name="result"):
    """The error against fp64 is at most `factor` times plain PyTorch's (3 for gradients), plus a rounding floor."""
    assert actual.shape == exact.shape, f"{name}: shape {actual.shape}, expected {exact.shape}"
    assert actual.dtype == plain.dtype, f"{name}: dtype {actual.dtype}, expected {plain.dtype}"
    rounding = _FLOOR[actual.dtype] * torch.finfo(actual.dtype).eps
    actual, exact, plain = (x.detach().double() for x in (actual, exact, plain))
    assert not exact.isnan().any(), f"{name}: the reference has NaN"
    finite = exact.isfinite()
    assert torch.equal(actual[~finite], exact[~finite]), f"{name}: infinities differ"
    if finite.any():
        error, plain_error = ((x - exact)[finite].abs().max().item() for x in (actual, plain))
        allowed = factor * plain_error + rounding * exact[finite].abs().max().item()
        assert error <= allowed < math.inf, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def inputs(device, dtype=torch.float32, *, B=2, H=4, Hk=2, L=37, S=None, E=16, Ev=None):
    """Random query, key and value."""
    S = L if S is None else S
    shapes = (B, H, L, E), (B, Hk, S, E), (B, Hk, S, Ev or E)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def check(ours, expected, tensors, *, learned=(), backward=True):
    """Holds `ours(*tensors)` to the accuracy rule, given `expected(*tensors)`. Both return (out, lse, max).

    Gradients flow from out and lse to the tensors, and to the captured tensors in `learned`.
    """
    runs = []
    cotangents = None
    for function, widen in ((ours, False), (expected, True), (expected, False)):
        leaves = [(x.double() if widen else x).detach().requires_grad_(backward) for x in tensors]
        with torch.set_grad_enabled(backward):
            results = list(function(*leaves))
        if backward:
            cotangents = cotangents or [torch.randn_like(x) for x in results[:2]]
            copies = [x.to(result.dtype, copy=True) for x, result in zip(cotangents, results, strict=False)]
            sources = [*leaves, *learned]
            # A score that ignores its input leaves the reference's lse without a graph.
            outputs = [x if x.requires_grad else x.clone().requires_grad_() for x in results[:2]]
            results += torch.autograd.grad(outputs, sources, copies, materialize_grads=True)
        runs.append(results)
    names = ["out", "lse", "max", *[f"gradient {n}" for n in range(len(tensors) + len(learned))]]
    for at, (actual, exact, plain) in enumerate(zip(*runs, strict=True)):
        assert_matches(actual, exact, plain, factor=2 if at < 3 else 3, name=names[at])
    return runs[0]


def check_attention(q, k, v, *, mask=None, score=None, same_mask=None, same_score=None, sinks=None, **options):
    """Checks `tw.attention` on dense inputs, forward and backward.

    `same_mask` and `same_score` are the reference's own statements of `mask` and `score`, needed for handles.
    """
    harness = {name: options.pop(name) for name in ("learned", "backward") if name in options}
    theirs = {"mask": same_mask or mask, "score": same_score or score, "scale": options.get("scale")}
    assert not any(isinstance(x, (tw.Mask, tw.Score)) for x in theirs.values())
    options.update(mask=mask, score=score, return_lse=True, return_max=True)
    return check(
        lambda q, k, v, sinks=None: tw.attention(q, k, v, sinks=sinks, **options),
        lambda q, k, v, sinks=None: attention(q, k, v, sinks=sinks, **theirs),
        [q, k, v] if sinks is None else [q, k, v, sinks],
        **harness,
    )


def causal(L, S):
    """The causal mask aligned to the bottom right."""
    return lambda b, h, i, j: j <= i + (S - L)
