"""The mixture of experts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._gradients import check_tensors, differentiable, is_learning
from .._native import ops
from .._quant.tensor import Quantized, split
from ..tracing import Gate, gate_arguments
from .arguments import CONCATENATED, INTERLEAVED, SINGLE, flags_of, operand
from .autograd import apply_moe
from .parallel import across_group
from .quantized import dequantize_operand, weights_operand


def moe(
    x: Tensor,
    w_up: Tensor | Quantized,
    w_down: Tensor | Quantized,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gate: str | Gate | Callable[..., Any] = "swiglu",
    interleaved: bool = False,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    token_ids: Tensor | None = None,
    weigh_input: bool = False,
    group: Any = None,
    batch_invariant: bool = False,
    precision: str | None = None,
) -> Tensor:
    """For each token, the weighted sum over its experts of `gate(x @ w_up.T + b_up) @ w_down.T + b_down`.

    x is [T, H], w_up [E, 2I, H] and w_down [E, H, I]; transposed views are read as they lie. The gate's first inputs
    are the first half of w_up's rows, or the even ones if `interleaved`. With w_up [E, I, H], `gate` is an activation.
    Either may be quantised. A call that needs gradients then dequantises it first.

    expert_ids and expert_weights are [T, K], or [P] with ascending `token_ids` [P]. An id of -1 or E adds nothing.
    With `weigh_input`, the weights multiply x instead of the results.

    With a `torch.distributed` group, each process gives its own tokens and an equal run of the experts, and ids count
    through all of them.
    """
    options = gate, interleaved, batch_invariant, precision
    arguments = _arguments(x, w_up, w_down, b_up, b_down, expert_weights, expert_ids, token_ids, *options)
    run = _weigh_input if weigh_input else _run
    return run(*arguments) if group is None else _run_across(group, run, *arguments)


def explain_moe(
    x: Tensor,
    w_up: Tensor | Quantized,
    w_down: Tensor | Quantized,
    expert_ids: Tensor,
    expert_weights: Tensor,
    **options: Any,
) -> str:
    """Names the kernels that `moe` would run on these arguments."""
    given = moe.__kwdefaults__ | options  # type: ignore[operator]
    if unknown := given.keys() - moe.__kwdefaults__:  # type: ignore[operator]
        raise TypeError(f"explain_moe: moe has no option {min(unknown)!r}")
    tensors = x, w_up, w_down, given["b_up"], given["b_down"], expert_weights, expert_ids, given["token_ids"]
    settings = [given[name] for name in ("gate", "interleaved", "batch_invariant", "precision")]
    return str(ops.moe_explain.default(*_with_codes(*_arguments(*tensors, *settings))))


def _arguments(*given: Any) -> tuple[Any, ...]:
    x, w_up, w_down, b_up, b_down, weights, ids, token_ids, gate, interleaved, batch_invariant, precision = given
    check_tensors(
        "moe",
        {"x": x, "w_up": split(w_up)[0], "w_down": split(w_down)[0], "expert_ids": ids, "expert_weights": weights},
        b_up=b_up,
        b_down=b_down,
        token_ids=token_ids,
    )
    layout = INTERLEAVED if interleaved else CONCATENATED
    if w_up.dim() == w_down.dim() == 3 and w_up.shape[1] == w_down.shape[2] != 0:
        if interleaved or gate == "swiglu":
            raise ValueError(
                f"moe: a gate needs w_up to give twice the features that w_down takes (w_up {list(w_up.shape)}, w_down "
                f"{list(w_down.shape)}); for experts without a gate, name an activation, as in gate='gelu'"
            )
        layout = SINGLE
    tensors = (
        operand(x),
        weights_operand(w_up),
        weights_operand(w_down),
        operand(b_up),
        operand(b_down),
        weights,
        ids,
        token_ids,
    )
    flags = flags_of("moe", tensors[0], batch_invariant, precision)
    return *tensors, *gate_arguments(gate, 1 if layout == SINGLE else 2, x), layout, flags


def _with_codes(x: Tensor, w_up: Any, w_down: Any, *rest: Any) -> tuple[Any, ...]:
    (up, up_format), (down, down_format) = split(w_up), split(w_down)
    return x, up, down, *rest, *up_format, *down_format


def _apply_quantized(x: Tensor, up: Tensor, down: Tensor, *rest: Any) -> Any:
    w_up, w_down = (
        dequantize_operand("moe", up, rest[-12:-6], x.dtype),
        dequantize_operand("moe", down, rest[-6:], x.dtype),
    )
    return apply_moe(x, w_up, w_down, *rest[:-12])


_differentiable = differentiable("moe", apply_moe)
_differentiable_quantized = differentiable("quantized_moe", _apply_quantized)


def _run_quantized(*inputs: Any) -> Tensor:
    arguments = _with_codes(*inputs)
    learning = is_learning(*arguments[:6], *arguments[-12:-9], *arguments[-6:-3])
    out: Tensor = (_differentiable_quantized if learning else ops.quantized_moe.default)(*arguments)
    return out


def _run(*arguments: Any) -> Tensor:
    if isinstance(arguments[1], Quantized) or isinstance(arguments[2], Quantized):
        return _run_quantized(*arguments)
    out: Tensor = (_differentiable if is_learning(*arguments[:6]) else ops.moe.default)(*arguments)
    return out


def _weigh_input(x: Tensor, *arguments: Any) -> Tensor:
    """Each pair becomes a token of its own. Models that do this choose one expert per token, so that copies little."""
    weights, ids, token_ids = arguments[4:7]
    if token_ids is not None or x.dim() != 2 or ids.dim() != 2 or not ids.shape == weights.shape or len(ids) != len(x):
        raise ValueError("moe: weigh_input needs x [T, H], expert_ids and expert_weights [T, K], and no token_ids")
    rows = operand((x[:, None] * weights[..., None]).to(x.dtype).flatten(0, 1))
    ones = weights.new_ones(1).expand(ids.numel())
    out = _run(rows, *arguments[:4], ones, ids.flatten(), *arguments[6:])
    return out if ids.shape[1] == 1 else out.unflatten(0, ids.shape).sum(1)


def _run_across(group: Any, run: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    if arguments[6] is not None:
        raise ValueError("moe: token_ids cannot be used with a group")

    def local(rows: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if run is _weigh_input:
            return run(rows, *arguments[:4], weights, ids, *arguments[6:])
        # Most of a token's experts are elsewhere, and those pairs should take no memory here.
        tokens, choices = (ids >= 0).nonzero(as_tuple=True)
        return run(rows, *arguments[:4], weights[tokens, choices], ids[tokens, choices], tokens, *arguments[7:])

    return across_group(local, x, arguments[5], arguments[4], len(arguments[0]), group)
