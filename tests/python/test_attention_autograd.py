"""Gradients, dropout and autocast."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import reference
import tilewright as tw


def _leaves(device, dtype=torch.float32, **sizes):
    return [x.requires_grad_() for x in reference.inputs(device, dtype, **sizes)]


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_gradcheck(device, dropout):
    extras = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in (2, (2, 6), ())]

    def function(q, k, v, sinks, table, temperature):
        def score(s, b, h, i, j):
            return torch.tanh(s * temperature) + table[h, j - i] * table[0, j]

        torch.manual_seed(1)
        return tw.attention(q, k, v, mask=tw.masks.causal, score=score, sinks=sinks, dropout=dropout, return_lse=True)

    qkv = _leaves(device, torch.float64, B=1, H=2, Hk=1, L=4, S=6, E=3, Ev=2)
    assert torch.autograd.gradcheck(function, [*qkv, *extras])


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("which", range(5))
def test_one_input_needs_a_gradient(device, dtype, which):
    tensors = [*reference.inputs(device, dtype), *[torch.randn(shape, device=device).to(dtype) for shape in (4, 37)]]

    def run(attention, x, **options):
        q, k, v, sinks, bias = [x if n == which else y.to(x.dtype) for n, y in enumerate(tensors)]
        return attention(q, k, v, sinks=sinks, score=lambda s, b, h, i, j: s + bias[j], **options)

    reference.check(
        lambda x: run(tw.attention, x, return_lse=True, return_max=True),
        lambda x: run(reference.attention, x),
        [tensors[which]],
    )


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, lse: out.sum(),
        lambda out, lse: lse.sum(),
        lambda out, lse: torch.cat([out, out], -1).transpose(1, 2).flatten().cumsum(0).mean() + lse[:, 1].mean(),
    ],
)
def test_strided_or_missing_incoming_gradients(backend, loss):
    qkv = _leaves(backend, torch.float64)
    ours = torch.autograd.grad(loss(*tw.attention(*qkv, return_lse=True)), qkv)
    theirs = torch.autograd.grad(loss(*reference.attention(*qkv)[:2]), qkv, materialize_grads=True)
    for actual, exact in zip(ours, theirs, strict=True):
        reference.assert_matches(actual, exact, exact)


def test_backward_leaves_its_inputs_alone(backend):
    qkv = _leaves(backend)
    results = tw.attention(*qkv, return_lse=True)
    incoming = [torch.randn_like(x) for x in results]
    copies = [x.clone() for x in (*qkv, *results, *incoming)]
    torch.autograd.grad(results, qkv, incoming)
    assert all(map(torch.equal, copies, (*qkv, *results, *incoming)))


def test_capture_gradient_is_summed_in_fp32(backend):
    bias = torch.zeros((), dtype=torch.bfloat16, device=backend, requires_grad=True)
    qkv = reference.inputs(backend, torch.bfloat16, B=1, H=4, L=1024, S=8)
    tw.attention(*qkv, score=tw.scores.bias(bias), return_lse=True)[1].sum().backward()
    assert bias.grad.item() == 4096


def test_max_and_mask_captures_have_no_gradient(device):
    threshold = torch.rand(37, device=device, requires_grad=True)
    qkv = _leaves(device)
    out, maximum = tw.attention(*qkv, mask=lambda b, h, i, j: threshold[j] < 0.5, return_max=True)
    assert not maximum.requires_grad
    out.sum().backward()
    assert threshold.grad is None


@pytest.mark.parametrize("edited", ["ids", "offsets"])
def test_edit_before_backward_raises(device, edited):
    ids, offsets = torch.zeros(37, dtype=torch.int64, device=device), torch.tensor([0, 37], device=device)
    out = tw.attention(*_leaves(device, B=1), mask=tw.masks.documents(ids), query_offsets=offsets, key_offsets=offsets)
    {"ids": ids, "offsets": offsets}[edited][1] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_double_backward_raises(device):
    q, k, v = _leaves(device)
    (dq,) = torch.autograd.grad(tw.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        (dq.square().sum() + k.sum()).backward()


def test_forward_mode_raises(device):
    q, k, v = reference.inputs(device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        tw.attention(forward_ad.make_dual(q, torch.ones_like(q)), k, v)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    q, k, v = _leaves(device)
    bias = torch.randn(37, device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        out = tw.attention(q, k.to(dtype), v, score=tw.scores.bias(bias))
        assert tw.attention(q.double(), k.double(), v.double()).dtype == torch.float64
    expected = tw.attention(q.to(dtype), k.to(dtype), v.to(dtype), score=tw.scores.bias(bias))
    torch.testing.assert_close(out, expected, rtol=0, atol=0)
    gradients = [torch.autograd.grad(x.sum(), [q, k, v, bias]) for x in (out, expected)]
    assert all(x.dtype == torch.float32 for x in gradients[0])
    torch.testing.assert_close(*gradients)


def _dropout_pattern(device, shape, dropout, seed):
    """With equal scores and the identity for values, the output shows which weights are kept."""
    B, H, L, S = shape
    q, k = torch.zeros(B, H, L, 1, device=device), torch.zeros(B, H, S, 1, device=device)
    torch.manual_seed(seed)
    return tw.attention(q, k, torch.eye(S, device=device).expand(B, H, S, S), dropout=dropout) != 0


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("L", [1, 70])
def test_dropout_has_one_pattern_forward_and_backward(backend, dtype, L):
    kept = _dropout_pattern(backend, (2, 4, L, 150), 0.25, seed=5).double() / 0.75

    def ours(*qkv):
        torch.manual_seed(5)
        return tw.attention(*qkv, mask=tw.masks.causal, dropout=0.25, return_lse=True, return_max=True)

    reference.check(
        ours,
        lambda *qkv: reference.attention(*qkv, mask=reference.causal(L, 150), kept=kept),
        reference.inputs(backend, dtype, L=L, S=150),
    )


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_dropout_is_independent_everywhere(device, dropout):
    first, second = (_dropout_pattern(device, (2, 2, 256, 256), dropout, seed) for seed in (1, 2))
    five_sigma = 5 * math.sqrt(0.25 / (first.numel() / 2))
    assert first.float().mean().item() == pytest.approx(1 - dropout, abs=five_sigma)
    for other in (second, *[first.roll(1, dim) for dim in range(4)], first.mT):
        assert (first & other).float().mean().item() == pytest.approx((1 - dropout) ** 2, abs=five_sigma)


def test_dropout_follows_the_generator(device):
    qkv = _leaves(device)
    assert not torch.equal(tw.attention(*qkv, dropout=0.5), tw.attention(*qkv, dropout=0.5))
    gradients = []
    for call in (
        tw.attention,
        lambda *args, **options: checkpoint(tw.attention, *args, use_reentrant=False, **options),
    ):
        torch.manual_seed(3)
        gradients.append(torch.autograd.grad(call(*qkv, dropout=0.5).sum(), qkv))
    torch.testing.assert_close(*gradients)


def test_one_query_on_many_keys_keeps_the_accuracy_of_fp32(isa):
    """The sums that many queries get would err by over 3 roundings here, where PyTorch is at its most accurate."""
    inputs, upstream = reference.inputs("cpu", B=32, L=1, S=1000, E=64), torch.randn(32, 4, 1, 64)

    def results(attend, dtype):
        q, k, v = (x.to(dtype).detach().requires_grad_() for x in inputs)
        out = attend(q, k, v)
        return out, *torch.autograd.grad(out, v, upstream.to(dtype))

    exact = results(lambda *qkv: reference.attention(*qkv)[0], torch.float64)
    for ours, expected, roundings in zip(results(tw.attention, torch.float32), exact, (2.5, 3), strict=True):
        assert (ours - expected).norm() < roundings * torch.finfo(torch.float32).eps * expected.norm()


@pytest.mark.parametrize("L", [1, 70])
def test_a_lone_key_gives_no_gradient_to_its_scores(isa, L):
    q, k, v = (x.requires_grad_() for x in reference.inputs("cpu", L=L, S=1, E=150))
    out = tw.attention(q, k, v)
    out.backward(torch.randn_like(out))
    assert not q.grad.any() and not k.grad.any()
