"""These tests need the `test` extra. Without it they are skipped, but in CI they fail."""

import os

import pytest

if not os.environ.get("CI"):
    for _module in ("elftools", "github", "huggingface_hub", "kernels", "tomli"):
        pytest.importorskip(_module)
