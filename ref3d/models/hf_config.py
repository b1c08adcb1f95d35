"""Hugging Face's config.json, to a `GPTConfig` and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ref3d.errors import Ref3dError, UsageError
from ref3d.files.reading import check_schema
from ref3d.limits import SIZES
from ref3d.models import hf_schemas
from ref3d.models.gpt import GPTConfig
from ref3d.models.hf_options import check_options, rope_key, rope_settings

# For each field of ours: its name there, and transformers' default.
FIELDS: dict[str, dict[str, tuple[str, Any]]] = {
    "gpt2": {
        "vocab": ("vocab_size", 50257),
        "layers": ("n_layer", 12),
        "heads": ("n_head", 12),
        "width": ("n_embd", 768),
        "seq_len": ("n_positions", 1024),
        "hidden": ("n_inner", None),
        "eps": ("layer_norm_epsilon", 1e-5),
        "tied": ("tie_word_embeddings", True),
    },
    "llama": {
        "vocab": ("vocab_size", 32000),
        "layers": ("num_hidden_layers", 32),
        "heads": ("num_attention_heads", 32),
        "kv_heads": ("num_key_value_heads", None),
        "head_dim": ("head_dim", None),
        "width": ("hidden_size", 4096),
        "seq_len": ("max_position_embeddings", 2048),
        "hidden": ("intermediate_size", 11008),
        "eps": ("rms_norm_eps", 1e-6),
        "tied": ("tie_word_embeddings", False),
        "rope_theta": ("rope_theta", 10000.0),
    },
}
# A second name that some keys have. Where a file has both, transformers takes the alias.
ALIASES: dict[str, dict[str, str]] = {
    "gpt2": {
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_embd": "hidden_size",
        "n_positions": "max_position_embeddings",
    },
    "llama": {},
}
LEAST = {"eps": 0, "rope_theta": 1}  # of the fields that are real numbers
LARGEST = float(np.finfo(np.float32).max)
FIX = "correct that value"
ARCHITECTURES = {"gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM"}
# Options that leave every shape alone, and so make no difference to a plan.
SHAPELESS = {
    *("rope_scaling", "rope_parameters", "rope_interleaved", "partial_rotary_factor"),
    *("activation_function", "hidden_act", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
    *("is_causal", "transformers_weights"),
}


def from_hf(settings: Mapping[str, Any], origin: str = "config.json") -> GPTConfig:
    """The model that transformers makes of these settings. `origin` is for messages."""
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in FIELDS:
        raise UsageError(
            f"{origin}: model_type {family!r:.40} is not supported; use a gpt2 or llama model"
        )
    check_schema(settings, hf_schemas.CONFIGS[family], origin, FIX)
    try:
        if family == "llama":
            settings = {**settings, **rope_settings(settings)}
        check_options(settings, family)
        fields = {field: _read_field(settings, family, field) for field in FIELDS[family]}
        return GPTConfig(family=family, **fields)
    except Ref3dError as error:
        raise UsageError(f"{origin}: {error}") from None


def _read_field(settings: Mapping[str, Any], family: str, field: str) -> Any:
    key, default = FIELDS[family][field]
    alias = ALIASES[family].get(key, key)
    for spelling in (key, alias):
        value = settings.get(spelling, default)
        # `GPTConfig` checks ranges too, but its messages have our names, which the file does not.
        if field in SIZES and not (value is None and default is None):
            _check_size(spelling, value, SIZES[field])
        if field in LEAST:
            _check_number(spelling, value, LEAST[field])
    return settings.get(alias, settings.get(key, default))


def _check_size(key: str, value: Any, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise UsageError(
            f"{key} must be a whole number from 1 to {most:,}, not {value!r:.40}; {FIX}"
        )


def _check_number(key: str, value: float | None, least: int) -> None:
    if value is None or not least <= value <= LARGEST:
        raise UsageError(
            f"{key} must be a number from {least} to {LARGEST:.1e}, not {value!r:.40}; {FIX}"
        )


def to_hf(config: GPTConfig, end_tokens: tuple[int, ...]) -> dict[str, Any]:
    """The config.json of a model that began in ref3d."""
    settings = {key: value for key, value in _shape(config).items() if value is not None}
    if config.family == "gpt2":
        settings |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], config.dropout)
    settings |= _kind(config)
    # Left out, these would be the ids of the family's first model.
    settings["bos_token_id"] = None
    if len(end_tokens) > 1:
        settings["eos_token_id"] = list(end_tokens)
    else:
        settings["eos_token_id"] = end_tokens[0] if end_tokens else None
    return settings


def updated_hf(original: Mapping[str, Any], config: GPTConfig) -> dict[str, Any]:
    """The config.json of a pretrained model: as it came, except where `config` has a say."""
    settings = dict(original)
    for key, value in _shape(config).items():
        if value is not None or key in original:
            settings[key] = value
    # Each of these would override a key that was just set.
    for key, alias in ALIASES[config.family].items():
        if alias in original:
            settings[alias] = settings[key]
    rope = original.get(rope_key(original))
    if config.family == "llama" and isinstance(rope, dict) and "rope_theta" in rope:
        settings[rope_key(original)] = rope | {"rope_theta": config.rope_theta}
    return settings | _kind(config)


def _shape(config: GPTConfig) -> dict[str, Any]:
    """Each field under its name there. None stands for transformers' default."""
    shape = {key: getattr(config, field) for field, (key, _) in FIELDS[config.family].items()}
    if config.family == "llama":
        shape["intermediate_size"] = config.hidden or 4 * config.width
    elif config.kv_heads not in (None, config.heads) or config.head_dim is not None:
        raise UsageError("transformers' GPT-2 has no kv_heads or head_dim; use the llama family")
    return shape


def _kind(config: GPTConfig) -> dict[str, Any]:
    return {"model_type": config.family, "architectures": [ARCHITECTURES[config.family]]}
