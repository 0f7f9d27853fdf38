"""Unusual layouts, empty and extreme inputs, and bad arguments."""

import math

import pytest
import torch

import reference
import tilewright as tw


def _inside_nan(x, strides_of):
    """A copy of x as a view of a larger buffer of NaN."""
    return strides_of(x.new_full([2 * size + 1 for size in x.shape], math.nan), x.shape).copy_(x)


LAYOUTS = {
    "tokens first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "features first": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "padded": lambda x: _inside_nan(x, lambda buffer, shape: buffer[tuple(slice(1, size + 1) for size in shape)]),
    "every other": lambda x: _inside_nan(x, lambda buffer, shape: buffer[1::2, 1::2, 1::2, 1::2]),
    "misaligned": lambda x: _inside_nan(x, lambda buffer, shape: buffer.flatten()[1 : 1 + shape.numel()].view(shape)),
    "expanded heads": lambda x: x[:, :1].expand_as(x),
    "expanded batch": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("dtype", reference.DTYPES[:3])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("L", [1, 33])
def test_layouts(backend, dtype, layout, L):
    qkv = [LAYOUTS[layout](x) for x in reference.inputs(backend, dtype, L=L, S=33, E=19)]
    reference.check_attention(*qkv)


def test_output_follows_the_query_layout(device):
    qkv = [LAYOUTS["tokens first"](x) for x in reference.inputs(device)]
    assert tw.attention(*qkv).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("far", ["rows", "heads", "batch"])
def test_offsets_past_32_bits(backend, far):
    # Only the pages that are written take memory.
    storage = torch.empty(2**31 + 2**16, dtype=torch.bfloat16, device=backend)
    strides = {"rows": (192, 64, 2**30, 1), "heads": (192, 2**30, 64, 1), "batch": (2**30, 192, 64, 1)}[far]
    qkv = [storage.as_strided((3, 3, 3, 64), strides, 1024 * n).normal_() for n in range(3)]
    bias = storage.as_strided((3, 3), (2**30, 1), 4096).normal_()
    reference.check_attention(*qkv, score=lambda s, b, h, i, j: s + bias[i, j])

    if far == "batch":
        q, k, v = qkv
        table, lengths = torch.tensor([[2]], device=backend), torch.tensor([3], device=backend)
        reference.check(
            lambda q: tw.attention(q, k, v, page_table=table, key_lengths=lengths, return_lse=True, return_max=True),
            lambda q: reference.attention(q, k[2:].to(q.dtype), v[2:].to(q.dtype)),
            [q[:1]],
            backward=False,
        )


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize(
    "hide",
    [{"mask": lambda b, h, i, j: i != 2}, {"score": lambda s, b, h, i, j: torch.where(i == 2, -math.inf, s)}],
)
def test_fully_masked_row(backend, dtype, hide):
    out, lse, maximum, dq, _, _ = reference.check_attention(*reference.inputs(backend, dtype, L=4), **hide)
    assert not out[:, :, 2].any()
    assert not dq[:, :, 2].any()
    assert lse[:, :, 2].isneginf().all()
    assert maximum[:, :, 2].isneginf().all()


def test_hidden_pairs_may_have_bad_scores_and_indices(backend):
    table = torch.rand(37, device=backend, requires_grad=True)
    reference.check_attention(
        *reference.inputs(backend),
        mask=lambda b, h, i, j: j <= i,
        score=lambda s, b, h, i, j: s * torch.sqrt(i - j) + table[torch.where(j <= i, j, 10**9)],
        same_score=lambda s, b, h, i, j: s * torch.sqrt((i - j).abs()) + table[j],
        learned=[table],
    )


@pytest.mark.parametrize("sizes", [{"B": 0}, {"L": 0, "S": 5}, {"L": 5, "S": 0}, {"L": 0}])
def test_empty(backend, sizes):
    reference.check_attention(*reference.inputs(backend, **sizes), mask=lambda b, h, i, j: j <= i)


@pytest.mark.parametrize("sizes", [{"B": 65536, "H": 1, "Hk": 1}, {"B": 1, "H": 65536, "Hk": 65536}])
def test_many_batches_or_heads(device, sizes):
    reference.check_attention(*reference.inputs(device, L=1, S=2, E=8, **sizes))


@pytest.mark.parametrize("L", [1, 40])
def test_scores_beyond_the_range_of_fp16(backend, L):
    q, k, v = reference.inputs(backend, torch.float16, H=2, L=L, S=40, E=64)
    mean = v.double().mean(2, keepdim=True).expand(-1, -1, L, -1)
    reference.assert_matches(tw.attention(q.fill_(100), k.fill_(100), v), mean, mean.half())


def test_lowest_float_as_an_additive_mask(backend):
    bias = torch.where(torch.arange(37, device=backend) < 20, torch.finfo(torch.float32).min, 0)
    reference.check_attention(*reference.inputs(backend), score=lambda s, b, h, i, j: s + bias[j])


def test_nan_stays_in_its_row(backend):
    q, k, v = reference.inputs(backend)
    clean = tw.attention(q, k, v)
    q[0, 1, 5, 0] = clean[0, 1, 5] = math.nan
    torch.testing.assert_close(tw.attention(q, k, v), clean, rtol=0, atol=0, equal_nan=True)


def _ints(*values):
    return torch.tensor(values, dtype=torch.int32)


Q, K, V = (torch.ones(1, heads, 8, 16) for heads in (6, 2, 2))
BAD = [
    ({"query": Q.tolist()}, "query must be a tensor"),
    ({"key": None}, "key must be a tensor"),
    ({"query": Q[0]}, "query"),
    ({"key": torch.ones(1, 4, 8, 16), "value": torch.ones(1, 4, 8, 16)}, "key has 4 heads"),
    ({"key": K[..., :8]}, "key"),
    ({"value": V[:, :, :7]}, "value"),
    ({"key": K.expand(3, -1, -1, -1), "value": V.expand(3, -1, -1, -1)}, "key"),
    ({"value": V.half()}, "value"),
    ({"query": Q.int(), "key": K.int(), "value": V.int()}, "query"),
    ({"value": torch.ones(1, 2, 8, 577)}, "value"),
    ({"key": K.to("meta")}, "key"),
    ({"scale": torch.tensor(1.0)}, "scale must be a number"),
    ({"sinks": [0.0] * 6}, "sinks must be a tensor"),
    ({"sinks": torch.ones(2)}, "sinks"),
    ({"sinks": torch.ones(6, device="meta")}, "sinks is on meta"),
    ({"key_lengths": _ints(4).to("meta")}, "key_lengths is on meta"),
    ({"score": tw.scores.bias(torch.ones(8, 8, device="meta"))}, "meta"),
    ({"dropout": 1.5}, "dropout"),
    ({"dropout": -0.1}, "dropout"),
    ({"dropout": 1 + 1e-9}, r"but is 1\.000000001\b"),
    ({"dropout": "0.1"}, "dropout must be a number"),
    ({"key_splits": -1}, "key_splits"),
    ({"key_splits": 2.0}, "key_splits must be an int"),
    ({"key_lengths": 4}, "key_lengths must be a tensor"),
    ({"key_lengths": _ints(9)}, "key_lengths"),
    ({"key_lengths": torch.ones(1)}, "key_lengths"),
    ({"key_starts": _ints(-1)}, "key_starts"),
    ({"query_offsets": _ints(0, 5, 3), "key_offsets": _ints(0, 4, 8)}, "query_offsets"),
    ({"query_offsets": _ints(0, 4, 8), "key_offsets": _ints(0, 4, 9)}, "key_offsets"),
    ({"query_offsets": _ints(0, 4, 8), "key_offsets": _ints(0, 8)}, "key_offsets"),
    ({"page_table": _ints([1]), "key_lengths": _ints(8)}, "page_table"),
    ({"page_table": _ints([0]), "key_lengths": _ints(9)}, "key_lengths"),
    ({"key_scale": torch.ones(2)}, "key_scale"),
    ({"mask": tw.masks.documents(_ints(0, 0, 1))}, "mask.*range"),
    ({"score": lambda s, b, h, i, j: s + Q[0, 0, i, j - 17]}, "score.*range"),
    ({"mask": lambda b, h, i, j: i // (j - 3) > 0}, "mask.*zero"),
]


@pytest.mark.parametrize(("change", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_argument(change, message):
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError), match=message):
        tw.attention(**{"query": Q, "key": K, "value": V, **change})
    torch.testing.assert_close(tw.attention(Q, K, V), Q)
