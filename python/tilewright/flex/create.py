"""`create_block_mask` and `create_mask`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._builtin import checked_int
from ..tracing import Mask
from ..tracing.handles import parameter_count
from .block_mask import BlockMask, block_sizes
from .states import FULL, PARTIAL, Pair, as_lists, classify

Mod = Callable[..., Tensor]


def create_block_mask(
    mask_mod: Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | Pair = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """Lists the blocks in which `mask_mod(b, h, q_idx, kv_idx)` shows some or all pairs, without a dense mask.

    `_compile` and the two `dq_` options serve PyTorch's own kernels, and change nothing here.
    """
    if parameter_count(mask_mod) not in (4, None):
        raise AssertionError("create_block_mask: mask_mod must have 4 parameters without defaults")
    size = block_sizes(BLOCK_SIZE)
    states = _states(_strict(mask_mod), B, H, Q_LEN, KV_LEN, size, device)
    # Positions past the end count as hidden, so a ragged block is never full. Slices keep lengths symbolic.
    states[:, :, Q_LEN // size[0] :].clamp_(max=PARTIAL)
    states[:, :, :, KV_LEN // size[1] :].clamp_(max=PARTIAL)
    lists, transposes = as_lists(states, separate_full_blocks), as_lists(states.mT, separate_full_blocks)
    order = dq_kv_order if compute_dq_write_order else None
    return BlockMask((Q_LEN, KV_LEN), *lists, *transposes, size, mask_mod, dq_kv_order_spt=order)


def create_mask(
    mod_fn: Mod, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, device: torch.device | str | int | None = None
) -> Tensor:
    """The bools [B,H,Q_LEN,KV_LEN] of a mask_mod, or where a score_mod does not turn a score of 0 into -inf."""
    return _states(as_mask("create_mask: mod_fn", mod_fn), B, H, Q_LEN, KV_LEN, (1, 1), device) == FULL


def as_mask(name: str, mod_fn: Mod) -> Mod:
    """A mask_mod for the pairs that a mod of either kind shows."""
    count = parameter_count(mod_fn)
    if count not in (4, 5, None):
        raise AssertionError(f"{name} must have 4 or 5 parameters without defaults, not {count}")

    def keeps_score(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return mod_fn(b.new_zeros((), dtype=torch.float32), b, h, i, j) != -math.inf

    return keeps_score if count == 5 else _strict(mod_fn)


def _states(mask: Mod, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, size: Pair, device: Any) -> Tensor:
    batch, heads = 1 if B is None else checked_int("B", B, 0), 1 if H is None else checked_int("H", H, 0)
    lengths = checked_int("Q_LEN", Q_LEN, 0), checked_int("KV_LEN", KV_LEN, 0)
    return classify(mask, batch, heads, lengths, size, _default_device() if device is None else device)


def _default_device() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def _strict(mask_mod: Mod) -> Mod:
    """The same mask, with the exceptions that PyTorch raises for a result of the wrong type."""

    def checked(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        visible = mask_mod(b, h, i, j)
        if not isinstance(visible, Tensor):
            raise ValueError(f"mask_mod must return a bool tensor, not {type(visible).__name__}")
        if visible.dtype != torch.bool:
            raise AssertionError(f"mask_mod must return a bool tensor, not one of {visible.dtype}")
        return visible

    return mask_mod if isinstance(mask_mod, Mask) else checked
