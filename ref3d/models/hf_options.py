"""Options in a config.json that make a model other than the one ref3d computes.

Such a model's weights often have the usual shapes, so it would load, and give wrong logits without
a sign. It is refused instead, by the option's name.
"""

from collections.abc import Mapping
from typing import Any

from ref3d.errors import UsageError

# The values of each option that ref3d computes, besides null. With none listed, it must be unset.
ANY_FAMILY: dict[str, list[Any]] = {
    # Attention of other kinds. transformers honours these whatever the family.
    "is_causal": [True],
    "is_encoder_decoder": [False],
    "sliding_window": [],
    "attention_chunk_size": [],
    # Layers that differ from each other.
    "per_layer_config": [{}],
    "pruned_heads": [{}],
    "num_kv_shared_layers": [0],
    "kv_sharing_modes": [],
    # Weights, settings or code that are not where we look, or not as we read them.
    "quantization_config": [],
    "transformers_weights": [],
    "configuration_files": [],
    "auto_map": [],
}
SUPPORTED: dict[str, dict[str, list[Any]]] = {
    "gpt2": {
        "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
        "add_cross_attention": [False],
    },
    "llama": {
        "hidden_act": ["silu", "swish"],
        "attention_bias": [False],
        "mlp_bias": [False],
        "partial_rotary_factor": [1],
        "rope_interleaved": [False],
    },
}
FULL_ATTENTION = ("full_attention", "attention")  # the second is its older name


def check_options(settings: Mapping[str, Any], family: str) -> None:
    for key, supported in (ANY_FAMILY | SUPPORTED[family]).items():
        value = settings.get(key)
        if value is not None and value not in supported:
            instead = f"where it is {supported[0]!r}" if supported else "without it"
            raise _unsupported(key, value, instead)
    kinds = settings.get("layer_types") or []
    if any(kind not in FULL_ATTENTION for kind in kinds):
        raise _unsupported("layer_types", kinds, "whose layers are all 'full_attention'")


def rope_key(settings: Mapping[str, Any]) -> str:
    """Where the rotary settings are. As in transformers, the older key wins unless it is empty."""
    return "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"


def rope_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of the rotary settings that override those at the top of the config."""
    key = rope_key(settings)
    rope = settings.get(key) or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise _unsupported(key, rope, "whose layers all have the same rotary positions")
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise _unsupported(key, rope, "with unscaled rotary positions")
    return {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}


def _unsupported(key: str, value: Any, instead: str) -> UsageError:
    return UsageError(f"{key}={value!r:.200} is not supported; use a model {instead}")
