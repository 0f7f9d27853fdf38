"""The flash-attn2 drop-in, apart from its cache."""

import math
from functools import partial

import pytest
import torch

import flash_reference as ref
import reference
from cache_reference import paged
from tilewright.dropin import flash_attn2 as fa
from tilewright.dropin.flash_attn2 import bert_padding
from tilewright.dropin.flash_attn2 import flash_attn_interface as interface
from tilewright.tracing.recorder import Recorder


def _check(ours, expected, tensors, query=None):
    grad = torch.randn_like(tensors[0] if query is None else query)
    ref.assert_results(ref.gradients(partial(ours, return_attn_probs=True), tensors, grad), expected, tensors, grad)
    torch.testing.assert_close(ours(*tensors), ours(*tensors, return_attn_probs=True)[0])


def _packed(device, query_lengths, key_lengths, dtype=torch.float32, **sizes):
    qkv = [x[0] for x in ref.inputs(device, dtype, B=1, L=sum(query_lengths), S=sum(key_lengths), **sizes)]
    offsets = [torch.tensor([0, *x]).cumsum(0).to(device, torch.int32) for x in (query_lengths, key_lengths)]
    return qkv, offsets, (max(query_lengths), max(key_lengths))


@pytest.mark.parametrize(("L", "S", "dtype"), [(33, 70, torch.bfloat16), (40, 17, torch.float32)])
@pytest.mark.parametrize("name", ref.OPTION_NAMES)
def test_dense(device, L, S, dtype, name):
    options = ref.option_sets(device)[name]
    qkv = ref.inputs(device, dtype, L=L, S=S, E=20)
    _check(partial(fa.flash_attn_func, deterministic=True, **options), partial(ref.attention, **options), qkv)
    out, _, dmask = fa.flash_attn_func(*qkv, return_attn_probs=True, **options)
    assert out.is_contiguous()
    assert dmask.numel() == 0


@pytest.mark.parametrize("name", ref.OPTION_NAMES)
def test_varlen(device, name):
    options = ref.option_sets(device, batch=5)[name]
    qkv, offsets, longest = _packed(device, [0, 1, 129, 3, 30], [2, 40, 129, 0, 11], torch.float16)
    _check(
        lambda *qkv, **more: fa.flash_attn_varlen_func(*qkv, *offsets, *longest, **options, **more),
        lambda *qkv: ref.varlen(*qkv, *offsets, **options),
        qkv,
    )


def test_stacked_inputs(device):
    options = ref.option_sets(device)["everything"] | {"softmax_scale": 0.3}
    q, k, v = ref.inputs(device, Hk=4, L=20)
    kv, qkv = torch.stack([k, v], 2), torch.stack([q, k, v], 2)
    dense = partial(ref.attention, **options)
    _check(partial(fa.flash_attn_kvpacked_func, **options), lambda q, kv: dense(q, *kv.unbind(2)), [q, kv])
    _check(partial(fa.flash_attn_qkvpacked_func, **options), lambda qkv: dense(*qkv.unbind(2)), [qkv], q)

    cu, other = (torch.tensor([0, n, 20], dtype=torch.int32, device=device) for n in (7, 12))
    _check(
        lambda q, kv, **more: fa.flash_attn_varlen_kvpacked_func(q, kv, cu, other, 13, 12, **options, **more),
        lambda q, kv: ref.varlen(q, *kv.unbind(1), cu, other, **options),
        [q[0], kv[0]],
    )
    _check(
        lambda qkv, **more: fa.flash_attn_varlen_qkvpacked_func(qkv, cu, 13, **options, **more),
        lambda qkv: ref.varlen(*qkv.unbind(1), cu, cu, **options),
        [qkv[0]],
        q[0],
    )


def test_slopes_are_read_on_every_call(device):
    qkv, slopes = ref.inputs(device), torch.rand(4).to(device)
    for _ in range(2):
        results = fa.flash_attn_func(*qkv, alibi_slopes=slopes.mul_(0.5), return_attn_probs=True)
        ref.assert_results(results[:2], partial(ref.attention, alibi_slopes=slopes), qkv)


def test_rows_past_the_last_offset_are_zero(device):
    qkv, _, _ = _packed(device, [10], [10])
    cu, grad = torch.tensor([0, 3, 8], dtype=torch.int32, device=device), torch.ones_like(qkv[0])
    attend = partial(fa.flash_attn_varlen_func, return_attn_probs=True)
    out, lse, *gradients = ref.gradients(lambda *qkv: attend(*qkv, cu, cu, 5, 5), qkv, grad)
    assert all(x[:8].any() and not x[8:].any() for x in (out, *gradients))
    assert (lse[:, 8:] == math.inf).all()


