"""FBGEMM's caches of an FP8 dtype, which have a scale per sequence and head."""

import pytest
import torch

from quant_reference import same
from test_fbgemm_tokens import BF16, E4M3, HEADS, SLOTS, B, D, assert_rounded, int32, rotated, tokens
from tilewright.dropin import fbgemm

QUERY_HEADS = 4
PARTS = [QUERY_HEADS, HEADS, HEADS]


@pytest.fixture(autouse=True)
def _on_device(device):
    with torch.device(device):
        yield


def cast(x):
    return x.clamp(-448, 448).to(E4M3)


def state(batch=B, slots=SLOTS):
    """Caches, scales, and the options that name those."""
    scales = 2.0 ** torch.randint(-9, -3, (2, B, HEADS))
    return torch.zeros(2, batch, slots, HEADS, D).to(E4M3), scales, {"qparam_k": scales[0], "qparam_v": scales[1]}


def test_given_scales():
    (q, k, v), (caches, scales, named) = tokens(B), state()
    fbgemm.nope_qkv_decoding(q, k, v, *caches, int32(1, 1, 1), cache_logical_dtype_int=1, **named)
    codes = cast(torch.stack([k, v]) / scales[..., None])
    assert same(caches[:, :, 1], codes)
    decoded = torch.stack(fbgemm.dequantize_fp8_cache(*caches, int32(2, 2, 2), **named))
    assert same(decoded[:, :, 1], codes.float() * scales[..., None])


def test_pages_are_decoded_with_their_sequences_scales():
    (q, k, v), (caches, scales, named) = tokens(4), state(1, 5 * 4)
    batch, positions, slots = int32(0, 0, 1, 2), int32(0, 4, 3, 2), [16, 4, 3, 10]
    # Entries past a sequence's end may be anything.
    paging = {"block_tables": int32(4, 1, 0, 4, 2, -9).view(B, 2), "page_size": 4}
    fbgemm.nope_qkv_varseq_prefill(q, k, v, *caches, batch, positions, cache_logical_dtype_int=1, **paging, **named)
    decoded = torch.stack(fbgemm.dequantize_fp8_cache(*caches, int32(5, 4, 3), **paging, **named))
    factors = scales[:, batch, :, None]
    assert same(decoded[:, 0, slots], cast(torch.stack([k, v]) / factors).float() * factors)


def test_a_shared_page_needs_equal_scales(device):
    caches, scales, named = state(1, 3 * 4)
    caches = torch.ones(caches.shape).to(E4M3)
    arguments = {"block_tables": int32(1, 0, 1).view(B, 1), "page_size": 4, **named}
    if device == "cpu":
        with pytest.raises(ValueError, match="share page 1 of block_tables differ in qparam_k"):
            fbgemm.dequantize_fp8_cache(*caches, int32(1, 1, 3), **arguments)
    else:
        assert fbgemm.dequantize_fp8_cache(*caches, int32(1, 1, 3), **arguments)[0][0, 4:7].isnan().all()
    scales[:, 2] = scales[:, 0]
    decoded = torch.stack(fbgemm.dequantize_fp8_cache(*caches, int32(1, 1, 3), **arguments))
    assert same(decoded[:, 0, 4:7], scales[:, 0, None, :, None].expand(2, 3, HEADS, D))


