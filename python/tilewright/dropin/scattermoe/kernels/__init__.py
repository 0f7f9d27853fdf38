"""The steps of `parallel_linear`, one by one."""

from . import ops

__all__ = ["ops"]
