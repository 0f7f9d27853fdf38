"""The parts of `tw.patch` that replace norms, rotary and gated MLPs."""

import copy
import io
from collections import Counter

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama

import tilewright as tw
from tilewright.integrations.transformers import mlps
from tiny_models import DECODERS, assert_close, assert_same_training_step, tokens

_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"}
# For each model: its settings, and how many norms, rotary layers and MLPs must be replaced.
MODELS = {
    "llama": ({}, (5, 2, 2)),
    "qwen3": ({}, (9, 2, 2)),
    "gemma2": ({}, (9, 2, 2)),
    "phi3": ({"partial_rotary_factor": 0.5}, (5, 2, 2)),
    "gpt_neox": ({}, (0, 2, 0)),
    "olmo2": ({}, (9, 2, 2)),
    "cohere": ({}, (0, 2, 2)),
    "helium": ({}, (5, 0, 2)),
    "gpt_oss": (_EXPERTS, (5, 2, 0)),
    "granitemoeshared": (_EXPERTS | {"shared_intermediate_size": 24}, (5, 2, 2)),
}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.name()] += 1
        return func(*args, **(kwargs or {}))


def calls(model, **inputs):
    with torch.no_grad(), Calls() as seen:
        model(**inputs)
    return tuple(seen.counts[f"tilewright::{name}"] for name in ("rms_norm", "rotary", "gated"))


def pair(name="llama", device="cpu", dtype=torch.float32, **settings):
    config = transformers.AutoConfig.for_model(name, **DECODERS["llama"] | MODELS[name][0] | settings)
    stock = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in stock.parameters():
        if parameter.dim() == 1:
            torch.nn.init.normal_(parameter, 0.7, 0.2)
    stock.to(device, dtype).eval()
    others = set(tw.integrations.transformers.PARTS) - {"norms", "rotary", "mlps"}
    return stock, tw.patch(copy.deepcopy(stock), skip=["attention", *others])


@pytest.fixture(autouse=True)
def _fuse_small_gates(monkeypatch):
    monkeypatch.setattr(mlps, "_LEAST_TO_LEARN_ON_CPU", 0)
    monkeypatch.setattr(mlps, "_LEAST_TO_LEARN_ON_GPU", 0)


@pytest.mark.parametrize("name", MODELS)
def test_layers_are_replaced_and_agree(device, name):
    stock, patched = pair(name, device)
    ids = tokens(2, 9, device)
    report = tw.patch_report(patched)
    assert tuple(list(report[part].values()).count(None) for part in ("norms", "rotary", "mlps")) == MODELS[name][1]
    assert calls(patched, input_ids=ids) == MODELS[name][1]
    assert calls(stock, input_ids=ids) == (0, 0, 0)
    assert_same_training_step(stock, patched, input_ids=ids)


def test_a_vision_tower(device):
    from transformers.models.qwen2_5_vl import configuration_qwen2_5_vl, modeling_qwen2_5_vl

    sizes = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 16}
    config = configuration_qwen2_5_vl.Qwen2_5_VLVisionConfig(
        **sizes, patch_size=2, window_size=8, initializer_range=0.3
    )
    stock = modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel(config).to(device)
    patched = tw.patch(copy.deepcopy(stock), skip="attention")
    inputs = {"hidden_states": torch.randn(16, 24, device=device), "grid_thw": torch.tensor([[1, 4, 4]], device=device)}
    assert calls(patched, **inputs) == (3, 1, 1)
    assert_same_training_step(stock, patched, **inputs)


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "olmo2"])
def test_autocast_keeps_every_dtype(device, name):
    seen = []
    for model in pair(name, device):
        dtypes = []
        for layer in model.modules():
            layer.register_forward_hook(lambda _, args, out, to=dtypes: to.append(getattr(out, "dtype", None)))
        with torch.autocast(device, torch.bfloat16):
            logits = model(tokens(2, 9, device)).logits
        logits.sum().backward()
        seen.append((dtypes, logits.float()))
    assert seen[0][0] == seen[1][0]
    assert (seen[0][1] - seen[1][1]).norm() < 0.05 * seen[0][1].norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    gradients = []
    for model in pair(device=device):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(tokens(2, 9, device)).logits.square().sum().backward()
        gradients.append(model.model.layers[0].input_layernorm.weight.grad)
    assert_close(*gradients)


def test_a_compiler_sees_the_stock_layers():
    stock, patched = pair()
    ids, graphs = tokens(1, 9, "cpu"), []
    compiled = torch.compile(patched, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_close(compiled(ids).logits, stock(ids).logits)
    assert len(graphs) == 1 and "tilewright" not in graphs[0]


def _pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _pickled])
def test_copies_are_patched_and_independent(duplicate):
    stock, patched = pair()
    second, ids = duplicate(patched), tokens(1, 9, "cpu")
    for parameter in patched.parameters():
        parameter.data.zero_()
    assert calls(second, input_ids=ids) == (5, 2, 2)
    assert_close(second(ids).logits, stock(ids).logits)
    tw.unpatch(second)
    assert [type(layer) for layer in second.modules()] == [type(layer) for layer in stock.modules()]
    assert not tw.patch_report(second)
    assert calls(patched, input_ids=ids) == (5, 2, 2)


def test_what_is_left_is_reported():
    class ClampedRMSNorm(modeling_llama.LlamaRMSNorm):
        def forward(self, hidden_states):
            return super().forward(hidden_states).clamp(-1, 1)

    model = pair(hidden_act="mish")[0]
    model.model.norm = ClampedRMSNorm(32)
    model.model.layers[0].input_layernorm.forward = torch.tanh
    assert repr(tw.patch_report(tw.patch(tw.patch(model), skip="norms"))).splitlines()[:4] == [
        "attention: 2 replaced",
        "norms: 3 replaced; 1 left, such as model.layers.0.input_layernorm: something else has replaced its forward; "
        "1 left, such as model.norm: its code is not one that Tilewright knows",
        "rotary: 2 replaced",
        "mlps: 0 replaced; 2 left, such as model.layers.0.mlp: no built-in gate has its activation, MishActivation",
    ]


def test_skip():
    model = pair()[0]
    with pytest.raises(ValueError, match=r"skip names \['norm'\]"):
        tw.patch(model, skip="norm")
    assert calls(tw.patch(model, skip=["norms", "mlps"]), input_ids=tokens(1, 9, "cpu")) == (0, 2, 0)


def test_later_changes_by_others_are_respected(monkeypatch):
    patched, outputs = pair()[1], []
    patched.model.layers[0].mlp.act_fn.register_forward_hook(lambda *call: outputs.append(call[2]))
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    assert calls(patched, input_ids=tokens(1, 9, "cpu")) == (5, 0, 1)
    assert len(outputs) == 1


def test_transforms_and_the_meta_device_get_the_stock_layers():
    stock, patched = (model.model.layers[0].mlp for model in pair())
    x = torch.randn(3, 32)
    assert torch.equal(*[torch.func.vmap(torch.func.jacrev(mlp))(x) for mlp in (stock, patched)])
    assert patched.to("meta")(x.to("meta")).shape == x.shape
