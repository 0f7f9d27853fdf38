"""FlexAttention on Tilewright's engine: import this in place of `torch.nn.attention.flex_attention`."""

from torch.nn.attention.flex_attention import (
    _DEFAULT_SPARSE_BLOCK_SIZE,
    AuxOutput,
    AuxRequest,
    FlexKernelOptions,
    _identity,
    _mask_mod_signature,
    _score_mod_signature,
    and_masks,
    noop_mask,
    or_masks,
)

from .attend import flex_attention
from .block_mask import BlockMask
from .create import create_block_mask, create_mask

__all__ = [
    "_DEFAULT_SPARSE_BLOCK_SIZE",
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "_identity",
    "_mask_mod_signature",
    "_score_mod_signature",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]
