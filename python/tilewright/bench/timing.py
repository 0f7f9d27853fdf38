"""Times calls in alternation, within a budget."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass

from .devices import Device
from .rows import Call

MOST_SAMPLES = 50


@dataclass(frozen=True)
class Timing:
    seconds: float
    """The median time of one call."""
    samples: int


def time_calls(calls: Mapping[str, Call], device: Device, *, seconds: float, burst: int = 1) -> dict[str, Timing]:
    """Gives each call an equal part of `seconds`, and at least one sample. Warm the calls up first.

    The calls take turns, so that a change in the machine's speed reaches them all.
    """
    allowance = seconds / len(calls)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    spent = dict.fromkeys(calls, 0.0)
    while waiting := [name for name in calls if spent[name] < allowance and len(samples[name]) < MOST_SAMPLES]:
        # Whoever has used least goes next, which spreads a slow call's few samples among a fast call's many.
        name = min(waiting, key=spent.__getitem__)
        start = time.perf_counter()
        samples[name].append(_sample(calls[name], device, burst))
        spent[name] += time.perf_counter() - start
    return {name: Timing(statistics.median(samples[name]), len(samples[name])) for name in calls}


def _sample(call: Call, device: Device, burst: int) -> float:
    def repeat() -> None:
        for _ in range(burst):
            call()

    if burst == 1:
        device.evict()
    return device.time(repeat) / burst
