"""Runs a transformers model on Tilewright."""

import logging
from collections.abc import Collection, Iterable
from typing import Any, Protocol, TypeVar

from torch import nn

from . import dispatch, experts, linears, mlps, norms, rotary, weights
from .batching import allow_continuous_batching
from .configs import NAME
from .recognition import clear_fingerprints
from .report import PatchReport
from .rollback import restore_on_error
from .weights import quantized_state_dict

__all__ = ["NAME", "PatchReport", "load_fp8", "patch", "patch_report", "quantized_state_dict", "unpatch"]

Model = TypeVar("Model", bound=nn.Module)

allow_continuous_batching()


class Part(Protocol):
    """A module that patches one kind of layer."""

    def patch(self, model: nn.Module) -> Iterable[tuple[str, str | None]]:
        """Yields the name of each such layer, with None or the reason why it was left."""

    def unpatch(self, model: nn.Module) -> None: ...


PARTS: dict[str, Part] = {
    "attention": dispatch,
    "norms": norms,
    "rotary": rotary,
    "mlps": mlps,
    "experts": experts,
    "linears": linears,
}


def patch(model: Model, *, skip: Collection[str] = (), quantize: str | None = None) -> Model:
    """Makes a transformers model, or a module that holds some, use Tilewright's kernels. Returns `model`.

    `skip` names the entries of `PARTS` to leave out. Patching twice changes nothing, and nor does a call that raises.
    Weights and saved checkpoints are unaffected, unless `quantize` names a format of `tilewright.quantize`: the weights
    of linear layers and experts are then rounded to it for good, and frozen.
    """
    dispatch.find_models(model)
    skip = [skip] if isinstance(skip, str) else skip
    if unknown := set(skip) - set(PARTS):
        raise ValueError(f"patch: skip names {sorted(unknown)}, but the parts are {list(PARTS)}")
    if quantize is not None:
        weights.check_format(model, quantize)
    report = PatchReport(patch_report(model))
    clear_fingerprints()
    with restore_on_error(model):
        for name, part in PARTS.items():
            if name not in skip:
                report[name] = dict(part.patch(model))
        if quantize is not None:
            report["weights"] = dict(weights.patch(model, quantize))
    vars(model)["_tilewright_report"] = report
    logging.getLogger("tilewright").info("patched %s\n%r", type(model).__name__, report)
    return model


def load_fp8(factory: Any, name: Any, *, quantize_activations: bool = False, **options: Any) -> Any:
    """`factory.from_pretrained(name, **options)` for an "fp8" or "fbgemm_fp8" checkpoint, on any device.

    Its FP8 layers run on Tilewright, and `patch` does the rest. With `quantize_activations`, linear layers round their
    inputs to FP8 too, as the original kernels do.
    """
    from . import fp8  # It imports much of transformers.

    return fp8.load(factory, name, quantize_activations, **options)


def patch_report(model: nn.Module) -> PatchReport:
    """Which layers `patch` replaced in this model, and why it left the others."""
    report: PatchReport = vars(model).get("_tilewright_report", PatchReport())
    return report


def unpatch(model: Model) -> Model:
    """Gives the model back the layers that it had before `patch`. Returns `model`."""
    dispatch.find_models(model)
    weights.unpatch(model)
    for each in PARTS.values():
        each.unpatch(model)
    for layer in model.modules():
        vars(layer).pop("_tilewright_report", None)
    return model
