"""Presents results as a table or as JSON."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from .devices import Device
from .rows import READ
from .runner import Result, Run

PIPED_WIDTH = 200


def as_json(device: Device, run: Run) -> dict[str, Any]:
    return {
        "device": device.name,
        "hardware": device.describe(),
        "torch": torch.__version__,
        "limits": _limits(run.results),
        "errors": run.errors,
        "rows": [
            {
                "name": result.row.name,
                "shape": result.row.shape,
                "agrees": result.agrees,
                "seconds": result.seconds,
                "samples": result.samples,
                "flops_per_second": None if result.limit_kind == READ else result.rate,
                "bytes_per_second": result.rate if result.limit_kind == READ else None,
                "share_of_limit": result.share_of_limit,
                "best_peer": result.best_peer,
                "speedup": result.speedup(),
                "peer_seconds": result.peer_seconds,
                "skipped_peers": result.skipped_peers,
                "peer_errors": result.peer_errors,
                "baseline_seconds": result.baseline_seconds,
                "targets": [dataclasses.asdict(verdict) for verdict in result.verdicts()],
            }
            for result in run.results
        ],
    }


def print_table(device: Device, run: Run) -> None:
    results, prefix = run.results, "G" if device.name == "cpu" else "T"
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    figures = (Column(name, justify="right", no_wrap=True) for name in ("time", f"{prefix}FLOP/s", "limit", "ratio"))
    table = Table("row", *figures, "against", "target", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading, group in itertools.groupby(results, _heading):
        table.add_row(Text(heading, style="bold"))
        for result in group:
            label = " ".join(word for word in result.row.name.split() if word not in heading.split())
            table.add_row(f" {label}", *_cells(result, prefix))

    limits = "".join(
        f"; {kind} limit {_rate(rate, kind, prefix, f' {prefix}FLOP/s')}" for kind, rate in _limits(results).items()
    )
    console.print(f"{device.describe()}; PyTorch {torch.__version__}{limits}")
    console.print(table)
    for peer in sorted({name for result in results for name in result.skipped_peers}):
        count = sum(peer in result.skipped_peers for result in results)
        console.print(f"{peer} was far slower in a small trial and was left out of {count} row(s); --full runs it.")
    for peer, error in sorted({pair for result in results for pair in result.peer_errors.items()}):
        count = sum(result.peer_errors.get(peer) == error for result in results)
        console.print(f"{peer} could not run {count} row(s): {error}")
    for name, error in run.errors.items():
        console.print(f"FAILED {name}: {error}", style="bold red")
    verdicts = [verdict for result in results for verdict in result.verdicts()]
    agreeing, met = sum(result.agrees for result in results), sum(verdict.met for verdict in verdicts)
    rows = len(results) + len(run.errors)
    console.print(f"{agreeing} of {rows} rows agree with PyTorch; {met} of {len(verdicts)} targets are met.")


def _heading(result: Result) -> str:
    return f"{result.row.name.split()[0]} {result.row.shape}"


def _cells(result: Result, prefix: str) -> list[str | Text]:
    share, speedup, rival = result.share_of_limit, result.speedup(), result.best_peer
    if rival is None and result.baseline_seconds:
        speedup, rival = result.baseline_seconds / result.seconds, f"our {result.row.baseline_name}"
    verdicts = [
        Text(f"met {verdict.target}", "green") if verdict.met else Text(f"missed {verdict.target}", "yellow")
        for verdict in result.verdicts()
    ]
    return [
        _duration(result.seconds),
        _rate(result.rate, result.limit_kind, prefix) if result.rate else "",
        f"{share:.0%}" if share else "",
        f"{speedup:.2f}x" if speedup else "",
        rival or "",
        Text("\n").join(verdicts) if result.agrees else Text("DISAGREES with PyTorch", "bold red"),
    ]


def _limits(results: Sequence[Result]) -> dict[str, float]:
    return {result.limit_kind: result.limit for result in results if result.limit_kind and result.limit}


def _rate(rate: float, kind: str | None, prefix: str, flop_unit: str = "") -> str:
    scaled = rate / {"G": 1e9, "T": 1e12}[prefix]
    return f"{scaled:.3g} {prefix}B/s" if kind == READ else f"{scaled:.0f}{flop_unit}"


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
