"""Stands in for the Hub's `kernels-community/megablocks`."""

from . import gg_backend, gg_ops, layers, ops
from ._arguments import Arguments
from ._counting import (
    argsort,
    cumsum,
    exclusive_cumsum,
    histogram,
    inclusive_cumsum,
    replicate_backward,
    replicate_forward,
    sort,
)
from ._experts import MLP, SparseGLU, SparseMLP
from ._losses import (
    batched_load_balancing_loss,
    batched_router_zloss,
    clear_load_balancing_loss,
    clear_router_zloss,
    get_load_balancing_loss,
)
from ._moe import MoE, ParallelDroplessMLP, ParallelMLP, dMoE
from .ops import topology as indices

__all__ = [
    "MLP",
    "Arguments",
    "MoE",
    "ParallelDroplessMLP",
    "ParallelMLP",
    "SparseGLU",
    "SparseMLP",
    "argsort",
    "batched_load_balancing_loss",
    "batched_router_zloss",
    "clear_load_balancing_loss",
    "clear_router_zloss",
    "cumsum",
    "dMoE",
    "exclusive_cumsum",
    "get_load_balancing_loss",
    "gg_backend",
    "gg_ops",
    "histogram",
    "inclusive_cumsum",
    "indices",
    "layers",
    "ops",
    "replicate_backward",
    "replicate_forward",
    "sort",
]
