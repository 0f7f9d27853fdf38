"""The differentiable grouped product."""

from torch import Tensor

from ..._matmul import Groups, grouped_linear


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """Each run of `batch_sizes` rows of a, times its matrix of b."""
    return grouped_linear(a, b if trans_b else b.mT, Groups(batch_sizes.to(a.device).cumsum(0)))
