"""Expert parallelism, in real processes that talk over gloo."""

import pytest
import torch
from torch import distributed

import tilewright as tw
from moe_reference import layer, moe
from processes import launch, serve
from test_megablocks import arguments
from tilewright.dropin import megablocks


def check_share(rank, size, tokens, change_ids):
    """Every process makes the whole problem, and compares its own share of the results."""
    torch.manual_seed(1)
    ids, tensors = layer("cpu", torch.float64, T=sum(tokens), E=2 * size, K=3, biased=True)
    ids, upstream = change_ids(ids), torch.randn_like(tensors[0])
    rows, held = slice(sum(tokens[:rank]), sum(tokens[: rank + 1])), slice(2 * rank, 2 * rank + 2)
    shares = rows, held, held, rows, held, held
    whole = [x.requires_grad_() for x in tensors]
    expected = moe(*whole, ids=ids)
    gradients = torch.autograd.grad(expected, whole, upstream, materialize_grads=True)

    own = [x.detach()[share].requires_grad_() for x, share in zip(whole, shares, strict=True)]
    out = tw.moe(*own[:3], ids[rows], own[3], b_up=own[4], b_down=own[5], group=distributed.group.WORLD)
    torch.testing.assert_close(out, expected[rows])
    for ours, theirs, share in zip(torch.autograd.grad(out, own, upstream[rows]), gradients, shares, strict=True):
        torch.testing.assert_close(ours, theirs[share])


def check_megablocks(rank, size):
    layers = []
    for parallel in (False, True):
        torch.manual_seed(2)
        layers.append(
            megablocks.dMoE(arguments("cpu", mlp_type="glu", bias=False, moe_expert_model_parallelism=parallel))
        )
    x = torch.randn(size, 7, 16)
    whole, own = layers[0](x), layers[1](x[rank])
    torch.testing.assert_close(own, whole[rank])
    (whole.sum() / size).backward()
    own.sum().backward()
    torch.testing.assert_close(layers[1].experts.mlp.w1.grad, layers[0].experts.mlp.w1.grad.chunk(size)[rank])


def work(rank, size):
    tokens = [9, 20, 1, 14][:size]
    check_share(rank, size, tokens, lambda ids: ids)
    # The first process has no tokens, and no token goes to the others.
    check_share(
        rank, size, [0, *tokens[1:]], lambda ids: torch.where(ids < 2, ids, torch.where(ids % 2 == 0, -1, 2 * size))
    )
    with pytest.raises(IndexError, match="expert_ids of process 0"):
        check_share(rank, size, tokens, lambda ids: ids.index_fill(0, torch.tensor(0), 2 * size + 1))
    check_megablocks(rank, size)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.full)])
def test_processes_share_the_experts(size, tmp_path):
    launch(__file__, size, tmp_path)


if __name__ == "__main__":
    serve(work)
