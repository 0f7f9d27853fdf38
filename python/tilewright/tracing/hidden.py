"""Finds the operations that Dynamo puts in its graph without showing them to a TorchFunctionMode.

Those are `abs(x)`, `+x` and unpacking (`a, b = row`). Import this only while compiling: importing Dynamo is slow.
"""

import operator
from typing import Any

import torch
from torch._dynamo.comptime import comptime

_answers: list[str] = []


def _search_graph(context: Any) -> None:
    node = context.get_local("tensor").as_proxy().node
    known, marks = ([proxy.node for proxy in context.get_local(name).as_proxy()] for name in ("known", "marks"))
    derived = set(known)
    for other in node.graph.nodes:
        if derived.intersection(other.all_input_nodes) and isinstance(other.meta.get("example_value"), torch.Tensor):
            derived.add(other)
    steps, earlier = "", 0
    while node in derived and node not in known:
        steps = f" {_step(node)}{steps}"
        earlier = sum(mark < node for mark in marks)
        node = next(source for source in node.all_input_nodes if source in derived)
    _answers.append(f"{known.index(node) if node in known else -1} {earlier}{steps}")


def _step(node: torch.fx.Node) -> str:
    if node.target is operator.getitem and isinstance(node.args[1], int):
        return str(node.args[1])
    name = getattr(node.target, "__name__", str(node.target))
    return name if node.target in (operator.abs, operator.pos) else f"{name}()"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _take_answer() -> str:
    """Text, because Dynamo takes only flat results as true constants."""
    return _answers.pop()


def origin(tensor: torch.Tensor, known: list[torch.Tensor], marks: list[torch.Tensor]) -> tuple[int, int, list[str]]:
    """Which known tensor this one was made from (or -1), how many of the marks existed by then, and the steps.

    A step is `abs`, `pos`, the index of an unpacked element, or `name()` for an operation that cannot be recovered.
    """
    comptime(_search_graph)  # reads the parameters above, and cannot return a value
    source, earlier, *steps = _take_answer().split(" ")
    return int(source), int(earlier), steps
