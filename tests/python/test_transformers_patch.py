"""What `patch` and `unpatch` do to a model, and what they refuse."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright._native import ops
from tilewright.integrations.transformers import attention, masks
from tiny_models import assert_close, build, padding, pair, tokens


class Operations(TorchDispatchMode):
    """Counts our attention calls, and notes the largest storage that any operation returns."""

    def __init__(self):
        super().__init__()
        self.attention_calls = self.largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.attention_calls += func.overloadpacket in (ops.attention, ops.attention_plain)
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


# These tests count our calls, and a GPU leaves plain attention to SDPA.
counts_calls = pytest.mark.parametrize("device", ["cpu"])


def attention_calls(model, **inputs):
    with torch.no_grad(), Operations() as seen:
        model(**inputs)
    return seen.attention_calls


@pytest.mark.parametrize("before", ["eager", "sdpa"])
@counts_calls
def test_patch_is_in_place_repeatable_and_reversible(before, device):
    model, ids = build("llama", device, attention=before), tokens(1, 9, device)
    original = model(ids).logits
    assert tw.patch(tw.patch(model)) is model
    assert attention_calls(model, input_ids=ids) == 2
    assert tw.unpatch(tw.unpatch(model)) is model
    assert model.config._attn_implementation == before
    assert torch.equal(model(ids).logits, original)
    assert not any(module._forward_pre_hooks for module in model.modules())


@counts_calls
def test_sub_configs_are_patched_and_get_back_their_own_settings(device):
    model = build("clip", device)
    model.set_attn_implementation({"text_config": "sdpa", "vision_config": "eager"})
    inputs = {"input_ids": tokens(1, 9, device), "pixel_values": torch.randn(1, 3, 20, 20, device=device)}
    assert attention_calls(tw.patch(model), **inputs) == 4
    config = tw.unpatch(model).config
    assert (config.text_config._attn_implementation, config.vision_config._attn_implementation) == ("sdpa", "eager")


def test_private_copies_of_the_config_are_patched(device):
    ids = tokens(1, 9, device)
    assert attention_calls(tw.patch(build("t5", device)), input_ids=ids, decoder_input_ids=ids) == 6


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@counts_calls
def test_a_copy_is_patched_and_can_be_unpatched_alone(duplicate, device):
    model, ids = tw.patch(build("llama", device)), tokens(1, 9, device)
    other = duplicate(model)
    assert attention_calls(other, input_ids=ids) == 2
    assert attention_calls(tw.unpatch(other), input_ids=ids) == 0
    assert attention_calls(model, input_ids=ids) == 2


def test_checkpoint_is_that_of_the_unpatched_model(tmp_path, device):
    model = build("clip", device)
    model.save_pretrained(tmp_path / "stock")
    tw.patch(model).save_pretrained(tmp_path / "patched")
    stock, patched = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("stock", "patched"))
    assert patched == stock
    assert json.loads(patched["config.json"])["model_type"] == "clip"
    assert transformers.AutoModel.from_pretrained(tmp_path / "patched").config._attn_implementation == "sdpa"


def test_nothing_grows_with_the_square_of_the_length(device):
    length = 1024
    model = tw.patch(build("gemma3_text", device))
    with torch.no_grad(), Operations() as seen:
        model(tokens(1, length, device), padding([1000], length, "left", device))
    assert seen.attention_calls == 2
    assert seen.largest < length * length


def test_mask_is_traced_once_for_all_layers(monkeypatch, device):
    model, traced = tw.patch(build("mistral", device, num_hidden_layers=5)), []
    inputs = tokens(2, 20, device), padding([20, 9], 20, "left", device)
    model(*inputs)
    record = tw.tracing.recorder.Recorder.record
    monkeypatch.setattr(
        tw.tracing.recorder.Recorder, "record", lambda *arguments: traced.append(None) or record(*arguments)
    )
    model(*inputs)
    assert len(traced) == 1


def test_lazy_mask_reads_as_the_eager_one(device):
    present = padding([7, 4], 7, "left", device).bool()
    sizes = {"batch_size": 2, "q_length": 3, "kv_length": 7, "q_offset": 4, "attention_mask": present, "device": device}
    lazy, expected = masks.build_mask(**sizes), transformers.masking_utils.eager_mask(**sizes)
    assert (lazy.shape, lazy.ndim, lazy.dtype) == (expected.shape, 4, expected.dtype)
    assert lazy.contiguous().to(device).detach() is lazy
    with pytest.warns(UserWarning, match="dense"):
        assert torch.equal(torch.cat([lazy, lazy[..., :2]], -1), torch.cat([expected, expected[..., :2]], -1))


@pytest.mark.parametrize(
    ("options", "left", "right"),
    [
        ({}, 99, 0),
        ({"is_causal": False}, 99, 99),
        ({"sliding_window": 3}, 2, 0),
        ({"sliding_window": 3, "is_causal": False}, 2, 2),
        ({"sliding_window": (-1, 1), "is_causal": False}, 99, 1),
    ],
)
def test_without_a_mask_the_options_say_what_is_visible(options, left, right, device):
    layer = torch.nn.Module()
    layer.is_causal = True
    q, k, v = torch.randn(3, 1, 2, 9, 8, dtype=torch.float64, device=device)
    visible = torch.ones(9, 9, dtype=torch.bool, device=device).triu(-left).tril(right)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)
    assert_close(attention.attention_forward(layer, q, k, v, None, **options)[0], expected)


@pytest.mark.parametrize("name", ["bloom", "mamba"])
def test_model_without_replaceable_attention_is_refused(name, device):
    model = build(name, device)
    with pytest.raises(ValueError, match="no attention layer"):
        tw.patch(model)
    assert model.config._attn_implementation == "eager"


def test_part_that_cannot_be_patched_is_named_and_left_alone(device):
    parts = torch.nn.ModuleList([build("llama", device), build("bloom", device)])
    with pytest.warns(UserWarning, match="BloomModel"):
        tw.patch(parts)
    assert [part.config._attn_implementation for part in parts] == ["tilewright", "eager"]


@pytest.mark.parametrize("model", [torch.nn.Linear(2, 2), "gpt2"])
def test_other_objects_are_refused(model):
    with pytest.raises(TypeError, match="model must be a transformers model"):
        tw.patch(model)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("option", [{"output_attentions": True}, {"head_mask": torch.ones(4)}])
def test_options_that_cannot_be_honoured_raise(name, option, device):
    with pytest.raises(ValueError, match=next(iter(option))):
        tw.patch(build(name, device))(tokens(1, 5, device), **option)


def test_config_that_asks_for_attention_weights_is_refused(device):
    model = build("llama", device)
    model.config.output_attentions = True
    with pytest.raises(ValueError, match="output_attentions"):
        tw.patch(model)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"attention_mask": torch.ones(1, 1, 5, 6, dtype=torch.bool)}, "attention_mask .* does not broadcast"),
        ({"attention_mask": torch.ones(1, 1, 5, 5, dtype=torch.int64)}, "attention_mask must be"),
        ({"cu_seq_lens_q": torch.tensor([0, 5])}, "given together"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 5]), "cu_seq_lens_k": torch.tensor([0, 3, 5])}, "must be equal"),
    ],
)
def test_bad_masks_raise(options, error, device):
    _, patched = pair("llama", device)
    with pytest.raises((TypeError, ValueError), match=error):
        patched(tokens(1, 5, device), **{name: tensor.to(device) for name, tensor in options.items()})
