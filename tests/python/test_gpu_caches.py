"""`tw.append_cache` on GPUs. Each set of dtypes and alignments is a kernel to compile, so the tests share a few."""

import math

import pytest
import torch

import reference
import tilewright as tw
from cache_reference import rotated, tables

MARKER = 77.0


def _caches(device, pages=2, page=8):
    return [torch.full((pages, 2, page, 16), MARKER, device=device) for _ in range(2)]


def _append(device, caches, key, **options):
    """With lists as tensors. Returns the query once the device has finished."""
    options = {name: torch.tensor(x, device=device) if isinstance(x, list) else x for name, x in options.items()}
    query = tw.append_cache(*caches, key, key, **options)
    caches[0].cpu()
    return query


@pytest.mark.parametrize("tokens", [40, 600])
def test_slots_skip_negatives_and_keep_the_last_duplicate(gpu, tokens):
    k, v = torch.randn(2, 2, 2, tokens, 16).to(gpu)
    slots = torch.randint(-9, 40, (2, tokens))
    # With many tokens, slots this far apart are claimed through the same word.
    far = 64 * slots.numel()
    slots[1, -9:] += far
    caches, expected = (_caches(device, far // 8 + 5) for device in (gpu, "cpu"))
    for n, slot in enumerate(slots.flatten().tolist()):
        for cache, x in zip(expected, (k, v), strict=True):
            if slot >= 0:
                cache[slot // 8, :, slot % 8] = x[n // tokens, :, n % tokens]
    tw.append_cache(*caches, k, v, slots=slots.to(gpu))
    torch.testing.assert_close(caches, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(
    ("dtype", "size", "pairs", "interleaved"),
    [
        (torch.float32, 16, 4, False),
        pytest.param(torch.bfloat16, 40, 16, True, marks=pytest.mark.full),
        pytest.param(torch.float16, 9, 3, False, marks=pytest.mark.full),
    ],
)
def test_packed_tokens_are_rotated_into_their_pages(gpu, dtype, size, pairs, interleaved):
    q, k, v = reference.inputs(gpu, dtype, B=1, H=20, L=12, E=size)
    cos, sin = tables(12, pairs, gpu, dtype)
    caches = [q.new_full((9, 2, 4, size), MARKER) for _ in range(2)]
    table = torch.randperm(9).view(3, 3).to(gpu)
    lengths, offsets = (torch.tensor(x, device=gpu) for x in ([5, 2, 0], [1, 8, 8, 11]))
    options = {"query": q, "cos": cos, "sin": sin, "interleaved": interleaved}
    query = tw.append_cache(*caches, k, v, key_lengths=lengths, page_table=table, offsets=offsets, **options)

    places = torch.tensor([*range(5, 12), *range(3)], device=gpu)
    written = table[[0] * 7 + [2] * 3, places // 4], slice(None), places % 4
    keys, values = (cache[written].transpose(0, 1)[None] for cache in caches)
    for actual, x in ((query[:, :, 1:11], q[:, :, 1:11]), (keys, k[:, :, 1:11])):
        reference.assert_matches(actual, *(rotated(y, cos, sin, places[None], interleaved) for y in (x.double(), x)))
    assert torch.equal(values, v[:, :, 1:11])
    assert not query[:, :, [0, 11]].any()
    assert [int((cache != MARKER).sum()) for cache in caches] == [keys.numel()] * 2


def test_fp8_in_the_layouts_of_vllm(gpu):
    k, v = (300 * torch.randn(2, 1, 2, 8, 32)).to(gpu, torch.bfloat16)
    key_cache = k.new_zeros(2, 2, 2, 4, 16).to(torch.float8_e4m3fn).transpose(2, 3)
    value_cache = k.new_zeros(2, 2, 32, 4).to(torch.float8_e4m3fn).mT
    scales = torch.tensor([0.37, 2], device=gpu)
    slots = torch.arange(8, device=gpu, dtype=torch.int32)[None]
    tw.append_cache(key_cache, value_cache, k, v, slots=slots, key_scale=scales[0], value_scale=scales[1])
    for cache, x, scale in zip((key_cache, value_cache), (k, v), scales, strict=True):
        expected = (x.float() / scale[None]).clamp(-448, 448).to(cache.dtype).float()
        assert torch.equal(cache.float().transpose(0, 1).reshape(x.shape), expected)


@pytest.mark.parametrize(
    ("options", "written"),
    [
        ({"key_lengths": [0, 6]}, 3),
        ({"key_lengths": [0, -1]}, 3),
        ({"key_lengths": [0, 1 << 62]}, 3),
        ({"key_lengths": [0, 5], "key_starts": [0, 9]}, 3),
        ({"key_lengths": [0, 7], "page_table": [[0, 0], [1, 2]]}, 4),
        ({"key_lengths": [0, 7], "page_table": [[0, 0], [1, -1]]}, 4),
        ({"key_lengths": [0, 0], "offsets": [0, 3, 1]}, 3),
        ({"key_lengths": [0, 0], "offsets": [0, 2, 4]}, 2),
        ({"slots": [[0, 1, 2], [3, 16, 1 << 40]]}, 4),
    ],
)
def test_a_bad_place_is_left_out_and_raised_by_the_next_call(gpu, options, written):
    pools = _caches(gpu, pages=4)
    caches = [pool[1:3] for pool in pools]
    key = torch.ones(1 if "offsets" in options else 2, 2, 3, 16, device=gpu)
    _append(gpu, caches, key, **options)
    assert [int((pool != MARKER).sum()) for pool in pools] == [written * 2 * 16] * 2
    good = {"slots": [[-1] * 3] * len(key)}
    with pytest.raises(IndexError, match=r"earlier call.*page_table out of range in append_cache"):
        _append(gpu, caches, key, **good)
    _append(gpu, caches, key, **good)


@pytest.mark.parametrize(
    ("options", "keys", "values", "queries"),
    [
        ({"positions": [[0, 6, -1]]}, [0, 1, 1], [0, 0, 0], [0, 1, 1]),
        ({"query_positions": [[1 << 40, 0, 0]]}, [0, 0, 0], [0, 0, 0], [1, 0, 0]),
        ({"key_scale": [0.0], "value_scale": [math.inf]}, [1, 1, 1], [1, 1, 1], [0, 0, 0]),
        ({"key_lengths": [-1]}, [0, 0, 0], [0, 0, 0], [1, 1, 1]),
    ],
)
def test_a_bad_position_or_scale_gives_nan_and_is_raised_by_the_next_call(gpu, options, keys, values, queries):
    caches, key = _caches(gpu, pages=1), torch.ones(1, 2, 3, 16, device=gpu)
    cos, sin = tables(6, 4, gpu)
    query = _append(gpu, caches, key, **{"key_lengths": [0]} | options, query=key, cos=cos, sin=sin)
    for x, expected in zip((*caches, query), (keys, values, queries), strict=True):
        assert x[0, :, :3].isnan().float().mean((0, 2)).tolist() == expected
    with pytest.raises(IndexError, match=r"earlier call.*in append_cache"):
        _append(gpu, caches, key, key_lengths=[0])


def test_fp64_is_refused(gpu):
    caches = [x.double() for x in _caches(gpu)]
    with pytest.raises(reference.INVALID, match="key has dtype float64"):
        _append(gpu, caches, caches[0].clone(), key_lengths=[0, 0])
