"""`create_block_mask`, `create_mask` and BlockMask."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.attention.flex_attention as torch_flex
from hypothesis import given, settings
from hypothesis import strategies as st

import real_world_mods as mods
import reference
import tilewright as tw
from tilewright import flex
from tilewright.flex import BlockMask, create_block_mask, create_mask

LISTS = [f"{kind}{side}_{part}" for side in ("kv", "q") for kind in ("", "full_") for part in ("num_blocks", "indices")]
causal = mods.causal


def _ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def _expected_lists(dense, size):
    """The eight lists, by counting each block's visible pairs."""
    (L, S), (rows, columns) = dense.shape[2:], size
    padded = torch.nn.functional.pad(dense, (0, -S % columns, 0, -L % rows))
    counts = padded.unflatten(3, (-1, columns)).unflatten(2, (-1, rows)).sum((3, 5))
    for table in (counts, counts.mT):
        for chosen in ((table > 0) & (table < rows * columns), table == rows * columns):
            width = chosen.shape[-1]
            yield chosen.sum(-1).int()
            yield (torch.arange(width, device=dense.device) + width * ~chosen).argsort().int()


def _check(mask_mod, B, H, L, S, size, device):
    mask = create_block_mask(mask_mod, B, H, L, S, device, size)
    dense = reference.evaluate(mask_mod, (B, H, L, S), device)
    for name, expected in zip(LISTS, _expected_lists(dense, size), strict=True):
        torch.testing.assert_close(getattr(mask, name), expected, msg=name)
        assert getattr(mask, name).is_contiguous()
    return dense


def test_causal_check_values(device):
    mask = create_block_mask(causal, None, None, 300, 300, device)
    assert mask.kv_num_blocks.tolist() == [[[1, 1, 3]]]
    assert mask.kv_indices.tolist() == [[[[0, 1, 2], [1, 0, 2], [0, 1, 2]]]]
    assert mask.full_kv_num_blocks.tolist() == [[[0, 1, 0]]]
    assert mask.q_num_blocks.tolist() == [[[2, 2, 1]]]
    assert mask.q_indices.tolist() == [[[[0, 2, 1], [1, 2, 0], [2, 0, 1]]]]
    assert mask.full_q_num_blocks.tolist() == [[[1, 0, 0]]]
    assert mask.sparsity() == pytest.approx(100 / 3)
    assert (mask.shape, mask.numel(), mask.BLOCK_SIZE) == ((1, 1, 300, 300), 90000, (128, 128))
    assert mask.mask_mod is causal
    torch.testing.assert_close(mask.to_dense(), _ints([[[[1, 0, 0], [1, 1, 0], [1, 1, 1]]]], device))
    assert "██    \n████  \n██████" in mask.to_string()
    assert "sparsity=33.33%" in str(mask)
    assert "mask_mod=causal" in repr(mask)


@pytest.mark.parametrize("name", list(mods.masks("cpu")))
def test_published_masks(backend, name):
    mask_mod = mods.masks(backend)[name]
    dense = _check(mask_mod, mods.B, mods.H, mods.N, mods.N, (16, 24), backend)
    assert torch.equal(create_mask(mask_mod, mods.B, mods.H, mods.N, mods.N, backend), dense)


_LENGTHS = st.sampled_from([1, 15, 16, 17, 127, 300, 1023, 1024, 1025, 2100])
_SIZES = st.sampled_from([1, 3, 16, 40, 128, 1024, 1100])


