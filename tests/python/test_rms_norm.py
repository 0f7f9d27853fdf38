"""`tw.rms_norm`."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from rows_reference import DTYPES, check, random, rms_norm


def _with_residual(norm, **options):
    return lambda x, weight, residual: norm(x, weight, residual=residual, **options)


@settings(max_examples=30)
@given(
    st.lists(st.integers(1, 7), max_size=3),
    st.sampled_from([2, 7, 15, 16, 17, 31, 32, 33, 48, 64, 769, 4095, 4096, 4104, 9000]),
    st.sampled_from(DTYPES),
    st.sampled_from(DTYPES),
    st.booleans(),
    st.booleans(),
)
def test_shapes_and_dtypes(backend, rows, width, dtype, weight_dtype, unit_offset, has_residual):
    x, residual = random(2, *rows, width, dtype=dtype, device=backend)
    weight = random(width, dtype=weight_dtype, device=backend)
    if has_residual:
        check(*[_with_residual(f, unit_offset=unit_offset) for f in (tw.rms_norm, rms_norm)], x, weight, residual)
    else:
        check(*[partial(f, unit_offset=unit_offset) for f in (tw.rms_norm, rms_norm)], x, weight)


@pytest.mark.parametrize("eps", [0, 0.5])
def test_without_a_weight(backend, eps):
    check(partial(tw.rms_norm, eps=eps), partial(rms_norm, eps=eps), random(5, 40, device=backend))


def test_a_frozen_weight(backend):
    check(tw.rms_norm, rms_norm, random(5, 40, device=backend), random(40, device=backend), learned=1)


def test_a_very_long_row(backend):
    check(tw.rms_norm, rms_norm, random(3, 300_000, device=backend) + 3, random(300_000, device=backend))


@pytest.mark.parametrize("used", [0, 1])
def test_only_one_result_is_used(device, used):
    x, residual = random(2, 5, 40, device=device)
    functions = [lambda x, r, f=f: f(x, residual=r)[used] for f in (tw.rms_norm, rms_norm)]
    check(*functions, x, residual)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_fused_residual_changes_no_bit(backend, dtype):
    x, residual = random(2, 5, 200, dtype=dtype, device=backend)
    weight = random(200, dtype=dtype, device=backend)
    total = x + residual
    expected = tw.rms_norm(total, weight)
    results = tw.rms_norm(x, weight, residual=residual, out=x, residual_out=residual)
    assert results[0] is x and results[1] is residual
    assert torch.equal(x, expected) and torch.equal(residual, total)


def test_the_weights_gradient_is_summed_in_fp32(backend, set_threads):
    set_threads(1)
    x = torch.ones(4096, 64, dtype=torch.bfloat16, device=backend)
    weight = x[0].clone().requires_grad_()
    tw.rms_norm(x, weight).backward(x)
    assert weight.grad.tolist() == [4096] * 64


def test_squares_do_not_overflow_fp16(backend):
    x = torch.full((4, 64), 300, dtype=torch.float16, device=backend)
    assert (tw.rms_norm(x, torch.ones_like(x[0])) == 1).all()


def test_a_nan_stays_in_its_row_and_column(backend):
    x, weight = random(3, 64, dtype=torch.bfloat16, device=backend), random(64, device=backend)
    x[1, 5] = torch.nan
    # Rounding this payload up would carry out of the NaNs.
    weight.view(torch.int32)[9] = 0x7FFFFFFF
    assert torch.equal(tw.rms_norm(x, weight).isnan(), rms_norm(x, weight).isnan())


def test_a_row_does_not_depend_on_its_batch(backend):
    x, weight = random(256, 200, device=backend), random(200, device=backend)
    whole = tw.rms_norm(x, weight)
    assert all(torch.equal(tw.rms_norm(x[:rows], weight), whole[:rows]) for rows in (1, 2, 17))


def test_autocast_leaves_gradients_in_the_weights_dtype(device):
    x, weight = random(5, 40, device=device), random(40, device=device).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        out = tw.rms_norm(x @ x.T @ x, weight)
    out.sum().backward()
    assert (out.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)


def test_gradcheck():
    inputs = [random(*shape, dtype=torch.float64).requires_grad_() for shape in ((3, 7), (7,), (3, 7))]
    assert torch.autograd.gradcheck(_with_residual(tw.rms_norm, unit_offset=True), inputs)


X = torch.ones(4, 64)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"weight must have shape \[64\], but has \[32\]", lambda: tw.rms_norm(X, X[0, :32])),
        ("weight must have 1 dimensions", lambda: tw.rms_norm(X.view(2, 2, 64), X[:2])),
        ("weight must have dtype", lambda: tw.rms_norm(X, X[0].int())),
        ("weight has dtype float64", lambda: tw.rms_norm(X, X[0].double())),
        ("weight must be a tensor", lambda: tw.rms_norm(X, 1e-6)),
        ("residual must have dtype float32", lambda: tw.rms_norm(X, residual=X.half())),
        ("residual_out needs a residual", lambda: tw.rms_norm(X, residual_out=X.clone())),
        ("unit_offset needs a weight", lambda: tw.rms_norm(X, unit_offset=True)),
        ("eps must be finite and not negative", lambda: tw.rms_norm(X, eps=-1.0)),
        ("eps must be a number", lambda: tw.rms_norm(X, eps=None)),
        ("x must have at least one dimension", lambda: tw.rms_norm(X[0, 0])),
        ("out overlaps weight", lambda: tw.rms_norm(X, X[0], out=X)),
        ("residual_out overlaps out", lambda: tw.rms_norm(X, residual=X, out=X, residual_out=X)),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=f"rms_norm: {message}"):
        call()
    assert (X == 1).all()
