"""Runs transformers' experts on `moe`, through its ExpertsInterface."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface, grouped_mm_experts_forward

from ..._matmul import grouped_linear, moe
from ..._quant import Quantized
from ..._quant.weight import QuantizedWeight
from ...tracing import Gate, TraceError, gate_arguments
from .recognition import is_from_transformers
from .swapping import is_hooked

NAME = "tilewright"
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class _Halves:
    """Stands for the input of a model's gate function, and notes how the function takes it apart."""

    def __init__(self, g: Tensor, u: Tensor) -> None:
        self.parts = g, u
        self.interleaved: set[bool] = set()

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, Tensor]:
        if chunks != 2 or dim not in (1, -1):
            raise TraceError("it does not split its input into two halves")
        self.interleaved.add(False)
        return self.parts

    def __getitem__(self, index: Any) -> Tensor:
        for first, part in ((None, 0), (0, 0), (1, 1)):
            if index in ((..., slice(first, None, 2)), (slice(None), slice(first, None, 2))):
                self.interleaved.add(True)
                return self.parts[part]
        raise TraceError("it does not split its input into even and odd columns")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].chunk(*args[1:], **(kwargs or {})) if func is torch.chunk else NotImplemented


def _trace_gate(experts: Any, like: Tensor | None = None) -> tuple[Gate, bool] | None:
    """The model's own gate and whether its inputs are interleaved, or None if it cannot be fused.

    It is traced on every call, because it may read any attribute of the module, its activation or its config.
    """
    layouts: set[bool] = set()

    def gate(g: Tensor, u: Tensor) -> Any:
        halves = _Halves(g, u)
        result = experts._apply_gate(halves)
        layouts.update(halves.interleaved)
        return result

    if getattr(experts, "has_post_expert_norm", False) or any(map(is_hooked, experts.children())):
        return None
    try:
        input_count = 2 if experts.has_gate else 1
        text, numbers = gate_arguments(gate if experts.has_gate else lambda x: experts.act_fn(x), input_count, like)
    except (TraceError, AttributeError, TypeError):
        return None
    return (Gate(text, numbers or (), input_count), True in layouts) if len(layouts) <= 1 else None


def fp8_weights(codes: Tensor, scales: Tensor, block: Sequence[int] | None) -> Quantized:
    """As transformers' fine-grained FP8 layers keep them. There int8 means MXFP4."""
    if codes.dtype is torch.int8:
        return Quantized(codes, scales, packing="e2m1", block=(1, 32))
    if block is not None:
        return Quantized(codes, scales, block=(block[0], block[1]))
    # Each projection that was fused into a matrix brought one scale.
    each = scales.float().reshape(*codes.shape[:-2], -1)
    return Quantized(
        codes, row_scales=each if each.shape[-1] == 1 else each.repeat_interleave(codes.shape[-2] // each.shape[-1], -1)
    )


def _projection(experts: Any, name: str) -> tuple[Tensor | Quantized, Tensor | None]:
    weight, bias = getattr(experts, name), getattr(experts, f"{name}_bias") if experts.has_bias else None
    if type(weight) is QuantizedWeight and not (weight.requires_grad and torch.is_grad_enabled()):
        return weight.codes, bias
    if weight.element_size() == 1:
        return fp8_weights(weight, getattr(experts, f"{name}_scale_inv"), experts.block_size), bias
    return weight.mT if experts.is_transposed else weight, bias


def up_name(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def _vendor_multiplies_well(tensor: Tensor) -> bool:
    """Whether PyTorch has a tuned grouped product for its device, where we have only the portable kernel."""
    if not tensor.is_cuda or torch.version.hip:
        return not tensor.is_cpu
    return torch.cuda.get_device_capability(tensor.device)[0] in (10, 11)


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    (w_up, b_up), (w_down, b_down) = _projection(self, up_name(self)), _projection(self, "down_proj")
    stock = getattr(self, "_tilewright_replaces", None)
    if (
        stock == "grouped_mm"
        and all(isinstance(w, Tensor) for w in (w_up, w_down))
        and _vendor_multiplies_well(hidden_states)
    ):
        theirs: Tensor = grouped_mm_experts_forward(self, hidden_states, top_k_index, top_k_weights)
        return theirs
    # Any id past the last expert means that the expert is on another device.
    ids = top_k_index.clamp(max=w_up.shape[0])
    if (traced := _trace_gate(self, hidden_states)) is not None:
        gate, interleaved = traced
        options: dict[str, Any] = {"gate": gate, "interleaved": interleaved, "b_up": b_up, "b_down": b_down}
        out = moe(hidden_states, w_up, w_down, ids, top_k_weights, **options)
    else:
        before = grouped_linear(hidden_states, w_up, ids, bias=b_up)
        gated = self._apply_gate(before) if self.has_gate else self.act_fn(before)
        out = _finish(self, gated, w_down, b_down, ids, top_k_weights)
    return out.to(hidden_states.dtype)


def _finish(experts: Any, gated: Tensor, weight: Any, bias: Tensor | None, ids: Tensor, factors: Tensor) -> Tensor:
    if not getattr(experts, "has_post_expert_norm", False):
        return grouped_linear(gated, weight, ids, bias=bias, expert_weights=factors, x_rows="pair")
    results = grouped_linear(gated, weight, ids, bias=bias, x_rows="pair")
    normed: Tensor = experts._apply_post_expert_norm(results, ids.clamp(0, len(weight) - 1).flatten())
    return (torch.unflatten(normed, 0, ids.shape) * (factors * ((ids >= 0) & (ids < len(weight))))[..., None]).sum(1)


ExpertsInterface.register(NAME, experts_forward)


def experts_in(model: nn.Module) -> list[tuple[str, Any]]:
    """The modules that `use_experts_implementation` has decorated."""
    marks = "has_gate", "is_transposed", "config"
    return [(name, module) for name, module in model.named_modules() if all(hasattr(module, mark) for mark in marks)]


def _obstacle(experts: Any) -> str | None:
    if (implementation := experts.config._experts_implementation) == NAME:
        return None
    if implementation in ALL_EXPERTS_FUNCTIONS and not is_from_transformers(ALL_EXPERTS_FUNCTIONS[implementation]):
        return f"its {implementation!r} implementation is a custom function"
    for name in (up_name(experts), "down_proj"):
        weight = getattr(experts, name, None)
        if type(weight) not in (nn.Parameter, Tensor) or weight.dtype not in _DTYPES:  # type: ignore[union-attr]
            return f"{name} is quantised or sharded"
    return None


def patch(model: nn.Module) -> Iterator[tuple[str, str | None]]:
    """Yields each module of experts, and why it was left if it was."""
    found = experts_in(model)
    # A config chooses for all its modules at once.
    obstacles = {id(experts.config): reason for _, experts in found if (reason := _obstacle(experts))}
    before = {id(experts.config): experts.config._experts_implementation for _, experts in found}
    for name, experts in found:
        if (reason := obstacles.get(id(experts.config))) is None and before[id(experts.config)] != NAME:
            experts._tilewright_replaces = before[id(experts.config)]
            experts.config._experts_implementation = {"": NAME}
        yield name, reason


def unpatch(model: nn.Module) -> None:
    for _, experts in experts_in(model):
        before = vars(experts).pop("_tilewright_replaces", NAME)
        if experts.config._experts_implementation == NAME:
            experts.config._experts_implementation = {"": before}
