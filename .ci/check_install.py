"""Runs attention, forward and backward, from an installed copy of the package."""

import sys
from pathlib import Path

import torch

import tilewright as tw

assert Path(tw.__file__).is_relative_to(sys.prefix), f"{tw.__file__} is not an installed copy"

torch.manual_seed(0)
inputs = [torch.randn(2, 4, 197, 64, requires_grad=True) for _ in range(3)]
ours = tw.attention(*inputs, mask=lambda b, h, i, j: i >= j)
expected = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
torch.testing.assert_close(ours, expected)

grad = torch.randn_like(ours)
torch.testing.assert_close(torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(expected, inputs, grad))
print(f"Attention from {Path(tw.__file__).parent} matches PyTorch {torch.__version__}")
