"""Runs rows and judges them against their targets."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from .agreement import agree
from .devices import Device
from .rows import Row, Setting
from .timing import time_calls

TRIAL_SHRINK = 8
TRIAL_SECONDS = 0.15
HOPELESS_SLOWDOWN = 2


@dataclass(frozen=True)
class Verdict:
    """One part of a target."""

    target: str
    measured: str
    met: bool


@dataclass(frozen=True)
class Result:
    row: Row
    seconds: float
    samples: int
    peer_seconds: Mapping[str, float]
    skipped_peers: Sequence[str]
    baseline_seconds: float | None
    agrees: bool
    rate: float | None
    limit_kind: str | None
    limit: float | None = None
    peer_errors: Mapping[str, str] = dataclasses.field(default_factory=dict)
    share_of_memory: float | None = None
    """Our peak over the lowest peer's, if the target asks."""

    @property
    def best_peer(self) -> str | None:
        return min(self.peer_seconds, key=self.peer_seconds.__getitem__, default=None)

    @property
    def share_of_limit(self) -> float | None:
        return self.rate / self.limit if self.rate and self.limit else None

    def speedup(self, over: str = "") -> float | None:
        """Over the fastest peer whose name starts with `over`."""
        times = [seconds for name, seconds in self.peer_seconds.items() if name.startswith(over)]
        return min(times) / self.seconds if times else None

    def verdicts(self) -> list[Verdict]:
        target, found = self.row.target, []
        if target.speedup and (speedup := self.speedup(target.over)):
            wanted = f"{target.speedup:g}x {target.over}".strip()
            found.append(Verdict(wanted, f"{speedup:.2f}x", speedup >= target.speedup))
        if target.share_of_limit and (share := self.share_of_limit):
            found.append(
                Verdict(f"{target.share_of_limit:.0%} of limit", f"{share:.0%}", share >= target.share_of_limit)
            )
        if target.share_of_baseline and self.baseline_seconds:
            share = self.baseline_seconds / self.seconds
            wanted = f"{target.share_of_baseline:.0%} of {self.row.baseline_name}"
            found.append(Verdict(wanted, f"{share:.0%}", share >= target.share_of_baseline))
        if target.seconds_over_baseline and self.baseline_seconds:
            extra = self.seconds - self.baseline_seconds
            factor, unit = (1e3, "ms") if target.seconds_over_baseline >= 1e-3 else (1e6, "us")
            wanted = f"{self.row.baseline_name} +{target.seconds_over_baseline * factor:g} {unit}"
            found.append(Verdict(wanted, f"{extra * factor:+.1f} {unit}", extra <= target.seconds_over_baseline))
        if target.seconds:
            found.append(Verdict(f"{target.seconds:g} s", f"{self.seconds:.2f} s", self.seconds <= target.seconds))
        if self.share_of_memory is not None:
            found.append(Verdict("less memory", f"{self.share_of_memory:.0%}", self.share_of_memory < 1))
        return found


@dataclass(frozen=True)
class Run:
    results: Sequence[Result]
    errors: Mapping[str, str]
    """By name, the rows that raised one."""

    @property
    def passed(self) -> bool:
        return not self.errors and all(result.agrees for result in self.results)


def run_rows(
    rows: Sequence[Row], device: Device, *, seconds: float, full: bool, announce: Callable[[str], None]
) -> Run:
    """Runs each row for about `seconds`. With `full`, no peer is left out for being slow to compile or to run."""
    setting = Setting(torch.device(device.name), compiled_peers=full)
    limits: dict[str | None, float] = {}
    results, errors = [], {}
    for number, row in enumerate(rows, 1):
        announce(f"[{number}/{len(rows)}] {row.name}")
        try:
            torch.manual_seed(0)
            skipped_peers = [] if full or device.name != "cpu" else _hopeless_peers(row, device, setting, seconds)
            result = _run_row(row, device, setting, seconds, skipped_peers)
            for kind in dict.fromkeys(filter(None, (*device.limit_kinds, result.limit_kind))):
                # Other load can only lower a reading, so the limit is the best of the whole run.
                limits[kind] = max(limits.get(kind, 0.0), device.limit(kind), device.limit(kind))
            results.append(result)
        except Exception as error:
            errors[row.name] = f"{type(error).__name__}: {error}"
    return Run([dataclasses.replace(result, limit=limits.get(result.limit_kind)) for result in results], errors)


def _hopeless_peers(row: Row, device: Device, setting: Setting, seconds: float) -> list[str]:
    """The peers that are far behind the best on a small problem, and would overrun the budget on the real one."""
    peers = row.build(dataclasses.replace(setting, shrink=TRIAL_SHRINK)).peers
    if len(peers) < 2:
        return []
    for call in peers.values():
        call()
    times = {name: timing.seconds for name, timing in time_calls(peers, device, seconds=TRIAL_SECONDS).items()}
    threshold = max(HOPELESS_SLOWDOWN * min(times.values()), seconds / TRIAL_SHRINK**2)
    return [name for name, time in times.items() if time > threshold]


def _run_row(row: Row, device: Device, setting: Setting, seconds: float, skipped_peers: Sequence[str]) -> Result:
    case = row.build(setting)
    outputs = case.ours()
    agreements = [agree(outputs, case.expected())] if case.expected else []
    calls, peer_errors = {"ours": case.ours}, {}
    for name, call in case.peers.items():
        if name in skipped_peers:
            continue
        try:
            agreements.append(agree(outputs, call()))
            calls[name] = call
        except RuntimeError as error:
            # Not every card and build has each of PyTorch's kernels.
            peer_errors[name] = str(error).strip().partition("\n")[0]
    share_of_memory = None
    if row.target.less_memory and len(calls) > 1:
        own_peak, *peer_peaks = map(device.peak_bytes, calls.values())
        share_of_memory = own_peak / min(peer_peaks)
    if case.baseline:
        case.baseline()
        calls["baseline"] = case.baseline
    peers = time_calls(calls, device, seconds=seconds, burst=case.burst)
    ours, baseline = peers.pop("ours"), peers.pop("baseline", None)
    return Result(
        row=row,
        seconds=ours.seconds,
        samples=ours.samples,
        peer_seconds={name: peer.seconds for name, peer in peers.items()},
        skipped_peers=skipped_peers,
        baseline_seconds=baseline.seconds if baseline else None,
        agrees=bool(agreements) and all(agreements),
        rate=case.work / ours.seconds if case.work else None,
        limit_kind=case.limit,
        peer_errors=peer_errors,
        share_of_memory=share_of_memory,
    )
