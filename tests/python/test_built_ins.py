"""`tw.masks` and `tw.scores` follow their formulas, aligned to the bottom right."""

import itertools

import pytest
import torch

import reference
import tilewright as tw
from tilewright import masks, scores

LENGTHS = [(150, 150), (5, 140), (40, 23)]


def _masks(device, S):
    """Each built-in, with its formula of the batch, the query's position and the key."""
    ids, keep = torch.randint(2, (2, S), device=device).cumsum(1) // 9, torch.randint(3, (2, S), device=device)
    lengths = torch.tensor([0, 17], device=device)
    return {
        "causal": (masks.causal, lambda b, p, j: j <= p),
        "sliding window": (masks.sliding_window(7), lambda b, p, j: (p - j >= 0) & (p - j < 7)),
        "sliding window of 1": (masks.sliding_window(1), lambda b, p, j: p == j),
        "window": (masks.window(3, 11), lambda b, p, j: (p - 3 <= j) & (j <= p + 11)),
        "left window": (masks.window(3, None), lambda b, p, j: p - 3 <= j),
        "right window": (masks.window(None, 2), lambda b, p, j: j <= p + 2),
        "no window": (masks.window(None, None), lambda b, p, j: j >= 0),
        "huge window": (masks.window(2**63 - 1, 2**63 - 1), lambda b, p, j: j >= 0),
        "documents": (masks.documents(ids), lambda b, p, j: (p >= 0) & (ids[b, p] == ids[b, j])),
        "shared documents": (masks.documents(ids[1]), lambda b, p, j: (p >= 0) & (ids[1, p] == ids[1, j])),
        "broadcast documents": (masks.documents(ids[:1]), lambda b, p, j: (p >= 0) & (ids[0, p] == ids[0, j])),
        "prefix": (masks.prefix(9), lambda b, p, j: (j < 9) | (j <= p)),
        "prefixes": (masks.prefix(lengths), lambda b, p, j: (j < lengths[b]) | (j <= p)),
        "int padding": (masks.padding(keep), lambda b, p, j: keep[b, j] != 0),
        "bool padding": (masks.padding(keep > 1), lambda b, p, j: keep[b, j] > 1),
        "chunked": (masks.chunked(16), lambda b, p, j: (j <= p) & (j // 16 == p // 16)),
        "all of": (masks.all_of(lambda b, h, i, j: j > 2, masks.causal), lambda b, p, j: (j > 2) & (j <= p)),
        "any of": (masks.any_of(masks.window(0, 0), lambda b, h, i, j: j < 2), lambda b, p, j: (j == p) | (j < 2)),
        "all of none": (masks.all_of(), lambda b, p, j: j >= 0),
        "any of none": (masks.any_of(), lambda b, p, j: j < 0),
    }


@pytest.mark.parametrize(("L", "S"), LENGTHS)
@pytest.mark.parametrize("name", _masks("cpu", 1))
def test_mask(device, name, L, S):
    mask, formula = _masks(device, S)[name]
    qkv = reference.inputs(device, torch.float64, H=2, L=L, S=S)
    reference.check_attention(*qkv, mask=mask, same_mask=lambda b, h, i, j: formula(b, i + S - L, j))


@pytest.mark.parametrize(("L", "S", "expected"), [(2, 5, [2.5, 3]), (5, 2, [0, 0, 0, 1, 1.5])])
def test_causal_alignment(backend, L, S, expected):
    q, k = torch.zeros(1, 1, L, 8, device=backend), torch.randn(1, 1, S, 8, device=backend)
    v = torch.arange(1.0, S + 1, device=backend).view(1, 1, S, 1)
    assert tw.attention(q, k, v, mask=masks.causal).flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("L", "S"), LENGTHS)
@pytest.mark.parametrize("shape", [(4,), (2, 4), (1, 4)])
def test_alibi(backend, shape, L, S):
    slopes = torch.rand(shape, device=backend, requires_grad=True)
    reference.check_attention(
        *reference.inputs(backend, L=L, S=S),
        score=scores.alibi(slopes),
        same_score=lambda s, b, h, i, j: s - slopes.expand(2, 4)[b, h] * (i + S - L - j).abs(),
        learned=[slopes],
    )


@pytest.mark.parametrize("exponents", [[8], [2, 4, 6, 8], [2, 4, 6, 8, 1, 3], [*range(1, 9), 0.5, 1.5, 2.5, 3.5]])
def test_standard_alibi_slopes(device, exponents):
    slopes = 0.5 ** torch.tensor(exponents, dtype=torch.float64, device=device)
    reference.check_attention(
        *reference.inputs(device, torch.float64, H=len(exponents), Hk=1),
        score=scores.alibi(len(exponents)),
        same_score=lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
    )


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("cap", [1, 2.5, 50.0])
def test_softcap(backend, dtype, cap):
    reference.check_attention(
        *reference.inputs(backend, dtype),
        score=scores.softcap(cap),
        same_score=lambda s, b, h, i, j: cap * torch.tanh(s / cap),
    )


@pytest.mark.parametrize("shape", [*itertools.product((1, 2), (1, 4), (1, 9), (1, 21)), (4, 9, 21), (9, 21), (21,), ()])
def test_bias(device, shape):
    bias = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    reference.check_attention(
        *reference.inputs(device, torch.float64, L=9, S=21),
        score=scores.bias(bias),
        same_score=lambda s, b, h, i, j: s + bias.expand(2, 4, 9, 21)[b, h, i, j],
        learned=[bias],
    )


def test_bias_must_broadcast():
    score = scores.chain(scores.softcap(3), scores.bias(torch.zeros(8, 8)))
    with pytest.raises(ValueError, match=r"bias \[8, 8\] does not broadcast to \[2, 4, 1, 8\]"):
        tw.attention(*reference.inputs("cpu", L=1, S=8), score=score)


def test_built_ins_are_traced_once(monkeypatch):
    def make(n):
        table = torch.zeros(n, n, dtype=torch.int64)
        return masks.sliding_window(n) & masks.documents(table), scores.chain(scores.softcap(n), scores.alibi(n))

    make(2)
    monkeypatch.delattr(tw.tracing.recorder.Recorder, "record")
    assert make(9)[0].program.ints[0] == 8


@pytest.mark.parametrize(
    ("make", "argument", "error", "message"),
    [
        (masks.sliding_window, 0, ValueError, "size must be at least 1"),
        (masks.sliding_window, 2.5, TypeError, "size must be an int"),
        (masks.chunked, True, TypeError, "size must be an int"),
        (lambda left: masks.window(left, 0), -1, ValueError, "left must be at least 0"),
        (masks.prefix, torch.zeros(2, 2, dtype=torch.int64), ValueError, "length must have shape"),
        (masks.documents, [0, 1], TypeError, "ids must be a tensor"),
        (masks.padding, torch.zeros(2, 4), TypeError, "keep must hold integers or bools"),
        (masks.all_of, None, TypeError, "mask must be a function"),
        (scores.softcap, 0.0, ValueError, "cap must be positive"),
        (scores.alibi, 0, ValueError, "head count"),
        (scores.bias, torch.zeros(4, dtype=torch.bool), TypeError, "tensor must hold floats"),
    ],
)
def test_bad_argument(make, argument, error, message):
    with pytest.raises(error, match=message):
        make(argument)
