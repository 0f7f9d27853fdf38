"""Each traceable spelling has PyTorch's value and derivative."""

import math

import pytest
import torch
import torch.nn.functional as F

import reference
import tilewright as tw

ROWS = torch.tensor([[3, -1, 4], [1, -5, 9], [2, 6, -5], [3, 5, 8], [9, 7, 9], [0, 2, 3], [8, 4, 6]])
WEIGHTS = torch.linspace(-2, 2, 63, dtype=torch.float64).reshape(7, 9)
NARROW = torch.arange(9, dtype=torch.uint8)


def _in_place(s, i, j):
    s += i
    s *= 0.5
    n = i - j
    n %= 3
    n |= 4
    n <<= 1
    seen = i > j
    seen &= i - j < 3
    return s.sub_(n).masked_fill_(seen, 1.0).clamp_(max=0.5)


def _accumulator(s, i, j):
    total = torch.zeros((), dtype=s.dtype, device=s.device)
    total += s
    total += j
    return total


def _unpacked(s, i, j):
    low, middle, high = ROWS.to(s.device)[i]
    return s * low + middle * j / high


def _abs_then_edit(s, i, j):
    n = i - j
    n += 1
    distance = abs(n)
    n += 2
    return abs(+s) + distance * n


def _at(table, s):
    return table.to(s.device)


UNARY = [torch.neg, abs, torch.sign, torch.exp, torch.exp2, torch.expm1, torch.sin, torch.cos, torch.tanh, torch.erf]
UNARY += [torch.sigmoid, torch.floor, torch.ceil, torch.trunc, torch.round, torch.square, torch.special.expit]
UNARY += [torch.relu, F.relu, F.silu, F.gelu, F.softplus, F.logsigmoid, F.leaky_relu, torch.clone]
POSITIVE = [torch.sqrt, torch.rsqrt, torch.reciprocal, torch.log, torch.log2, torch.log10, torch.log1p]

