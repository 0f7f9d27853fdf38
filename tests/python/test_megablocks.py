"""The drop-in for megablocks, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from moe_reference import moe, random_ids
from tilewright.dropin import megablocks
from tilewright.dropin.megablocks import layers, ops


def gpt_oss_mlp(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GptOssConfig(hidden_size=16, intermediate_size=24, num_local_experts=4, num_experts_per_tok=2)
    config._experts_implementation = "eager"
    host = transformers.models.gpt_oss.modeling_gpt_oss.GptOssMLP(config).to(device)
    for parameter in host.parameters():
        nn.init.normal_(parameter, std=0.8)
    return host, torch.randn(2, 9, 16, device=device)


@pytest.mark.parametrize("layer", [layers.MegaBlocksMoeMLP, layers.CPUMegaBlocksMoeMLP])
def test_layers_match_gpt_oss(device, layer):
    host, x = gpt_oss_mlp(device)
    results = [layer.forward(host, x), host(x)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(out.sum(), list(host.parameters())) for out, _ in results]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_layer_with_a_shared_expert(device):
    host, x = gpt_oss_mlp(device)
    layer = layers.MegaBlocksMoeMLPWithSharedExpert()
    layer.router, layer.experts = host.router, host.experts
    up, down, *_ = layers.create_shared_expert_weights(16, 8, device, torch.float32, nn.init.normal_)
    layer.set_shared_expert_weights(up, down, weighted_sum=True)
    torch.testing.assert_close(layer(x)[0], (2 * host(x)[0] + F.gelu(x @ up.T) @ down.T) / 3, atol=1e-4, rtol=1e-4)


def test_counting(device):
    x = torch.tensor([5, 2, 6, 1, 2], dtype=torch.int16, device=device)
    out, iota = torch.empty_like(x), torch.empty_like(x)
    assert megablocks.sort(x, 2, out, iota).tolist() == [5, 1, 2, 6, 2] and iota.tolist() == [0, 3, 1, 2, 4]
    assert [part.tolist() for part in megablocks.argsort(x)] == [[1, 2, 2, 5, 6], [3, 1, 4, 0, 2]]
    assert megablocks.exclusive_cumsum(x, 0, out).tolist() == [0, 5, 7, 13, 14]
    assert megablocks.inclusive_cumsum(x, 0, out).tolist() == megablocks.cumsum(x).tolist() == [5, 7, 13, 14, 16]
    assert megablocks.histogram(x, 6).tolist() == [0, 1, 2, 0, 0, 1]
    assert ops.round_up(x, 4).tolist() == [8, 4, 8, 4, 4]
    bins, values = torch.tensor([2, 2, 6], device=device), torch.tensor([[1.0, 2.0, 3.0]], device=device)
    spread = megablocks.replicate_forward(values, bins, values.new_empty(1, 6))
    assert spread.tolist() == [[1, 1, 3, 3, 3, 3]]
    assert megablocks.replicate_backward(spread, bins, values).tolist() == [[2, 0, 12]]
    assert megablocks.indices(bins, 2, 3, 2).tolist() == [0, 1, 4, 5, 4, 5]


def test_moving_rows(device):
    ids = torch.tensor([2, 0, 2, 3, 0, 2], dtype=torch.int32, device=device)
    x, weights = torch.tensor([[1.0], [2.0], [3.0]], device=device), torch.arange(1.0, 7.0, device=device)
    bin_ids, indices = ops.sort(ids)
    bins = ops.inclusive_cumsum(ops.histogram(ids, 4), 0)
    padded_bins = ops.inclusive_cumsum(ops.round_up(ops.histogram(ids, 4), 2), 0)
    rows = ops.gather(x.requires_grad_(), indices, bin_ids, bins, 2)
    padded = ops.padded_gather(x, indices, bin_ids, bins, padded_bins, 2)
    binned = ops.binned_gather(x, indices, bins, 2, 2)
    assert rows.flatten().tolist() == [1, 3, 1, 2, 3, 2] and padded.flatten().tolist() == [1, 3, 1, 2, 3, 0, 2, 0]
    assert binned[..., 0].tolist() == [[1, 3], [0, 0], [1, 2], [2, 0]]
    for out, factors in [
        (ops.scatter(rows, indices, bin_ids, weights, bins, 2), [3, 7, 11]),
        (ops.padded_scatter(padded, indices, bin_ids, weights, bins, padded_bins, 2), [3, 7, 11]),
        (ops.binned_scatter(binned, indices, weights, bins, 2), [3, 7, 5]),
    ]:
        assert (out / x).flatten().tolist() == torch.autograd.grad(out.sum(), x)[0].flatten().tolist() == factors


def test_grouped_products(device):
    sizes = torch.tensor([3, 0, 5])
    a, b = torch.randn(8, 16, device=device), torch.randn(3, 16, 24, device=device, requires_grad=True)
    expected = torch.cat([rows @ matrix for rows, matrix in zip(a.split(sizes.tolist()), b, strict=True)])
    out = megablocks.gg_ops.gmm(a, b, sizes)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(megablocks.gg_backend.gmm(a, b.mT.contiguous(), sizes, trans_b=True), expected)
    upstream = torch.randn_like(out)
    gradients = [torch.autograd.grad(y, b, upstream)[0] for y in (out, expected)]
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(megablocks.gg_backend.gmm(a, upstream, sizes, trans_a=True), gradients[1])


def arguments(device, **options):
    def spread(weight):
        return nn.init.normal_(weight, std=0.3)

    sizes = {"hidden_size": 16, "ffn_hidden_size": 24, "moe_num_experts": 4, "moe_top_k": 2}
    return megablocks.Arguments(
        **sizes, fp16=False, device=device, init_method=spread, output_layer_init_method=spread, **options
    )


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def test_moe_drops_what_exceeds_the_capacity(device):
    layer, x = megablocks.MoE(arguments(device, moe_loss_weight=0)), torch.randn(10, 2, 16, device=device)
    weights, ids = layer.router.layer(x.flatten(0, 1)).softmax(1).topk(2)
    ranks = F.one_hot(ids.flatten()).cumsum(0).gather(1, ids.view(-1, 1)).view_as(ids)
    assert (ranks > 10).any()
    mlp = layer.experts.mlp
    expected = moe(x.flatten(0, 1), mlp.w1.mT, mlp.w2.mT, weights, ids=ids.masked_fill(ranks > 10, -1), gate=tanh_gelu)
    out, bias = layer(x)
    torch.testing.assert_close(out, expected.view_as(x))
    assert bias is layer.experts.bias
    torch.testing.assert_close(mlp(x.view(4, 5, 16)), tanh_gelu(x.view(4, 5, 16) @ mlp.w1) @ mlp.w2)


@pytest.mark.parametrize("kind", ["mlp", "glu"])
def test_dropless_moe_and_its_losses(device, kind):
    args = arguments(
        device, mlp_type=kind, bias=False, moe_normalize_expert_weights=1, shared_expert=True, moe_zloss_weight=0.5
    )
    layer, x = megablocks.dMoE(args), torch.randn(20, 16, device=device)
    megablocks.clear_load_balancing_loss()
    megablocks.clear_router_zloss()
    out, mlp, logits = layer(x), layer.experts.mlp, layer.router.layer(x)
    weights, ids = logits.softmax(1).topk(2)
    w_up = torch.cat([w.view(4, 24, 16) for w in ([mlp.w1] if kind == "mlp" else [mlp.w1, mlp.v1])], 1)
    gate = tanh_gelu if kind == "mlp" else lambda g, u: tanh_gelu(g) * u
    expected = moe(x, w_up, mlp.w2.view(4, 24, 16).mT, weights / weights.sum(1, keepdim=True), ids=ids, gate=gate)
    expected = expected + layer.shared_expert(x)
    torch.testing.assert_close(out, expected)
    gradients = [torch.autograd.grad(y.sum(), list(layer.parameters())) for y in (out, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)

    ((counts, scores),) = megablocks.get_load_balancing_loss()
    assert counts.tolist() == ids.flatten().bincount().tolist()
    torch.testing.assert_close(megablocks.batched_load_balancing_loss(args), 0.1 * 4 * (counts / 40) @ scores.mean(0))
    torch.testing.assert_close(megablocks.batched_router_zloss(args), 0.5 * logits.logsumexp(1).square().mean()[None])


def test_sparse_mlp_on_sorted_rows(device):
    mlp, x = megablocks.SparseMLP(arguments(device)), torch.randn(11, 16, device=device)
    ids = random_ids(device, 11, 4, 1).sort(0).values
    expected = moe(x, mlp.w1.view(4, 24, 16), mlp.w2.view(4, 24, 16).mT, x.new_ones(11, 1), ids=ids, gate=tanh_gelu)
    torch.testing.assert_close(mlp(x, ids.flatten().bincount(minlength=4)), expected)


@pytest.mark.parametrize("kind", ["mlp", "glu"])
def test_a_changed_activation_attribute_takes_effect(device, kind):
    activation = nn.LeakyReLU()
    args = arguments(device, mlp_type=kind, bias=False, moe_loss_weight=0, activation_fn=activation)
    mlp, x = megablocks.dMoE(args).experts.mlp, torch.randn(5, 16, device=device)
    for slope in (0.1, 0.7):
        activation.negative_slope = slope
        inner = F.leaky_relu(x.double() @ mlp.w1[:24].double().T, slope)
        inner = inner * (x.double() @ mlp.v1[:24].double().T) if kind == "glu" else inner
        torch.testing.assert_close(mlp(x, torch.tensor([5, 0, 0, 0])), (inner @ mlp.w2[:24].double()).float())
