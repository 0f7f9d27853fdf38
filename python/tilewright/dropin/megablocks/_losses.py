"""What layers record in training, and the auxiliary losses made of it."""

import torch
from torch import Tensor

from ._arguments import Arguments

BALANCES: list[tuple[Tensor, Tensor]] = []
ROUTER_LOGITS: list[Tensor] = []


def get_load_balancing_loss() -> list[tuple[Tensor, Tensor]]:
    """Each call's tokens per expert and scores, since the list was last cleared."""
    return BALANCES


def clear_load_balancing_loss() -> None:
    BALANCES.clear()


def clear_router_zloss() -> None:
    ROUTER_LOGITS.clear()


def batched_load_balancing_loss(args: Arguments) -> Tensor | float:
    if args.moe_loss_weight == 0:
        return 0.0
    layers = args.num_layers_per_virtual_pipeline_stage or args.num_layers // args.pipeline_model_parallel_size
    if len(BALANCES) != layers:
        raise ValueError(f"{len(BALANCES)} calls were recorded, but a stage has {layers} layers; clear them each step")
    counts, scores = (torch.cat(parts, -1) for parts in zip(*BALANCES, strict=True))
    means = (scores.float() if args.moe_lbl_in_fp32 else scores).sum(0) / max(len(scores), 1)
    scale = args.moe_num_experts * args.moe_loss_weight / (args.num_layers * max(len(scores), 1) * args.moe_top_k)
    return scale * counts.to(means.dtype).dot(means)


def batched_router_zloss(args: Arguments) -> Tensor | float:
    """One loss per recorded call."""
    if args.moe_zloss_weight == 0:
        return 0.0
    logits = [x.float() if args.moe_zloss_in_fp32 else x for x in ROUTER_LOGITS]
    return args.moe_zloss_weight * torch.stack([x.logsumexp(1).square().mean() for x in logits])
