"""Loads kernels from a folder or from the Hugging Face Hub, and explains which build suits a system."""

import importlib
from typing import TYPE_CHECKING, Any

from .folder import get_local_kernel
from .integrity import IntegrityError
from .variants import Decision, System, resolve

if TYPE_CHECKING:
    from .lockfile import lock
    from .remote import get_kernel, get_kernel_variants, has_kernel

__all__ = [
    "Decision",
    "IntegrityError",
    "System",
    "get_kernel",
    "get_kernel_variants",
    "get_local_kernel",
    "has_kernel",
    "lock",
    "resolve",
]


def __getattr__(name: str) -> Any:
    """Only what reaches the Hub needs `huggingface_hub`."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(".lockfile" if name == "lock" else ".remote", __name__), name)
    except ModuleNotFoundError as error:
        error.msg += ". Run: pip install 'tilewright[hub]'"
        raise
