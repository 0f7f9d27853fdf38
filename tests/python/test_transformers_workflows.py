"""Whole jobs on models with every part patched, each beside the same job on the stock model."""

import copy
import pickle

import pytest
import torch
import transformers

import tilewright as tw
from tilewright.integrations.transformers import linears, mlps
from tiny_models import VOCABULARY, assert_close, assert_same_training_step, build, padding, pair, tokens

pytestmark = pytest.mark.filterwarnings("error:Tilewright is building a dense")

GENERATORS = ["llama", "qwen3", "gemma3_text", "gpt2", "mixtral", "gpt_oss"]
ALL = [*GENERATORS, "bert", "vit"]


def models(names, quick):
    cases = [pytest.param(name, marks=() if name == quick else pytest.mark.full) for name in names]
    return pytest.mark.parametrize("name", cases)


@pytest.fixture(autouse=True)
def _replace_small_layers_too(monkeypatch):
    monkeypatch.setattr(mlps, "_LEAST_TO_LEARN_ON_CPU", 0)
    monkeypatch.setattr(mlps, "_LEAST_TO_LEARN_ON_GPU", 0)
    monkeypatch.setattr(linears, "_LEAST_WORK", 1)
    monkeypatch.setattr(linears, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(linears, "_SLOW_DTYPES", {torch.float32, torch.bfloat16})


def inputs_for(name, device):
    """Decoders get packed documents, and BERT padding."""
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 20, 20, device=device)}
    if name == "bert":
        return {"input_ids": tokens(2, 30, device), "attention_mask": padding([30, 11], 30, "right", device)}
    positions = torch.tensor([[*range(9), *range(21)], [*range(20), *range(10)]], device=device)
    return {"input_ids": tokens(2, 30, device), "position_ids": positions, "use_cache": False}


def without_dropout(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    return model.train()


def step(model, inputs):
    """The first output and all gradients, flattened. Stock GPT-OSS ignores restarts, so it is given a mask."""
    if model.config.model_type == "gpt_oss" and model.config._attn_implementation == "eager":
        documents, at = (inputs["position_ids"] == 0).cumsum(1), torch.arange(30, device=model.device)
        full = (documents[:, None, :, None] == documents[:, None, None]) & (at[:, None] >= at)
        kinds = {"full_attention": full, "sliding_attention": full & (at[:, None] - at < model.config.sliding_window)}
        inputs = inputs | {"attention_mask": {kind: torch.where(seen, 0.0, -1e30) for kind, seen in kinds.items()}}
    model.zero_grad()
    output = model(**inputs)[0]
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output))
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
    return output.detach(), torch.cat([x.flatten() for x in gradients])


@models(GENERATORS, quick="gpt_oss")
@pytest.mark.parametrize("budget", [64, pytest.param(8, marks=pytest.mark.full)], ids=["whole prompts", "in chunks"])
def test_continuous_batching(name, budget, device):
    stock, patched = pair(name, device)
    prompts = [tokens(1, length, "cpu", seed=length)[0].tolist() for length in (19, 1, 7, 12)]
    settings = transformers.GenerationConfig(max_new_tokens=9, do_sample=False, eos_token_id=VOCABULARY)
    sizes = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=128, max_batch_tokens=budget)
    results = patched.generate_batch(prompts, settings, sizes)
    expected = [stock.generate(torch.tensor([x], device=device), settings)[0, len(x) :].tolist() for x in prompts]
    assert [result.generated_tokens for result in results.values()] == expected
    assert patched.config._attn_implementation == "tilewright"
    assert tw.unpatch(patched).config._attn_implementation == "eager"


@models(GENERATORS, quick="gpt2")
@pytest.mark.parametrize("cache", ["dynamic", pytest.param("static", marks=pytest.mark.full)])
def test_beam_search_from_padded_prompts(name, cache, device):
    options = {"attention_mask": padding([9, 3], 9, "left", device), "num_beams": 3, "max_new_tokens": 8}
    options |= {"cache_implementation": cache, "disable_compile": True}
    assert torch.equal(*(model.generate(tokens(2, 9, device), **options) for model in pair(name, device)))


@models(ALL, quick="mixtral")
@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.full)])
def test_training_with_checkpointing(name, reentrant, device):
    stock, patched = map(without_dropout, pair(name, device))
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = inputs_for(name, device)
    for ours, expected in zip(step(patched, inputs), step(stock, inputs), strict=True):
        assert_close(ours, expected)


