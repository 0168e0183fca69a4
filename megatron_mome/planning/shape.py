"""A planned model's shape and rough size. It needs no torch, so a login node gets them at once."""

import math
from typing import TYPE_CHECKING

from megatron_mome.model.config import ModelConfig
from megatron_mome.optim.schedule import check_host_rates
from megatron_mome.settings.architecture import model_config
from megatron_mome.settings.schema import Settings
from mome_data.named_corpora import PAPER_SEQ_LEN, PAPER_VOCAB_SIZE

if TYPE_CHECKING:
    from mome_data.manifest import Manifest
    from mome_data.mixture import Corpus


def planned_config(settings: Settings, data: "Corpus | Manifest | None") -> ModelConfig:
    """Return the model for this data or, without any, for data like the paper's.

    Rates scale with the data's sequences, so only now can those be refused that tables in host memory cannot take.
    """
    if data:
        config = model_config(settings, data.vocab_size, data.seq_len)
    else:
        config = model_config(settings, settings.model.vocab_size or PAPER_VOCAB_SIZE, PAPER_SEQ_LEN)
    check_host_rates(settings, config)
    return config


def table_parameters(config: ModelConfig) -> int:
    return len(config.table_layers) * math.prod(config.table_shape)


def row_state_bytes(settings: Settings, config: ModelConfig) -> int:
    """Return the bytes of one row of a table with its optimizer state, in which every number takes four."""
    parameters = math.prod(config.table_shape[1:])
    moments = 1 if settings.optim.table == "rowwise" else 2 * parameters
    return 4 * (parameters + moments + 1)  # The last is the number of its last update.


def backbone_parameters(config: ModelConfig) -> int:
    """Count the backbone's large matrices without building it. Gains, routers and a memory's weights are left out."""
    attention = 2 * (config.heads + config.kv_heads) * config.head_dim
    if config.experts:
        feed_forward = 2 * (config.experts + config.shared_experts) * config.expert_width
    else:
        has_third_matrix = config.backbone.gated and config.memory_site != "feed_forward"
        feed_forward = (3 if has_third_matrix else 2) * config.hidden
    embeddings = (1 if config.tied else 2) * config.padded_vocab
    return config.width * (config.layers * (attention + feed_forward) + embeddings)
