"""The paged-attention drop-in."""

import math
import random
import types

import pytest
import torch

import reference
from tilewright.dropin import paged_attention as pa

FORMATS = {"auto": None, "fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
HEADS, KEY_HEADS, SCALES = 6, 2, (0.5, 0.03)


def _stored(x, name, scale):
    if name == "auto":
        return x
    largest = torch.finfo(FORMATS[name]).max
    return (x.float() / torch.tensor([scale], device=x.device)).clamp(-largest, largest).to(FORMATS[name])


def _empty_caches(device, dtype, name, blocks, page, size):
    """Every slot holds NaN."""
    filler = torch.tensor(math.nan, dtype=dtype) if name == "auto" else torch.tensor(0x7F, dtype=torch.uint8)
    x = 16 // filler.itemsize
    return [filler.to(device).repeat(blocks, KEY_HEADS, *shape) for shape in ((size // x, page, x), (size, page))]


def _scales(device):
    return [torch.tensor(scale, device=device) for scale in SCALES]


class _Batch:
    """Sequences whose caches are filled here, by indexing."""

    def __init__(self, device, lengths, dtype=torch.float32, name="auto", page=16, size=32):
        self.lengths, self.name, self.page = lengths, name, page
        per_sequence = max(lengths) // page + 1
        table = torch.randperm(len(lengths) * per_sequence).view(len(lengths), -1).to(device)
        self.caches = _empty_caches(device, dtype, name, table.numel(), page, size)
        self.query = torch.randn(len(lengths), 3, HEADS, size).to(device, dtype)[:, 0]
        self.rows = []
        for n, length in enumerate(lengths):
            k, v = (_stored(torch.randn(length, KEY_HEADS, size).to(device, dtype), name, scale) for scale in SCALES)
            at = torch.arange(length, device=device)
            key_cache, value_cache = self.caches
            pieces = k.view(key_cache.dtype).unflatten(2, (key_cache.shape[2], -1))
            key_cache[table[n, at // page], :, :, at % page] = pieces
            value_cache[table[n, at // page], :, :, at % page] = v.view(value_cache.dtype)
            self.rows.append([x.double() * (1 if name == "auto" else s) for x, s in zip((k, v), SCALES, strict=True)])
            table[n, -(-length // page) :] = -1
        self.table = table.int()

    def arguments(self, slopes=None):
        lengths = self.table.new_tensor(self.lengths)
        middle = (KEY_HEADS, 0.2, self.table, lengths, self.page, max(self.lengths), slopes, self.name)
        return [self.query, *self.caches, *middle, *_scales(self.query.device)]

    def check(self, out, slopes=None, mask_for=lambda length: None):
        for n, length in enumerate(self.lengths):
            score = None if slopes is None else lambda s, b, h, i, j, last=length - 1: s + slopes[h] * (j - last)
            qkv = [x.transpose(0, 1)[None] for x in (self.query[n, None], *self.rows[n])]
            exact, plain = (
                reference.attention(*[x.to(dtype) for x in qkv], mask=mask_for(length), score=score, scale=0.2)[0]
                for dtype in (torch.float64, out.dtype)
            )
            reference.assert_matches(out[n], exact[0, :, 0], plain[0, :, 0])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("dtype", "page", "size"), [(torch.float32, 8, 32), (torch.bfloat16, 16, 80), (torch.float16, 32, 128)]
)
def test_v1(backend, name, dtype, page, size):
    batch = _Batch(backend, [0, 1, 17, 32, 300], dtype, name, page, size)
    slopes = torch.rand(HEADS).to(backend) / 8 if page == 16 else None
    out = torch.full_like(batch.query, math.nan)
    assert pa.paged_attention_v1(out, *batch.arguments(slopes)) is None
    batch.check(out, slopes)


def test_v2_and_ops(device):
    batch = _Batch(device, [1500, 3])
    out, slopes = torch.full_like(batch.query, math.nan), torch.rand(HEADS).to(device) / 100
    scratch = [out.new_empty(2, HEADS, 3, *tail) for tail in ((), (), (32,))]
    pa.ops.paged_attention_v2(out, *scratch, *batch.arguments(slopes), 0, 0, 0, 64, 0)
    batch.check(out, slopes)


@pytest.mark.parametrize(
    ("rank", "local", "stride", "size", "step"), [(0, 2, 3, 32, 0), (1, 1, 4, 24, 1), (3, 1, 5, 16, -2)]
)
def test_block_sparsity(device, rank, local, stride, size, step):
    def mask_for(length):
        def mask(b, h, i, j):
            head = rank * HEADS + h if step >= 0 else rank * KEY_HEADS + h // (HEADS // KEY_HEADS)
            block = (j - j % 16) // size
            return (block > (length - 1) // size - local) | ((block + head * abs(step) + 1) % stride == 0)

        return mask

    batch = _Batch(device, [400, 33])
    out = torch.empty_like(batch.query)
    pa.paged_attention_v2(out, None, None, None, *batch.arguments(), rank, local, stride, size, step)
    batch.check(out, mask_for=mask_for)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("flash", [False, True])
def test_reshape_and_cache(device, name, flash):
    caches = _empty_caches(device, torch.bfloat16, name, 4, 8, 32)
    if flash:
        caches = [caches[1].permute(0, 3, 1, 2).contiguous() for _ in range(2)]
    expected = [x.clone() for x in caches]
    k, v = (torch.randn(6, 2, KEY_HEADS, 32) * 30).to(device, torch.bfloat16).unbind(1)
    slots = [31, -1, 0, 8, 7]
    write = pa.reshape_and_cache_flash if flash else pa.reshape_and_cache
    write(k, v, *caches, torch.tensor(slots, device=device), name, _scales(device)[0], SCALES[1])
    for cache, x, scale in zip(expected, (k, v), SCALES, strict=True):
        for row, slot in zip(_stored(x, name, scale).view(cache.dtype), slots, strict=False):
            if slot >= 0:
                place = cache[slot // 8, slot % 8] if flash else cache[slot // 8, :, :, slot % 8]
                place.copy_(row.view(place.shape))
    torch.testing.assert_close(caches, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["auto", "fp8"])
def test_a_compiled_step(device, name, compiler):
    def step(out, k, v, slots, query, key_cache, value_cache, *rest):
        pa.reshape_and_cache(k, v, key_cache, value_cache, slots, *rest[-3:])
        pa.paged_attention_v1(out, query, key_cache, value_cache, *rest)

    torch.compiler.reset()
    batch = _Batch(device, [20, 3], name=name)
    k, v = torch.randn(2, 2, KEY_HEADS, 32).to(device)
    slots = batch.table[:, 0].long() * 16 + 2
    runs = []
    for function in (torch.compile(step, fullgraph=True, backend=compiler), step):
        query, *rest = batch.arguments()
        runs.append([torch.empty_like(query), *[x.clone() for x in rest[:2]]])
        function(runs[-1][0], k, v, slots, query, *runs[-1][1:], *rest[2:])
    torch.testing.assert_close(*runs, rtol=0, atol=0, equal_nan=True)
    assert runs[0][0].isfinite().all()
    assert not torch.equal(runs[0][1].nan_to_num(), batch.caches[0].nan_to_num())


@pytest.mark.parametrize("dtype", [torch.float16, torch.uint8, torch.float8_e4m3fn])
def test_copy_and_swap_blocks(device, dtype):
    original = torch.randint(16, (4, 5, 2, 3)).to(device, dtype)
    caches = original.clone()
    pa.copy_blocks(list(caches[:2]), list(caches[2:]), torch.tensor([[0, 3], [0, 4], [2, 1]], device=device))
    assert torch.equal(caches.float(), original.float()[:, [0, 2, 2, 0, 0]])
    host = torch.zeros(3, 2, 3).to(dtype)
    pa.swap_blocks(original[0], host, torch.tensor([[4, 0], [1, 2]]))
    assert torch.equal(host.float()[[0, 2]], original[0].float()[[4, 1]].cpu())
    assert not host.float()[1].any()
    pa.copy_blocks([], [], torch.zeros(0, 2, dtype=torch.int64))


@pytest.mark.parametrize(("name", "largest"), [("fp8", 448), ("fp8_e5m2", 57344)])
def test_convert_fp8(device, name, largest):
    x = torch.tensor([0, 1.0, -3.0, 1e6, -math.inf], device=device)
    narrow, wide = torch.empty_like(x, dtype=torch.uint8), torch.empty_like(x, dtype=torch.bfloat16)
    pa.convert_fp8(narrow, x, 2.0, name)
    assert narrow.view(FORMATS[name]).float().tolist() == [0, 0.5, -1.5, largest, -largest]
    pa.convert_fp8(wide, narrow, 2.0, name)
    assert wide.tolist() == [0, 1, -3, 2 * largest, -2 * largest]
    for scale in (0.0, -1.0, math.inf, math.nan):
        with pytest.raises(ValueError, match="scale must be positive and finite"):
            pa.convert_fp8(narrow, x, scale, name)


@pytest.mark.parametrize(
    ("error", "message", "place", "change"),
    [
        (IndexError, r"page_table\[0,0\] is 4", 5, lambda table: torch.full_like(table, 4)),
        (IndexError, "key_lengths", 6, lambda lengths: lengths + 100),
        (ValueError, "out must be", 0, lambda query: query[:, :2]),
        (ValueError, "key_cache must be", 1, lambda cache: cache[..., 0]),
        (ValueError, "num_kv_heads=3", 3, lambda heads: 3),
        (ValueError, "block_size=8", 7, lambda size: 8),
        (ValueError, "alibi_slopes", 9, lambda none: torch.ones(2)),
        (ValueError, "must name its FP8 format", 10, lambda name: "auto"),
        (ValueError, "not 'int4'", 10, lambda name: "int4"),
        (ValueError, "cannot hold 'fp8'", 2, lambda cache: cache.view(torch.float8_e5m2)),
    ],
)
def test_bad_attention_input_raises_before_any_write(error, message, place, change):
    arguments = _Batch("cpu", [20, 3], name="fp8").arguments()
    out = torch.zeros_like(arguments[0])
    arguments[place] = change(arguments[place])
    with pytest.raises(error, match=message):
        pa.paged_attention_v1(out, *arguments)
    assert not out.any()


def test_bad_cache_input_raises_before_any_write():
    caches = torch.arange(2 * 4 * 8 * 2 * 16.0).view(2, 4, 8, 2, 16)
    before, rows = caches.clone(), torch.zeros(2, 2, 16)
    with pytest.raises(IndexError, match="is 32"):
        pa.reshape_and_cache_flash(rows, rows, *caches, torch.tensor([0, 32]), "auto", 1.0, 1.0)
    for pair in ([1, 4], [-1, 2]):
        with pytest.raises(IndexError, match="block_mapping"):
            pa.copy_blocks([caches[0]], [caches[1]], torch.tensor([[0, 1], pair]))
    with pytest.raises(ValueError, match="one shape and dtype"):
        pa.swap_blocks(caches[0, :, :1], caches[1], torch.tensor([[0, 1]]))
    with pytest.raises(ValueError, match="exactly one"):
        pa.convert_fp8(*caches)
    assert torch.equal(caches, before)


def test_backward_raises():
    query, *rest = _Batch("cpu", [20, 3]).arguments()
    out = torch.empty_like(query)
    pa.paged_attention_v1(out, query.clone().requires_grad_(), *rest)
    with pytest.raises(reference.INVALID, match="no backward pass"):
        out.sum().backward()


def test_platform():
    platform = pa.platforms.current_platform
    draws = []
    for _ in range(2):
        platform.seed_everything(4)
        draws.append((random.random(), torch.rand(()).item()))
    assert draws[0] == draws[1]
    assert platform.get_device_name()
    assert platform.is_cuda() + platform.is_rocm() == torch.cuda.is_available()
    assert platform.is_mps() == torch.backends.mps.is_available()


def test_device_attributes(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="there is none"):
        pa.ops.get_max_shared_memory_per_block_device_attribute(0)
    gpu = types.SimpleNamespace(shared_memory_per_block_optin=232448, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {1: gpu}.get)
    monkeypatch.setattr(torch.version, "hip", None)
    assert pa.ops.get_max_shared_memory_per_block_device_attribute(1) == 232448
    assert pa.ops.get_device_attribute(16, 1) == 132
    with pytest.raises(ValueError, match="attribute"):
        pa.ops.get_device_attribute(-1, 1)
