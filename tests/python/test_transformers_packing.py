"""Each packed sequence gets the results of its own pass, in encoders, hybrid models and sparse models too."""

import copy

import pytest
import torch
import transformers

import tilewright as tw
from tiny_architectures import build_model, list_architectures
from tiny_models import assert_close, pair, tokens

LENGTHS = [[7, 1, 7, 5], [2, 18]]
POSITIONS = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in LENGTHS])
OFFSETS = torch.tensor([0, *LENGTHS[0], *LENGTHS[1]]).cumsum(0).int()
ARGUMENTS = {"positions": {"position_ids": POSITIONS}, "offsets": {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}}
IDS = tokens(2, 20, "cpu")


def build_pair(model_type, class_name=None):
    original = build_model(model_type, class_name or list_architectures()[model_type], shrinks_width=True)
    return original, tw.patch(copy.deepcopy(original))


def run_separately(model, field=0, **options):
    outputs = [model(ids[None], **options)[field] for ids in IDS.flatten().split(OFFSETS.diff().tolist())]
    return torch.cat(outputs, 1).view(*IDS.shape, -1)


def compute_gradients(model, output):
    projection = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(output, list(model.parameters()), projection, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("source", ARGUMENTS)
@pytest.mark.parametrize("model_type", ["modernbert", "git", "qwen3_next", "falcon_h1", "deepseek_v32", "llama4_text"])
def test_outputs_and_gradients(model_type, source):
    original, patched = build_pair(model_type)
    expected, actual = run_separately(original), patched(IDS, **ARGUMENTS[source])[0]
    assert_close(actual, expected)
    assert_close(compute_gradients(patched, actual), compute_gradients(original, expected))


@pytest.mark.parametrize("is_distributed", [False, True])
def test_hybrid_training_with_checkpointing_and_extra_outputs(is_distributed, monkeypatch):
    original, patched = build_pair("qwen3_next", "Qwen3NextForCausalLM")
    patched.train().gradient_checkpointing_enable()
    calls = []
    patched.model.embed_tokens.register_forward_hook(lambda *call: calls.append(None))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: is_distributed)
    output = patched(IDS, None, POSITIONS, output_hidden_states=True)
    monkeypatch.undo()
    assert len(calls) == (1 if is_distributed else 5)
    expected = run_separately(original)
    assert_close(output.logits, expected)
    assert_close(output.hidden_states[-1], run_separately(original.model))
    assert_close(compute_gradients(patched, output.logits), compute_gradients(original, expected))


@pytest.mark.full
def test_compiled_hybrid_model():
    original, patched = build_pair("qwen3_next")
    torch.compiler.reset()
    with torch.no_grad():
        assert_close(torch.compile(patched, backend="eager")(IDS, position_ids=POSITIONS)[0], run_separately(original))


def test_empty_static_cache():
    original, patched = pair("llama", "cpu")
    cache = transformers.StaticCache(config=patched.config, max_cache_len=30)
    with torch.no_grad():
        assert_close(patched(IDS, None, POSITIONS, cache).logits, run_separately(original))


def test_cross_attention_to_as_many_keys_as_queries():
    original, patched = pair("gpt2", "cpu", add_cross_attention=True)
    states = torch.randn(1, 20, 32)
    actual = patched(IDS, position_ids=POSITIONS, encoder_hidden_states=states.expand(2, -1, -1)).logits
    assert_close(actual, run_separately(original, encoder_hidden_states=states))


def test_cache_of_a_hybrid_model_is_refused():
    patched = build_pair("qwen3_next")[1]
    with pytest.raises(ValueError, match="cannot hold packed sequences"):
        patched(IDS, None, POSITIONS, transformers.DynamicCache(config=patched.config))
