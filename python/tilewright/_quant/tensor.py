"""Codes, together with what they stand for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._gradients import check_tensors
from .._inference import refuse_backward, wanting_grad
from .._native import ops
from .native import PACKINGS, number_of

# What the operators take beside a tensor that is not quantised.
UNQUANTIZED = None, None, None, 0, 1, 0
_BYTES = tuple(getattr(torch, name) for name in ("float8_e8m0fnu", "float4_e2m1fn_x2"))


def _as_bytes(tensor: Tensor) -> Tensor:
    """PyTorch's stable interface has no names for these two dtypes."""
    return tensor.view(torch.uint8) if tensor.dtype in _BYTES else tensor


class GradAnchor(NamedTuple):
    """Links results to the tensors that were quantized, so that a backward pass to those raises."""

    tensor: Tensor
    is_weight: bool

    @staticmethod
    def create(sources: list[Tensor]) -> "GradAnchor":
        is_traced = torch.compiler.is_compiling()
        is_weight = all(isinstance(x if is_traced or x._base is None else x._base, nn.Parameter) for x in sources)
        if is_weight and not is_traced:
            # An edge to a parameter would keep its memory.
            return GradAnchor(torch.empty(0, requires_grad=True), True)
        return GradAnchor(torch.stack([x[..., :1].sum(dtype=torch.float32) for x in sources]), is_weight)


class Quantized:
    """A matrix [rows, depth], or several, as `(code * scale + offset) * row_scale`. `tilewright.quantize` makes one.

    To wrap a checkpoint's tensors, which are not copied, give:

    Args:
        codes: [..., rows, depth] of FP8, int8 or (with offsets) uint8; with a `packing`, [..., rows, depth / 2] bytes.
        scales: [..., rows / block[0], depth / block[1]], rounded up, with any strides. uint8 means e8m0.
        offsets: like `scales`.
        row_scales: [..., rows] of float32, or [..., 1] for one per matrix.
        packing: "int4" (two's complement), "uint4" or "e2m1". The even depth is in a byte's low half.
        block: the rows and depths that share a scale; 0 means all.
    """

    # Set if it was quantized from a tensor that requires grad.
    grad_anchor: GradAnchor | None = None

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor | None = None,
        offsets: Tensor | None = None,
        row_scales: Tensor | None = None,
        *,
        packing: str | None = None,
        block: tuple[int, int] = (1, 0),
    ) -> None:
        self.codes = codes
        self.scales = scales
        self.offsets = offsets
        self.row_scales = row_scales
        self.packing = packing
        self.block = block
        if scales is None and row_scales is None:
            raise ValueError("Quantized: scales or row_scales must be given")

    def __setattr__(self, name: str, value: Any) -> None:
        """Checks a field, in the constructor and in later assignments."""
        if name == "codes" or (value is not None and name in ("scales", "offsets", "row_scales")):
            if not isinstance(value, Tensor):
                check_tensors("Quantized", {name: value})
            if name == "codes" and (value.dim() < 2 or value.element_size() != 1):
                raise ValueError(
                    f"Quantized: codes must be matrices of bytes, not {list(value.shape)} of {value.dtype}"
                )
            value = _as_bytes(value)
        elif name == "packing" and value not in PACKINGS:
            raise ValueError(f"Quantized: packing must be 'int4', 'uint4', 'e2m1' or None, not {value!r}")
        elif name == "block" and (not isinstance(value, tuple | list) or len(value) != 2):
            raise TypeError(f"Quantized: block must be a number of rows and one of features, not {value!r}")
        object.__setattr__(self, name, value)

    @property
    def format(self) -> tuple[Any, ...]:
        """The operators' arguments that follow the codes."""
        block = self.block
        return self.scales, self.offsets, self.row_scales, PACKINGS[self.packing], block[0], block[1]

    @property
    def shape(self) -> torch.Size:
        """Of the numbers that the codes stand for."""
        return torch.Size([*self.codes.shape[:-1], self.codes.shape[-1] * (2 if self.packing else 1)])

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts().values())

    def dim(self) -> int:
        return self.codes.dim()

    def __len__(self) -> int:
        return len(self.codes)

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles have no autograd history."""
        return {name: value for name, value in vars(self).items() if name != "grad_anchor"}

    def __repr__(self) -> str:
        parts = ", ".join(f"{name} {list(x.shape)} of {x.dtype}" for name, x in list(self.parts().items())[1:])
        return f"Quantized({list(self.shape)} of {self.packing or self.codes.dtype} on {self.device}; {parts})"

    def __getitem__(self, index: int | slice | Tensor | None) -> "Quantized":
        """Some of the matrices. `None` makes a single matrix a stack of one."""
        if index is not None and self.dim() == 2:
            raise IndexError("Quantized: only whole matrices can be chosen, and this is a single one")
        return self.map(lambda part: part[index])

    def parts(self) -> dict[str, Tensor]:
        """The tensors that there are, by the names of the constructor's arguments."""
        named = {"codes": self.codes, "scales": self.scales, "offsets": self.offsets, "row_scales": self.row_scales}
        return {name: part for name, part in named.items() if part is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        parts = {name: change(part) for name, part in self.parts().items()}
        result = Quantized(**parts, packing=self.packing, block=self.block)
        result.grad_anchor = self.grad_anchor
        return result

    def as_matrix(self) -> "Quantized":
        """With all leading dimensions as rows."""
        if self.dim() == 2:
            return self
        if self.scales is not None and self.block[0] != 1:
            raise ValueError(f"blocks of several rows cannot span matrices, so x must be a single one, not {self}")
        scales, offsets = (None if part is None else part.flatten(0, -2) for part in (self.scales, self.offsets))
        row_scales = None if self.row_scales is None else self.row_scales.expand(self.codes.shape[:-1]).flatten()
        codes = self.codes.flatten(0, -2)
        result = Quantized(codes, scales, offsets, row_scales, packing=self.packing, block=self.block)
        result.grad_anchor = self.grad_anchor
        return result

    def to(self, device: torch.device | str | int) -> "Quantized":
        if isinstance(device, torch.dtype):
            raise TypeError("Quantized.to takes a device; dequantize takes a dtype")
        return self.map(lambda part: part.to(device))

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The numbers, computed in float32 and rounded to float16, bfloat16 or float32."""
        flat = self if self.dim() <= 3 else self.map(lambda part: part.flatten(0, self.dim() - 3))
        out: Tensor = ops.dequantize.default(flat.codes, *flat.format, number_of("dequantize", "dtype", dtype))
        anchor = None if self.grad_anchor is None or self.grad_anchor.is_weight else self.grad_anchor.tensor
        if sources := wanting_grad(anchor, self.codes, self.scales, self.offsets, self.row_scales):
            (out,) = refuse_backward("Quantized.dequantize", (out,), sources)
        return out if flat is self else out.view(self.shape)


def split(weight: Any) -> tuple[Any, tuple[Any, ...]]:
    """A tensor or codes, and the operators' arguments that describe them."""
    return (weight.codes, weight.format) if isinstance(weight, Quantized) else (weight, UNQUANTIZED)
