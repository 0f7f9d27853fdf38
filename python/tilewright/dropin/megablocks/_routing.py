"""What the layers and the training classes share of routing."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..._matmul import route


def jitter(x: Tensor, eps: float | None, training: bool) -> Tensor:
    return x * torch.empty_like(x).uniform_(1 - eps, 1 + eps) if training and eps else x


def choose(logits: Tensor, top_k: int, renormalize: bool, norm: float | None, uniform: bool) -> tuple[Tensor, Tensor]:
    """`norm` is the p of a norm by which to divide the weights. `uniform` deals the pairs out in turn."""
    weights, ids = route(logits, top_k, renormalize=renormalize)
    if norm:
        weights = normalize(weights, p=norm, dim=1)
    if uniform:
        ids = torch.arange(ids.numel(), device=ids.device).view_as(ids) % logits.shape[1]
    return weights, ids


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.scale, None


def scale_gradient(x: Any, scale: float | None) -> Any:
    return x if scale is None or x is None else _ScaleGradient.apply(x, scale)


def add_shared(out: Tensor, shared: Tensor, top_k: int, weighted: bool) -> Tensor:
    """If `weighted`, the shared expert counts as one of `top_k + 1`."""
    return torch.lerp(out, shared, 1 / (top_k + 1)) if weighted else out + shared
