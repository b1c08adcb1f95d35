"""The types of the values that ref3d reads in a Hugging Face model's JSON files.

Any key may be absent, and keys that are not listed may hold anything. An option that is off by
default may be null. One that is on may not, since transformers would take null for off. Sizes are
checked in `hf_config`, together with their limits.
"""

from typing import Any, TypedDict


class SpecialTokens(TypedDict, total=False):
    """In config.json, and all that is read of generation_config.json."""

    bos_token_id: int | list[int] | None
    eos_token_id: int | list[int] | None
    pad_token_id: int | list[int] | None


class AnyFamily(SpecialTokens, total=False):
    tie_word_embeddings: bool
    is_causal: bool
    is_encoder_decoder: bool | None
    layer_types: list[str] | None
    num_kv_shared_layers: int | None


class GPT2(AnyFamily, total=False):
    layer_norm_epsilon: float
    activation_function: str
    scale_attn_weights: bool
    scale_attn_by_inverse_layer_idx: bool | None
    add_cross_attention: bool | None


class Rope(TypedDict, total=False):
    rope_theta: float
    partial_rotary_factor: float | None


class Llama(AnyFamily, total=False):
    rms_norm_eps: float
    hidden_act: str
    attention_bias: bool | None
    mlp_bias: bool | None
    rope_interleaved: bool | None
    rope_theta: float | None
    partial_rotary_factor: float | None
    rope_scaling: Rope | None
    rope_parameters: Rope | None


CONFIGS: dict[str, Any] = {"gpt2": GPT2, "llama": Llama}


class Index(TypedDict):
    """model.safetensors.index.json"""

    weight_map: dict[str, str]  # the file that holds each tensor
