"""Initial weights, as a function of the seed, the parameter's name and the row alone."""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

_BLOCK_ELEMENTS = 2**20
_NORMAL = {"embedding": 1.0, "head": 0.001, "tied_embedding": 0.02}
_UNIFORM = {"query", "key", "value", "up", "table", "expert_router", "expert_up"}
_ZERO = ("output", "down", "router", "router_bias", "gate", "expert_down", "balance")
_CONSTANT = {"residual_scale": 1.0, "skip_scale": 0.1} | dict.fromkeys(_ZERO, 0.0)


def role(name: str) -> str:
    """The last part of a parameter's name, which decides how it starts and how it is trained."""
    return name.rpartition(".")[2]


@torch.no_grad()
def initialise(weight: Tensor, name: str, width: int, generator: torch.Generator | None = None) -> None:
    kind = role(name)
    if kind in _NORMAL:
        weight.normal_(0, _NORMAL[kind], generator=generator)
    elif kind in _UNIFORM:
        bound = math.sqrt(3 / width)
        weight.uniform_(-bound, bound, generator=generator)
    else:
        weight.fill_(_CONSTANT[kind])


@torch.no_grad()
def initialise_rows(rows: Tensor, first_row: int, shape: Sequence[int], name: str, width: int, seed: int) -> None:
    """Fill `rows`, which start at `first_row` of a weight of `shape`, without building the whole weight.

    Blocks of rows are drawn on the CPU, each from a seed of its own, so neither the layout nor the device matters.
    """
    block_rows = max(1, _BLOCK_ELEMENTS // math.prod(shape[1:]))
    stop = first_row + len(rows)
    for start in range(first_row - first_row % block_rows, stop, block_rows):
        digest = hashlib.blake2b(f"{seed} {name} {start}".encode(), digest_size=8).digest()
        block = torch.empty(min(block_rows, shape[0] - start), *shape[1:], device="cpu")
        initialise(block, name, width, torch.Generator().manual_seed(int.from_bytes(digest)))
        low, high = max(start, first_row), min(start + block_rows, stop)
        rows[low - first_row : high - first_row] = block[low - start : high - start]
