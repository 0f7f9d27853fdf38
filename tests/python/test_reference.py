"""The accuracy rule can fail, and the reference is right."""

import math

import pytest
import torch
import torch.nn.functional as F

import reference


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("fault", ["zeros", "nan", "one nan", "infinity", "dropped key", "scaled"])
def test_rule_rejects(dtype, fault):
    q, k, v = reference.inputs("cpu", dtype)
    exact, plain = reference.attention(q.double(), k.double(), v.double())[0], reference.attention(q, k, v)[0]
    reference.assert_matches(exact.to(dtype), exact, plain)
    first = torch.tensor([0])
    wrong = {
        "zeros": torch.zeros_like(plain),
        "nan": plain * math.nan,
        "one nan": plain.put(first, plain.new_tensor([math.nan])),
        "infinity": plain.put(first, plain.new_tensor([math.inf])),
        "dropped key": reference.attention(q, k[:, :, 1:], v[:, :, 1:])[0],
        "scaled": plain * 1.1,
    }[fault]
    with pytest.raises(AssertionError, match="error"):
        reference.assert_matches(wrong, exact, plain, factor=3)


def test_reference_agrees_with_pytorch():
    q, k, v = reference.inputs("cpu", torch.float64, L=9, S=13, Ev=5)
    bias, keep = torch.randn(4, 9, 13, dtype=torch.float64), torch.rand(2, 13) < 0.7
    out, _, _ = reference.attention(
        q, k, v, mask=lambda b, h, i, j: keep[b, j], score=lambda s, b, h, i, j: s + bias[h][i, j]
    )
    additive = bias.masked_fill(~keep[:, None, None], -math.inf)
    torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v, additive, enable_gqa=True))
