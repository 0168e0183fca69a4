"""The parts that come with megatron-mome. Importing them registers them, as it does for a plug-in."""

from .backbone_llama import Llama
from .backbone_nanochat import Nanochat
from .backbone_qwen3 import Qwen3
from .indexer_bigram import BigramIndexer
from .indexer_engram import EngramIndexer
from .indexer_grouped import GroupedIndexer
from .indexer_identity import IdentityIndexer
from .memory_bigram import BigramEmbedding
from .memory_engram import Engram
from .memory_mome import MoME
from .memory_ngram import NgramEmbedding
from .memory_ple import PerLayerEmbedding
from .memory_stem import Stem
from .memory_value import ValueEmbedding
from .router_hidden import HiddenRouter
from .router_random import RandomRouter
from .router_token import TokenRouter
from .router_value import ValueRouter

__all__ = [
    "BigramEmbedding",
    "BigramIndexer",
    "Engram",
    "EngramIndexer",
    "GroupedIndexer",
    "HiddenRouter",
    "IdentityIndexer",
    "Llama",
    "MoME",
    "Nanochat",
    "NgramEmbedding",
    "PerLayerEmbedding",
    "Qwen3",
    "RandomRouter",
    "Stem",
    "TokenRouter",
    "ValueEmbedding",
    "ValueRouter",
]
