"""Binds attention calls to inputs."""

import contextlib
import dataclasses
import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ... import attention, masks
from ..rows import Call, Case, Setting
from . import patterns
from .patterns import Pattern
from .peers import FLEX, Attend, compiled_flex, dense_mask, peers, plain

MakePattern = Callable[[int, int, torch.device], Pattern]

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
BACKWARD_WORK = 2.5


@dataclass(frozen=True)
class Shape:
    dtype: str
    batch: int
    heads: int
    key_heads: int
    length: int
    size: int
    transposed: bool = False
    """Stored [batch, length, heads, size], as a model's projections leave it."""

    def __str__(self) -> str:
        batch = f" {self.batch}x" if self.batch > 1 else ""
        layout = " transposed" if self.transposed else ""
        return f"{self.dtype}{batch} {self.heads}/{self.key_heads} heads {self.length}x{self.size}{layout}"

    def inputs(self, setting: Setting) -> list[Tensor]:
        return [self._random(heads, setting) for heads in (self.heads, self.key_heads, self.key_heads)]

    def _random(self, heads: int, setting: Setting) -> Tensor:
        sizes = (self.batch, self.length // setting.shrink, heads, self.size)
        tensor = torch.randn(sizes, dtype=DTYPES[self.dtype], device=setting.device).transpose(1, 2)
        return tensor if self.transposed else tensor.contiguous()


def throughput(shape: Shape, make_pattern: MakePattern, backward: bool, setting: Setting) -> Case:
    """The forward or the backward pass. Work is counted on visible pairs only."""
    inputs = shape.inputs(setting)
    length = inputs[0].shape[2]
    pattern = make_pattern(length, shape.heads, setting.device)
    bind = functools.partial(_backward, torch.randn_like(inputs[0])) if backward else forward
    pairs = shape.batch * shape.heads * int(dense_mask(pattern, length, setting.device).sum())
    changes_scores, on_gpu = pattern.score is not None, setting.device.type != "cpu"
    return Case(
        ours=bind(functools.partial(attention, mask=pattern.mask, score=pattern.score), inputs),
        peers={name: bind(f, inputs) for name, f in peers(pattern, inputs[0], setting, backward=backward).items()},
        baseline=bind(functools.partial(attention, mask=masks.causal), inputs) if changes_scores else None,
        expected=bind(functools.partial(plain, pattern), inputs) if changes_scores or on_gpu else None,
        work=4 * pairs * shape.size * (BACKWARD_WORK if backward else 1),
        # A GPU's fp32 attention runs on matrix units, which its fp32 matrix product does not use.
        limit=None if on_gpu and shape.dtype == "fp32" else shape.dtype,
    )


def portable(shape: Shape, make_pattern: MakePattern, backward: bool, setting: Setting) -> Case:
    """The kernel that every GPU can run, even where this one has a faster one."""
    case = throughput(shape, make_pattern, backward, setting)

    def ours() -> Sequence[Tensor]:
        with _environment("TILEWRIGHT_GPU", "portable"):
            return case.ours()

    return dataclasses.replace(case, ours=ours)


def new_mask(shape: Shape, setting: Setting) -> Case:
    """Every call brings a mask that this process has never seen."""
    inputs = shape.inputs(setting)
    pattern = patterns.window(inputs[0].shape[2], shape.heads, setting.device)
    return Case(
        ours=lambda: [attention(*inputs, mask=_window_spelling(next(_unused_spellings)))],
        baseline=forward(functools.partial(attention, mask=_window_spelling(0)), inputs),
        expected=forward(functools.partial(plain, pattern), inputs),
    )


def compilation(shape: Shape, setting: Setting) -> Case:
    """Like `new_mask` with a backward pass, where nothing that was compiled before is on disk either."""
    inputs = shape.inputs(setting)
    pattern = patterns.window(inputs[0].shape[2], shape.heads, setting.device)
    bind = functools.partial(_backward, torch.randn_like(inputs[0]))

    def ours() -> Sequence[Tensor]:
        with tempfile.TemporaryDirectory() as cache, _environment("TILEWRIGHT_CACHE", cache):
            return bind(functools.partial(attention, mask=_window_spelling(next(_unused_spellings))), inputs)()

    def flex() -> Sequence[Tensor]:
        with mock.patch.object(torch.compiler.config, "force_disable_caches", True):
            return bind(compiled_flex(Pattern(mask_mod=_window_spelling(next(_unused_spellings))), inputs[0]), inputs)()

    expected = bind(functools.partial(plain, pattern), inputs)
    return Case(ours, {FLEX: flex} if setting.compiled_peers else {}, expected=expected)


def tiny(shape: Shape, setting: Setting) -> Case:
    """So little work that the cost of the call itself is what shows."""
    q, k, v = shape.inputs(setting)
    return Case(
        ours=lambda: [attention(q, k, v, mask=masks.causal)],
        peers={"SDPA": lambda: [scaled_dot_product_attention(q, k, v, is_causal=True)]},
        burst=100,
    )


def forward(attend: Attend, inputs: Sequence[Tensor]) -> Call:
    return lambda: [attend(*inputs)]


def _backward(grad: Tensor, attend: Attend, inputs: Sequence[Tensor]) -> Call:
    """The forward pass runs once, in the untimed first call."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = functools.cache(lambda: attend(*leaves))
    return lambda: torch.autograd.grad(output(), leaves, grad, retain_graph=True)


@contextlib.contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name, "")
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ[name] = before


_unused_spellings = itertools.count(1)


def _window_spelling(number: int) -> Callable[..., Tensor]:
    """The sliding window, as a different program for each number: a new constant alone would find the caches warm."""

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        visible = i >= j
        for digit in f"{number:06b}":
            visible = visible & (i - j < patterns.WINDOW if digit == "1" else i < j + patterns.WINDOW)
        return visible

    return mask
