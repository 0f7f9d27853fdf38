"""Runs a model's rotary embedding on `rotary`.

Attention layers call a function of their module. A patched layer runs its own code with that one name redefined, so no
other model is affected.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..._rotary import FULL_TABLES, INTERLEAVED, rotate
from .recognition import form_of
from .swapping import UNKNOWN, restore, stock_class, suits, swap

_NARROW, _FEW_ELEMENTS = 32, 1 << 13


class _Globals(dict[str, Any]):
    """A few names, over a module's own as they are at each use."""

    def __init__(self, module: dict[str, Any], **names: Any) -> None:
        super().__init__(names, __name__=module["__name__"], __builtins__=module["__builtins__"])
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


@dataclass(frozen=True)
class _Rotary:
    flags: int = FULL_TABLES
    promotes: bool = True
    """With fp32 tables, the results are fp32."""
    axis: int = 1
    name: str = "apply_rotary_pos_emb"

    def bind(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        module = inspect.unwrap(stock).__globals__
        recognised, helper = module[self.name], module.get("rotate_half")

        def turn(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = self.axis) -> Any:
            is_modified = module[self.name] is not recognised or module.get("rotate_half") is not helper
            if is_modified or not _fit(q, k, cos, sin, unsqueeze_dim):
                return module[self.name](q, k, cos, sin, *([] if unsqueeze_dim == self.axis else [unsqueeze_dim]))
            if self.promotes and q.dtype is not cos.dtype:
                q, k = q.float(), k.float()
            return tuple(rotate(q, k, cos, sin, self.flags, unsqueeze_dim))

        return _with_globals(stock, _Globals(module, **{self.name: turn}))


def _with_globals(function: Any, names: _Globals) -> Callable[..., Any]:
    """A copy of the function, and of the decorators around it."""
    scope, cells = names, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        scope, replaced = function.__globals__, CellType(_with_globals(inner, names))
        cells = tuple(replaced if cell == CellType(inner) else cell for cell in cells)
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _can_copy(function: Any) -> bool:
    """Whether each decorator is a function that closes over what it wraps."""
    inner = getattr(function, "__wrapped__", None)
    plain = isinstance(function, FunctionType)
    return plain and (inner is None or (CellType(inner) in (function.__closure__ or ()) and _can_copy(inner)))


def _fit(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, axis: int) -> bool:
    """PyTorch would also broadcast the rows to the tables, and is as fast on a CPU where rows are many and narrow."""
    return (
        suits(q)
        and type(k) is type(cos) is type(sin) is Tensor
        and k.dtype is q.dtype
        and cos.dtype is sin.dtype
        and (cos.dtype is q.dtype or cos.dtype is torch.float32)
        and 0 < cos.dim() < q.dim() == k.dim()
        and (cos.shape[-1] >= _NARROW or q.numel() <= _FEW_ELEMENTS or not q.is_cpu)
        and axis not in (-1, cos.dim())
        and (cos.shape[0] == 1 or cos.dim() + 1 < q.dim() or axis == 0 or cos.shape[0] == q.shape[0] == k.shape[0])
    )


_ORIGINALS = {
    "apply_rotary_pos_emb": {
        "llama.apply_rotary_pos_emb": _Rotary(),
        "gpt_neox.apply_rotary_pos_emb": _Rotary(),
        "phi3.apply_rotary_pos_emb": _Rotary(),
        "gpt_oss.apply_rotary_pos_emb": _Rotary(flags=0),
        "olmo.apply_rotary_pos_emb": _Rotary(promotes=False),
        "modernbert.apply_rotary_pos_emb": _Rotary(promotes=False),
        "cohere.apply_rotary_pos_emb": _Rotary(FULL_TABLES | INTERLEAVED, promotes=False),
    },
    "apply_rotary_pos_emb_vision": {
        "qwen2_vl.apply_rotary_pos_emb_vision": _Rotary(promotes=False, axis=-2, name="apply_rotary_pos_emb_vision"),
    },
}


def patch(model: nn.Module) -> Iterator[tuple[str, str | None]]:
    """Yields each layer that applies rotary, and why it was left if it was."""
    for name, layer in model.named_modules():
        decorated = stock_class(layer).forward
        forward = inspect.unwrap(decorated)
        called = getattr(getattr(forward, "__code__", None), "co_names", ())
        functions = [each for each in called if each.startswith("apply_") and "rotary" in each]
        if functions:
            form = form_of(forward.__globals__.get(functions[0]), _ORIGINALS.get(functions[0], {}))
            yield name, UNKNOWN if form is None or not _can_copy(decorated) else swap(layer, form)


def unpatch(model: nn.Module) -> None:
    restore(model, _Rotary)
