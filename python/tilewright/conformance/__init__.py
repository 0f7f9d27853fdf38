"""The run behind `tilewright check`: kernels on one device against their definitions in fp64."""

from . import cases
from .cases import Case
from .judge import Outcome, judge
from .row_cases import ROW_CASES, RowCase

__all__ = ["CASES", "Case", "Outcome", "judge"]

CASES: tuple[Case | RowCase, ...] = (*cases.CASES, *ROW_CASES)
