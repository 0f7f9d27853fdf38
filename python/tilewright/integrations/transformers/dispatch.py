"""Makes a model's attention layers dispatch to Tilewright, through transformers' AttentionInterface."""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from . import packing
from .attention import forward_as_eager, forward_as_sdpa, refuse_unsupported
from .configs import NAME, NAMES, SDPA_NAME, configs_of, get_replacement_name, select
from .masks import build_mask, build_sdpa_mask
from .recognition import get_global_functions, is_from_transformers

AttentionInterface.register(NAME, forward_as_eager)
AttentionMaskInterface.register(NAME, build_mask)
AttentionInterface.register(SDPA_NAME, forward_as_sdpa)
AttentionMaskInterface.register(SDPA_NAME, build_sdpa_mask)

_NO_INTERFACE = "it does not use AttentionInterface"


def find_models(model: nn.Module) -> list[Any]:
    parts = [m for m in model.modules() if isinstance(m, PreTrainedModel)] if isinstance(model, nn.Module) else []
    if not parts:
        raise TypeError(f"model must be a transformers model, or a module that holds one, not {type(model).__name__}")
    return parts


def patch(model: nn.Module) -> Iterator[tuple[str, str | None]]:
    """Yields each sub-model, and why it keeps its attention if it does."""
    reasons = {part: _get_unsupported_reason(part) for part in find_models(model)}
    if not any(_uses_attention_interface(part) for part, reason in reasons.items() if reason != _NO_INTERFACE):
        raise ValueError(
            f"patch: {type(model).__name__} has no attention layer that uses transformers' AttentionInterface, "
            "so Tilewright cannot replace it; skip='attention' patches the other layers"
        )
    supported = [part for part, reason in reasons.items() if reason is None]
    if any(part.config.output_attentions for part in supported):
        raise ValueError("patch: the model's config sets output_attentions, but Tilewright never forms those weights")
    for reason in sorted(set(filter(None, reasons.values()))):
        names = ", ".join(sorted({type(part).__name__ for part in reasons if reasons[part] == reason}))
        warnings.warn(f"patch: {names} keeps its own attention, because {reason}", stacklevel=3)

    kept = {id(part.config) for part in reasons if reasons[part]} - {id(part.config) for part in supported}
    for part in supported:
        if hasattr(part, "_tilewright_patch"):
            part._tilewright_patch.undo()
    for part in supported:
        part._tilewright_patch = _Patch(part)
    for part in supported:
        for config in configs_of(part):
            if id(config) not in kept:
                select(config, get_replacement_name(config._attn_implementation))
    paths = {layer: name for name, layer in model.named_modules()}
    return ((paths[part], reason) for part, reason in reasons.items())


def unpatch(model: nn.Module) -> None:
    for part in reversed(find_models(model)):
        if hasattr(part, "_tilewright_patch"):
            part._tilewright_patch.undo()
            del part._tilewright_patch


class _Patch:
    """What `unpatch` needs. It is kept on the model so that copies of the model can be unpatched too."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.before = [(config, config._attn_implementation) for config in configs_of(model)]
        # Some models never pass these options on to the attention function, so they are caught on the way in.
        self.hooks = [model.register_forward_pre_hook(_check_call, with_kwargs=True), *packing.register_hooks(model)]

    def undo(self) -> None:
        for hook in self.hooks:
            hook.remove()
        for config, name in self.before:
            if config._attn_implementation in NAMES:
                select(config, name)


def _check_call(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if model.config._attn_implementation in NAMES:
        refuse_unsupported(kwargs)


def _get_unsupported_reason(model: Any) -> str | None:
    if not model._can_set_attn_implementation():
        return _NO_INTERFACE
    name = (model.config._attn_implementation or "eager").removeprefix("paged|")
    if name == "eager":
        layers = [layer for layer in model.modules() if getattr(layer, "config", None) is model.config]
        is_custom = any(
            function_name.endswith("eager_attention_forward")
            and not is_from_transformers(function)
            and getattr(function, "__globals__", None) is not scope
            for layer in layers
            for function_name, function, scope in get_global_functions(type(layer).forward)
        )
    else:
        is_custom = (
            name not in NAMES and "flash" not in name and not is_from_transformers(ALL_ATTENTION_FUNCTIONS[name])
        )
    return f"its {name!r} attention is a custom function" if is_custom else None


def _uses_attention_interface(model: nn.Module) -> bool:
    sources = {kind.__module__ for layer in model.modules() for kind in type(layer).__mro__}
    # The base class's own source defines the registry, which says nothing about this model.
    sources.discard(PreTrainedModel.__module__)
    return any("ALL_ATTENTION_FUNCTIONS" in getattr(sys.modules.get(name), "__dict__", ()) for name in sources)
