"""The settings of the training classes."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

_NORMAL = partial(nn.init.normal_, mean=0.0, std=0.02)
_TANH_GELU = partial(nn.functional.gelu, approximate="tanh")


def _current_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@dataclasses.dataclass
class Arguments:
    """`mlp_impl`, `memory_optimized_mlp` and `remat_act_fn` choose among kernels in the original. Here there is one."""

    hidden_size: int = 1024
    ffn_hidden_size: int = 4096
    num_layers: int = 1
    bias: bool = True
    return_bias: bool = True
    activation_fn: Callable[[Tensor], Tensor] = _TANH_GELU
    moe_num_experts: int = 1
    moe_top_k: int = 1
    moe_capacity_factor: float = 1
    moe_normalize_expert_weights: float | None = None
    moe_loss_weight: float = 0.1
    moe_jitter_eps: float | None = None
    moe_lbl_in_fp32: bool = False
    moe_expert_model_parallelism: bool = False
    expert_parallel_group: Any = None
    pipeline_model_parallel_size: int = 1
    num_layers_per_virtual_pipeline_stage: int | None = None
    memory_optimized_mlp: bool = False
    mlp_type: str = "mlp"
    mlp_impl: str = "sparse"
    fp16: bool = True
    bf16: bool = False
    device: Any = dataclasses.field(default_factory=_current_device)
    init_method: Callable[[Tensor], Any] = _NORMAL
    output_layer_init_method: Callable[[Tensor], Any] = _NORMAL
    uniform_expert_assignment: bool = False
    shared_expert: bool = False
    fc_cls: Any = nn.Linear
    fc_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    remat_act_fn: bool = True
    shared_expert_hidden_size: int | None = None
    shared_expert_weighted_sum: bool = False
    moe_zloss_weight: float = 0
    moe_zloss_in_fp32: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("mlp_type", ("mlp", "glu")), ("mlp_impl", ("sparse", "grouped"))):
            if getattr(self, name) not in choices:
                raise ValueError(f"Arguments: {name} must be one of {choices}, not {getattr(self, name)!r}")
        if self.shared_expert_hidden_size is None:
            self.shared_expert_hidden_size = self.ffn_hidden_size


def placement(args: Arguments) -> dict[str, Any]:
    return {"device": args.device, "dtype": torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else None}


def group_of(args: Arguments) -> Any:
    return (args.expert_parallel_group or distributed.group.WORLD) if args.moe_expert_model_parallelism else None


def held_experts(args: Arguments) -> range:
    """Those of this process."""
    if not args.moe_expert_model_parallelism:
        return range(args.moe_num_experts)
    size, rank = distributed.get_world_size(group_of(args)), distributed.get_rank(group_of(args))
    held, rest = divmod(args.moe_num_experts, size)
    if rest:
        raise ValueError(f"moe_num_experts is {args.moe_num_experts}, which {size} processes cannot share equally")
    return range(rank * held, (rank + 1) * held)
