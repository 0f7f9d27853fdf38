"""The rows that compare each attention drop-in with the `tw.attention` call that does the same work."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .. import attention, masks
from ..dropin import flash_attn2, paged_attention
from ..flex import create_block_mask, flex_attention
from . import decoding
from .attention.cases import Shape
from .rows import Call, Case, Row, Setting, Target

LARGE, TINY = Shape("bf16", 1, 16, 4, 2048, 128, transposed=True), Shape("bf16", 1, 2, 2, 16, 32, transposed=True)
LARGE_ON_GPU = Shape("bf16", 2, 32, 8, 8192, 128, transposed=True)
TINY_BURST = 200


def _prefill(bind: Callable[..., Call], large: bool, setting: Setting) -> Case:
    on_cpu = setting.device.type == "cpu"
    q, k, v = ((LARGE if on_cpu else LARGE_ON_GPU) if large else TINY).inputs(setting)
    # SDPA is quick and lean in fp32 on a CPU, and in bf16 on a GPU.
    dtype = torch.float32 if on_cpu else q.dtype
    return Case(
        ours=bind(q, k, v),
        baseline=lambda: [attention(q, k, v, mask=masks.causal)],
        expected=lambda: [
            scaled_dot_product_attention(q.to(dtype), k.to(dtype), v.to(dtype), is_causal=True, enable_gqa=True)
        ],
        burst=1 if large else TINY_BURST,
    )


def _flex(q: Tensor, k: Tensor, v: Tensor) -> Call:
    blocks = create_block_mask(masks.causal, None, None, q.shape[2], k.shape[2], q.device)
    return lambda: [flex_attention(q, k, v, block_mask=blocks, enable_gqa=True)]


def _flash(*qkv: Tensor) -> Call:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    return lambda: [flash_attn2.flash_attn_func(q, k, v, causal=True).transpose(1, 2)]


def _paged(large: bool, setting: Setting) -> Case:
    q, k, v = decoding.inputs(8, 4096, setting) if large else decoding.inputs(1, decoding.PAGE, setting, key_heads=1)
    keys, values, options = decoding.paged(k, v, "vllm")
    out, one = torch.empty_like(q), torch.ones((), device=setting.device)
    arguments = (
        *(out[:, :, 0], q[:, :, 0], keys.transpose(2, 3), values.mT, k.shape[1], decoding.SIZE**-0.5),
        *(options["page_table"], options["key_lengths"], decoding.PAGE, k.shape[2], None, "auto", one, one),
    )

    def ours() -> list[Tensor]:
        paged_attention.paged_attention_v1(*arguments)
        return [out]

    return Case(
        ours=ours,
        baseline=lambda: [attention(q, keys, values, **options)],
        expected=lambda: [decoding.folded_sdpa(q, k, v)],
        burst=1 if large else TINY_BURST,
    )


def _rows(*, full_only: bool) -> Iterator[Row]:
    cases: dict[str, Callable[..., Case]] = {
        "flex": partial(_prefill, _flex),
        "flash_attn2": partial(_prefill, _flash),
        "paged_attention": _paged,
    }
    for size, target in (("large", Target(share_of_baseline=0.95)), ("small", Target(seconds_over_baseline=20e-6))):
        for name, case in cases.items():
            build = partial(case, size == "large")
            yield Row(f"drop-in {name} {size}", f"{size} inputs", build, target, "attention", full_only)


ROWS = {"cpu": tuple(_rows(full_only=False)), "cuda": tuple(_rows(full_only=True))}
