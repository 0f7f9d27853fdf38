"""Hopper's grouped product, in each of its tiles and forms."""

import math

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from moe_reference import check_moe, layer

BF16, FP16 = torch.bfloat16, torch.float16
full = pytest.mark.full


def _layer(device, dtype=BF16, *, tile=None, interleaved=False, **sizes):
    """A card has 33 times the emulator's processors, and gets as many more experts."""
    sizes = {"T": 150, "E": 3, "K": 2, "skew": 0.3, "biased": True, **sizes}
    if device == "cuda":
        sizes.update(T=33 * sizes["T"], E=33 * sizes["E"], skew=sizes["skew"] / 33)
    ids, tensors = layer(device, dtype, **sizes)
    x, w_up, w_down, weights = tensors[:4]
    options = {"interleaved": interleaved} if sizes.get("gated", True) else {"gate": "silu"}
    assert f"hopper, tiles of 128 x {tile or ''}" in str(tw.explain_moe(x, w_up, w_down, ids, weights, **options))
    return ids, tensors


def test_wide_tiles(hopper):
    check_moe(*_layer(hopper, H=184, inner=88, tile=192))


@full
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("H", "inner", "tile"), [(120, 56, 128), (184, 88, 192)])
def test_each_form(hopper, transposed, interleaved, H, inner, tile):
    # Halves that lie across the depth always take narrow tiles, so there the second product shows the width.
    ids, tensors = _layer(hopper, H=H, inner=inner, tile=tile, transposed=transposed, interleaved=interleaved)
    check_moe(ids, tensors, interleaved=interleaved)


@full
def test_half_precision_without_a_gate(hopper):
    check_moe(*_layer(hopper, FP16, H=72, inner=136, gated=False), gate="silu", same_gate=F.silu)


def test_idle_experts_and_skipped_pairs(hopper):
    ids, tensors = _layer(hopper, H=184, inner=88)
    ids[ids == 1] = -1
    _, _, d_up, d_down, *_ = check_moe(ids, tensors)
    assert not d_up[1].any()
    assert not d_down[1].any()


def test_one_experts_nan_stays_its_own(hopper):
    ids, (x, w_up, w_down, weights, *biases) = _layer(hopper, H=184, inner=88, K=1)
    x[ids[:, 0] == 1] = math.nan
    leaves = [w.requires_grad_() for w in (w_up, w_down)]
    out = tw.moe(x, *leaves, ids, weights, b_up=biases[0], b_down=biases[1])
    assert torch.equal(out.isnan().any(1), ids[:, 0] == 1)
    for gradient in torch.autograd.grad(out, leaves, torch.ones_like(out)):
        assert gradient.isnan().flatten(1).any(1).nonzero().tolist() == [[1]]
