"""A function that cannot be traced is refused, naming the operation and a way round it."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import reference
import tilewright as tw

TABLE = torch.zeros(8, 8)


@torch.library.custom_op("tilewright_tests::relu", mutates_args=())
def _not_relu(x: torch.Tensor) -> torch.Tensor:
    return -x


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


def _assign(s, i, j):
    TABLE[i, j] = s


def _add_to_row(s, i, j):
    row = TABLE[i]
    row += 1


def _edit_after_reading(s, i, j):
    t = torch.zeros(8)
    first = t[i]
    t += 1
    return first + t[j]


REFUSED = {
    "if": (lambda s, i, j: s if i > j else -s, "`if`.*torch.where"),
    "and": (lambda s, i, j: i > 1 and j > 1, "`and`.*a & b"),
    "not": (lambda s, i, j: not i, "`not`.*~a"),
    "chained comparison": (lambda s, i, j: 0 <= i - j < 3, "chained comparison"),
    "min": (lambda s, i, j: min(i, j), r"min\(\).*torch.minimum"),
    "math": (lambda s, i, j: math.exp(s), r"math\.\*.*torch.exp"),
    "int": (lambda s, i, j: int(s), r"int\(\).*x.long"),
    "item": (lambda s, i, j: TABLE[i, j].item(), r"\.item\(\).*keep the value"),
    "list": (lambda s, i, j: [1, 2][i], "list index.*tensor"),
    "in": (lambda s, i, j: i in TABLE[0], "`in`.*any"),
    "assignment": (_assign, "__setitem__.*writes to a captured tensor"),
    "in place": (lambda s, i, j: TABLE.add_(s), "add.*writes to a captured tensor"),
    "plain in place": (lambda s, i, j: TABLE.add_(1)[i, j], "add.*writes to a captured tensor"),
    "in place on a view": (lambda s, i, j: TABLE[0].add_(1)[j], "add.*writes to a captured tensor"),
    "out": (lambda s, i, j: torch.ones(8, 8, out=TABLE)[i, j], "ones.*writes to a captured tensor"),
    "in place on a row": (_add_to_row, "add.*writes to a captured tensor"),
    "edit after reading": (_edit_after_reading, "add.*writes to a captured tensor"),
    "in place to float": (lambda s, i, j: i.add_(0.5), "in-place `add`"),
    "rand": (lambda s, i, j: s + torch.rand(()), "random operation `rand`.*dropout="),
    "randn_like": (lambda s, i, j: s + torch.randn_like(s), "random operation `randn_like`"),
    "dropout": (lambda s, i, j: F.dropout(s), "random operation `dropout`"),
    "unknown": (lambda s, i, j: torch.lgamma(s), "`lgamma`.*precompute"),
    "custom operator": (lambda s, i, j: _not_relu(s), "tilewright_tests::relu"),
    "custom derivative": (lambda s, i, j: StraightThrough.apply(s), "`round`.*autograd.Function"),
    "detach": (lambda s, i, j: s.detach(), "detach"),
    "option": (lambda s, i, j: torch.round(s, decimals=1), "`round`.*decimals"),
    "slice": (lambda s, i, j: TABLE[i, :j].sum(), "slice"),
    "tensor of indices": (lambda s, i, j: torch.tensor([i, j]).sum(), "`tensor`"),
    "float index": (lambda s, i, j: TABLE[i / 2, j], "float.*i // 2"),
    "too many indices": (lambda s, i, j: TABLE[i, j, 0], "too many indices"),
    "matrix": (lambda s, i, j: s + TABLE, r"shape \[8, 8\]"),
    "vector result": (lambda s, i, j: s + TABLE[i], "one value, got 8"),
    "precedence": (lambda s, i, j: s > 0 & s, "bitwise `and`.*bracket"),
    "no result": (lambda s, i, j: None, "returned None"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    function, message = REFUSED[name]
    with pytest.raises(tw.TraceError, match=message):
        tw.attention(*reference.inputs("cpu", L=8), score=lambda s, b, h, i, j: function(s, i, j))
    assert not TABLE.any()
    assert torch.ones(2).sum() == 2  # the recorder has been removed


def test_mask_must_be_bool():
    with pytest.raises(tw.TraceError, match="must return a bool"):
        tw.trace(lambda b, h, i, j: i - j)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": lambda i, j: i > j}, r"mask must be a function of \(b, h, i, j\).* 2 parameters"),
        ({"mask": tw.scores.softcap(2)}, "mask must be .* 5 parameters"),
        ({"score": tw.masks.causal}, "score must be .* 4 parameters"),
        ({"score": lambda b, h, i, j, width=3: i - j < width}, "score must be .* 4 parameters"),
        ({"score": functools.partial(lambda w, b, h, i, j: i - j < w, 3)}, "score must be .* 4 parameters"),
        ({"mask": TABLE > 0}, r"not a tensor.*t\[i, j\]"),
        ({"score": TABLE}, "not a tensor.*scores.bias"),
        ({"mask": "causal"}, "mask must be .* not str"),
    ],
)
def test_wrong_kind_of_function(options, message):
    with pytest.raises((TypeError, tw.TraceError), match=message):
        tw.attention(*reference.inputs("cpu", L=8), **options)


def test_trace_needs_a_mask_or_score():
    with pytest.raises(tw.TraceError, match="4 or 5 parameters"):
        tw.trace(lambda h, i, j: i > j)


def test_lengths_exist_only_while_tracing():
    with pytest.raises(tw.TraceError, match="only inside"):
        tw.key_length()


def test_value_kept_from_another_trace():
    kept = []
    tw.trace(lambda b, h, i, j: kept.append(i) or i > j)
    with pytest.raises(tw.TraceError, match="another trace"):
        tw.trace(lambda b, h, i, j: kept[0] > j)


def test_masks_do_not_combine_with_and():
    with pytest.raises(TypeError, match="combine masks with &"):
        _ = tw.masks.causal and tw.masks.chunked(4)


class ReversedTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("function", [StraightThrough.apply, ReversedTanh.apply])
def test_custom_derivative_traced_without_gradients(mode, function):
    x = torch.randn(1, 1, 8, 8, requires_grad=True)
    with mode():
        score, activation = tw.trace(lambda s, b, h, i, j: function(s)), tw.trace(lambda x: function(x))
        torch.testing.assert_close(tw.activation(x, activation), function(x))
        tw.attention(x, x, x, score=score)
    with pytest.raises(tw.TraceError, match=r"autograd\.Function"):
        tw.attention(x, x, x, score=score.then(tw.scores.softcap(2)))
    with pytest.raises(tw.TraceError, match=r"autograd\.Function"):
        tw.activation(x, activation)
