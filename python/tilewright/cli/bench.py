"""Time Tilewright against PyTorch's best on this machine, and check that they agree."""

import argparse
import json
import math
import os
from pathlib import Path

from rich.console import Console

from ..bench import DEVICES, best_device, chart, report, run_rows, select_rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", metavar="WORD", help="run only the rows whose names contain every WORD")
    parser.add_argument("--full", action="store_true", help="add odd shapes, transposed layouts and the slow peers")
    parser.add_argument("--device", choices=list(DEVICES), help="default: the best that Tilewright supports here")
    parser.add_argument("--seconds", type=_duration, default=2.5, help="timing budget per row (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--plot",
        nargs="?",
        const="bench.svg",
        type=_chart_file,
        metavar="FILE.svg",
        help="also draw a chart (default: %(const)s)",
    )
    parser.add_argument("--list", action="store_true", help="print the rows' names and run nothing")


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if a row raises or disagrees with PyTorch. A missed speed target is reported but is no failure."""
    device = DEVICES[arguments.device] if arguments.device else best_device()
    rows = select_rows(device, arguments.words, full=arguments.full)
    if not rows:
        hint = "--list" if arguments.full else "--list, and --full for more rows"
        raise argparse.ArgumentError(None, f"no row's name contains {' and '.join(arguments.words)}; see {hint}")
    if arguments.list:
        names = [row.name for row in rows]
        print(json.dumps(names) if arguments.json else "\n".join(names))
        return 0
    if not device.is_available():
        raise argparse.ArgumentError(None, f"PyTorch finds no {device.name} device here")

    progress = Console(stderr=True, markup=False, highlight=False, style="dim")
    outcome = run_rows(rows, device, seconds=arguments.seconds, full=arguments.full, announce=progress.print)
    if arguments.json:
        print(json.dumps(report.as_json(device, outcome), indent=2))
    else:
        report.print_table(device, outcome)
    if arguments.plot:
        chart.draw(device, outcome.results, arguments.plot)
        progress.print(f"wrote {arguments.plot}")
    return 0 if outcome.passed else 1


def _chart_file(text: str) -> Path:
    """Checked before the run, which takes minutes."""
    path = Path(text)
    if path.suffix.lower() != ".svg":
        raise argparse.ArgumentTypeError(f"must name an .svg file, not {text}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return path


def _duration(text: str) -> float:
    seconds = float(text)
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, not {text}")
    return seconds
