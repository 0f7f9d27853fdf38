"""Layers for `kernelize`. Each takes any strides, returns a new tensor, and is differentiable."""

from torch import Tensor, nn

from ..._gated import APART, HALVES, SWAPPED_HALVES, apply_gate


class SiluAndMul(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return apply_gate(x, None, "swiglu", None, HALVES, None)


class MulAndSilu(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return apply_gate(x, None, "swiglu", None, SWAPPED_HALVES, None)


class GeluAndMul(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return apply_gate(x, None, "geglu", None, HALVES, None)


class GeluTanhAndMul(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return apply_gate(x, None, "geglu_tanh", None, HALVES, None)


class FatreluAndMul(nn.Module):
    can_torch_compile = True

    def __init__(self, threshold: float = 0.0) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, x: Tensor) -> Tensor:
        return apply_gate(x, None, "fatrelu", (self.threshold,), HALVES, None)


class Silu(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return apply_gate(x, None, "silu", None, APART, None)


class Gelu(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return apply_gate(x, None, "gelu", None, APART, None)


class GeluTanh(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return apply_gate(x, None, "gelu_tanh", None, APART, None)


class NewGELU(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return apply_gate(x, None, "gelu_tanh", None, APART, None)


class FastGELU(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return apply_gate(x, None, "gelu_tanh", None, APART, None)


class QuickGELU(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return apply_gate(x, None, "gelu_quick", None, APART, None)
