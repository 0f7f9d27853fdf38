"""What is particular to the GPU kernels, on real cards and on the emulator.

The other attention tests run on a card too, and on the emulator in the full suite. Each kernel costs the emulator a
few seconds of compiling, so every case here exercises several features at once.
"""

import math

import pytest
import torch

import reference
import tilewright as tw

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def _ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def _check_causal(device, dtype, **sizes):
    q, k, v = reference.inputs(device, dtype, **{"B": 1, "H": 2, "Hk": 1, **sizes})
    reference.check_attention(q, k, v, mask=tw.masks.causal, same_mask=reference.causal(q.shape[2], k.shape[2]))


@pytest.mark.parametrize(("L", "S"), [(129, 200), (200, 127), (256, 256)])
def test_causal(gpu, L, S):
    _check_causal(gpu, BF16, L=L, S=S, E=32)


def test_fp32_with_odd_head_sizes(gpu):
    _check_causal(gpu, FP32, L=70, S=45, E=19, Ev=7)


def test_heads_wider_than_shared_memory(gpu):
    _check_causal(gpu, FP32, H=1, L=20, S=40, E=576, Ev=530)


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "E", "Ev"), [(BF16, 576, 512), (FP16, 571, 40), (FP32, 24, 576)])
def test_wide_heads_with_a_learned_bias_and_ragged_keys(gpu, dtype, E, Ev):
    q, k, v = reference.inputs(gpu, dtype, B=2, H=2, Hk=1, L=70, S=90, E=E, Ev=Ev)
    lengths, table = _ints(gpu, 90, 37), torch.randn(160, device=gpu, requires_grad=True)
    reference.check_attention(
        q,
        k[:1],
        v[:1],
        score=lambda s, b, h, i, j: s + table[i - j + 90],
        same_mask=lambda b, h, i, j: j < lengths[b],
        key_lengths=lengths,
        learned=[table],
    )


@pytest.mark.full
@pytest.mark.parametrize(("L", "key_splits"), [(1, 1), (20, 1), (20, 2)])
def test_more_tiles_than_shared_memory_has_verdicts_for(gpu, L, key_splits):
    S = 2**20 + 2**18 + 77
    q, k, v = reference.inputs(gpu, BF16, B=1, H=1, Hk=1, L=L, S=S, E=16)
    starts = torch.tensor([0, 70_001, S // 3, S - 600], device=gpu)
    stretch = torch.bucketize(torch.arange(S, device=gpu), starts, right=True) - 1
    shown = torch.arange(S, device=gpu) - starts[stretch] < 600
    reference.check_attention(
        q, k, v, mask=lambda b, h, i, j: shown[j], key_splits=key_splits, backward=key_splits == 2
    )


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("L", [1, 1000])
def test_tiles_fit_at_the_limits(gpu, monkeypatch, dtype, L):
    monkeypatch.setenv("TILEWRIGHT_GPU", "portable")
    for E in range(16, 577, 16):
        row = torch.zeros(E, dtype=dtype, device=gpu)
        q, few, most = (row.expand(1, 1, length, E) for length in (L, 1, 2**30))
        assert tw.explain(q, most, most)["tile"] == tw.explain(q, few, few)["tile"]


@pytest.mark.parametrize("deterministic", [True, pytest.param(False, marks=pytest.mark.full)])
def test_documents_learned_bias_and_sinks(gpu, deterministic):
    # They differ only past 32 bits.
    document = torch.arange(300, device=gpu) // 140 << 32
    table = torch.randn(600, device=gpu, requires_grad=True)
    reference.check_attention(
        *reference.inputs(gpu, FP16, B=1, H=2, Hk=1, L=300, E=16),
        mask=lambda b, h, i, j: document[i] == document[j],
        score=lambda s, b, h, i, j: 3 * torch.tanh(s / 3) + table[i - j + 300],
        sinks=torch.randn(2, device=gpu),
        learned=[table],
        deterministic=deterministic,
    )


@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP32, marks=pytest.mark.full)])
def test_packed_sequences_beside_nan(gpu, dtype):
    cuts = [0, 130, 130, 131, 290]
    qkv = reference.inputs(gpu, dtype, B=1, H=2, Hk=1, L=300, E=32)
    offsets = _ints(gpu, *cuts)

    def ours(*tensors):
        padded = [torch.cat([x, torch.full_like(x[:, :, :10], math.nan)], 2) for x in tensors]
        options = {"query_offsets": offsets, "key_offsets": offsets, "return_lse": True, "return_max": True}
        results = tw.attention(*padded, mask=tw.masks.causal, **options)
        assert not results[0][:, :, 290:].any()
        return [x[:, :, :290] for x in results]

    sequence = torch.bucketize(torch.arange(290, device=gpu), offsets, right=True)
    reference.check(
        ours,
        lambda *tensors: reference.attention(*tensors, mask=lambda b, h, i, j: (i >= j) & (sequence[i] == sequence[j])),
        [x[:, :, :290] for x in qkv],
    )


