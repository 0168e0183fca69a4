"""A model's parameters and FLOPs, counted without allocating it."""

import math

from .config import ModelConfig
from .feed_forward import is_routed_experts
from .init import BANK_EMBEDDINGS, role
from .transformer import unallocated


def count_parameters(config: ModelConfig) -> int:
    tables = len(config.table_layers) * math.prod(config.table_shape)
    # The paper gives Bigram a scale in every layer, though only the memory layers use theirs.
    idle_scales = config.layers - len(config.memory_layers) if config.baseline == "bigram" else 0
    return tables + idle_scales + sum(_sizes(config).values())


def flops_per_token(config: ModelConfig) -> int:
    """In training, as the paper counts: lookups, scales and a tied head are free, and attention is not halved."""
    final_gain = 0 if config.backbone == "nanochat" else 6 * config.width
    bank = sum(
        size for name, size in _sizes(config).items() if name.startswith("bank") and role(name) not in BANK_EMBEDDINGS
    )
    return block_flops(config) + final_gain + 6 * bank + (0 if config.tied else head_flops(config))


def head_flops(config: ModelConfig) -> int:
    return 6 * config.padded_vocab * config.width


def block_flops(config: ModelConfig) -> int:
    """Of all blocks together. Only the experts that a token uses count."""
    multiplied = sum(
        size // config.experts * config.experts_per_token if is_routed_experts(name) else size
        for name, size in _sizes(config).items()
        if name.startswith("blocks.") and not name.endswith("_scale")
    )
    seen = sum(config.window(layer) or config.context for layer in range(config.layers))
    return 6 * multiplied + 12 * config.heads * config.head_dim * seen


def _sizes(config: ModelConfig) -> dict[str, int]:
    """Of everything but the tables."""
    return {name: weight.numel() for name, weight in unallocated(config, tables=False).named_parameters()}
