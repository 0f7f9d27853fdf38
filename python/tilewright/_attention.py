"""`attention` and `explain`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._arguments import OPTIONS, check_biases, check_options, draw_seed, leading_arguments, precision_flags
from ._autograd import differentiable_attention
from ._cache import Append, append_before_attention
from ._gradients import is_recording
from ._native import BATCH_INVARIANT, DETERMINISTIC, RETURN_LSE, RETURN_MAX, ops
from .tracing import Mask, Score, program_of

_forward = ops.attention.default
_plain = ops.attention_plain.default._op
_is_tracing = torch.compiler.is_dynamo_compiling
_is_autocasting = torch._C._is_any_autocast_enabled


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Callable[..., Any] | None = None,
    score: Callable[..., Any] | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    return_max: bool = False,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    key_starts: Tensor | None = None,
    key_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    append: Append | None = None,
    key_splits: int = 0,
    batch_invariant: bool = False,
    deterministic: bool = False,
    precision: str | None = None,
) -> Any:
    """`softmax(score(scale * query @ key.T)) @ value`, over the keys that `mask` shows.

    Args:
        query: [B,Hq,L,E].
        key: [B or 1,Hk,S,E], where Hk divides Hq.
        value: [B or 1,Hk,S,Ev].
        mask: `mask(b, h, i, j) -> bool`, true where query i sees key j; see `tilewright.masks`.
        score: `score(x, b, h, i, j) -> float`, applied to each scaled score; see `tilewright.scores`.
        scale: defaults to `E ** -0.5`.
        return_lse: also return each row's log-sum-exp, [B,Hq,L], which is differentiable.
        return_max: also return each row's largest score, [B,Hq,L].
        sinks: [Hq], a logit per head that joins the softmax's denominator only.
        dropout: the probability of dropping an attention weight.
        seed: one int64 that decides what is dropped; by default it is drawn from PyTorch's generator.
        query_offsets, key_offsets: [N+1], where each of N packed sequences starts.
        key_starts, key_lengths: [N]; only key slots from the start up to the length exist.
        page_table: [N,max_pages]; key and value are then [pages,Hk,page_size,E].
        key_scale, value_scale: one-element fp32 factors for FP8 keys and values.
        append: new keys and values to write after `key_lengths` first, perhaps with rotary.
        key_splits: split the keys this many ways; 0 chooses.
        batch_invariant: make a row's bits independent of its batch and of how its prompt was chunked.
        deterministic: make GPU gradients repeat bit for bit, as CPU results always do.
        precision: "ieee" or "tf32", for float32 on a GPU. By default NVIDIA and Intel follow PyTorch's settings.

    Returns:
        The output [B,Hq,L,Ev], or a tuple of it, then the log-sum-exp and the largest score as requested.
    """
    if append is not None:
        if key_offsets is not None:
            raise ValueError("attention: append needs a dense or paged cache, not key_offsets")
        placement = {"key_starts": key_starts, "page_table": page_table, "offsets": query_offsets}
        placement |= {"key_scale": key_scale, "value_scale": value_scale}
        query, key_lengths = append_before_attention(append, query, key, value, key_lengths, **placement)

    dense = query_offsets is key_offsets is key_starts is key_lengths is page_table is None
    if (
        dense
        and score is None
        and sinks is key_scale is value_scale is None
        and not (return_lse or return_max or dropout or key_splits or batch_invariant or precision)
        and type(query) is type(key) is type(value) is Tensor
        and not (query.requires_grad or key.requires_grad or value.requires_grad)
        and (query.is_cpu or query.dtype is not torch.float32)
        and (scale is None or type(scale) is float)
        and not (_is_tracing() or _is_autocasting() or is_recording())
        and forward_ad._current_level < 0
    ):
        # Nothing needs converting or recording, and the shortest way to the kernel halves a tiny call's time.
        if mask is None:
            return _plain(query, key, value, "", None, scale)
        if type(mask) is Mask:
            program = mask.fixed_program or program_of(mask, Mask, query)
            if not (program.captures or program.floats):
                return _plain(query, key, value, program.text, program.ints or None, scale)
            mask = mask if program is mask.fixed_program else Mask(mask.function, program)

    arguments = leading_arguments(query, key, value, mask, score, scale)
    flags = (
        (RETURN_LSE if return_lse else 0)
        | (RETURN_MAX if return_max else 0)
        | (BATCH_INVARIANT if batch_invariant else 0)
        | (DETERMINISTIC if deterministic else 0)
        | precision_flags(query, precision)
    )
    if score is not None and dense and isinstance(score, Score) and score.biases:
        check_biases(score, query, key)

    # Each argument passed to an operator costs time, so the common call leaves the options out.
    options: tuple[Any, ...] = ()
    if not (dense and sinks is key_scale is value_scale is None) or dropout or key_splits:
        if dropout and seed is None:
            seed = draw_seed(query)
        options = (sinks, dropout, seed, query_offsets, key_offsets, key_starts, key_lengths, page_table)
        options += (key_scale, value_scale, key_splits)
        check_options(options)

    learning = query.requires_grad or key.requires_grad or value.requires_grad
    if not learning and (arguments[5] or options):
        learning = _any_requires_grad((*arguments[5], sinks, key_scale, value_scale))
    # Forward-mode tangents do not set requires_grad; autograd must see them in order to refuse them.
    if (learning and torch.is_grad_enabled()) or forward_ad._current_level >= 0 or is_recording():
        results = differentiable_attention(*arguments, flags, *options)
    else:
        results = _forward(*arguments, flags, *options)
    return tuple(results) if return_lse or return_max else results[0]


def _any_requires_grad(tensors: tuple[Tensor | None, ...]) -> bool:
    for tensor in tensors:  # noqa: SIM110 (a generator would double the time)
        if tensor is not None and tensor.requires_grad:
            return True
    return False


class Explanation(dict[str, str]):
    """Facts about an attention call, by name. Prints as one line for each."""

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {value}" for name, value in self.items())


def explain(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Explanation:
    """Says which kernel `attention` would run for the same arguments, and how, without running it."""
    call = inspect.signature(attention).bind(query, key, value, **options)
    call.apply_defaults()
    given = call.arguments
    if given["dropout"] and given["seed"] is None:
        given["seed"] = query.new_zeros(1, dtype=torch.int64)
    bits = {"return_lse": RETURN_LSE, "return_max": RETURN_MAX}
    bits |= {"batch_invariant": BATCH_INVARIANT, "deterministic": DETERMINISTIC}
    trailing = tuple(given[name] for name in OPTIONS)
    check_options(trailing)
    arguments = leading_arguments(query, key, value, given["mask"], given["score"], given["scale"])
    flags = sum(bit for name, bit in bits.items() if given[name]) | precision_flags(query, given["precision"])
    text = ops.attention_explain(*arguments, flags, *trailing)
    facts = Explanation(line.split(": ", 1) for line in text.splitlines())
    with_captures = facts.pop("backward kernel if captures learn", None)
    # A mask's captures come first, and get no gradient.
    mask, captures = arguments[3], arguments[5]
    if with_captures and _any_requires_grad(tuple(captures[mask.count("tensor ") :])):
        facts["backward kernel"] = with_captures
    return facts
