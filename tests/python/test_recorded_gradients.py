"""Gradients of exported, traced and compiled calls, and PyTorch's tools that look at operators."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from every_operation import OPERATIONS, Operation, assert_identical

EXPERT_WEIGHTS = torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
DIFFERENTIABLE = ["attention", "moe", "grouped_linear", "gated", "rms_norm", "rotary"]
CASES = {name: OPERATIONS[name] for name in DIFFERENTIABLE} | {
    "route": Operation(lambda logits: tw.route(logits, 2)[0], [(32,)]),
    "linear": Operation(lambda x: tw.linear(x, EXPERT_WEIGHTS[0]), [(32,)]),
    "quantized linear": Operation(lambda x: tw.linear(x, tw.quantize(EXPERT_WEIGHTS[0], "int4")), [(32,)]),
    "quantized gated experts": Operation(
        lambda x, ids: tw.grouped_linear(x, tw.quantize(EXPERT_WEIGHTS, "int4"), ids, gate="swiglu"), [(32,), int]
    ),
    "quantized moe": Operation(
        lambda x, ids, w: tw.moe(x, *[tw.quantize(EXPERT_WEIGHTS, "int8")] * 2, ids, w, gate="gelu"), [(32,), int, (2,)]
    ),
}


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, inputs):
    return torch.export.export(Call(function), tuple(inputs)).module()


@pytest.mark.parametrize("operation", CASES.values(), ids=CASES)
def test_exported_modules_have_gradients(operation):
    inputs = operation.inputs(5, "cpu")
    exported = export(operation.call, inputs)
    assert_identical(operation._replace(call=exported).run(inputs), operation.run(inputs))
    assert_identical(exported(*inputs), operation.call(*inputs))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")
def test_traced_and_decomposed_graphs_have_gradients():
    operation = OPERATIONS["attention"]
    inputs = operation.inputs(5, "cpu")
    with torch.no_grad():
        program = torch.export.export(Call(operation.call), tuple(inputs))
    functions = [program.run_decompositions().module()]
    if hasattr(torch.jit, "trace"):  # Recent PyTorch releases have removed it.
        functions.append(torch.jit.trace(Call(operation.call), tuple(inputs)))
    for function in functions:
        assert_identical(operation._replace(call=function).run(inputs), operation.run(inputs))


def add_quantized_product(x):
    return x + tw.linear(tw.quantize(x, "fp8-row").to("cpu"), tw.quantize(EXPERT_WEIGHTS[0], "fp8-row"))


@pytest.mark.parametrize("function", [add_quantized_product, lambda x: x + tw.quantize(x, "int8").dequantize()])
@pytest.mark.parametrize("mode", ["eager", "compile", "export"])
def test_a_backward_pass_to_quantized_activations_raises(function, mode):
    x = torch.randn(2, 3, 32).bfloat16()
    expected = function(x)
    if mode != "eager":
        function = (
            export(function, [x]) if mode == "export" else torch.compile(function, fullgraph=True, backend="aot_eager")
        )
    out = function(x.requires_grad_())
    assert torch.equal(out, expected)
    with pytest.raises(RuntimeError, match="has no backward pass"):
        torch.autograd.grad(out.sum(), x)


@pytest.mark.parametrize(
    ("name", "forward_flops", "training_factor"),
    [("attention", 5 * 2 * 2 * 2 * 16 * 4, 3.5), ("moe", 10 * 96 * 32 * 2, 3), ("grouped_linear", 10 * 32 * 32 * 2, 3)],
)
def test_flops_are_counted(name, forward_flops, training_factor):
    operation = OPERATIONS[name]
    inputs = operation.inputs(5, "cpu")
    with FlopCounterMode(display=False) as forward:
        operation.call(*inputs)
    with FlopCounterMode(display=False) as training:
        operation.call(*[x.requires_grad_(x.is_floating_point()) for x in inputs]).sum().backward()
    assert (forward.get_total_flops(), training.get_total_flops()) == (forward_flops, forward_flops * training_factor)


def test_rms_norm_takes_sequence_parallel_dtensors():
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh, x, weight = init_device_mesh("cpu", (2,)), torch.randn(2, 5, 32), torch.randn(32)
        rows = DTensor.from_local(x.requires_grad_(), mesh, [Shard(1)])
        actual = tw.rms_norm(rows, DTensor.from_local(weight, mesh, [Replicate()]))
        expected = torch.nn.functional.rms_norm(x, (32,), weight, 1e-6)
        assert actual.shape == (2, 10, 32) and actual.placements == (Shard(1),)
        torch.testing.assert_close(actual.to_local(), expected)
        torch.testing.assert_close(*[torch.autograd.grad(out.sum(), x) for out in (actual.to_local(), expected)])
    finally:
        torch.distributed.destroy_process_group()
