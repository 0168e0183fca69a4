"""Our Llama and Qwen3 in transformers' terms, in both directions."""

import re
from pathlib import Path
from typing import Any

from megatron_mome.model.backbone import Backbone
from megatron_mome.model.config import ModelConfig
from mome_checkpoints.errors import CheckpointError, UnsupportedModelError
from mome_checkpoints.formats.conventions import read_json
from mome_data.pretrained import quiet_transformers

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
# Their names for our weights outside the blocks, for those inside a block, and for the fields of our config.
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
_FIRST_CONTEXT = "original_max_position_embeddings"
_SCALING = ("factor", "low_freq_factor", "high_freq_factor", _FIRST_CONTEXT)  # In the order of our `rope_scaling`.
# With these as the rest of _SCALING, Llama 3's rule slows every wave by the factor, which is linear scaling.
_LINEAR = (1.0, 2.0, 1.0)
_DOCUMENT_MASK = "trained_with_document_mask"  # a key of our own, which transformers keeps and ignores
# What our blocks are, where transformers' have a choice.
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False}


def is_stock(config: ModelConfig) -> bool:
    """Return whether transformers has the model's architecture. It lacks a plug-in's, even one that extends ours."""
    has_extras = config.memory is not None or config.experts or config.bank or config.copy_window
    return config.backbone.name in ARCHITECTURES and not has_extras


def stock_name(name: str) -> str:
    """Return the key that transformers gives one of our weights."""
    if match := re.fullmatch(r"blocks\.(\d+)\.(.+)", name):
        return f"model.layers.{match[1]}.{BLOCK_NAMES[match[2]]}.weight"
    return f"{_OUTER[name]}.weight"


def to_stock_config(config: ModelConfig) -> dict[str, Any]:
    """Return the content of config.json, with the rotary keys of transformers 4, which release 5 reads too."""
    values = {key: getattr(config, field) for field, key in _FIELDS.items()}
    values |= {"model_type": config.backbone.name, "architectures": [ARCHITECTURES[config.backbone.name]]}
    values |= {"rope_theta": config.rope_base, **_FIXED}
    if config.rope_scaling[1:] == _LINEAR:
        values["rope_scaling"] = {"rope_type": "linear", "factor": config.rope_scaling[0]}
    elif config.rope_scaling:
        *factors, context = config.rope_scaling
        values["rope_scaling"] = {"rope_type": "llama3", **dict(zip(_SCALING, [*factors, int(context)], strict=True))}
    if config.document_mask:
        values[_DOCUMENT_MASK] = True
    return values | {"max_position_embeddings": config.longest_input}


def read_stock_config(path: Path) -> ModelConfig:
    """Return the model that transformers builds from a config.json, or refuse one that we would compute differently."""
    model_type = read_json(path).get("model_type")
    if model_type not in ARCHITECTURES:
        raise _refusal(path, f"the model_type {model_type!r}")
    stated = _with_defaults(path)
    _refuse_other_blocks(stated, path)
    for key in _FIELDS.values():
        if key != "tie_word_embeddings" and not stated[key] > 0:
            raise CheckpointError(f"{path} has {key}={stated[key]!r}, which must be above 0.")
    if stated["num_attention_heads"] % stated["num_key_value_heads"] or stated["head_dim"] % 2:
        raise CheckpointError(f"{path} needs an even head_dim, and num_key_value_heads must divide the heads.")
    rope_base, rope_scaling = _rotary(stated, path)
    return ModelConfig(
        **{field: stated[key] for field, key in _FIELDS.items()},
        backbone=Backbone.registered()[stated["model_type"]](),
        context=stated["max_position_embeddings"],
        rope_base=rope_base,
        rope_scaling=rope_scaling,
        document_mask=stated.get(_DOCUMENT_MASK) is True,
    )


def _with_defaults(path: Path) -> dict[str, Any]:
    """Return a config as transformers reads it, with defaults filled in and one of each renamed key chosen."""
    from transformers import AutoConfig

    try:
        with quiet_transformers():
            return AutoConfig.from_pretrained(path.parent, trust_remote_code=False).to_dict()
    except Exception as error:  # Its checks share no base class.
        raise CheckpointError(f"transformers cannot read {path}: {' '.join(str(error).split())}") from error


def _refuse_other_blocks(stated: dict[str, Any], path: Path) -> None:
    """Refuse the options with which transformers' blocks compute something that ours do not."""
    if stated["hidden_act"] not in ("silu", "swish"):  # two names of one function
        raise _refusal(path, f"hidden_act={stated['hidden_act']!r}")
    for key in ("attention_bias", "mlp_bias", "per_layer_config"):
        if stated.get(key):
            raise _refusal(path, f"{key}={stated[key]!r}")
    if stated.get("is_causal") is False:
        raise _refusal(path, "is_causal=False")
    # Llama has no layer types, but transformers' cache obeys a window in its config all the same.
    layer_types = set(stated.get("layer_types") or [])
    if layer_types == {"full_attention"}:
        return
    for key in ("sliding_window", "attention_chunk_size"):
        if stated.get(key) and stated[key] < stated["max_position_embeddings"]:
            raise _refusal(path, f"layers that see only {key}={stated[key]} tokens")


def _rotary(stated: dict[str, Any], path: Path) -> tuple[float, tuple[float, ...]]:
    """Return the base and the scaling. transformers 4 keeps them beside `rope_scaling`, and 5 in `rope_parameters`."""
    rope = stated | (stated.get("rope_scaling") or stated.get("rope_parameters") or {})
    if "full_attention" in rope:
        raise _refusal(path, "rotary positions by type of layer")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise _refusal(path, f"partial_rotary_factor={rope['partial_rotary_factor']!r}")
    base = float(rope["rope_theta"])
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type == "default":
        return base, ()
    if rope_type == "linear":
        return base, (float(rope["factor"]), *_LINEAR)
    if rope_type != "llama3":
        raise _refusal(path, f"rotary positions of the type {rope_type!r}")
    # A value outside the rotary parameters wins, as it does in transformers.
    if _FIRST_CONTEXT in stated:
        rope[_FIRST_CONTEXT] = stated[_FIRST_CONTEXT]
    if rope["high_freq_factor"] <= rope["low_freq_factor"]:
        raise _refusal(path, "a high_freq_factor that is not above its low_freq_factor")
    return base, tuple(float(rope[key]) for key in _SCALING)


def _refusal(path: Path, what: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"{path} has {what}. Only plain Llama and Qwen3 models can be converted.")
