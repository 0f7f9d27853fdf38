"""Stands in for the Hub's `kernels-community/scattermoe`."""

from . import kernels, layers, parallel_experts
from .parallel_experts import ParallelExperts, flatten_sort_count, parallel_linear

__all__ = ["ParallelExperts", "flatten_sort_count", "kernels", "layers", "parallel_experts", "parallel_linear"]