@pytest.mark.parametrize("varlen", [False, True])
def test_dropout_follows_s_dmask(device, varlen):
    options = {"causal": True, "softcap": 3.0}
    if varlen:
        qkv, offsets, longest = _packed(device, [50, 20], [7, 150])
        ours = partial(fa.flash_attn_varlen_func, cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1])
        ours = partial(ours, max_seqlen_q=longest[0], max_seqlen_k=longest[1])
        expected = partial(ref.varlen, cu_q=offsets[0], cu_k=offsets[1])
    else:
        qkv, ours, expected = ref.inputs(device, L=50, S=150), fa.flash_attn_func, ref.attention

    def seeded(*qkv, return_attn_probs=False):
        torch.manual_seed(5)
        return ours(*qkv, dropout_p=0.25, return_attn_probs=return_attn_probs, **options)

    dmask = seeded(*qkv, return_attn_probs=True)[2]
    assert (dmask.shape, dmask.dtype) == ((2, 4, 128, 256), qkv[0].dtype)
    kept = dmask[:, :, :50, :150] >= 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.01)
    _check(seeded, partial(expected, kept=kept.double() / 0.75, **options), qkv)
    assert not torch.equal(ours(*qkv, dropout_p=0.25), ours(*qkv, dropout_p=0.25))


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("private", [False, True])
def test_low_level_passes(device, varlen, private):
    options = ref.option_sets(device)["everything"]
    slopes, shape = options["alibi_slopes"], (True, 9, 4, 2.0)
    if varlen:
        qkv, offsets, longest = _packed(device, [30, 9], [12, 40])
    else:
        qkv, offsets, longest = ref.inputs(device, L=30, S=12), (), ()
    qkv[0].requires_grad_()
    grad, given = torch.randn_like(qkv[0]), [torch.full_like(x, math.nan) for x in (qkv[0], *qkv)]
    if private:
        forward = interface._flash_attn_varlen_forward if varlen else interface._flash_attn_forward
        backward = interface._flash_attn_varlen_backward if varlen else interface._flash_attn_backward
        common = (*offsets, *longest, 0.5, 0.3, *shape, slopes)
        out, lse, dmask, state = forward(*qkv, *common, True)
        delta = backward(grad, *qkv, out, lse, *given[1:], *common, False, state)
    else:
        forward, backward = (fa.varlen_fwd, fa.varlen_bwd) if varlen else (fa.fwd, fa.bwd)
        common = (slopes, *longest, 0.5, 0.3, *[True] * varlen, *shape)
        out, lse, dmask, state = forward(*qkv, *offsets, given[0], *[None] * 3 * varlen, *common, True)
        *gradients, delta = backward(grad, *qkv, out, lse, *offsets, *given[1:], *common, False, None, state)
        assert all(x is y for x, y in zip([out, *gradients], given, strict=True))
    assert (state.shape, state.dtype, out.requires_grad) == ((2,), torch.int64, False)
    kept = (dmask[:, :, :30, : 40 if varlen else 12] >= 0) * 2.0
    expected = ref.varlen if varlen else ref.attention
    ref.assert_results(
        [out, lse, *given[1:]], lambda *x: expected(*x, *offsets, softmax_scale=0.3, kept=kept, **options), qkv, grad
    )
    torch.testing.assert_close(delta, (grad * out).sum(-1).mT)


def test_a_generator_repeats_the_pattern(device):
    qkv = ref.inputs(device)
    out, lse, dmask, state = fa.fwd(*qkv, p_dropout=0.5, gen=torch.Generator(device).manual_seed(3))
    assert dmask.numel() == 0
    backward = partial(fa.bwd, torch.randn_like(out), *qkv, out, lse, p_dropout=0.5)
    again = backward(gen=torch.Generator(device).manual_seed(3))
    torch.testing.assert_close(again, backward(rng_state=state), rtol=0, atol=0)
    with pytest.raises(ValueError, match="rng_state"):
        backward()


@pytest.mark.parametrize("pages", [False, True])
def test_key_limits_and_block_tables(device, pages):
    (q, _, _), (cu_q, _), _ = _packed(device, [5, 9], [1, 1])
    _, k, v = ref.inputs(device, S=48)
    cu_k, used, pad = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 48, 96], [17, 48], [3, 0]))
    for x in (k, v):
        x[0, :3] = x[0, 17:] = math.nan

    def expected(q, k, v):
        outs, lses = ref.each_sequence(q.split([5, 9]), (k[0, 3:17], k[1]), (v[0, 3:17], v[1]), causal=True)
        return torch.cat(outs), torch.cat(lses, 1)

    *kv, table = paged([k, v], 16) if pages else (k.flatten(0, 1), v.flatten(0, 1), None)
    used[1] += 0 if pages else 100
    results = fa.varlen_fwd(q, *kv, cu_q, cu_k * (not pages), None, used, pad, table, is_causal=True)
    ref.assert_results(results[:2], expected, [q, k, v])


def test_varlen_func_with_a_block_table(device):
    (q, _, _), offsets, longest = _packed(device, [5, 9], [17, 48])
    _, k, v = ref.inputs(device, S=48)
    *kv, table = paged([k, v], 3)
    results = fa.flash_attn_varlen_func(q, *kv, *offsets, *longest, return_attn_probs=True, block_table=table)
    ref.assert_results(
        results[:2], lambda *x: ref.varlen(*x, *offsets), [q, *[torch.cat([x[0, :17], x[1]]) for x in (k, v)]]
    )


