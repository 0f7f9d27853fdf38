"""vLLM's quantised weights and activations."""

import torch
from torch import Tensor

from ..._inference import refuse_backward, wanting_grad
from ..._matmul import linear
from ..._matmul.grouped_linear import grouped_inference
from ..._quant import Quantized
from ..._quant.native import encode, fp8_of
from ._derived import derived

Block = list[int] | None


def _make_contiguous(codes: Tensor) -> tuple[Tensor]:
    return (codes.contiguous(),)


def scaled_weights(name: str, codes: Tensor, scales: Tensor | None, block: Block, ids: Tensor) -> Quantized:
    """FP8 or int8, with a scale per block, per row or per expert. Only the experts in `ids` may be read."""
    if scales is None:
        raise ValueError(f"fused_experts: {name} is quantised, so it needs {name}_scale")
    if codes.stride(-1) != 1 and not codes.is_contiguous():
        codes = derived(_make_contiguous, ids, codes.detach().view(torch.uint8))[0].view(codes.dtype)
    if block is not None:
        return Quantized(codes, scales.detach(), block=(block[0] or 1, block[1]))
    return Quantized(codes, row_scales=scales.detach().float().reshape(len(scales), -1))


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Bytes of unsigned codes along the last dimension, the first lowest, as one byte each."""
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def scales_and_offsets(scales: Tensor, points: Tensor | int) -> tuple[Tensor, Tensor]:
    """`(q - point) * scale` as `q * scale + offset`, in float32, where the product is exact."""
    wide = scales.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if isinstance(points, Tensor) and points.shape != scales.shape:
        raise ValueError(f"zero points must unpack to the scales' shape {list(scales.shape)}, not {list(points.shape)}")
    return wide, wide * points * -1


def _with_points(scales: Tensor, points: Tensor | None, bits: int) -> tuple[Tensor, Tensor]:
    return scales_and_offsets(scales, 1 << bits - 1 if points is None else unpack(points.mT, bits).mT)


def unsigned_weights(
    name: str, codes: Tensor, scales: Tensor | None, points: Tensor | None, bits: int, block: Block, ids: Tensor
) -> Quantized:
    if scales is None or block is None or block[0] > 1 or codes.dtype is not torch.uint8:
        raise ValueError(
            f"fused_experts: {bits}-bit groups need {name} of uint8, {name}_scale and block_shape=[0, group]"
        )
    lists = derived(_with_points, ids, scales, points, bits)
    return Quantized(codes, *lists, packing="uint4" if bits == 4 else None, block=(1, block[1]))


def per_token_group_quant_fp8(
    x: Tensor, group_size: int, eps: float = 1e-10, dtype: torch.dtype | None = None, column_major_scales: bool = False
) -> tuple[Tensor, Tensor]:
    if group_size < 1 or x.shape[-1] % group_size:
        raise ValueError(f"per_token_group_quant_fp8: x has {x.shape[-1]} features, not whole groups of {group_size}")
    dtype = dtype or fp8_of(x.device)
    rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
    codes, scales = encode(rows, dtype, (1, group_size), least_scale=max(eps / torch.finfo(dtype).max, 2.0**-126))
    if sources := wanting_grad(x):
        codes, scales = refuse_backward("per_token_group_quant_fp8", (codes, scales), sources)
    scales = scales.view(*x.shape[:-1], scales.shape[1])
    return codes.view(x.shape), scales.mT.contiguous().mT if column_major_scales else scales


def w8a8_block_fp8_matmul(
    A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: list[int], output_dtype: torch.dtype = torch.float16
) -> Tensor:
    rows, depth = block_size
    return linear(Quantized(A, As, block=(1, depth)), Quantized(B, Bs, block=(rows, depth)), dtype=output_dtype)


def _activations(x: Tensor, scale: Tensor | None, block: Block, dtype: torch.dtype) -> Quantized:
    if block is not None:
        if scale is not None:
            raise ValueError("fused_experts: with block_shape activations find their own scales, so give none")
        return Quantized(*encode(x, dtype, (1, block[1])), block=(1, block[1]))
    if scale is None:
        codes, scale = encode(x, dtype, (0, 0))
        return Quantized(codes, row_scales=scale.view(-1))
    if scale.numel() != 1:
        raise ValueError(f"fused_experts: an activation's scale must be one number, but has shape {list(scale.shape)}")
    (codes,) = encode(x, dtype, scales=scale.reshape(1, 1).expand(len(x), 1))
    return Quantized(codes, row_scales=scale.reshape(1))


def fp8_experts(
    x: Tensor,
    weights: list[Quantized],
    ids: Tensor,
    factors: Tensor,
    gate: str,
    weigh_input: bool,
    scales: list[Tensor | None],
    block: Block,
) -> Tensor:
    """Both products quantise their input."""
    up, down = weights
    rows = (x[:, None] * factors[..., None]).to(x.dtype).flatten(0, 1) if weigh_input else x
    first = _activations(rows, scales[0], block, up.codes.dtype)
    inner = grouped_inference(first, up, ids, x_rows="pair" if weigh_input else "token", gate=gate, dtype=x.dtype)
    second = _activations(inner, scales[1], block, down.codes.dtype)
    return grouped_inference(
        second,
        down,
        ids,
        expert_weights=None if weigh_input else factors,
        x_rows="pair",
        out_rows="token",
        dtype=x.dtype,
    )
