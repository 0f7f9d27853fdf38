"""A patched model gives the results that it gave before `patch`, whatever its implementations were or later become."""

import copy
import warnings

import pytest
import torch
import transformers
from transformers.integrations.moe import ExpertsInterface
from transformers.models.llama import modeling_llama

import tilewright as tw
from tilewright.integrations.transformers import linears, weights
from tiny_architectures import build_model, list_architectures
from tiny_models import assert_close, assert_same_training_step, build, padding, pair, tokens

ARCHITECTURES = list_architectures()


def build_pair(model_type):
    original = build_model(model_type, ARCHITECTURES[model_type], shrinks_width=True)
    return original, tw.patch(copy.deepcopy(original))


@pytest.mark.filterwarnings("ignore:Tilewright is building a dense")
def test_model_that_inverts_a_boolean_mask():
    original, patched = build_pair("nemotron_asr_streaming_encoder")
    assert original.config._attn_implementation == "sdpa"
    inputs = {"input_features": torch.randn(2, 96, original.config.num_mel_bins)}
    assert_same_training_step(original, patched, **inputs, attention_mask=padding([96, 50], 96, "right", "cpu"))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_model_whose_layers_disagree_with_its_mask(attention):
    """Without token_type_ids, PaliGemma is bidirectional on SDPA, which drops the causal mask, and causal on eager."""
    original = build_model("paligemma", "PaliGemmaModel", shrinks_width=True)
    original.set_attn_implementation(attention)
    ids = tokens(2, 9, "cpu") % 30
    assert_close(tw.patch(copy.deepcopy(original))(ids)[0], original(ids)[0])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["llama", "mistral", "t5"])
def test_queries_without_a_visible_key(name, attention, device):
    original, patched = pair(name, device, attention=attention)
    mask = torch.cat([padding([9], 20, side, device) for side in ("left", "right")])
    inputs = {"input_ids": tokens(2, 20, device), "attention_mask": mask}
    if name == "t5":
        inputs |= {"decoder_input_ids": inputs["input_ids"], "decoder_attention_mask": mask}
    assert_same_training_step(original, patched, **inputs)
    with torch.no_grad():
        assert_close(patched(**inputs)[0], original(**inputs)[0])


def test_left_padding_in_a_sparse_model_on_sdpa():
    inputs = {"input_ids": tokens(2, 12, "cpu"), "attention_mask": padding([12, 7], 12, "left", "cpu")}
    assert_same_training_step(*build_pair("deepseek_v32"), **inputs)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_of_a_model_on_sdpa(cache, device):
    options = {"cache_implementation": cache, "disable_compile": True, "min_new_tokens": 6, "max_new_tokens": 6}
    models = pair("gemma3_text", device, attention="sdpa")
    assert torch.equal(*(model.generate(tokens(2, 3, device), **options) for model in models))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("edit", ["setitem", "view", "data"])
def test_in_place_edits_of_the_mask(edit, attention, device):
    def hide_key(layer, args, kwargs):
        mask = kwargs["attention_mask"]
        masked = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        if edit == "setitem":
            mask[..., 1] = masked
        else:
            (mask.data if edit == "data" else mask).select(-1, 1).fill_(masked)

    models = pair("llama", device, attention=attention)
    inputs = tokens(2, 9, device), padding([9, 7], 9, "right", device)
    unedited = models[0](*inputs).logits
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_key, with_kwargs=True)
    with torch.inference_mode(), pytest.warns(UserWarning, match="dense"):
        expected, actual = (model(*inputs).logits for model in models)
    assert_close(actual, expected)
    assert not torch.allclose(expected, unedited, atol=0.01)


def test_prepared_mask_ignores_later_writes_to_the_padding(device):
    original, patched = pair("llama", device)
    ids, present = tokens(2, 9, device), padding([9, 4], 9, "left", device).bool()
    expected = original(ids, present).logits
    mask = transformers.masking_utils.create_causal_mask(patched.config, patched.model.embed_tokens(ids), present, None)
    present.fill_(True)
    assert_close(patched(ids, mask).logits, expected)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("gpt_oss", lambda experts: setattr(experts, "limit", 0.5)),
        ("mixtral", lambda experts: setattr(experts, "act_fn", torch.nn.Tanh())),
        ("mixtral", lambda experts: experts.act_fn.register_forward_hook(lambda *call: call[2] / 2)),
    ],
    ids=["number", "activation", "hook"],
)
def test_experts_follow_their_attributes(name, edit, device):
    models, ids = pair(name, device), tokens(2, 9, device)
    before = models[1](ids).logits
    for model in models:
        edit(model.model.layers[0].mlp.experts)
    assert_same_training_step(*models, input_ids=ids)
    assert not torch.allclose(models[1](ids).logits, before, atol=0.01)