@pytest.mark.parametrize("kind", ["e4m3", "fp8 bytes", "int4"])
def test_nan_past_kv_seqlen_decodes_to_zero(kind):
    """Bytes of 0xFF are NaN, both as FP8 values and as float16 scales."""
    row_bytes = {"e4m3": D, "fp8 bytes": D + 4, "int4": D // 2 + 4}[kind]
    cache = torch.full((B, 4, HEADS, row_bytes), 0xFF, dtype=torch.uint8)
    cache, named = (cache.view(E4M3), state()[2]) if kind == "e4m3" else (cache, {})

    def check_used_slots(results, expected):
        for decoded in results:
            assert (decoded != 0).any(-1).any(-1).flatten().nonzero().flatten().tolist() == expected

    decode = fbgemm.dequantize_int4_cache if kind == "int4" else fbgemm.dequantize_fp8_cache
    check_used_slots(decode(cache, cache, int32(1, 0, 4), **named), [0, 8, 9, 10, 11])
    check_used_slots(decode(cache, cache, int32(1, 2), **named), [0, 4, 5])
    if kind != "int4":
        pool, paging = cache.flatten(0, 1)[None], {"block_tables": int32(5, 1, -7, 99, 3, 0).view(B, 2), "page_size": 2}
        check_used_slots(decode(pool, pool, int32(3, 0, 1), **named, **paging), [2, 6, 10, 11])


def test_the_registered_decoder_compiles_with_pages():
    fbgemm.register("fbgemm_under_test")
    caches, _, named = state(1, 3 * 4)
    arguments = *torch.ones(caches.shape).to(E4M3), int32(1, 4, 3)
    options = {"block_tables": int32(2, 0, 1).view(B, 1), "page_size": 4, **named}
    compiled = torch.compile(torch.ops.fbgemm_under_test.dequantize_fp8_cache, fullgraph=True, backend="aot_eager")
    expected = fbgemm.dequantize_fp8_cache(*arguments, **options)
    assert same(torch.stack(compiled(*arguments, **options)), torch.stack(expected))


def test_finite_slots_past_kv_seqlen_are_decoded():
    caches, scales, named = state()
    decoded = torch.stack(fbgemm.dequantize_fp8_cache(*torch.ones(caches.shape).to(E4M3), int32(0, 1, 0), **named))
    assert same(decoded, scales[:, :, None, :, None].expand_as(decoded))


@pytest.mark.parametrize("page", [-1, 3, 4])
def test_decoding_refuses_a_page_out_of_range(device, page):
    if device != "cpu":
        pytest.skip("PyTorch's index check ends a GPU's context")
    caches, _, named = state(1, 3 * 4)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        fbgemm.dequantize_fp8_cache(
            *caches, int32(1, 1, 1), block_tables=int32(0, 1, page)[:, None], page_size=4, **named
        )


def test_a_first_prefill_beside_a_later_one():
    """Sequence 0 is new, sequence 1 has no token, and sequence 2 has its scales. The last token is padding."""
    qkv, (caches, scales, named) = torch.cat(tokens(5), 1), state()
    qkv[0, -1, 0], qkv[4] = 300, 1000
    batch, positions, ready = int32(0, 0, 2, 2, 77), int32(0, 1, 5, 6, -1), torch.tensor([0, 0, 1, 1, 0]).bool()
    given, old_scales, amax = qkv.clone(), scales.clone(), torch.full((B, sum(PARTS)), 2.5)
    options = {"cache_logical_dtype_int": 1, "amax_qkv": amax, "kv_quant_scale_precomputed": ready, **named}
    out = fbgemm.rope_qkv_varseq_prefill(*qkv.split(PARTS, 1), *caches, batch, positions, 1e4, **options)
    assert_rounded(qkv[:4, :-HEADS], rotated(given, positions)[:4, :-HEADS])
    assert torch.equal(out, qkv[:, :QUERY_HEADS]) and torch.equal(qkv[:, -HEADS:], given[:, -HEADS:])
    assert same(amax, torch.stack([qkv[:2], 0 * qkv[:2], qkv[2:4]]).abs().amax((1, 3)).clamp(min=2.5))
    assert caches.float().any((0, 3, 4)).nonzero().tolist() == [[2, 5], [2, 6]]

    expected, codes = caches.float(), torch.empty(5, QUERY_HEADS, D, dtype=E4M3)
    of_queries = fbgemm.quantize_qkv_per_head(amax, qkv, positions, batch, ready, *caches, codes, B, **named)
    reach = torch.tensor(448.0)
    largest = amax[:, :QUERY_HEADS].amax(1) * torch.tensor([1, 0, 1]) / reach
    assert same(of_queries, largest[:, None].expand(B, HEADS))
    assert same(codes[:4], cast(qkv[:4, :QUERY_HEADS] * (1 / largest[batch[:4], None, None])))
    old_scales[:, 0] = (64 * amax[0, QUERY_HEADS:]).clamp(max=12000).view(2, HEADS) / reach
    assert same(scales, old_scales)
    new = torch.stack(qkv[:2].split(PARTS, 1)[1:])
    expected[:, 0, :2] = cast(new * (1 / scales[:, :1, :, None])).float()
    assert same(caches, expected)


def test_decoding_quantises_only_the_queries():
    qkv, (caches, _, named), amax = torch.cat(tokens(B), 1), state(), torch.zeros(B, sum(PARTS))
    options, positions = {"cache_logical_dtype_int": 1, "k_norm": True, "amax_qkv": amax, **named}, int32(3, 0, 7)
    out = fbgemm.nope_qkv_decoding(*qkv.split(PARTS, 1), *caches, positions, **options)
    before, codes = caches.clone(), torch.empty(B, QUERY_HEADS, D, dtype=E4M3)
    scales = fbgemm.quantize_qkv_per_head(amax, qkv, positions, None, None, *caches, codes, B)
    assert same(caches, before) and codes.float().abs().amax((1, 2)).tolist() == [448] * B
    assert same(codes, cast(out * (1 / scales[:, :1, None])))


@pytest.mark.full
def test_both_steps_compile():
    def step(qkv, amax, caches, scales, codes):
        named = {"qparam_k": scales[0], "qparam_v": scales[1]}
        options = {"cache_logical_dtype_int": 1, "amax_qkv": amax, "kv_quant_scale_precomputed": ready, **named}
        fbgemm.rope_qkv_varseq_prefill(
            *[qkv[:, a:b] for a, b in ((0, 4), (4, 6), (6, 8))], caches[0], caches[1], batch, positions, 1e4, **options
        )
        return fbgemm.quantize_qkv_per_head(amax, qkv, positions, batch, ready, caches[0], caches[1], codes, B, **named)

    batch, positions, ready = int32(0, 0, 2), int32(0, 1, 5), torch.tensor([False, False, True])
    given = [torch.cat(tokens(3), 1), torch.zeros(B, sum(PARTS)), *state()[:2], torch.zeros(3, QUERY_HEADS, D).to(E4M3)]
    copies = [each.clone() for each in given]
    assert same(torch.compile(step, fullgraph=True, backend="aot_eager")(*given), step(*copies))
    assert all(map(same, given, copies))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"amax_qkv": torch.zeros(B, QUERY_HEADS)}, r"amax_qkv must be \[B, 8\]"),
        ({"amax_qkv": torch.zeros(B, 8, dtype=BF16)}, "of float32"),
        ({"kv_quant_scale_precomputed": torch.ones(B).bool()}, "a bool per token"),
    ],
)
def test_bad_options_raise_before_any_write(change, message):
    caches, _, named = state()
    with pytest.raises(ValueError, match=message):
        fbgemm.nope_qkv_varseq_prefill(
            *tokens(2), *caches, int32(0, 1), int32(0, 0), cache_logical_dtype_int=1, **named, **change
        )
    assert not caches.float().any()
