"""The top-level functions on integers, most of which fill an argument."""

import torch
from torch import Tensor

from ..._gradients import copy_out
from . import ops


def cumsum(x: Tensor, dim: int = -1, exclusive: bool = False) -> Tensor:
    return ops.exclusive_cumsum(x, dim) if exclusive else ops.inclusive_cumsum(x, dim)


def exclusive_cumsum(x: Tensor, dim: int, out: Tensor) -> Tensor:
    return copy_out("exclusive_cumsum", {"out": out}, [cumsum(x, dim, True)])[0]


def inclusive_cumsum(x: Tensor, dim: int, out: Tensor) -> Tensor:
    return copy_out("inclusive_cumsum", {"out": out}, [cumsum(x, dim)])[0]


def histogram(x: Tensor, num_bins: int) -> Tensor:
    return ops.histogram(x, num_bins)


def argsort(x: Tensor, end_bit: int = 32) -> tuple[Tensor, Tensor]:
    return ops.sort(x, end_bit)


def sort(x: Tensor, end_bit: int, x_out: Tensor, iota_out: Tensor) -> Tensor:
    return copy_out("sort", {"x_out": x_out, "iota_out": iota_out}, list(ops.sort(x, end_bit)))[0]


def replicate_forward(x: Tensor, bins: Tensor, out: Tensor) -> Tensor:
    return copy_out("replicate_forward", {"out": out}, [ops.replicate(x, bins, out.shape[1])])[0]


def replicate_backward(grad: Tensor, bins: Tensor, out: Tensor) -> Tensor:
    wide = grad.to(torch.promote_types(grad.dtype, torch.float32)) if grad.is_floating_point() else grad
    sums = wide.new_zeros(len(grad), len(bins) + 1).index_add(1, ops._owners(bins, grad.shape[1]), wide)
    return copy_out("replicate_backward", {"out": out}, [sums[:, :-1].to(grad.dtype)])[0]
