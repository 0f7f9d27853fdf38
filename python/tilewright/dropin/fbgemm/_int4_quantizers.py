"""The Python functions that make int4 weights."""

import torch
from torch import Tensor

from ..._quant import Quantized
from ..._quant.native import WITH_OFFSETS, encode
from ._common import inference
from ._quantizers import quantize_fp8_row
from ._shuffle import preshuffle_i4


def _packed(x: Tensor, group_size: int, with_zeros: bool) -> tuple[Tensor, ...]:
    """Codes in pairs, and then scales and any zeros [..., K / group_size, N]."""
    if x.dim() not in (2, 3) or group_size < 2 or group_size % 2:
        raise ValueError(f"x must be [N, K] or [B, N, K] and group_size even, not {list(x.shape)} and {group_size}")
    if x.element_size() == 1:
        x = Quantized(x, row_scales=x.new_ones(*x.shape[:-2], 1, dtype=torch.float32)).dequantize()
    if missing := -x.shape[-1] % group_size:
        # Repeating an element leaves a group's extremes as they are.
        x = torch.cat([x, x[..., -1:].expand(*x.shape[:-1], missing)], -1)
    flags, least_scale = (WITH_OFFSETS, 1e-6 / 15) if with_zeros else (0, 1e-6 / 8)
    codes, *lists = encode(x, "int4", (1, group_size), flags=flags, least_scale=least_scale)
    return codes.view(torch.int8), *[each.mT.contiguous() for each in lists]


def _unpacked(x: Tensor, group_size: int, with_zeros: bool) -> tuple[Tensor, ...]:
    both, *lists = _packed(x, group_size, with_zeros)
    return torch.stack([both << 4 >> 4, both >> 4], -1).flatten(-2)[..., : x.shape[-1]].contiguous(), *lists


@inference
def int4_row_quantize_zp(x: Tensor, group_size: int = 128) -> tuple[Tensor, ...]:
    """One int8 per code, and scales and zeros [K / group_size, N]. The last group may be short."""
    return _unpacked(x, group_size, True)


@inference
def int4_row_quantize(x: Tensor, group_size: int = 128) -> tuple[Tensor, ...]:
    return _unpacked(x, group_size, False)


def pack_int4(x: Tensor) -> Tensor:
    if x.dtype is not torch.int8 or x.shape[-1] % 2:
        raise ValueError(f"pack_int4: x must be int8 with an even last size, not {list(x.shape)} of {x.dtype}")
    return (x[..., ::2] & 15 | x[..., 1::2] << 4).contiguous()


def quantize_int4_preshuffle(
    w: Tensor, group_size: int = 128, dtype: str = "fp8", use_zp: bool = True
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Codes for the `_shuffled` products, with group and row scales for "fp8", or group scales and zeros for "bf16"."""
    if dtype not in ("fp8", "bf16") or w.dim() < 2 or group_size < 1 or w.shape[-1] % group_size:
        raise ValueError(
            "quantize_int4_preshuffle: dtype must be 'fp8' or 'bf16', and w [..., N, K] whole groups, "
            f"but they are {dtype!r} and {list(w.shape)} in groups of {group_size}"
        )
    matrices = w.detach().reshape(-1, *w.shape[-2:])
    if dtype == "fp8":
        rows, second = quantize_fp8_row(matrices)
        codes, scales = _packed(rows, group_size, False)
        codes, scales = preshuffle_i4(codes, scales.to(torch.float8_e4m3fn))
    else:
        codes, scales, *zeros = _packed(matrices, group_size, use_zp)
        codes, scales = preshuffle_i4(codes, scales.bfloat16())
        second = zeros[0].bfloat16() if use_zp else torch.zeros_like(scales)
    codes, scales, second = (each.view(*w.shape[:-2], *each.shape[1:]) for each in (codes, scales, second))
    return codes, (scales, second)
