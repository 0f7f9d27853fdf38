"""Recognises layers by their code. transformers copies a layer verbatim from model to model, so one original stands for
all its copies, and a layer that differs in anything is left alone."""

import dis
import importlib
import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

from torch import nn

Form = TypeVar("Form")
_DEPTH = 2


def form_of(subject: Any, originals: Mapping[str, Form]) -> Form | None:
    """What is known of the original that a class or function is a copy of. Keys read like "llama.LlamaMLP"."""
    found = _fingerprint(subject)
    return next(
        (form for path, form in originals.items() if found and found == _fingerprint(_original(path), True)), None
    )


def clear_fingerprints() -> None:
    """Code may have been monkey-patched since the last `patch`."""
    _fingerprint.cache_clear()


def is_from_transformers(function: Any) -> bool:
    """Or from PyTorch. It reads the function's globals, because `functools.wraps` copies `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(("transformers.", "torch."))


def get_global_functions(function: Any) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yields the name, the value and the namespace of each global that the undecorated `function` refers to."""
    function = inspect.unwrap(function)
    if isinstance(function, FunctionType):
        scope = function.__globals__
        yield from ((name, scope[name], scope) for name in function.__code__.co_names if name in scope)


def _original(path: str) -> Any:
    model, name = path.split(".")
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name, None)


@cache
def _fingerprint(subject: Any, is_original: bool = False) -> tuple[Any, ...] | None:
    if isinstance(subject, type):
        return _instructions(getattr(subject, "forward", None), subject, _DEPTH, is_original)
    if isinstance(subject, nn.Module):  # the `kernels` package wraps functions in modules
        subject = inspect.getclosurevars(type(subject).forward).nonlocals.get("func")
    return _instructions(subject, None, _DEPTH, is_original)


def _instructions(function: Any, owner: type | None, depth: int, is_original: bool) -> tuple[Any, ...] | None:
    """All that a function does, with the helpers that it calls, but for the names of its variables."""
    if not isinstance(function, FunctionType) or depth == 0:
        return None
    if is_original and not is_from_transformers(function):
        return ()  # The original was monkey-patched, so nothing matches it.
    code = function.__code__
    steps = [
        (step.opname, step.arg if step.opcode in dis.haslocal else step.argval) for step in dis.get_instructions(code)
    ]
    helpers = [getattr(owner, name, None) or function.__globals__.get(name) for name in code.co_names]
    nested = [_instructions(each, owner, depth - 1, is_original) for each in helpers]
    return code.co_argcount, function.__defaults__, steps, nested
