"""The whole-model rows: a patched transformers model with random weights, against the same model unpatched."""

import copy
import dataclasses
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import patch
from .rows import Call, Case, Row, Setting, Target

PROMPT, NEW_TOKENS = 4096, 64
# Each document's share of a packed row.
DOCUMENTS = (3, 17, 8, 1, 12, 22, 5, 14, 7, 11)


@dataclasses.dataclass(frozen=True)
class Model:
    """The first `layers` of a published model. The vocabulary shrinks alike, so the output layer keeps its share."""

    name: str
    kind: str
    settings: Mapping[str, Any]
    layers: int

    def __str__(self) -> str:
        whole = self.settings["num_hidden_layers"]
        part = "" if self.layers == whole else f", {self.layers}/{whole} of its layers and vocabulary"
        return f"bf16 {self.name}{part}"

    def build(self, setting: Setting) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM

        settings, layers = dict(self.settings), max(1, self.layers // setting.shrink)
        vocabulary = settings["vocab_size"] * layers // settings["num_hidden_layers"] // 128 * 128
        settings |= {"num_hidden_layers": layers, "vocab_size": vocabulary, "eos_token_id": None}
        if "num_experts" in settings:
            for name, least in (("num_experts", 16), ("moe_intermediate_size", 32), ("hidden_size", 64)):
                settings[name] = max(least, settings[name] // setting.shrink)
        with setting.device:
            config = AutoConfig.for_model(self.kind, **settings)
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")


_SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
_SMOL |= {"num_hidden_layers": 30, "vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True}
_QWEN = {"hidden_size": 2048, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4}
_QWEN |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_QWEN |= {"num_hidden_layers": 48, "vocab_size": 151936}
SMOL = Model("SmolLM2-135M", "llama", _SMOL, 30)
QWEN = Model("Qwen3-30B-A3B", "qwen3_moe", _QWEN, 4)


def _shortened(tokens: int, setting: Setting) -> int:
    return max(48, tokens // setting.shrink**2)


def _case(stock: Any, setting: Setting, run: Callable[[Any], list[Tensor]]) -> Case:
    """Stock runs in each setting that may be its best."""
    models = {"stock": stock}
    if setting.device.type == "cpu":
        models["stock via fp32"] = copy.deepcopy(stock).float()
    else:
        for name in ("stock flex", "compiled stock flex")[: 1 + setting.compiled_peers]:
            models[name] = copy.deepcopy(stock)
            models[name].set_attn_implementation("flex_attention")
        if setting.compiled_peers:
            models["compiled stock flex"].compile()
    peers: dict[str, Call] = {name: partial(run, model) for name, model in models.items()}
    return Case(partial(run, patch(copy.deepcopy(stock))), peers)


def _generation(shape: Model, setting: Setting) -> Case:
    stock, length = shape.build(setting).eval(), _shortened(PROMPT, setting)
    new_tokens = NEW_TOKENS // setting.shrink
    text = torch.randint(stock.config.vocab_size, (1, length + new_tokens), device=setting.device)

    def follow_text(ids: Tensor, scores: Tensor) -> Tensor:
        """Otherwise rounding could make two models continue differently."""
        return scores.index_fill(1, text[0, ids.shape[1], None], torch.inf)

    def run(model: Any) -> list[Tensor]:
        options = {"max_new_tokens": new_tokens, "output_logits": True, "return_dict_in_generate": True}
        result = model.generate(text[:, :length], logits_processor=[follow_text], **options)
        return [torch.cat(result.logits).bfloat16()]

    return _case(stock, setting, run)


def _training(shape: Model, tokens: int, setting: Setting) -> Case:
    stock, tokens = shape.build(setting).train(), _shortened(tokens, setting)
    ids = torch.randint(stock.config.vocab_size, (1, tokens), device=setting.device)
    ends = [tokens * sum(DOCUMENTS[:n]) // sum(DOCUMENTS) for n in range(1, len(DOCUMENTS))]
    positions = torch.cat([torch.arange(len(part)) for part in ids[0].tensor_split(ends)])[None].to(setting.device)
    for layer in stock.model.layers:
        if router := getattr(layer.mlp, "gate", None):
            draws = torch.rand(tokens, stock.config.num_experts, device=setting.device)
            router.register_forward_hook(partial(_route_to, draws.topk(stock.config.num_experts_per_tok).indices))

    def run(model: Any) -> list[Tensor]:
        loss = model(ids, position_ids=positions, labels=ids, use_cache=False).loss
        # The embedding's gradient has passed through every layer both ways.
        return [torch.autograd.grad(loss, list(model.parameters()))[0].view(1, -1).bfloat16()]

    return _case(stock, setting, run)


def _route_to(ids: Tensor, router: Any, inputs: Any, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """An untrained router is unbalanced, and rounding would make two models choose differently."""
    logits = outputs[0]
    return logits, logits.gather(1, ids).softmax(1), ids


def _cpu_rows() -> Iterator[Row]:
    for size, shape in (("short", dataclasses.replace(SMOL, layers=3)), ("whole", SMOL)):
        jobs: dict[str, tuple[Callable[[Setting], Case], float]] = {
            f"generation {PROMPT}+{NEW_TOKENS}": (partial(_generation, shape), 1.5),
            f"packed training {PROMPT}": (partial(_training, shape, PROMPT), 2),
        }
        for job, (build, speedup) in jobs.items():
            yield Row(f"model {size} {job}", str(shape), build, Target(speedup), full_only=shape is SMOL)


_GPU_ROW = Row("model packed training 16384", str(QWEN), partial(_training, QWEN, 16384), Target(1.5))
ROWS = {"cpu": tuple(_cpu_rows()), "cuda": (_GPU_ROW,)} if importlib.util.find_spec("transformers") else {}
