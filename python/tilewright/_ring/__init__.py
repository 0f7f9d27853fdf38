"""Context parallelism: attention over a sequence whose tokens are spread over the processes of a group."""

from .attention import ring_attention
from .layout import ring_positions

__all__ = ["ring_attention", "ring_positions"]