@pytest.mark.full
@pytest.mark.parametrize("hidden", [-1e4, -1e9, torch.finfo(FP32).min])
def test_a_score_that_hides_keys_with_a_number(gpu, hidden):
    bias = torch.where(torch.rand(130, 200, device=gpu) < 0.5, hidden, 0)
    bias[:, :128][::2] = hidden
    q, k, v = reference.inputs(gpu, BF16, B=1, H=1, Hk=1, L=130, S=200, E=64)
    reference.check_attention(q, k, v, score=lambda s, b, h, i, j: s + bias[i, j], backward=False)
    level = tw.attention(q, k, v, score=lambda s, b, h, i, j: 0 * s + hidden)
    torch.testing.assert_close(level, v.mean(2, keepdim=True).expand_as(level), atol=2e-3, rtol=1e-2)


def _paged_call(device):
    q, k, v = reference.inputs(device, BF16, B=2, H=4, Hk=2, L=1, S=160, E=32)
    pools = [x.to(torch.float8_e4m3fn).view(2, 2, 10, 16, 32).transpose(1, 2).flatten(0, 1).flip(0) for x in (k, v)]
    table = torch.arange(20, dtype=torch.int32, device=device).flip(0).view(2, 10)
    return q, k, v, pools, {"page_table": table, "key_lengths": _ints(device, 150, 150), "key_splits": 2}


def test_paged_fp8_decoding_with_split_keys(gpu):
    q, k, v, pools, options = _paged_call(gpu)
    k, v = (x.to(torch.float8_e4m3fn)[:, :, :150] for x in (k, v))
    reference.check(
        lambda q: tw.attention(q, *pools, **options, return_lse=True, return_max=True),
        lambda q: reference.attention(q, k.to(q.dtype), v.to(q.dtype)),
        [q],
        backward=False,
    )


@pytest.mark.parametrize(("name", "value"), [("page_table", 20), ("page_table", -1), ("key_lengths", 161)])
def test_bad_index_gives_nan_and_the_next_call_raises(gpu, name, value):
    q, _, _, pools, options = _paged_call(gpu)
    clean = tw.attention(q, *pools, **options)
    bad = options[name].clone()
    bad[1] = value
    out = tw.attention(q, *pools, **{**options, name: bad})
    assert out[1].isnan().all()
    assert torch.equal(out[0], clean[0])
    with pytest.raises((IndexError, RuntimeError), match=name):
        tw.attention(q, *pools, **options)
    assert torch.equal(tw.attention(q, *pools, **options), clean)


@pytest.mark.parametrize("S", [1, 15, 17, 64, 65, 700])
def test_decoding_a_few_queries(gpu, S):
    q, k, v = reference.inputs(gpu, BF16, B=1, H=4, Hk=1, L=3, S=S, E=48, Ev=32)
    reference.check_attention(q, k, v, mask=tw.masks.causal, same_mask=reference.causal(3, S), backward=False)


