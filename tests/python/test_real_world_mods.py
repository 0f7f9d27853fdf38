"""Published masks and score changes, forward and backward, eager and compiled."""

import pytest
import torch

import real_world_mods as mods
import reference
import tilewright as tw

MASKS, SCORES = list(mods.masks("cpu")), list(mods.scores("cpu"))
QUICK_DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.full)]


def _inputs(device, dtype=torch.float32):
    return reference.inputs(device, dtype, B=mods.B, H=mods.H, L=mods.N)


@pytest.mark.parametrize("dtype", QUICK_DTYPES)
@pytest.mark.parametrize("name", MASKS)
def test_mask(backend, dtype, name):
    reference.check_attention(*_inputs(backend, dtype), mask=mods.masks(backend)[name])


@pytest.mark.parametrize("dtype", QUICK_DTYPES)
@pytest.mark.parametrize("name", SCORES)
def test_score(backend, dtype, name):
    score, *learned = mods.scores(backend)[name]
    reference.check_attention(*_inputs(backend, dtype), score=score, learned=learned)


def test_gradients_of_rows_hidden_by_the_lowest_float(backend):
    """Such a row attends evenly, and its log-sum-exp rounds to the bias itself."""
    bias = torch.zeros(mods.N, mods.N, device=backend)
    bias[:3] = torch.finfo(torch.float32).min
    q, k, v = (x.requires_grad_() for x in _inputs(backend))
    out = tw.attention(q, k, v, score=tw.scores.bias(bias))
    (dv,) = torch.autograd.grad(out[:, :, :3].sum(), v)
    torch.testing.assert_close(dv, torch.full_like(dv, 3 * q.shape[1] / v.shape[1] / mods.N))


@pytest.mark.parametrize("name", ["softcap and mask", "sandwich", "graph edge"])
def test_score_under_a_mask(device, name):
    score, *learned = mods.scores(device)[name]
    mask = mods.masks(device)["document"]
    reference.check_attention(*_inputs(device, torch.bfloat16), mask=mask, score=score, learned=learned)


def _compiled_cases():
    quick = {"sliding window", "flamingo", "top-k tiles", "approximate softcap"}
    cases = [("mask", name) for name in MASKS] + [("score", name) for name in SCORES]
    return [pytest.param(*case, marks=[] if case[1] in quick else [pytest.mark.full]) for case in cases]


@pytest.mark.parametrize(("role", "name"), _compiled_cases())
def test_compiled_equals_eager(device, role, name):
    options = {role: mods.masks(device)[name] if role == "mask" else mods.scores(device)[name][0]}
    torch.compiler.reset()
    compiled = torch.compile(lambda *qkv: tw.attention(*qkv, **options), fullgraph=True, backend="aot_eager")
    qkv = _inputs(device)
    torch.testing.assert_close(compiled(*qkv), tw.attention(*qkv, **options))
