"""The mixture of experts, on every backend."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from moe_reference import check, check_moe, clamped_swiglu, layer, moe, prime_allocator
from reference import DTYPES


def run(ids, tensors, **options):
    x, w_up, w_down, weights = tensors
    return tw.moe(x, w_up, w_down, ids, weights, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_dtypes_and_orientations(backend, dtype, transposed):
    """The skew gives some experts many rows and some few."""
    check_moe(*layer(backend, dtype, T=70, H=136, inner=72, E=5, skew=0.25, transposed=transposed, biased=True))


@pytest.mark.parametrize("tokens", [1, 3, 9, 33, 129, 290])
@pytest.mark.parametrize("transposed", [False, True])
def test_each_tiling(backend, tokens, transposed):
    check_moe(*layer(backend, torch.bfloat16, T=tokens, H=264, inner=136, E=2, K=1, skew=0.8, transposed=transposed))


def test_forward_on_each_gpu(gpu):
    check_moe(*layer(gpu, torch.bfloat16, T=140, H=72, inner=72, E=2, biased=True), backward=False)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "gate, same_gate",
    [
        ("geglu", lambda g, u: F.gelu(g) * u),
        (tw.gates.clamped_swiglu(1.702, 1.0), lambda g, u: clamped_swiglu(g, u, 1.702, 1.0)),
        (lambda g, u: torch.tanh(g) * (u + 0.5) - g / 4,) * 2,
    ],
    ids=["geglu", "clamped", "own"],
)
def test_gates(backend, gate, same_gate, interleaved):
    ids, tensors = layer(backend, torch.float32, biased=True, transposed=interleaved)
    check_moe(ids, tensors, gate=gate, same_gate=same_gate, interleaved=interleaved)


def test_experts_without_a_gate(backend):
    check_moe(*layer(backend, torch.bfloat16, gated=False, biased=True), gate="gelu", same_gate=F.gelu)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("tokens", [2, 41])
def test_odd_sizes(backend, tokens, interleaved):
    ids, tensors = layer(backend, torch.bfloat16, T=tokens, H=67, inner=33, biased=True, transposed=interleaved)
    check_moe(ids, tensors, interleaved=interleaved)


@settings(max_examples=25)
@given(st.data())
def test_any_shape(isa, data):
    draw = data.draw
    sizes = st.one_of(st.integers(1, 70), st.sampled_from([127, 128, 129, 257, 520]))
    experts, gated = draw(st.integers(1, 5)), draw(st.booleans())
    torch.manual_seed(0)
    ids, tensors = layer(
        "cpu",
        draw(st.sampled_from(DTYPES)),
        T=draw(st.integers(1, 40)),
        H=draw(sizes) + 8,
        inner=draw(sizes) + 8,
        E=experts,
        K=draw(st.integers(1, experts)),
        transposed=draw(st.booleans()),
        biased=draw(st.booleans()),
        gated=gated,
    )
    check_moe(ids, tensors, **{"interleaved": draw(st.booleans())} if gated else {"gate": "silu", "same_gate": F.silu})


@pytest.mark.parametrize("tokens", [5, 600])
def test_skipped_pairs_and_idle_experts(backend, tokens):
    ids, tensors = layer(backend, torch.float32, T=tokens, biased=True)
    ids[:, 0], ids[:, 1] = 2, torch.tensor([-1, 4, 2]).repeat(tokens)[:tokens]
    ids[1] = -1
    prime_allocator(backend, *tensors)
    out, dx, d_up, d_down, d_weights, db_up, db_down = check_moe(ids.int(), tensors)
    assert not out[1].any() and not dx[1].any() and not d_weights[ids != 2].any()
    for gradient in (d_up, d_down, db_up, db_down):
        assert not gradient[[0, 1, 3]].any()


def test_tokens_with_different_numbers_of_experts(backend):
    _, tensors = layer(backend, torch.float32, T=12, biased=True)
    tokens = torch.arange(12).repeat_interleave(torch.tensor([0, 3, 1, 0, 0, 11, 2, 1, 1, 4, 1, 0])).to(backend)
    tensors[3] = torch.rand(len(tokens), device=backend)
    check_moe(torch.randint(-1, 5, tokens.shape, device=backend), tensors, token_ids=tokens)


@pytest.mark.parametrize("top_k", [1, 2])
def test_weights_on_the_input(device, top_k):
    ids, tensors = layer(device, torch.float32, K=top_k)

    def expected(x, w_up, w_down, weights):
        ones = torch.ones_like(weights[:, :1])
        return sum(moe(x * weights[:, k, None], w_up, w_down, ones, ids=ids[:, k, None]) for k in range(top_k))

    check(lambda *given: run(ids, given, weigh_input=True), expected, tensors)


def test_strided_arguments(backend):
    ids, (x, w_up, w_down, weights) = layer(backend, torch.float32)

    def ours(x, w_up, w_down, weights):
        spread = F.pad(x, (1, 2))[:, 1:-2], w_up.repeat_interleave(2, 2)[..., ::2], F.pad(w_down, (0, 8))[..., :-8]
        return tw.moe(*spread, ids.T.contiguous().T, weights.T.contiguous().T).sum(0)

    check(ours, lambda *given: moe(*given, ids=ids).sum(0), [x, w_up, w_down, weights])


def test_offsets_past_32_bits(backend):
    ids, (x, w_up, w_down, weights) = layer(backend, torch.bfloat16, T=3, E=3)
    far_x, far_up = (x.new_empty_strided(t.shape, (1 << 30, *t.stride()[1:])).copy_(t) for t in (x, w_up))
    assert torch.equal(run(ids, [far_x, far_up, w_down, weights]), run(ids, [x, w_up, w_down, weights]))


@pytest.mark.parametrize("empty", ["T", "H", "inner", "K"])
def test_empty_sizes(backend, empty):
    ids, tensors = layer(backend, torch.float32, biased=True, **{empty: 0})
    x, w_up, w_down, weights, b_up, b_down = leaves = [x.requires_grad_() for x in tensors]
    out = tw.moe(x, w_up, w_down, ids, weights, b_up=b_up, b_down=b_down)
    expected = moe(*leaves, ids=ids, gate=lambda *given: F.silu(given[0]) * given[-1])
    torch.testing.assert_close(out, expected)
    gradients = [torch.autograd.grad(y.sum(), leaves, materialize_grads=True) for y in (out, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("wanted", range(6))
def test_one_gradient_at_a_time(device, wanted):
    ids, tensors = layer(device, torch.float32, biased=True)

    def among_the_rest(leaf):
        return [leaf if at == wanted else x.to(leaf.dtype) for at, x in enumerate(tensors)]

    def ours(leaf):
        *leading, b_up, b_down = among_the_rest(leaf)
        return run(ids, leading, b_up=b_up, b_down=b_down)

    check(ours, lambda leaf: moe(*among_the_rest(leaf), ids=ids), [tensors[wanted]])


def test_gradcheck():
    ids, tensors = layer("cpu", torch.float64, T=4, H=3, inner=2, E=3, biased=True)
    leaves = [x.requires_grad_() for x in tensors]
    assert torch.autograd.gradcheck(lambda *given: run(ids, given[:4], b_up=given[4], b_down=given[5]), leaves)


def test_backward_saves_nothing_as_wide_as_the_tokens(device):
    ids, tensors = layer(device, torch.float32, T=64, H=96, inner=8, K=4)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        run(ids, [x.requires_grad_() for x in tensors])
    given = {x.data_ptr() for x in (ids, *tensors)}
    assert [x.shape for x in saved if x.data_ptr() not in given] == [(64 * 4, 2 * 8)]


def test_nan_stays_in_its_token(backend):
    ids, tensors = layer(backend, torch.float32)
    clean = run(ids, tensors)
    tensors[0][3, 5] = tensors[3][7, 1] = torch.nan
    out = run(ids, tensors)
    others = [t for t in range(len(out)) if t not in (3, 7)]
    assert out[[3, 7]].isnan().all() and torch.equal(out[others], clean[others])


@pytest.mark.parametrize("transposed", [False, True])
def test_threads_never_change_bits(isa, set_threads, transposed):
    ids, tensors = layer(
        "cpu", torch.float32, T=60, H=200, inner=330, E=6, skew=0.2, biased=True, transposed=transposed
    )
    runs = []
    for threads in (1, 3):
        set_threads(threads)
        leaves = [x.detach().requires_grad_() for x in tensors]
        out = run(ids, leaves[:4], b_up=leaves[4], b_down=leaves[5])
        runs.append([out, *torch.autograd.grad(out.square().sum(), leaves)])
    assert all(torch.equal(a, b) for a, b in zip(*runs, strict=True))


def test_batch_invariance(backend):
    ids, (x, w_up, w_down, weights) = layer(backend, torch.float32, T=256, H=160)
    rows = [run(ids[:n], [x[:n], w_up, w_down, weights[:n]], batch_invariant=True)[0] for n in (1, 2, 17, 256)]
    assert all(torch.equal(row, rows[0]) for row in rows)
