"""Restores a model's modules and configs when `patch` raises."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from .configs import configs_of


@contextmanager
def restore_on_error(model: nn.Module) -> Iterator[None]:
    """Undoes changes of classes, attributes, parameters and hooks. Tensors are held by reference, not copied."""
    objects = [(each, type(each), dict(vars(each))) for each in (*model.modules(), *configs_of(model))]
    # These are restored in place, because hook handles refer to them.
    containers = [
        (value, copy.copy(value))
        for _, _, attributes in objects
        for name, value in attributes.items()
        if name.startswith("_") and isinstance(value, dict | set)
    ]
    try:
        yield
    except BaseException:
        for each, kind, attributes in objects:
            object.__setattr__(each, "__class__", kind)
            vars(each).clear()
            vars(each).update(attributes)
        for container, contents in containers:
            container.clear()
            container.update(contents)
        raise
