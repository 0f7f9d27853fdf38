"""Random shapes, strides and masks."""

import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import tilewright as tw

EXAMPLES = [25, pytest.param(400, marks=pytest.mark.full)]


@st.composite
def strided_inputs(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    Hk = draw(st.integers(1, 3))
    limits = {"B": (1, 3), "L": (1, 140), "S": (8, 270), "E": (4, 70), "Ev": (4, 70)}
    sizes = {name: draw(st.integers(*limit)) for name, limit in limits.items()}
    tensors = reference.inputs(
        "cpu", draw(st.sampled_from(reference.DTYPES)), H=Hk * draw(st.integers(1, 3)), Hk=Hk, **sizes
    )
    return [(x, draw(st.permutations(range(4))), draw(st.integers(0, 3))) for x in tensors]


def _laid_out(x, order, padding, device):
    buffer = torch.empty_permuted([size + padding for size in x.shape], order, dtype=x.dtype, device=device)
    return buffer.fill_(torch.nan)[tuple(slice(padding, None) for _ in x.shape)].copy_(x)


@pytest.mark.parametrize("examples", EXAMPLES)
def test_shapes_and_strides(backend, examples):
    @settings(max_examples=examples)
    @given(strided_inputs(), st.booleans())
    def check(tensors, causal):
        q, k, v = (_laid_out(*x, backend) for x in tensors)
        masks = {"mask": tw.masks.causal, "same_mask": reference.causal(q.shape[2], k.shape[2])} if causal else {}
        reference.check_attention(q, k, v, **masks)

    check()


# An expression is a leaf's name, or a tuple of an operation and its operands.
_numbers = st.integers(-300, 300)
_divisors = st.sampled_from([-130, -7, 1, 2, 3, 16, 100, 128, 200])
INTEGERS = st.recursive(
    st.sampled_from(["i", "j", "i", "j", "b", "h"]),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul, operator.and_]), inner, inner | _numbers),
        st.tuples(st.sampled_from([torch.minimum, torch.maximum, operator.xor, operator.or_]), inner, inner),
        st.tuples(st.sampled_from([operator.floordiv, operator.mod, torch.fmod]), inner, _divisors),
        st.tuples(st.sampled_from([operator.neg, torch.abs, operator.invert, "sorted", "noise"]), inner),
        st.tuples(st.just(operator.rshift), inner, st.integers(0, 8)),
    ),
    max_leaves=4,
)
_comparisons = st.sampled_from([operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt])
_floats = st.tuples(st.just(operator.mul), INTEGERS, st.sampled_from([0.5, -0.25]))
MASKS = st.recursive(
    st.tuples(_comparisons, INTEGERS, INTEGERS | _numbers | _floats),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from([operator.and_, operator.or_, operator.xor]), inner, inner),
        st.tuples(st.just(operator.invert), inner),
        st.tuples(st.just(torch.where), inner, inner, inner),
    ),
    max_leaves=4,
)


def _evaluate(expression, names):
    if not isinstance(expression, tuple):
        return names.get(expression, expression)
    operation, *operands = expression
    values = [_evaluate(x, names) for x in operands]
    return names[operation][values[0] % 512] if isinstance(operation, str) else operation(*values)


@pytest.mark.parametrize("examples", [60, pytest.param(2000, marks=pytest.mark.full)])
def test_random_masks_show_exactly_their_keys(backend, examples):
    tables = {
        "sorted": (torch.rand(512) < 0.02).cumsum(0).to(backend),
        "noise": torch.randint(-9, 9, (512,)).to(backend),
    }

    @settings(max_examples=examples)
    @given(MASKS, st.sampled_from([1, 3, 65, 290]), st.sampled_from([100, 257, 400]))
    def check(expression, L, S):
        def mask(b, h, i, j):
            return _evaluate(expression, {"b": b, "h": h, "i": i, "j": j, **tables})

        # With equal scores and the identity for values, the output is the mask, and so is the values' gradient.
        q, k = torch.zeros(2, 2, L, 1, device=backend), torch.zeros(2, 1, S, 1, device=backend)
        v = torch.eye(S, device=backend).expand(2, 1, S, S).requires_grad_()
        out = tw.attention(q, k, v, mask=mask)
        shape = (2, 2, L, S)
        grid = torch.meshgrid(*[torch.arange(size, device=backend) for size in shape], indexing="ij")
        visible = mask(*grid)
        assert torch.equal(out != 0, visible)
        (dv,) = torch.autograd.grad(out, v, torch.eye(L, S, device=backend).expand(shape))
        assert torch.equal(dv[:, 0, :, : min(L, S)].mT != 0, visible.any(1)[:, :S])

    check()
