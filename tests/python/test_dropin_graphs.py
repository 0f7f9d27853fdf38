"""FlexAttention and the drop-ins in CUDA graphs. A capture fails on any wait for the device."""

import pytest
import torch

import flash_reference
import reference
from cache_reference import paged, tables
from tilewright.dropin import flash_attn2, paged_attention
from tilewright.flex import create_block_mask, flex_attention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE, DTYPE = "cuda", torch.bfloat16


def _check_replay(step, change):
    """After `change` edits the inputs in place, a replay gives what a new call does."""
    before = step().clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    change()
    graph.replay()
    assert not torch.equal(out, before)
    assert torch.equal(out.clone(), step())


def test_flex_with_its_block_mask_made_in_the_graph():
    qkv, ids = reference.inputs(DEVICE, DTYPE, L=400, E=64), torch.arange(400, device=DEVICE) // 150

    def step():
        blocks = create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, 400, 400, DEVICE)
        return flex_attention(*qkv, block_mask=blocks, enable_gqa=True)

    _check_replay(step, lambda: ids.clamp_(max=1))


def test_flash_attn_with_kvcache():
    q, k, v = flash_reference.inputs(DEVICE, DTYPE, L=1, E=64)
    *caches, table = paged(flash_reference.inputs(DEVICE, DTYPE, S=64, E=64)[1:], 16)
    rotary, lengths = tables(64, 32, DEVICE, DTYPE), torch.tensor([3, 15], dtype=torch.int32, device=DEVICE)
    _check_replay(
        lambda: flash_attn2.flash_attn_with_kvcache(q, *caches, k, v, *rotary, lengths, block_table=table),
        lambda: lengths.add_(20),
    )


def test_paged_attention_with_an_fp8_cache():
    q, k, v = torch.randn(3, 2, 4, 64, device=DEVICE, dtype=DTYPE)
    caches = [torch.zeros(4, 4, *shape, dtype=torch.uint8, device=DEVICE) for shape in ((4, 16, 16), (64, 16))]
    table = torch.tensor([[2, 0], [1, 3]], dtype=torch.int32, device=DEVICE)
    lengths = torch.tensor([1, 5], dtype=torch.int32, device=DEVICE)

    def step():
        out = torch.empty_like(q)
        paged_attention.reshape_and_cache(k, v, *caches, 16 * table[:, 0] + lengths - 1, "fp8", 0.5, 0.5)
        paged_attention.paged_attention_v1(out, q, *caches, 4, 0.125, table, lengths, 16, 32, None, "fp8", 0.5, 0.5)
        return out

    _check_replay(step, lambda: lengths.add_(4))