@models(ALL, quick="qwen3")
@pytest.mark.parametrize("way", ["autocast", pytest.param("bf16 weights", marks=pytest.mark.full)])
def test_16_bit_training_is_as_accurate_as_stock(name, way, device):
    # With every expert chosen, rounding cannot change the choice.
    experts = {"num_local_experts": 2} if name == "mixtral" else {}
    stock, inputs = build(name, device, initializer_range=0.1, **experts), inputs_for(name, device)
    exact = step(stock, inputs)
    if way != "autocast":
        stock.bfloat16()
    with torch.autocast(device, torch.bfloat16, enabled=way == "autocast"):
        results = step(tw.patch(copy.deepcopy(stock)), inputs), step(stock, inputs)
    for ours, theirs, expected in zip(*results, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - expected).norm() <= 2 * (theirs - expected).norm()


@models(ALL, quick=None)
def test_training_compiles_as_one_graph(name, device):
    stock, patched = map(without_dropout, pair(name, device))
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="aot_eager")
    inputs = inputs_for(name, device)
    for ours, expected in zip(step(patched, inputs), step(stock, inputs), strict=True):
        assert_close(ours, expected)


@models(ALL, quick="gpt2")
def test_a_trained_model_saves_and_unpatches(name, device, tmp_path):
    model, inputs = build(name, device), inputs_for(name, device)
    inputs.pop("position_ids", None)
    kinds, before = [type(layer) for layer in model.modules()], model(**inputs)[0]
    step(tw.patch(model), inputs)
    torch.optim.Adam(model.parameters(), lr=0.01).step()
    trained = model(**inputs)[0]
    assert not torch.allclose(trained, before, atol=0.01)
    model.save_pretrained(tmp_path)
    assert b"tilewright" not in b"".join(file.read_bytes() for file in tmp_path.iterdir())
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    loaded = type(model).from_pretrained(tmp_path, **options).to(device)
    assert_close(trained, loaded(**inputs)[0])
    assert torch.equal(tw.unpatch(model)(**inputs)[0], loaded(**inputs)[0])
    assert [type(layer) for layer in model.modules()] == kinds


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_dense_layers_with_biases(name):
    stock = build(name, "cpu")
    for key, parameter in stock.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(parameter)
    assert_same_training_step(stock, tw.patch(copy.deepcopy(stock), skip="attention"), input_ids=tokens(2, 9, "cpu"))


@pytest.mark.parametrize(
    ("dtype", "rows", "learning", "operator"),
    [
        (torch.float32, 1, False, "tilewright::linear"),
        (torch.float32, 1, True, "aten::linear"),
        (torch.float32, 40, False, "aten::linear"),
        (torch.float64, 1, False, "aten::linear"),
        (torch.bfloat16, 0, False, "aten::linear"),
        (torch.bfloat16, 40, False, "tilewright::linear"),
        (torch.bfloat16, 40, True, "tilewright::grouped_linear"),
    ],
)
def test_dense_layers_run_on_ours_only_where_it_is_faster(dtype, rows, learning, operator, monkeypatch):
    monkeypatch.setattr(linears, "_SLOW_DTYPES", {torch.bfloat16})
    layer, x = tw.patch(build("llama", "cpu", dtype)).lm_head, torch.randn(rows, 32, dtype=dtype)
    with torch.set_grad_enabled(learning), torch.profiler.profile() as profile:
        out = layer(x)
    assert operator in {event.name for event in profile.events()}
    torch.testing.assert_close(out, (x.double() @ layer.weight.double().T).to(dtype))


def test_replaced_dense_layers_can_be_copied_and_quantised_later():
    once = tw.patch(build("llama", "cpu"), quantize="int4")
    twice = tw.patch(pickle.loads(pickle.dumps(tw.patch(build("llama", "cpu")))), quantize="int4")
    assert tw.patch_report(twice)["weights"] == tw.patch_report(once)["weights"]
    assert torch.equal(*(model(tokens(1, 9, "cpu")).logits for model in (once, twice)))
    kinds = [[type(layer) for layer in model.modules()] for model in (tw.unpatch(twice), build("llama", "cpu"))]
    assert kinds[0] == kinds[1]
