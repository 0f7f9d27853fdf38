"""Draw a mask in the terminal or as a PNG, and print its sparsity."""

import argparse
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch import Tensor

from .. import masks
from ..flex import create_block_mask, picture
from ..flex.create import as_mask
from ..flex.states import block_count, classify
from ..tracing import Mask

TERMINAL_CELLS = 32


def _documents(keys: int, *lengths: int) -> Mask:
    return masks.documents(torch.bucketize(torch.arange(keys), torch.tensor(lengths).cumsum(0), right=True))


class BuiltIn(NamedTuple):
    numbers: str
    eighths: tuple[int, ...]
    """The default numbers, in eighths of the keys."""
    make: Callable[..., Mask]
    """Takes the count of keys, then the numbers."""


BUILT_INS = {
    "causal": BuiltIn("", (), lambda keys: masks.causal),
    "sliding_window": BuiltIn(":SIZE", (2,), lambda keys, size: masks.sliding_window(size)),
    "window": BuiltIn(":LEFT,RIGHT", (2, 1), lambda keys, left, right: masks.window(left, right)),
    "documents": BuiltIn(":LENGTH,...", (1, 4, 3), _documents),
    "prefix": BuiltIn(":LENGTH", (2,), lambda keys, length: masks.prefix(length)),
    "padding": BuiltIn(":KEPT", (6,), lambda keys, kept: masks.padding(torch.arange(keys)[None] < kept)),
    "chunked": BuiltIn(":SIZE", (2,), lambda keys, size: masks.chunked(size)),
}
_CHOICES = ", ".join(name + (f"[{x.numbers}]" if x.numbers else "") for name, x in BUILT_INS.items())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("masks", nargs="+", metavar="MASK", help=f"FILE.py:FUNCTION, or {_CHOICES}; several intersect")
    parser.add_argument("--length", type=_positive, default=1024, help="queries (default: %(default)s)")
    parser.add_argument("--keys", type=_positive, help="keys (default: as many as queries)")
    parser.add_argument("--batch", type=_natural, default=0, help="the batch item to draw (default: 0)")
    parser.add_argument("--head", type=_natural, default=0, help="the head to draw (default: 0)")
    parser.add_argument("--block-size", type=_positive, default=128, help="for the sparsity (default: %(default)s)")
    parser.add_argument("--png", type=Path, metavar="FILE", help="write a picture instead of drawing in the terminal")


def run(arguments: argparse.Namespace) -> int:
    lengths, size = (arguments.length, arguments.keys or arguments.length), arguments.block_size
    cell = block_count(max(lengths), picture.SIDE if arguments.png else TERMINAL_CELLS)
    try:
        parts = [_find(name, lengths[1]) for name in arguments.masks]

        def chosen(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Any:
            return masks.all_of(*parts)(b + arguments.batch, h + arguments.head, i, j)

        blocks = create_block_mask(chosen, 1, 1, *lengths, "cpu", size)
        cells = classify(chosen, 1, 1, lengths, (cell, cell), "cpu")[0, 0]
        if arguments.png:
            arguments.png.write_bytes(picture.png(cells))
    except argparse.ArgumentError:
        raise
    except Exception as error:  # the user's file may raise anything
        raise argparse.ArgumentError(None, f"{type(error).__name__}: {error}") from error

    print(f"wrote {arguments.png}" if arguments.png else picture.text(cells, Console().options.ascii_only))
    print(f"{lengths[0]} queries down, {lengths[1]} keys across, {cell} x {cell} per cell")
    total, partial = blocks.kv_indices.numel(), int(blocks.kv_num_blocks.sum())
    listed = int(blocks.to_dense().sum())
    counts = f"{total - listed} hidden, {partial} partial, {listed - partial} full"
    print(f"sparsity {blocks.sparsity():.1f}% in blocks of {size} x {size}: {counts}")
    return 0


def _find(text: str, keys: int) -> Callable[..., Any]:
    name, _, numbers = text.partition(":")
    if built_in := BUILT_INS.get(name.replace("-", "_")):
        try:
            defaults = [block_count(keys * n, 8) for n in built_in.eighths]
            return built_in.make(keys, *(map(_natural, numbers.split(",")) if numbers else defaults))
        except (TypeError, ValueError, argparse.ArgumentTypeError) as error:
            raise argparse.ArgumentError(None, f"write {name}{built_in.numbers}, not {text}") from error
    file, _, function = text.rpartition(":")
    if not file:
        raise argparse.ArgumentError(None, f"{text} is neither FILE.py:FUNCTION nor one of {_CHOICES}")
    path = Path(file).expanduser()
    sys.path.insert(0, str(path.resolve().parent))  # as for a script, so that it can import its neighbours
    found = runpy.run_path(str(path)).get(function)
    if not callable(found):
        raise argparse.ArgumentError(None, f"{file} defines no function named {function!r}")
    return as_mask(function, found)


def _natural(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {text}")
    return int(text)


def _positive(text: str) -> int:
    if _natural(text) == 0:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
