"""Grouped products without quantisation, in any float dtype. `num_sms` is a limit that these kernels do not need."""

import torch
from torch import Tensor

from ..._matmul import linear
from ..._matmul.grouped_linear import weight_gradient
from ._common import into, operator
from ._groups import batched, ends_of, stacked


@operator("out")
def bf16bf16bf16_grouped_stacked(
    X: Tensor, W: Tensor, M_sizes: Tensor, out: Tensor | None = None, num_sms: int | None = None
) -> Tensor:
    return into("bf16bf16bf16_grouped_stacked", out, stacked(X, W, M_sizes))


@operator()
def bf16bf16bf16_grouped_dynamic(X: Tensor, W: Tensor, zero_start_index_M: Tensor) -> Tensor:
    return batched(X, W, live=zero_start_index_M)


@operator()
def bf16bf16bf16_grouped(X: list[Tensor], W: list[Tensor]) -> list[Tensor]:
    return [linear(x, w) for x, w in zip(X, W, strict=True)]


@operator()
def bf16bf16bf16_grouped_cat(X: list[Tensor], W: list[Tensor]) -> Tensor:
    return torch.cat(bf16bf16bf16_grouped(X, W))


@operator("out")
def bf16bf16bf16_grouped_grad(
    X: Tensor, W: Tensor, M_sizes: Tensor, out: Tensor | None = None, num_sms: int | None = None
) -> Tensor:
    """X is the result's gradient, and W the weights' `permute(0, 2, 1)`."""
    return into("bf16bf16bf16_grouped_grad", out, stacked(X, W, M_sizes))


@operator("output")
def bf16bf16bf16_grouped_wgrad(
    X: Tensor,
    W: Tensor,
    M_sizes: Tensor,
    output: Tensor | None = None,
    output_accum: bool = False,
    num_sms: int | None = None,
) -> Tensor:
    """X is the result's gradient, and W the activations."""
    if not output_accum:
        return into("bf16bf16bf16_grouped_wgrad", output, weight_gradient(X, W, ends_of(M_sizes))[0])
    shape = len(M_sizes), X.shape[-1], W.shape[-1]
    if output is None or output.dtype is not torch.float32 or output.shape != shape:
        raise ValueError(f"bf16bf16bf16_grouped_wgrad: output_accum needs an output {list(shape)} of float32")
    # In float32, so that the sums are not rounded before they are added.
    return output.add_(weight_gradient(X.float(), W.float(), ends_of(M_sizes))[0])
