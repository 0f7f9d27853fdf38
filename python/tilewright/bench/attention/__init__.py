"""The attention rows and their targets."""

import itertools
from collections.abc import Iterator
from functools import partial

from ..rows import Row, Target
from . import cases, patterns
from .cases import MakePattern, Shape
from .peers import CUDNN, FLASH, FLEX

FORWARD_LIMIT = Target(speedup=2.2, share_of_limit=0.85)
NEAR_LIMIT = Target(share_of_limit=0.8)
SPARSE_FORWARD = Target(speedup=12, over="SDPA")
SPARSE_BACKWARD = Target(speedup=8, over="SDPA")
NEAR_CAUSAL = Target(share_of_baseline=0.8)
SWEPT_LENGTHS = (512, 2048, 8192, 32768)

# Each pattern with its forward and its backward target.
Table = dict[str, tuple[MakePattern, Target, Target]]
MASKS: Table = {
    "causal": (patterns.causal, FORWARD_LIMIT, NEAR_LIMIT),
    "full": (patterns.full, FORWARD_LIMIT, NEAR_LIMIT),
    "window 256": (patterns.window, SPARSE_FORWARD, SPARSE_BACKWARD),
    "ten documents": (patterns.documents, SPARSE_FORWARD, SPARSE_BACKWARD),
}
SCORES: Table = {
    "alibi": (patterns.alibi, NEAR_CAUSAL, NEAR_CAUSAL),
    "soft-cap": (patterns.softcap, NEAR_CAUSAL, NEAR_CAUSAL),
    "own score": (patterns.own_score, NEAR_CAUSAL, NEAR_CAUSAL),
}
FP32: Table = {"causal": (patterns.causal, NEAR_LIMIT, NEAR_LIMIT)}


def _throughput_rows(shape: Shape, table: Table, tag: str = "") -> Iterator[Row]:
    """A tag marks a shape that only the full run has."""
    for name, (pattern, *targets) in table.items():
        for direction, target in zip(("forward", "backward"), targets, strict=True):
            backward, changes_scores = direction == "backward", name in SCORES
            yield Row(
                name=f"attention {shape.dtype} {name} {direction} {tag}".strip(),
                shape=str(shape),
                build=partial(cases.throughput, shape, pattern, backward),
                target=target,
                baseline_name="causal" if changes_scores else None,
                full_only=bool(tag) or (backward and changes_scores),
            )


def _cpu_rows() -> Iterator[Row]:
    yield from _throughput_rows(Shape("bf16", 1, 16, 4, 2048, 128), MASKS | SCORES)
    yield from _throughput_rows(Shape("fp32", 1, 16, 16, 2048, 64), FP32)

    small, tiny = Shape("bf16", 1, 4, 1, 1024, 64), Shape("fp32", 1, 2, 2, 8, 32)
    first_call = Target(seconds_over_baseline=0.02)
    yield Row("attention new mask", str(small), partial(cases.new_mask, small), first_call, "later calls")
    yield Row("attention tiny call", str(tiny), partial(cases.tiny, tiny), Target(speedup=1, over="SDPA"))

    yield from _throughput_rows(Shape("bf16", 1, 14, 2, 2311, 96), MASKS, "odd")
    yield from _throughput_rows(Shape("fp32", 3, 5, 5, 1499, 80), FP32, "odd")
    yield from _throughput_rows(Shape("bf16", 1, 16, 4, 2048, 128, transposed=True), MASKS, "transposed")
    yield from _throughput_rows(Shape("fp32", 1, 16, 16, 2048, 64, transposed=True), FP32, "transposed")


def _gpu_rows() -> Iterator[Row]:
    over_cudnn, over_flex = Target(speedup=1.1, over=CUDNN), (Target(2, FLEX), Target(1.6, FLEX))
    dense: Table = {
        "causal": (patterns.causal, over_cudnn, over_cudnn),
        "full": (patterns.full, over_cudnn, over_cudnn),
    }
    flexible: Table = {
        "window 1024": (partial(patterns.window, size=1024), *over_flex),
        "ten documents": (patterns.documents, *over_flex),
        "alibi": (patterns.alibi, *over_flex),
        "soft-cap": (patterns.softcap, *over_flex),
    }
    shape = Shape("bf16", 2, 32, 8, 8192, 128)
    yield from _throughput_rows(shape, dense | flexible)
    for direction in ("forward", "backward"):
        build = partial(cases.portable, shape, patterns.causal, direction == "backward")
        yield Row(f"attention bf16 causal {direction} portable", str(shape), build, Target(speedup=0.9, over=FLASH))
    fp32: Table = {"causal": (patterns.causal, Target(4, "SDPA"), Target(3, "SDPA"))}
    yield from _throughput_rows(Shape("fp32", 2, 16, 16, 4096, 64), fp32)

    tiny = Shape("bf16", 1, 2, 2, 8, 64)
    yield Row("attention tiny call", str(tiny), partial(cases.tiny, tiny), Target(speedup=1, over="SDPA"))

    small = Shape("bf16", 1, 8, 8, 2048, 128)
    yield Row("attention new mask", str(small), partial(cases.compilation, small), Target(3, FLEX), full_only=True)

    yield from _throughput_rows(Shape("bf16", 3, 28, 4, 5003, 96), dense, "odd")
    yield from _throughput_rows(Shape("bf16", 2, 32, 8, 8192, 128, transposed=True), dense, "transposed")
    for length, size, transposed in itertools.product(SWEPT_LENGTHS, (64, 128), (False, True)):
        shape = Shape("bf16", max(SWEPT_LENGTHS) // length, 16, 4, length, size, transposed)
        tag = f"sweep {length}x{size} {'transposed' if transposed else 'contiguous'}"
        yield from _throughput_rows(shape, dense if transposed else dense | flexible, tag)


ROWS = {"cpu": tuple(_cpu_rows()), "cuda": tuple(_gpu_rows())}
