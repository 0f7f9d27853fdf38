"""What the benchmark needs from each kind of device."""

import functools
import itertools
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch

from .._native import ops
from .rows import READ


class Device(Protocol):
    name: str
    limit_kinds: tuple[str, ...]

    def is_available(self) -> bool: ...

    def describe(self) -> str: ...

    def limit(self, kind: str) -> float:
        """Measures the most FLOP/s that the device reaches in arithmetic of this kind, or bytes/s for READ."""

    def evict(self) -> None:
        """Pushes the previous call's inputs out of the caches."""

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device takes over `work`."""

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """The most that `work` holds at once from PyTorch's allocator, its results included."""


class Cpu:
    name = "cpu"
    limit_kinds: tuple[str, ...] = ("bf16", "fp32")

    def is_available(self) -> bool:
        return True

    def describe(self) -> str:
        cpuinfo = Path("/proc/cpuinfo")
        model = re.search(r"^model name\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE)
        facts = dict(line.split(": ", 1) for line in ops.cpu_info().splitlines())
        return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads, {facts['isa']}"

    def limit(self, kind: str) -> float:
        if kind != READ:
            return float(ops.cpu_peak(kind))
        data = self._read_in_full
        return max(data.nbytes / self.time(data.sum), float(ops.cpu_read_rate(data)))

    def evict(self) -> None:
        self._larger_than_cache.sum()

    def time(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def peak_bytes(self, work: Callable[[], object]) -> int:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            work()
        assert profile.kineto_results is not None
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate((event.nbytes() for event in events), initial=0))

    @functools.cached_property
    def _larger_than_cache(self) -> torch.Tensor:
        return torch.ones(64 << 20)

    @functools.cached_property
    def _read_in_full(self) -> torch.Tensor:
        return torch.ones(128 << 20)


class Cuda:
    """PyTorch's name for AMD's GPUs too."""

    name = "cuda"
    limit_kinds: tuple[str, ...] = ("bf16",)

    def is_available(self) -> bool:
        return torch.cuda.is_available()

    def describe(self) -> str:
        return torch.cuda.get_device_name()

    def limit(self, kind: str) -> float:
        if kind == READ:
            data = self._larger_than_cache
            source, target = data.chunk(2)
            return data.nbytes / min(self._typical_time(data.sum), self._typical_time(lambda: target.copy_(source)))
        size = 8192
        left, right = torch.randn(2, size, size, dtype=torch.bfloat16, device=self.name)
        return 2 * size**3 / self._typical_time(lambda: left @ right.T)

    def evict(self) -> None:
        # Nobody waits for this, so the host queues the next call meanwhile, as it does in a model.
        self._larger_than_cache.sum()

    def time(self, work: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def peak_bytes(self, work: Callable[[], object]) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def _typical_time(self, work: Callable[[], object]) -> float:
        times = []
        for _ in range(5):
            self.evict()
            times.append(self.time(work))
        return statistics.median(times)

    @functools.cached_property
    def _larger_than_cache(self) -> torch.Tensor:
        return torch.rand(256 << 20, device=self.name)


DEVICES: dict[str, Device] = {"cuda": Cuda(), "cpu": Cpu()}
"""The supported devices, best first."""


def best_device() -> Device:
    return next(device for device in DEVICES.values() if device.is_available())
