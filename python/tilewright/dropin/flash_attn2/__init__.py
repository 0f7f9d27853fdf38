"""Stands in for `flash_attn` 2 and the Hub's `kernels-community/flash-attn2`."""

from . import bert_padding, flash_attn_interface
from ._low_level import bwd, fwd, fwd_kvcache, varlen_bwd, varlen_fwd
from .flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "bert_padding",
    "bwd",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "fwd",
    "fwd_kvcache",
    "varlen_bwd",
    "varlen_fwd",
]
