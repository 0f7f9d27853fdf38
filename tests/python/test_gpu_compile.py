"""The vendors' compilers build the attention kernels for every family of cards, which needs no card."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import processes
import tilewright as tw
from tilewright._native import ops

pytestmark = pytest.mark.skipif(not hasattr(ops, "gpu_emulate"), reason="needs a build with the tests")

NVIDIA = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"]
AMD = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
IN_CI = os.environ.get("CI") == "true"
ALWAYS_COMPILED = NVIDIA + AMD if IN_CI else ["sm_80", "sm_90", "sm_120", "gfx942", "gfx1100"]
PORTABLE_KERNELS = ["attention_forward", "attention_query_gradient", "attention_key_gradients"]

# The bytes per thread that kernels may spill; by default, none.
# At head size 128 these two take every register. NVRTC 12.8 and 13.0 fit them, and 13.2 spills up to three words.
IS_NEWER_NVRTC = torch.version.cuda is not None and tuple(map(int, torch.version.cuda.split("."))) > (13, 0)
WIDE_NVIDIA_SPILLS = {"attention_forward": 16, "attention_key_gradients": 16} if IS_NEWER_NVRTC else {}
# At head size 64, tiles of 128 queries take every register: NVRTC 13.0 spills 28 bytes, and 13.2 spills 104.
HOPPER_SPILLS = {64: {"hopper_key_gradients": 128}, 128: {}}


def _cases(architectures, variants, quick):
    return [
        pytest.param(name, variant, marks=() if (name, variant) in quick else pytest.mark.full)
        for name in architectures
        for variant in variants
    ]


@pytest.fixture(autouse=True)
def _portable_kernels(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_GPU", "portable")


def _lacks(tool):
    (pytest.fail if IN_CI else pytest.skip)(tool)


@contextlib.contextmanager
def _compiling_for(architecture):
    """Yields a dict, which receives the compiler's report on each kernel that the block launches."""
    if architecture in AMD and not shutil.which("llvm-objdump-22"):
        _lacks("llvm-objdump-22 is not installed")
    try:
        ops.gpu_emulate(f"compile:{architecture}")
    except RuntimeError as error:
        _lacks(str(error))
    reports = {}
    try:
        yield reports
    finally:
        ops.gpu_emulate("")
        for line in ops.gpu_reports().splitlines():
            fields = dict(field.split("=") for field in line.split())
            reports[fields["entry"].removeprefix("tilewright_")] = fields


def _train(dtype, head_size, **options):
    inputs = [torch.zeros(1, 2, 1024, head_size, dtype=dtype, requires_grad=True) for _ in range(3)]
    out = tw.attention(*inputs, mask=tw.masks.causal, **options)
    out.backward(torch.zeros_like(out))


def _check_quality(reports, instructions, budgets):
    """`instructions` says how the matrix instructions of each kernel that must have some begin."""
    for entry, start in instructions.items():
        assert reports[entry]["matrix"].startswith(start), reports[entry]
    for entry, report in reports.items():
        assert report["serialised"] == "0", report
        # An array that is indexed at run time lands on the stack without counting as a spill.
        assert max(int(report["spill_bytes"]), int(report["stack_bytes"])) <= budgets.get(entry, 0), report


def _portable_instruction(architecture):
    return "mma.sync." if architecture in NVIDIA else "v_wmma_" if architecture.startswith("gfx1") else "v_mfma_"


@pytest.mark.parametrize(
    ("architecture", "head_size"), _cases(NVIDIA + AMD, [64, 128], quick=[(name, 128) for name in ALWAYS_COMPILED])
)
def test_causal_training(architecture, head_size):
    with _compiling_for(architecture) as reports:
        _train(torch.bfloat16, head_size)
    instructions = dict.fromkeys(PORTABLE_KERNELS, _portable_instruction(architecture))
    _check_quality(reports, instructions, WIDE_NVIDIA_SPILLS if head_size == 128 and architecture in NVIDIA else {})


@pytest.mark.full
@pytest.mark.parametrize("architecture", NVIDIA + AMD)
def test_heads_of_256_spill_nothing(architecture):
    with _compiling_for(architecture) as reports:
        _train(torch.bfloat16, 256)
    _check_quality(reports, dict.fromkeys(PORTABLE_KERNELS, _portable_instruction(architecture)), {})


