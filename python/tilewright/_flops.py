"""FLOP formulas for `torch.utils.flop_counter`. As in PyTorch's own, only matrix multiplications count, as if dense."""

from typing import Any

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from . import _autograd  # noqa: F401 (it defines differentiable_attention)
from ._matmul.grouped_linear import TOKEN
from ._native import ops


def _count_scores(a: dict[str, Any]) -> int:
    """Each sequence of a packed batch is taken to have an equal share of the keys."""
    query, key, table, offsets = a["query"], a["key"], a.get("page_table"), a.get("key_offsets")
    key_count = key.shape[2] * (1 if table is None else table.shape[1])
    if table is None and offsets is not None:
        key_count //= max(offsets.shape[0] - 1, 1)
    return int(query.shape[:3].numel() * key_count)


def _count_attention(a: dict[str, Any]) -> int:
    return int(2 * _count_scores(a) * (a["query"].shape[3] + a["value"].shape[3]))


def _count_attention_backward(a: dict[str, Any]) -> int:
    """The scores are computed again."""
    return int(2 * _count_scores(a) * (3 * a["query"].shape[3] + 2 * a["value"].shape[3]))


def _count_linear(a: dict[str, Any]) -> int:
    return int(2 * a["x"].numel() * a["weight"].shape[0])


def _count_grouped_linear(a: dict[str, Any]) -> int:
    x, ids = a["x"], a["expert_ids"]
    pair_count = x.shape[0] * (a["top_k"] if a["x_rows"] == TOKEN else 1) if ids is None else ids.numel()
    return int(2 * pair_count * a["weight"].shape[1] * x.shape[1] * (2 if a.get("x_packing") else 1))


def _count_grouped_linear_backward(a: dict[str, Any]) -> int:
    return _count_grouped_linear(a) * int(a["wanted"] & 0b11).bit_count()


def _count_moe(a: dict[str, Any]) -> int:
    x: Tensor = a["x"]
    up_rows = a["w_up"].shape[1]
    inner_size = up_rows // 2 if a["layout"] else up_rows
    return int(2 * a["expert_ids"].numel() * (up_rows * x.shape[1] + inner_size * a["w_down"].shape[1]))


_FORMULAS = {
    _count_attention: ("attention", "attention_plain"),
    _count_attention_backward: ("attention_backward",),
    _count_linear: ("linear",),
    _count_grouped_linear: ("grouped_linear", "quantized_grouped_linear"),
    _count_grouped_linear_backward: ("grouped_linear_backward",),
    _count_moe: ("moe", "moe_saving", "quantized_moe"),
    lambda a: 2 * _count_moe(a): ("moe_backward",),
}


def _register(name: str, formula: Any) -> None:
    operator = getattr(ops, name)
    names = [argument.name for argument in operator.default._schema.arguments]
    register_flop_formula(operator, get_raw=True)(lambda *args, **_: formula(dict(zip(names, args, strict=False))))


for _formula, _names in _FORMULAS.items():
    for _name in _names:
        _register(_name, _formula)
        if hasattr(ops, f"differentiable_{_name}"):
            _register(f"differentiable_{_name}", _formula)
