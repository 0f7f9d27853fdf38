"""The training layers: `MoE`, whose experts have a capacity, and `dMoE`, which drops nothing."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._matmul import sort_by_expert
from ..._matmul.parallel import across_group
from .._experts import counts_of, shift_groups
from ._arguments import Arguments, group_of, placement
from ._experts import MLP, SharedExpert, SparseGLU, SparseMLP
from ._losses import BALANCES, ROUTER_LOGITS
from ._routing import add_shared, choose, jitter


class LearnedRouter(nn.Module):
    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.args = args
        self.layer = nn.Linear(args.hidden_size, args.moe_num_experts, bias=False, **placement(args))
        args.init_method(self.layer.weight)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """All scores, and the chosen experts' weights and ids."""
        args = self.args
        logits = self.layer(jitter(x, args.moe_jitter_eps, self.training).flatten(0, -2))
        if self.training and args.moe_zloss_weight:
            ROUTER_LOGITS.append(logits)
        chosen = choose(
            logits, args.moe_top_k, False, args.moe_normalize_expert_weights, args.uniform_expert_assignment
        )
        return logits.softmax(1), *chosen


class ParallelMLP(nn.Module):
    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.args, self.num_experts, self.top_k = args, args.moe_num_experts, args.moe_top_k
        self.mlp = self._make_experts()
        self.bias = nn.Parameter(torch.zeros(args.hidden_size, **placement(args))) if args.bias else None

    def _make_experts(self) -> MLP | SparseMLP:
        if self.args.mlp_type != "mlp":
            raise ValueError(f"mlp_type={self.args.mlp_type!r} needs dMoE")
        return MLP(self.args)

    def expert_capacity(self, tokens: int) -> int:
        """0 means no limit."""
        return int(self.args.moe_capacity_factor * self.top_k * tokens / len(self.mlp.held))

    def forward(self, x: Tensor, scores: Tensor, expert_weights: Tensor, top_experts: Tensor) -> Any:
        rows, group = x.flatten(0, -2), group_of(self.args)
        capacity = self.expert_capacity(len(rows))
        if self.training and self.args.moe_loss_weight > 0:
            BALANCES.append((counts_of(sort_by_expert(top_experts, self.num_experts).ends), scores))

        def local(tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            return self.mlp.mix(tokens, _drop_overflow(ids, len(self.mlp.held), capacity) if capacity else ids, weights)

        given = rows, top_experts, expert_weights
        out = (local(*given) if group is None else across_group(local, *given, len(self.mlp.held), group)).view(x.shape)
        if self.bias is None:
            return out
        return (out, self.bias) if self.args.return_bias else out + self.bias


def _drop_overflow(ids: Tensor, experts: int, capacity: int) -> Tensor:
    """Each expert keeps its first pairs."""
    ends, order, _ = sort_by_expert(ids, experts)
    assert order is not None
    flat = ids.flatten()
    ranks = shift_groups(flat[order].clamp(0, experts - 1), ends, torch.zeros_like(ends))
    return flat.scatter(0, order.long(), torch.where(ranks < capacity, flat[order], -1)).view_as(ids)


class ParallelDroplessMLP(ParallelMLP):
    def _make_experts(self) -> SparseMLP:
        return (SparseGLU if self.args.mlp_type == "glu" else SparseMLP)(self.args)

    def expert_capacity(self, tokens: int) -> int:
        return 0


class MoE(nn.Module):
    _EXPERTS = ParallelMLP

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.args = args
        self.router = LearnedRouter(args)
        self.experts = self._EXPERTS(args)
        self.shared_expert = SharedExpert(args) if args.shared_expert else None

    def forward(self, x: Tensor) -> Any:
        """The result, or with `bias` and `return_bias` the result and the bias."""
        result = self.experts(x, *self.router(x))
        if self.shared_expert is None:
            return result
        out, *bias = result if isinstance(result, tuple) else (result,)
        out = add_shared(out, self.shared_expert(x), self.args.moe_top_k, self.args.shared_expert_weighted_sum)
        return (out, *bias) if bias else out


class dMoE(MoE):
    _EXPERTS = ParallelDroplessMLP
