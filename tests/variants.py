"""Small models with random weights, which between them have every backbone and kind of memory."""

import reference
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.ops import PLAIN_OPS
from megatron_mome.model.transformer import Transformer

EVERYTHING = {"experts": 5, "expert_width": 24, "shared_experts": 2, "bigram_factor": 3, "tied": True}
LLAMA = {"backbone": "llama", "kv_heads": 2, "hidden": 56, "norm_eps": 1e-3}
QWEN3 = {"backbone": "qwen3", "heads": 6, "kv_heads": 3, "hidden": 40, "norm_eps": 1e-2, "tied": True}
VARIANTS = {
    "mome": {},
    "windows": {"slots": 0, "windows": "SL"},
    "experts_bigram_rows": EVERYTHING,
    "grouped": {"group_size": 4, "memory_at": (0, 1)},
    "token_router": LLAMA | {"router": "token"},
    "random_router": {"router": "random", "injection": "hidden"},
    "hidden_injection": QWEN3 | {"injection": "hidden"},
    "value": {"slots": 0, "baseline": "value"},
    "bigram": {"slots": 0, "baseline": "bigram", "bigram_factor": 2},
    "ple": LLAMA | {"slots": 0, "baseline": "ple"},
    "llama": LLAMA | {"slots": 0},
    "llama_mome": LLAMA | {"router": "value", "top_k": 1, "tied": True},
    "llama_stem": LLAMA | {"slots": 0, "baseline": "stem"},
    "qwen3": QWEN3 | {"slots": 0},
    "qwen3_mome": QWEN3,
    "qwen3_experts": QWEN3 | {"slots": 0, "experts": 3, "expert_width": 16},
}


def random_model(ops=PLAIN_OPS, **changes):
    shape = {"vocab_size": 101, "context": 40, "layers": 3, "width": 48, "head_dim": 12, "kv_heads": 4, "slots": 5}
    model = Transformer(ModelConfig(**shape | changes), ops)
    model.add_tables()
    return reference.randomise(model)
