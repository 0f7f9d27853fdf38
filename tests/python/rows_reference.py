"""The row operations in plain PyTorch, and the harness that holds ours to the accuracy rule against them."""

import math

import torch
from torch.nn import functional

from reference import assert_matches

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
MARKER = 77.0


def _clamped_swiglu(g, u, alpha=1.702, limit=7.0):
    g = g.clamp(max=limit)
    return (u.clamp(-limit, limit) + 1) * (g * torch.sigmoid(g * alpha))


ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "identity": torch.clone,
}
GATES = {
    "swiglu": lambda g, u: functional.silu(g) * u,
    "geglu": lambda g, u: functional.gelu(g) * u,
    "geglu_tanh": lambda g, u: functional.gelu(g, approximate="tanh") * u,
    "reglu": lambda g, u: functional.relu(g) * u,
    "fatrelu": lambda g, u, threshold=0.0: functional.threshold(g, threshold, 0) * u,
    "clamped_swiglu": _clamped_swiglu,
}


def packed_swiglu(x):
    return GATES["swiglu"](*x.chunk(2, -1))


def rms_norm(x, weight=None, eps=1e-6, *, residual=None, unit_offset=False):
    total = x if residual is None else x + residual
    wide = total.to(torch.promote_types(x.dtype, torch.float32))
    normed = wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt()
    if weight is not None:
        normed = normed * (weight.to(wide.dtype) + unit_offset)
    return normed.to(x.dtype) if residual is None else (normed.to(x.dtype), total)


def rotary(x, cos, sin, *, key=None, interleaved=False, full_tables=False, inverse=False):
    """As a matrix per row, which shares no indexing with the kernels."""
    options = {"interleaved": interleaved, "full_tables": full_tables, "inverse": inverse}
    if key is not None:
        return rotary(x, cos, sin, **options), rotary(key, cos, sin, **options)
    pairs = cos.shape[-1] // (2 if full_tables else 1)
    column = torch.arange(2 * pairs, device=x.device)
    partner = column ^ 1 if interleaved else column.roll(pairs)
    entry = column if full_tables else (column // 2 if interleaved else column % max(pairs, 1))
    turned, cos, sin = x[..., column], cos[..., entry], sin[..., entry] * torch.where(partner < column, 1, -1)
    crossed = (turned * sin)[..., partner] if inverse else turned[..., partner] * sin
    return torch.cat([(turned * cos + crossed).to(x.dtype), x[..., 2 * pairs :]], -1)


def random(*shape, dtype=torch.float32, device="cpu", scale=1.0):
    return (torch.randn(shape) * scale).to(device, dtype)


def tables(*shape, dtype=torch.float32, device="cpu"):
    angles = torch.rand(shape) * 2 * math.pi
    return angles.cos().to(device, dtype), angles.sin().to(device, dtype)


def laid_out(tensor, strides, offset=0):
    """A copy with these strides, amid markers. Returns it and its storage."""
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    storage = tensor.new_full((offset + span + 65,), MARKER)
    view = storage.as_strided(tensor.shape, strides, offset)
    distinct = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)
    view[distinct] = tensor[distinct]
    return view, storage


def _listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def check(ours, expected, *tensors, learned=None, cotangent=torch.randn_like):
    """Compares results, and the gradients of the first `learned` tensors, with `expected` in fp64."""
    count = len(tensors) if learned is None else learned
    runs, cotangents = [], None
    before = [x.clone() for x in tensors]
    for function, widen in ((ours, False), (expected, True), (expected, False)):
        leaves = [(x.double() if widen else x).detach().requires_grad_(n < count) for n, x in enumerate(tensors)]
        results = _listed(function(*leaves))
        cotangents = cotangents or [cotangent(x) for x in results]
        kept = [x.clone() for x in cotangents]
        if count:
            given = [x.to(result.dtype) for x, result in zip(cotangents, results, strict=True)]
            results += torch.autograd.grad(results, leaves[:count], given)
        assert all(map(torch.equal, kept, cotangents)), "the backward pass changed its gradient"
        runs.append(results)
    assert all(map(torch.equal, before, tensors)), "an input changed"
    for at, (actual, exact, plain) in enumerate(zip(*runs, strict=True)):
        assert_matches(actual, exact, plain, factor=2 if at < len(cotangents) else 3, name=f"result {at}")
    with torch.no_grad():
        assert all(map(torch.equal, _listed(ours(*tensors)), runs[0])), "results depend on whether gradients are kept"
