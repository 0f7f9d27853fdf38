"""What the original's tests and callers ask about the machine."""

import importlib
import platform
import random
import sys

import torch


class Platform:
    def seed_everything(self, seed: int) -> None:
        """Seeds Python, PyTorch and, if it is loaded, NumPy."""
        random.seed(seed)
        torch.manual_seed(seed)
        if "numpy" in sys.modules:
            importlib.import_module("numpy.random").seed(seed)

    def get_device_name(self, device_id: int = 0) -> str:
        return torch.cuda.get_device_name(device_id) if torch.cuda.is_available() else platform.machine()

    def is_cuda(self) -> bool:
        return torch.cuda.is_available() and torch.version.hip is None

    def is_rocm(self) -> bool:
        return torch.cuda.is_available() and torch.version.hip is not None

    def is_mps(self) -> bool:
        return torch.backends.mps.is_available()


current_platform = Platform()
