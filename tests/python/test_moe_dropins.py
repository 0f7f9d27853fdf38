"""The drop-ins for scattermoe, sonic-moe and vllm-moe, against plain PyTorch."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from moe_reference import check, layer, linear_by_pair, moe, random_ids, random_weights
from test_route import expected as expected_route
from tilewright.dropin import scattermoe, sonic_moe, vllm_moe
from tilewright.dropin.sonic_moe.enums import ActivationType


def routed(x, router, w_up, w_down, *biases, top_k=2, renormalize=True, **options):
    weights, ids = F.linear(x, router).softmax(1).topk(top_k)
    weights = weights / weights.sum(1, keepdim=True) if renormalize else weights
    return moe(x, w_up, w_down, weights, *biases, ids=ids, **options)


def routed_layer(device, **options):
    _, (x, w_up, w_down, _, *biases) = layer(device, torch.float32, **options)
    return [x, random_weights(device, torch.float32, 1, 4, x.shape[1])[0], w_up, w_down, *biases]


@pytest.mark.parametrize("grouped", [False, True])
def test_scattermoe_parallel_linear(device, grouped):
    ids, tensors = layer(device, torch.float32, biased=True, gated=False)
    routing = scattermoe.flatten_sort_count(ids, 4)
    assert torch.equal(routing[0], ids.flatten().sort().values) and all(x.dtype == torch.int64 for x in routing)

    def ours(x, w_up, w_down, gates, b_up, b_down):
        inner = scattermoe.parallel_linear(x, w_up.mT, 2, *routing, b_up, grouped_out=grouped).tanh()
        return scattermoe.parallel_linear(inner, w_down.mT, 1, *routing, b_down, gates, grouped_in=grouped)

    check(ours, lambda *given: moe(*given, ids=ids, gate=torch.tanh), tensors)


def test_scattermoe_module_and_steps(device):
    ids, x, ops = random_ids(device, 9, 4, 2), torch.randn(9, 8, device=device), scattermoe.kernels.ops
    experts = scattermoe.ParallelExperts(4, 8, 16, bias=True).to(device)
    sorted_ids, order, ends = scattermoe.flatten_sort_count(ids, 4)
    out = experts(x, 2, sorted_ids, order, ends, grouped_out=True)
    torch.testing.assert_close(out, linear_by_pair(x[order // 2], experts.weight, experts.bias, sorted_ids))
    given = torch.empty_like(out)
    assert ops.scatter2scatter(x, experts.weight.mT, sorted_ids, order, 2, y_grouped=True, out=given) is given
    assert torch.equal(given, out)

    upstream, factors = torch.randn_like(out), torch.rand(18, device=device)
    out.backward(upstream)
    of_weight, of_bias = ops.group_bwd_W(upstream, ops.group(x, order, fan_out=2), ends, 4, has_bias=True)
    torch.testing.assert_close((of_weight.mT, of_bias), (experts.weight.grad, experts.bias.grad))
    torch.testing.assert_close(ops.group(x, order, factors, 2), (x.repeat_interleave(2, 0) * factors[:, None])[order])


def test_scattermoe_layer(device):
    def ours(x, router, w_up, w_down):
        host = SimpleNamespace(
            router=SimpleNamespace(layer=lambda rows: F.linear(rows, router), top_k=2),
            input_linear=SimpleNamespace(weight=w_up),
            output_linear=SimpleNamespace(weight=w_down),
            activation=nn.GELU(),
        )
        return scattermoe.layers.ScatterMoEGatedMLP.forward(host, x[None])[0]

    check(ours, lambda *given: routed(*given, gate=lambda g, u: F.gelu(g) * u), routed_layer(device))


@pytest.mark.parametrize("concatenated", [False, True])
def test_sonic_general_routing(device, concatenated):
    ids, tensors = layer(device, torch.float32, biased=True, transposed=concatenated)
    ids[::3, 1] = 4
    tokens = torch.arange(len(ids), dtype=torch.int32, device=device).repeat_interleave(2)

    def ours(x, w_up, w_down, scores, b_up, b_down):
        weights = w_up.permute(1, 2, 0), b_up, w_down.permute(1, 2, 0), b_down
        out, counts = sonic_moe.moe_general_routing_inputs(
            x,
            scores.flatten(),
            tokens,
            ids.flatten().int(),
            *weights,
            4,
            None,
            ActivationType.REGLU,
            False,
            concatenated,
        )
        assert torch.equal(counts, ids.flatten().bincount()[:4].int())
        return out

    check(
        ours, lambda *given: moe(*given, ids=ids, gate=lambda g, u: g.relu() * u, interleaved=not concatenated), tensors
    )


@pytest.mark.parametrize("over_topk, normalised", [(True, False), (False, False), (False, True)])
def test_sonic_routed_layer(device, over_topk, normalised):
    def ours(x, router, w_up, w_down):
        weights = w_up.permute(1, 2, 0), None, w_down.permute(1, 2, 0), None
        return sonic_moe.moe_TC_softmax_topk_layer(x, router, *weights, 2, 0, "swiglu", False, over_topk, normalised)[0]

    check(
        ours, lambda *given: routed(*given, renormalize=over_topk or normalised, interleaved=True), routed_layer(device)
    )


def test_sonic_module(device):
    module = sonic_moe.MoE(4, 2, 16, 24, ActivationType.RELU_SQ, add_bias=True, std=0.3).to(device)
    x = torch.randn(2, 5, 16, device=device)
    out, loss = module(x)
    weights = module.router.weight, module.c_fc.weight, module.c_proj.weight
    torch.testing.assert_close(out.flatten(0, 1), routed(x.flatten(0, 1), *weights, gate=lambda g: g.relu() ** 2))
    scores = module.router(x.flatten(0, 1)).softmax(1)
    torch.testing.assert_close(loss, 4 * scores.mean(0) @ (scores.topk(2).indices.flatten().bincount(minlength=4) / 20))
    assert module(x, is_inference_mode=True)[1] is None


def test_vllm_fused_moe(device):
    x, router, w_up, w_down = routed_layer(device)
    expected = routed(x, router, w_up, w_down, gate=lambda g, u: F.gelu(g) * u)
    assert vllm_moe.fused_moe(x, w_up, w_down, F.linear(x, router), 2, True, inplace=True, activation="gelu") is x
    torch.testing.assert_close(x, expected)


def test_vllm_grouped_routing_and_expert_map(device):
    _, (x, w_up, w_down, _) = layer(device, torch.float32)
    logits, places = torch.randn(len(x), 8, device=device), torch.tensor([2, -1, 0, -1, -1, 3, 1, -1], device=device)
    options = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2, "global_num_experts": 8}
    out = vllm_moe.fused_moe(x, w_up, w_down, logits, 3, False, expert_map=places.int(), **options)
    weights, ids = expected_route(logits, 3, groups=4, top_groups=2)
    torch.testing.assert_close(out, moe(x, w_up, w_down, weights.float(), ids=places[ids]))


def test_vllm_helpers(device):
    logits = torch.randn(5, 6, device=device)
    outputs = [torch.empty(5, 2, dtype=dtype, device=device) for dtype in (torch.float32, torch.int32, torch.int32)]
    vllm_moe.topk_softmax(*outputs, logits)
    weights, ids = logits.softmax(1).topk(2)
    torch.testing.assert_close(outputs[:2], [weights, ids.int()])
    assert outputs[2].tolist() == [[t, 5 + t] for t in range(5)]
    vllm_moe.moe_sum(logits.view(5, 3, 2), outputs[0])
    torch.testing.assert_close(outputs[0], logits.view(5, 3, 2).sum(1))

    ids = torch.tensor([[3, 0], [3, -1], [3, 0], [3, 2]], dtype=torch.int32, device=device)
    pairs, experts, length = vllm_moe.moe_align_block_size(ids, 3, 4)
    assert pairs.tolist() == [1, 5, 8, 7, 8, 8, 0, 2, 4, 6, *[8] * 6]
    assert (experts[:4].tolist(), len(experts), length.tolist()) == ([0, 2, 3, 3], 6, [12])
    assert pairs.dtype == experts.dtype == length.dtype == torch.int32


def test_vllm_llama4_layer(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.Llama4TextConfig(hidden_size=16, intermediate_size=24, num_local_experts=4)
    host = transformers.models.llama4.modeling_llama4.Llama4TextMoe(config).to(device)
    for parameter in host.parameters():
        nn.init.normal_(parameter, std=0.3)
    x = torch.randn(2, 7, 16, device=device)
    out, logits = vllm_moe.layers.Llama4TextMoe.forward(host, x)
    torch.testing.assert_close((out, logits.T), host(x))
