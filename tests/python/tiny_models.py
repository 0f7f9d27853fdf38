"""Tiny randomly initialised transformers models, each as an eager original and a patched copy."""

import copy

import torch
import transformers

import tilewright as tw

VOCABULARY = 97
WINDOW = 6

# Large weights make attention far from uniform, so that a wrong mask or score shows in the logits.
_TEXT = {"vocab_size": VOCABULARY, "initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _TEXT | _LAYERS | {"num_key_value_heads": 2, "head_dim": 8}
_MIXED = _DECODER | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_BART = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
_VISION = _LAYERS | {"image_size": 20, "patch_size": 4, "initializer_range": 0.3}

DECODERS = {
    "llama": _DECODER,
    "qwen3": _DECODER,
    "mistral": _DECODER | {"sliding_window": WINDOW},
    "gemma2": _MIXED | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 6},
    "gemma3_text": _MIXED | {"query_pre_attn_scalar": 6},
    "gpt_oss": _MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
    "mixtral": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager"},
    "gpt2": _TEXT | {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
}
SEQUENCE_TO_SEQUENCE = {
    "t5": _TEXT | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 1},
    "bart": _TEXT | _BART | {"d_model": 32, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "init_std": 0.3},
}
OTHERS = {
    "bert": _TEXT | _LAYERS,
    "modernbert": _TEXT | _LAYERS | {"local_attention": 2 * WINDOW, "cls_token_id": 1, "sep_token_id": 2},
    "vit": _VISION,
    "clip": {"text_config": _TEXT | _LAYERS, "vision_config": _VISION},
    "gemma3": {"text_config": DECODERS["gemma3_text"], "vision_config": _VISION, "mm_tokens_per_image": 25},
    "swin": {"image_size": 16, "patch_size": 2, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4},
    "doge": _TEXT | _LAYERS,
    "bloom": _TEXT | {"hidden_size": 32, "n_layer": 1, "n_head": 4},
    "mamba": _TEXT | {"hidden_size": 32, "num_hidden_layers": 1},
}


def build(name, device, dtype=torch.float32, attention="eager", **settings):
    if name in DECODERS:
        factory = transformers.AutoModelForCausalLM
    else:
        factory = transformers.AutoModelForSeq2SeqLM if name in SEQUENCE_TO_SEQUENCE else transformers.AutoModel
    settings = copy.deepcopy((DECODERS | SEQUENCE_TO_SEQUENCE | OTHERS)[name]) | settings
    torch.manual_seed(0)
    model = factory.from_config(transformers.AutoConfig.for_model(name, **settings), attn_implementation=attention)
    return model.to(device, dtype).eval()


def pair(name, device, dtype=torch.float32, **settings):
    """In fp32 by default, because eager attention gives NaN for the padded rows of an fp64 model."""
    eager = build(name, device, dtype, **settings)
    return eager, tw.patch(copy.deepcopy(eager))


def tokens(batch, length, device, seed=0):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed)).to(device)


def padding(lengths, width, side, device):
    present = torch.arange(width, device=device) < torch.tensor(lengths, device=device)[:, None]
    return (present.flip(1) if side == "left" else present).long()


def assert_close(ours, expected):
    """Eager attention takes its softmax in fp32 even in an fp64 model, so fp32 rounding is the best on offer."""
    assert expected.abs().max() > 0
    torch.testing.assert_close(ours, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def assert_same_training_step(eager, patched, rows=..., **inputs):
    """Compares the first output at `rows`, and every parameter's gradient."""
    results = []
    for model in (eager, patched):
        output = model(**inputs)[0][rows]
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
        gradients = torch.autograd.grad(output, list(model.parameters()), weights, materialize_grads=True)
        results.append((output, gradients))
    (expected, expected_gradients), (output, gradients) = results
    assert_close(output, expected)
    # Some gradients, such as a key bias's, are zero but for rounding; the largest gradient sets a floor for those.
    floor = 1e-6 * max(gradient.abs().max() for gradient in expected_gradients)
    for (name, _), ours, theirs in zip(eager.named_parameters(), gradients, expected_gradients, strict=True):
        assert (ours - theirs).abs().max() <= 5e-5 * theirs.abs().max() + floor, name
