"""The rows of the rows engine: norms, gated activations and rotary, where memory or the call itself is the limit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as compiler_config
from torch.nn import functional

from .. import gated, rms_norm, rotary
from .rows import READ, Call, Case, Row, Setting, Target

WIDTH, HEAD_SIZE, EPS, TINY_BURST = 4096, 128, 1e-6, 200
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
Formula = Callable[..., Tensor]


@dataclass(frozen=True)
class Operation:
    shapes: Callable[[int, int], list[tuple[int, ...]]]
    """Of the inputs, given the output's rows and width."""
    learned: int
    """How many of the inputs have gradients."""
    ours: Formula
    into: Formula
    """Ours again, with an output as the first argument."""
    peers: dict[str, Formula]


def _plain_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)


def _plain_gate(activation: Formula, x: Tensor) -> Tensor:
    g, u = x.chunk(2, -1)
    return activation(g) * u


def _plain_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, a * sin + b * cos), -1)


def _gate(name: str, activation: Formula) -> Operation:
    return Operation(
        lambda rows, width: [(rows, 2 * width)],
        1,
        partial(gated, gate=name),
        lambda out, x: gated(x, gate=name, out=out),
        {"eager": lambda x: _plain_gate(activation, x)},
    )


OPERATIONS = {
    "rms_norm": Operation(
        lambda rows, width: [(rows, width), (width,)],
        2,
        rms_norm,
        lambda out, x, weight: rms_norm(x, weight, out=out),
        {"eager": _plain_norm, "F.rms_norm": lambda x, weight: functional.rms_norm(x, weight.shape, weight, EPS)},
    ),
    "swiglu": _gate("swiglu", functional.silu),
    "geglu": _gate("geglu", functional.gelu),
    "rotary": Operation(
        lambda rows, width: [(rows, width // HEAD_SIZE, HEAD_SIZE), *[(rows, 1, HEAD_SIZE // 2)] * 2],
        1,
        rotary,
        lambda out, x, cos, sin: rotary(out, cos, sin, inplace=True),
        {"eager": _plain_rotary},
    ),
}


def _inputs(operation: Operation, rows: int, width: int, dtype: str, setting: Setting) -> list[Tensor]:
    shapes = operation.shapes(-(-rows // setting.shrink**2), width)
    inputs = [torch.randn(shape, device=setting.device) for shape in shapes]
    if operation.ours is rotary:
        inputs[1:] = inputs[1].cos(), inputs[1].sin()
    return [x.to(DTYPES[dtype]) for x in inputs]


def _forward(formula: Formula, inputs: Sequence[Tensor]) -> Call:
    return lambda: [formula(*inputs)]


def _backward(learned: int, upstream: Tensor, formula: Formula, inputs: Sequence[Tensor]) -> Call:
    leaves = [x.detach().requires_grad_(n < learned) for n, x in enumerate(inputs)]
    out = formula(*leaves)
    return lambda: torch.autograd.grad(out, leaves[:learned], upstream, retain_graph=True)


def _case(operation: Operation, rows: int, width: int, dtype: str, backward: bool, setting: Setting) -> Case:
    inputs = _inputs(operation, rows, width, dtype, setting)
    out = operation.ours(*inputs)
    bind: Any = partial(_backward, operation.learned, torch.randn_like(out)) if backward else _forward
    formulas = dict(operation.peers)
    if setting.compiled_peers:
        # Each row compiles anew, for its own shapes.
        torch.compiler.reset()
        formulas["compiled"] = torch.compile(formulas["eager"], dynamic=False)
    # A backward pass that is repeated must not reuse the memory of what it saved.
    with compiler_config.patch(donated_buffer=False):
        peers = {name: bind(formula, inputs) for name, formula in formulas.items()}
        for call in peers.values():
            call()
    ours = bind(operation.ours, inputs)
    if rows == 1:
        return Case(ours, peers, burst=TINY_BURST)
    saves_input = backward and operation.ours is not rotary
    return Case(ours, peers, work=inputs[0].nbytes * (2 if saves_input else 1) + out.nbytes, limit=READ)


def _into_case(operation: Operation, rows: int, setting: Setting) -> Case:
    inputs = _inputs(operation, rows, WIDTH, "bf16", setting)
    out = inputs[0].clone() if operation.ours is rotary else operation.ours(*inputs)
    moved = inputs[0].nbytes + out.nbytes
    source, target = torch.ones(2, moved // 2, dtype=torch.uint8, device=setting.device)
    return Case(
        ours=lambda: [operation.into(out, *inputs)],
        baseline=lambda: [target.copy_(source)],
        expected=_forward(operation.peers["eager"], inputs),
        work=moved,
        limit=READ,
    )


def _row(name: str, rows: int, width: int, dtype: str, backward: bool, target: Target, *, full_only: bool) -> Row:
    title = f"rows {name} {dtype} {rows}x{width} {'backward' if backward else 'forward'}"
    build = partial(_case, OPERATIONS[name], rows, width, dtype, backward)
    return Row(title, f"{dtype} {rows} x {width}", build, target, full_only=full_only)


def _rows(many: int, target: Target, *, on_cpu: bool) -> Iterator[Row]:
    for name, operation in OPERATIONS.items():
        for backward in (False, True):
            extra = name == "geglu" or (backward and on_cpu)
            yield _row(name, many, WIDTH, "bf16", backward, target, full_only=extra)
            yield _row(name, 1, WIDTH, "bf16", backward, Target(speedup=1.5), full_only=extra or not on_cpu)
            if name != "geglu":
                yield _row(name, many // 2, WIDTH, "fp32", backward, target, full_only=True)
                yield _row(name, many - 97, 2944, "fp16", backward, target, full_only=True)
        if on_cpu:
            title, build = f"rows {name} bf16 {many}x{WIDTH} into", partial(_into_case, operation, many)
            yield Row(title, "bf16, into a given output", build, Target(share_of_baseline=0.85), "copy", True)


ROWS = {
    "cpu": tuple(_rows(4096, Target(speedup=2), on_cpu=True)),
    "cuda": tuple(_rows(32768, Target(share_of_limit=0.95), on_cpu=False)),
}
