"""What an operation family tells the benchmark: its rows, their calls and their targets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

Call = Callable[[], Sequence[torch.Tensor]]
"""One call as a user makes it. It returns the tensors to compare."""

READ = "read"
"""The limit on reading memory. Work that it bounds is counted in bytes."""


@dataclass(frozen=True)
class Case:
    """A row's calls, bound to their inputs."""

    ours: Call
    peers: Mapping[str, Call] = field(default_factory=dict)
    """PyTorch's ways to the same result. Each is timed and compared with ours."""
    baseline: Call | None = None
    """Another call of ours, for a target that is stated against one."""
    expected: Call | None = None
    """An untimed reference, for a row that may have no peer."""
    work: float | None = None
    """Floating-point operations, or bytes read, in one call."""
    limit: str | None = None
    """The device's limit that bounds the rate of that work."""
    burst: int = 1
    """Calls per sample. Above 1 the case measures overhead, with warm caches."""


@dataclass(frozen=True)
class Target:
    """A row meets its target when it meets every part that is set."""

    speedup: float | None = None
    over: str = ""
    """`speedup` is over the fastest peer whose name starts with this."""
    share_of_limit: float | None = None
    share_of_baseline: float | None = None
    seconds_over_baseline: float | None = None
    seconds: float | None = None
    less_memory: bool = False
    """A lower peak than every peer's."""


@dataclass(frozen=True)
class Setting:
    """How a row is to be built."""

    device: torch.device
    compiled_peers: bool = False
    """Include the peers that first spend many seconds compiling."""
    shrink: int = 1
    """For a quick trial of the peers: divides the work by the square of this."""


@dataclass(frozen=True)
class Row:
    name: str
    """Words to filter by, of which the first is the operation family."""
    shape: str
    build: Callable[[Setting], Case]
    target: Target
    baseline_name: str | None = None
    full_only: bool = False
