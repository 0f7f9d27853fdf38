"""A linear layer per expert."""

import torch
from torch import Tensor, nn

from ..._matmul import Groups, grouped_linear, sort_by_expert


def flatten_sort_count(expert_idxs: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The flattened ids in ascending order, where each came from, and where each expert's end."""
    ends, order, _ = sort_by_expert(expert_idxs, num_experts)
    assert order is not None
    return expert_idxs.flatten()[order], order.long(), ends.long()


def parallel_linear(
    inputs: Tensor,
    expert_weights: Tensor,
    k: int,
    sorted_expert_idxs: Tensor,
    sorted_scattered_idxs: Tensor,
    expert_offsets: Tensor,
    expert_biases: Tensor | None = None,
    gates: Tensor | None = None,
    grouped_in: bool = False,
    grouped_out: bool = False,
) -> Tensor:
    """`expert_weights` is [E, in, out]. With `gates` [T, K], each token's results are weighted and summed."""
    if gates is not None and grouped_out:
        raise ValueError("parallel_linear: gates sum the results by token, so they cannot be used with grouped_out")
    top_k = k if gates is None else gates.shape[1]
    if not grouped_in and k not in (1, top_k):
        inputs, k = inputs.repeat_interleave(k, 0), 1
    return grouped_linear(
        inputs,
        expert_weights.mT,
        Groups(expert_offsets, sorted_scattered_idxs, top_k),
        bias=expert_biases,
        expert_weights=gates,
        x_rows="sorted" if grouped_in else "token" if k == top_k else "pair",
        out_rows="sorted" if grouped_out else None,
    )


class ParallelExperts(nn.Module):
    def __init__(self, num_experts: int, input_size: int, output_size: int, bias: bool = False) -> None:
        super().__init__()
        self.num_experts, self.input_size, self.output_size = num_experts, input_size, output_size
        self.weight = nn.Parameter(torch.empty(num_experts, output_size, input_size))
        self.bias = nn.Parameter(torch.empty(num_experts, output_size)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, input_size={self.input_size}, output_size={self.output_size}"

    def forward(
        self,
        inputs: Tensor,
        k: int,
        sorted_expert_idxs: Tensor,
        sorted_scattered_idxs: Tensor,
        expert_offsets: Tensor,
        gates: Tensor | None = None,
        grouped_in: bool = False,
        grouped_out: bool = False,
    ) -> Tensor:
        routing = sorted_expert_idxs, sorted_scattered_idxs, expert_offsets
        return parallel_linear(inputs, self.weight.mT, k, *routing, self.bias, gates, grouped_in, grouped_out)
