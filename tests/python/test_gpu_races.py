"""No kernel has two threads touch the same bytes unordered. The emulator raises if one does."""

import pytest

import every_gpu_kernel
from conftest import EMULATED
from tilewright._native import ops

QUICK = {("sm_90", "decoding"), ("sm_90", "rows"), ("gfx942", "decoding")}


@pytest.mark.parametrize(
    ("architecture", "family"),
    [
        pytest.param(architecture, family, marks=() if (architecture, family) in QUICK else pytest.mark.full)
        for architecture in EMULATED
        for family in every_gpu_kernel.FAMILIES
    ],
)
def test_no_races(monkeypatch, architecture, family):
    monkeypatch.setattr(every_gpu_kernel, "DEVICE", "cpu")
    ops.gpu_emulate(f"watched:{architecture}")
    try:
        every_gpu_kernel.FAMILIES[family]()
    finally:
        ops.gpu_emulate("")
