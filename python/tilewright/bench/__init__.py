"""The benchmark behind `tilewright bench`. Each operation family is a module whose `ROWS` maps a device to rows."""

from collections.abc import Sequence

from . import attention, block_masks, chart, decoding, dropins, experts, linear, models, report, row_kernels
from .devices import DEVICES, Device, best_device
from .rows import Row
from .runner import run_rows

__all__ = ["DEVICES", "best_device", "chart", "report", "run_rows", "select_rows"]

FAMILIES = (attention, decoding, block_masks, dropins, row_kernels, experts, linear, models)


def select_rows(device: Device, words: Sequence[str], *, full: bool) -> list[Row]:
    """The device's rows whose names contain every one of `words`."""
    rows = (row for family in FAMILIES for row in family.ROWS.get(device.name, ()))
    return [row for row in rows if (full or not row.full_only) and all(word in row.name for word in words)]
