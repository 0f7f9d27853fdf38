"""Finds the sequences that are packed into a text model's rows, and keeps them apart.

Where only attention mixes tokens, the attention function receives each token's sequence index. Other models are called
on the unpacked sequences.
"""

import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import Cache, PreTrainedModel

from .configs import NAMES
from .masks import LazyMask, can_look_at
from .recognition import get_global_functions
from .unpacking import merge_outputs, unpack_call

_MASKED_LAYER_TYPES = {"full_attention", "sliding_attention"}
# Attributes of layers that select keys or combine neighboring tokens in their own code.
_MIXING_ATTRIBUTES = "indexer", "keep_window_size", "trigram_input"


def register_hooks(model: PreTrainedModel) -> list[RemovableHandle]:
    """Hooks `model` if it is a text model that runs its own layers, instead of wrapping another."""
    text_models = [part for part in model.modules() if _is_text_model(part)]
    if model not in text_models or (len(text_models) > 1 and "embed_tokens" not in model._modules):
        return []
    names = tuple(inspect.signature(type(model).forward).parameters)[1:]
    hook = _PackingHook(names, "position_ids" in names and _can_separate_by_mask(model))
    return [
        model.register_forward_pre_hook(hook, with_kwargs=True),
        model.register_forward_hook(merge_outputs, with_kwargs=True, prepend=True),
    ]


@dataclass(frozen=True)
class _PackingHook:
    parameter_names: tuple[str, ...]
    separates_by_mask: bool

    def __call__(self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if model.config._attn_implementation not in NAMES or "read_index" in kwargs:  # continuous batching
            return None
        arguments = dict(zip(self.parameter_names, args, strict=False)) | kwargs
        tokens = arguments.get("input_ids")
        tokens = arguments.get("inputs_embeds") if tokens is None else tokens
        if not isinstance(tokens, Tensor) or tokens.dim() < 2:
            return None
        is_start = _find_starts(arguments, tokens.shape[0], tokens.shape[1])
        if is_start is None or (can_look_at(is_start) and not is_start[:, 1:].any()):
            return None
        cache = next((value for value in arguments.values() if isinstance(value, Cache)), None)
        cached_count = 0 if cache is None else cache.get_seq_length()
        if isinstance(cached_count, Tensor) and not can_look_at(cached_count):
            is_start = is_start & (cached_count == 0)
        elif cached_count > 0:
            if arguments.get("cu_seq_lens_q") is not None:
                raise ValueError(
                    f"cu_seq_lens_q cannot continue packed sequences from a cache of {cached_count} tokens"
                )
            return None
        if self.separates_by_mask and arguments.get("encoder_hidden_states") is None:
            return args, kwargs | {"tilewright_sequence_ids": is_start.cumsum(1)}
        return unpack_call(model, arguments, is_start.expand(tokens.shape[0], -1))


def _find_starts(arguments: dict[str, Any], batch_size: int, length: int) -> Tensor | None:
    """Returns [batch or 1, length], true at the first token of a sequence, or None if the call cannot be packed."""
    is_start, positions = None, arguments.get("position_ids")
    if isinstance(positions, Tensor) and length > 1 and not _has_caller_mask(arguments.get("attention_mask")):
        # Multimodal rotary models put the text positions before their three axes.
        positions = positions[0] if positions.dim() == 3 and positions.shape[0] == 4 else torch.atleast_2d(positions)
        if positions.shape in ((1, length), (batch_size, length)):
            is_start = positions == 0

    offsets, key_offsets = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    if offsets is None and key_offsets is None:
        return is_start
    if offsets is None or key_offsets is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
    if offsets.is_cpu and can_look_at(offsets) and not torch.equal(offsets, key_offsets):
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be equal")
    indices = torch.arange(batch_size * length, device=offsets.device).view(batch_size, length)
    is_offset = torch.bucketize(indices, offsets, right=True) != torch.bucketize(indices, offsets)
    return is_offset if is_start is None else is_start | is_offset


def _has_caller_mask(mask: Any) -> bool:
    """An outer model may have built masks although its caller passed none."""
    if isinstance(mask, dict):
        return any(_has_caller_mask(each) for each in mask.values())
    return mask.arguments["attention_mask"] is not None if isinstance(mask, LazyMask) else mask is not None


def _is_text_model(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and "input_ids" in inspect.signature(type(module).forward).parameters


def _can_separate_by_mask(model: PreTrainedModel) -> bool:
    """Whether only attention mixes the tokens, and the model's keyword arguments reach every attention layer."""
    if not _MASKED_LAYER_TYPES.issuperset(getattr(model.config, "layer_types", None) or ()):
        return False
    has_attention = False
    for layers in _iterate_paths((model,)):
        layer = layers[-1]
        if isinstance(layer, nn.Conv1d) or any(hasattr(layer, name) for name in _MIXING_ATTRIBUTES):
            return False
        attends = any(name == "ALL_ATTENTION_FUNCTIONS" for name, _, _ in get_global_functions(type(layer).forward))
        if attends and not all(map(_forwards_kwargs, layers)):
            return False
        has_attention |= attends
    return has_attention


def _iterate_paths(layers: tuple[nn.Module, ...]) -> Iterator[tuple[nn.Module, ...]]:
    """Yields each module below `layers[-1]` after its ancestors, without sub-models such as a vision tower."""
    yield layers
    for child in layers[-1].children():
        if not isinstance(child, PreTrainedModel) or child.config is getattr(layers[0], "config", None):
            yield from _iterate_paths((*layers, child))


def _forwards_kwargs(layer: nn.Module) -> bool:
    if isinstance(layer, nn.ModuleList | nn.ModuleDict):
        return True
    forward = inspect.unwrap(type(layer).forward)
    name = inspect.getfullargspec(forward).varkw
    loads = [
        step.argval for step in dis.get_instructions(forward) if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
    ]
    return name is not None and any(name in (each if isinstance(each, tuple) else (each,)) for each in loads)
