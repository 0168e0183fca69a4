"""Which table rows each token reads."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .boundaries import Boundaries
from .config import ModelConfig
from .indexer import GROUPS, NO_TOKEN

# Memory layers in which a token reads the same rows.
Layers = tuple[int, ...]
# The tensors that an indexer declares, by name.
Constants = Mapping[str, Tensor]


def empty_constants(config: ModelConfig, device: torch.device | str) -> dict[str, Tensor]:
    """Allocate the constants of the model's indexer."""
    return {
        name: torch.empty(shape, dtype=torch.int32 if name == GROUPS else torch.int64, device=device)
        for name, shape in config.indexer.constant_shapes(config.as_indexed).items()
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
    alike = [(layer,) for layer in layers] if indexer.by_layer else [tuple(layers)]
    if config.added_tokens:
        return _rows_with_added_tokens(tokens, config, alike, boundaries, constants)
    window = _window(_ids(tokens, constants), indexer.history, boundaries)
    return {each: indexer.layer_rows(config.as_indexed, each[0], constants, *window) for each in alike}


def token_rows(
    tokens: Tensor, config: ModelConfig, boundaries: Boundaries | None = None, constants: Constants | None = None
) -> Tensor:
    """Return the rows of the first memory layer, which for most indexers are those of all."""
    (rows,) = rows_by_layers(tokens, config, config.memory_layers[:1] or (0,), boundaries, constants or {}).values()
    return rows


def _rows_with_added_tokens(
    tokens: Tensor, config: ModelConfig, alike: Sequence[Layers], boundaries: Boundaries | None, constants: Constants
) -> dict[Layers, Tensor]:
    """An added token reads only its own row. To the indexer, the tokens behind it look like the start of a document."""
    indexer, indexed = config.indexer, config.as_indexed
    own, *earlier = _window(tokens.long(), indexer.history, boundaries)
    is_added = own >= indexed.vocab_size
    own_rows = indexer.table_rows(indexed) + own - indexed.vocab_size

    window = [_ids(own.masked_fill(is_added, 0), constants)]
    is_cut_off = torch.zeros_like(is_added)
    for before in earlier:
        is_cut_off = is_cut_off | (before == NO_TOKEN) | (before >= indexed.vocab_size)
        window.append(_ids(before.masked_fill(is_cut_off, 0), constants).masked_fill(is_cut_off, NO_TOKEN))

    if indexer.rows_per_token > 1:
        is_added, own_rows = is_added[..., None], own_rows[..., None]
    return {each: own_rows.where(is_added, indexer.layer_rows(indexed, each[0], constants, *window)) for each in alike}


def _ids(tokens: Tensor, constants: Constants) -> Tensor:
    """Return what the indexer is given for tokens."""
    return (constants[GROUPS][tokens] if GROUPS in constants else tokens).long()


def _window(ids: Tensor, history: int, boundaries: Boundaries | None) -> Sequence[Tensor]:
    """Return the queries' ids [batch, queries], and then the `history` ids before each, nearest first."""
    if not history:
        return (ids,)
    return (boundaries or Boundaries.of(ids)).last_tokens(ids, history + 1).unbind(-1)
