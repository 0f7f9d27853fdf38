"""A tensor subclass whose storage is quantized."""

import copy
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from .formats import quantize
from .requantize import assign, convert_layout, requantize
from .tensor import Quantized

aten = torch.ops.aten
_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64
# The operators whose results do not depend on the values that they overwrite.
_OVERWRITES = {aten.copy_, aten.index_put_, aten.index_copy_, aten._foreach_copy_}
_PARTS = {"codes": "_codes", "scales": "_scales", "offsets": "_offsets", "row_scales": "_row_scales"}


class Encoding(NamedTuple):
    """How a `Quantized` [..., out, in] stands for a contiguous base tensor, which is [..., in, out] if transposed."""

    format: str
    is_transposed: bool
    dtype: torch.dtype

    def orient(self, values: Tensor) -> Tensor:
        """Converts between the two orders of dimensions."""
        return values.mT if self.is_transposed else values

    def decode(self, quantized: Quantized) -> Tensor:
        values = quantized.dequantize(torch.float32 if self.dtype is torch.float64 else self.dtype)
        return self.orient(values.to(self.dtype)).contiguous()


def _forward_part(name: str) -> Any:
    """The getter has no Python frame, which Dynamo in PyTorch 2.10 would compile recursively."""
    return property(attrgetter(f"_quantized.{name}"), lambda self, x: setattr(self._quantized, name, x))


