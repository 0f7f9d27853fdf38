"""What the built-in masks and scores share."""

import operator
from typing import Any

import torch

from .tracing import key_length, query_length


def position(i: torch.Tensor) -> torch.Tensor:
    """A query's place among the keys, when the last query is aligned with the last key."""
    return i + (key_length() - query_length())


def broadcast_load(tensor: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
    """`tensor[indices]`, where leading dimensions may be missing and any may have size 1."""
    own = indices[len(indices) - tensor.dim() :]
    at = tuple(index.new_zeros(()) if size == 1 else index for size, index in zip(tensor.shape, own, strict=True))
    return tensor[at] if at else tensor


def checked_int(name: str, value: Any, minimum: int) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, (bool, torch.Tensor)) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an int, not {type(value).__name__}")
        value = operator.index(value)
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return value  # type: ignore[return-value, no-any-return]


def check_tensor(name: str, value: Any, shapes: str, ranks: tuple[int, ...], *, floating: bool) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dim() not in ranks:
        raise ValueError(f"{name} must have shape {shapes}, not {list(value.shape)}")
    if value.is_floating_point() != floating:
        raise TypeError(f"{name} must hold {'floats' if floating else 'integers or bools'}, not {value.dtype}")
