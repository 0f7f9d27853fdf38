"""The same bits from run to run, on any number of threads, in any batch, and after a fork."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import reference
import tilewright as tw

FAST_DTYPES = reference.DTYPES[:2]


def _training_step(device, dtype, **sizes):
    tensors = [*reference.inputs(device, dtype, **sizes), torch.randn(64, device=device), torch.randn(4, device=device)]

    def step():
        q, k, v, table, sinks = leaves = [x.detach().requires_grad_() for x in tensors]
        out = tw.attention(
            q,
            k,
            v,
            mask=tw.masks.causal,
            score=lambda s, b, h, i, j: s + table[(i - j) % 64],
            sinks=sinks,
            deterministic=True,
        )
        return out, *torch.autograd.grad(out, leaves, out.detach())

    return step


def _assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("repeats", [3, pytest.param(50, marks=pytest.mark.full)])
def test_repeats(device, repeats):
    step = _training_step(device, torch.bfloat16, B=1, L=1024)
    first = step()
    for _ in range(repeats):
        _assert_identical(step(), first)


@pytest.mark.parametrize("dtype", FAST_DTYPES)
@pytest.mark.parametrize(
    "sizes", [{"B": 1, "Hk": 1, "L": 520}, {"B": 1, "Hk": 1, "L": 1, "S": 9000}, {"B": 3, "L": 90}]
)
def test_thread_count_changes_nothing(isa, set_threads, dtype, sizes):
    step = _training_step("cpu", dtype, **sizes)
    set_threads(1)
    first = step()
    for threads in (2, 5):
        set_threads(threads)
        _assert_identical(step(), first)


def test_calls_from_several_threads(device):
    steps = [_training_step(device, torch.float32, L=L) for L in (1, 50, 140, 200)]
    expected = [step() for step in steps]
    with ThreadPoolExecutor(4) as pool:
        _assert_identical(list(pool.map(lambda step: step(), steps * 5)), expected * 5)


def _invariant(q, k, v, **options):
    return tw.attention(q, k, v, mask=tw.masks.causal, batch_invariant=True, return_lse=True, **options)


@pytest.mark.parametrize("dtype", FAST_DTYPES)
@pytest.mark.parametrize(("L", "S"), [(1, 700), (20, 20)])
def test_row_is_independent_of_its_batch(backend, dtype, L, S):
    qkv = reference.inputs(backend, dtype, B=256, H=2, Hk=1, L=L, S=S)
    alone = _invariant(*[x[:1] for x in qkv])
    for batch in (2, 17, 256):
        _assert_identical([x[:1] for x in _invariant(*[x[:batch] for x in qkv])], alone)


@pytest.mark.parametrize("dtype", FAST_DTYPES)
@pytest.mark.parametrize("score", [None, tw.scores.alibi(4)], ids=["plain", "alibi"])
def test_row_is_independent_of_chunking(backend, dtype, score):
    q, k, v = reference.inputs(backend, dtype, B=1, L=300, E=64)
    whole = _invariant(q, k, v, score=score)
    for start, end in [(0, 128), (128, 300), (37, 41), (200, 201), (299, 300)]:
        chunk = _invariant(q[:, :, start:end], k[:, :, :end], v[:, :, :end], score=score)
        _assert_identical(chunk, [x[:, :, start:end] for x in whole])


def _run_script(script):
    environment = {**os.environ, "PYTHONPATH": str(Path(tw.__file__).parents[1])}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=90)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_import_threads_and_fork():
    _run_script("""
import os, signal, sys, torch

def threads():
    return len(os.listdir("/proc/self/task"))

def in_child(function):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(0 if function() else 1)
    assert os.waitpid(child, 0)[1] == 0, "the child hung or failed"

x = torch.randn(1, 4, 512, 64)
before = threads()
import tilewright as tw
assert threads() == before and not torch.cuda.is_initialized()
assert "transformers" not in sys.modules and "torch._dynamo" not in sys.modules
in_child(lambda: tw.attention(x, x, x).shape == x.shape)

torch.set_num_threads(1)
before = threads()
expected = tw.attention(x, x, x).tolist()
assert threads() == before, "ignored torch's thread count"

torch.set_num_threads(2)
tw.attention(x, x, x)
in_child(lambda: tw.attention(x, x, x).tolist() == expected)
""")


def test_embedded_copy_has_its_own_operators():
    _run_script("""
import importlib.util, sys, torch, tilewright

spec = importlib.util.spec_from_file_location("other_copy", tilewright.__file__)
other = sys.modules["other_copy"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(other)
assert other._native.ops is torch.ops.other_copy
x = torch.randn(1, 2, 9, 8, requires_grad=True)
sums = [tw.attention(x, x, x, mask=tw.masks.causal).sum() for tw in (other, tilewright)]
assert torch.equal(*[torch.autograd.grad(total, x)[0] for total in sums])
""")
