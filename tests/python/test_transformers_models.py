"""Patched models give eager attention's outputs, gradients and tokens."""

import random

import pytest
import torch
import transformers

import tilewright as tw
from tiny_models import (
    DECODERS,
    SEQUENCE_TO_SEQUENCE,
    assert_close,
    assert_same_training_step,
    build,
    padding,
    pair,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("error:Tilewright is building a dense")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", DECODERS)
def test_decoder(name, dtype, device):
    assert_same_training_step(*pair(name, device, dtype), input_ids=tokens(2, 37, device))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert"])
def test_padding(name, side, device):
    present = padding([37, 1, 20], 37, side, device)
    inputs = {"input_ids": tokens(3, 37, device), "attention_mask": present}
    assert_same_training_step(*pair(name, device), rows=present.bool(), **inputs)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("name", DECODERS)
def test_restarting_positions_match_separate_runs(name, use_cache, device):
    eager, patched = pair(name, device)
    lengths = [11, 1, 70, 5]
    ids = tokens(1, sum(lengths), device)
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    expected = torch.cat([eager(part).logits for part in ids.split(lengths, 1)], 1)
    assert_close(patched(ids, position_ids=positions, use_cache=use_cache).logits, expected)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "gpt2", "bert"])
def test_offsets_alone_keep_sequences_apart(name, device):
    eager, patched = pair(name, device)
    ids, positions = tokens(2, 20, device), torch.arange(20, device=device)[None]
    offsets = torch.tensor([0, 7, 7, 20, 21, 40], dtype=torch.int32, device=device)
    ours = patched(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)[0]
    for row, start, end in [(0, 0, 7), (0, 7, 20), (1, 0, 1), (1, 1, 20)]:
        expected = eager(ids[row, None, start:end], position_ids=positions[:, start:end])[0]
        assert_close(ours[row, None, start:end], expected)


def test_packed_training_with_checkpointing(device):
    models = pair("mistral", device)
    for model in models:
        model.train().gradient_checkpointing_enable()
    positions = torch.tensor([[*range(9), *range(21)], [*range(20), *range(10)]], device=device)
    assert_same_training_step(*models, input_ids=tokens(2, 30, device), position_ids=positions, use_cache=False)