@settings(max_examples=40)
@given(_LENGTHS, _LENGTHS, _SIZES, _SIZES, st.integers(0, 3), st.integers(1, 1200))
def test_lists_are_exact(device, L, S, rows, columns, kind, n):
    shuffled = torch.randperm(2100).to(device)[torch.arange(2100) // n]
    mask_mod = [
        lambda b, h, i, j: (i + n // 2 >= j) & (i - j < n),
        lambda b, h, i, j: shuffled[i] % 3 == shuffled[j] % 3,
        lambda b, h, i, j: (i == n % L) & (j == 7 * n % S),
        lambda b, h, i, j: (i * 2100 + j) ^ ((n % L) * 2100 + 7 * n % S) != 0,
    ][kind]
    _check(mask_mod, 1, 1, L, S, (rows, columns), device)


def test_batch_and_heads_that_the_mask_ignores(device):
    for mask_mod in (causal, lambda b, h, i, j: i >= j + 20 * b, lambda b, h, i, j: i >= j + 20 * h):
        _check(mask_mod, 3, 2, 70, 50, (16, 16), device)


def test_agrees_with_pytorch():
    def mask_mod(b, h, i, j):
        return (i >= j) & (i - j < 100 * (h + 1))

    ours = create_block_mask(mask_mod, 2, 3, 500, 333, "cpu", (64, 32))
    theirs = torch_flex.create_block_mask(mask_mod, 2, 3, 500, 333, "cpu", (64, 32))
    torch.testing.assert_close([getattr(ours, x) for x in LISTS], [getattr(theirs, x) for x in LISTS])
    assert len(ours.as_tuple()) == len(theirs.as_tuple())
    assert ours.as_tuple(flatten=False)[-2:] == ((64, 32), mask_mod)
    assert isinstance(ours, torch_flex.BlockMask)
    assert isinstance(theirs, BlockMask)
    assert not isinstance(theirs, type("Narrower", (BlockMask,), {}))
    assert not isinstance(ours.kv_indices, BlockMask)


def test_a_million_tokens_need_no_dense_mask():
    script = """
import resource, torch
from tilewright.flex import create_block_mask
ids = torch.arange(1 << 20) >> 17
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
mask = create_block_mask(lambda b, h, i, j: (i >= j) & (ids[i] == ids[j]), 1, 1, 1 << 20, 1 << 20, "cpu", 1024)
assert (mask.kv_num_blocks.sum(), mask.full_kv_num_blocks.sum()) == (1024, 8 * 127 * 64)
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tw.__path__[0] + "/..")


def test_options(device):
    merged = create_block_mask(causal, 1, 1, 256, 256, device, _compile=True, separate_full_blocks=False)
    assert merged.kv_num_blocks.tolist() == [[[1, 2]]]
    assert merged.q_num_blocks.tolist() == [[[2, 1]]]
    assert merged.full_kv_indices is merged.full_q_num_blocks is None
    assert create_block_mask(causal, 1, 1, 9, 9, device, compute_dq_write_order=True).dq_kv_order_spt is True
    assert create_block_mask(causal, 1, 1, 0, 9, device).kv_indices.shape == (1, 1, 0, 1)
    assert create_block_mask(causal, 1, 1, 9, 0, device).sparsity() == 0


def test_create_mask(device):
    lower = torch.ones(1, 1, 5, 7, dtype=torch.bool, device=device)
    assert torch.equal(create_mask(tw.masks.causal, None, None, 5, 7, device), lower.tril(2))
    hiding = create_mask(lambda s, b, h, i, j: torch.where(i >= j, s, -math.inf), 1, 1, 5, 7, device)
    assert torch.equal(hiding, lower.tril())
    assert create_mask(flex.and_masks(), 1, 1, 5, 7, device).all()
    assert create_mask(flex.noop_mask, 1, 1, 5, 7, device).all()
    assert not create_mask(flex.or_masks(), 1, 1, 5, 7, device).any()
    band = flex.or_masks(flex.and_masks(causal, lambda b, h, i, j: i < j + 2), lambda b, h, i, j: j == 6)
    assert torch.equal(create_mask(band, 1, 1, 5, 7, device)[..., :6], lower.tril().triu(-1)[..., :6])


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (AssertionError, "4 parameters", lambda: create_block_mask(flex._identity, 1, 1, 8, 8, "cpu")),
        (AssertionError, "4 or 5", lambda: create_mask(lambda i, j: i > j, 1, 1, 8, 8, "cpu")),
        (AssertionError, "int64", lambda: create_block_mask(lambda b, h, i, j: i - j, 1, 1, 8, 8, "cpu")),
        (ValueError, "not bool", lambda: create_block_mask(lambda b, h, i, j: True, 1, 1, 8, 8, "cpu")),
        (ValueError, "Q_LEN", lambda: create_block_mask(causal, 1, 1, -1, 8, "cpu")),
        (ValueError, "BLOCK_SIZE", lambda: create_block_mask(causal, 1, 1, 8, 8, "cpu", (8, 0))),
        (RuntimeError, "callable", lambda: flex.and_masks(causal, 3)),
        (AssertionError, "full_kv", lambda: BlockMask.from_kv_blocks(_ints([1]), _ints([[0]]), _ints([1]))),
        (RuntimeError, "2 dimensions", lambda: BlockMask.from_kv_blocks(_ints(1), _ints([0]))),
        (IndexError, r"kv_indices\[0,0,0,0\] is 2", lambda: BlockMask.from_kv_blocks(_ints([1]), _ints([[2, 0]]))),
        (IndexError, r"kv_indices\[0,0,0,0\] is -1", lambda: BlockMask.from_kv_blocks(_ints([1]), _ints([[-1]]))),
        (IndexError, r"kv_num_blocks\[0,0,0\] is 2", lambda: BlockMask.from_kv_blocks(_ints([2]), _ints([[0]]))),
        (
            reference.INVALID,
            "kv_indices must have shape",
            lambda: BlockMask.from_kv_blocks(_ints([1, 1]), _ints([[0]])),
        ),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_a_capture_that_is_too_short_raises():
    ids = torch.zeros(100, dtype=torch.int64)
    with pytest.raises(IndexError, match="out of range"):
        create_block_mask(lambda b, h, i, j: ids[i] == ids[j], 1, 1, 100, 101, "cpu")


def test_from_kv_blocks(device):
    counts, indices = _ints([[[2, 1]]], device), _ints([[[[4, 1], [0, -77]]]], device)
    order = _ints([0], device)
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=(8, 16), seq_lengths=(16, 80), dq_write_order=order)
    assert mask.to_dense().tolist() == [[[[0, 1, 0, 0, 1], [1, 0, 0, 0, 0]]]]
    assert mask.q_num_blocks.tolist() == [[[1, 1, 0, 0, 1]]]
    assert mask.q_indices[0, 0, :, 0].tolist() == [1, 0, 0, 0, 0]
    assert (mask.sparsity(), mask.full_q_indices, mask.mask_mod) == (70, None, flex.noop_mask)
    assert mask.dq_write_order is order
    bare = BlockMask.from_kv_blocks(counts, indices, compute_q_blocks=False, dq_kv_order=False)
    assert (bare.shape, bare.q_indices, bare.dq_kv_order_spt) == ((1, 1, 256, 256), None, False)
    assert BlockMask.from_kv_blocks(_ints([1, 0], device), _ints([[1, 0]] * 2, device)).q_indices.shape == (2, 2)


def test_indexing(device):
    mask = create_block_mask(lambda b, h, i, j: i + 128 * (b - h) >= j, 2, 3, 300, 400, device)
    row = torch.tensor([2], device=device)
    cases = [
        (1, (1, 3, 300, 400), (slice(1, 2),)),
        ((-1, 2), (1, 1, 300, 400), (slice(1, 2), slice(2, 3))),
        ((0, 1, 2), (1, 1, 44, 400), (slice(0, 1), slice(1, 2), slice(2, 3))),
        ((slice(None), slice(1, 3), slice(0, 3, 2)), (2, 2, 172, 400), (slice(None), slice(1, 3), slice(0, 3, 2))),
        ((slice(None), slice(None), row), (2, 3, 128, 400), (slice(None), slice(None), row)),
        ((row[0] - 1, 0, row[0]), (1, 1, 128, 400), (slice(1, 2), slice(0, 1), row)),
    ]
    for index, shape, same in cases:
        assert mask[index].shape == shape
        assert torch.equal(mask[index].to_dense(), mask.to_dense()[same])
        assert torch.equal(mask[index].full_kv_num_blocks, mask.full_kv_num_blocks[same])
    for index in (2, (0, 0, 0, 0)):
        with pytest.raises(IndexError):
            mask[index]


def test_adjust(device):
    cropped = create_block_mask(causal, 1, 1, 1000, 1000, device)._adjust(512, 256)
    fresh = create_block_mask(causal, 1, 1, 512, 256, device)
    torch.testing.assert_close([getattr(cropped, x) for x in LISTS], [getattr(fresh, x) for x in LISTS])
    assert (cropped.shape, cropped.mask_mod) == (fresh.shape, causal)
    with pytest.raises(ValueError, match="cannot crop"):
        cropped._adjust(512, 257)


def test_moving_and_flattening():
    mask = create_block_mask(causal, 1, 1, 300, 300, "cpu")
    moved = mask.to("meta")
    assert (type(moved), moved.shape, moved.mask_mod) == (BlockMask, mask.shape, causal)
    assert all(getattr(moved, x).is_meta and getattr(mask, x).is_cpu for x in LISTS)
    again = BlockMask._unflatten(*mask._flatten())
    assert type(again) is BlockMask
    assert all(getattr(again, x) is getattr(mask, x) for x in LISTS)
    assert len(mask._flatten_with_keys()[0]) == len(mask._flatten()[0])
