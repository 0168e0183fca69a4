"""Finds each token's earlier tokens by attention, for a server that keeps nothing of a request but keys and values.

A token's key is the bits of its position, and its value the bits of its id. A query is the bits of the position that
it wants, and so large that all weight falls on that one. The ids thus follow the cache wherever it goes: through
chunks, shared prefixes, pre-emption and rejected drafts. A bit is +1 or -1, which every type holds exactly.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .config import ModelConfig

# One wrong bit lowers a score by 2 * 256 / sqrt(head_dim), which is over 22 for heads of up to 512 channels.
_QUERY_SIZE = 256
_MOST_BITS = 31

# Causal attention. It maps q [1, heads, tokens, head_dim] and k, v [1, kv_heads, tokens, head_dim] to the shape of q.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def recall_layers(config: ModelConfig) -> int:
    """Return how many layers of attention `recall_tokens` needs. Each head finds one earlier token."""
    history = 0 if config.memory is None else config.indexer.history
    if history and max(config.vocab_size, config.longest_input) > 2**config.head_dim:
        raise ValueError(f"Heads of {config.head_dim} channels are too small to hold this model's earlier tokens.")
    return -(-history // config.heads)


def recall_tokens(
    tokens: Tensor, positions: Tensor, layers: Sequence[Attend], config: ModelConfig, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the ids [tokens, history + 1] that end with each of `tokens`, and whether its request has each place."""
    history, heads = config.indexer.history, config.heads
    shifts = torch.arange(config.head_dim, device=tokens.device).clamp(max=_MOST_BITS)

    def bits(numbers: Tensor) -> Tensor:
        return (2 * ((numbers[..., None] >> shifts) & 1) - 1).to(dtype)

    keys, values = (bits(numbers).repeat(1, config.kv_heads, 1, 1) for numbers in (positions, tokens))
    # [heads of all layers, tokens]: the position that each head wants, farthest first. Spare heads want later ones.
    wanted = positions + torch.arange(-history, len(layers) * heads - history, device=tokens.device)[:, None]
    queries = (_QUERY_SIZE * bits(wanted)[None]).split(heads, dim=1)
    found = torch.cat([attend(q, keys, values) for attend, q in zip(layers, queries, strict=True)], dim=1)

    # A server's padding finds anything, which must still be an id.
    earlier = ((found[0, :history] > 0).long() << shifts).sum(-1).clamp(max=config.vocab_size - 1)
    exists = positions[:, None] >= torch.arange(history, -1, -1, device=tokens.device)
    return torch.cat([earlier.T, tokens[:, None]], dim=1), exists
