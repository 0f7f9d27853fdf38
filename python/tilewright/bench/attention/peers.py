"""PyTorch's ways to compute attention under a pattern. Masks are prepared beforehand, in PyTorch's favour."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from ..rows import Setting
from .patterns import Pattern, is_causal

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

CUDNN, FLASH, FLEX = "SDPA cuDNN", "SDPA flash", "compiled flex"


def dense_mask(pattern: Pattern, length: int, device: torch.device) -> Tensor:
    """The visible pairs, [length, length]."""
    index = torch.arange(length, device=device)
    if pattern.mask_mod is None:
        return torch.ones(length, length, dtype=torch.bool, device=device)
    return pattern.mask_mod(None, None, index[:, None], index)


def peers(pattern: Pattern, query: Tensor, setting: Setting, *, backward: bool) -> dict[str, Attend]:
    found: dict[str, Attend] = {}
    if pattern.score_mod is None and query.dtype != torch.float32 and not query.is_cpu:
        found = forced_kernels(_sdpa(pattern, query), masked=pattern.mask_mod not in (None, is_causal))
    elif pattern.score_mod is None:
        found["SDPA"] = _sdpa(pattern, query)
        # Without bf16 instructions a CPU can be many times faster this way, conversions included.
        if query.dtype != torch.float32:
            found["SDPA via fp32"] = functools.partial(_in_fp32, found["SDPA"])
    # FlexAttention has no backward on a CPU.
    if setting.compiled_peers and not (backward and query.is_cpu):
        found[FLEX] = compiled_flex(pattern, query)
    return found


def plain(pattern: Pattern, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attention by its definition, in fp32, a head at a time to bound the memory."""
    index = torch.arange(query.shape[2], device=query.device)
    hidden = ~dense_mask(pattern, len(index), query.device)
    group = query.shape[1] // key.shape[1]

    def head(h: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        x = q @ k.mT * q.shape[-1] ** -0.5
        if pattern.score_mod:
            x = pattern.score_mod(x, None, h, index[:, None], index)
        return torch.softmax(x.masked_fill(hidden, -torch.inf), -1) @ v

    queries, keys, values = (x.float().unbind(1) for x in (query, key, value))
    # Otherwise autograd would keep every head's scores.
    attend = functools.partial(checkpoint, head, use_reentrant=False) if query.requires_grad else head
    numbers = torch.arange(len(queries), device=query.device)
    heads = [attend(numbers[h], q, keys[h // group], values[h // group]) for h, q in enumerate(queries)]
    return torch.stack(heads, 1).to(query.dtype)


def forced_kernels(attend: Attend, *, masked: bool = False) -> dict[str, Attend]:
    """`attend` with SDPA held to each of its fast GPU kernels for 16-bit inputs."""
    backends = {CUDNN: SDPBackend.CUDNN_ATTENTION} | ({} if masked else {FLASH: SDPBackend.FLASH_ATTENTION})
    return {name: functools.partial(_with_backend, backend, attend) for name, backend in backends.items()}


def _with_backend(backend: SDPBackend, attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return attend(query, key, value)


def _sdpa(pattern: Pattern, query: Tensor) -> Attend:
    causal = pattern.mask_mod is is_causal
    mask = dense_mask(pattern, query.shape[2], query.device) if pattern.mask_mod and not causal else None
    # The GPU's fused fp32 kernel takes no groups.
    return lambda q, k, v: scaled_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
    )


def _in_fp32(attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return attend(query.float(), key.float(), value.float()).to(query.dtype)


def compiled_flex(pattern: Pattern, query: Tensor) -> Attend:
    # Past its limit on recompilations, Dynamo would run the slow uncompiled form.
    torch.compiler.reset()
    # A backward pass that overwrites what was saved for it could not be repeated.
    torch._functorch.config.donated_buffer = False
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    length = query.shape[2]
    blocks = pattern.mask_mod and create_block_mask(pattern.mask_mod, None, None, length, length, query.device)
    return functools.partial(compiled, score_mod=pattern.score_mod, block_mask=blocks, enable_gqa=True)
