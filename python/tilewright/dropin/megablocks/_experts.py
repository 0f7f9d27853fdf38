"""The modules that hold the experts' weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._gated import gated
from ..._matmul import grouped_linear, moe
from .._experts import gate_of
from ._arguments import Arguments, held_experts, placement
from ._routing import scale_gradient


class _Experts(nn.Module):
    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.args, self.held = args, held_experts(args)
        self.gradient_scale = len(self.held) / args.moe_num_experts if args.moe_expert_model_parallelism else None

    def _initial(self, method: Callable[[Tensor], Any]) -> Tensor:
        """[E, I, H]. Every process draws all experts, so that the values do not depend on how they are shared."""
        args = self.args
        values = torch.empty(args.moe_num_experts, args.ffn_hidden_size, args.hidden_size, **placement(args))
        method(values)
        return values[self.held.start : self.held.stop].clone()

    def _matrices(self, weight: Tensor) -> Tensor:
        scaled: Tensor = scale_gradient(weight, self.gradient_scale)
        return scaled if scaled.dim() == 3 else scaled.unflatten(0, (len(self.held), -1))

    def _run_groups(self, x: Tensor, counts: Tensor) -> Tensor:
        if not isinstance(counts, Tensor):
            raise TypeError(f"give each expert's number of rows as a tensor, not a {type(counts).__name__}")
        ends = counts.to(x.device).cumsum(0)
        ids = torch.searchsorted(ends, torch.arange(len(x), device=x.device), right=True)[:, None]
        return self.mix(x, ids, x.new_ones(ids.shape))

    def mix(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's experts among those held here."""
        raise NotImplementedError


class MLP(_Experts):
    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        self.w1 = nn.Parameter(self._initial(args.init_method).mT.contiguous())
        self.w2 = nn.Parameter(self._initial(args.output_layer_init_method))

    def mix(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        gate = gate_of(self.args.activation_fn, gated=False)
        return moe(x, self._matrices(self.w1).mT, self._matrices(self.w2).mT, ids, weights, gate=gate)

    def forward(self, x: Tensor) -> Tensor:
        """x is [E, rows, H]."""
        return self._run_groups(x.flatten(0, 1), x.new_full(x.shape[:1], x.shape[1], dtype=torch.int64)).view(x.shape)


class SparseMLP(_Experts):
    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        self.w1 = nn.Parameter(self._initial(args.init_method).flatten(0, 1))
        self.w2 = nn.Parameter(self._initial(args.output_layer_init_method).flatten(0, 1))

    def mix(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        gate = gate_of(self.args.activation_fn, gated=False)
        return moe(x, self._matrices(self.w1), self._matrices(self.w2).mT, ids, weights, gate=gate)

    def forward(self, x: Tensor, tokens_per_expert: Tensor) -> Tensor:
        """x has its rows in order of experts."""
        return self._run_groups(x, tokens_per_expert)


class SparseGLU(SparseMLP):
    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        self.v1 = nn.Parameter(self._initial(args.init_method).flatten(0, 1))

    def mix(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        g, u = (grouped_linear(x, self._matrices(weight), ids) for weight in (self.w1, self.v1))
        inner = gated(g, u, gate=gate_of(self.args.activation_fn))
        return grouped_linear(inner, self._matrices(self.w2).mT, ids, expert_weights=weights, x_rows="pair")


class SharedExpert(nn.Module):
    def __init__(self, args: Arguments) -> None:
        super().__init__()
        options = {"bias": args.bias, **placement(args), **args.fc_kwargs}
        self.up_proj = args.fc_cls(args.hidden_size, args.shared_expert_hidden_size, **options)
        self.act = args.activation_fn
        self.down_proj = args.fc_cls(args.shared_expert_hidden_size, args.hidden_size, **options)
        self.gate_proj = (
            args.fc_cls(args.hidden_size, args.shared_expert_hidden_size, **options) if args.mlp_type == "glu" else None
        )

    def forward(self, x: Tensor) -> Any:
        up = self.up_proj(x)
        return self.down_proj(
            self.act(up) if self.gate_proj is None else gated(self.gate_proj(x), up, gate=gate_of(self.act))
        )
