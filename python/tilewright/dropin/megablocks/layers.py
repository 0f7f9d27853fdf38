"""Layers for `kernelize`, which stand in for GPT-OSS's MLP. They drop no token and change no parameter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from ..._matmul import moe
from ..._quant import Quantized
from ...gates import clamped_swiglu
from ._routing import add_shared, choose, jitter, scale_gradient


def _plain(name: str, held: Any) -> Tensor:
    """transformers wraps MXFP4 tensors for Triton's kernels, which reorder them on some cards."""
    if isinstance(held, Tensor):
        return held.detach().mT
    if (layout := type(held.storage.layout).__name__) != "StridedLayout":
        raise ValueError(f"MegaBlocksMoeMLP: experts.{name} is in {layout}, but only plain MXFP4 can be read")
    return _plain(name, held.storage.data)


def _projection(experts: Any, name: str, dtype: torch.dtype) -> tuple[Tensor | Quantized, Tensor | None]:
    scale, bias = getattr(experts, "gradient_scale", None), getattr(experts, f"{name}_bias", None)
    if (config := getattr(experts, f"{name}_precision_config", None)) is None:
        return scale_gradient(getattr(experts, name).mT, scale), scale_gradient(bias, scale)
    codes, scales = _plain(name, getattr(experts, name)), _plain(name, config.weight_scale)
    weights = Quantized(codes if codes.stride(-1) == 1 else codes.contiguous(), scales, packing="e2m1", block=(1, 32))
    # Those models keep their biases in float32.
    return weights, None if bias is None else scale_gradient(bias.to(dtype), scale)


def _forward(layer: Any, x: Tensor, gate: Any) -> tuple[Tensor, Tensor]:
    router, experts, rows = layer.router, layer.experts, x.flatten(0, -2)
    logits = linear(jitter(rows, getattr(experts, "jitter_eps", None), layer.training), router.weight, router.bias)
    norm, uniform = (
        getattr(experts, "normalize_expert_weights", None),
        getattr(layer, "uniform_expert_assignment", False),
    )
    weights, ids = choose(logits, getattr(router, "top_k", 4), True, norm, uniform)
    (w_up, b_up), (w_down, b_down) = (_projection(experts, name, x.dtype) for name in ("gate_up_proj", "down_proj"))
    group = getattr(layer, "expert_parallel_group", None)
    out = moe(rows, w_up, w_down, ids, weights, gate=gate, interleaved=True, b_up=b_up, b_down=b_down, group=group)
    return out.view(x.shape), weights.to(x.dtype)


def _gate_of(experts: Any) -> Any:
    return clamped_swiglu(getattr(experts, "alpha", 1.0), getattr(experts, "limit", 7.0))


class MegaBlocksMoeMLP(nn.Module):
    """Reads `router` and `experts` from the module whose `forward` it replaces."""

    can_torch_compile = True

    def forward(self: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        return _forward(self, x, _gate_of(self.experts))


class CPUMegaBlocksMoeMLP(nn.Module):
    """The same, but with plain SwiGLU unless the experts have both `alpha` and `limit`."""

    can_torch_compile = True

    def forward(self: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        is_clamped = hasattr(self.experts, "alpha") and hasattr(self.experts, "limit")
        return _forward(self, x, _gate_of(self.experts) if is_clamped else "swiglu")


class MegaBlocksMoeMLPWithSharedExpert(MegaBlocksMoeMLP):
    def __init__(self) -> None:
        super().__init__()
        self.set_shared_expert_weights(None, None)

    def set_shared_expert_weights(
        self,
        up_proj_weight: Tensor | None,
        down_proj_weight: Tensor | None,
        up_proj_bias: Tensor | None = None,
        down_proj_bias: Tensor | None = None,
        weighted_sum: bool = False,
        activation_fn: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.shared_up_proj_weight, self.shared_up_proj_bias = up_proj_weight, up_proj_bias
        self.shared_down_proj_weight, self.shared_down_proj_bias = down_proj_weight, down_proj_bias
        self.shared_expert_weighted_sum, self.shared_activation_fn = weighted_sum, activation_fn

    def forward(self: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        out, weights = _forward(self, x, _gate_of(self.experts))
        if self.shared_up_proj_weight is None or self.shared_down_proj_weight is None:
            return out, weights
        inner = (self.shared_activation_fn or gelu)(linear(x, self.shared_up_proj_weight, self.shared_up_proj_bias))
        shared = linear(inner, self.shared_down_proj_weight, self.shared_down_proj_bias)
        return add_shared(out, shared, weights.shape[1], self.shared_expert_weighted_sum), weights


def create_shared_expert_weights(
    hidden_size: int,
    shared_expert_hidden_size: int,
    device: torch.device,
    dtype: torch.dtype,
    init_method: Callable[[Tensor], Any],
    output_layer_init_method: Callable[[Tensor], Any] | None = None,
) -> tuple[Tensor, Tensor, None, None]:
    up = torch.empty(shared_expert_hidden_size, hidden_size, device=device, dtype=dtype)
    down = up.new_empty(hidden_size, shared_expert_hidden_size)
    init_method(up)
    (output_layer_init_method or init_method)(down)
    return up, down, None, None
