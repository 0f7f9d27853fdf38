"""Makes a layer's parameter a `QuantizedWeight`, and adapts the layer's state dict to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _WrappedHook
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._quant import Quantized
from ..._quant.weight import QuantizedWeight

_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


class StateDictTensor(Tensor):
    """The values of a quantized weight in ordinary memory, which serializers need. Writes also reach the weight."""

    _weight: QuantizedWeight
    _base_values: Tensor

    @staticmethod
    def _wrap(view: Tensor, values: Tensor, weight: QuantizedWeight) -> "StateDictTensor":
        """`view` is a view of `values`, which is the dequantized `weight`."""
        # Writes are detected by the version counter, which inference tensors lack.
        with torch.inference_mode(False):
            alias = values.view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())
            tensor = alias.as_subclass(StateDictTensor)
        tensor._base_values, tensor._weight = values, weight
        return tensor

    @classmethod
    def from_weight(cls, weight: QuantizedWeight) -> "StateDictTensor":
        with torch.inference_mode(False):
            values = weight.encoding.decode(weight.codes)
        return cls._wrap(values, values, weight)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]

        def wrap_alias(result: Tensor) -> Tensor:
            aliased = (x for x in operands if type(result) is Tensor and _is_alias_of(result, x))
            return next(
                (cls._wrap(result, x._base_values, x._weight) for x in aliased if not result.requires_grad), result
            )

        with torch._C.DisableTorchFunctionSubclass():
            versions = [x._version for x in operands]
            results = func(*args, **(kwargs or {}))
            for x, version in zip(operands, versions, strict=True):
                if x._version != version:
                    geometry = x.shape, x.stride(), x.storage_offset()
                    with torch.inference_mode(x._weight.is_inference()):
                        x._weight.view(x.dtype).as_strided(*geometry).copy_(x.detach())
            return tree_map_only(Tensor, wrap_alias, results) if isinstance(results, Tensor | tuple | list) else results

    def __reduce_ex__(self, protocol: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __setattr__(self, name: str, value: Any) -> None:
        """`nn.Parameter` sets `_is_param`, as in `load_state_dict(assign=True)`, and then gives a plain parameter."""
        if name == "_is_param":
            vars(self).clear()
            self.__class__ = nn.Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)


def get_quantized_weights(layer: nn.Module) -> dict[str, QuantizedWeight]:
    """Returns the layer's own quantized parameters, by name."""
    parameters: dict[str, Any] = layer._parameters
    return {name: weight for name, weight in parameters.items() if isinstance(weight, QuantizedWeight)}


def _convert_saved_state(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Dequantizes the entries, so that the checkpoint loads into an unpatched model. `keep_vars` keeps parameters."""
    for name, weight in get_quantized_weights(layer).items():
        if getattr(state, "keeps_codes", False):
            state[prefix + name] = weight.codes
        elif (entry := state[prefix + name]) is not weight:
            state[prefix + name] = StateDictTensor.from_weight(entry)


def _convert_loaded_state(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    is_assigning = metadata.get("assign_to_params_buffers", False)
    for name, weight in get_quantized_weights(layer).items():
        entry = state.get(prefix + name)
        if isinstance(entry, Quantized):
            state[prefix + name] = QuantizedWeight(entry.map(torch.detach), weight.encoding)
        elif is_assigning and isinstance(entry, Tensor) and not isinstance(entry, QuantizedWeight):
            state[prefix + name] = QuantizedWeight.from_float(entry, weight.format, weight.encoding.is_transposed)


def _convert_parameters(layer: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """Replaces `Module._apply`, which swaps a tensor subclass and so fails while a view or a compiled graph uses it."""
    weights = get_quantized_weights(layer)
    layer._parameters.update(dict.fromkeys(weights))
    try:
        type(layer)._apply(layer, convert, recurse)
    finally:
        layer._parameters.update(weights)  # type: ignore[arg-type]
    for name, weight in weights.items():
        with torch.no_grad():
            converted, grad = convert(weight), None if weight.grad is None else convert(weight.grad)
        if not isinstance(converted, QuantizedWeight):
            converted = QuantizedWeight.from_float(converted, weight.format, weight.encoding.is_transposed)
        if not torch._has_compatible_shallow_copy_type(weight, converted):
            setattr(layer, name, nn.Parameter(converted, weight.requires_grad))
        elif converted is not weight:
            weight.data = converted
        getattr(layer, name).grad = grad
    return layer


def hold(layer: nn.Module, name: str, weight: QuantizedWeight) -> None:
    """Replaces the parameter `name` with a frozen `weight`."""
    if "_tilewright_hooks" not in vars(layer):
        # The wrapper refers to the layer weakly, and follows it through copies and pickles.
        vars(layer)["_apply"] = _WrappedHook(_convert_parameters, layer)
        vars(layer)["_tilewright_hooks"] = (
            layer.register_state_dict_post_hook(_convert_saved_state),  # type: ignore[no-untyped-call]
            layer.register_load_state_dict_pre_hook(_convert_loaded_state),  # type: ignore[no-untyped-call]
        )
    vars(layer).setdefault("_tilewright_requires_grad", {})[name] = getattr(layer, name).requires_grad
    setattr(layer, name, nn.Parameter(weight, requires_grad=False))


def release(layer: nn.Module) -> None:
    """Gives the layer plain parameters again, with the rounded values."""
    requires_grad = vars(layer).pop("_tilewright_requires_grad", {})
    for name, weight in get_quantized_weights(layer).items():
        setattr(layer, name, nn.Parameter(weight.dequantize(), requires_grad.get(name, False) or weight.requires_grad))
    for hook in vars(layer).pop("_tilewright_hooks", ()):
        hook.remove()
        vars(layer).pop("_apply", None)
