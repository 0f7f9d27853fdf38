"""What cannot be traced, and what to write instead."""


class TraceError(RuntimeError):
    """A mask or score function does something that a kernel cannot.

    Not a TypeError, which a tensor's operators would turn into NotImplemented.
    """


_NUMBER = "use torch functions, such as torch.exp(x), x.float() or x.long(), in place of math.*, float() and int()"
_ADVICE = {
    "__bool__": (
        "`if`, `and`, `or`, `not`, min(), max() or a chained comparison (__bool__)",
        "write torch.where(c, a, b), a & b, a | b, ~a, torch.minimum(a, b), torch.maximum(a, b) or (a < x) & (x < b)",
    ),
    "__float__": ("float() or a math.* function (__float__)", _NUMBER),
    "__int__": ("int()", _NUMBER),
    "__index__": ("a list index or range() (__index__)", "put the values in a tensor and index that"),
    "__contains__": ("`in` (__contains__)", "write (values == x).any()"),
    "item": (".item()", "keep the value as a tensor: it can index tensors and take part in arithmetic"),
    "tolist": (".tolist()", "keep the value as a tensor and index it"),
    "detach": (".detach()", "detach the captured tensor before indexing it"),
}
_GENERAL_ADVICE = "write it with arithmetic, comparisons, torch.where and indexing, or precompute a tensor and index it"


def untraceable(name: str) -> TraceError:
    what, advice = _ADVICE.get(name, (f"the operation `{name}`", _GENERAL_ADVICE))
    return TraceError(f"cannot trace {what} on a value that depends on the score or an index; {advice}")


def write_to_capture(name: str) -> TraceError:
    return TraceError(
        f"cannot trace `{name}`, which writes to a captured tensor; "
        "compute a new value (y = t + x), or edit the tensor outside the function"
    )


def random_operation(name: str) -> TraceError:
    return TraceError(
        f"cannot trace the random operation `{name}`; "
        "pass dropout= to attention, or draw a tensor outside the function and index it"
    )


def own_derivative(name: str) -> TraceError:
    return TraceError(
        f"cannot trace `{name}` under no_grad or in an autograd.Function, as the kernel differentiates the formula "
        "itself; write the formula with plain operations"
    )
