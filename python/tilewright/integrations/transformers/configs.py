"""How a model's configs choose our attention."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedConfig

NAME = "tilewright"
"""Replaces eager attention: masks are additive, and no mask means that every key is visible."""
SDPA_NAME = "tilewright_sdpa"
"""Replaces SDPA: masks are boolean, and without one the layer's `is_causal` applies."""
NAMES = NAME, SDPA_NAME


def get_replacement_name(name: str | None) -> str:
    """Returns the entry of `NAMES` that has the mask conventions of the implementation `name`."""
    return SDPA_NAME if name is not None and ("sdpa" in name or "flash" in name) else NAME


def configs_of(model: nn.Module) -> list[PreTrainedConfig]:
    """Layers may hold private copies of a config, so each layer is asked."""
    held = (getattr(layer, "config", None) for layer in model.modules())
    return list({id(config): config for root in held for config in _with_sub_configs(root)}.values())


def _with_sub_configs(config: object) -> Iterator[PreTrainedConfig]:
    if isinstance(config, PreTrainedConfig):
        yield config
        for name in config.sub_configs:
            yield from _with_sub_configs(getattr(config, name, None))


def select(config: PreTrainedConfig, name: str | None) -> None:
    # A bare name would also overwrite the sub-configs.
    config._attn_implementation = {"": name}
