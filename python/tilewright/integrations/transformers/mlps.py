"""Runs the activation and the product of a model's gated MLPs as one `gated`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import activations

from ..._gated import APART, HALVES, apply_gate
from ..._gradients import is_learning
from .recognition import form_of
from .swapping import UNKNOWN, is_hooked, restore, stock_class, suits, swap

_GATES: dict[type, str] = {
    nn.SiLU: "swiglu",
    activations.SiLUActivation: "swiglu",
    activations.GELUActivation: "geglu",
    activations.GELUTanh: "geglu_tanh",
    activations.NewGELUActivation: "geglu_tanh",
    nn.ReLU: "reglu",
}
# Below this many elements, autograd's calls into Python cost more than the fusion saves.
_LEAST_TO_LEARN_ON_CPU, _LEAST_TO_LEARN_ON_GPU = 1 << 18, 1 << 24


def _gate_for(activation: nn.Module, g: Tensor) -> str | None:
    """Someone who has hooked the activation needs it to be called."""
    if not suits(g) or is_hooked(activation):
        return None
    if is_learning(g) and g.numel() < (_LEAST_TO_LEARN_ON_CPU if g.is_cpu else _LEAST_TO_LEARN_ON_GPU):
        return None
    return _GATES.get(type(activation))


@dataclass(frozen=True)
class _Mlp:
    """The names of its parts. Without `up`, the first projection gives both halves."""

    activation: str
    first: str
    up: str | None
    last: str

    def bind(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) != 1:
                return stock(layer, *args, **kwargs)
            return getattr(layer, self.last)(self._hidden(layer, *args))

        return forward

    def _hidden(self, layer: nn.Module, x: Tensor) -> Any:
        activation, g = getattr(layer, self.activation), getattr(layer, self.first)(x)
        u = None if self.up is None else getattr(layer, self.up)(x)
        gate = _gate_for(activation, g)
        if gate is not None and (u is None or (type(u) is Tensor and u.dtype is g.dtype and u.shape == g.shape)):
            return apply_gate(g, u, gate, None, HALVES if u is None else APART, None)
        if u is None:
            g, u = g.chunk(2, -1)
        return activation(g) * u


_SEPARATE = _Mlp("act_fn", "gate_proj", "up_proj", "down_proj")
_ORIGINALS = {
    "llama.LlamaMLP": _SEPARATE,
    "phi3.Phi3MLP": _Mlp("activation_fn", "gate_up_proj", None, "down_proj"),
    "qwen2_5_vl.Qwen2_5_VLMLP": _SEPARATE,
    "granitemoeshared.GraniteMoeSharedMLP": _Mlp("activation", "input_linear", None, "output_linear"),
}
# A child of one of these names marks a gated MLP, known or not.
_MARKS = {"gate_proj", "gate_up_proj", "input_linear", "wi_0", "w3"}


def patch(model: nn.Module) -> Iterator[tuple[str, str | None]]:
    """Yields each gated MLP, and why it was left if it was."""
    for name, layer in model.named_modules():
        if _MARKS.isdisjoint(layer._modules) or "Attention" in type(layer).__name__:
            continue
        form = form_of(stock_class(layer), _ORIGINALS)
        if form is None:
            yield name, UNKNOWN
        elif (activation := type(getattr(layer, form.activation))) not in _GATES:
            yield name, f"no built-in gate has its activation, {activation.__name__}"
        else:
            yield name, swap(layer, form)


def unpatch(model: nn.Module) -> None:
    restore(model, _Mlp)
