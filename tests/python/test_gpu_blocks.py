"""Tables of blocks on GPUs. Each mask is a kernel to compile, so the tests share a few."""

import pytest
import torch

import reference
from tilewright.flex.states import FULL, HIDDEN, PARTIAL, classify, tabulate


def _check(mask, shape, size, device):
    dense = reference.evaluate(mask, shape, device)
    shown, hidden = (torch.max_pool2d(x.float(), size, ceil_mode=True) > 0 for x in (dense, ~dense))
    expected = torch.where(shown, torch.where(hidden, PARTIAL, FULL), HIDDEN)
    assert torch.equal(classify(mask, *shape[:2], shape[2:], size, device).long(), expected)


def _documents(ids):
    return lambda b, h, i, j: (ids[i] == ids[j]) & (i + 20 * h >= j)


@pytest.mark.parametrize(
    ("lengths", "size"),
    [((150, 131), (16, 24)), ((150, 150), (40, 70)), ((140, 150), (1, 1)), ((7, 150), (1000, 100))],
)
def test_states_are_exact(gpu, lengths, size):
    ids = torch.tensor([5] * 80 + [1] * 61 + [7] * 9, device=gpu)
    _check(_documents(ids), (2, 3, *lengths), size, gpu)


@pytest.mark.parametrize("odd_one", [(0, 0), (39, 69), (17, 135), (44, 139)])
def test_one_pair_makes_a_block_partial(gpu, odd_one):
    table = torch.zeros(2, 45, 140, dtype=torch.bool, device=gpu)
    table[0, odd_one[0], odd_one[1]] = True
    table[1] = ~table[0]
    _check(lambda b, h, i, j: table[b, i, j], (2, 2, 45, 140), (40, 70), gpu)


def test_a_mask_that_reads_out_of_range_is_raised_by_the_next_call(gpu):
    mask = _documents(torch.zeros(30, dtype=torch.int64, device=gpu))
    classify(mask, 1, 1, (40, 10), (16, 16), gpu).cpu()
    with pytest.raises(IndexError, match=r"earlier call.*a mask that indexes"):
        classify(mask, 1, 1, (10, 10), (16, 16), gpu)


@pytest.mark.parametrize(("width", "columns"), [(5, 70), (90, 70)])
def test_lists_become_a_table(gpu, width, columns):
    counts = torch.randint(width + 1, (2, 2, 3, 4))
    counts[:, 0, 0, 0] = 0
    indices = torch.randint(max(width, columns), (2, width, 2, 3, 4)).movedim(1, -1)
    expected = torch.full((24, max(width, columns)), HIDDEN)
    for state, lengths, lists in zip((PARTIAL, FULL), counts, indices, strict=True):
        for row, (count, listed) in enumerate(zip(lengths.flatten(), lists.flatten(0, 2), strict=True)):
            expected[row, listed[:count]] = state
    counts, indices = counts.to(gpu), indices.to(gpu)
    states, reach = tabulate((counts[0].int(), indices[0], counts[1], indices[1].int()), columns)
    assert states.flatten(0, 2).tolist() == expected[:, :columns].tolist()
    listed = [row.nonzero().flatten().tolist() for row in expected[:, :columns]]
    assert reach.flatten(0, 2).tolist() == [[row[0], row[-1] + 1] if row else [columns, 0] for row in listed]


@pytest.mark.parametrize(
    ("count", "indices", "kept"), [(3, [0, 1], 0), (-1, [0, 1], 0), (2, [1, 4], 1), (2, [-1, 1], 1)]
)
def test_a_bad_list_is_left_out_and_raised_by_the_next_call(gpu, count, indices, kept):
    lists = torch.tensor([1, count, 0], device=gpu), torch.tensor([[2, 9], indices, [9, 9]], device=gpu), None, None
    assert tabulate(lists, 4)[0].flatten(0, 2).tolist() == [[0, 0, 1, 0], [0, kept, 0, 0], [0] * 4]
    with pytest.raises(IndexError, match=r"earlier call.*kv_indices"):
        tabulate(lists, 4)
