"""Decides whether two implementations computed the same thing."""

from collections.abc import Sequence

import torch

# Both sides round, and some of PyTorch's kernels also accumulate in the 16-bit type.
TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-8, torch.float32: 2**-15}


def agree(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> bool:
    """True if every row of every tensor is close. One wrong row fails, as does a NaN."""
    return len(ours) == len(theirs) and all(map(_rows_agree, ours, theirs))


def _rows_agree(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    if ours.shape != theirs.shape:
        return False
    errors = (ours.float() - theirs.float()).norm(dim=-1)
    sizes = theirs.float().norm(dim=-1)
    # The mean makes room for rows that are small because their terms cancel.
    return bool((errors <= TOLERANCES[ours.dtype] * (sizes + sizes.mean())).all())
