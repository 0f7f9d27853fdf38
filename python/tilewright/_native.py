"""Loads the native library and names its operators."""

import ctypes
import os
import re
from pathlib import Path

import torch

LIBRARY = Path(__file__).with_name("libtilewright_torch.so")
# This package's name inside a Hub kernel.
EMBEDDED_AS = "_tilewright"
# Copies of this package under other names must not share operators. A Hub kernel's are named by its id.
NAMESPACE = re.sub(r"\W", "_", __name__.rpartition(".")[0].removesuffix(f".{EMBEDDED_AS}"))

# TILEWRIGHT_LIBRARY names another build, such as the one with the emulators. Copies under other names ignore it.
_library = ctypes.CDLL(os.environ.get(f"{NAMESPACE.upper()}_LIBRARY") or str(LIBRARY))
if _library.tilewright_register(NAMESPACE.encode()) != 0:
    raise ImportError(f"tilewright: could not define the operators of torch.ops.{NAMESPACE}")

ops = getattr(torch.ops, NAMESPACE)

# Bits of the attention operators' `flags`.
RETURN_LSE = 1
RETURN_MAX = 2
BATCH_INVARIANT = 4
DETERMINISTIC = 8
RETURN_RESIDUAL = 16
NAMES_IEEE = 32
NAMES_TF32 = 64
FRAMEWORK_TF32 = 128
