"""Context parallelism, in real processes that talk over gloo. Each makes the whole problem and checks its share."""

import contextlib
import random
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode

import reference
import tilewright as tw
from processes import launch, serve
from tilewright._native import ops


def check(tensors, ours, theirs=None, *, learned=(), layout="zigzag", group=None):
    """`theirs` restates the options that are handles. Gradients of `learned` are summed over the group."""
    lengths = [x.shape[2] for x in tensors]
    own = [tw.ring_positions(length, group, layout=layout, device=tensors[0].device) for length in lengths]
    upstream = torch.randn(*tensors[0].shape[:3], tensors[2].shape[3]), torch.randn(tensors[0].shape[:3])
    upstream = [x.to(tensors[0]) for x in upstream]

    def with_gradients(results, leaves, rows):
        cotangents = [x[:, :, rows].to(result.dtype) for x, result in zip(upstream, results, strict=True)]
        return [*results, *torch.autograd.grad(results, [*leaves, *learned], cotangents, materialize_grads=True)]

    leaves = [x[:, :, at].requires_grad_() for x, at in zip(tensors, own, strict=True)]
    actual = with_gradients(tw.ring_attention(*leaves, group, layout=layout, return_lse=True, **ours), leaves, own[0])
    expected = []
    for dtype in (torch.float64, tensors[0].dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in tensors]
        expected.append(with_gradients(reference.attention(*leaves, **ours | (theirs or {}))[:2], leaves, slice(None)))
    places = [own[0], own[0], *own, *[None] * len(learned)]
    for n, (at, share, exact, plain) in enumerate(zip(places, actual, *expected, strict=True)):
        whole = share.detach() if at is None else torch.zeros_like(plain).index_copy(2, at, share.detach())
        distributed.all_reduce(whole, group=group)
        reference.assert_matches(whole, exact, plain, factor=2 if n < 2 else 3, name=f"result {n}")


def check_masks_and_scores(seed):
    rng = random.Random(seed)
    L = rng.choice([1, 3, 37, 150, 301])
    S = rng.choice([L, L, L + 19])
    dtype = reference.DTYPES[seed % 4]
    tensors = reference.inputs("cpu", dtype, L=L, S=S, Ev=rng.choice([8, 16]))
    if rng.random() < 0.5:
        tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
    ids, keep = (torch.rand(2, S) < 0.03).cumsum(1), torch.rand(4, L, S) < 0.3
    causal = reference.causal(L, S)
    mask, same_mask = [
        (tw.masks.causal, causal),
        (None, None),
        (tw.masks.sliding_window(9), lambda b, h, i, j: causal(b, h, i, j) & (i + S - L - j < 9)),
        (
            tw.masks.causal & tw.masks.documents(ids),
            lambda b, h, i, j: causal(b, h, i, j) & (ids[b, i + S - L] == ids[b, j]),
        ),
        # Odd rows see nothing, and the others only the far end.
        (lambda b, h, i, j: keep[h, i, j] & (i % 2 == 0) & (i + j > S),) * 2,
    ][seed % 5]
    wide = torch.promote_types(dtype, torch.float32)
    table, sinks = (torch.randn(shape, dtype=wide, requires_grad=True) for shape in ((4, L + S), (4,)))
    extras, learned = [
        ({}, []),
        ({"score": lambda x, b, h, i, j: x + table[h, i - j + S], "scale": 0.3}, [table]),
        ({"score": lambda x, b, h, i, j: x.tanh() + table[h, j], "sinks": sinks}, [sinks, table]),
    ][seed % 3]
    layout = rng.choice(["zigzag", "zigzag", "contiguous"])
    check(tensors, {"mask": mask, **extras}, {"mask": same_mask}, learned=learned, layout=layout)


