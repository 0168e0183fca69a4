"""A whole table, as a stored model holds it. In training, ranks share a table and hand its rows to the model."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from .quantise import Quantiser
from .read import read_rows


class Table(nn.Module):
    """Gives rows [count, vectors, channels] by their numbers, as `nn.Embedding` does.

    `weight` is [rows, vectors, channels]. With a `table_dtype` it is frozen, and has each vector's bytes instead.
    """

    weight: Tensor

    def __init__(self, shape: tuple[int, int, int], like: Tensor, table_dtype: str | None = None) -> None:
        """The weight is unset. It is on the device of `like`, and unless quantised it has that type."""
        super().__init__()
        rows, vectors, channels = shape
        self.quantiser = None if table_dtype is None else Quantiser.of(table_dtype, channels)
        if self.quantiser is None:
            self.weight = nn.Parameter(like.new_empty(shape))
        else:
            stored = like.new_empty(rows, vectors, self.quantiser.vector_bytes, dtype=torch.uint8)
            self.weight = nn.Parameter(stored, requires_grad=False)

    @property
    def stays_on_host(self) -> bool:
        return "weight" not in self._parameters

    def keep_on_host(self, weight: Tensor) -> None:
        """Read from this CPU tensor from now on. It is no parameter, so nothing moves, casts or trains it."""
        del self.weight
        self.weight = weight.detach()

    def fits(self, weight: Tensor) -> bool:
        """Return whether `weight` can take the place of the table's own."""
        return weight.shape == self.weight.shape and weight.is_floating_point() == self.weight.is_floating_point()

    def forward(self, rows: Tensor) -> Tensor:
        """Return the rows on the device of their numbers `rows` [count]. Only they are copied and dequantised."""
        stored = read_rows(self.weight, rows.to(self.weight.device)).to(rows.device)
        return stored if self.quantiser is None else self.quantiser.dequantise(stored)

    @torch.no_grad()
    def resize(self, rows: int) -> None:
        """Drop the last rows, or add rows of zeros. A table on disk comes into host memory if its size changes."""
        if rows == len(self.weight):
            return
        resized = self.weight.new_zeros(rows, *self.weight.shape[1:])
        kept = min(rows, len(self.weight))
        resized[:kept] = self.weight[:kept]
        self.weight = resized if self.stays_on_host else nn.Parameter(resized, self.weight.requires_grad)

    def extra_repr(self) -> str:
        bits = [] if self.quantiser is None else [f"bits={self.quantiser.bits}"]
        return ", ".join([f"rows={len(self.weight)}", *bits])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        """A copy shares a table on the host, which never changes and may be larger than memory."""
        if self.stays_on_host:
            memo[id(self.weight)] = self.weight
        copy = memo[id(self)] = object.__new__(type(self))
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
        return copy

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.stays_on_host and not self.weight.is_meta:  # It is on the meta device while a model loads.
            destination[f"{prefix}weight"] = self.weight

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """A table on the host takes loaded values too, such as an adapter's, and then holds them in host memory."""
        key = f"{prefix}weight"
        if self.stays_on_host and key in state_dict:
            loaded = state_dict.pop(key)
            if not self.fits(loaded):
                raise ValueError(f"{key} has another shape than the model's table, or only one of them is quantised.")
            self.keep_on_host(loaded.to(self.weight, copy=True))
        super()._load_from_state_dict(state_dict, prefix, *others)
