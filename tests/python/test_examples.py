"""The Python examples run, and pass their own checks."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from processes import environment

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("tokens", [96, pytest.param(1024, marks=pytest.mark.full)])
def test_patched_gpt2_matches_stock_attention(tokens, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["patch_model.py", f"--tokens={tokens}", "--new-tokens=8", "--repeats=1"])
    status = runpy.run_path(str(EXAMPLES / "patch_model.py"))["main"]()
    output = capsys.readouterr().out
    assert status == 0, output
    assert output.count("  match: ") == 3


def losses_under_torchrun(processes):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={processes}", EXAMPLES / "train_parallel.py", "--tokens=50", "--steps=30"]
    output = subprocess.check_output(command, env=environment(), text=True, timeout=300)
    return [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step ")]


def test_parallel_training_learns():
    first, *_, last = losses_under_torchrun(2)
    assert last < first / 10


@pytest.mark.full
def test_parallel_training_does_not_depend_on_the_number_of_processes():
    assert losses_under_torchrun(4) == pytest.approx(losses_under_torchrun(1), abs=1e-3)
