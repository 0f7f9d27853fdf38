"""`flex_attention`, against the fp64 reference."""

import math
import warnings

import pytest
import torch
import torch.nn.attention.flex_attention as torch_flex

import real_world_mods as mods
import reference
import tilewright as tw
from tilewright import flex
from tilewright.flex import AuxOutput, AuxRequest, BlockMask, create_block_mask, flex_attention
from tilewright.flex.visibility import mask_of

causal = mods.causal


def _check(qkv, block_mask=None, *, visible=None, score_mod=None, scale=None, learned=(), **options):
    def ours(q, k, v):
        request = AuxRequest(lse=True, max_scores=True)
        out, aux = flex_attention(q, k, v, score_mod, block_mask, scale, True, return_aux=request, **options)
        return out, *aux

    def expected(q, k, v):
        return reference.attention(q, k, v, mask=visible, score=score_mod, scale=scale)

    return reference.check(ours, expected, qkv, learned=learned)


def _assert_output(out, qkv, visible=None):
    exact, plain = (reference.attention(*x, mask=visible)[0] for x in ([x.double() for x in qkv], qkv))
    reference.assert_matches(out, exact, plain)


def _ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("name", list(mods.masks("cpu")))
def test_published_masks(device, name):
    mask_mod = mods.masks(device)[name]
    mask = create_block_mask(mask_mod, mods.B, mods.H, mods.N, mods.N, device, 32)
    _check(reference.inputs(device, B=mods.B, H=mods.H, L=mods.N), mask, visible=mask_mod)


@pytest.mark.parametrize("name", ["alibi", "causal bias", "indexed twice", "ignores the score", "graph edge"])
def test_score_mods_and_their_captures(device, name):
    score_mod, *learned = mods.scores(device)[name]
    mask = create_block_mask(causal, None, None, mods.N, mods.N, device, 64)
    qkv = reference.inputs(device, B=mods.B, H=mods.H, L=mods.N)
    _check(qkv, mask, visible=causal, score_mod=score_mod, learned=learned)


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("create", [create_block_mask, torch_flex.create_block_mask], ids=["ours", "torch"])
def test_shapes_and_dtypes(device, dtype, create):
    q, k, v = reference.inputs(device, dtype, B=3, H=6, Hk=2, L=150, S=70, E=24, Ev=9)
    _check([q, k[:1], v[:1]], create(causal, None, None, 150, 70, device, (48, 20)), visible=causal, scale=0.3)


def test_a_long_sparse_row(backend):
    def mask_mod(b, h, i, j):
        return ((j - 40 * i).abs() < 100) | ((i < 16) & (j > 3000))

    mask = create_block_mask(mask_mod, None, None, 70, 3100, backend, (16, 128))
    _check(reference.inputs(backend, B=1, L=70, S=3100), mask, visible=mask_mod)


def test_results(device):
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in reference.inputs(device, Hk=4))
    out, lse, maximum = (x.detach() for x in _check([q, k, v])[:3])
    assert flex_attention(q, k, v, flex._identity).transpose(1, 2).is_contiguous()
    for wants_lse, wants_max in ((False, False), (True, False), (False, True)):
        result = flex_attention(q, k, v, return_aux=AuxRequest(wants_lse, wants_max))
        assert type(result[1]) is AuxOutput
        torch.testing.assert_close(result, (out, (lse if wants_lse else None, maximum if wants_max else None)))
    flex.attend._warn_about_return_lse.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(flex_attention(q, k, v, return_lse=True), (out, lse))
    assert [(x.category, x.filename) for x in caught] == [(FutureWarning, __file__)]


@pytest.mark.parametrize(("L", "S"), [(0, 5), (5, 0)])
def test_empty(device, L, S):
    mask = create_block_mask(causal, None, None, L, S, device)
    out, aux = flex_attention(*reference.inputs(device, Hk=4, L=L, S=S), block_mask=mask, return_aux=AuxRequest(True))
    assert torch.equal(out, torch.zeros(2, 4, L, 16, device=device))
    assert torch.equal(aux.lse, torch.full((2, 4, L), -math.inf, device=device))


