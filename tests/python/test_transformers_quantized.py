"""`patch(quantize=...)`, and FP8 checkpoints."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tilewright as tw
from quant_reference import numbers
from tilewright.integrations.transformers import load_fp8, patch_report, quantized_state_dict
from tiny_models import DECODERS, assert_close, build, tokens

WIDE = {"hidden_size": 64, "intermediate_size": 96}


def rounded_copy(model, format):
    """The same model with plain weights, rounded as `patch` would."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        is_turned = weight.dim() == 3 or ".c_" in name
        if weight.dim() >= 2 and ("_proj" in name or ".c_" in name) and "bias" not in name:
            view = weight.data.mT if is_turned else weight.data
            view.copy_(numbers(tw.quantize(view, format)))
    return model


@pytest.mark.parametrize(("name", "format"), [("llama", "int4"), ("gpt2", "fp8-row"), ("gpt_oss", "mxfp4")])
def test_patched_models_equal_their_rounded_copies(device, name, format):
    model, ids = build(name, device, **({} if name == "gpt2" else WIDE)), tokens(2, 9, device)
    expected, before = rounded_copy(model, format), model(ids).logits
    tw.patch(tw.patch(model, quantize=format), quantize=format)
    assert [layer for layer, reason in patch_report(model)["weights"].items() if reason] == ["lm_head"]
    logits = model(ids).logits
    assert_close(logits, expected(ids).logits)
    assert (logits - before).abs().max() > 0.01
    gradients = [
        torch.autograd.grad(each(ids).logits.square().sum(), each.get_input_embeddings().weight)[0]
        for each in (model, expected)
    ]
    assert_close(*gradients)
    with torch.no_grad():
        assert_close(model(ids[:1, :1]).logits, expected(ids[:1, :1]).logits)
    assert_close(tw.unpatch(model)(ids).logits, logits)
    assert [type(layer) for layer in model.modules()] == [type(layer) for layer in expected.modules()]


def test_copies_casts_and_checkpoints(tmp_path):
    model, ids = tw.patch(build("llama", "cpu"), quantize="int4"), tokens(1, 5, "cpu")
    logits = model(ids).logits
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, logits)
    model.save_pretrained(tmp_path)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, logits)
    tw.save_quantized(quantized_state_dict(model), tmp_path / "small")
    assert (tmp_path / "small").stat().st_size < (tmp_path / "model.safetensors").stat().st_size * 0.7
    other = tw.patch(build("llama", "cpu", initializer_range=0.1), quantize="int4")
    other.load_state_dict(tw.load_quantized(tmp_path / "small"))
    assert torch.equal(other(ids).logits, logits)
    other.load_state_dict(build("llama", "cpu").state_dict())
    assert torch.equal(other(ids).logits, logits)
    assert other.bfloat16().generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (1, 7)
    weight = other.model.layers[0].mlp.up_proj.weight
    assert weight.codes.scales.dtype == torch.float32 and torch.equal(torch.neg(weight), -weight.T.T)


def test_a_quantised_model_compiles():
    model, ids = tw.patch(build("llama", "cpu", num_hidden_layers=1), quantize="nvfp4"), tokens(1, 5, "cpu")
    mlp, x = model.model.layers[0].mlp, torch.randn(3, 32)
    assert_close(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), mlp(x))
    assert model(ids).logits.isfinite().all()


def test_what_cannot_be_quantised_is_named():
    model = build("llama", "cpu")
    with pytest.raises(ValueError, match="quantize must be one of"):
        tw.patch(model, quantize="int3")
    assert not patch_report(model)
    report = patch_report(tw.patch(model, quantize="mxfp4"))["weights"]
    assert report["model.layers.0.mlp.down_proj"] == "its 48 features are not whole groups"
    with pytest.raises(ValueError, match="'mxfp4' already"):
        tw.patch(model, quantize="int4")


def fp8_checkpoint(folder, kind, method):
    """Writes one as its publishers do, and gives the plain model with the same numbers."""
    experts = {
        "num_experts": 4,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "intermediate_size_mlp": 64,
    }
    config = transformers.AutoConfig.for_model(
        kind, **DECODERS["llama"] | WIDE | experts | {"initializer_range": 0.1, "attention_bias": True}
    )
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    plain, stored = load_file(folder / "model.safetensors"), {}
    for name, weight in plain.items():
        if "_proj" in name and weight.dim() >= 2:
            view = weight.mT if weight.dim() == 3 else weight
            q = tw.quantize(view, "fp8-block", group_size=32) if method == "fp8" else tw.quantize(view, "fp8-row")
            exact, scales = numbers(q).float(), q.scales if method == "fp8" else q.row_scales[..., None]
            plain[name], stored[name] = (
                each.mT.contiguous() if weight.dim() == 3 else each for each in (exact, q.codes)
            )
            stored[name + ("_scale_inv" if method == "fp8" else "_scale")] = (
                scales.mT.contiguous() if name.endswith("gate_up_proj") else scales
            )
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    save_file(plain | stored, folder / "model.safetensors", {"format": "pt"})
    settings = {"weight_block_size": [32, 32]} if method == "fp8" else {"modules_to_not_convert": ["lm_head", "router"]}
    config = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": {"quant_method": method, **settings}
    }
    (folder / "config.json").write_text(json.dumps(config))
    return expected


@pytest.mark.parametrize(
    ("kind", "method"), [("llama", "fbgemm_fp8"), ("qwen3_moe", "fp8"), ("llama4_text", "fbgemm_fp8")]
)
def test_fp8_checkpoints(tmp_path, device, kind, method):
    expected, ids = fp8_checkpoint(tmp_path, kind, method).to(device), tokens(2, 9, device)
    model = load_fp8(transformers.AutoModelForCausalLM, tmp_path, dtype=torch.bfloat16).to(device)
    assert model.model.layers[0].self_attn.q_proj.weight.dtype == torch.float8_e4m3fn
    with torch.no_grad():
        exact, logits = expected(ids).logits, model(ids).logits

        def error(found):
            """Of a typical token, since rounding may send a few to other experts."""
            return (found - exact).norm(dim=2).median()

        assert error(logits) < 2 * error(expected.bfloat16()(ids).logits)
        assert error(tw.patch(model)(ids).logits) < 2 * error(logits)
        both = load_fp8(transformers.AutoModelForCausalLM, tmp_path, quantize_activations=True, dtype=torch.bfloat16)
        assert error(logits) < error(both.to(device)(ids).logits) < 0.15 * exact.norm(dim=2).median()


def test_a_plain_checkpoint_is_not_fp8(tmp_path):
    build("llama", "cpu").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quant_method"):
        load_fp8(transformers.AutoModelForCausalLM, tmp_path)
