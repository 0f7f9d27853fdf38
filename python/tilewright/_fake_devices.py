"""Registers the kernels that give only shapes, for operators whose tensors all share a device."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ._native import NAMESPACE, ops


def register_fake(name: str, kernel: Callable[..., Any]) -> None:
    """One tensor on the meta device brings a whole call here, whose empty results must not pass for real ones."""
    parameters = [argument.name for argument in getattr(ops, name).default._schema.arguments]

    def checked(*arguments: Any, **keywords: Any) -> Any:
        (first, device), *others = _devices(dict(zip(parameters, arguments, strict=False)) | keywords)
        for each, other in others:
            if other != device:
                raise RuntimeError(f"{name}: {each} is on {other}, but {first} is on {device}")
        return kernel(*arguments, **keywords)

    torch.library.register_fake(f"{NAMESPACE}::{name}", checked)


def _devices(arguments: dict[str, Any]) -> Iterator[tuple[str, torch.device]]:
    for name, argument in arguments.items():
        if isinstance(argument, Tensor):
            yield name, argument.device
        elif isinstance(argument, list):
            # Lists hold captured tensors, of which a 0-d one may stay on the CPU.
            yield from ((name, x.device) for x in argument if isinstance(x, Tensor) and (x.dim() or not x.is_cpu))
