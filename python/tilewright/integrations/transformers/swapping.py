"""Gives a layer another `forward`, by making it an instance of a subclass.

Unlike an attribute of the instance, a class stays right in shallow copies, deep copies and pickles.
"""

from collections.abc import Callable, Hashable
from functools import cache, wraps
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

UNKNOWN = "its code is not one that Tilewright knows"
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_is_compiling = torch.compiler.is_compiling


class Replacement(Hashable, Protocol):
    """It must be picklable."""

    def bind(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        """The function that takes the place of a class's `forward`."""


def swap(layer: nn.Module, replacement: Replacement) -> str | None:
    """Returns the reason if it cannot."""
    if "forward" in vars(layer):
        return "something else has replaced its forward"
    layer.__class__ = _subclass(stock := stock_class(layer), replacement, stock.forward)
    return None


def restore(model: nn.Module, kind: type) -> None:
    """Undoes every swap for a replacement of this kind."""
    for layer in model.modules():
        if isinstance(vars(type(layer)).get("_tilewright_replacement"), kind):
            layer.__class__ = stock_class(layer)


def stock_class(layer: nn.Module) -> Any:
    kind = type(layer)
    return kind.__bases__[0] if "_tilewright_replacement" in vars(kind) else kind


def is_hooked(layer: nn.Module) -> bool:
    """Whether a call of `layer` runs more than its class's `forward`."""
    hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return len(hooks) > 0 or "forward" in vars(layer)


def suits(tensor: Any) -> bool:
    """Whether our kernels take the tensor, and are the faster way. Subclasses such as DTensor have their own."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype in _DTYPES
        and (tensor.is_cpu or _gains_on(tensor.device))
        and not (tensor.is_nested or torch._C._are_functorch_transforms_active() or torch._C._is_tracing())
        and forward_ad._current_level < 0
    )


@cache
def _gains_on(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _subclass(stock: type[Any], replacement: Replacement, theirs: Callable[..., Any]) -> type[Any]:
    ours = replacement.bind(theirs)

    @wraps(theirs)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A compiler fuses these layers with their neighbours, which no separate kernel can beat.
        # The stock class's forward may also have been monkey-patched since.
        return (stock.forward if _is_compiling() or stock.forward is not theirs else ours)(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (stock, replacement), self.__getstate__()  # type: ignore[no-untyped-call]

    members = {"forward": forward, "__reduce_ex__": reduce, "_tilewright_replacement": replacement}
    return type(stock.__name__, (stock,), members)


def _blank(stock: Any, replacement: Replacement) -> Any:
    return object.__new__(_subclass(stock, replacement, stock.forward))
