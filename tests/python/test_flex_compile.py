"""FlexAttention under torch.compile."""

import pytest
import torch
import torch.nn.attention.flex_attention as torch_flex

import reference
from real_world_mods import causal
from tilewright import flex
from tilewright._native import ops

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def _window(width):
    return flex.and_masks(causal, lambda b, h, i, j: i - j < width)


def _capped(cap):
    return lambda s, b, h, i, j: cap * torch.tanh(s / cap)


def _check(attend, device, L, width, cap):
    reference.check(
        lambda *qkv: (lambda out, aux: (out, *aux))(*attend(*qkv)),
        lambda *qkv: reference.attention(*qkv, mask=_window(width), score=_capped(cap)),
        reference.inputs(device, L=L),
    )


@pytest.mark.parametrize("compiler", BACKENDS)
@pytest.mark.parametrize(
    "create",
    [flex.create_block_mask, pytest.param(torch_flex.create_block_mask, marks=pytest.mark.full)],
    ids=["ours", "torch"],
)
def test_one_graph_serves_all_lengths_and_numbers(device, compiler, create):
    compiled = torch.compile(flex.flex_attention, fullgraph=True, dynamic=True, backend=compiler)
    for n, (L, width, cap) in enumerate(((397, 50, 3.0), (300, 77, 1.5))):
        options = {"score_mod": _capped(cap), "block_mask": create(_window(width), None, None, L, L, device, 32)}
        options |= {"enable_gqa": True, "return_aux": flex.AuxRequest(True, True), "kernel_options": {"BLOCK_M": 16}}
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            _check(lambda *qkv, options=options: compiled(*qkv, **options), device, L, width, cap)


@pytest.mark.parametrize("compiler", BACKENDS)
def test_create_block_mask(device, compiler):
    compiled = torch.compile(flex.create_block_mask, fullgraph=True, backend=compiler)
    for L in (128, 197, 300):
        ours, eager = (f(_window(70), 2, None, L, L, device, 32) for f in (compiled, flex.create_block_mask))
        assert type(ours) is flex.BlockMask
        torch.testing.assert_close(ours.as_tuple()[:10], eager.as_tuple()[:10])


@pytest.mark.parametrize("compiler", BACKENDS)
def test_a_mask_made_and_sliced_inside_the_graph(compiler):
    def attend(q, k, v, theirs):
        assert isinstance(theirs, flex.BlockMask)
        device = None if not torch.cuda.is_available() else q.device
        mask = flex.create_block_mask(causal, 2, None, q.shape[2], k.shape[2], device, 16).to(q.device)[:, :, 1:]
        mask.mask_mod = lambda b, h, i, j: causal(b, h, i + 16, j)
        return flex.flex_attention(q[:, :, 16:], k, v, block_mask=mask, enable_gqa=True, return_lse=True)

    qkv, theirs = reference.inputs("cpu", L=50), torch_flex.create_block_mask(causal, 1, 1, 8, 8, "cpu")
    results = torch.compile(attend, fullgraph=True, backend=compiler)(*qkv, theirs)
    exact, plain = (reference.attention(*x, mask=causal) for x in ([x.double() for x in qkv], qkv))
    for actual, *expected in zip(results, exact, plain, strict=False):
        reference.assert_matches(actual, *[x[:, :, 16:] for x in expected])


def test_edits_reach_a_compiled_call(device):
    mask = flex.create_block_mask(causal, None, None, 64, 64, device, 16)
    qkv = reference.inputs(device, Hk=4, L=64)
    compiled = torch.compile(flex.flex_attention, fullgraph=True, backend="aot_eager")
    before = compiled(*qkv, block_mask=mask)
    mask.full_kv_num_blocks.zero_()
    after = compiled(*qkv, block_mask=mask)
    assert torch.equal(after, flex.flex_attention(*qkv, block_mask=mask))
    assert not torch.allclose(before, after)


def test_opcheck(device):
    mask = flex.create_block_mask(causal, 2, 3, 50, 70, device, 16)
    torch.library.opcheck(ops.tabulate_blocks.default, (*mask.as_tuple()[2:6], 5))
    states = torch.zeros(2, 3, 4, 5, dtype=torch.uint8, device=device)
    torch.library.opcheck(ops.classify_blocks.default, (states, "i;j;ge 2 1", [], [], [], 50, 70, 16, 16))
