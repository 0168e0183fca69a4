"""Which table row a token reads."""

import math

from torch import Tensor


def identity_rows(tokens: Tensor, table_rows: int) -> Tensor:
    """Give each token a row of its own, as int64.

    Low token ids are the frequent ones. Stepping through the table by its golden section spreads them evenly over any
    split into ranges. Stored tables depend on this map, so it is part of the checkpoint format.
    """
    stride = (math.isqrt(5 * table_rows**2) - table_rows) // 2
    while math.gcd(stride, table_rows) != 1:
        stride += 1
    return tokens.long() * stride % table_rows
