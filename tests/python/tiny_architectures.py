"""Builds any transformers architecture from a shrunken default config, and proposes inputs for it."""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCAB_SIZE, LENGTH, LAYER_COUNT = 128, 12, 2
MAX_ELEMENT_COUNT = 12_000_000

# Each pattern matches the names of config fields, and gives their upper bound.
_DEPTH_PATTERN = r"(.*_)?(n|num)_(\w+_)?layers?|(en|de)coder_layers|(resampler_)?depth|num_blocks"
_LIMITS = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCAB_SIZE,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)(_mlp)?|d_ff|d_inner|dff": 32,
    r"(n|num|moe_num)_(routed_|local_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"(\w+_)?max_position_embeddings": 512,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk": 4,
    r"(mamba_)?chunk_size": 8,
}
_WIDTH_LIMITS = {
    r"(\w+_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model)|n_embd|emb_dim|dim": 64,
    r"projection_dim|output_dim|hidden_size_per_layer_input": 64,
    r"(?!mamba)(\w+_)?(attention_heads|num_heads|n_heads?)|linear_num_value_heads": 4,
    r"(?!mamba)(\w+_)?head_dim|d_kv|kv_channels|\w+_lora_rank|mamba_d_state|(ssm_)?state_size": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"linear_num_key_heads": 2,
}
# For fields whose default is None, although the model needs a value or would otherwise have no attention.
_REQUIRED_FIELDS = {
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "prediction_length": 4,
    "attn_layer_indices": [1],
}


def list_architectures():
    """Returns the class name of each model type, preferring the model without a head."""
    mappings = [value for name, value in vars(modeling_auto).items() if re.fullmatch(r"MODEL_\w+_NAMES", name)]
    names = {key: name for mapping in (*mappings, modeling_auto.MODEL_MAPPING_NAMES) for key, name in mapping.items()}
    return {key: name if isinstance(name, str) else name[0] for key, name in sorted(names.items())}


def _shrink_depth(fields):
    """Keeps one layer of each type, and at least LAYER_COUNT."""
    for name, depth in list(fields.items()):
        if not re.fullmatch(_DEPTH_PATTERN, name) or type(depth) is not int or depth <= LAYER_COUNT:
            continue
        per_layer = {
            key: value for key, value in fields.items() if type(value) in (list, tuple) and len(value) == depth
        }
        type_lists = [value for value in per_layer.values() if isinstance(value[0], str)]
        kept = sorted({0, depth - 1} | {types.index(each) for types in type_lists for each in types})
        fields.update({key: [value[index] for index in kept] for key, value in per_layer.items()})
        fields[name] = 0 if "shared" in name else len(kept)
    if "n_recurrent_layers" in fields:  # Dory's three stages share the layers.
        fields.update(n_input_layers=1, n_recurrent_layers=1, n_output_layers=fields["num_hidden_layers"] - 2)
    if isinstance(fields.get("depths"), list | tuple):
        fields["depths"] = [min(depth, 2) if isinstance(depth, int) else depth for depth in fields["depths"]]