# Functions of (score, i, j); a pair is a spelling and an equivalent that vmap can run.
SPELLINGS = {
    **{f"{f.__module__}.{f.__name__}": lambda s, i, j, f=f: f(2 * s) for f in UNARY},
    **{f.__name__: lambda s, i, j, f=f: f(s * s + 0.5) + f(j + 1) for f in POSITIVE},
    "reflected": lambda s, i, j: (1 - s) + 2 / (j + 1) + 7 // (i + 1) + 7 % (j + 2) + 2**s + (1 << i) / 64 + (64 >> j),
    "negative floor": lambda s, i, j: s + (i - j) // 3 + (i - j) % 3 + (i - j) // -2 + (j - i) % -4,
    "float floor": lambda s, i, j: (i - j) // 0.75 + s % 0.7 + torch.fmod(s, 0.7) + s % -0.4,
    "learned divisor": lambda s, i, j: torch.remainder(j + 0.25, s.abs() + 1) + torch.fmod(j - 4.25, s.abs() + 1),
    "rounding modes": lambda s, i, j: torch.div(i - j, 2, rounding_mode="trunc") + i.div(-3, rounding_mode="floor"),
    "int division": lambda s, i, j: s + i / (j + 1) + torch.fmod(i - j, 3) + torch.floor(i - j),
    "alpha": lambda s, i, j: torch.add(s, i, alpha=2) + torch.sub(j, s, alpha=0.5) + torch.rsub(s, 2),
    "powers": lambda s, i, j: s**2 + s**3.0 + (j + 1.0) ** -1 + (s * s + 1) ** 0.5 + (s * s + 1) ** 1.7 + s**0,
    "int powers": lambda s, i, j: (i - j) ** 2 // 7 + 2 ** (j % 3) + torch.pow(j + 1, s) + (i + 1) ** -0.5,
    "bits": lambda s, i, j: s + (i & j) + (i | 2) + (i ^ j) + ~j + ((i - j) >> 1) + (5 & i),
    "logic": lambda s, i, j: s + torch.logical_and(i, j % 2) + torch.logical_xor(i > 2, j) + j.logical_not(),
    "bool arithmetic": lambda s, i, j: s + ((i > 1) + (j > 1)) + (i > 2) * (j > 2) + ((i > 3) ^ True) * 2,
    "comparisons": lambda s, i, j: s * (s > 0) + (i != j) + (i == 2) + torch.le(s, j) + (2.5 < j),  # noqa: SIM300
    "extremes": lambda s, i, j: torch.minimum(s, i - j) + torch.max(s, -s / 2) + i.maximum(j) + s.min(s * 2),
    "clamps": lambda s, i, j: s.clamp(-0.5, 0.5) + s.clamp(max=0.1) + j.clamp_min(3) + j.clamp(i - 1, i) + j.clip(0.5),
    "where": lambda s, i, j: torch.where(i > j, 1, s) + s.where(j > 2, 2 * s) + torch.where(s > 0, i, 0.5),
    "masked fill": lambda s, i, j: s.masked_fill(j > i + 1, -math.inf) + j.masked_fill(i == 2, 3),
    "casts": lambda s, i, j: (3 * s).long() + i.to(s.dtype) / 2 + j.bool() + (i > j).int() + j.type_as(s) + s.to(s),
    "constants": lambda s, i, j: (
        torch.full_like(s, 0.25) + torch.ones_like(i) * s + i.new_full((), 2) + s.new_zeros(())
    ),
    "factories": lambda s, i, j: s * torch.tensor(0.5) + torch.scalar_tensor(2) + torch.arange(9, device=j.device)[j],
    "finite": lambda s, i, j: s + torch.isfinite(1 / (i - j)) + 2 * torch.isinf(1 / j) + 4 * torch.isnan(i / j),
    "options": lambda s, i, j: F.gelu(s, approximate="tanh") + F.softplus(s, 2, 1) + F.leaky_relu(s, 0.25),
    "aten": lambda s, i, j: torch.ops.aten.add.Tensor(s, j) + torch.ops.aten.tanh(s),
    "negative indices": lambda s, i, j: s + _at(WEIGHTS, s)[-1 - i, j - 9] + _at(WEIGHTS, s)[-2, j],
    "strided capture": lambda s, i, j: s + _at(WEIGHTS, s).T[j, i] + _at(WEIGHTS, s)[:, j][i] + _at(NARROW, s)[j],
    "plain operations": lambda s, i, j: s + (_at(WEIGHTS, s) * 2).softmax(-1)[i, j] * len(WEIGHTS),
    "sliced rows": lambda s, i, j: s + _at(WEIGHTS, s)[i, 2:7:2].sum() + _at(WEIGHTS, s)[i][1:][-1],
    "vectors": lambda s, i, j: (_at(ROWS, s)[i] * s).tanh().sum(-1) + (_at(ROWS, s)[i] > j).all() + (s * j).sum(),
    "vector index": lambda s, i, j: s + _at(WEIGHTS, s)[i, _at(ROWS, s)[i] % 9].mean(),
    "plain vector": lambda s, i, j: s + (j == _at(ROWS, s)[0]).any() + (_at(WEIGHTS, s)[i] @ _at(WEIGHTS, s)[0]),
    "stack": lambda s, i, j: torch.stack([s, -2 * s, j - 4.0]).amax(0) + torch.stack([i, j]).min(),
    "unpacked row": _unpacked,
    "ellipsis": (lambda s, i, j: s + _at(WEIGHTS, s)[..., j].select(0, i), lambda s, i, j: s + _at(WEIGHTS, s)[i, j]),
    "in place": (
        _in_place,
        lambda s, i, j: torch.where((i > j) & (i - j < 3), 1.0, (s + i) / 2 - (((i - j) % 3 | 4) << 1)).clamp(max=0.5),
    ),
    "in-place option": (lambda s, i, j: F.relu(s, inplace=True) + s, lambda s, i, j: 2 * s.relu()),
    "abs then edit": (_abs_then_edit, lambda s, i, j: s.abs() + (i - j + 1).abs() * (i - j + 3)),
    "accumulator": (_accumulator, lambda s, i, j: s + j),
    "lengths": (lambda s, i, j: s * tw.query_length() / tw.key_length(), lambda s, i, j: s * 7 / 9),
    "number": (lambda s, i, j: 2, lambda s, i, j: s * 0 + 2),
}


def _check(device, dtype, name, wrap=lambda call: call):
    spelling = SPELLINGS[name]
    ours, theirs = spelling if isinstance(spelling, tuple) else (spelling, spelling)

    def call(*qkv):
        return tw.attention(*qkv, score=lambda s, b, h, i, j: ours(s, i, j), return_lse=True, return_max=True)

    reference.check(
        wrap(call),
        lambda *qkv: reference.attention(*qkv, score=lambda s, b, h, i, j: theirs(s, i, j)),
        reference.inputs(device, dtype, L=7, S=9),
    )


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(device, name):
    _check(device, torch.float64, name)


@pytest.mark.parametrize("name", list(SPELLINGS)[: len(UNARY) + len(POSITIVE)])
def test_function_in_fp32(backend, name):
    _check(backend, torch.float32, name)


QUICK = {"abs then edit", "unpacked row", "reflected", "factories"}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if x in QUICK else [pytest.mark.full]) for x in SPELLINGS])
def test_spelling_compiled(device, name):
    torch.compiler.reset()
    _check(device, torch.float64, name, lambda call: torch.compile(call, fullgraph=True, backend="aot_eager"))
