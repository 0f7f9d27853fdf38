"""The operations of the matmul engine."""

from . import fake  # noqa: F401 (importing it registers its kernels)
from .grouped_linear import grouped_linear
from .linear import explain_linear, linear
from .moe import explain_moe, moe
from .routing import Groups, route, sort_by_expert

__all__ = ["Groups", "explain_linear", "explain_moe", "grouped_linear", "linear", "moe", "route", "sort_by_expert"]