def _shrink_config(config, shrinks_width):
    fields = vars(config)
    original = dict(fields)
    _shrink_depth(fields)
    for name, value in list(fields.items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink_config(value, shrinks_width)
        elif value is None and name in _REQUIRED_FIELDS:
            fields[name] = _REQUIRED_FIELDS[name]
        elif name == "hidden_sizes" and shrinks_width and isinstance(value, list | tuple):
            fields[name] = [max(size // 4, 8) for size in value]
        elif type(value) is int and re.search(r"token_(id|index)$", name) and value >= VOCAB_SIZE:
            fields[name] = VOCAB_SIZE - 1 - value % 32
        elif type(value) is int:
            limits = _LIMITS | (_WIDTH_LIMITS if shrinks_width else {})
            fields[name] = min([value, *(limit for pattern, limit in limits.items() if re.fullmatch(pattern, name))])
    if type(fields.get("image_size")) is type(fields.get("patch_size")) is int and "depths" not in fields:
        fields["image_size"] = min(fields["image_size"], 4 * fields["patch_size"])
    if shrinks_width:
        _restore_width_ratios(fields, original)


def _restore_width_ratios(fields, original):
    for name in [name for name in fields if name.endswith(("key_value_heads", "num_kv_heads"))]:
        if type(fields[name]) is int:
            is_grouped = original[name] != original.get("num_attention_heads") and "kv_lora_rank" not in fields
            fields[name] = min(fields[name], 2 if is_grouped else 4)
    if fields.get("qk_rope_head_dim") and original.get("head_dim") == original["qk_rope_head_dim"]:
        fields["head_dim"] = fields["qk_rope_head_dim"]
    if type(fields.get("mamba_n_heads")) is int:
        width = fields.get("mamba_d_ssm") or fields.get("mamba_expand", 2) * fields["hidden_size"]
        fields.update(mamba_n_heads=4, mamba_d_head=width // 4)
    rope = fields.get("rope_parameters")
    if isinstance(rope, dict) and "rope_theta" in rope:
        count = int((fields.get("head_dim") or 16) * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [count // 3, count // 3, count - 2 * (count // 3)]


def build_model(model_type, class_name, shrinks_width):
    """Raises if the config is invalid, or the model would be large."""
    config = transformers.AutoConfig.for_model(model_type)
    _shrink_config(config, shrinks_width)
    model_class = getattr(transformers, class_name)
    with torch.device("meta"):
        model = model_class(copy.deepcopy(config))
    if (count := sum(each.numel() for each in (*model.parameters(), *model.buffers()))) > MAX_ELEMENT_COUNT:
        raise MemoryError(f"{count} elements")
    torch.manual_seed(0)
    model = model_class(config).float().eval()
    # Default weights make attention nearly uniform, and some gates start at zero. Either would hide a wrong mask.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.dim() < 2:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            elif parameter.is_floating_point() and parameter.numel():
                fan_in = parameter.shape[-1] if parameter.dim() < 4 else parameter[0].numel()
                parameter.normal_(std=min(fan_in**-0.5, 0.15))
    return model


def _get_field(config, names, default):
    """Searches the vision and audio configs, then `config` itself."""
    parts = [getattr(config, f"{part}_config", None) for part in ("vision", "audio", "encoder", "backbone")]
    values = (getattr(part, name, None) for part in (*parts, config) for name in names.split())
    value = next((value for value in values if value), default)
    return value[-1] if isinstance(value, list | tuple) else value


def _propose_media(config, names):
    size, channels = min(_get_field(config, "image_size", 64), 256), _get_field(config, "num_channels in_channels", 3)
    if "grid_thw" in names:
        patch_width = (
            channels * _get_field(config, "patch_size", 14) ** 2 * _get_field(config, "temporal_patch_size", 1)
        )
        yield {names[0]: torch.randn(32, patch_width), "grid_thw": torch.tensor([[1, 4, 4], [1, 2, 8]])}
    for name in {"pixel_values", "pixel_values_videos"}.intersection(names[:3]):
        yield {name: torch.randn(2, channels, size, size)}
        yield {name: torch.randn(2, _get_field(config, "num_frames", 2), channels, size, size)}
    if "input_features" in names:
        bins = _get_field(config, "num_mel_bins feature_projection_input_dim input_feat_per_channel input_dim", 80)
        yield {"input_features": torch.randn(2, 96, bins)}
        yield {"input_features": torch.randn(2, bins, 2 * _get_field(config, "max_source_positions", 48))}
    if "input_values" in names:
        yield {"input_values": torch.randn(2, 4000)}
        yield {"input_values": torch.randn(2, 1, 4000)}
    if "past_values" in names:
        yield {"past_values": torch.randn(2, _get_field(config, "context_length", 32), 1)}
        yield {"past_values": torch.randn(2, 64)}


def propose_inputs(model):
    """Yields keyword arguments for the model's forward, the most complete first. The caller finds those that run."""
    names = list(inspect.signature(model.forward).parameters)
    torch.manual_seed(0)
    text = {"input_ids": torch.randint(3, 30, (2, LENGTH))} if "input_ids" in names else {}
    decoder = {"decoder_input_ids": torch.randint(3, 30, (2, 7))} if "decoder_input_ids" in names else {}
    # Models that embed media among the tokens need placeholder tokens, so those run on text alone.
    if not text or not any(re.search(r"(image|audio)_token", name) for name in vars(model.config)):
        yield from (text | decoder | media for media in _propose_media(model.config, names))
    if text:
        yield text | decoder
