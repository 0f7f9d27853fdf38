"""`flash_attn_with_kvcache` and `fwd_kvcache`."""

import math
from functools import partial

import pytest
import torch

import flash_reference as ref
import reference
from cache_reference import paged, rotated, tables
from tilewright.dropin import flash_attn2 as fa

SLOTS = 48


def _ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def _filled(device, dtype, starts, lengths):
    """Two caches with NaN in every slot that is not in use."""
    caches = ref.inputs(device, dtype, B=len(lengths), S=SLOTS)[1:]
    for cache in caches:
        for row, start, length in zip(cache, starts, lengths, strict=True):
            row[:start] = row[length:] = math.nan
    return caches


def _expected(starts, lengths, options, rotary, q, k_cache, v_cache, k, v):
    if rotary:
        moving = options.get("causal") or options.get("window_size", (-1, -1)) != (-1, -1)
        first = torch.tensor(lengths, device=q.device)[:, None]
        steps = [torch.arange(x.shape[1], device=q.device) * step for x, step in ((q, moving), (k, 1))]
        q, k = (
            rotated(x.transpose(1, 2), *rotary[:2], first + step, rotary[2]).transpose(1, 2)
            for x, step in zip((q, k), steps, strict=True)
        )
    keys, values = (
        [torch.cat([cache[b, starts[b] : lengths[b]], new[b]]) for b in range(len(q))]
        for cache, new in ((k_cache, k), (v_cache, v))
    )
    return [torch.stack(x) for x in ref.each_sequence(q, keys, values, **options)]


@pytest.mark.parametrize("layout", ["dense", "larger", "batch index", "left padding", "paged"])
@pytest.mark.parametrize("name", ref.OPTION_NAMES)
def test_append_and_attend(device, layout, name):
    options, case = ref.option_sets(device, batch=3)[name], ref.OPTION_NAMES.index(name)
    dtype = (torch.float32, torch.bfloat16)[case % 2]
    starts, lengths = [0, 5, 45] if layout == "left padding" else [0, 0, 0], [0, 17, 45]
    q, k, v = ref.inputs(device, dtype, B=3, L=(2, 3, 1)[case % 3], S=3)
    rotary = () if case == 2 else (*tables(SLOTS, 6, device, dtype), case < 3)
    before = _filled(device, dtype, starts, lengths)
    caches, placing = [x.clone() for x in before], {}
    if layout == "paged":
        *caches, placing["block_table"] = paged(caches, 16)
    elif layout == "left padding":
        placing["cache_leftpad"] = _ints(starts, device)
    elif layout == "larger":
        caches = [x[[0, 1, 2, 0]] for x in caches]
    elif layout == "batch index":
        caches, placing["cache_batch_idx"] = [x[[1, 0, 2, 0]] for x in caches], _ints([3, 0, 2], device)
    seqlens = _ints(lengths, device)
    turning = dict(zip(("rotary_cos", "rotary_sin", "rotary_interleaved"), rotary, strict=False))
    attend = partial(fa.flash_attn_with_kvcache, return_softmax_lse=True, **options, **placing)
    results = attend(q, *caches, k, v, cache_seqlens=seqlens, num_splits=case, **turning)
    ref.assert_results(results, partial(_expected, starts, lengths, options, rotary), [q, *before, k, v])
    assert seqlens.tolist() == lengths

    rows = placing.get("block_table", placing.get("cache_batch_idx", slice(3)))
    after = [x[rows].reshape(before[0].shape) for x in caches]
    for b, length in enumerate(lengths):
        at = length + torch.arange(3, device=device)[None]
        new = k[b, None].transpose(1, 2)
        exact, plain = (rotated(x, *rotary[:2], at, rotary[2]) if rotary else x for x in (new.double(), new))
        reference.assert_matches(after[0][b, None, length : length + 3].transpose(1, 2), exact, plain)
        before[0][b, length : length + 3], before[1][b, length : length + 3] = after[0][b, length : length + 3], v[b]
    torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("length", [None, 0, 17])
def test_without_new_keys(device, length):
    q, k, v = ref.inputs(device, L=2, S=SLOTS)
    results = fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, causal=True, return_softmax_lse=True)
    ref.assert_results(results, partial(ref.attention, causal=True), [q, k[:, :length], v[:, :length]])
    torch.testing.assert_close(fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, causal=True), results[0])


def test_stale_slots_change_no_bit(backend):
    q = ref.inputs(backend, L=1)[0]
    *caches, table = paged(_filled(backend, torch.float32, [0, 0], [17, 1]), 16)
    attend = partial(fa.flash_attn_with_kvcache, q, cache_seqlens=_ints([17, 1], backend), block_table=table)
    assert torch.equal(attend(*caches), attend(*[x.nan_to_num() for x in caches]))


