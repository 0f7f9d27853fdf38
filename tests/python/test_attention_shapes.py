"""Dense attention at the edges of every tile, vector and head size, on every backend."""

import math

import pytest
import torch

import reference
import tilewright as tw

FAST_DTYPES = reference.DTYPES[:2]
EDGES = [size + step for size in (4, 8, 16, 64, 128, 256) for step in (-1, 0, 1)]


def _check(device, dtype, causal=False, **sizes):
    q, k, v = reference.inputs(device, dtype, **{"B": 1, "H": 2, "Hk": 1, **sizes})
    masks = {"mask": tw.masks.causal, "same_mask": reference.causal(q.shape[2], k.shape[2])} if causal else {}
    reference.check_attention(q, k, v, **masks)


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("causal", [False, True])
def test_dtypes(backend, dtype, causal):
    _check(backend, dtype, causal, B=2, H=4, Hk=2, L=150, S=281, E=64)


@pytest.mark.parametrize("dtype", FAST_DTYPES)
@pytest.mark.parametrize("size", EDGES)
def test_lengths_at_tile_edges(backend, dtype, size):
    _check(backend, dtype, True, L=size)
    _check(backend, dtype, L=size, S=21)
    _check(backend, dtype, L=21, S=size)


@pytest.mark.parametrize("dtype", FAST_DTYPES)
@pytest.mark.parametrize(
    ("E", "Ev"), [*[(E, E) for E in (1, 2, *EDGES, 80, 575, 576)], (192, 128), (576, 512), (3, 70), (33, 1)]
)
def test_head_sizes(backend, dtype, E, Ev):
    _check(backend, dtype, L=35, S=41, E=E, Ev=Ev)
    _check(backend, dtype, L=1, S=41, E=E, Ev=Ev)


@pytest.mark.full
@pytest.mark.parametrize("dtype", reference.DTYPES[:3])
@pytest.mark.parametrize("first", range(1, 577, 48))
def test_every_head_size(backend, dtype, first):
    """In parts, since a GPU's kernels for all would take longer to compile than a test may."""
    for E in range(first, first + 48):
        _check(backend, dtype, L=19, S=23, E=E, Ev=577 - E)


@pytest.mark.parametrize("dtype", FAST_DTYPES)
@pytest.mark.parametrize(("H", "Hk"), [(3, 3), (6, 2), (7, 1), (10, 2), (34, 2)])
@pytest.mark.parametrize("L", [1, 3, 70])
def test_grouped_heads(backend, dtype, H, Hk, L):
    reference.check_attention(
        *reference.inputs(backend, dtype, H=H, Hk=Hk, L=L, S=140),
        mask=lambda b, h, i, j: j % (h + 2) != i % 3 + b,
        score=lambda s, b, h, i, j: s * (1 + h / 32),
    )


@pytest.mark.parametrize("dtype", reference.DTYPES[:3])
@pytest.mark.parametrize("L", [1, 2, 5])
@pytest.mark.parametrize("key_splits", [0, 1, 3, 64])
def test_decoding(backend, dtype, L, key_splits):
    qkv = reference.inputs(backend, dtype, H=8, L=L, S=1100, E=64)
    sinks = torch.randn(8, device=backend)
    reference.check_attention(*qkv, key_splits=key_splits, backward=False)
    # Whole splits are empty, before and after the live ones, and so is one head.
    reference.check_attention(
        *qkv,
        mask=lambda b, h, i, j: (j > 400 + i) & (j < 700) & (h != 3),
        key_splits=key_splits,
        sinks=sinks,
        backward=False,
    )


@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_keys_shared_by_the_batch(backend, dtype):
    q, k, v = reference.inputs(backend, dtype, B=3)
    reference.check_attention(q, k[:1], v[:1], mask=lambda b, h, i, j: j <= i + b)


@pytest.mark.parametrize("scale", [0.0, -0.5, 1, 3.0])
def test_scale(backend, scale):
    reference.check_attention(*reference.inputs(backend), scale=scale, mask=lambda b, h, i, j: j <= i)


@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_sinks(backend, dtype):
    sinks = torch.tensor([0.5, -math.inf, 6.0, -2.0], device=backend, dtype=dtype)
    reference.check_attention(*reference.inputs(backend, dtype, L=140), sinks=sinks, mask=lambda b, h, i, j: j < i)


def test_results_come_in_order(device):
    qkv = reference.inputs(device)
    out, lse, maximum = tw.attention(*qkv, return_lse=True, return_max=True)
    for learning in (False, True):
        qkv[0].requires_grad_(learning)
        assert torch.equal(tw.attention(*qkv), out)
        torch.testing.assert_close(tw.attention(*qkv, return_lse=True), (out, lse), rtol=0, atol=0)
        torch.testing.assert_close(tw.attention(*qkv, return_max=True), (out, maximum), rtol=0, atol=0)


def test_explain(isa):
    state = torch.get_rng_state()
    x = torch.zeros(1, 2, 1024, 16)
    facts = tw.explain(x, x, x, mask=tw.masks.causal, dropout=0.1, return_lse=True)
    assert f"kernel: {facts['kernel']}" in str(facts)
    assert facts["instruction set"] in ("baseline", "avx2", "avx512", "neon", isa)
    assert facts != tw.explain(x, x, x, dropout=0.1, return_lse=True)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(TypeError, match="causal"):
        tw.explain(x, x, x, causal=True)
