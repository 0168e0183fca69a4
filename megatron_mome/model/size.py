"""A model's parameters and FLOPs, counted without allocating it."""

import math

import torch

from .config import ModelConfig
from .feed_forward import is_routed_experts
from .transformer import Transformer


def count_parameters(config: ModelConfig) -> int:
    tables = len(config.table_layers) * math.prod(config.table_shape)
    return tables + sum(_sizes(config).values())


def flops_per_token(config: ModelConfig) -> int:
    """In training, as the paper counts: lookups, scales and a tied head are free, and attention is not halved."""
    return block_flops(config) + (0 if config.tied else head_flops(config))


def head_flops(config: ModelConfig) -> int:
    return 6 * config.padded_vocab * config.width


def block_flops(config: ModelConfig) -> int:
    """Of all blocks together. Only the experts that a token uses count."""
    multiplied = sum(
        size // config.experts * config.experts_per_token if is_routed_experts(name) else size
        for name, size in _sizes(config).items()
        if name.startswith("blocks.") and not name.endswith("_scale")
    )
    return 6 * multiplied + 12 * config.width * config.layers * config.context


def _sizes(config: ModelConfig) -> dict[str, int]:
    with torch.device("meta"):
        return {name: parameter.numel() for name, parameter in Transformer(config).named_parameters()}
