"""Loads transformers' FP8 checkpoints onto our kernels. Their layers keep their parameters, so they save as before."""

import functools
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.integrations import fbgemm_fp8, finegrained_fp8
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizer_fbgemm_fp8 import FbgemmFp8HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from ..._matmul import Groups, grouped_linear, linear
from ..._quant import Quantized
from ..._quant.native import encode
from . import experts

finegrained_fp8.FP8ExpertsInterface.register(experts.NAME, experts.experts_forward)


def _quantized_input(x: Tensor, weight: Quantized, cap: Tensor | None) -> Quantized:
    """With a scale for each of the weights' blocks along the depth, or else for each row."""
    codes, scales = encode(x.reshape(-1, x.shape[-1]), weight.codes.dtype, (1, weight.block[1]), cap=cap)
    return (
        Quantized(codes, scales, block=(1, weight.block[1]))
        if weight.block[1]
        else Quantized(codes, row_scales=scales.view(-1))
    )


def _linear(layer: Any, x: Tensor, weight: Quantized, cap: Tensor | None = None) -> Tensor:
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    if not layer.quantizes_activations:
        return linear(x, weight, bias)
    if x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("with quantize_activations=True no gradient flows, so run the model under torch.no_grad()")
    return linear(_quantized_input(x, weight, cap), weight, bias, dtype=x.dtype).view(*x.shape[:-1], len(weight))


class BlockLinear(finegrained_fp8.FP8Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self.weight.element_size() > 1:
            return nn.functional.linear(input, self.weight, self.bias)
        return _linear(self, input, experts.fp8_weights(self.weight, self.weight_scale_inv, self.block_size))


class RowLinear(fbgemm_fp8.FbgemmFp8Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight = Quantized(self.weight, row_scales=self.weight_scale.float().view(-1))
        return _linear(self, x, weight, self.input_scale_ub.float())


class Llama4Experts(fbgemm_fp8.FbgemmFp8Llama4TextExperts):
    """Each expert gets an equal run of the rows."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        rows = hidden_states.reshape(-1, self.hidden_size)
        groups = Groups(torch.arange(1, self.num_experts + 1, device=rows.device) * (len(rows) // self.num_experts))
        up = Quantized(self.gate_up_proj.mT, row_scales=self.gate_up_proj_scale.float().flatten(1))
        down = Quantized(self.down_proj.mT, row_scales=self.down_proj_scale.float().flatten(1))
        g, u = grouped_linear(rows, up, groups).chunk(2, -1)
        return grouped_linear(self.act_fn(g) * u, down, groups)


_CLASSES: dict[type, type] = {kind.__bases__[0]: kind for kind in (BlockLinear, RowLinear, Llama4Experts)}


def _need_checkpoint(quantizer: Any, *args: Any, **kwargs: Any) -> None:
    """In place of checks for a GPU and for other packages."""
    if not quantizer.pre_quantized:
        raise ValueError("load_fp8: the checkpoint is not quantised; to quantise a model, use patch(quantize=...)")


class _BlockQuantizer(FineGrainedFP8HfQuantizer):
    validate_environment = _need_checkpoint


class _RowQuantizer(FbgemmFp8HfQuantizer):
    validate_environment = _need_checkpoint

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """The original looks up FBGEMM's operators as it builds the layers."""
        skipped = self.get_modules_to_not_convert(
            model, self.quantization_config.modules_to_not_convert, model._keep_in_fp32_modules
        )
        for name, layer in list(model.named_modules()):
            if not should_convert_module(name, skipped):
                continue
            with torch.device("meta"):
                if type(layer).__name__ == "Llama4TextExperts":
                    model.set_submodule(name, Llama4Experts(model.config.get_text_config()))
                elif type(layer) is nn.Linear:
                    model.set_submodule(name, RowLinear(layer.in_features, layer.out_features, layer.bias is not None))


def _adopt(layer: Any, quantize_activations: bool) -> None:
    if type(layer) is finegrained_fp8.FP8GroupedLinear:
        raise NotImplementedError("load_fp8: the model has grouped linear layers, which are not supported")
    if isinstance(layer, finegrained_fp8.FP8Experts):
        layer.config._experts_implementation = {"": experts.NAME}
    elif isinstance(layer, tuple(_CLASSES)):
        layer.__class__ = _CLASSES.get(type(layer), type(layer))
        vars(layer)["quantizes_activations"] = quantize_activations
    else:
        return
    layer.requires_grad_(False)
    if isinstance(layer, Llama4Experts):
        for weight in (layer.gate_up_proj, layer.down_proj):
            weight.data = weight.mT.contiguous().mT


def load(factory: Any, name: Any, quantize_activations: bool, **options: Any) -> Any:
    # transformers refuses to register a second quantiser under a name.
    with mock.patch.dict(AUTO_QUANTIZER_MAPPING, fp8=_BlockQuantizer, fbgemm_fp8=_RowQuantizer):
        model = factory.from_pretrained(name, **options)
    if not isinstance(getattr(model, "hf_quantizer", None), _BlockQuantizer | _RowQuantizer):
        raise ValueError(f"load_fp8: {name} is not a checkpoint whose quant_method is 'fp8' or 'fbgemm_fp8'")
    return model.apply(functools.partial(_adopt, quantize_activations=quantize_activations))
