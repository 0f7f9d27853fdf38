"""transformers' experts, once patched."""

import copy

import pytest
import torch
import transformers

import tilewright as tw
from tiny_models import assert_close, assert_same_training_step, tokens

_COMMON = {"vocab_size": 97, "initializer_range": 0.3, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
_COMMON |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 24, "hidden_act": "gelu_pytorch_tanh"},
    "gpt_oss": {"num_local_experts": 4},
}


def build(name, device):
    config = transformers.AutoConfig.for_model(name, **_COMMON, **MODELS[name])
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **options).to(device)
    for key, parameter in model.named_parameters():
        if key.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model


def experts_of(model):
    return [layer.mlp.experts for layer in model.model.layers]


def operators_in(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name.removeprefix("tilewright::") for event in profile.events()}


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(device, name):
    stock, ids = build(name, device), tokens(2, 19, device)
    patched = tw.patch(copy.deepcopy(stock))
    assert "moe_saving" in operators_in(lambda: patched(ids))
    assert_same_training_step(stock, patched, input_ids=ids)
    assert torch.equal(tw.unpatch(patched)(ids).logits, stock(ids).logits)


def test_a_vendors_tuned_product_is_kept(monkeypatch):
    stock, ids = build("mixtral", "cpu"), tokens(2, 19, "cpu")
    stock.set_experts_implementation("grouped_mm")
    patched = tw.patch(copy.deepcopy(stock))
    assert "moe_saving" in operators_in(lambda: patched(ids))
    monkeypatch.setattr("tilewright.integrations.transformers.experts._vendor_multiplies_well", lambda tensor: True)
    assert "moe_saving" not in operators_in(lambda: patched(ids))
    assert_close(patched(ids).logits, stock(ids).logits)


def unfamiliar(self, gate_up):
    u, g = gate_up[:, 0::2], gate_up[..., 1::2]
    return torch.tanh(g * self.alpha) * u.clamp(max=1) + g / 8


def mixes_columns(self, gate_up):
    g, u = gate_up.chunk(2, dim=-1)
    return g.softmax(-1) * u


@pytest.mark.parametrize("gate, operator", [(unfamiliar, "moe_saving"), (mixes_columns, "grouped_linear")])
def test_a_models_own_gate(device, monkeypatch, gate, operator):
    stock, ids = build("gpt_oss", device), tokens(2, 19, device)
    monkeypatch.setattr(type(experts_of(stock)[0]), "_apply_gate", gate)
    patched = tw.patch(copy.deepcopy(stock))
    assert operator in operators_in(lambda: patched(ids))
    assert_same_training_step(stock, patched, input_ids=ids)


@pytest.mark.parametrize("normed", [False, True])
def test_ids_past_the_last_expert_add_nothing(device, normed):
    model = tw.patch(build("mixtral", device))
    experts = experts_of(model)[0]
    experts.has_post_expert_norm = normed
    experts._apply_post_expert_norm = lambda rows, ids: rows.tanh() + ids[:, None]
    tw.patch(model)
    x, weights = torch.randn(3, 32, device=device), torch.rand(3, 2, device=device)
    ids = torch.tensor([[1, 4], [2, 9], [0, 100]], device=device)
    rows = torch.stack(
        [experts.down_proj[e] @ experts._apply_gate(experts.gate_up_proj[e] @ x[t]) for t, e in enumerate(ids[:, 0])]
    )
    assert_close(experts(x, ids, weights), weights[:, :1] * (rows.tanh() + ids[:, :1] if normed else rows))