def test_compiles_once(device):
    def attend(q, k, v, cu, width):
        dense = fa.flash_attn_func(q[None], k[None], v[None], causal=True, window_size=(width, 0), softcap=5.0)
        return dense[0] + fa.flash_attn_varlen_func(q, k, v, cu, cu, 0, 0), dense

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for n, (L, width) in enumerate(((128, 9), (197, 30))):
        qkv, (cu, _), _ = _packed(device, [20, L - 20], [20, L - 20])
        grad = torch.randn_like(qkv[0])
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            runs = [ref.gradients(partial(f, cu=cu, width=width), qkv, grad) for f in (compiled, attend)]
        torch.testing.assert_close(*runs)


def test_padding_helpers(device):
    x = torch.randn(2, 4, 3, device=device, requires_grad=True)
    used, spare = (torch.tensor(m, device=device) for m in ([[1, 1, 0, 0], [0, 1, 1, 1]], [[0, 0, 1, 0], [0] * 4]))
    tokens, indices, offsets, longest, counts = bert_padding.unpad_input(x, used, spare)
    assert torch.equal(tokens, x[(used + spare).bool()])
    assert (indices.tolist(), offsets.tolist(), longest, counts.tolist()) == ([0, 1, 2, 5, 6, 7], [0, 3, 6], 3, [2, 3])
    assert offsets.dtype == counts.dtype == torch.int32
    padded = bert_padding.pad_input(*bert_padding.unpad_input(x, used)[:2], 2, 4)
    assert torch.equal(padded, x * used[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0], used[..., None].expand_as(x).float())
    assert 128 % interface._get_block_size_n(device, 64, True, False) == 0


X, CU = torch.zeros(2, 8, 4, 16), torch.tensor([0, 5, 8], dtype=torch.int32)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "k must be", lambda: fa.flash_attn_func(X, X[0], X)),
        (ValueError, "q must be", lambda: fa.flash_attn_varlen_func(X, X, X, CU, CU, 5, 5)),
        (ValueError, "qkv must be", lambda: fa.flash_attn_varlen_qkvpacked_func(X, CU, 5)),
        (reference.INVALID, "does not divide", lambda: fa.flash_attn_func(X, X[:, :, :3], X[:, :, :3])),
        (reference.INVALID, "dropout", lambda: fa.flash_attn_func(X, X, X, 1.5)),
        (ValueError, "alibi_slopes", lambda: fa.flash_attn_func(X, X, X, alibi_slopes=torch.ones(5))),
        (IndexError, "offsets", lambda: fa.flash_attn_varlen_func(X[0], X[0], X[0], CU, CU.flip(0), 5, 5)),
        (ValueError, "seqused_k", lambda: fa.varlen_fwd(X[0], X[0], X[0], CU, CU, seqused_k=CU[:1])),
        (ValueError, "out must be", lambda: fa.fwd(X[:1], X[:1], X[:1], out=X)),
        (ValueError, "dv must be", lambda: fa.bwd(X, X, X, X, X, X[..., 0].mT, dv=X.half())),
        (ValueError, "attention_mask", lambda: bert_padding.unpad_input(X, torch.ones(2, 7))),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_new_lengths_windows_and_caps_trace_nothing(device, monkeypatch):
    q, k, v = ref.inputs(device, B=1, H=2, L=60)
    fa.flash_attn_func(q, k, v, window_size=(1, 1), softcap=1.0)
    monkeypatch.delattr(Recorder, "record")
    for n in range(50):
        qkv, options = [q[:, : n + 1], k[:, : n + 9], v[:, : n + 9]], {"window_size": (n, n % 7), "softcap": 1 + n / 8}
        results = fa.flash_attn_func(*qkv, return_attn_probs=True, **options)
        ref.assert_results(results[:2], partial(ref.attention, **options), qkv)


@pytest.mark.parametrize(("queries", "keys"), [([0, 1, 129, 0, 1023],) * 2, ([0, 3], [2, 0]), ([0], [0])])
def test_ragged_and_empty_sequences(device, queries, keys):
    qkv, offsets, longest = _packed(device, queries, keys, H=2, Hk=1)
    _check(
        lambda *qkv, **more: fa.flash_attn_varlen_func(*qkv, *offsets, *longest, causal=True, **more),
        lambda *qkv: ref.varlen(*qkv, *offsets, causal=True),
        qkv,
    )


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_numbers_given_as_tensors(device, needs_gradient):
    q, k, v = ref.inputs(device)
    scale = torch.tensor(0.3, device=device, requires_grad=needs_gradient)
    options = {"window_size": torch.tensor([9, 2]), "softcap": torch.tensor(2.0)}
    expected, _ = ref.attention(q * scale, k, v, 1.0, window_size=(9, 2), softcap=2.0)
    actual = fa.flash_attn_func(q, k, v, torch.tensor(0.0), scale, **options)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(fa.flash_attn_with_kvcache(q, k, v, softmax_scale=scale, **options), expected)
    if needs_gradient:
        gradients = [torch.autograd.grad(out.square().sum(), scale) for out in (actual, expected)]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=0)