def _hand_built(device):
    """Unsorted lists, rubbish past the counts, an empty row, and full blocks at both ragged edges."""
    keep = (torch.arange(70) % 3 > 0).to(device)
    partial = _ints([[[2, 0, 1]]], device), _ints([[[[3, 0], [99, -5], [1, 1 << 30]]]], device)
    full = _ints([[[1, 0, 2]]], device), _ints([[[[1, 7, 7], [0, 0, 0], [4, 2, -1]]]], device)
    mask = BlockMask.from_kv_blocks(*partial, *full, (32, 16), lambda b, h, i, j: keep[j], (90, 70), False)
    states = torch.tensor([[1, 2, 0, 1, 0], [0] * 5, [0, 1, 2, 0, 2]], device=device)
    return mask, keep, states, lambda b, h, i, j: states[i // 32, j // 16] + keep[j] >= 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_hand_built_lists_and_edits_in_place(backend, mode):
    with mode():
        mask, keep, states, visible = _hand_built(backend)
        qkv = reference.inputs(backend, L=90, S=70)
        for _ in range(2):
            out = flex_attention(*qkv, block_mask=mask, enable_gqa=True)
            _assert_output(out, qkv, visible)
            mask.kv_indices.data[0, 0, 1, 0], mask.kv_num_blocks.data[0, 0, 1], states[1, 2] = 2, 1, 1
            keep.logical_not_()


@pytest.mark.parametrize("state", [0, 1, 2])
def test_a_single_block(device, state):
    partial, full, index = (_ints([[[x]]], device) for x in (state == 1, state == 2, [0]))
    mask = BlockMask.from_kv_blocks(partial, index, full, index, 128, causal, (9, 9))
    _check(reference.inputs(device, L=9), mask, visible=lambda b, h, i, j: state + (i >= j) >= 2)


def test_hand_built_lists_backward(device):
    mask, _, _, visible = _hand_built(device)
    _check(reference.inputs(device, L=90, S=70), mask, visible=visible)


def test_lists_broadcast_but_mods_see_real_indices(device):
    mask = create_block_mask(lambda b, h, i, j: i >= j + b + h, None, None, 64, 64, device, 16)

    def visible(b, h, i, j):
        return (i // 16 > j // 16) | (i >= j + b + h)

    _check(reference.inputs(device, L=64), mask, visible=visible)


def test_hidden_blocks_are_skipped():
    indices = torch.stack([torch.randperm(32) for _ in range(32)]).int()
    mask = BlockMask.from_kv_blocks(torch.full_like(indices[:, 0], 8), indices, BLOCK_SIZE=128)
    qkv = reference.inputs("cpu", B=1, L=4096)
    assert tw.explain(*qkv, mask=mask_of(mask, qkv[0], (4096, 4096)))["tiles"].startswith("75% of pairs skipped, 0%")


@pytest.mark.parametrize("change", ["nothing", "lists", "capture", "batch", "heads", "unbounded"])
def test_lists_are_dropped_only_if_mask_mod_implies_them(change):
    ids, pairs = torch.arange(300) // 100, torch.ones(300, 300, dtype=torch.bool).tril()
    mask_mod = {
        "batch": lambda b, h, i, j: i + 70 * b >= j,
        "heads": lambda b, h, i, j: i >= j + 70 * h,
        "unbounded": lambda b, h, i, j: pairs[i, j],
    }.get(change, lambda b, h, i, j: ids[i] == ids[j])
    mask = create_block_mask(mask_mod, None, None, 300, 300, "cpu", 32)
    if change == "lists":
        mask.full_kv_num_blocks.numpy()[0, 0, 7] = 0
    elif change == "capture":
        ids.numpy()[:] //= 2
    listed, full = mask.to_dense()[0, 0] > 0, torch.zeros(10, 10, dtype=torch.bool)
    for row, count in enumerate(mask.full_kv_num_blocks[0, 0]):
        full[row, mask.full_kv_indices[0, 0, row, :count]] = True

    def visible(b, h, i, j):
        return full[i // 32, j // 32] | (listed[i // 32, j // 32] & mask_mod(b, h, i, j))

    qkv = reference.inputs("cpu", H=2, L=300)
    _assert_output(flex_attention(*qkv, block_mask=mask), qkv, visible)
    dropped = mask_of(mask, qkv[0], (300, 300)).program.text == tw.trace(mask_mod).program.text
    assert dropped == (change == "nothing")


def test_decoding_with_slices(device):
    q, k, v = reference.inputs(device, L=200)
    whole = create_block_mask(causal, None, None, 200, 200, device, 64)
    for position in (0, 63, 64, 199):
        mask = whole[:, :, torch.tensor([position // 64], device=device)]
        mask.seq_lengths = (1, 200)
        with pytest.raises(RuntimeError, match="sliced"):
            flex_attention(q[:, :, :1], k, v, block_mask=mask, enable_gqa=True)
        mask.mask_mod = lambda b, h, i, j, offset=position: whole.mask_mod(b, h, i + offset, j)
        _check([q[:, :, position, None], k, v], mask, visible=mask.mask_mod)


@pytest.mark.parametrize("L", [1, 40])
def test_paging_on_top(device, L):
    q, k, v = reference.inputs(device, L=L, S=32)
    pages, logical = _ints([[5, 1], [0, 3]], device), _ints([[-1, 1, -1, -1, -1, 0], [0, -1, -1, 1, -1, -1]], device)
    pools = torch.full((2, 1, 2, 6, 16, 16), math.nan if device == "cpu" else 1e30, device=device)
    for pool, x in zip(pools, (k, v), strict=True):
        pool[0][:, pages.flatten()] = x.transpose(0, 1).reshape(2, 4, 16, 16)

    def mask_mod(b, h, i, j):
        return (logical[b, j // 16] >= 0) & (logical[b, j // 16] * 16 + j % 16 < 20)

    counts = _ints([[[2]], [[2]]], device)
    mask = BlockMask.from_kv_blocks(counts, pages[:, None, None], None, None, (128, 16), mask_mod, (L, 96))
    out = flex_attention(q, *pools.flatten(3, 4), block_mask=mask, enable_gqa=True)
    _assert_output(out, [q, k[:, :, :20], v[:, :, :20]])


def test_stand_in_for_no_mask_and_cropping(device):
    qkv = reference.inputs(device, L=70, S=50)
    _check(qkv, torch_flex._create_empty_block_mask(*qkv[:2]))
    large = create_block_mask(causal, None, None, 128, 128, device, 32)
    _check(qkv, large._adjust(70, 50), visible=causal)
    large.seq_lengths = (70, 50)
    _check(qkv, large, visible=causal)


def test_built_ins_and_autocast(device):
    qkv = reference.inputs(device, L=20, S=50)
    mask = create_block_mask(tw.masks.causal, None, None, 20, 50, device, 16)
    _check(qkv, mask, visible=reference.causal(20, 50))
    with torch.autocast(device, torch.bfloat16):
        out = flex_attention(*qkv, block_mask=mask, enable_gqa=True)
    assert torch.equal(out, flex_attention(*[x.bfloat16() for x in qkv], block_mask=mask, enable_gqa=True))


@pytest.mark.parametrize(
    ("options", "same"),
    [
        ({"BACKEND": "TRITON", "SPLIT_KV": 3}, {"batch_invariant": True}),
        ({"FORCE_USE_FLEX_ATTENTION": True}, {"batch_invariant": True}),
        ({"BACKEND": "TRITON_DECODE", "SPLIT_KV": 3}, {"key_splits": 3}),
        ({"fwd_SPLIT_KV": 5, "SPLIT_KV": 2}, {"key_splits": 5}),
        ({"BACKEND": "FLASH", "BLOCK_M": 16, "ROWS_GUARANTEED_SAFE": True, "FLOAT32_PRECISION": "'ieee'", "x": 1}, {}),
    ],
)
def test_kernel_options(device, options, same):
    qkv = reference.inputs(device, L=1, S=3000)
    out = flex_attention(*qkv, enable_gqa=True, kernel_options=options)
    _assert_output(out, qkv)
    assert torch.equal(out, tw.attention(*qkv, **same))


def _with_grad_capture():
    weight = torch.zeros(8, requires_grad=True)
    return create_block_mask(lambda b, h, i, j: weight[j] >= 0, 1, 1, 8, 8, "cpu")


def _too_few_rows():
    mask = create_block_mask(causal, 1, 1, 4, 8, "cpu", 4)
    mask.seq_lengths = (8, 8)
    return mask


X = torch.zeros(2, 4, 8, 16)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (NotImplementedError, "4 dimensions", lambda: {"value": X[0]}),
        (NotImplementedError, "nested", lambda: {"query": torch.nested.nested_tensor(list(X))}),
        (ValueError, "head size", lambda: {"query": X[..., :8]}),
        (ValueError, "key on meta", lambda: {"key": X.to("meta")}),
        (ValueError, "enable_gqa", lambda: {"key": X[:, :2], "value": X[:, :2]}),
        (ValueError, "divide", lambda: {"key": X[:, :3], "value": X[:, :3], "enable_gqa": True}),
        (ValueError, "batch", lambda: {"query": X[:1]}),
        (reference.INVALID, "dtype", lambda: {"query": X.half()}),
        (ValueError, "not both", lambda: {"return_lse": True, "return_aux": AuxRequest()}),
        (ValueError, "BACKEND", lambda: {"kernel_options": {"BACKEND": "ABACUS"}}),
        (ValueError, "FLOAT32_PRECISION", lambda: {"kernel_options": {"FLOAT32_PRECISION": "low"}}),
        (ValueError, "SPLIT_KV", lambda: {"kernel_options": {"SPLIT_KV": 0}}),
        (RuntimeError, "FORCE", lambda: {"kernel_options": {"BACKEND": "AUTO", "FORCE_USE_FLEX_ATTENTION": True}}),
        (RuntimeError, "lengths", lambda: {"block_mask": create_block_mask(causal, 1, 1, 9, 8, "cpu")}),
        (RuntimeError, "lengths", lambda: {"block_mask": create_block_mask(causal, 1, 1, 8, 7, "cpu")}),
        (RuntimeError, "on meta", lambda: {"block_mask": create_block_mask(causal, 1, 1, 8, 8, "cpu").to("meta")}),
        (RuntimeError, "1 rows", lambda: {"block_mask": _too_few_rows()}),
        (RuntimeError, "sliced", lambda: {"block_mask": torch_flex.create_block_mask(causal, 1, 1, 8, 8, "cpu")[0]}),
        (AssertionError, "OUTPUT_MAX", lambda: {"kernel_options": {"OUTPUT_MAX": False}}),
        (AssertionError, "requires grad", lambda: {"block_mask": _with_grad_capture()}),
        (TypeError, "block_mask", lambda: {"block_mask": X > 0}),
    ],
)
def test_bad_input(error, message, changes):
    with pytest.raises(error, match=message):
        flex_attention(**{"query": X, "key": X, "value": X} | changes())