def test_failed_continuous_batching_changes_nothing():
    original = build_model("deepseek_v32", "DeepseekV32ForCausalLM", shrinks_width=True)
    patched, ids = tw.patch(copy.deepcopy(original)), tokens(1, 20, "cpu")
    sizes = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
    with pytest.raises(ValueError, match="indexed_attention"):
        patched.generate_batch(ids.tolist(), transformers.GenerationConfig(max_new_tokens=2, eos_token_id=-1), sizes)
    assert_close(patched(ids).logits, original(ids).logits)


@pytest.mark.parametrize("failure", ["last weight", "warning"])
def test_patch_that_raises_changes_nothing(failure, monkeypatch):
    def get_state():
        layers = [(type(each), sorted(vars(each)), len(each._forward_pre_hooks)) for each in model.modules()]
        names = model[0].config._attn_implementation, model[0].config._experts_implementation
        return layers, names, [id(parameter) for parameter in model.parameters()]

    def quantize_and_fail(*arguments):
        yield from quantize(*arguments)
        raise MemoryError

    model, ids = torch.nn.ModuleList([build("mixtral", "cpu"), build("bloom", "cpu")]), tokens(1, 9, "cpu")
    expected, state, quantize = model[0](ids).logits, get_state(), weights.patch
    monkeypatch.setattr(weights, "patch", quantize_and_fail)
    with warnings.catch_warnings(), pytest.raises(UserWarning if failure == "warning" else MemoryError):
        warnings.simplefilter("error" if failure == "warning" else "ignore")
        tw.patch(model, quantize="int8")
    assert get_state() == state
    assert torch.equal(model[0](ids).logits, expected)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_linear_layer_without_a_weight_is_left(quantize, monkeypatch):
    """compressed-tensors replaces `weight` by `weight_packed`."""
    monkeypatch.setattr(linears, "_LEAST_WEIGHTS", 1)
    model = build("llama", "cpu")
    layer = model.model.layers[0].mlp.up_proj
    layer.weight_packed = layer.weight
    del layer.weight
    report = tw.patch_report(tw.patch(model, quantize=quantize))
    assert "replaced its weight" in report["linears"]["model.layers.0.mlp.up_proj"]
    assert type(layer) is torch.nn.Linear


@pytest.mark.parametrize("attention", ["eager", "halved"])
def test_custom_attention_function_is_kept(attention, monkeypatch):
    def attend(*args, **kwargs):
        return eager(*args, **kwargs)[0] / 2, None

    eager = modeling_llama.eager_attention_forward
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attend)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "halved", attend)
    with pytest.warns(UserWarning, match="custom function"):
        models = pair("llama", "cpu", attention=attention)
    assert_same_training_step(*models, input_ids=tokens(2, 9, "cpu"))


def test_custom_experts_function_is_kept(monkeypatch):
    monkeypatch.setitem(ExpertsInterface._global_mapping, "identity", lambda self, x, *routing: x)
    original, ids = build("mixtral", "cpu"), tokens(2, 9, "cpu")
    original.config._experts_implementation = "identity"
    assert_close(tw.patch(copy.deepcopy(original))(ids).logits, original(ids).logits)


@pytest.mark.parametrize("is_before_patch", [True, False])
@pytest.mark.parametrize(
    ("owner", "name", "function"),
    [
        (modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k)),
        (modeling_llama, "rotate_half", lambda x: x.flip(-1)),
        (modeling_llama.LlamaRMSNorm, "forward", lambda self, x: self.weight * x.tanh()),
        (modeling_llama.LlamaMLP, "forward", lambda self, x: x),
    ],
    ids=["rotary", "rotary helper", "norm", "mlp"],
)
def test_monkey_patched_code_is_kept(owner, name, function, is_before_patch, monkeypatch):
    original, patched = pair("llama", "cpu")
    monkeypatch.setattr(owner, name, function)
    if is_before_patch:
        patched = tw.patch(copy.deepcopy(original))
    ids = tokens(2, 9, "cpu")
    assert_close(patched(ids).logits, original(ids).logits)


def test_unpatch_restores_the_latest_implementation():
    model = tw.patch(build("llama", "cpu"))
    model.set_attn_implementation("sdpa")
    assert tw.unpatch(tw.patch(model)).config._attn_implementation == "sdpa"


def test_forward_mode_derivative():
    x, tangent = torch.randn(2, 3, 32)
    results = []
    for model in pair("llama", "cpu"):
        layer = model.model.layers[0]
        with torch.autograd.forward_ad.dual_level():
            output = layer.mlp(layer.input_layernorm(torch.autograd.forward_ad.make_dual(x, tangent)))
            results.append(torch.autograd.forward_ad.unpack_dual(output).tangent)
    assert_close(results[1], results[0])
