"""Quantises the weights of a model's linear layers and experts."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..._matmul import linear
from ..._quant import FORMATS, Quantized
from ..._quant.weight import QuantizedWeight
from . import experts
from .held import hold, release
from .swapping import stock_class

_DTYPES = torch.bfloat16, torch.float16, torch.float32
_ROUTERS = {"gate", "router", "shared_expert_gate"}
# The features of a 4-bit row come in whole groups of at least this many.
_GROUPS = {"int4": 16, "nvfp4": 16, "mxfp4": 32}


def _forward(layer: Any, input: Tensor) -> Tensor:
    weight = layer.weight
    if type(weight) is QuantizedWeight and not (weight.requires_grad and torch.is_grad_enabled()):
        return linear(input, weight.codes, layer.bias)
    # The weight needs a gradient, or was replaced by a plain one.
    return nn.functional.linear(input, weight.T if isinstance(layer, Conv1D) else weight, layer.bias)


class QuantizedLinear(nn.Linear):
    forward = _forward


class QuantizedConv1D(Conv1D):
    forward = _forward  # type: ignore[assignment]


_CLASSES: dict[type, type] = {nn.Linear: QuantizedLinear, Conv1D: QuantizedConv1D}


def check_format(model: nn.Module, format: str) -> None:
    if format not in FORMATS:
        raise ValueError(f"patch: quantize must be one of {', '.join(FORMATS)}, not {format!r}")
    if others := {weight.format for weight in model.parameters() if isinstance(weight, QuantizedWeight)} - {format}:
        raise ValueError(f"patch: the model is in {min(others)!r} already, and rounding twice would add the errors")


def _obstacle(weight: Any, format: str, is_transposed: bool, uses: Counter[int]) -> str | None:
    if isinstance(weight, QuantizedWeight):
        return None
    if type(weight) is not nn.Parameter or weight.dtype not in _DTYPES or weight.is_meta:
        return "its weight is not a plain float16, bfloat16 or float32 parameter in memory"
    if uses[id(weight)] > 1:
        return "its weight is tied to another"
    depth = weight.shape[-2 if is_transposed else -1]
    return f"its {depth} features are not whole groups" if depth == 0 or depth % _GROUPS.get(format, 1) else None


def _quantize(layer: nn.Module, names: list[str], format: str, is_transposed: bool, uses: Counter[int]) -> str | None:
    weights: dict[str, Any] = {name: getattr(layer, name, None) for name in names}
    if reason := next(
        filter(None, (_obstacle(weight, format, is_transposed, uses) for weight in weights.values())), None
    ):
        return reason
    for name, weight in weights.items():
        if not isinstance(weight, QuantizedWeight):
            hold(layer, name, QuantizedWeight.from_float(weight, format, is_transposed))
    return None


def _find_adapters(model: nn.Module) -> set[nn.Module]:
    """Returns the modules of PEFT's adapters, which it lists in `adapter_layer_names`, and of other LoRA layers."""
    return {
        module
        for parent in model.modules()
        for name, child in parent.named_children()
        if name in getattr(parent, "adapter_layer_names", ()) or "lora" in name.lower().split("_")
        for module in child.modules()
    }


def patch(model: nn.Module, format: str) -> Iterator[tuple[str, str | None]]:
    """Yields each linear layer and module of experts, and why it was left if it was."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    heads = {part.get_output_embeddings() for part in model.modules() if hasattr(type(part), "get_output_embeddings")}  # type: ignore[operator]
    kept = _ROUTERS | set(getattr(model, "_keep_in_fp32_modules", None) or ())
    # PEFT wraps a layer, which becomes the wrapper's `base_layer` or `original_module`.
    heads = {module for head in heads if isinstance(head, nn.Module) for module in head.modules()}
    adapters = _find_adapters(model)
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, nn.Linear | Conv1D):
            continue
        if layer in adapters:
            yield name, "it belongs to an adapter"
        elif layer in heads or name.removesuffix(".base_layer").removesuffix(".original_module").split(".")[-1] in kept:
            yield name, "output layers, routers and what the model keeps in float32 need their precision"
        elif stock_class(layer) not in (*_CLASSES, *_CLASSES.values()) or "forward" in vars(layer):
            yield name, f"it is a {stock_class(layer).__name__} with a forward of its own"
        else:
            if (reason := _quantize(layer, ["weight"], format, isinstance(layer, Conv1D), uses)) is None:
                layer.__class__ = _CLASSES.get(stock_class(layer), type(layer))
            yield name, reason
    for name, module in experts.experts_in(model):
        if module in adapters:
            yield name, "it belongs to an adapter"
        elif module.config._experts_implementation != experts.NAME:
            yield name, "these experts do not run on Tilewright"
        else:
            yield name, _quantize(module, [experts.up_name(module), "down_proj"], format, module.is_transposed, uses)


def unpatch(model: nn.Module) -> None:
    for layer in list(model.modules()):
        release(layer)
        if type(layer) in _CLASSES.values():
            layer.__class__ = type(layer).__bases__[0]


class _StateWithCodes(OrderedDict[str, Any]):
    keeps_codes = True


def quantized_state_dict(model: nn.Module) -> dict[str, Tensor | Quantized]:
    """For `save_quantized`. A model that was patched with the same format takes it back through `load_state_dict`."""
    return dict(model.state_dict(destination=_StateWithCodes()))