class QuantizedWeight(Tensor):
    """Reads dequantize it and writes requantize it. Its views share its codes, and other results are plain tensors."""

    _quantized: Quantized
    encoding: Encoding
    # `__tensor_flatten__` needs the inner tensors as attributes.
    _codes, _scales, _offsets, _row_scales = map(_forward_part, _PARTS)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, quantized: Quantized, encoding: Encoding, view: Sequence[Any] | None = None) -> "QuantizedWeight":
        """`view` is the shape, strides, storage offset and dtype of a view of the base tensor."""
        *leading, rows, columns = quantized.shape
        base_shape = (*leading, columns, rows) if encoding.is_transposed else (*leading, rows, columns)
        shape, strides, offset, dtype = view or (base_shape, None, None, encoding.dtype)
        self: QuantizedWeight
        self = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=quantized.device)
        self._quantized, self.encoding = quantized, encoding
        return self

    @classmethod
    def from_float(cls, values: Tensor, format: str, is_transposed: bool) -> "QuantizedWeight":
        if values.dim() < 2 or values.dtype not in _DTYPES:
            raise ValueError(f"a quantized weight must be float matrices, not {list(values.shape)} of {values.dtype}")
        encoding = Encoding(format, is_transposed, values.dtype)
        matrices = encoding.orient(values.detach()).contiguous()
        return cls(quantize(matrices.float() if values.dtype is torch.float64 else matrices, format), encoding)

    @property
    def format(self) -> str:
        return self.encoding.format

    @property
    def codes(self) -> Quantized:
        """The base tensor's storage, [..., out, in]."""
        if not torch.compiler.is_dynamo_compiling():
            return self._quantized
        # Dynamo traces a subclass only through its inner tensors.
        parts = self._codes, self._scales, self._offsets, self._row_scales
        return Quantized(*parts, packing=self._packing, block=self._block)

    @codes.setter
    def codes(self, source: Quantized) -> None:
        if source.shape != self._quantized.shape:
            raise ValueError(f"codes must have shape {list(self._quantized.shape)}, not {list(source.shape)}")
        with torch.no_grad():
            assign(self._quantized, source)

    _packing, _block = map(_forward_part, ("packing", "block"))

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @data.setter
    def data(self, values: Tensor) -> None:
        """Rebinds this tensor. As in PyTorch, earlier aliases keep the old values."""
        if isinstance(values, QuantizedWeight) and self._can_adopt(values):
            source = values
        elif values.shape == self.shape and values.dtype in _DTYPES and self._is_base() and not self.is_meta:
            source = self._copy(values.dtype, values.device)
            source.copy_(values.detach())
        else:
            source = self.from_float(values.clone(), self.format, self.encoding.is_transposed)
        Tensor.data.__set__(self, source)  # type: ignore[attr-defined]
        self._quantized, self.encoding = source._quantized, source.encoding

    def _get_view(self) -> tuple[Any, ...]:
        return tuple(self.shape), self.stride(), self.storage_offset(), self.dtype

    def _is_base(self) -> bool:
        shape = self._quantized.shape
        expected = (*shape[:-2], shape[-1], shape[-2]) if self.encoding.is_transposed else shape
        return self.shape == expected and self.is_contiguous() and self.dtype is self.encoding.dtype

    def _can_adopt(self, other: "QuantizedWeight") -> bool:
        """Whether the codes of `other` are valid for this tensor as they are."""
        return self.encoding[:2] == other.encoding[:2] and self._is_base() and other._is_base()

    def _copy(self, dtype: torch.dtype, device: torch.device) -> "QuantizedWeight":
        quantized = self._quantized.map(lambda part: part.to(device, copy=True))
        return QuantizedWeight(quantized, self.encoding._replace(dtype=dtype))

    def dequantize(self) -> Tensor:
        """Returns the values as a plain tensor."""
        return self.clone()

    def numpy(self, *, force: bool = False) -> Any:
        """Returns a read-only array, since a write to it could not reach the codes."""
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def share_memory_(self) -> "QuantizedWeight":
        for part in self._quantized.parts().values():
            part.share_memory_()  # type: ignore[no-untyped-call]
        return self

    def is_shared(self) -> bool:
        return bool(self._codes.is_shared())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({list(self.shape)} of {self.dtype} on {self.device}, format={self.format!r})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self._quantized, self.encoding, self._get_view()
        return _rebuild, (*state, isinstance(self, nn.Parameter), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        rebuild, arguments = self.__reduce_ex__(None)
        return rebuild(*copy.deepcopy(arguments, memo))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        quantized = self._quantized
        context = quantized.packing, tuple(quantized.block), tuple(self.encoding), self.storage_offset(), self.dtype
        return [_PARTS[name] for name in quantized.parts()], context

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> "QuantizedWeight":
        packing, block, encoding, offset, dtype = context
        parts = {name: tensors[attribute] for name, attribute in _PARTS.items() if attribute in tensors}
        quantized = Quantized(**parts, packing=packing, block=block)
        return QuantizedWeight(quantized, Encoding(*encoding), shape and (shape, strides, offset, dtype))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view:
            # Under inference mode, composites such as `reshape` and `to` arrive here, though they may copy.
            result = func.decompose(*args, **kwargs)
            return _create_views(func, args, kwargs) if result is NotImplemented else result
        target = args[0] if args else None
        if isinstance(target, cls):
            if torch.Tag.inplace_view in func.tags or func.overloadpacket in (aten.set_, aten.resize_):
                raise RuntimeError(f"{func} cannot change the shape or storage of a quantized weight; assign to .data")
            if func is aten._to_copy.default and (dtype := kwargs.get("dtype") or target.dtype) in _DTYPES:
                is_strided = kwargs.get("layout") in (None, torch.strided)
                if is_strided and target._is_base():
                    return target._copy(dtype, kwargs.get("device") or target.device)
            is_copy = func is aten.copy_.default and isinstance(args[1], cls)
            if is_copy and target.shape == args[1].shape and target._can_adopt(args[1]):
                assign(target._quantized, args[1]._quantized)
                return target
        return _run_dequantized(func, args, kwargs)


def _rebuild(quantized: Quantized, encoding: Encoding, view: Any, is_parameter: bool, requires_grad: bool) -> Tensor:
    weight: Tensor = QuantizedWeight(quantized, encoding, view)
    return nn.Parameter(weight, requires_grad) if is_parameter else weight.requires_grad_(requires_grad)


def _create_views(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a view operator on a meta tensor, which gives the geometry of each result."""
    weight = args[0]
    size = weight._quantized.shape.numel() * weight.encoding.dtype.itemsize // weight.dtype.itemsize
    shape, strides, offset, dtype = weight._get_view()
    meta = torch.empty(size, dtype=dtype, device="meta").as_strided(shape, strides, offset)

    def wrap(view: Tensor) -> Any:
        geometry = view.shape, view.stride(), view.storage_offset(), view.dtype
        # A view is an inference tensor only if its base is.
        with torch.inference_mode(weight.is_inference()):
            return QuantizedWeight(weight._quantized, weight.encoding, geometry)

    return return_and_correct_aliasing(func, args, kwargs, tree_map_only(Tensor, wrap, func(meta, *args[1:], **kwargs)))


class _Window:
    """The dequantized values of the matrices that some views of one base tensor cover."""

    def __init__(self, views: list[QuantizedWeight], is_written: bool) -> None:
        quantized, self.encoding = views[0]._quantized, views[0].encoding
        if is_written:
            convert_layout(quantized, self.encoding.format)
        matrix_bytes = max(quantized.shape[-2:].numel(), 1) * self.encoding.dtype.itemsize
        start = min(x.storage_offset() * x.dtype.itemsize for x in views) // matrix_bytes
        end = max(_get_last_offset(x) * x.dtype.itemsize for x in views) // matrix_bytes + 1
        self.byte_offset = start * matrix_bytes
        stacked = (
            quantized[None] if quantized.dim() == 2 else quantized.map(lambda x: x.flatten(0, quantized.dim() - 3))
        )
        self.matrices = stacked[start:end]
        self.values = self.encoding.decode(self.matrices)
        self.old_values = self.values.clone() if is_written else None

    def get_values(self, view: QuantizedWeight) -> Tensor:
        shape, strides, offset, dtype = view._get_view()
        return self.values.view(-1).view(dtype).as_strided(shape, strides, offset - self.byte_offset // dtype.itemsize)

    def write_back(self, is_update: bool) -> None:
        if self.old_values is not None and not self.values.is_meta:
            old, new = (self.encoding.orient(x).detach() for x in (self.old_values, self.values))
            for index in range(len(self.matrices)):
                requantize(self.matrices[index], self.encoding.format, old[index], new[index], is_update)


def _get_last_offset(view: Tensor) -> int:
    extent = sum(max(size - 1, 0) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return int(view.storage_offset()) + extent


def _find_weights(arguments: Any) -> list[QuantizedWeight]:
    return [x for x in tree_leaves(arguments) if isinstance(x, QuantizedWeight)]


def _run_dequantized(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator on plain values, and requantizes those that its schema marks as written."""
    named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    written = _find_weights(
        [named.get(x.name) for x in func._schema.arguments if x.alias_info and x.alias_info.is_write]
    )
    weights = _find_weights(named)
    windows = {
        key: _Window([x for x in weights if id(x._quantized) == key], any(id(x._quantized) == key for x in written))
        for key in dict.fromkeys(id(x._quantized) for x in weights)
    }
    values = {id(x): windows[id(x._quantized)].get_values(x) for x in weights}
    plain_args, plain_kwargs = tree_map_only(QuantizedWeight, lambda x: values[id(x)], (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    for weight in written:
        if (shape := values[id(weight)].shape) != weight.shape:
            raise RuntimeError(f"{func} cannot resize a quantized weight from {list(weight.shape)} to {list(shape)}")
    for window in windows.values():
        window.write_back(func.overloadpacket not in _OVERWRITES)
    originals = {id(values[id(x)]): x for x in written}
    return tree_map_only(Tensor, lambda x: originals.get(id(x), x), result)
