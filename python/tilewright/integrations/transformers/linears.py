"""Runs a model's dense layers on our matrix engine, where that beats PyTorch's on a CPU."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..._gradients import is_learning
from ..._matmul import Groups, grouped_linear, linear
from .swapping import restore, stock_class, suits, swap

# Below this many multiplications, PyTorch's cheaper call wins.
_LEAST_WORK = 1 << 18
# A smaller layer would notice the cost of choosing.
_LEAST_WEIGHTS = 1 << 16
# Up to this many rows, the time goes to reading the weights, which our kernel does at the memory's speed.
_FEW_ROWS = 8


def _dtypes_without_a_kernel() -> set[torch.dtype]:
    """Where oneDNN lacks the instructions, PyTorch multiplies 16-bit matrices with plain loops."""
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return {torch.bfloat16, torch.float16}
    has = torch.ops.mkldnn._is_mkldnn_bf16_supported(), torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return {dtype for dtype, found in zip((torch.bfloat16, torch.float16), has, strict=True) if not found}


_SLOW_DTYPES = _dtypes_without_a_kernel()


@dataclass(frozen=True)
class _Linear:
    is_transposed: bool

    def bind(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
            weight, bias = layer.weight, layer.bias
            if kwargs or len(args) != 1 or not self._gains(args[0], weight, bias):
                return stock(layer, *args, **kwargs)
            x = args[0]
            if self.is_transposed:
                weight = weight.T
            if not is_learning(x, weight, bias):
                return linear(x, weight, bias)
            rows, biases = x.reshape(-1, x.shape[-1]), None if bias is None else bias[None]
            out = grouped_linear(rows, weight[None], Groups(torch.tensor([len(rows)], device=x.device)), bias=biases)
            return out.view(*x.shape[:-1], -1)

        return forward

    def _gains(self, x: Any, weight: Any, bias: Any) -> bool:
        """The cheap tests come first, because calls that stay with PyTorch pay for them too."""
        if type(x) is not Tensor or type(weight) not in (nn.Parameter, Tensor):
            return False
        outs, depth = weight.shape[::-1] if self.is_transposed else weight.shape
        count, casting = x.numel(), torch.is_autocast_enabled("cpu")
        few = count <= _FEW_ROWS * depth
        if casting:
            # Autocast keeps its cast of the weights for the next call, and we do not.
            faster = not few and torch.get_autocast_dtype("cpu") in _SLOW_DTYPES
        elif weight.dtype in _SLOW_DTYPES:
            faster = True
        else:
            # PyTorch reads transposed weights well while they fit the caches.
            streams = few and outs * depth >= _LEAST_WORK * (4 if self.is_transposed else 1) and weight.is_contiguous()
            faster = streams and not is_learning(x, weight, bias)
        if not (faster and count * outs >= _LEAST_WORK and x.shape[-1:] == (depth,)):
            return False
        tensors = (x, weight) if bias is None else (x, weight, bias)
        return all(suits(each) and each.is_cpu and (casting or each.dtype is x.dtype) for each in tensors)


def patch(model: nn.Module) -> Iterator[tuple[str, str | None]]:
    """Yields each plain dense layer, and why it was left if it was."""
    for name, layer in model.named_modules():
        if (kind := stock_class(layer)) not in (nn.Linear, Conv1D):
            continue
        if not isinstance(getattr(layer, "weight", None), Tensor):
            yield name, "another library has replaced its weight"
        elif not all(parameter.is_cpu for parameter in layer.parameters()):
            yield name, "it is not on the CPU"
        elif layer.weight.numel() < _LEAST_WEIGHTS:  # type: ignore[operator]
            yield name, "it is too small to gain"
        else:
            yield name, swap(layer, _Linear(kind is Conv1D))


def unpatch(model: nn.Module) -> None:
    restore(model, _Linear)
