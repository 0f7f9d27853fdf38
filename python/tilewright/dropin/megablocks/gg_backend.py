"""The grouped product in all its forms."""

from torch import Tensor

from ..._gradients import copy_out
from ..._matmul.grouped_linear import weight_gradient
from ..._matmul.routing import Groups
from . import gg_ops


def gmm(
    a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool = False, trans_b: bool = False, c: Tensor | None = None
) -> Tensor:
    """With `trans_a`, b has rows as a has, and the result is `a.T @ b` for each run of them."""
    if not trans_a:
        result = gg_ops.gmm(a, b, batch_sizes, trans_b)
    elif trans_b:
        raise ValueError("gmm: trans_a and trans_b cannot both be set")
    else:
        (result,) = weight_gradient(a, b, Groups(batch_sizes.to(a.device).cumsum(0)))
    return copy_out("gmm", {"c": c}, [result])[0]
