"""Calls a model on unpacked sequences, for layers that no mask separates: recurrences, convolutions and key selection.

A forward pre-hook runs all batches but the last, which becomes the call's own input. A forward hook merges the outputs.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from transformers import Cache

_STATE_ARGUMENT = "tilewright_unpacked_call"
_PACKING_ARGUMENTS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "cache_position"}


@dataclass
class _Batch:
    token_indices: Tensor
    """[sequences, length], into the flattened packed rows."""
    is_token: Tensor
    """False at right padding."""


@dataclass
class _UnpackedCall:
    shape: torch.Size
    batches: list[_Batch]
    outputs: list[Any]

    def merge_leaf(self, *leaves: Any) -> Any:
        """Merges one field of the batches' outputs."""
        if not isinstance(leaves[0], Tensor):
            return leaves[0]
        pairs = list(zip(leaves, self.batches, strict=True))
        if all(leaf.dim() > 2 and leaf.shape[:2] == batch.is_token.shape for leaf, batch in pairs):
            return self._gather_tokens([leaf.flatten(0, 1) for leaf in leaves]).unflatten(0, self.shape)
        if all(leaf.shape[:1] == (batch.is_token.numel(),) for leaf, batch in pairs):  # such as router logits
            return self._gather_tokens(list(leaves))
        if all(leaf.shape[:1] == batch.is_token.shape[:1] for leaf, batch in pairs):
            # A pooled output is that of the row's first sequence.
            starts = torch.cat([batch.token_indices[:, 0] for batch in self.batches]).sort()
            return torch.cat(leaves)[starts.indices[starts.values % self.shape[1] == 0].to(leaves[0].device)]
        raise ValueError(f"an output of shape {list(leaves[0].shape)} cannot be merged for packed sequences")

    def _gather_tokens(self, tensors: list[Tensor]) -> Tensor:
        # Padding sorts last.
        count = self.shape.numel()
        keys = torch.cat([batch.token_indices.where(batch.is_token, count).flatten() for batch in self.batches])
        return torch.cat(tensors)[keys.argsort()[:count].to(tensors[0].device)]


@torch.compiler.disable(reason="this model is called on each packed sequence, and their lengths depend on the data")  # type: ignore[untyped-decorator]
def unpack_call(model: nn.Module, arguments: dict[str, Any], is_start: Tensor) -> Any:
    """Returns a forward pre-hook's result. `is_start` is [batch, length], true at each sequence's first token."""
    if not is_start[:, 1:].any():
        return None
    batches = _group_sequences(is_start)
    calls = [_select_arguments(model, arguments, batch, is_start.shape) for batch in batches]
    outputs = [model.forward(**call) for call in calls[:-1]]
    return (), calls[-1] | {_STATE_ARGUMENT: _UnpackedCall(is_start.shape, batches, outputs)}


def merge_outputs(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    call = kwargs.get(_STATE_ARGUMENT)
    return None if call is None else _merge_outputs(call, output)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _merge_outputs(call: _UnpackedCall, output: Any) -> Any:
    # Gradient checkpointing keeps the keyword arguments, and with them `call`, until the backward pass.
    outputs, call.outputs = call.outputs, []
    return tree_map(call.merge_leaf, *outputs, output)


def _group_sequences(is_start: Tensor) -> list[_Batch]:
    """Sequences of equal length form a batch. Sharded layers need equally many calls on each rank, so there is one."""
    is_start = is_start.clone()
    is_start[:, 0] = True
    starts = is_start.flatten().nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([is_start.numel()]))
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    batches = []
    for selected in [lengths > 0] if is_distributed else [lengths == length for length in lengths.unique()]:
        columns = torch.arange(int(lengths[selected].max()), device=starts.device)
        last_columns = lengths[selected, None] - 1
        batches.append(_Batch(starts[selected, None] + columns.minimum(last_columns), columns <= last_columns))
    return batches


def _select_arguments(model: nn.Module, arguments: dict[str, Any], batch: _Batch, shape: torch.Size) -> dict[str, Any]:
    def select_tensor(name: str, tensor: Tensor) -> Tensor:
        indices = batch.token_indices.to(tensor.device)
        if name == "position_ids":
            return tensor.expand(*tensor.shape[:-2], *shape).flatten(-2)[..., indices]
        if name.startswith("encoder_"):
            return tensor.expand(shape[0], *tensor.shape[1:])[indices[:, 0] // shape[1]]
        if tensor.shape[:2] == shape and (name != "attention_mask" or tensor.dim() == 2):
            return tensor.flatten(0, 1)[indices]
        if tensor.dim() == 0:
            return tensor
        raise ValueError(f"{type(model).__name__} cannot split {name} {list(tensor.shape)} into packed sequences")

    selected: dict[str, Any] = {}
    for name, value in arguments.items():
        if isinstance(value, Cache):
            raise ValueError(f"{name} cannot hold packed sequences in {type(model).__name__}; pass use_cache=False")
        if name not in _PACKING_ARGUMENTS and any(leaf is not None for leaf in tree_leaves(value)):
            selected[name] = tree_map_only(Tensor, lambda tensor, name=name: select_tensor(name, tensor), value)  # type: ignore[misc]
    if not batch.is_token.all():
        selected["attention_mask"] = selected.get("attention_mask", 1) * batch.is_token
    return selected | {"use_cache": False}
