"""Writes new values into quantized matrices."""

import struct
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .formats import quantize
from .tensor import Quantized

# Round-to-nearest is used if it retains this fraction of an update.
_MIN_RETAINED_FRACTION = 0.9
# Half of arbitrary values lie over a quarter step from the nearest code. Under this fraction, they are perturbed codes.
_MAX_OFF_GRID_FRACTION = 0.35
# The two fractions are meaningless for fewer elements.
_MIN_SAMPLE_SIZE = 256


def _get_layout(tensor: Quantized) -> tuple[Any, ...]:
    parts = {name: (part.shape, part.dtype, part.device) for name, part in tensor.parts().items()}
    return parts, tensor.packing, tuple(tensor.block)


def assign(destination: Quantized, source: Quantized) -> None:
    """Copies `source`. The copy is in place if the layouts agree, so that captured CUDA graphs see it."""
    source = source.to(destination.device)
    if _get_layout(destination) == _get_layout(source):
        for part, values in zip(destination.parts().values(), source.parts().values(), strict=True):
            part.copy_(values)
    else:
        vars(destination).update(vars(source.map(torch.clone)))


def _get_input_dtype(tensor: Quantized) -> torch.dtype:
    """Returns the input dtype for which `quantize` reproduces the dtype of `tensor.scales`."""
    return torch.float32 if tensor.offsets is None else tensor.offsets.dtype


def convert_layout(tensor: Quantized, format: str) -> None:
    """Gives `tensor` the layout of `format`, if a tensor of another format or group size was assigned to it."""
    dtype = _get_input_dtype(tensor)
    expected = quantize(torch.empty(tensor.shape, dtype=dtype, device="meta"), format)
    if _get_layout(tensor.to("meta")) != _get_layout(expected):
        assign(tensor, quantize(tensor.dequantize(dtype), format))


def _get_bytes(tensor: Quantized) -> Tensor:
    """Returns the codes as one uint8 each."""
    codes = tensor.codes.view(torch.uint8)
    return codes if tensor.packing is None else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def _replace_bytes(tensor: Quantized, codes: Tensor) -> Quantized:
    codes = codes if tensor.packing is None else codes[..., ::2] | codes[..., 1::2] << 4
    parts = tensor.parts() | {"codes": codes.view(tensor.codes.dtype)}
    return Quantized(**parts, packing=tensor.packing, block=tensor.block)


def _find_adjacent_codes(tensor: Quantized, upward: Tensor) -> Tensor:
    """Returns each element's next larger code where `upward`, or else next smaller one. Both saturate."""
    count = 256 if tensor.packing is None else 16
    unscaled = Quantized(tensor.codes, torch.ones(1, 1, device=tensor.device), packing=tensor.packing)
    all_codes = torch.arange(count, device=tensor.device).to(torch.uint8)
    values = _replace_bytes(unscaled, all_codes[None]).dequantize(torch.float32)[0]
    levels, order = values[values.isfinite()].sort()
    below, above = torch.searchsorted(levels, values) - 1, torch.searchsorted(levels, values, right=True)
    table = all_codes[values.isfinite()][order][torch.cat([below, above]).clamp(0, len(levels) - 1)]
    return table[_get_bytes(tensor).int() + upward.int() * count]


def _round_without_bias(nearest: Quantized, old: Tensor, new: Tensor, changed: Tensor, is_update: bool) -> Quantized:
    """Returns `nearest`, or a stochastic rounding of `new` if `nearest` loses the difference from `old`.

    `old` lies on the quantization grid, so round-to-nearest erases any update under half a step, such as a typical
    LoRA merge at 4 bits. Stochastic rounding keeps it in expectation.
    """
    rounded, update = nearest.dequantize(torch.float32), new - old
    squared_norm, changed_count = float(update.square().sum()), int(changed.sum())
    is_lost = float(((rounded - old) * update).sum()) < _MIN_RETAINED_FRACTION * squared_norm
    if not is_lost or changed_count < _MIN_SAMPLE_SIZE:
        return nearest
    adjacent = _find_adjacent_codes(nearest, new > rounded)
    step = _replace_bytes(nearest, adjacent).dequantize(torch.float32) - rounded
    probability = torch.where(changed & (step != 0), (new - rounded) / step, 0)
    if not is_update and (probability > 0.25).sum() > _MAX_OFF_GRID_FRACTION * changed_count:
        return nearest
    # The seed depends on the data alone, so replicas agree and the global generator is not advanced.
    seed = zlib.crc32(struct.pack("d", float(update.abs().max())), zlib.crc32(_get_sample(nearest)))
    noise = torch.rand(new.shape, device=new.device, generator=torch.Generator(new.device).manual_seed(seed))
    return _replace_bytes(nearest, torch.where(noise < probability, adjacent, _get_bytes(nearest)))


def _get_sample(matrix: Quantized) -> bytes:
    """Returns at most 64 KiB of the codes, evenly spaced."""
    codes = matrix.codes.view(torch.uint8).flatten()
    return codes[:: len(codes) // 65536 + 1].cpu().numpy().tobytes()


def _copy_changed_blocks(matrix: Quantized, source: Quantized, changed: Tensor) -> None:
    """Other blocks keep their bits, because quantizing dequantized values again can move them."""
    (row_count, column_count), old_scales, new_scales = changed.shape, matrix.row_scales, source.row_scales
    if old_scales is not None and new_scales is not None and len(old_scales) == 1 and old_scales != new_scales:
        assign(matrix, source)
        return
    height, width = matrix.block[0] or row_count, matrix.block[1] or column_count
    padded = pad(changed, (0, -column_count % width, 0, -row_count % height))
    blocks = padded.reshape(len(padded) // height, height, -1, width).any(3).any(1)
    elements = blocks.repeat_interleave(height, 0).repeat_interleave(width, 1)[:row_count, :column_count]
    masks = {"codes": elements[:, :: 2 if matrix.packing else 1], "scales": blocks, "offsets": blocks}
    for (name, part), values in zip(matrix.parts().items(), source.parts().values(), strict=True):
        mask = masks.get(name, changed.any(1)[: len(part)])
        # Some devices have no `where` for FP8.
        dtype = torch.uint8 if part.element_size() == 1 else part.dtype
        part.view(dtype).copy_(torch.where(mask, values.view(dtype), part.view(dtype)))


def requantize(matrix: Quantized, format: str, old: Tensor, new: Tensor, is_update: bool) -> None:
    """Stores `new` in `matrix`, which dequantizes to `old`. `is_update` says that `new` was computed from `old`."""
    changed = new != old
    if changed.any():
        nearest = quantize(new.to(_get_input_dtype(matrix)), format)
        _copy_changed_blocks(
            matrix, _round_without_bias(nearest, old.float(), new.float(), changed, is_update), changed
        )