def test_low_level(device):
    options, lengths = ref.option_sets(device)["everything"] | {"softmax_scale": 0.3}, [9, 30]
    q, k, v = ref.inputs(device, L=2)
    caches, rotary = _filled(device, torch.float32, [1, 2], lengths), (*tables(SLOTS, 8, device), False)
    out = torch.full_like(q, math.nan)
    placing = (_ints([0, 1], device), _ints([1, 2], device), None)
    results = fa.fwd_kvcache(
        q,
        *caches,
        k,
        v,
        _ints(lengths, device),
        *rotary[:2],
        *placing,
        options["alibi_slopes"],
        out,
        0.3,
        True,
        9,
        4,
        2,
    )
    assert results[0] is out
    ref.assert_results(results, partial(_expected, [1, 2], lengths, options, rotary), [q, *caches, k, v])


def test_backward_raises_but_forward_works(device):
    q, k, v = (x.requires_grad_() for x in ref.inputs(device, L=1))
    caches = _filled(device, torch.float32, [0, 0], [5, 5])
    out = fa.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=5)
    assert torch.equal(caches[0][:, 5:6], k)
    assert torch.equal(out, fa.flash_attn_with_kvcache(q.detach(), *caches, cache_seqlens=6))
    with pytest.raises(RuntimeError, match="flash_attn_with_kvcache has no backward"):
        out.sum().backward()


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_the_write_survives_compilation(device, compiler):
    torch.compiler.reset()
    compiled = torch.compile(fa.flash_attn_with_kvcache, fullgraph=True, dynamic=True, backend=compiler)
    rotary, caches = tables(SLOTS, 8, device), torch.zeros(2, 2, 2, SLOTS, 2, 16, device=device)
    for step, (used, added) in enumerate(((0, 7), (7, 5))):
        q, k, v = ref.inputs(device, L=added)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            outs = [
                attend(q, *own, k, v, *rotary, _ints([used, used], device), causal=True)
                for attend, own in zip((compiled, fa.flash_attn_with_kvcache), caches, strict=True)
            ]
        assert torch.equal(*outs)
        assert torch.equal(*caches)
        assert torch.equal(caches[0, 1, :, used : used + added], v)


X = torch.ones(2, 3, 2, 16)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (IndexError, "pass the end", {"cache_seqlens": _ints([0, 6])}),
        (IndexError, r"page_table\[1,0\] is 2", {"block_table": _ints([[0, 1], [2, 0]]), "cache_seqlens": 8}),
        (IndexError, r"page_table\[1,0\] is 2", {"cache_batch_idx": _ints([0, 2])}),
        (IndexError, "key_starts", {"cache_leftpad": _ints([0, 7])}),
        (IndexError, "position 4", {"rotary_cos": torch.ones(4, 8), "rotary_sin": torch.ones(4, 8)}),
        (ValueError, "not both", {"cache_batch_idx": _ints([0, 1]), "block_table": _ints([[0], [1]])}),
        (ValueError, "needs k, v and cache_seqlens", {"cache_seqlens": None}),
        (ValueError, "needs k, v and cache_seqlens", {"v": None}),
        (ValueError, "k_cache has batch 2", {"q": torch.ones(3, 3, 2, 16)}),
        (reference.INVALID, "query must have dtype", {"q": X.half()}),
        (reference.INVALID, "does not divide", {"q": torch.ones(2, 3, 3, 16)}),
        (ValueError, "alibi_slopes", {"alibi_slopes": torch.ones(3)}),
    ],
)
def test_bad_input_raises_before_any_write(error, message, changes):
    caches = torch.zeros(2, 2, 8, 2, 16)
    arguments = {"q": X, "k_cache": caches[0], "v_cache": caches[1], "k": X, "v": X, "cache_seqlens": 2}
    with pytest.raises(error, match=message):
        fa.flash_attn_with_kvcache(**arguments | changes)
    assert not caches.any()


@pytest.mark.parametrize(("batch", "added"), [(0, 1), (2, 0), (2, 1)])
def test_inference_mode_and_empty_steps(device, batch, added):
    with torch.inference_mode():
        q, k, v = ref.inputs(device, B=batch, L=1, S=added)
        caches = torch.zeros(2, batch, 4, 2, 16, device=device)
        out = fa.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)
    torch.testing.assert_close(out, v.repeat_interleave(2, 2) if added else torch.zeros_like(q))
