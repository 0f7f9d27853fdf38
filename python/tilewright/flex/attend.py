"""`flex_attention`."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask, _identity

from .._attention import attention
from .options import engine_options
from .visibility import mask_of


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """PyTorch's `flex_attention`, fused with or without `torch.compile`, and differentiable on every device.

    Returns:
        The output; `(output, lse)` with `return_lse`; or `(output, AuxOutput)` with `return_aux`.
    """
    lengths = _checked_lengths(query, key, value, enable_gqa)
    options = engine_options(kernel_options) if kernel_options else {}
    options["mask"] = None if block_mask is None else mask_of(block_mask, query, lengths)
    options["score"] = None if score_mod is _identity else score_mod
    if return_aux is None:
        if return_lse and not torch.compiler.is_compiling():
            _warn_about_return_lse()
        return attention(query, key, value, scale=scale, return_lse=return_lse, **options)
    if return_lse:
        raise ValueError("flex_attention: give return_aux or the deprecated return_lse, not both")
    lse, maximum = return_aux.lse, return_aux.max_scores
    results = attention(query, key, value, scale=scale, return_lse=lse, return_max=maximum, **options)
    if not (lse or maximum):
        return results, AuxOutput()
    return results[0], AuxOutput(results[1] if lse else None, results[-1] if maximum else None)


@functools.cache
def _warn_about_return_lse() -> None:
    warnings.warn("return_lse is deprecated; use return_aux=AuxRequest(lse=True)", FutureWarning, stacklevel=3)


def _checked_lengths(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, int]:
    """Makes the checks for which callers expect one of PyTorch's exception types. The engine makes the rest."""
    if query.is_nested or key.is_nested or value.is_nested:
        raise NotImplementedError("flex_attention: nested tensors are not supported; pack them and mask by document")
    q, k = query.shape, key.shape
    if len(q) != 4 or len(k) != 4 or value.dim() != 4:
        shapes = f"query {list(q)}, key {list(k)}, value {list(value.shape)}"
        raise NotImplementedError(f"flex_attention: query, key and value must have 4 dimensions ({shapes})")
    if not query.device == key.device == value.device:
        raise ValueError(f"flex_attention: query is on {query.device}, key on {key.device}, value on {value.device}")
    if q[3] != k[3]:
        problem = "query and key must have the same head size"
    elif q[1] != k[1] and not enable_gqa:
        problem = "query and key must have the same number of heads, unless enable_gqa=True"
    elif q[1] != k[1] and (k[1] == 0 or q[1] % k[1] != 0):
        problem = "key's number of heads must divide query's"
    elif q[0] != k[0] and k[0] != 1:
        problem = "key's batch must be query's, or 1"
    else:
        return q[2], k[2]
    raise ValueError(f"flex_attention: {problem} (query {list(q)}, key {list(k)})")
