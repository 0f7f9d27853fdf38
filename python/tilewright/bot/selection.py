"""`kernel[backends]`, as the bot and `tilewright build` take it."""

import difflib
import re
from collections.abc import Iterable

BACKENDS = ("cpu", "cuda", "metal", "rocm", "xpu")

# Each kernel's backends. None asks for all that it has.
Selection = dict[str, frozenset[str] | None]

_ITEM = re.compile(r"(?P<kernel>[A-Za-z0-9_][A-Za-z0-9_-]*)(\[(?P<backends>[^\[\]]*)\])?")


def parse_selection(items: Iterable[str]) -> Selection:
    """A repeated kernel gets the union of its backends."""
    selection: Selection = {}
    for item in items:
        match = _ITEM.fullmatch(item)
        if not match:
            raise ValueError(f"`{item}` is not of the form `kernel` or `kernel[cpu,cuda]`, with no spaces")
        kernel = match["kernel"]
        backends = None if match["backends"] is None else frozenset(match["backends"].split(","))
        if unknown := sorted((backends or frozenset()).difference(BACKENDS)):
            what = f"the unknown backend `{unknown[0]}`" if unknown[0] else "an empty backend"
            raise ValueError(f"`{item}` names {what}; the backends are {', '.join(BACKENDS)}")
        earlier = selection.get(kernel, backends)
        selection[kernel] = None if backends is None or earlier is None else earlier | backends
    return selection


def describe_unknown(kernel: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(kernel, known, n=1)
    return f"there is no kernel `{kernel}`" + (f"; did you mean `{close[0]}`?" if close else "")
