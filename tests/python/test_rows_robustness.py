"""Strides, alignment, tails, aliasing and sizes, for every operation on rows."""

import multiprocessing
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import rows_reference as plain
import tilewright as tw
from rows_reference import MARKER, check, laid_out, random


class Operation(NamedTuple):
    """Both take rows x, and a second tensor w of the shape of one row."""

    ours: object
    expected: object


def _rotary(function, x, w, out=None):
    if out is not None:
        return function(out.copy_(x), *w[: len(w) // 2 * 2].view(2, -1), inplace=True)
    return function(x, *w[: len(w) // 2 * 2].unflatten(0, (2, -1)))


OPERATIONS = {
    "gated": Operation(
        lambda x, w, **out: tw.gated(x, w.expand_as(x), **out), lambda x, w: plain.GATES["swiglu"](x, w)
    ),
    "activation": Operation(
        lambda x, w, **out: tw.activation(x, "gelu", **out), lambda x, w: plain.ACTIVATIONS["gelu"](x)
    ),
    "rms_norm": Operation(tw.rms_norm, plain.rms_norm),
    "rotary": Operation(lambda x, w, **out: _rotary(tw.rotary, x, w, **out), lambda x, w: _rotary(plain.rotary, x, w)),
}
WITH_OUT = ["gated", "activation", "rms_norm"]


@pytest.fixture(params=OPERATIONS)
def operation(request):
    return OPERATIONS[request.param]


def _inputs(rows, width, device, dtype=torch.bfloat16):
    return random(rows, width, dtype=dtype, device=device), random(width, dtype=dtype, device=device)


@pytest.mark.parametrize("strides", [(192, 1), (1, 4), (128, 2), (0, 1), (1, 0)], ids=str)
def test_strided_input(backend, operation, strides):
    x, w = _inputs(4, 64, backend)
    check(*operation, laid_out(x, strides)[0], laid_out(w, (2,))[0], learned=1)


@pytest.mark.parametrize("strides", [(0, 0), (192, 1), (1, 4)], ids=str)
def test_strided_gradient(backend, operation, strides):
    check(
        *operation, *_inputs(4, 64, backend), learned=1, cotangent=lambda y: laid_out(torch.randn_like(y), strides)[0]
    )


@pytest.mark.parametrize("offset", [1, 2, 4])
def test_misalignment(backend, operation, offset):
    x, w = _inputs(2, 3420, backend, torch.float16)
    check(*operation, laid_out(x, x.stride(), offset)[0], w, learned=1)


def test_many_dimensions(backend, operation):
    x = random(*[3] * 7, 16, device=backend)[:2, 1:, :2, 1:, :2, 1:, :2].permute(3, 0, 6, 1, 5, 2, 4, 7)
    check(*operation, x, random(16, device=backend), learned=1)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("width", [1, 7, 33, 769])
def test_tails_leave_markers_intact(backend, operation, width, step):
    x, w = _inputs(7, width, backend)
    out, storage = laid_out(torch.full_like(x, torch.nan), (step * width + 3, step), 5)
    assert operation.ours(x, w, out=out) is out
    plain.assert_matches(out, operation.expected(x.double(), w.double()), operation.expected(x, w))
    out.fill_(MARKER)
    assert (storage == MARKER).all()


def test_offsets_past_32_bits(backend, operation):
    x, w = _inputs(3, 64, backend)
    # Pages that are never touched take no memory.
    far = x.new_empty(2**31 + 64).as_strided((3, 64), (2**30, 1)).copy_(x)
    expected = operation.ours(x, w)
    assert torch.equal(operation.ours(far, w), expected)
    assert torch.equal(operation.ours(x, w, out=far), expected)


def test_more_rows_than_a_grid_dimension(backend, operation):
    check(*operation, *_inputs(65537, 8, backend), learned=1)


@pytest.mark.parametrize("shape", [(0, 64), (4, 0)])
def test_empty_input(backend, operation, shape):
    x, w = (t.requires_grad_() for t in _inputs(*shape, backend))
    out = operation.ours(x, w)
    assert out.shape == shape
    grad_x, grad_w = torch.autograd.grad(out.sum(), (x, w), materialize_grads=True)
    assert grad_x.shape == shape and torch.equal(grad_w, torch.zeros_like(w))


@pytest.mark.parametrize("name", WITH_OUT)
def test_in_place(backend, name):
    x, w = _inputs(5, 200, backend)
    expected = OPERATIONS[name].ours(x, w)
    assert torch.equal(OPERATIONS[name].ours(x, w, out=x), expected)


@pytest.mark.parametrize("name", WITH_OUT)
@pytest.mark.parametrize(
    ("message", "target"),
    [
        ("out partly overlaps x", lambda storage: storage[1:257].view(4, 64)),
        ("out partly overlaps x", lambda storage: storage[:256].view(64, 4).T),
        (r"out must have shape \[4,64\], but has \[3,64\]", lambda storage: storage[256:448].view(3, 64)),
        ("out must have dtype", lambda storage: storage[256:].view(torch.float16)[:256].view(4, 64)),
        ("out is written, so it cannot be broadcast", lambda storage: storage[256:320].expand(4, 64)),
    ],
)
def test_a_bad_output_raises_before_any_write(device, name, message, target):
    storage = random(512, device=device)
    before = storage.clone()
    with pytest.raises((ValueError, RuntimeError), match=message):
        OPERATIONS[name].ours(storage[:256].view(4, 64), before[:64], out=target(storage))
    assert torch.equal(storage, before)


_VIEW = st.tuples(st.integers(0, 30), st.sampled_from([(12, 1), (12, 2), (9, 3), (1, 3), (2, 8), (8, 1)]))


@settings(max_examples=150)
@given(_VIEW, _VIEW)
def test_overlap_is_judged_exactly(first, second):
    storage = torch.zeros(100)
    x, out = (storage.as_strided((3, 3), strides, offset) for offset, strides in (first, second))
    places = [set(torch.arange(100).as_strided((3, 3), s, offset).flatten().tolist()) for offset, s in (first, second)]
    if first == second or places[0].isdisjoint(places[1]):
        assert (tw.activation(x, "sigmoid", out=out) == 0.5).all()
    else:
        with pytest.raises((ValueError, RuntimeError), match="partly overlaps"):
            tw.activation(x, "sigmoid", out=out)


def test_gradients_flow_through_out(device, operation):
    x, w = _inputs(4, 64, device)
    check(lambda x, w: operation.ours(x, w, out=torch.empty_like(x)), operation.expected, x, w, learned=1)


def test_autograd_notices_a_write_to_what_it_saved(device, operation):
    x, w = _inputs(4, 64, device)
    saved = x.clone()
    product = x.clone().requires_grad_() * saved
    operation.ours(x, w, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_inference_mode(device, operation):
    x, w = _inputs(4, 64, device)
    with torch.inference_mode():
        assert torch.equal(operation.ours(x, w, out=torch.empty_like(x)), operation.ours(x, w))


@pytest.mark.parametrize("name", WITH_OUT)
def test_missing_derivatives_raise(name):
    x, w = _inputs(4, 64, "cpu", torch.float32)
    (gradient,) = torch.autograd.grad(OPERATIONS[name].ours(x.requires_grad_(), w).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward is not supported"):
        gradient.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        OPERATIONS[name].ours(forward_ad.make_dual(x.detach(), x.detach()), w)


def test_the_thread_count_changes_no_bit(isa, operation, set_threads):
    x, w = (t.requires_grad_() for t in _inputs(301, 1500, "cpu", torch.float32))
    runs = []
    for threads in (1, 2, 3):
        set_threads(threads)
        out = operation.ours(x, w)
        runs.append([out, *torch.autograd.grad(out, (x, w), x.detach(), materialize_grads=True)])
    # PyTorch sums the gradients of a broadcast `up` and of rotary's tables.
    compared = 3 if operation.ours is tw.rms_norm else 2
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(run[:compared], runs[0], strict=False))


def _norm_in_child(x, expected):
    raise SystemExit(tw.rms_norm(x)[-1].tolist() != expected)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_forked_child_finishes():
    x = random(4096, 1024)
    child = multiprocessing.get_context("fork").Process(target=_norm_in_child, args=(x, tw.rms_norm(x)[-1].tolist()))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
