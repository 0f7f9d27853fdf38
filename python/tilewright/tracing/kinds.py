"""PyTorch's dtypes as small integers, and its type promotion."""

from collections.abc import Sequence
from typing import Any

import torch

from .errors import TraceError

BOOL, UINT8, INT8, INT16, INT32, INT, FLOAT16, BFLOAT16, FLOAT, DOUBLE = range(10)
DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
KINDS = {dtype: kind for kind, dtype in enumerate(DTYPES)}
# For each kind, the type that holds its values in a program, and the instruction that narrows that type to it.
TYPE_NAMES = ("bool", "int", "int", "int", "int", "int", "float", "float", "float", "double")
NARROWINGS = ("", "wrap_uint8", "wrap_int8", "wrap_int16", "wrap_int32", "", "round_float16", "round_bfloat16", "", "")
_CATEGORIES = (0, 1, 1, 1, 1, 1, 2, 2, 2, 2)
_ABSENT = -1

Node = tuple[int, int]  # an instruction's position, and the kind of its value
Operand = Any  # a Node, a Python number, or a result of `mark_broadcast`


def kind_of(dtype: torch.dtype) -> int:
    kind = KINDS.get(dtype)
    if kind is None:
        raise TraceError(f"cannot trace values of {dtype}; use bool, uint8, a signed integer, or a 16- to 64-bit float")
    return kind


def get_load_kind(dtype: torch.dtype) -> int:
    """The kind of a captured element. PyTorch has no FP8 arithmetic, so FP8 is read as float32."""
    return FLOAT if dtype.is_floating_point and dtype not in KINDS else kind_of(dtype)


def get_default_kind() -> int:
    return KINDS[torch.get_default_dtype()]


def mark_broadcast(operand: Operand) -> Operand:
    """Marks a 0-d operand of a vector operation, which has a lower priority in type promotion than the vectors."""
    return (operand[0], operand[1], True) if type(operand) is tuple else operand


def promote_kinds(first: int, second: int) -> int:
    """`torch.promote_types`."""
    low, high = (first, second) if first < second else (second, first)
    if low == UINT8 and high == INT8:
        return INT16
    return FLOAT if low == FLOAT16 and high == BFLOAT16 else high


def get_result_kind(operands: Sequence[Operand]) -> int:
    """`torch.result_type`: an operand of lower priority counts only if its category is higher."""
    tensors = broadcast = scalars = _ABSENT
    for operand in operands:
        if type(operand) is not tuple:
            scalars = max(scalars, _get_scalar_kind(operand))
        elif len(operand) == 2:
            tensors = promote_kinds(tensors, operand[1])
        else:
            broadcast = promote_kinds(broadcast, operand[1])
    for lower in (broadcast, scalars):
        if tensors == _ABSENT or (lower != _ABSENT and _CATEGORIES[lower] > _CATEGORIES[tensors]):
            tensors = lower
    return tensors


def is_castable(source: int, target: int) -> bool:
    """`torch.can_cast`."""
    return _CATEGORIES[source] <= _CATEGORIES[target]


def _get_scalar_kind(value: Any) -> int:
    if isinstance(value, bool):
        return BOOL
    return INT if isinstance(value, (int, torch.SymInt)) else get_default_kind()
