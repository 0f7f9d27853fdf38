"""A few calls that reach every branch of the GPU kernels on rows. The full suite runs all the other tests there too."""

from functools import partial

import pytest
import torch

import tilewright as tw
from rows_reference import ACTIVATIONS, GATES, check, laid_out, packed_swiglu, random, rms_norm, rotary, tables

BF16 = torch.bfloat16


def test_gated(gpu):
    check(tw.gated, packed_swiglu, random(3, 5, 2 * 5000, dtype=BF16, device=gpu, scale=3))


def test_rms_norm(gpu):
    x, residual = random(2, 37, 1000, dtype=BF16, device=gpu)
    functions = [lambda x, w, r, f=f: f(x, w, residual=r, unit_offset=True) for f in (tw.rms_norm, rms_norm)]
    check(*functions, x, random(1000, device=gpu), residual)


def test_rotary(gpu):
    query, key = (random(2, 9, heads, 96, dtype=BF16, device=gpu).transpose(1, 2) for heads in (4, 2))
    functions = [lambda x, key, *rest, f=f: f(x, *rest, key=key, full_tables=True) for f in (tw.rotary, rotary)]
    check(*functions, query, key, *tables(1, 1, 9, 64, dtype=BF16, device=gpu), learned=2)


@pytest.mark.parametrize("gpu", ["gfx942"], indirect=True)
class TestOtherBranches:
    """These differ in nothing that belongs to a dialect."""

    def test_a_general_gate_on_strided_rows(self, gpu):
        x = random(7, 66, dtype=torch.float16, device=gpu, scale=4)
        ours = partial(tw.gated, gate="clamped_swiglu", interleaved=True)
        check(ours, lambda x: GATES["clamped_swiglu"](x[:, 0::2], x[:, 1::2]), x)

    def test_an_activation(self, gpu):
        check(partial(tw.activation, function="gelu"), ACTIVATIONS["gelu"], random(3, 1002, device=gpu))

    def test_a_misaligned_norm_that_is_too_long_for_registers(self, gpu):
        x = laid_out(random(11, 9001, device=gpu), (9003, 1), 1)[0]
        check(tw.rms_norm, rms_norm, x, random(9001, device=gpu))

    def test_interleaved_pairs(self, gpu):
        x = random(5, 3, 80, dtype=torch.float16, device=gpu)
        functions = [partial(f, interleaved=True) for f in (tw.rotary, rotary)]
        check(*functions, x, *tables(5, 1, 40, device=gpu), learned=1)


@pytest.mark.parametrize("gpu", ["sm_80"], indirect=True)
def test_float64_is_refused(gpu):
    with pytest.raises((ValueError, RuntimeError), match="rms_norm: x has dtype float64"):
        tw.rms_norm(torch.ones(2, 8, dtype=torch.float64, device=gpu))
