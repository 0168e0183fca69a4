"""Which table rows each token reads."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .boundaries import Boundaries
from .config import ModelConfig
from .indexer import GROUPS

# Memory layers in which a token reads the same rows.
Layers = tuple[int, ...]
# The tensors that an indexer declares, by name.
Constants = Mapping[str, Tensor]


def empty_constants(config: ModelConfig, device: torch.device | str) -> dict[str, Tensor]:
    """Allocate the constants of the model's indexer."""
    return {
        name: torch.empty(shape, dtype=torch.int32 if name == GROUPS else torch.int64, device=device)
        for name, shape in config.indexer.constant_shapes(config).items()
    }


def rows_by_layers(
    tokens: Tensor, config: ModelConfig, layers: Sequence[int], boundaries: Boundaries | None, constants: Constants
) -> dict[Layers, Tensor]:
    """Return the rows that tokens [batch, keys] read in some memory layers. Layers with the same rows share an entry.

    Rows are [batch, queries], with a last dimension for an indexer that gives several. For an indexer without history,
    the queries' tokens alone will do.
    """
    if not layers:
        return {}
    indexer = config.indexer
    ids = constants[GROUPS][tokens] if GROUPS in constants else tokens
    window = _window(ids.long(), indexer.history, boundaries)
    alike = [(layer,) for layer in layers] if indexer.by_layer else [tuple(layers)]
    return {each: indexer.layer_rows(config, each[0], constants, *window) for each in alike}


def token_rows(
    tokens: Tensor, config: ModelConfig, boundaries: Boundaries | None = None, constants: Constants | None = None
) -> Tensor:
    """Return the rows of the first memory layer, which for most indexers are those of all."""
    (rows,) = rows_by_layers(tokens, config, config.memory_layers[:1] or (0,), boundaries, constants or {}).values()
    return rows


def _window(ids: Tensor, history: int, boundaries: Boundaries | None) -> Sequence[Tensor]:
    """Return the queries' ids [batch, queries], and then the `history` ids before each, nearest first."""
    if not history:
        return (ids,)
    return (boundaries or Boundaries.of(ids)).last_tokens(ids, history + 1).unbind(-1)
