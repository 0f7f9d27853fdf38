"""`tilewright check`."""

import math

import pytest
import torch

from tilewright.cli import main
from tilewright.conformance import CASES, calls


def test_every_case_passes(device, capsys):
    status = main(["check", f"--device={device}"])
    report = capsys.readouterr().out
    assert status == 0, report
    assert f"{len(CASES)} of {len(CASES)} cases pass" in report
    assert torch.__version__ in report


def _spoil_a_row(factor):
    def spoil(out):
        factors = torch.ones_like(out)
        factors[0, 1, 0] = factor
        return out * factors

    return spoil


def _spoil_gradients(out):
    out.register_hook(lambda grad: grad * 1.001)
    return out


@pytest.mark.parametrize(
    ("spoil", "culprit"),
    [
        (_spoil_a_row(0), "out"),
        (_spoil_a_row(math.nan), "out nan%"),
        (lambda out: out.half().float(), "out"),
        (_spoil_gradients, "dq"),
    ],
)
def test_a_wrong_result_fails(spoil, culprit, monkeypatch, capsys):
    def spoilt(*arguments, attention=calls.attention, **options):
        out, lse = attention(*arguments, **options)
        return spoil(out), lse

    monkeypatch.setattr(calls, "attention", spoilt)
    assert main(["check", "fp32", "--device=cpu"]) == 1
    assert f"FAILED  {culprit}" in capsys.readouterr().out


def test_an_exception_is_reported_and_the_run_goes_on(monkeypatch, capsys):
    def broken(*arguments, **options):
        raise RuntimeError("the compiler's log")

    monkeypatch.setattr(calls, "append_cache", broken)
    assert main(["check", "decoding", "--device=cpu"]) == 1
    report = capsys.readouterr().out
    assert report.count("RuntimeError: the compiler's log") == 2
    assert "1 of 3 cases pass" in report


@pytest.mark.parametrize(
    ("arguments", "message"), [(["nonsense"], "no case's name"), (["--device=cuda:99"], "--device must be one of cpu")]
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments])
    assert message in capsys.readouterr().err