@pytest.mark.parametrize("lengths", [[9, 9], [9, 3]], ids=["unpadded", "padded"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", [*DECODERS, *SEQUENCE_TO_SEQUENCE])
def test_generation(name, cache, lengths, device):
    options = {
        "attention_mask": padding(lengths, 9, "left", device),
        "cache_implementation": cache,
        "disable_compile": True,
        "min_new_tokens": 8,
        "max_new_tokens": 8,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected, ours = (model.generate(tokens(2, 9, device), **options) for model in pair(name, device))
    assert torch.equal(ours.sequences, expected.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("seed", range(4))
def test_any_chunking_of_a_padded_prompt_gives_the_same_logits(seed, device):
    rng = random.Random(seed)
    eager, patched = pair("gemma3_text", device)
    ids, present = tokens(2, 40, device, seed), padding([40, rng.randint(1, 40)], 40, "left", device)
    ends = [*sorted(rng.sample(range(1, 40), 5)), 40]
    cache = transformers.DynamicCache(config=patched.config)
    chunks = [
        patched(ids[:, start:end], present[:, :end], None, cache).logits
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    assert_close(torch.cat(chunks, 1)[present.bool()], eager(ids, present).logits[present.bool()])


@pytest.mark.parametrize("name", SEQUENCE_TO_SEQUENCE)
def test_cross_attention_and_position_bias(name, device):
    inputs = {"input_ids": tokens(2, 19, device), "attention_mask": padding([19, 7], 19, "right", device)}
    assert_same_training_step(*pair(name, device), decoder_input_ids=tokens(2, 11, device, seed=1), **inputs)


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_encoder(name, device):
    assert_same_training_step(*pair(name, device), input_ids=tokens(2, 37, device))


def test_vision(device):
    pixels = torch.randn(2, 3, 20, 20, device=device)
    assert_same_training_step(*pair("vit", device), pixel_values=pixels)


def test_two_towers(device):
    pixels = torch.randn(2, 3, 20, 20, device=device)
    assert_same_training_step(*pair("clip", device), pixel_values=pixels, input_ids=tokens(3, 9, device))


def test_image_tokens_see_each_other_inside_a_causal_prompt(device):
    ids = tokens(2, 40, device)
    ids[0, 3:28] = ids[1, 12:37] = 1
    models = pair("gemma3", device, image_token_index=1)
    for model in models:
        # It starts as zeros, which would hide the vision tower.
        torch.manual_seed(0)
        torch.nn.init.normal_(model.multi_modal_projector.mm_input_projection_weight)
    pixels = torch.randn(2, 3, 20, 20, device=device)
    assert_same_training_step(*models, input_ids=ids, pixel_values=pixels, token_type_ids=(ids == 1).long())


def test_bias_that_a_model_passes_as_its_mask(device):
    pixels = torch.randn(2, 3, 16, 16, device=device)
    assert_same_training_step(*pair("swin", device, initializer_range=0.3), pixel_values=pixels)


def test_decoder_run_bidirectionally(device):
    assert_same_training_step(*pair("mistral", device), input_ids=tokens(2, 20, device), is_causal=False)


@pytest.mark.parametrize("kind", ["bool", "additive"])
@pytest.mark.parametrize("shape", [(2, 1), (1, 4)], ids=["per row", "per head"])
def test_callers_own_mask(kind, shape, device):
    eager, patched = pair("gemma2", device)
    ids = tokens(2, 21, device)
    visible = (torch.rand(*shape, 21, 21) < 0.4).to(device) | torch.eye(21, dtype=torch.bool, device=device)
    additive = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    ours = patched(ids, attention_mask=visible if kind == "bool" else additive).logits
    assert_close(ours, eager(ids, attention_mask=additive).logits)


def test_model_that_computes_with_the_mask_gets_a_dense_one_and_a_warning(device):
    present = padding([15, 8], 15, "right", device)
    with pytest.warns(UserWarning, match="dense attention mask"):
        assert_same_training_step(
            *pair("doge", device), rows=present.bool(), input_ids=tokens(2, 15, device), attention_mask=present
        )


def test_dropout_acts_in_training_only_and_follows_the_seed(device):
    eager, patched = pair("llama", device, attention_dropout=0.5)
    ids = tokens(2, 20, device)
    assert_close(patched(ids).logits, eager(ids).logits)

    def logits(seed):
        torch.manual_seed(seed)
        return patched.train()(ids).logits

    assert torch.equal(logits(0), logits(0))
    assert not torch.allclose(logits(0), logits(1), atol=0.01)


def test_autocast_is_as_accurate_as_eager(device):
    eager = build("llama", device, initializer_range=0.1)
    ids = tokens(2, 50, device)
    exact = eager(ids).logits
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        stock = eager(ids).logits
        ours = tw.patch(eager)(ids).logits
    assert (ours - exact).abs().max() <= 2 * (stock - exact).abs().max()


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_compiles_as_one_graph(name, device):
    eager, patched = pair(name, device)
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    ids, present = tokens(2, 12, device), padding([12, 5], 12, "right", device)
    with torch.no_grad():
        assert_close(compiled(ids, present).logits[present.bool()], eager(ids, present).logits[present.bool()])


@pytest.mark.parametrize("name", ["llama", pytest.param("gemma2", marks=pytest.mark.full)])
def test_generation_with_a_compiled_forward_pass_and_a_static_cache(name, device):
    """generate() builds the mask outside the compiled function and passes it in."""
    eager, patched = pair(name, device)
    torch.compiler.reset()
    patched.forward = torch.compile(patched.forward, fullgraph=True, backend="aot_eager")
    options = {"attention_mask": padding([9, 3], 9, "left", device), "min_new_tokens": 12, "max_new_tokens": 12}
    ours = patched.generate(tokens(2, 9, device), cache_implementation="static", **options)
    assert torch.equal(ours, eager.generate(tokens(2, 9, device), **options))
