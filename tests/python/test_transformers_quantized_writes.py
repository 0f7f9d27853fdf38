"""Writes to the weights of a model from `patch(quantize=...)`: checkpoints, optimizers and PEFT."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import tilewright as tw
from tilewright.integrations.transformers import quantized_state_dict
from tiny_models import assert_close, build, tokens

IDS = tokens(2, 12, "cpu")
WIDE = {"hidden_size": 64, "intermediate_size": 96}
KEY = "model.layers.0.mlp.up_proj.weight"


def build_quantized(name="llama", format="int8", **settings):
    return tw.patch(build(name, "cpu", **({} if name == "gpt2" else WIDE) | settings), quantize=format)


def compute_loss(model):
    return model(IDS, labels=IDS).loss


def train(model, step_count, learning_rate):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], learning_rate)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss(model).backward()
        optimizer.step()


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss", "mixtral"])
def test_writes_to_parameters_change_the_model(name):
    model = build_quantized(name)
    assert model.state_dict().keys() == dict(model.named_parameters(remove_duplicate=False)).keys()
    expected = tw.unpatch(copy.deepcopy(model))
    with torch.no_grad():
        for weight in (*model.parameters(), *expected.parameters()):
            weight.mul_(-0.5)
    assert_close(model(IDS).logits, expected(IDS).logits)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_writes_through_the_state_dict_change_the_model(context):
    model = build_quantized()
    expected = tw.unpatch(copy.deepcopy(model))
    with context():
        for state in (model.state_dict(), expected.state_dict()):
            state[KEY].neg_()
            state[KEY].data[:9].zero_()
            state[KEY][20:30] = 0
            state[KEY].clone().zero_()
        assert_close(model(IDS).logits, expected(IDS).logits)


def test_the_state_dict_is_an_ordinary_checkpoint(tmp_path):
    model = build_quantized()
    save_file(model.state_dict(), tmp_path / "safetensors")
    torch.save(model.state_dict(), tmp_path / "pickle")
    states = load_file(tmp_path / "safetensors"), torch.load(tmp_path / "pickle"), copy.deepcopy(model.state_dict())
    for state in (*states, model.state_dict()):
        plain = build("llama", "cpu", **WIDE)
        plain.load_state_dict(state, assign=True)
        assert all(type(weight) is nn.Parameter for weight in plain.parameters())
        assert_close(plain(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
@pytest.mark.parametrize("assign", [False, True])
def test_loading_keeps_the_model_quantized(name, assign):
    source, plain = build_quantized(name, "int4"), build(name, "cpu", **WIDE)
    expected = source(IDS).logits
    for state in (plain.state_dict(), quantized_state_dict(source)):
        model = build_quantized(name, "int4", initializer_range=0.1)
        types = [type(weight) for weight in model.parameters()]
        model.load_state_dict(state, assign=assign)
        assert torch.equal(model(IDS).logits, expected) and types == [type(weight) for weight in model.parameters()]
    with torch.no_grad():
        for weight in source.parameters():
            weight.zero_()
    assert torch.equal(model(IDS).logits, expected) != assign


def test_a_replaced_weight_is_used():
    layer, x = build_quantized().model.layers[0].mlp.up_proj, torch.randn(3, 64)
    layer.weight = nn.Parameter(torch.randn(96, 64))
    assert_close(layer(x), x @ layer.weight.T)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss"])
def test_unfrozen_weights_get_gradients_and_train(name):
    model = build_quantized(name).requires_grad_()
    expected = tw.unpatch(copy.deepcopy(model))
    gradients = [torch.autograd.grad(compute_loss(each), list(each.parameters())) for each in (model, expected)]
    assert_close(*[torch.cat([x.flatten() for x in each]) for each in gradients])
    before = compute_loss(model)
    for each in (model, expected):
        train(each, 2, 1e-3)
    assert abs(compute_loss(model) - compute_loss(expected)) < 0.25 * (before - compute_loss(expected))


def test_copies_are_cast_and_moved_independently():
    model = build_quantized("gpt_oss")
    expected, other = model(IDS).logits, copy.deepcopy(model)
    assert {weight.dtype for weight in other.half().parameters()} == {torch.float16}
    assert all(weight.is_meta for weight in other.to("meta").parameters())
    other.to_empty(device="cpu").float().load_state_dict(quantized_state_dict(model))
    assert torch.equal(model(IDS).logits, expected)
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), other.parameters(), strict=True))


def test_a_compiled_layer_follows_writes_and_casts():
    mlp, x = build_quantized(format="int4").model.layers[0].mlp, torch.randn(3, 64)
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x), mlp(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        mlp.up_proj.weight.neg_()
        mlp.down_proj.weight.data = torch.randn(64, 96)
        assert_close(compiled(x), mlp(x))
    view = mlp.up_proj.weight[0]
    assert mlp.to("cpu").bfloat16()(x.bfloat16()).dtype is torch.bfloat16 and view.any()


@pytest.mark.parametrize(
    ("name", "format", "options", "safe_merge"),
    [
        ("llama", "int8", {}, False),
        ("llama", "int4", {}, False),
        ("llama", "mxfp4", {}, True),
        ("llama", "fp8-row", {"use_dora": True}, False),
        ("gpt2", "int8", {"fan_in_fan_out": True}, True),
        ("mixtral", "int8", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}, False),
    ],
)
def test_a_merged_model_keeps_what_it_learned(name, format, options, safe_merge):
    # Wide layers average out the rounding noise.
    sizes = {"n_embd": 256} if name == "gpt2" else {"hidden_size": 256, "intermediate_size": 256}
    model = build_quantized(name, format, initializer_range=0.05, **sizes)
    before, types = compute_loss(model), [type(weight) for weight in model.parameters()]
    tuned = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))
    # At 4 bits, this update is well under half a step.
    train(tuned, 3, 5e-4)
    gain = before - compute_loss(tuned)
    merged = tuned.merge_and_unload(safe_merge=safe_merge)
    assert before - compute_loss(merged) > 0.8 * gain > 0
    assert types == [type(weight) for weight in merged.parameters()]


def test_pissa_keeps_the_outputs():
    model = build_quantized(initializer_range=0.05)
    expected = model(IDS).logits
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights="pissa"))
    assert (tuned(IDS).logits - expected).norm() < 0.02 * expected.norm()


def test_quantizing_after_lora_leaves_the_adapters():
    config = peft.LoraConfig(r=16, target_modules=["q_proj", "lm_head"], modules_to_save=["down_proj"])
    model = peft.get_peft_model(build("llama", "cpu", **WIDE), config)
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    tw.patch(model, quantize="int4")
    assert all(model.get_parameter(name) is weight and weight.requires_grad for name, weight in trainable.items())
    assert model.base_model.model.model.layers[0].self_attn.q_proj.base_layer.weight.format == "int4"
    assert type(model.get_output_embeddings().base_layer.weight) is nn.Parameter
    tw.unpatch(model)
    assert {name for name, weight in model.named_parameters() if weight.requires_grad} == trainable.keys()
