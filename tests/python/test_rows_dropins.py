"""The drop-ins for the Hub's activation, relu, rmsnorm and rotary."""

import inspect
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import rows_reference as plain
from rows_reference import ACTIVATIONS, DTYPES, GATES, assert_matches, check, random, tables
from tilewright.dropin import activation, relu, rmsnorm, rotary

# Each function, with its layer and its formula.
FUNCTIONS = {
    "silu_and_mul": ("SiluAndMul", plain.packed_swiglu),
    "mul_and_silu": ("MulAndSilu", lambda x: GATES["swiglu"](*x.chunk(2, -1)[::-1])),
    "gelu_and_mul": ("GeluAndMul", lambda x: GATES["geglu"](*x.chunk(2, -1))),
    "gelu_tanh_and_mul": ("GeluTanhAndMul", lambda x: GATES["geglu_tanh"](*x.chunk(2, -1))),
    "fatrelu_and_mul": ("FatreluAndMul", lambda x: GATES["fatrelu"](*x.chunk(2, -1))),
    "silu": ("Silu", ACTIVATIONS["silu"]),
    "gelu": ("Gelu", ACTIVATIONS["gelu"]),
    "gelu_tanh": ("GeluTanh", ACTIVATIONS["gelu_tanh"]),
    "gelu_new": ("NewGELU", ACTIVATIONS["gelu_tanh"]),
    "gelu_fast": ("FastGELU", ACTIVATIONS["gelu_tanh"]),
    "gelu_quick": ("QuickGELU", ACTIVATIONS["gelu_quick"]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_activations(device, name):
    layer, formula = getattr(activation.layers, FUNCTIONS[name][0])(), FUNCTIONS[name][1]
    x = random(2, 7, 66, device=device).transpose(0, 1)
    check(layer, formula, x)
    out, other = (torch.full_like(formula(x), torch.nan) for _ in range(2))
    assert getattr(activation, name)(out, x) is out
    assert getattr(activation.ops, name)(other, x, *[0.0] * name.startswith("fatrelu")) is None
    assert torch.equal(out, layer(x)) and torch.equal(other, out)


@pytest.mark.parametrize("name", ["silu_and_mul", "mul_and_silu", "fatrelu_and_mul"])
def test_bf16_gates_equal_pytorchs_bits(backend, name):
    x = random(83, 1024, dtype=torch.bfloat16, device=backend)
    assert torch.equal(getattr(activation, name)(x.new_empty(83, 512), x), FUNCTIONS[name][1](x))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fatrelu_with_a_threshold(device, dtype):
    x = random(83, 1024, dtype=dtype, device=device)
    expected = GATES["fatrelu"](*x.chunk(2, -1), threshold=0.25)
    assert torch.equal(activation.fatrelu_and_mul(torch.empty_like(expected), x, 0.25), expected)
    assert torch.equal(activation.layers.FatreluAndMul(0.25)(x), expected)


def test_relu(device):
    x = random(5, 33, device=device)
    out, other = torch.empty(2, 5, 33, device=device)
    assert relu.relu(x, out) is out and relu.ops.relu(other, x) is None
    assert all(torch.equal(result, x.relu()) for result in (relu.relu(x), out, other))
    check(relu.layers.ReLU(), torch.relu, x)


def test_rms_norm(device):
    x, weight, upstream = (random(*shape, device=device) for shape in ((2, 5, 33), (33,), (2, 5, 33)))

    def layer(x, weight):
        return rmsnorm.layers.RMSNorm.forward(SimpleNamespace(weight=weight, variance_epsilon=0.1), x)

    for function in (layer, partial(rmsnorm.apply_rms_norm, eps=0.1)):
        check(function, partial(plain.rms_norm, eps=0.1), x, weight)
    out, rstd = rmsnorm.ops.apply_rms_norm(x.requires_grad_(), weight.requires_grad_(), 0.1)
    torch.testing.assert_close(rstd, (x.square().mean(-1) + 0.1).rsqrt())
    backward = partial(rmsnorm.apply_rms_norm_backward, upstream, x, weight, out, rstd, 0.1)
    dx, dw = torch.autograd.grad(plain.rms_norm(x, weight, 0.1), (x, weight), upstream)
    torch.testing.assert_close([backward(), backward(False), backward(True, False)], [[dx, dw], [None, dw], [dx, None]])


@pytest.mark.parametrize("conj", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_apply_rotary_over_its_inputs(backend, interleaved, conj):
    x = random(2, 5, 3, 80, dtype=torch.bfloat16, device=backend)
    cos, sin = tables(5, 1, 32, dtype=torch.bfloat16, device=backend)
    formula = partial(plain.rotary, interleaved=interleaved, inverse=conj)
    expected = formula(x.double(), cos.double(), sin.double()), formula(x, cos, sin)
    x1, x2 = (x[..., 0:64:2], x[..., 1:64:2]) if interleaved else (x[..., :32], x[..., 32:64])
    assert rotary.apply_rotary(x1, x2, cos, sin, x1, x2, conj) is None
    assert_matches(x, *expected)


@pytest.mark.parametrize("table_shape", [(), (5, 1), (20,)])
def test_apply_rotary_broadcasts_and_has_gradients(device, table_shape):
    def ours(x1, x2, cos, sin):
        outputs = torch.empty_like(x1), x2.new_empty(x2.shape[::-1]).T
        rotary.ops.apply_rotary(x1, x2, cos, sin, *outputs, False)
        return outputs

    def formula(x1, x2, cos, sin):
        return x1 * cos - x2 * sin, x1 * sin + x2 * cos

    check(ours, formula, *random(2, 5, 20, device=device), *tables(*table_shape, device=device))


@pytest.mark.parametrize(("batch", "width", "axis"), [(2, 64, 1), (1, 32, 1), (2, 64, 2)])
def test_apply_rotary_transformers(device, batch, width, axis):
    q, k = (random(2, 5, heads, 64, device=device).movedim(2, axis) for heads in (4, 2))

    def formula(q, k, cos, sin):
        return plain.rotary(q, cos.unsqueeze(axis), sin.unsqueeze(axis), key=k, full_tables=width == 64)

    for function in (rotary.apply_rotary_transformers, rotary.layers.apply_rotary_transformers()):
        check(partial(function, unsqueeze_dim=axis), formula, q, k, *tables(batch, 5, width, device=device))
    assert rotary.apply_rotary_transformers.can_torch_compile


def rotate_leading_columns(q, k, cos, sin):
    """Partial RoPE, as transformers defines it."""
    width = cos.shape[-1]

    def rotate(x):
        first, second = x[..., :width].chunk(2, -1)
        rotated = x[..., :width] * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        return torch.cat([rotated, x[..., width:]], -1)

    return rotate(q), rotate(k)


@pytest.mark.parametrize("rotary_dim", [2, 16, 32, 48, 62])
def test_partial_rope(device, rotary_dim):
    q, k = (random(2, heads, 5, 64, device=device) for heads in (4, 2))
    cos, sin = (table.repeat(1, 1, 2) for table in tables(2, 5, rotary_dim // 2, device=device))
    for function in (rotary.apply_rotary_transformers, rotary.layers.apply_rotary_transformers()):
        check(function, rotate_leading_columns, q, k, cos, sin)


def test_halves_of_full_width_tables_may_differ(device):
    """HunYuan-VL takes the two halves from different position axes."""
    q, k = (random(2, heads, 5, 64, device=device) for heads in (4, 2))
    check(rotary.apply_rotary_transformers, rotate_leading_columns, q, k, *tables(2, 5, 64, device=device))


@pytest.mark.parametrize("width", [7, 128])
def test_tables_of_no_known_layout_raise(width):
    q = random(1, 2, 5, 64)
    with pytest.raises((ValueError, RuntimeError), match="cos"):
        rotary.apply_rotary_transformers(q, q, *tables(1, 5, width))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_values_select_the_layout_of_half_width_tables(device, is_compiled):
    function = rotary.apply_rotary_transformers
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if is_compiled else function

    def rotate_all_columns(q, k, cos, sin):
        return rotate_leading_columns(q, k, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))

    q, k = (random(1, heads, 3, 16, device=device) for heads in (4, 2))
    cos, sin = tables(1, 3, 8, device=device)
    check(function, rotate_all_columns, q, k, cos, sin)
    check(function, rotate_leading_columns, q, k, cos[..., :4].repeat(1, 1, 2), sin[..., :4].repeat(1, 1, 2))
    # GPT-OSS at position 0, where YaRN still scales every column.
    check(function, rotate_all_columns, q, k, torch.full_like(cos, 1.25), torch.zeros_like(sin))


@pytest.mark.parametrize("dropin", [activation, relu, rmsnorm, rotary])
def test_layers_can_be_grafted_onto_other_modules(dropin):
    assert all(hasattr(dropin, name) for name in dropin.__all__)
    layers = [x for _, x in inspect.getmembers(dropin.layers, inspect.isclass) if issubclass(x, torch.nn.Module)]
    assert layers
    for layer in layers:
        assert set(dir(layer)) - set(dir(torch.nn.Module)) == {"can_torch_compile"}
        assert layer.__init__ is torch.nn.Module.__init__ or layer is activation.layers.FatreluAndMul
