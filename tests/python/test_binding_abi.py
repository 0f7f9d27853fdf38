"""The native library meets PyTorch only through its stable C ABI, so one binary serves every version."""

import os
import shlex
import subprocess
from pathlib import Path

import torch

import tilewright as tw

ABI_HEADER = Path(__file__).parents[2] / "src" / "torch" / "abi.h"
LIBRARY = Path(tw.__file__).with_name("libtilewright_torch.so")

# With this target, PyTorch's headers declare only what version 2.10 has.
TORCH_HEADERS = """
#define TORCH_TARGET_VERSION ((2ULL << 56) | (10ULL << 48))
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/c/shim.h>
"""


def compile_after_torch(source):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    include = Path(torch.__file__).with_name("include")
    command = [*compiler, "-std=c++20", "-fsyntax-only", f"-I{include}", "-xc++", "-"]
    return subprocess.run(command, input=TORCH_HEADERS + source, capture_output=True, text=True)


def dynamic_symbols(which):
    """Maps each name to nm's letter for its kind."""
    listing = subprocess.check_output(["nm", "--dynamic", "--portability", which, LIBRARY], text=True)
    return dict(line.split()[:2] for line in listing.splitlines())


def test_declarations_agree_with_torchs_own():
    check_version = "static_assert(tilewright::binding::kAbiVersion == TORCH_TARGET_VERSION);"
    result = compile_after_torch(ABI_HEADER.read_text() + check_version)
    assert result.returncode == 0, result.stderr


def test_a_wrong_declaration_would_be_caught():
    result = compile_after_torch(ABI_HEADER.read_text().replace("int64_t* rank", "int32_t* rank"))
    assert result.returncode != 0
    assert "aoti_torch_get_dim" in result.stderr


def test_imports_only_what_the_oldest_stable_abi_has():
    # The C and C++ runtimes' symbols carry a version after "@", or are weak.
    imports = [name for name, kind in dynamic_symbols("--undefined-only").items() if kind == "U" and "@" not in name]
    assert "torch_library_impl" in imports
    assert [name for name in imports if not name.startswith(("aoti_torch_", "torch_"))] == []
    result = compile_after_torch("".join(f"static_assert(sizeof(&{name}));\n" for name in imports))
    assert result.returncode == 0, result.stderr


def test_exports_only_its_entry_point():
    assert list(dynamic_symbols("--defined-only")) == ["tilewright_register"]
