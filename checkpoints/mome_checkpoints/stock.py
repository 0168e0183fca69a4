"""Our Llama and Qwen3 in transformers' terms, in both directions."""

import re
from pathlib import Path
from typing import Any

from megatron_mome.model.config import ModelConfig
from mome_checkpoints.errors import UnsupportedModelError

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_OUTER = {
    "embedding": "model.embed_tokens",
    "tied_embedding": "model.embed_tokens",
    "head": "lm_head",
    "final_gain": "model.norm",
}
BLOCK_NAMES = {
    "attention_gain": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "attention.query_gain": "self_attn.q_norm",
    "attention.key_gain": "self_attn.k_norm",
    "feed_forward_gain": "post_attention_layernorm",
    "feed_forward.swish": "mlp.gate_proj",
    "feed_forward.up": "mlp.up_proj",
    "feed_forward.down": "mlp.down_proj",
}
_FIELDS = {
    "backbone": "model_type",
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "tied": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "max_positions": "max_position_embeddings",
}
_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
# What our blocks are, where transformers' have a choice.
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False}


def is_stock(config: ModelConfig) -> bool:
    return config.backbone in ARCHITECTURES and config.memory_kind == "none" and not config.experts and not config.bank


def stock_name(name: str) -> str:
    if match := re.fullmatch(r"blocks\.(\d+)\.(.+)", name):
        return f"model.layers.{match[1]}.{BLOCK_NAMES[match[2]]}.weight"
    return f"{_OUTER[name]}.weight"


def to_stock_config(config: ModelConfig) -> dict[str, Any]:
    """With the rotary keys of transformers 4, which release 5 reads too."""
    values = {key: getattr(config, field) for field, key in _FIELDS.items()}
    values |= {"architectures": [ARCHITECTURES[config.backbone]], "rope_theta": config.rope_base, **_FIXED}
    if config.rope_scaling:
        *factors, context = config.rope_scaling
        values["rope_scaling"] = {"rope_type": "llama3", **dict(zip(_SCALING, [*factors, int(context)], strict=True))}
    return values | {"max_position_embeddings": config.max_positions or config.context}


def from_stock_config(stated: dict[str, Any], path: Path) -> ModelConfig:
    def refuse(what: str) -> UnsupportedModelError:
        return UnsupportedModelError(f"{path} has {what}. Only plain Llama and Qwen3 models can be converted.")

    if stated.get("model_type") not in ARCHITECTURES:
        raise refuse(f"the model_type {stated.get('model_type')!r}")
    # Keys that the file may leave out, as transformers fills them in.
    heads = stated["num_attention_heads"]
    defaults = {"tie_word_embeddings": False, "rms_norm_eps": 1e-6, "num_key_value_heads": heads}
    if stated["model_type"] == "llama":
        defaults |= {"head_dim": stated["hidden_size"] // heads, "max_position_embeddings": 2048}
    else:
        defaults |= {"head_dim": 128, "max_position_embeddings": 32768}
    stated = defaults | {key: value for key, value in stated.items() if value is not None}
    rope = stated | stated.get("rope_parameters", {}) | stated.get("rope_scaling", {})
    for key, expected in (_FIXED | {"quantization_config": None, "partial_rotary_factor": 1}).items():
        if rope.get(key, expected) != expected:
            raise refuse(f"{key}={rope[key]!r}")
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type not in ("default", "llama3"):
        raise refuse(f"rotary positions of the type {rope_type!r}")
    return ModelConfig(
        **{field: stated[key] for field, key in _FIELDS.items()},
        context=stated["max_position_embeddings"],
        rope_base=float(rope.get("rope_theta", 10_000)),
        rope_scaling=tuple(float(rope[key]) for key in _SCALING) if rope_type == "llama3" else (),
    )
