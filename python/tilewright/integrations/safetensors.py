"""Quantised tensors in safetensors files. docs/quantization.md specifies the layout."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .._quant import Quantized

VERSION = 2
_KEY = "tilewright"
_PARTS = "codes", "scales", "offsets", "row_scales"
# Codes are stored as bytes, since safetensors has no dtype for most of them.
_CODES: dict[str, tuple[torch.dtype, str | None]] = {
    "e4m3fn": (torch.float8_e4m3fn, None),
    "e4m3fnuz": (torch.float8_e4m3fnuz, None),
    "e5m2": (torch.float8_e5m2, None),
    "int8": (torch.int8, None),
    "uint8": (torch.uint8, None),
    "int4": (torch.uint8, "int4"),
    "uint4": (torch.uint8, "uint4"),
    "e2m1": (torch.uint8, "e2m1"),
}


def _describe(name: str, tensor: Quantized) -> dict[str, Any]:
    kinds = {dtype: kind for kind, (dtype, packing) in _CODES.items() if packing is None}
    if tensor.packing is None and tensor.codes.dtype not in kinds:
        raise ValueError(f"save_quantized: the codes of {name!r} have dtype {tensor.codes.dtype} and no packing")
    return {"codes": tensor.packing or kinds[tensor.codes.dtype], "block": list(tensor.block)}


def save(tensors: Mapping[str, Tensor | Quantized], path: str | os.PathLike[str]) -> None:
    flat = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor)}
    described = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor):
            continue
        if not isinstance(tensor, Quantized):
            raise TypeError(f"save_quantized: {name!r} must be a tensor or Quantized, not {type(tensor).__name__}")
        if taken := [f"{name}.{part}" for part in _PARTS if f"{name}.{part}" in tensors]:
            raise ValueError(f"save_quantized: the name {taken[0]!r} is needed for a part of {name!r}")
        described[name] = _describe(name, tensor)
        parts = tensor.parts() | {"codes": tensor.codes.view(torch.uint8)}
        flat |= {f"{name}.{part}": values for part, values in parts.items()}
    dense = _make_dense(flat)
    header = {"version": VERSION, "quantized": described, "crc32": _compute_checksums(dense, described)}
    for name, description in described.items():
        try:
            _assemble(name, description, dict(dense))
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"save_quantized: the parts of {name!r} do not agree: {error}") from None
    _write_atomically(dense, Path(path).resolve(), {_KEY: _encode_json(header)})


def _encode_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _make_dense(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns contiguous CPU tensors with distinct storages: safetensors refuses shared ones, such as tied weights."""
    dense, addresses = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # The clone of a QuantizedWeight is a plain tensor.
        if type(tensor) is not Tensor or tensor.untyped_storage().data_ptr() in addresses:
            tensor = tensor.clone()
        addresses.add(tensor.untyped_storage().data_ptr())
        dense[name] = tensor
    return dense


def _compute_checksums(tensors: dict[str, Tensor], descriptions: dict[str, Any]) -> dict[str, int]:
    """Returns the CRC-32 of each tensor's name, dtype, shape and data, and of each quantized tensor's description."""
    checksums = {name: zlib.crc32(_encode_json(description).encode()) for name, description in descriptions.items()}
    for name, tensor in tensors.items():
        prefix = _encode_json([name, str(tensor.dtype).removeprefix("torch."), *tensor.shape])
        data = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
        checksums[name] = zlib.crc32(data.data, zlib.crc32(prefix.encode()))
    return checksums


def _write_atomically(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """`path` keeps its old content until the new one is complete and on disk."""
    if path.exists() and not path.is_file():
        raise ValueError(f"save_quantized: path {path} is not a regular file")
    with tempfile.TemporaryDirectory(prefix=".tilewright-", dir=path.parent) as directory:
        temp_path, mode_path = Path(directory, "tensors"), Path(directory, "mode")
        safetensors.torch.save_file(tensors, temp_path, metadata)
        with temp_path.open("r+b") as file:
            os.fsync(file)
        # An empty file shows the permissions that the umask allows.
        mode_path.touch()
        shutil.copymode(path if path.exists() else mode_path, temp_path)
        temp_path.replace(path)


def _parse_header(path: str, metadata: dict[str, str]) -> tuple[dict[str, Any], dict[str, int] | None]:
    """Returns the descriptions of the quantized tensors, and the checksums, which version 1 lacks."""
    try:
        header = json.loads(metadata[_KEY])
        version = header["version"]
        if version in (1, VERSION):
            return dict(header["quantized"]), dict(header["crc32"]) if version > 1 or "crc32" in header else None
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"load_quantized: the {_KEY!r} metadata of {path} is damaged: {error!r}") from None
    raise ValueError(
        f"load_quantized: {path} has layout version {version}, but this Tilewright reads versions 1 to {VERSION}"
    )


