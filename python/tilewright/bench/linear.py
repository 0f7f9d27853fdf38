"""The rows for quantised linear layers, and for quantising activations."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from .._matmul import linear
from .._quant import Quantized, quantize
from .rows import READ, Call, Case, Row, Setting, Target

Peer = Callable[[Tensor, Quantized], Callable[[], Tensor]]
COLUMNS = 14336
INT4_GROUP = 128


def _weights(format: str, depth: int, setting: Setting) -> Quantized:
    """Each row is another window on one random run, which is far quicker to make than all of them."""
    columns, depth = (max(size // setting.shrink // INT4_GROUP, 1) * INT4_GROUP for size in (COLUMNS, depth))
    values = (torch.randn(depth + 8 * columns, device=setting.device) / depth**0.5).bfloat16()
    return quantize(values.as_strided((columns, depth), (8, 1)), format)


def _int4pack(x: Tensor, weight: Quantized) -> Callable[[], Tensor]:
    assert weight.scales is not None and weight.offsets is not None
    unsigned = weight.codes ^ 0x88
    pairs = torch.stack([weight.scales.T, weight.offsets.T], -1).contiguous()
    if x.is_cpu:
        codes = torch.stack([unsigned & 15, unsigned >> 4], -1).flatten(1).int()
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        return lambda: torch._weight_int4pack_mm_for_cpu(x, packed, INT4_GROUP, pairs)
    packed = torch._convert_weight_to_int4pack(unsigned << 4 | unsigned >> 4, 8)
    return lambda: torch._weight_int4pack_mm(x, packed, INT4_GROUP, pairs)


def _unquantised(x: Tensor, weight: Quantized) -> Callable[[], Tensor]:
    dense = weight.dequantize()
    return lambda: functional.linear(x, dense)


def _dequantising(x: Tensor, weight: Quantized) -> Callable[[], Tensor]:
    return lambda: functional.linear(x, weight.dequantize())


def _listed(call: Callable[[], Tensor]) -> Call:
    return lambda: [call()]


def _case(x: Tensor | Quantized, weight: Quantized, peers: dict[str, Callable[[], Tensor]], bound: str) -> Case:
    work = weight.nbytes if bound == READ else 2 * len(x) * weight.shape.numel()
    listed = {name: _listed(call) for name, call in peers.items()}
    return Case(lambda: [linear(x, weight)], listed, work=work, limit=bound)


def _weights_only(format: str, rows: int, depth: int, peers: dict[str, Peer], bound: str, setting: Setting) -> Case:
    weight = _weights(format, depth, setting)
    x = torch.randn(rows, weight.shape[1], device=setting.device).bfloat16()
    return _case(x, weight, {name: peer(x, weight) for name, peer in peers.items()}, bound)


def _both_fp8(rows: int, depth: int, bound: str, setting: Setting) -> Case:
    # On a CPU, PyTorch 2.10 takes only one scale per tensor.
    format = "fp8-tensor" if setting.device.type == "cpu" else "fp8-row"
    weight = _weights(format, depth, setting)
    x = quantize(torch.randn(rows, weight.shape[1], device=setting.device).bfloat16(), format)
    assert x.row_scales is not None and weight.row_scales is not None
    scales = x.row_scales[:, None], weight.row_scales[None]
    peer = functools.partial(torch._scaled_mm, x.codes, weight.codes.T, *scales, out_dtype=torch.bfloat16)
    return _case(x, weight, {"_scaled_mm": peer}, bound)


def _plain_quantiser(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(1, keepdim=True).float() / 448
    return (x / scales).to(torch.float8_e4m3fn), scales


def _quantiser(rows: int, setting: Setting) -> Case:
    x = torch.randn(max(rows // setting.shrink**2, 2), 4096, device=setting.device).bfloat16()
    peers = {"eager": _plain_quantiser}
    if setting.compiled_peers:
        peers["compiled"] = torch.compile(_plain_quantiser, dynamic=False)

    def ours() -> list[Tensor]:
        q = quantize(x, "fp8-row")
        return [q.parts()["row_scales"][:, None]]

    calls = {name: functools.partial(lambda peer: peer(x)[1:], peer) for name, peer in peers.items()}
    return Case(ours, calls, work=3 * x.numel(), limit=READ)


def _row(name: str, rows: int, depth: int, build: Callable[[Setting], Case], target: Target, short: bool) -> Row:
    return Row(f"linear {name} {rows} rows", f"{COLUMNS} x {depth}", build, target, full_only=not short)


def _cpu_rows(depth: int = 4096) -> Iterator[Row]:
    for rows, target in {1: Target(share_of_limit=0.85), 16: Target(speedup=2), 128: Target(speedup=2.3)}.items():
        build = functools.partial(
            _weights_only, "int4", rows, depth, {"int4pack": _int4pack}, READ if rows == 1 else "bf16"
        )
        yield _row("int4", rows, depth, build, target, True)
    for rows, share in {1: 0.7, 16: 0.7, 128: 0.8}.items():
        bound, target = READ if rows == 1 else "bf16", Target(share_of_limit=share)
        for format in ("fp8-row", "mxfp4", "fp8-block", "nvfp4", "int8"):
            build = functools.partial(_weights_only, format, rows, depth, {"bf16 weights": _unquantised}, bound)
            yield _row(format, rows, depth, build, target, format in ("fp8-row", "mxfp4") and rows == 1)
        yield _row("fp8 by fp8", rows, depth, functools.partial(_both_fp8, rows, depth, bound), target, False)
    yield Row(
        "quantize fp8-row", "bf16 4096 x 4096", functools.partial(_quantiser, 4096), Target(speedup=2), full_only=True
    )


def _gpu_rows(depth: int = 8192) -> Iterator[Row]:
    for rows, speedup in {1: 1.3, 16: 1.3, 64: 1, 8192: 1}.items():
        build = functools.partial(_both_fp8, rows, depth, READ if rows <= 64 else "bf16")
        yield _row("fp8 by fp8", rows, depth, build, Target(speedup=speedup), rows != 64)
    for rows, speedup in {1: 1.5, 16: 4, 64: 4, 8192: 1}.items():
        bound = READ if rows <= 64 else "bf16"
        peers: dict[str, Peer] = {"int4pack": _int4pack} if rows <= 64 else {"dequantise and cuBLAS": _dequantising}
        build = functools.partial(_weights_only, "int4", rows, depth, peers, bound)
        yield _row("int4", rows, depth, build, Target(speedup=speedup), rows != 64)
        peers = {"bf16 weights": _unquantised} if rows <= 64 else peers
        for format in ("fp8-row", "mxfp4", "fp8-block", "nvfp4"):
            build = functools.partial(_weights_only, format, rows, depth, peers, bound)
            yield _row(format, rows, depth, build, Target(speedup=1.5 if rows <= 16 else 1), False)
    yield Row("quantize fp8-row", "bf16 32768 x 4096", functools.partial(_quantiser, 32768), Target(share_of_limit=0.9))


ROWS = {"cpu": tuple(_cpu_rows()), "cuda": tuple(_gpu_rows())}
