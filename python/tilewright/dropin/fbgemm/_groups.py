"""The ways in which FBGEMM says which rows belong to which matrix of weights."""

import torch
from torch import Tensor

from ..._matmul import Groups
from ..._matmul.grouped_linear import grouped_inference
from ..._quant import Quantized
from ._common import leading_rows, shaped

Operand = Tensor | Quantized


def check_stack(name: str, x: Tensor, count: int | None = None) -> None:
    if x.dim() != 3 or count not in (None, len(x)):
        raise ValueError(f"{name} must be {count or 'a stack of'} matrices, but has shape {list(x.shape)}")


def ends_of(sizes: Tensor) -> Groups:
    return Groups(sizes.cumsum(0))


def stacked(x: Operand, w: Operand, sizes: Tensor) -> Tensor:
    """Rows after the last group become zeros."""
    return grouped_inference(x, w, ends_of(sizes))


def batched(
    x: Operand, w: Operand, bias: Tensor | None = None, live: Tensor | None = None, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """x is [G, M, K]. Each matrix's rows from `live` on become zeros. A quantized x gives a result of `dtype`."""
    if x.dim() != 3 or w.dim() != 3 or len(x) != len(w):
        raise ValueError(f"X and W must be equally many matrices, but have shapes {list(x.shape)} and {list(w.shape)}")
    count, rows, _ = x.shape
    numbers = torch.arange(count, device=x.device)
    experts: Tensor | Groups = Groups((numbers + 1) * rows)
    if live is not None:
        experts = torch.where(
            leading_rows(rows, shaped("zero_start_index_M", live, count)), numbers[:, None], -1
        ).flatten()
    flat = x.as_matrix() if isinstance(x, Quantized) else x.flatten(0, 1)
    return torch.unflatten(grouped_inference(flat, w, experts, bias=bias, dtype=dtype), 0, (count, rows))


def locate(sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each of `count` places' group, and its number there. Those after the last group form one more."""
    places, ends = torch.arange(count, device=sizes.device), sizes.cumsum(0)
    groups = torch.searchsorted(ends, places, right=True)
    return groups, places - torch.nn.functional.pad(ends, (1, 0))[groups]


def places_by_group(sizes: Tensor, rows: int, width: int) -> Tensor:
    """Where each of [rows, width] lies, if each group's part is transposed and they are laid end to end."""
    groups, within = locate(sizes, rows)
    heights = torch.cat([sizes, rows - sizes.sum(0, keepdim=True)])[groups]
    starts = torch.arange(rows, device=sizes.device) - within
    return (starts * width + within)[:, None] + heights[:, None] * torch.arange(width, device=sizes.device)
