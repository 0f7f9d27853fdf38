import json
import os
import runpy
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import close_session, constants

from tilewright.bot import follow
from tilewright.cli import main

from .bot_support import FILES
from .github_stand_in import GitHub
from .hub_stand_in import Hub


def set_hub_environment(monkeypatch, **variables):
    """Sets environment variables, and recomputes the constants that `huggingface_hub` derived from them at import."""
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    for name, value in runpy.run_path(constants.__file__).items():
        if name.isupper():
            monkeypatch.setattr(constants, name, value, raising=False)


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path):
    """No test sees the user's settings, tokens, cache or proxies, and without the `hub` fixture the Hub is offline."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "GITHUB_")) or "KERNELS" in name or name == "TRANSFORMERS_OFFLINE":
            monkeypatch.delenv(name)
    set_hub_environment(
        monkeypatch,
        no_proxy="*",
        KERNELS_CACHE=tmp_path / "cache",
        HF_HOME=tmp_path / "huggingface",
        HF_TOKEN="hf_writer",
        HF_HUB_OFFLINE=1,
        HF_HUB_DISABLE_TELEMETRY=1,
        HF_HUB_DISABLE_XET=1,
        HF_HUB_DISABLE_PROGRESS_BARS=1,
    )


@pytest.fixture
def hub(monkeypatch):
    with Hub() as server:
        set_hub_environment(monkeypatch, HF_ENDPOINT=server.url, HF_HUB_OFFLINE=0)
        yield server
        close_session()


@pytest.fixture
def go_offline(monkeypatch):
    return lambda offline=True: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)


@pytest.fixture
def torch_built_for(monkeypatch):
    """Sets `torch.version`, with no card present."""

    def pretend(**versions):
        for name in ("cuda", "hip", "rocm", "xpu"):
            monkeypatch.setattr(torch.version, name, versions.get(name), raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    return pretend


@pytest.fixture
def imports(monkeypatch, torch_built_for):
    """The builds of `builds.py` whose code has run, on a PyTorch for the CPU."""
    torch_built_for()
    monkeypatch.setattr(sys, "kernel_imports", [], raising=False)
    return sys.kernel_imports


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each sleep, none of which is slept."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


@pytest.fixture
def github(monkeypatch):
    with GitHub(FILES) as server:
        monkeypatch.setenv("GITHUB_API_URL", server.url)
        monkeypatch.setenv("GITHUB_TOKEN", "stand-in")
        yield server


@pytest.fixture
def bot(github, waits, tmp_path, monkeypatch):
    """Runs the bot on an event. Each of its pauses runs the next of `steps`, and after those every build passes."""

    def run(event, *options, steps=()):
        steps = list(steps)
        clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)

        def sleep(seconds):
            clock.now += seconds
            steps.pop(0)() if steps else github.finish("success")

        clock.sleep = sleep
        monkeypatch.setattr(follow, "time", clock)
        (tmp_path / "event.json").write_text(json.dumps(event))
        monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event.json"))
        return main(["bot", *options])

    return run