@pytest.mark.full
def test_a_split_that_starts_beyond_a_waves_tiles(gpu):
    """A wave judges up to 64 tiles of 64 keys at a time, and a split skips those of the splits before it."""
    qkv = reference.inputs(gpu, BF16, B=1, H=1, Hk=1, L=20, S=9000, E=16)
    mask = lambda b, h, i, j: (j // 150 + i) % 7 == 0  # noqa: E731
    reference.check_attention(*qkv, mask=mask, key_splits=2, backward=False)


def test_decreasing_offsets_give_nan(gpu):
    q, k, v = reference.inputs(gpu, BF16, B=1, H=2, Hk=1, L=300, E=32)
    offsets = _ints(gpu, 0, 200, 100, 250, 300)
    assert tw.attention(q, k, v, mask=tw.masks.causal, query_offsets=offsets, key_offsets=offsets).isnan().all()
    with pytest.raises((IndexError, RuntimeError), match="offsets"):
        tw.attention(q, k, v)


def test_capture_out_of_range_spoils_only_its_rows(gpu):
    q, k, v = reference.inputs(gpu, BF16, B=1, H=1, Hk=1, L=8, E=16)
    short = torch.ones(5, dtype=torch.bool, device=gpu)
    out = tw.attention(q, k, v, mask=lambda b, h, i, j: short[i])
    assert out[:, :, :5].isfinite().all()
    assert out[:, :, 5:].isnan().all()
    with pytest.raises((IndexError, RuntimeError), match="mask"):
        tw.attention(q, k, v)


def test_hopper_kernels_are_the_default_where_they_run(gpu, monkeypatch):
    qkv = reference.inputs(gpu, BF16, L=200, E=64)
    monkeypatch.delenv("TILEWRIGHT_GPU", raising=False)
    facts = tw.explain(*qkv)
    assert (facts["kernel"] == "gpu hopper") == (facts["architecture"] == "sm_90")
    monkeypatch.setenv("TILEWRIGHT_GPU", "portable")
    assert tw.explain(*qkv)["kernel"].startswith("gpu portable")
    monkeypatch.setenv("TILEWRIGHT_GPU", "fastest")
    with pytest.raises(reference.INVALID, match="TILEWRIGHT_GPU"):
        tw.explain(*qkv)


def test_float64_is_refused(gpu):
    with pytest.raises(reference.INVALID, match="float64"):
        tw.attention(*reference.inputs(gpu, torch.float64))


def test_tf32_only_when_named_and_present(gpu):
    qkv = reference.inputs(gpu, FP32, B=1, H=2, Hk=1, L=70, S=45, E=19, Ev=7)
    facts = tw.explain(*qkv, precision="tf32")
    has_tf32 = facts["architecture"].startswith(("sm_", "gfx942", "xe2"))
    assert facts["products"] == ("tf32" if has_tf32 else "float32")
    assert tw.explain(*qkv)["products"] == "float32"
    exact = reference.attention(*[x.double() for x in qkv], mask=reference.causal(70, 45))[0]
    error = (tw.attention(*qkv, mask=tw.masks.causal, precision="tf32") - exact).abs().max()
    assert 2e-5 < error < 5e-3 if has_tf32 else error < 3e-6


@needs_card
@pytest.mark.usefixtures("restore_fp32_precision")
def test_pytorch_settings_are_read_on_every_call():
    qkv = reference.inputs("cuda")
    before = tw.attention(*qkv)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert torch.equal(tw.attention(*qkv), before) == (torch.version.hip is not None)
    assert torch.equal(tw.attention(*qkv, precision="ieee"), before)


@pytest.fixture(scope="module")
def dropped_on_the_cpu():
    """Of a wider scope than `gpu`, so that no emulator has taken the CPU's place yet."""
    torch.manual_seed(0)
    qkv, seed = reference.inputs("cpu", B=1, L=150), torch.tensor([7])
    assert tw.explain(*qkv)["kernel"].startswith("cpu")
    return qkv, seed, tw.attention(*qkv, dropout=0.3, seed=seed)


@pytest.mark.full
def test_dropout_pattern_is_the_cpus(gpu, dropped_on_the_cpu):
    qkv, seed, expected = dropped_on_the_cpu
    out = tw.attention(*[x.to(gpu) for x in qkv], dropout=0.3, seed=seed.to(gpu))
    torch.testing.assert_close(out.cpu(), expected)


@needs_card
def test_a_number_may_stay_on_the_cpu():
    offset = torch.tensor(3)
    reference.check_attention(
        *reference.inputs("cuda"), mask=lambda b, h, i, j: j <= i + offset, same_mask=reference.causal(0, 3)
    )


@needs_card
@pytest.mark.parametrize("kernels", ["hopper", "portable"])
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("E", "Ev"), [(64, 64), (96, 96), (128, 128), (192, 128), (64, 128), (256, 256)])
def test_more_blocks_than_processors(monkeypatch, kernels, dtype, E, Ev):
    monkeypatch.setenv("TILEWRIGHT_GPU", kernels)
    _check_causal("cuda", dtype, B=2, H=16, Hk=4, L=1100, S=1300, E=E, Ev=Ev)


@needs_card
@pytest.mark.parametrize("learns", [False, True])
def test_deterministic_gradients_repeat(learns):
    qkv = [x.requires_grad_() for x in reference.inputs("cuda", BF16, H=8, L=1024, E=64)]
    table = torch.randn(7, device="cuda", requires_grad=learns)
    out = tw.attention(
        *qkv, mask=tw.masks.causal, score=lambda s, b, h, i, j: s + table[(i - j) % 7], deterministic=True
    )
    incoming = torch.randn_like(out)
    sources = [*qkv, table] if learns else qkv
    first, *others = [torch.autograd.grad(out, sources, incoming, retain_graph=True) for _ in range(50)]
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@needs_card
def test_side_stream():
    q, k, v = reference.inputs("cuda", BF16, L=200, E=64)
    expected, late = tw.attention(q, k, v), torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        out = tw.attention(late.copy_(q), k, v)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(out, expected)


@needs_card
def test_graph_replays_with_new_lengths_and_new_dropout():
    q, k, v = reference.inputs("cuda", BF16, L=1, S=4096, E=64)
    lengths = _ints("cuda", 8, 8)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = tw.attention(q, k, v, key_lengths=lengths)
        dropped = tw.attention(q, k, v, dropout=0.5)
    tw.attention(k, k, v)
    markers = torch.ones(1 << 20, device="cuda")
    lengths.copy_(_ints("cuda", 4000, 77))
    graph.replay()
    first = dropped.clone()
    graph.replay()
    assert torch.equal(out, tw.attention(q, k, v, key_lengths=lengths))
    assert not torch.equal(dropped, first)
    assert markers.all()
