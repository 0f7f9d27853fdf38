"""The operations on rows under `torch.compile`, `opcheck` and CUDA graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

import tilewright as tw
from rows_reference import random, tables
from tilewright._native import ops
from tilewright.dropin import activation, relu, rmsnorm, rotary

CLAMPED = tw.gates.clamped_swiglu(limit=2.0)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def _inputs(length, device):
    query, key = (random(2, length, heads, 16, device=device).transpose(1, 2) for heads in (4, 3))
    return query, key, random(16, device=device), *tables(length, 8, device=device)


def _functional(query, key, weight, cos, sin):
    normed, total = tw.rms_norm(query, weight, residual=query.sin(), unit_offset=True)
    query, key = tw.rotary(normed, cos, sin, key=tw.rms_norm(key, weight, 1e-3))
    own = tw.gated(query, total, gate=lambda g, u: functional.silu(g * 1.5) * (u + 1))
    return tw.gated(own, gate=CLAMPED, interleaved=True), tw.activation(key, "gelu")


def _in_place(query, key, weight, cos, sin):
    residual = query + 1
    tw.rms_norm(query, weight, residual=residual, out=query, residual_out=residual)
    tw.rotary(query, cos, sin, key=key, inplace=True)
    halves = key[..., :8], key[..., 8:]
    rotary.apply_rotary(*halves, cos, sin, *halves, False)
    gated = activation.silu_and_mul(residual.new_empty(*residual.shape[:3], 8), residual)
    return relu.relu(query, out=query), key, gated


def _layers(query, key, weight, cos, sin):
    query, key = rotary.apply_rotary_transformers(query, key, cos[None], sin[None])
    return activation.layers.SiluAndMul()(rmsnorm.apply_rms_norm(query, weight, 1e-6)), relu.layers.ReLU()(key)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize(("function", "learned"), [(_functional, 5), (_functional, 0), (_in_place, 0), (_layers, 3)])
def test_one_graph_serves_every_length(device, function, learned, compiler):
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    compilations = []
    for length in (128, 197):
        inputs, runs = _inputs(length, device), []
        for call in (function, compiled):
            leaves = [x.clone().requires_grad_(n < learned) for n, x in enumerate(inputs)]
            results = call(*leaves)
            gradients = torch.autograd.grad(sum(x.sum() for x in results), leaves[:learned]) if learned else ()
            runs.append([*results, *gradients, *leaves])
        torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-4)
        compilations.append(counter.frame_count)
    assert compilations[0] == compilations[1] > 0


def _operators(device):
    query, key, weight, cos, sin = _inputs(5, device)
    columns, out = query.mT, torch.empty_like(query)
    return {
        "gated": [(query, None, "swiglu", None, 1), (columns, columns.clone(), "fatrelu", [0.5], 0)],
        "gated_into": [(out, query, None, "silu", None, 0)],
        "gated_backward": [(query[..., :8], query, None, "geglu", None, 3)],
        "rms_norm": [(query, weight, 1e-6, False), (columns, None, 1e-6, False)],
        "rms_norm_with_extras": [(query, weight, 1e-6, True, query + 1, True)],
        "rms_norm_into": [(out, out.clone(), query, weight, 1e-6, False, query + 1)],
        "rms_norm_backward": [(query + 1, query + 2, query, weight, 1e-6, False, True)],
        "rotary": [(query, key, cos, sin, 0, 0), (query[:1].expand(3, -1, -1, -1), None, cos, sin, 7, None)],
        "rotary_in_place": [(query, key, cos, sin, 1, None)],
        "rotate_pairs": [(*query.chunk(2, -1), cos, sin, out[..., :8].clone(), out[..., :8].clone(), True)],
    }


@pytest.mark.parametrize("name", _operators("cpu"))
def test_opcheck(device, name):
    for arguments in _operators(device)[name]:
        torch.library.opcheck(getattr(ops, name).default, arguments)


@pytest.mark.parametrize("name", ["gated", "rms_norm_with_extras", "rotary"])
def test_opcheck_with_gradients(device, name):
    arguments = [x.detach().requires_grad_() if torch.is_tensor(x) else x for x in _operators(device)[name][0]]
    torch.library.opcheck(getattr(ops, f"differentiable_{name}").default, arguments)


def test_the_meta_device():
    inputs = _inputs(5, "cpu")
    for real, meta in zip(_functional(*inputs), _functional(*[x.to("meta") for x in inputs]), strict=True):
        assert (meta.shape, meta.stride(), meta.is_meta) == (real.shape, real.stride(), True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_replays_on_new_values():
    inputs = _inputs(8, "cuda")
    _functional(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = _functional(*inputs)
    inputs[0].normal_()
    graph.replay()
    assert all(map(torch.equal, results, _functional(*inputs)))
