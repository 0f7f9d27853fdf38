"""`tw.append_cache`."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import reference
import tilewright as tw
from cache_reference import rotated, tables
from tilewright._native import ops

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]
MARKER = 77.0


def _caches(device, *shape, dtype=torch.float32):
    return [torch.full(shape, MARKER, device=device).to(dtype) for _ in range(2)]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=4),
    st.sampled_from([1, 3, 16]),
    st.sampled_from(reference.DTYPES),
    st.permutations(range(4)),
)
def test_packed_tokens_reach_their_pages_and_nothing_else(device, sequences, page, dtype, order):
    assume(device == "cpu" or dtype != torch.float64)
    used, added = (torch.tensor(x, device=device) for x in zip(*sequences, strict=True))
    per_sequence = -(-40 // page)
    table = torch.randperm(len(used) * per_sequence).view(len(used), -1).to(device)
    offsets = torch.cat([added.new_zeros(1), added.cumsum(0)]) + 1
    k, v = torch.randn(2, 1, 2, int(offsets[-1]) + 1, 12).to(device, dtype)[..., ::2]
    shape = (table.numel(), 2, page, 6)
    caches = _caches(device, *[shape[d] for d in order], dtype=dtype)
    caches = [x.permute([order.index(d) for d in range(4)]) for x in caches]
    expected = [x.clone() for x in caches]
    for n in range(len(used)):
        for t in range(added[n]):
            slot = int(used[n]) + t
            for cache, x in zip(expected, (k, v), strict=True):
                cache[table[n, slot // page], :, slot % page] = x[0, :, offsets[n] + t]
    tw.append_cache(
        caches[0].unflatten(3, (2, 3)), caches[1], k, v, key_lengths=used, page_table=table, offsets=offsets
    )
    torch.testing.assert_close(caches, expected, rtol=0, atol=0)


def test_slots_skip_negatives_and_keep_the_last_duplicate(device, set_threads):
    k, v = torch.randn(2, 2, 4, 600, 64).to(device)
    slots = torch.randint(-9, 40, (2, 600)).to(device)
    expected = _caches(device, 5, 4, 8, 64)
    for n, slot in enumerate(slots.flatten().tolist()):
        for cache, x in zip(expected, (k, v), strict=True):
            if slot >= 0:
                cache[slot // 8, :, slot % 8] = x[n // 600, :, n % 600]
    for threads in (1, 2):
        set_threads(threads)
        caches = _caches(device, 5, 4, 8, 64)
        assert tw.append_cache(*caches, k, v, slots=slots) is None
        torch.testing.assert_close(caches, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("pairs", "explicit"), [(8, False), (3, True)])
def test_rotary(device, dtype, interleaved, pairs, explicit):
    q, k, v = reference.inputs(device, dtype, L=5, Ev=7)
    cos, sin = tables(30, pairs, device, dtype)
    lengths = torch.tensor([0, 9], device=device)
    at = torch.randint(30, (2, 5)).to(device) if explicit else lengths[:, None] + torch.arange(5, device=device)
    key_cache, value_cache = (q.new_zeros(2, 2, 14, size) for size in (16, 7))
    originals = [x.clone() for x in (q, k, v)]
    options = {"cos": cos, "sin": sin, "interleaved": interleaved, "positions": at if explicit else None}
    query = tw.append_cache(key_cache, value_cache, k, v, key_lengths=lengths, query=q, **options)
    for actual, x in ((query, q), (torch.stack([key_cache[0, :, :5], key_cache[1, :, 9:]]), k)):
        exact, plain = (rotated(y, cos, sin, at, interleaved) for y in (x.double(), x))
        reference.assert_matches(actual, exact, plain)
    assert torch.equal(value_cache[1, :, 9:], v[1])
    torch.testing.assert_close([q, k, v], originals, rtol=0, atol=0)


def test_packed_rotary_counts_within_each_sequence(device):
    q, k, v = reference.inputs(device, B=1, L=7)
    cos, sin = tables(9, 8, device)
    lengths, offsets = torch.tensor([4, 0], device=device), torch.tensor([1, 3, 6], device=device)
    caches = _caches(device, 2, 2, 9, 16)
    query = tw.append_cache(*caches, k, v, key_lengths=lengths, offsets=offsets, query=q, cos=cos, sin=sin)
    at = torch.tensor([[4, 5, 0, 1, 2]], device=device)
    torch.testing.assert_close(query[:, :, 1:6], rotated(q[:, :, 1:6], cos, sin, at, False))
    assert not query[:, :, [0, 6]].any()


@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("scale", [1.0, 0.37])
def test_fp8_rounds_every_half_float_to_nearest_and_saturates(device, dtype, scale):
    x = torch.arange(1 << 16).to(torch.int16).view(torch.float16).view(1, 1, 256, 256).to(device)
    caches = _caches(device, 1, 1, 256, 256, dtype=dtype)
    scales = {"key_scale": torch.tensor(scale, device=device), "value_scale": torch.tensor([8 * scale], device=device)}
    tw.append_cache(*caches, x, x, key_lengths=torch.tensor([0], device=device), **scales)
    largest = torch.finfo(dtype).max
    for cache, divisor in zip(caches, scales.values(), strict=True):
        expected = (x.float() / divisor.reshape(1)).clamp(-largest, largest).to(dtype)
        assert torch.equal(cache.float().isnan(), x.isnan())
        assert torch.equal(cache.view(torch.uint8)[~x.isnan()], expected.view(torch.uint8)[~x.isnan()])


def test_a_page_past_two_to_the_31():
    storage = torch.empty((1 << 31) + 64, dtype=torch.uint8).view(torch.float8_e4m3fn)
    caches = [storage.as_strided((3, 1, 2, 8), (1 << 30, 16, 8, 1), offset) for offset in (0, 16)]
    k, v = torch.arange(16.0).view(2, 1, 1, 1, 8)
    tw.append_cache(*caches, k, v, slots=torch.tensor([[5]]))
    assert [x[2, 0, 1].float().tolist() for x in caches] == [x.flatten().tolist() for x in (k, v)]


def _ints(*values):
    return torch.tensor(values)


K, COS = torch.ones(2, 2, 3, 8), torch.ones(6, 4)
PAGED = {"page_table": _ints([0, 1], [1, 0]), "key_lengths": _ints(0, 8)}
PACKED = {"key": K[:1], "value": K[:1]}
BY_SLOT = {"key_lengths": None, "slots": _ints([0, 1, 2], [3, 4, 5])}


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (IndexError, "pass the end", {"key_lengths": _ints(0, 6)}),
        (IndexError, r"key_lengths\[1\] is -1", {"key_lengths": _ints(0, -1)}),
        (IndexError, r"key_starts\[1\] is 9", {"key_starts": _ints(0, 9)}),
        (IndexError, r"page_table\[1,1\] is 2", PAGED | {"page_table": _ints([0, 1], [1, 2])}),
        (IndexError, r"page_table\[1,0\] is -1", PAGED | {"page_table": _ints([0, 1], [-1, 0])}),
        (IndexError, r"offsets\[2\] is 1", PACKED | {"offsets": _ints(0, 2, 1)}),
        (IndexError, r"slots\[1,2\] is 16", BY_SLOT | {"slots": _ints([0, 1, 2], [3, 4, 16])}),
        (IndexError, "key.* has position 6", {"cos": COS, "sin": COS}),
        (
            IndexError,
            "query.* has position 6",
            {"cos": COS, "sin": COS, "key_lengths": _ints(0, 3), "query": K.tile(2, 1)},
        ),
        (reference.INVALID, "either slots or key_lengths", {"key_lengths": None}),
        (reference.INVALID, "slots leave no use", BY_SLOT | {"page_table": _ints([0], [1])}),
        (reference.INVALID, "need positions", BY_SLOT | {"cos": COS, "sin": COS}),
        (reference.INVALID, "need cos and sin", {"interleaved": True}),
        (reference.INVALID, "sin is missing", {"cos": COS}),
        (reference.INVALID, "more than half", {"cos": COS.T, "sin": COS.T}),
        (reference.INVALID, "key_lengths must have 2 entries", {"key_lengths": _ints(0)}),
        (reference.INVALID, "key_cache must have batch 1", PACKED | {"key_lengths": _ints(0)}),
        (reference.INVALID, "key_cache must have the heads", {"key": K[..., :4]}),
        (reference.INVALID, "value must have shape", {"value": K[:, :, :2]}),
        (reference.INVALID, "key_cache has dtype", {"key": K.half(), "value": K.half()}),
        (reference.INVALID, "does not divide", {"query": torch.ones(2, 3, 1, 8)}),
        (reference.INVALID, "value_scale must be positive", {"value_scale": torch.tensor(math.nan)}),
        (reference.INVALID, "cannot be broadcast", {"value_cache": torch.zeros(8).expand(2, 2, 8, 8)}),
        (RuntimeError, "value requires grad", {"value": K.clone().requires_grad_()}),
        (RuntimeError, "value is on meta", {"value": K.to("meta")}),
    ],
)
def test_bad_input_raises_before_any_write(error, message, changes):
    caches = _caches("cpu", 2, 2, 8, 8)
    arguments = {"key_cache": caches[0], "value_cache": caches[1], "key": K, "value": K, "key_lengths": _ints(0, 5)}
    with pytest.raises(error, match=message):
        tw.append_cache(**arguments | changes)
    assert all((cache == MARKER).all() for cache in caches)


def test_pages_before_the_start_need_not_exist():
    caches = _caches("cpu", 2, 2, 8, 8)
    tw.append_cache(*caches, K, K, **PAGED | {"page_table": _ints([0, -1], [-1, 1]), "key_starts": _ints(0, 8)})
    assert (caches[0][:, :, :3] == 1).all()


def test_backward_notices_a_write():
    caches = _caches("cpu", 2, 2, 8, 8)
    out = tw.attention(K.clone().requires_grad_(), *caches)
    tw.append_cache(*caches, K, K, key_lengths=_ints(0, 5))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_opcheck(device):
    q, k, v = reference.inputs(device, L=3)
    places = (None, torch.tensor([0, 4], device=device), None, None, None)
    rotation = (q, torch.zeros_like(q), *tables(8, 8, device), None, None, 1)
    arguments = (*_caches(device, 2, 2, 8, 16), k, v, *places, None, None, *rotation)
    torch.library.opcheck(ops.append_cache.default, arguments)


@pytest.mark.parametrize("packed", [False, True])
def test_attention_appends_in_the_same_call(device, packed):
    q, k, v = reference.inputs(device, L=3, S=23)
    cos, sin = (f(torch.rand(32, 4, device=device) * 6) for f in (torch.cos, torch.sin))
    caches = _caches(device, 2, 2, 32, 16)
    for cache, x in zip(caches, (k, v), strict=True):
        cache[:, :, :20] = x[:, :, :20]

    def turned(x):
        c, s = cos[20:23], sin[20:23]
        return torch.cat([x[..., :4] * c - x[..., 4:8] * s, x[..., :4] * s + x[..., 4:8] * c, x[..., 8:]], -1)

    def arranged(x):
        return x.transpose(0, 1).flatten(1, 2)[None] if packed else x

    new = tw.Append(arranged(k[:, :, 20:]), arranged(v[:, :, 20:]), cos, sin)
    options = {"key_lengths": torch.tensor([20, 20], device=device), "mask": tw.masks.causal}
    if packed:
        options["query_offsets"] = torch.tensor([0, 3, 6], device=device)
    out = tw.attention(arranged(q), *caches, append=new, **options)
    keys = torch.cat([k[:, :, :20], turned(k[:, :, 20:])], 2)
    torch.testing.assert_close(caches[0][:, :, :23], keys)
    expected = reference.attention(turned(q).double(), keys.double(), v.double(), mask=reference.causal(3, 23))[0]
    torch.testing.assert_close(out, arranged(expected).float())
    with pytest.raises(ValueError, match="key_lengths"):
        tw.attention(q, *caches, append=new)


@pytest.mark.parametrize("rotates", [False, True])
def test_inputs_that_are_views_of_the_caches_are_read_before_any_write(backend, rotates):
    caches = torch.randn(2, 2, 2, 12, 16).to(backend)
    expected = caches.clone()
    options = {"key_lengths": torch.tensor([1, 3], device=backend)}
    if rotates:
        options["cos"], options["sin"] = torch.randn(2, 12, 8).to(backend)

    def get_inputs(pool):
        """Keys shift within their own cache, and values and queries come from the other one."""
        return pool[0, :, :, :6], pool[0, :, :, 2:8].transpose(0, 1), pool[1, :, :, 1:7]

    key, value, query = (x.clone() for x in get_inputs(expected))
    expected_query = tw.append_cache(*expected, key, value, query=query, **options)
    key, value, query = get_inputs(caches)
    actual_query = tw.append_cache(*caches, key, value, query=query, **options)
    assert torch.equal(caches, expected)
    assert torch.equal(actual_query, expected_query if rotates else query)


def test_values_are_written_last_where_the_caches_overlap(backend):
    key_cache, _ = _caches(backend, 2, 2, 8, 24)
    key, value = torch.randn(2, 2, 3, 24).to(backend), torch.randn(2, 2, 3, 16).to(backend)
    expected = key_cache.clone()
    expected[:, :, 2:5] = torch.cat([value, key[..., 16:]], -1)
    tw.append_cache(key_cache, key_cache[..., :16], key, value, key_lengths=torch.tensor([2, 2], device=backend))
    assert torch.equal(key_cache, expected)


def test_indices_that_overlap_a_cache_raise_before_any_write(device):
    key_cache, value_cache = torch.zeros(2, 1, 1, 4, 8, device=device)
    rows = torch.ones(1, 1, 2, 8, device=device)
    with pytest.raises(reference.INVALID, match="key_lengths overlaps"):
        tw.append_cache(key_cache, value_cache, rows, rows, key_lengths=key_cache.view(torch.int32)[0, 0, 0, :1])
    assert not key_cache.any()