@pytest.mark.parametrize("head_size", [64, 128])
def test_causal_training_with_the_hopper_kernels(monkeypatch, head_size):
    monkeypatch.setenv("TILEWRIGHT_GPU", "hopper")
    with _compiling_for("sm_90") as reports:
        _train(torch.bfloat16, head_size)
    instructions = dict.fromkeys(["hopper_attention_forward", "hopper_key_gradients"], "wgmma.")
    _check_quality(reports, instructions, HOPPER_SPILLS[head_size])


@pytest.mark.full
@pytest.mark.parametrize("case", ["plain", "learning", "unaligned gradient", "unaligned output"])
def test_explain_agrees_with_the_launches(monkeypatch, case):
    monkeypatch.setenv("TILEWRIGHT_GPU", "hopper")
    q, k, v = [torch.zeros(1, 2, 256, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    v = v[..., :60] if case == "unaligned output" else v
    bias = torch.zeros(256, requires_grad=case == "learning")
    score = lambda x, b, h, i, j: x + bias[j]  # noqa: E731
    with _compiling_for("sm_90") as reports:
        facts = tw.explain(q, k, v, score=score)
        out = tw.attention(q, k, v, score=score)
        out.backward(out.new_zeros(out.numel() + 1)[int(case == "unaligned gradient") :][: out.numel()].view(out.shape))
    assert facts["kernel"].startswith("gpu hopper") == ("hopper_attention_forward" in reports)
    usually, _, otherwise = facts["backward kernel"].partition(" (")
    said = otherwise if case == "unaligned gradient" else usually
    assert ("hopper" in said) == ("hopper_key_gradients" in reports)
    assert ("portable" in said) == ("attention_query_gradient" in reports)


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "head_size"), [(torch.bfloat16, 256), (torch.float32, 64), (torch.float32, 128)])
def test_hoppers_other_kernels_spill_nothing(monkeypatch, dtype, head_size):
    monkeypatch.setenv("TILEWRIGHT_GPU", "hopper")
    with _compiling_for("sm_90") as reports:
        _train(dtype, head_size)
    own = {entry: report for entry, report in reports.items() if entry.startswith("hopper")}
    _check_quality(own, dict.fromkeys(["hopper_query_gradient", "hopper_key_gradients"], "wgmma."), {})


@pytest.mark.parametrize(
    ("architecture", "head_size"), _cases(NVIDIA + AMD, [64, 128], quick=[("sm_90", 128), ("gfx942", 128)])
)
def test_paged_decoding(architecture, head_size):
    query = torch.zeros(2, 8, 1, head_size, dtype=torch.bfloat16)
    pool = torch.zeros(256, 2, 16, head_size, dtype=torch.bfloat16)
    pages = torch.arange(256, dtype=torch.int32).view(2, 128)
    lengths = torch.tensor([2048, 1000], dtype=torch.int32)
    with _compiling_for(architecture) as reports:
        tw.attention(query, pool, pool, mask=tw.masks.causal, page_table=pages, key_lengths=lengths)
    instructions = {"attention_decode": _portable_instruction(architecture)}
    _check_quality(reports, instructions, {})


def test_a_compiler_that_is_too_old_is_named():
    with _compiling_for("sm_80"):
        pass
    with pytest.raises(
        RuntimeError, match=r"NVRTC .* is too old for sm_990\. Install a PyTorch built for a later CUDA"
    ):
        ops.gpu_compile_for("sm_990")


@pytest.mark.skipif(torch.version.hip is not None or Path("/opt/rocm").exists(), reason="ROCm is installed")
def test_a_missing_compiler_is_named_with_a_remedy():
    script = "from tilewright._native import ops; ops.gpu_compile_for('gfx942')"
    environment = processes.environment() | {"ROCM_PATH": "", "LD_LIBRARY_PATH": ""}
    errors = subprocess.run([sys.executable, "-c", script], env=environment, text=True, capture_output=True).stderr
    assert (
        "need hipRTC (libhiprtc.so), which was not found. Install a ROCm build of PyTorch, or set ROCM_PATH" in errors
    )


@pytest.fixture
def torch_allows_tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(before)


@pytest.mark.usefixtures("torch_allows_tf32")
@pytest.mark.parametrize(
    ("architecture", "precision"), _cases(AMD, [None, "tf32"], quick=[("gfx942", None), ("gfx942", "tf32")])
)
def test_amd_rounds_fp32_products_only_when_the_call_says_so(architecture, precision):
    with _compiling_for(architecture) as reports:
        _train(torch.float32, 16, precision=precision)
    for entry in PORTABLE_KERNELS:
        instructions = reports[entry]["matrix"]
        rounds = "xf32" in instructions or "tf32" in instructions
        assert rounds == (precision == "tf32" and architecture == "gfx942"), reports[entry]
