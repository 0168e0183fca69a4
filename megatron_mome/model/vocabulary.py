"""Resizes what depends on the vocabulary, other than the embedding and the head. Old tokens read what they read."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

from .bank import FIELDS
from .config import ModelConfig
from .layer import Layer
from .table import Table
from .transformer import Transformer


def resized_config(model: Transformer, vocab_size: int) -> ModelConfig:
    """Return the model's config with another vocabulary. Raise a ValueError if the bank needs a token that would go."""
    config = model.config
    if model.bank is not None and (largest := int(model.bank.entries[:, :-FIELDS].max())) >= vocab_size:
        raise ValueError(f"The bank holds the token {largest}, so the vocabulary cannot shrink to {vocab_size} tokens.")
    indexed_vocab = config.as_indexed.vocab_size
    if config.memory is None or indexed_vocab == vocab_size:
        indexed_vocab = 0
    return replace(config, vocab_size=vocab_size, indexed_vocab=indexed_vocab)


@torch.no_grad()
def follow_vocabulary(model: Transformer, config: ModelConfig) -> None:
    """Give the model a `resized_config`. What is added is zero, so it is the same each time, as an adapter needs."""
    before = model.config
    if config == before:
        return
    for module in model.modules():
        if isinstance(module, Layer):
            module.config = config
        if isinstance(module, Table):
            module.resize(config.table_shape[0])
    for read in model.reads():
        kept = read.entry_embedding[: min(before.vocab_size, config.vocab_size)]
        resized = F.pad(kept, (0, 0, 0, config.padded_vocab - len(kept)))
        read.entry_embedding = nn.Parameter(resized, read.entry_embedding.requires_grad)
    if model.bank is not None:
        model.bank.resize_vocabulary(config.vocab_size)
