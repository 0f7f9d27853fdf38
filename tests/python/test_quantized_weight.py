"""Reads and writes of a quantized parameter, against the same operations on a plain tensor."""

import copy
import pickle

import pytest
import torch
from torch import nn

import tilewright as tw
from quant_reference import FORMATS, numbers, same
from tilewright._quant.weight import QuantizedWeight


def create_weight(format="int8", shape=(2, 24, 64), is_transposed=False, dtype=torch.float32, device="cpu"):
    values = torch.randn(shape).to(device, dtype)
    return nn.Parameter(QuantizedWeight.from_float(values, format, is_transposed), requires_grad=False)


def get_stored_values(weight):
    values = numbers(weight.codes)
    return values.mT if weight.encoding.is_transposed else values


def assign_data(weight, values):
    weight.data = values.clone()


def add_to_data(weight, values):
    weight.data += values


WRITES = {
    "zero_": lambda w, x: w.zero_(),
    "copy_": lambda w, x: w.copy_(x),
    "data =": assign_data,
    "data +=": add_to_data,
    "data.mul_": lambda w, x: w.data.mul_(-3),
    "detach": lambda w, x: w.detach().sub_(x, alpha=2),
    "init": lambda w, x: nn.init.constant_(w, 2),
    "setitem": lambda w, x: w.__setitem__((1, slice(3, 9)), 4.0),
    "mask": lambda w, x: w.__setitem__(x > 0, 0.0),
    "transpose": lambda w, x: w.mT[:, 5].copy_(x.mT[:, 5]),
    "flat view": lambda w, x: w.view(-1)[1000:2000:3].neg_(),
    "reshape": lambda w, x: w.reshape(8, -1)[5].fill_(1),
    "chunks": lambda w, x: torch._foreach_add_(w.chunk(2, 2), x.chunk(2, 2)),
    "unbind": lambda w, x: w.unbind()[1].addmm_(x[0], x[1].T @ x[1], alpha=0.01),
    "out": lambda w, x: torch.add(w, x, out=w),
    "between views": lambda w, x: w[0].copy_(w[1]),
    "dtype view": lambda w, x: w.view(torch.int32)[1].bitwise_and_(0x7FFFFFFF),
}


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_reach_the_codes(device, write, is_transposed, context):
    weight = create_weight(is_transposed=is_transposed, device=device)
    expected, values = get_stored_values(weight).float().contiguous(), torch.randn(weight.shape)
    write(expected, values)
    with context():
        write(weight, values.to(device))
    assert isinstance(weight, nn.Parameter) and type(weight) is QuantizedWeight
    # Half a step of int8.
    tolerance = expected.abs().amax(-2 if is_transposed else -1, keepdim=True) / 253 + 1e-30
    assert ((get_stored_values(weight) - expected).abs() <= tolerance).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", FORMATS)
def test_copies_round_to_nearest_and_leave_other_blocks(format, dtype):
    weight, values = create_weight(format, (2, 130, 160), dtype=dtype), torch.randn(2, 130, 160).to(dtype)
    expected = numbers(tw.quantize(values, format))
    for source in (values, values, weight.copy_(values).clone()):
        assert same(numbers(weight.copy_(source).codes), expected)
    weight[1, 129, 128:] = 0
    actual = numbers(weight.codes)
    assert same(actual[0], expected[0]) and actual[1, 129, 128:].abs().max() < 1e-30
    if format not in ("fp8-tensor", "nvfp4"):
        assert same(actual[1, :128], expected[1, :128])
    if format not in ("fp8-tensor", "nvfp4", "fp8-row", "int8"):
        assert same(actual[1, :, :128], expected[1, :, :128])


@pytest.mark.parametrize("write", [add_to_data, lambda w, update: assign_data(w, w + update)], ids=["+=", "="])
@pytest.mark.parametrize("format", FORMATS)
def test_updates_under_half_a_step_are_retained(format, write):
    weight = create_weight(format, (256, 256))
    replica, before = copy.deepcopy(weight), numbers(weight.codes)
    rounding_error = (numbers(tw.quantize(values := torch.randn(256, 256), format)) - values).std()
    update = (torch.randn(256, 4) @ torch.randn(4, 256) * rounding_error / 6).float()
    generator_state = torch.get_rng_state()
    write(weight, update)
    write(replica, update)
    change = numbers(weight.codes) - before
    assert abs((change * update).sum() / update.square().sum() - 1) < 0.1
    assert (change - update).std() < 1.1 * rounding_error
    assert torch.equal(weight, replica) and torch.equal(torch.get_rng_state(), generator_state)


def test_aliases_follow_writes_and_copies_do_not():
    weight = create_weight("int4")
    before, view, data = weight.clone(), weight[1].T, weight.data
    copies = [copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), weight.to(torch.float32, copy=True)]
    assert type(before) is torch.Tensor and all(type(x) is QuantizedWeight for x in copies)
    weight.neg_()
    assert torch.equal(view, weight.clone()[1].T) and torch.equal(data, weight)
    assert all(torch.equal(x, before) for x in copies)
    negated = weight.clone()
    weight.data = torch.zeros(16, 32, dtype=torch.bfloat16)
    assert (weight.shape, weight.dtype, weight.codes.shape) == ((16, 32), torch.bfloat16, (16, 32))
    weight.data = data
    assert torch.equal(weight, negated) and weight.tolist() == negated.tolist()


def test_assigned_codes_take_effect():
    weight, source = create_weight("int4"), tw.quantize(torch.randn(2, 24, 64), "int4", group_size=16)
    view = weight[0]
    weight.codes = source
    assert torch.equal(view, source.dequantize(torch.float32)[0])
    weight.codes.scales = torch.zeros_like(source.scales)
    assert torch.equal(view, source.offsets[0].repeat_interleave(16, 1))
    assert not weight.zero_().any() and source.codes.any()


def test_writes_that_cannot_take_effect_raise():
    weight = create_weight()
    before = weight.clone()
    for write in (lambda: weight.transpose_(0, 1), lambda: weight.resize_(4, 4), lambda: weight.add_(torch.ones(5))):
        with pytest.raises(RuntimeError):
            write()
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 1
    with pytest.raises(ValueError, match="must be float matrices"):
        weight.data = torch.ones(3)
    assert torch.equal(weight, before)