def _verify_checksums(path: str, expected: dict[str, int], actual: dict[str, int]) -> None:
    if missing := expected.keys() - actual.keys():
        raise ValueError(f"load_quantized: {path} is damaged: {min(missing)!r} is missing")
    for name, checksum in actual.items():
        if name not in expected:
            raise ValueError(f"load_quantized: {path} is damaged: {name!r} has no checksum")
        if checksum != expected[name]:
            raise ValueError(f"load_quantized: {path} is damaged: {name!r} has CRC-32 {checksum}, not {expected[name]}")


def _reject_undescribed_codes(path: str, tensors: dict[str, Tensor]) -> None:
    """Other programs drop the metadata when they rewrite a file."""
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        if (
            part == "codes"
            and tensor.dtype is torch.uint8
            and {f"{name}.scales", f"{name}.row_scales"} & tensors.keys()
        ):
            raise ValueError(f"load_quantized: {path} holds the parts of {name!r}, but no {_KEY!r} metadata")


def _stack_matrices(name: str, part: Tensor, codes: Tensor) -> Tensor:
    """Returns `part` with exactly one leading dimension, which indexes the matrices."""
    rank, matrix_count = 1 if name == "row_scales" else 2, codes.shape[:-2].numel()
    if part.shape[:-rank].numel() != matrix_count:
        raise ValueError(f"{name} has shape {list(part.shape)}, but codes has {list(codes.shape)}")
    return part.reshape(matrix_count, *[1] * (rank - part.dim()), *part.shape[-rank:])


def _assemble(name: str, description: Any, flat: dict[str, Any]) -> Quantized:
    dtype, packing = _CODES[description["codes"]]
    rows, depth = description["block"]
    parts = {part: flat.pop(f"{name}.{part}") for part in _PARTS if part == "codes" or f"{name}.{part}" in flat}
    if parts["codes"].dtype is not torch.uint8 or not isinstance(rows, int) or not isinstance(depth, int):
        raise ValueError("codes must be U8, and a block two integers")
    tensor = Quantized(**parts | {"codes": parts["codes"].view(dtype)}, packing=packing, block=(rows, depth))
    if packing is not None and tensor.scales is None:
        raise ValueError("4-bit codes need scales")
    stacked = {part: _stack_matrices(part, values, tensor.codes) for part, values in tensor.parts().items()}
    # Dequantizing zero matrices checks the other shapes and the dtypes.
    Quantized(**stacked, packing=packing, block=tensor.block).map(lambda part: part[:0]).dequantize()
    return tensor


def load(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> dict[str, Tensor | Quantized]:
    path = os.fspath(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            described, checksums = _parse_header(path, metadata) if _KEY in metadata else ({}, None)
            flat: dict[str, Any] = {}
            actual = _compute_checksums({}, described)
            for name in file.keys():  # noqa: SIM118 (not a dict)
                # get_tensor maps the file, which may change or shrink later.
                tensor = file.get_tensor(name).clone()
                if checksums is not None:
                    actual |= _compute_checksums({name: tensor}, {})
                flat[name] = tensor.to(device)
    except safetensors.SafetensorError as error:
        raise ValueError(f"load_quantized: {path} is not a whole safetensors file: {error}") from None
    if checksums is not None:
        _verify_checksums(path, checksums, actual)
    elif _KEY not in metadata:
        _reject_undescribed_codes(path, flat)
    for name, description in described.items():
        try:
            flat[name] = _assemble(name, description, flat)
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"load_quantized: {name!r} in {path} is damaged: {error!r}") from None
    return flat
