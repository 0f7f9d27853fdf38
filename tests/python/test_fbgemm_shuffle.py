"""The preshuffled int4 layouts, against their definition in terms of wgmma's register fragments."""

import itertools

import pytest
import torch

from quant_reference import same
from tilewright.dropin import fbgemm

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
SCALE_DTYPES = {"bf16": BF16, "fp8": E4M3}


def list_fragment_coordinates(dtype, lane):
    """The (row, column) of each value that a lane holds of a tile, in the order of memory."""
    width = 2 if dtype == "bf16" else 4
    coordinates = [
        (lane // 4 + 8 * (register % 2), lane % 4 * width + register // 2 * 4 * width + element)
        for register in range(4)
        for element in range(width)
    ]
    return coordinates[::2] + coordinates[1::2] if dtype == "bf16" else coordinates


def shuffle_reference(values, dtype):
    """From one int8 per value, [N, K]."""
    rows, (n, k) = values.tolist(), values.shape
    nibbles = [
        rows[tile_row + row][tile_column + column]
        for tile_column, tile_row in itertools.product(range(0, k, 16 if dtype == "bf16" else 32), range(0, n, 16))
        for lane in range(32)
        for row, column in list_fragment_coordinates(dtype, lane)
    ]
    nibbles = [(8 - value if dtype == "fp8" and value > 0 else value) % 16 for value in nibbles]
    data = [low + 16 * high for low, high in zip(nibbles[::2], nibbles[1::2], strict=True)]
    return torch.tensor(data, dtype=torch.uint8, device=values.device).view(torch.int8).view(n, k // 2)


def make_table_reference(scales):
    entries = [min(max(scale * value, -448), 448) for scale in scales.flatten().tolist() for value in range(-8, 0)]
    return torch.tensor(entries, device=scales.device).to(E4M3).view(len(scales), 8, -1)


def make_values(device, *shape):
    return torch.randint(-8, 8, shape, dtype=torch.int8, device=device)


@pytest.mark.parametrize("dtype", SCALE_DTYPES)
@pytest.mark.parametrize("shape", [(16, 32), (48, 64), (32, 160)])
def test_preshuffle_writes_the_fragment_order(device, dtype, shape):
    values = make_values(device, 2, *shape)
    scales = (torch.rand(2, 2, shape[0], device=device) * 70).to(SCALE_DTYPES[dtype])
    packed = fbgemm.pack_int4(values)
    shuffled, tables = fbgemm.preshuffle_i4(packed, scales)
    for index in range(2):
        assert torch.equal(shuffled[index], shuffle_reference(values[index], dtype))
        assert same(tables[index], make_table_reference(scales[index].float()) if dtype == "fp8" else scales[index])
    assert torch.equal(packed, fbgemm.pack_int4(values))
    assert torch.equal(fbgemm.unshuffle_int4(shuffled, dtype), packed)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("dtype", SCALE_DTYPES)
def test_operators_read_the_fragment_order(device, dtype, is_compiled):
    """An identity matrix of activations returns the weights."""
    values, identity = make_values(device, 48, 64), torch.eye(64, device=device)
    scales = (torch.rand(2, 48, device=device) * 70).to(E4M3).float()
    shuffled = shuffle_reference(values, dtype)
    if dtype == "bf16":
        function = fbgemm.bf16i4bf16_shuffled
        arguments = identity.to(BF16), shuffled, scales.to(BF16), torch.zeros_like(scales, dtype=BF16)
    else:
        function = fbgemm.f8i4bf16_shuffled
        arguments = identity.to(E4M3), shuffled, scales.new_ones(64), scales.new_ones(48), make_table_reference(scales)
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if is_compiled else function
    assert same(function(*arguments), values.T * scales.repeat_interleave(32, 0))


@pytest.mark.parametrize("dtype", SCALE_DTYPES)
def test_unshuffle_takes_any_strides_and_alignment(device, dtype):
    values = make_values(device, 16, 64)
    shuffled = shuffle_reference(values, dtype)
    misaligned = torch.cat([shuffled.new_zeros(1), shuffled.flatten()])[1:].view_as(shuffled)
    for view in (misaligned, shuffled.T.contiguous().T):
        assert torch.equal(fbgemm.unshuffle_int4(view, dtype), fbgemm.pack_int4(values))


@pytest.mark.parametrize("dtype", SCALE_DTYPES)
@pytest.mark.parametrize(("dim", "start", "length"), [(0, 16, 32), (-2, 3, 16), (1, 32, 64), (-1, 0, 32)])
def test_shuffle_slice(device, dtype, dim, start, length):
    values = make_values(device, 48, 96)
    sliced = fbgemm.shuffle_slice(shuffle_reference(values, dtype), dim, start, length, dtype)
    assert torch.equal(sliced, shuffle_reference(values.narrow(dim, start, length), dtype))


@pytest.mark.parametrize(("dtype", "shape"), [("bf16", (24, 32)), ("fp8", (16, 48)), ("fp8", (0, 32))])
def test_a_matrix_of_partial_tiles_keeps_the_plain_packing(dtype, shape):
    packed = fbgemm.pack_int4(make_values("cpu", *shape))
    assert torch.equal(fbgemm.preshuffle_i4(packed, torch.ones(1, shape[0]).to(SCALE_DTYPES[dtype]))[0], packed)
    assert torch.equal(fbgemm.unshuffle_int4(packed, dtype), packed)


def test_errors_name_the_argument():
    packed, scales = torch.zeros(16, 16, dtype=torch.int8), torch.ones(1, 16)
    xq = torch.zeros(1, 32).to(E4M3)
    for call, message in [
        (lambda: fbgemm.preshuffle_i4(packed.int(), scales), "WQ must be"),
        (lambda: fbgemm.preshuffle_i4(packed, scales.to(torch.float8_e5m2)), "w_scale must be"),
        (lambda: fbgemm.unshuffle_int4(packed, "fp16"), "dtype must be"),
        (lambda: fbgemm.shuffle_slice(packed, 2, 0, 16), "dim must be"),
        (lambda: fbgemm.shuffle_slice(packed, 0, 8, 16), "start 8 and length 16"),
        (lambda: fbgemm.shuffle_slice(packed, 1, 1, 16), "start 1 and length 16"),
        (lambda: fbgemm.f8i4bf16_shuffled(xq, packed, scales[0, :1], scales, scales.to(E4M3)), "w_scale_group must"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
