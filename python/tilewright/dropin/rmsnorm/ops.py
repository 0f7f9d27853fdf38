"""The names of the original's native module."""

from torch import Tensor

from ..._gradients import run_backward
from ..._native import ops
from ..._norm import norm_with_extras


def apply_rms_norm(hidden_states: Tensor, weight: Tensor, variance_epsilon: float) -> list[Tensor]:
    """The output, and each row's inverse RMS in float32."""
    out, inverse = norm_with_extras(hidden_states, weight, variance_epsilon, False, None, True)
    return [out, inverse.squeeze(-1)]


def apply_rms_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    output: Tensor | None,
    rstd: Tensor | None,
    eps: float,
    input_requires_grad: bool = True,
    weight_requires_grad: bool = True,
) -> list[Tensor | None]:
    """The gradients of the input and the weight, or None for one that is not wanted. `output` and `rstd` are unused."""
    arguments = (grad_output, None, input, weight, eps, False, weight_requires_grad)
    gradients = run_backward("apply_rms_norm_backward", ops.rms_norm_backward.default, *arguments)
    return [gradients[0] if input_requires_grad else None, gradients[1] if weight_requires_grad else None]
