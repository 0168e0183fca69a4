from typing import NamedTuple

from torch import Tensor


class Shard(NamedTuple):
    """The rows of a named tensor that this rank holds. `tensor` is the live state, not a copy."""

    tensor: Tensor
    first_row: int
    total_rows: int
    replicated: bool

    @classmethod
    def whole(cls, tensor: Tensor) -> "Shard":
        """A tensor that every rank holds in full."""
        return cls(tensor, 0, len(tensor), replicated=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.total_rows, *self.tensor.shape[1:]