def check_huge_scores():
    """Every key gets the same score, at which float32 cannot tell the chunks' log-sum-exps apart."""
    q, k, v = reference.inputs("cpu", L=41)
    own = tw.ring_positions(41)
    out = tw.ring_attention(*(x[:, :, own] for x in (q, k, v)), mask=tw.masks.causal, score=lambda x, *_: x * 0 - 1e30)
    means = v.cumsum(2) / torch.arange(1, 42)[:, None]
    torch.testing.assert_close(out, means.repeat_interleave(2, 1)[:, :, own])


class Pairs(TorchDispatchMode):
    """Counts the pairs of tokens in the pieces that reach a kernel."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is ops.attention:
            self.count += args[0].shape[2] * args[1].shape[2]
        return func(*args, **(kwargs or {}))


def cost(**options):
    """The pairs that this process computes, and the keys that it receives, in chunks of 8 tokens."""
    tensors = reference.inputs("cpu", L=16)
    with Pairs() as pairs, mock.patch.object(distributed, "P2POp", wraps=distributed.P2POp) as moves:
        tw.ring_attention(*tensors, **options)
    received = sum(call.args[1].shape[2] for call in moves.call_args_list if call.args[0] is distributed.irecv)
    return pairs.count // 64, received // 16


def check_costs(rank, size):
    assert cost() == (4 * size, 2 * size - 2)
    assert cost(mask=tw.masks.causal) == (2 * size + 1, 2 * size - 2 - rank)
    assert cost(mask=tw.masks.chunked(8)) == (2, 0)
    assert cost(mask=tw.masks.sliding_window(5), layout="contiguous") == ((8, 2) if rank else (4, 0))


def check_refusals(rank, size):
    q, k, v = reference.inputs("cpu", L=8)
    first = slice(2 if rank == 0 else None)
    refusals = {
        "tokens of query.*ring_positions": lambda: tw.ring_attention(q[:, :, first], k, v),
        "differ in query's heads": lambda: tw.ring_attention(q[:, first], k, v),
        "differ in whether gradients": lambda: tw.ring_attention(q.clone().requires_grad_(rank == 0), k, v),
        "layout must be": lambda: tw.ring_attention(q, k, v, layout="spiral"),
        "value": lambda: tw.ring_attention(q, k, v[:, :, :3]),
        "does not broadcast": lambda: tw.ring_attention(q, k, v, score=tw.scores.bias(torch.zeros(8, 8))),
    }
    for message, call in refusals.items():
        with pytest.raises(reference.INVALID, match=message):
            call()


def check_in_a_model():
    """Checkpointing, autocast and a compiler leave the result as it is."""
    x = torch.randn(1, 2, 12, 16, requires_grad=True)

    def layer(x):
        return tw.ring_attention(x, x * 2, x + 1, mask=tw.masks.causal).float().square()

    for context in (contextlib.nullcontext(), torch.autocast("cpu", torch.bfloat16)):
        with context:
            outputs = layer(x), torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
        assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in outputs))
    if distributed.get_world_size() > 2:
        assert torch.equal(torch.compile(layer, backend="aot_eager")(x), layer(x))


def work(rank, size):
    torch.manual_seed(0)
    for seed in range(15 if size == 2 else 30):
        check_masks_and_scores(seed)
    check_refusals(rank, size)
    check_huge_scores()
    check_costs(rank, size)
    check_in_a_model()
    # Ranks in this group differ from the global ones, and with two processes it has a single member.
    tensors, group = reference.inputs("cpu"), distributed.new_group(list(range(1, size)))
    if rank == 0:
        with pytest.raises(ValueError, match="not in group"):
            tw.ring_attention(*tensors, group)
    else:
        check(tensors, {"mask": reference.causal(37, 37)}, group=group)


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.full), pytest.param(4, marks=pytest.mark.full)])
def test_processes_share_the_sequence(size, tmp_path):
    launch(__file__, size, tmp_path)


@pytest.mark.full
def test_gpu_kernels_merge_the_chunks_of_one_process(gpu, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        tensors = reference.inputs(gpu, torch.bfloat16, B=1, L=151, E=64)
        check(tensors, {"mask": tw.masks.causal}, {"mask": reference.causal(151, 151)})
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    serve(work)
