"""Small models with random weights, which between them have every backbone and kind of memory."""

from pathlib import Path

import torch

import reference
from megatron_mome.model.built_in import (
    BigramEmbedding,
    BigramIndexer,
    Engram,
    EngramIndexer,
    GroupedIndexer,
    Llama,
    MoME,
    NgramEmbedding,
    PerLayerEmbedding,
    Qwen3,
    RandomRouter,
    Stem,
    TokenRouter,
    ValueEmbedding,
    ValueRouter,
)
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.ops import PLAIN_OPS
from megatron_mome.model.transformer import Transformer
from megatron_mome.tables.constants import stand_in_constants

MOME, INTO_THE_STATE = MoME(slots=5), MoME(slots=5, injection="hidden")
BIGRAM_ROWS = {"indexer": BigramIndexer(bigram_factor=3)}
EVERYTHING = BIGRAM_ROWS | {"experts": 5, "expert_width": 24, "shared_experts": 2, "tied": True}
LLAMA = {"backbone": Llama(), "kv_heads": 2, "hidden": 56, "norm_eps": 1e-3}
QWEN3 = {"backbone": Qwen3(), "heads": 6, "kv_heads": 3, "hidden": 40, "norm_eps": 1e-2, "tied": True}
ENGRAM_WITH_CONVOLUTION = {
    "memory": Engram(row_width=6, convolution=True),
    "indexer": EngramIndexer(hash_heads=2, rows_per_head=90, canonical=False),
    "memory_at": (0, 1),
}
NGRAM = {"memory": NgramEmbedding(), "indexer": EngramIndexer(hash_heads=1, rows_per_head=70), "memory_at": (0, 2)}
VARIANTS = {
    "mome": {},
    "windows": {"memory": None, "windows": "SL"},
    "experts_bigram_rows": EVERYTHING,
    "grouped": {"indexer": GroupedIndexer(group_size=4), "memory_at": (0, 1)},
    "token_router": LLAMA | {"router": TokenRouter()},
    "random_router": {"router": RandomRouter(), "memory": INTO_THE_STATE},
    "hidden_injection": QWEN3 | {"memory": INTO_THE_STATE},
    "value": {"memory": ValueEmbedding()},
    "bigram": {"memory": BigramEmbedding(), "indexer": BigramIndexer(bigram_factor=2)},
    "engram": {"memory": Engram(row_width=5), "indexer": EngramIndexer(orders=4, hash_heads=2, rows_per_head=50)},
    "engram_convolution": LLAMA | ENGRAM_WITH_CONVOLUTION,
    "ngram_copy_head": NGRAM | {"copy_window": 24},
    "ple": LLAMA | {"memory": PerLayerEmbedding()},
    "llama": LLAMA | {"memory": None},
    "llama_copy_head": LLAMA | {"memory": None, "copy_window": 100},
    "llama_mome": LLAMA | {"router": ValueRouter(), "memory": MoME(slots=5, top_k=1), "tied": True},
    "llama_stem": LLAMA | {"memory": Stem()},
    "qwen3": QWEN3 | {"memory": None},
    "qwen3_mome": QWEN3,
    "qwen3_experts": QWEN3 | {"memory": None, "experts": 3, "expert_width": 16},
}
# As settings, since its parts are known only once it is loaded.
EXAMPLE_PLUGIN = {
    "run__plugins": str(Path(__file__).parents[1] / "examples/softmax_trigram.py"),
    "memory__router": "softmax",
    "memory__rows": "trigram",
    "memory__balance": 0.5,
}
_END_TOKEN = 100
_BANK = {"bank_entries": 144, "bank_length": 12, "bank_at": (0,)}
# The reference model has no bank.
BANKS = {
    "content_bank": _BANK | {"bank": "content", "bank_copy_spans": True},
    "slot_bank": _BANK | LLAMA | {"bank": "slot", "memory": None},
}


def random_entries(count, length, generator, only_facts=False):
    """Return entries of a bank: facts, spans of text and empty ones. Their few tokens are often all in a context."""
    # An entry is its tokens, then the lengths of its subject, relation and value. A span has no relation.
    lengths = torch.randint(1, 3, (count, 3), generator=generator)
    if not only_facts:
        fact, span, empty = [1, 1, 1], [2, 0, 1], [0, 0, 0]
        lengths *= torch.tensor([fact, span, empty])[torch.randint(3, (count,), generator=generator)]
    past_the_end = torch.arange(length) - lengths.sum(1, keepdim=True)  # [count, length]
    tokens = torch.randint(12, (count, length), generator=generator) * (past_the_end < 0)
    tokens = torch.where(past_the_end == 0, _END_TOKEN, tokens)
    is_used = lengths[:, :1] > 0
    return torch.cat([tokens * is_used, lengths], 1).int()


def random_model(ops=PLAIN_OPS, **changes):
    """Return a small model in which every weight matters. `changes` are fields of its config."""
    shape = {"vocab_size": 101, "context": 40, "layers": 3, "width": 48, "head_dim": 12, "kv_heads": 4, "memory": MOME}
    model = Transformer(ModelConfig(**shape | changes), ops)
    model.add_tables()
    for name, constant in stand_in_constants(model.config).items():
        model.constants[name].copy_(constant)
    reference.randomise(model)
    if model.bank is not None:
        model.bank.entries[:-1] = random_entries(model.bank.capacity, 12, torch.manual_seed(0))
        model.bank.entries[-1] = torch.tensor([5, _END_TOKEN, *[0] * 10, 0, 0, 1])
    if model.config.bank == "content":
        for read in model.reads():
            read.by_content.null_score.data.fill_(0.3)
    return model
