"""The names of the original's native module."""

from torch import Tensor

from ..._rotary import rotate_pairs


def apply_rotary(x1: Tensor, x2: Tensor, cos: Tensor, sin: Tensor, out1: Tensor, out2: Tensor, conj: bool) -> None:
    """Writes `x1 * cos - x2 * sin` and `x1 * sin + x2 * cos`, perhaps over the inputs. `conj` negates sin."""
    rotate_pairs(x1, x2, cos, sin, out1, out2, conj)
