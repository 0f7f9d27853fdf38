"""The examples in the README and in docs/ run. A page's blocks run in order, and share their names."""

import contextlib
import functools
import os
import re
import subprocess
import textwrap
from pathlib import Path

import pytest
import torch
import transformers

import tilewright as tw
from moe_reference import layer
from test_transformers_quantized import fp8_checkpoint
from tilewright.dropin import fbgemm
from tiny_models import build, tokens

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks_of(page, language):
    """Each is preceded by empty lines, so that an error names its line in the page."""
    text = page.read_text()
    found = re.finditer(rf"^ *```{language}\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1]) for block in found]


def pages_with(language):
    return pytest.mark.parametrize("page", [x for x in PAGES if blocks_of(x, language)], ids=lambda page: page.stem)


@contextlib.contextmanager
def _one_process(patch):
    patch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{Path('meeting').absolute()}", rank=0, world_size=1)
    try:
        yield {}
    finally:
        torch.distributed.destroy_process_group()


@contextlib.contextmanager
def _context_parallelism(patch):
    with _one_process(patch):
        yield {
            "length": 20,
            "tokens": tokens(1, 20, "cpu"),
            "ids": torch.arange(20) // 8,
            "project": lambda own, positions: torch.randn(3, 1, 2, own.shape[1], 8),
        }


@contextlib.contextmanager
def _fbgemm(patch):
    wq, w_scale = fbgemm.quantize_fp8_per_row(torch.randn(32, 64))
    yield {"x": torch.randn(5, 64), "wq": wq, "w_scale": w_scale}


@contextlib.contextmanager
def _gpu(patch):
    try:
        with tw.gpu_compile_for("sm_90"):
            pass
    except RuntimeError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))
    yield {}


@contextlib.contextmanager
def _hub(patch):
    from hub.builds import build, write

    folder = write(Path("dist/flash-attn2"), build("torch-universal", {"__init__.py": b""}))
    patch.setenv("LOCAL_KERNELS", f"kernels-community/activation={folder}")
    yield {}


@contextlib.contextmanager
def _quantization(patch):
    ids, (x, w_up, w_down, weights) = layer("cpu", torch.float32, H=64, inner=32)
    weight, bias = torch.randn(16, 64), torch.randn(16)
    yield {"x": x, "weight": weight, "bias": bias, "w_up": w_up, "w_down": w_down, "ids": ids, "weights": weights}


@contextlib.contextmanager
def _quantized_models(patch):
    fp8_checkpoint(Path("fp8").absolute(), "llama", "fp8").save_pretrained("plain")
    auto = transformers.AutoModelForCausalLM
    other = tw.patch(auto.from_pretrained("plain", dtype=torch.bfloat16), quantize="int4")
    yield {"AutoModelForCausalLM": auto, "name": "plain", "other": other, "fp8_name": "fp8"}


@contextlib.contextmanager
def _transformers(patch):
    build("gpt2", "cpu").save_pretrained("openai-community/gpt2")
    # By default the cache takes most of the machine's memory.
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    kind = transformers.GPT2LMHeadModel
    patch.setattr(
        kind, "generate_batch", functools.partialmethod(kind.generate_batch, continuous_batching_config=sizes)
    )
    yield {
        "prompts": [[5, 6, 7], [8]],
        "GenerationConfig": transformers.GenerationConfig,
        "lengths": [3, 4],
        "input_ids": tokens(1, 7, "cpu"),
    }


# What a page's reader is taken to have, besides `torch` and `tw`.
SETTINGS = {
    "context-parallelism": _context_parallelism,
    "fbgemm": _fbgemm,
    "gpu": _gpu,
    "hub": _hub,
    "moe": _one_process,
    "quantization": _quantization,
    "quantized-models": _quantized_models,
    "transformers": _transformers,
}


@pages_with("python")
def test_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with SETTINGS.get(page.stem, lambda _: contextlib.nullcontext({}))(monkeypatch) as given:
        names = {"torch": torch, "tw": tw, **given}
        for block in blocks_of(page, "python"):
            exec(compile(block, page, "exec"), names)


_CPP_SETTING = """
#include <tilewright/tilewright.h>
namespace tw = tilewright;
// Only the shape of SYCL's queue, whose headers few machines have.
namespace sycl {
struct queue { int selector, properties; };
constexpr int gpu_selector_v = 0;
namespace property::queue { int in_order(); }
}
"""
_CPP_NAMES = {
    "cpp": "const float* q, const float* k, const float* v, float* out, const int32_t* ids, int64_t length",
    "rows": "tw::TensorView g, tw::TensorView u, tw::TensorView x, tw::TensorView weight, tw::TensorView out",
}


@pages_with("cpp")
def test_cpp_compiles(page):
    source = f"{_CPP_SETTING}void example({_CPP_NAMES.get(page.stem, '')}) {{\n{''.join(blocks_of(page, 'cpp'))}}}"
    command = [os.environ.get("CXX", "c++"), "-std=c++23", "-fsyntax-only", f"-I{ROOT / 'include'}", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_example_escapes_under_another_label(page):
    labels = re.findall(r"^ *```(\S*)", page.read_text(), re.MULTILINE)[::2]
    assert set(labels) <= {"python", "cpp", "cmake", "console", "diff", "sh", "text", "toml"}
