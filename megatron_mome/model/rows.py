"""Which table row a token reads."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .config import ModelConfig

NO_TOKEN = -1


def token_rows(
    tokens: Tensor, config: ModelConfig, previous: Tensor | None = None, groups: Tensor | None = None
) -> Tensor:
    """The row of each of tokens [..., seq].

    `previous` holds the token before each, if that is not its neighbour; `groups` each token's group, if it has one.
    """
    if config.group_size > 1:
        assert groups is not None
        tokens = groups[tokens]
    if not config.bigram_factor:
        return identity_rows(tokens, config.table_shape[0])
    if previous is None:
        previous = F.pad(tokens[..., :-1], (1, 0), value=NO_TOKEN)
    return bigram_rows(tokens, previous, config.table_shape[0])


def bigram_rows(tokens: Tensor, previous: Tensor, table_rows: int) -> Tensor:
    """The paper's hash, which also spreads rows over owners. The start of a sequence takes the last row."""
    hashed = ((36313 * tokens.long()) ^ (27191 * previous.long())) % (table_rows - 1)
    return torch.where(previous == NO_TOKEN, table_rows - 1, hashed)


def identity_rows(tokens: Tensor, table_rows: int) -> Tensor:
    """Give each token a row of its own, as int64.

    Low token ids are the frequent ones. Stepping through the table by its golden section spreads them evenly over any
    split into ranges. Stored tables depend on this map, so it is part of the checkpoint format.
    """
    stride = (math.isqrt(5 * table_rows**2) - table_rows) // 2
    while math.gcd(stride, table_rows) != 1:
        stride += 1
    return tokens.long() * stride % table_rows
