"""Expert parallelism: each process of a group holds an equal run of the experts, and tokens travel to them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed


class _Exchange(torch.autograd.Function):
    """One node for all tensors, so that every process runs the backward exchanges in the same order."""

    @staticmethod
    def forward(ctx: Any, group: Any, sent: list[int], received: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.back = group, received, sent
        results = tuple(x.new_empty(sum(received), *x.shape[1:]) for x in tensors)
        for x, result in zip(tensors, results, strict=True):
            distributed.all_to_all_single(result, x.contiguous(), received, sent, group)
        ctx.mark_non_differentiable(*[x for x, need in zip(results, ctx.needs_input_grad[3:], strict=True) if not need])
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[3:]
        returned = iter(_Exchange.apply(*ctx.back, *[x for x, need in zip(gradients, needed, strict=True) if need]))
        return None, None, None, *[next(returned) if need else None for need in needed]


def across_group(
    local: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, ids: Tensor, weights: Tensor, held: int, group: Any
) -> Tensor:
    """Runs `local(x, ids, weights)` on each process, for the tokens that chose one of its `held` experts.

    A token travels once to a process, however many of its experts are there. The host waits for the counts.
    """
    if x.dim() != 2 or ids.dim() != 2 or ids.shape != weights.shape or len(ids) != len(x) or ids.is_floating_point():
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (x, ids, weights))
        raise ValueError(
            f"moe: a group needs x [T, H], integer expert_ids [T, K] and expert_weights [T, K], not {shapes}"
        )
    size = distributed.get_world_size(group)
    owners = ids // held
    wanted = (owners == torch.arange(size, device=ids.device)[:, None, None]).any(2)
    # A count of -1 tells every process of a bad id, so that all raise and none is left waiting.
    counts = torch.where(((ids < -1) | (ids > size * held)).any(), -1, wanted.sum(1))
    arriving = torch.empty_like(counts)
    distributed.all_to_all_single(arriving, counts, group=group)
    sent, received = torch.stack([counts, arriving]).tolist()
    if -1 in received:
        raise IndexError(f"moe: expert_ids of process {received.index(-1)} holds an id outside -1 to {size * held}")

    places, tokens = torch.nonzero_static(wanted, size=sum(sent)).unbind(1)
    local_ids = torch.where(owners[tokens] == places[:, None], ids[tokens] % held, -1)
    arrived = _Exchange.apply(group, sent, received, x.index_select(0, tokens), local_ids, weights[tokens])
    (results,) = _Exchange.apply(group, received, sent, local(*arrived))
    wide: Tensor = results.to(torch.promote_types(results.dtype, torch.float32))
    return wide.new_zeros(len(x), wide.shape[1]).index_add(0, tokens, wide).to(results.dtype)
