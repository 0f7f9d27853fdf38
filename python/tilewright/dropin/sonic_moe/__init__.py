"""Stands in for the Hub's `kernels-community/sonic-moe`."""

from . import enums, functional, moe
from .enums import KernelBackendMoE
from .functional import moe_general_routing_inputs, moe_TC_softmax_topk_layer
from .moe import MoE

__all__ = [
    "KernelBackendMoE",
    "MoE",
    "enums",
    "functional",
    "moe",
    "moe_TC_softmax_topk_layer",
    "moe_general_routing_inputs",
]
