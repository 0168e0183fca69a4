"""Initial weights, as a function of the seed, the parameter's name and the row alone."""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .config import ModelConfig

_BLOCK_ELEMENTS = 2**20
_ZERO = ("router", "router_bias", "gate", "expert_down", "balance", "fuse_down", "copy_gate")
_CONSTANT = {
    "residual_scale": 1.0,
    "skip_scale": 0.1,
    "memory_scale": 0.1,
    "gain": 1.0,
    "null_score": 0.7,
} | dict.fromkeys(_ZERO, 0.0)
_NANOCHAT_NORMAL = {"embedding": 1.0, "head": 0.001, "tied_embedding": 0.02}
_QWEN3_SPREAD = 0.02
BANK_EMBEDDINGS = ("entry_embedding", "tag_embedding", "half_keys")
_BY_FAN_IN = (
    *("fixed_router", "expert_router", "expert_up"),
    *("slot_query", "gate_query", "gate_key", "relation_query", "pointer", "fuse_swish", "fuse_up"),
)


def role(name: str) -> str:
    """The last part of a parameter's name, which decides how it starts and how it is trained."""
    last = name.rpartition(".")[2]
    return "gain" if last.endswith("_gain") else last


def is_memory(name: str) -> bool:
    """Whether a weight belongs to a memory or the bank, and not to the backbone."""
    return not {"memory", "table", "groups", "bank", "bank_reads"}.isdisjoint(name.split("."))


@torch.no_grad()
def initialise(
    weight: Tensor, name: str, config: ModelConfig, generator: torch.Generator | None = None, added: bool = False
) -> None:
    """`added` is for a memory that joins a trained model, and must not change its output at first."""
    kind, backbone, unit = role(name), config.backbone, config.width**-0.5

    def uniform(bound: float) -> None:
        weight.uniform_(-bound, bound, generator=generator)

    if kind == "table" and (added or config.baseline == "bigram"):
        weight.zero_()
    elif kind == "copy_bias":
        weight.fill_(-6.0 if added else 0.0)
    elif kind in BANK_EMBEDDINGS:
        weight.normal_(0, 0.3, generator=generator)
    elif kind in _BY_FAN_IN or (added and kind == "router"):
        # Behind a zero router, the zero slots that tie would get the same gradients for ever.
        uniform(math.sqrt(3 / weight.shape[-1]))
    elif kind in _CONSTANT:
        weight.fill_(_CONSTANT[kind])
    elif kind == "table" and config.baseline != "stem":
        uniform({"nanochat": math.sqrt(3 / config.width), "llama": unit, "qwen3": _QWEN3_SPREAD}[backbone])
    elif backbone == "qwen3":
        weight.normal_(0, _QWEN3_SPREAD, generator=generator)
    elif backbone == "llama":
        spread = weight.shape[-1] ** -0.5 if kind == "down" else unit
        torch.nn.init.trunc_normal_(weight, 0, spread, -3 * spread, 3 * spread, generator)
    elif kind in _NANOCHAT_NORMAL:
        weight.normal_(0, _NANOCHAT_NORMAL[kind], generator=generator)
    elif kind in ("output", "down"):
        weight.zero_()
    else:
        uniform(math.sqrt(3 / config.width))


@torch.no_grad()
def initialise_rows(
    rows: Tensor, first_row: int, shape: Sequence[int], name: str, config: ModelConfig, seed: int, added: bool = False
) -> None:
    """Fill `rows`, which start at `first_row` of a weight of `shape`, without building the whole weight.

    Blocks of rows are drawn on the CPU, each from a seed of its own, so neither the layout nor the device matters.
    """
    block_rows = max(1, _BLOCK_ELEMENTS // math.prod(shape[1:]))
    stop = first_row + len(rows)
    for start in range(first_row - first_row % block_rows, stop, block_rows):
        digest = hashlib.blake2b(f"{seed} {name} {start}".encode(), digest_size=8).digest()
        block = torch.empty(min(block_rows, shape[0] - start), *shape[1:], device="cpu")
        initialise(block, name, config, torch.Generator().manual_seed(int.from_bytes(digest)), added)
        low, high = max(start, first_row), min(start + block_rows, stop)
        rows[low - first_row : high - first_row] = block[low - start : high - start]
