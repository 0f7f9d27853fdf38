"""`tw.trace`: reuse, composition and captured tensors."""

import copy
import dataclasses
import functools
import pickle

import numpy
import pytest
import torch

import reference
import tilewright as tw


def test_traced_once(device):
    calls = []

    def recent(b, h, i, j):
        calls.append(1)
        return (i - j < 5).to(i.device)

    handle = tw.trace(recent)
    qkv = reference.inputs(device)
    for mask in (handle, ~handle | tw.masks.causal, lambda b, h, i, j: handle(b, h, j, i)):
        tw.attention(*qkv, mask=mask)
    assert len(calls) == 1


def test_numbers_are_parameters():
    def make(width, slope):
        return tw.trace(lambda s, b, h, i, j: torch.where(i - j < width, s * slope, -torch.inf) ** 2).program

    first, second = make(3, 0.5), make(70, 2.5)
    assert first.text == second.text
    assert (second.ints, second.floats) == ((70,), (2.5,))


@pytest.mark.parametrize("computed", [False, True])
def test_masks_compose(device, computed):
    ids, keep = torch.randint(3, (37,), device=device), torch.rand(37, device=device) < 0.5

    def same(b, h, i, j):
        return (ids + 1 if computed else ids)[i] == ids[j]

    def near(b, h, i, j):
        return (i - j).abs() < 2.5 + h

    def kept(b, h, i, j):
        return keep[j] & (i > 3)

    def expected(*at):
        return (same(*at) & ~near(*at)) | (kept(*at) & near(*at))

    mask = (tw.trace(same) & ~tw.trace(near)) | (kept & tw.trace(near))
    qkv = reference.inputs(device)
    reference.check_attention(*qkv, mask=mask, same_mask=expected)
    reference.check_attention(
        *qkv, mask=lambda b, h, i, j: mask(0, h, j, i // 2), same_mask=lambda b, h, i, j: expected(b, h, j, i // 2)
    )


@pytest.mark.parametrize("computed", [False, True])
def test_scores_chain(device, computed):
    table = torch.randn(37, device=device, requires_grad=True)

    def first(s, b, h, i, j):
        return s * (table * 2 if computed else table)[j] + 1

    def second(s, b, h, i, j):
        return s.tanh() * 3.0 + table[i] * s

    def expected(s, *at):
        return first(second(first(s, *at), *at), *at)

    chained = tw.scores.chain(first, tw.scores.chain(second, first), tw.scores.chain())
    qkv = reference.inputs(device)
    options = {"mask": lambda b, h, i, j: i + 2 >= j * 0.5, "learned": [table]}
    reference.check_attention(*qkv, score=chained, same_score=expected, **options)
    reference.check_attention(
        *qkv,
        score=lambda s, *at: chained(-s, *at) + s,
        same_score=lambda s, *at: expected(-s, *at) + s,
        **options,
    )


@pytest.mark.parametrize(
    "read",
    [
        lambda t, j: t[j],
        lambda t, j: (t * 2)[j],
        lambda t, j: t.flip(0)[j],
        lambda t, j: t[0] * j,
        lambda t, j: t.sum().item() * j,
        lambda t, j: t.double()[j],
        lambda t, j: j if t[0] > 0 else -j,
        lambda t, j: torch.full((), t[0]) * j,
        lambda t, j: torch.full((), fill_value=t[0]) * j,
        lambda t, j: t[j] * len(t),
        lambda t, j: (t * j).sum(),
    ],
)
def test_handle_follows_edits(device, read):
    table = torch.rand(8, device=device)

    def score(s, b, h, i, j):
        return s + read(table, j)

    handle = tw.scores.chain(tw.trace(score), tw.scores.chain())
    nested = tw.trace(lambda s, b, h, i, j: handle(s, b, h, i, j))
    qkv = reference.inputs(device, L=8)
    before = tw.attention(*qkv, score=handle)
    table.resize_(9).copy_(-torch.rand(9))
    expected = tw.attention(*qkv, score=score)
    assert not torch.allclose(before, expected)
    torch.testing.assert_close(tw.attention(*qkv, score=handle), expected)
    torch.testing.assert_close(tw.attention(*qkv, score=nested), expected)


def test_handle_made_without_gradients_still_learns(device):
    slopes = torch.rand(4, device=device, requires_grad=True)

    def score(s, b, h, i, j):
        return s * slopes.exp()[h]

    with torch.no_grad():
        handle = tw.trace(score)
    for _ in range(2):
        reference.check_attention(*reference.inputs(device), score=handle, same_score=score, learned=[slopes])


def test_handles_made_inside_a_traced_function(device):
    lengths = torch.tensor([3, 20], device=device)

    def mask(b, h, i, j):
        limit = lengths[b]
        return tw.masks.prefix(limit)(b, h, i, j) & tw.trace(lambda b, h, i, j: i - j < limit)(b, h, i, j)

    reference.check_attention(
        *reference.inputs(device),
        mask=mask,
        same_mask=lambda b, h, i, j: ((j < lengths[b]) | (j <= i)) & (i - j < lengths[b]),
    )


class Window(torch.nn.Module):
    width = 4

    def forward(self, b, h, i, j):
        return i - j < self.width


@pytest.mark.parametrize(
    "function",
    [
        Window(),
        Window().forward,
        functools.partial(lambda b, h, i, j, width: i - j < width, width=4),
        lambda b, h, i, j, width=4: i - j < width,
    ],
)
def test_kinds_of_callable(device, function):
    for mask in (function, tw.trace(function)):
        reference.check_attention(*reference.inputs(device), mask=mask, same_mask=lambda b, h, i, j: i - j < 4)


def test_handle_on_ordinary_tensors():
    mask = ~tw.trace(lambda b, h, i, j: i >= j)
    assert mask(0, 0, torch.tensor(1), torch.arange(3)).tolist() == [False, False, True]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_built_ins_can_be_copied(duplicate):
    mask = tw.masks.sliding_window(5) & tw.masks.documents(torch.arange(37) // 9)
    qkv = reference.inputs("cpu")
    assert torch.equal(tw.attention(*qkv, mask=duplicate(mask)), tw.attention(*qkv, mask=mask))


class Biased(torch.nn.Module):
    width = 4

    def __init__(self, form):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(37))
        self.register_buffer("slopes", torch.rand(4))
        self.activation = torch.nn.LeakyReLU(0.5)
        self.options = {"factors": [1.5]}
        function = self.add_bias if form == "method" else lambda s, b, h, i, j: self.add_bias(s, b, h, i, j)
        self.handle = tw.scores.chain(tw.trace(function), tw.scores.chain())

    @property
    def factor(self):
        return self.options["factors"][0]

    def add_bias(self, s, b, h, i, j):
        bias = self.table[(i - j).abs()] - self.slopes[h] * j
        return self.activation(s) * self.factor + bias * (i - j < self.width)


def _load_new_state(module, **options):
    module.load_state_dict({"table": torch.randn(37), "slopes": torch.rand(4)}, **options)


MODULE_EDITS = {
    "assign": lambda module: _load_new_state(module, assign=True),
    "bfloat16": lambda module: _load_new_state(module.bfloat16()),
    "double": lambda module: _load_new_state(module.double()),
    "meta": lambda module: _load_new_state(module.to("meta").to_empty(device="cpu")),
    "parameter": lambda module: setattr(module, "table", torch.nn.Parameter(torch.randn(37))),
    "class attribute": lambda module: setattr(module, "width", 9),
    "list item": lambda module: module.options["factors"].insert(0, 0.5),
    "submodule": lambda module: setattr(module, "activation", torch.nn.Tanh()),
    "submodule's attribute": lambda module: setattr(module.activation, "negative_slope", 0.1),
    "hook": lambda module: module.activation.register_forward_hook(lambda module, inputs, output: 2 * output),
}


@pytest.mark.parametrize("form", ["method", "closure"])
@pytest.mark.parametrize("edit", MODULE_EDITS)
def test_handle_follows_its_module(form, edit):
    module, qkv = Biased(form), reference.inputs("cpu")
    before = tw.attention(*qkv, score=module.handle)
    assert module.handle.program is not None
    MODULE_EDITS[edit](module)
    actual, expected = (tw.attention(*qkv, score=score) for score in (module.handle, module.add_bias))
    assert torch.equal(actual, expected) and not torch.allclose(actual, before)
    assert torch.equal(*[torch.autograd.grad(out.sum(), module.table)[0] for out in (actual, expected)])
    assert module.handle.program is not None  # it is kept again


def test_compiled_handle_follows_its_module():
    module, qkv = Biased("method"), reference.inputs("cpu")
    module.mask = tw.trace(lambda b, h, i, j: i - j < module.width)
    torch.compiler.reset()
    compiled = torch.compile(lambda: tw.attention(*qkv, mask=module.mask), fullgraph=True, backend="eager")
    for module.width in (4, 9):
        assert torch.equal(compiled(), tw.attention(*qkv, mask=lambda b, h, i, j: i - j < module.width))


@pytest.mark.parametrize("form", ["method", "closure"])
def test_copied_handle_reads_the_copied_module(form):
    module, qkv = copy.deepcopy(Biased(form)), reference.inputs("cpu")
    _load_new_state(module)
    assert torch.equal(tw.attention(*qkv, score=module.handle), tw.attention(*qkv, score=module.add_bias))


WIDTH = 3


@dataclasses.dataclass(slots=True)
class Settings:
    width: int = 3


def test_handle_follows_variables(monkeypatch):
    width, settings, array, qkv = 3, Settings(), numpy.array([3]), reference.inputs("cpu")
    readers = [lambda: width, lambda: WIDTH, lambda: settings.width, lambda: array[0]]
    readers.append(lambda name="width": getattr(settings, name))
    handles = [~tw.trace(lambda b, h, i, j, read=read: i - j >= read()) for read in readers]
    assert [handle.program is not None for handle in handles] == [True, True, True, False, False]
    width = settings.width = array[0] = 9
    monkeypatch.setitem(globals(), "WIDTH", 9)
    for handle in handles:
        assert torch.equal(tw.attention(*qkv, mask=handle), tw.attention(*qkv, mask=lambda b, h, i, j: i - j < 9))


def test_handles_made_in_a_loop_keep_its_values():
    cases, qkv = [(2, 3), (2, 3), (2, 5), (7, 5)], reference.inputs("cpu")
    handles = []
    for left, right in cases:
        handles.append(tw.masks.all_of(lambda b, h, i, j: (i - j <= left) & (j - i <= right)))  # noqa: B023
    for handle, sides in zip(handles, cases, strict=True):
        assert torch.equal(tw.attention(*qkv, mask=handle), tw.attention(*qkv, mask=tw.masks.window(*sides)))


def test_gate_handle_follows_its_inputs():
    factor, activation, (g, u) = torch.tensor(2.0), torch.nn.LeakyReLU(0.5), torch.randn(2, 40)
    gate, handle = tw.trace(lambda g, u: g * factor.item() * u), tw.trace(activation)
    for activation.negative_slope in (0.5, 0.25):
        factor *= 2
        assert torch.equal(tw.gated(g, u, gate=gate), g * factor * u)
        assert torch.equal(tw.activation(g, handle), activation(g))


def test_handle_leaves_its_arguments_alone():
    def shifted(b, h, i, j):
        i += 3
        return j <= i

    mask = tw.trace(shifted) & (lambda b, h, i, j: j >= i)
    assert mask(0, 0, torch.tensor(1), torch.arange(6)).tolist() == [False, True, True, True, True, False]
