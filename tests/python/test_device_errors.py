"""An error flag that one kernel sets on a GPU is raised by the next operation, whichever that is."""

import pytest
import torch

import tilewright as tw
from every_operation import OPERATIONS
from test_moe_robustness import quick_on


def _attend_past_the_cache(device):
    rows = torch.ones(1, 1, 2, 16, dtype=torch.bfloat16, device=device)
    tw.attention(rows, rows, rows, key_lengths=torch.tensor([3], device=device))


def _route_to_a_missing_expert(device):
    x, ids, *others = OPERATIONS["grouped_linear"].inputs(3, device)
    OPERATIONS["grouped_linear"].call(x, ids + 100, *others)


@pytest.mark.parametrize("gpu", quick_on("sm_80"), indirect=True)
@pytest.mark.parametrize(
    ("set_error_flag", "cause"), [(_attend_past_the_cache, "key_lengths"), (_route_to_a_missing_expert, "expert_ids")]
)
def test_every_operation_raises_an_earlier_error_once(gpu, set_error_flag, cause):
    for operation in OPERATIONS.values():
        inputs = operation.inputs(3, gpu)
        set_error_flag(gpu)
        if gpu != "cpu":
            torch.accelerator.synchronize()
        with pytest.raises(IndexError, match=f"an earlier call.*{cause}"):
            operation.call(*inputs)
    assert tw.rms_norm(torch.ones(2, 32, device=gpu)).isfinite().all()
