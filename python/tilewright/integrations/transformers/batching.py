"""Lets continuous batching (`generate_batch`) run a patched model.

The model's config is never modified: model code branches on the implementation's name, and a manager that fails does
not restore it.
"""

import copy
import functools
from typing import Any

from transformers.generation.continuous_batching import ContinuousBatchingManager, continuous_api

from .configs import NAMES, select

_SWITCH, _RESOLVE = "switch_to_cb_friendly_attn", "resolve_continuous_batching_config"


def allow_continuous_batching() -> None:
    """The manager has no registry of attention functions, so its choices are wrapped. Other models pass through."""
    original_switch: Any = getattr(ContinuousBatchingManager, _SWITCH, None)
    original_resolve: Any = getattr(continuous_api, _RESOLVE, None)

    @functools.wraps(original_switch)
    def switch_attention(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation not in NAMES:
            original_switch(manager, model, *args, **kwargs)

    @functools.wraps(original_resolve)
    def resolve_config(config: Any, *args: Any, **kwargs: Any) -> Any:
        if config._attn_implementation in NAMES:
            # A name with "flash" in it selects the defaults for attention without dense masks, such as CUDA graphs.
            config = copy.copy(config)
            select(config, "tilewright_flash")
        return original_resolve(config, *args, **kwargs)

    if original_switch is not None:
        setattr(ContinuousBatchingManager, _SWITCH, switch_attention)
    if original_resolve is not None:
        setattr(continuous_api, _RESOLVE, resolve_config)
