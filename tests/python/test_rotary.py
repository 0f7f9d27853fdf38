"""`tw.rotary`."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from rows_reference import DTYPES, check, laid_out, random, rotary, tables

OPTIONS = st.fixed_dictionaries(dict.fromkeys(("interleaved", "full_tables", "inverse"), st.booleans()))


def _with_key(function, **options):
    return lambda x, key, cos, sin: function(x, cos, sin, key=key, **options)


def test_a_quarter_turn(backend):
    x = torch.tensor([1.0, 2, 3, 4, 5], device=backend)
    cos, sin = torch.tensor([[0.0, 1], [1, 0]], device=backend)
    assert tw.rotary(x, cos, sin).tolist() == [-3, 2, 1, 4, 5]
    assert tw.rotary(x, cos, sin, interleaved=True).tolist() == [-2, 1, 3, 4, 5]
    assert tw.rotary(x, cos, sin, inverse=True).tolist() == [3, 2, -1, 4, 5]


@settings(max_examples=50)
@given(
    st.sampled_from([1, 3, 8, 15, 16, 17, 31, 32, 33, 40, 64, 1030]),
    st.sampled_from([0, 0, 1, 32]),
    st.sampled_from([(3,), (2, 1, 3), (1, 1, 1), ()]),
    st.sampled_from(DTYPES),
    st.booleans(),
    OPTIONS,
)
def test_shapes_and_dtypes(backend, pairs, rest, table_rows, dtype, wide_tables, options):
    query, key = (random(2, 3, heads, 2 * pairs + rest, dtype=dtype, device=backend) for heads in (4, 2))
    table_shape = (*table_rows, pairs * (2 if options["full_tables"] else 1))
    cos, sin = tables(*table_shape, dtype=torch.float32 if wide_tables else dtype, device=backend)
    query, key = query.transpose(1, 2), key.transpose(1, 2)
    check(_with_key(tw.rotary, **options), _with_key(rotary, **options), query, key, cos, sin, learned=2)
    expected = tw.rotary(query, cos, sin, key=key, **options)
    assert expected[0].stride() == query.stride()
    results = tw.rotary(query, cos, sin, key=key, inplace=True, **options)
    assert results[0] is query and results[1] is key
    assert torch.equal(query, expected[0]) and torch.equal(key, expected[1])


def test_a_broadcast_table_is_not_overrun(backend):
    query = random(2, 4, 8, 64, dtype=torch.bfloat16, device=backend)
    cos, sin = (laid_out(x, x.stride())[0] for x in tables(1, 1, 8, 32, dtype=torch.bfloat16, device=backend))
    check(tw.rotary, rotary, query, cos, sin, learned=1)


def test_in_place_within_one_projection(backend):
    fused = random(5, (4 + 2 + 2) * 64, device=backend)
    query, key, value = (x.unflatten(1, (-1, 64)) for x in fused.split([256, 128, 128], 1))
    cos, sin = tables(5, 1, 32, device=backend)
    expected = torch.cat([*tw.rotary(query, cos, sin, key=key), value], 1)
    tw.rotary(query, cos, sin, key=key, inplace=True)
    assert torch.equal(fused, expected.flatten(1))


def test_in_place_with_gradients(device):
    def ours(x, key, cos, sin):
        x, key = x * 1, key * 1
        tw.rotary(x, cos, sin, key=key, inplace=True)
        return x, key

    check(ours, _with_key(rotary), *random(2, 3, 16, device=device), *tables(3, 8, device=device))


def test_no_pairs(backend):
    x = random(3, 8, device=backend)
    assert torch.equal(tw.rotary(x, *tables(3, 0, device=backend)), x)


def test_fp32_angles_tell_late_positions_apart(device):
    angles = torch.tensor([[256.0], [257.0]], device=device)
    with torch.autocast(device, torch.bfloat16):
        out = tw.rotary(torch.ones(2, 2, dtype=torch.bfloat16, device=device), angles.cos(), angles.sin())
    assert out.dtype == torch.bfloat16 and (out[0] - out[1]).abs().min() > 0.1


@settings(max_examples=8)
@given(OPTIONS)
def test_gradcheck(options):
    shapes = (2, 2, 5), (1, 2, 5), *[(2, 4 if options["full_tables"] else 2)] * 2
    inputs = [random(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(_with_key(tw.rotary, **options), inputs)
    assert torch.autograd.gradgradcheck(partial(tw.rotary, **options), [inputs[0], *inputs[2:]], fast_mode=True)


X = torch.ones(2, 4, 64)
T = torch.ones(4, 32)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"cos \[3,32\] does not broadcast to the rows of x", lambda: tw.rotary(X, T[:3], T[:3], inplace=True)),
        (
            "cos .* does not broadcast to the rows of key",
            lambda: tw.rotary(X, T, T, key=torch.ones(3, 64), inplace=True),
        ),
        ("cos .* has angles for 32 pairs, but .* hold only 31", lambda: tw.rotary(X[..., :63], T, T)),
        ("sin must have shape", lambda: tw.rotary(X, T, T[:, :16])),
        ("cos must have dtype float32", lambda: tw.rotary(X, T.half(), T.half())),
        ("key must have dtype float32", lambda: tw.rotary(X, T, T, key=X.half())),
        ("sin must be a tensor", lambda: tw.rotary(X, T, None)),
        ("full tables have an even width", lambda: tw.rotary(X, T[:, :31], T[:, :31], full_tables=True)),
        ("key overlaps x", lambda: tw.rotary(X, T, T, key=X[1:], inplace=True)),
        ("x overlaps cos", lambda: tw.rotary(X, X[0, :, :32], T, inplace=True)),
        ("x is written, so it cannot be broadcast", lambda: tw.rotary(X[:1].expand_as(X), T, T, inplace=True)),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=f"rotary: {message}"):
        call()
    assert (X == 1).all()
