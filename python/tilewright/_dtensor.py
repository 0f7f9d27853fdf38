"""Runs row-wise operations on the local shards of DTensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def is_dtensor(x: Any) -> bool:
    """Avoids importing torch.distributed.tensor, which is slow."""
    return isinstance(x, Tensor) and hasattr(x, "device_mesh")


def map_rows(operation: str, function: Callable[..., Any], rows: dict[str, Any], shared: dict[str, Any]) -> Any:
    """Calls `function` with local tensors as keywords. Results and `rows` have one shape but for the last dimension."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    x = next(iter(rows.values()))
    for name, tensor in (rows | shared).items():
        if tensor is not None and not isinstance(tensor, DTensor):
            raise TypeError(f"{operation}: x is a DTensor, so {name} must be one too")
    mesh, replicated = x.device_mesh, [Replicate()] * len(x.placements)
    placements = [p if type(p) is Shard and p.dim % x.dim() != x.dim() - 1 else Replicate() for p in x.placements]
    # Each rank's gradient of a shared tensor covers only its own rows.
    partial = [Partial() if p.is_shard() else p for p in placements]
    local = {name: t.redistribute(mesh, placements).to_local() for name, t in rows.items() if t is not None}
    for name, tensor in shared.items():
        if tensor is not None:
            local[name] = tensor.redistribute(mesh, replicated).to_local(grad_placements=partial)

    def distribute(result: Tensor) -> Tensor:
        meta = result.new_empty((*x.shape[:-1], result.shape[-1]), device="meta")
        return DTensor.from_local(result.contiguous(), mesh, placements, shape=meta.shape, stride=meta.stride())

    results = function(**local)
    return distribute(results) if isinstance(results, Tensor) else tuple(map(distribute, results))
