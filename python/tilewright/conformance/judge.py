"""Holds a case to the accuracy rule."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from . import calls
from .cases import HEADS, Case
from .row_cases import RowCase

# Each result, with how many times plain PyTorch's error it may have.
FACTORS = {"out": 2, "lse": 2, "dq": 3, "dk": 3, "dv": 3, "dsinks": 3}


@dataclass(frozen=True)
class Outcome:
    kernel: str = ""
    errors: Mapping[str, float] = field(default_factory=dict)
    """Each result's error, as a share of what is allowed."""
    exception: str | None = None

    @property
    def failures(self) -> list[str]:
        return [name for name, share in self.errors.items() if not share <= 1]

    @property
    def passed(self) -> bool:
        return self.exception is None and not self.failures


def judge(case: Case | RowCase, device: torch.device) -> Outcome:
    """The references run on the CPU, so that they share nothing with the device's drivers and libraries."""
    if isinstance(case, RowCase):
        return _judge_rows(case, device)
    inputs, upstream = _random_tensors(case)
    try:
        leaves = _leaves(case, [x.to(device) for x in inputs])
        out, lse, kernel = calls.ours(case, *leaves)
        actual = _with_gradients(case, (out, lse), leaves, upstream)
    except Exception as error:
        return Outcome(exception=f"{type(error).__name__}: {error}")
    references = []
    for tensors in ([x.double() for x in inputs], inputs):
        leaves = _leaves(case, tensors)
        references.append(_with_gradients(case, calls.plain(case, *leaves), leaves, upstream))
    results = zip(FACTORS.items(), actual, *references, strict=False)
    return Outcome(kernel, {name: _share_of_allowance(factor, *tensors) for (name, factor), *tensors in results})


def _judge_rows(case: RowCase, device: torch.device) -> Outcome:
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(case.dtype) for shape in case.shapes]
    upstream = [torch.randn(x.shape, generator=generator).to(case.dtype) for x in case.plain(*inputs)]

    def run(function: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor]) -> list[Tensor]:
        learned = len(case.results) - len(upstream)
        leaves = [x.detach().requires_grad_(n < learned) for n, x in enumerate(tensors)]
        outputs = function(*leaves)
        gradients = torch.autograd.grad(outputs, leaves[:learned], [x.to(outputs[0]) for x in upstream])
        return [x.detach().cpu() for x in (*outputs, *gradients)]

    try:
        actual = run(case.ours, [x.to(device) for x in inputs])
    except Exception as error:
        return Outcome(exception=f"{type(error).__name__}: {error}")
    results = zip(actual, run(case.plain, [x.double() for x in inputs]), run(case.plain, inputs), strict=True)
    shares = [_share_of_allowance(2 if n < len(upstream) else 3, *each) for n, each in enumerate(results)]
    return Outcome(f"{device.type} rows", dict(zip(case.results, shares, strict=True)))


def _random_tensors(case: Case) -> tuple[list[Tensor], list[Tensor]]:
    """The inputs, and the gradients of the output and the log-sum-exp."""
    generator = torch.Generator().manual_seed(0)
    queries, keys = map(sum, zip(*case.lengths, strict=True))
    rows, columns = (1, HEADS, queries, case.size), (1, case.key_heads, keys, case.size)
    grad_out, *inputs = (torch.randn(x, generator=generator).to(case.dtype) for x in (rows, rows, columns, columns))
    if case.sinks:
        inputs.append(torch.randn(HEADS, generator=generator))
    return inputs, [grad_out, torch.randn(rows[:3], generator=generator)]


def _leaves(case: Case, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().requires_grad_(case.backward) for x in tensors]


def _with_gradients(
    case: Case, results: Sequence[Tensor], leaves: Sequence[Tensor], upstream: Sequence[Tensor]
) -> list[Tensor]:
    grads = [grad.to(result) for grad, result in zip(upstream, results, strict=True)]
    gradients = torch.autograd.grad(results, leaves, grads) if case.backward else ()
    return [x.detach().cpu() for x in (*results, *gradients)]


def _share_of_allowance(factor: int, actual: Tensor, exact: Tensor, plain: Tensor) -> float:
    """NaN if the result holds one."""
    if (actual.shape, actual.dtype) != (plain.shape, plain.dtype):
        return math.inf
    # A 16-bit result is rounded once, while fp32 is its own accumulator.
    rounding = torch.finfo(actual.dtype).eps * (4 if actual.dtype == torch.float32 else 1) * exact.abs().max()
    error, plain_error = ((x.double() - exact).abs().max() for x in (actual, plain))
    return float(error / (factor * plain_error + rounding))
