"""Runs a model's RMS norms on `rms_norm`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from ..._norm import rms_norm
from .recognition import form_of
from .swapping import UNKNOWN, restore, stock_class, suits, swap


@dataclass(frozen=True)
class _Norm:
    result: Literal["input", "promoted", "other"]
    """The dtype of the result, where the input's and the weight's differ."""
    eps: str = "variance_epsilon"
    unit_offset: bool = False

    def bind(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
            x, weight = args[0] if len(args) == 1 else None, layer.weight
            if x is None or kwargs or not (suits(x) and suits(weight)) or weight.shape != x.shape[-1:]:
                return stock(layer, *args, **kwargs)
            if x.dtype is not weight.dtype and self.result != "input":
                if self.result == "other":
                    return stock(layer, x)
                x = x.to(torch.promote_types(x.dtype, weight.dtype))
            return rms_norm(x, weight, getattr(layer, self.eps), unit_offset=self.unit_offset)

        return forward


_ORIGINALS = {
    "llama.LlamaRMSNorm": _Norm("promoted"),
    "gemma.GemmaRMSNorm": _Norm("input", "eps", unit_offset=True),
    "olmo2.Olmo2RMSNorm": _Norm("input"),
    "helium.HeliumRMSNorm": _Norm("input"),
    "t5.T5LayerNorm": _Norm("other"),
    "gemma3n.Gemma3nRMSNorm": _Norm("input"),
}


def patch(model: nn.Module) -> Iterator[tuple[str, str | None]]:
    """Yields each RMS norm, and why it was left if it was."""
    for name, layer in model.named_modules():
        kind = stock_class(layer)
        if "RMSNorm" in kind.__name__ or kind.__name__.endswith("T5LayerNorm"):
            form = form_of(kind, _ORIGINALS)
            if form is None or not hasattr(layer, form.eps):
                yield name, UNKNOWN
            else:
                yield name, swap(layer, form) if hasattr(layer, "weight") else "it has no weight"


def unpatch(model: nn.Module) -> None:
    restore(model, _Norm)
