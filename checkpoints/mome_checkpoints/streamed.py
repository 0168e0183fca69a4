"""A model's weights a block of rows at a time, for converting models that are larger than memory."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from megatron_mome.model.transformer import unallocated
from megatron_mome.parallel.shard import Shard
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.source import ModelSource

BLOCK_ELEMENTS = 2**22


@dataclass(frozen=True)
class StreamedWeight:
    """As much of a tensor as the checkpoint store needs. Slicing reads from the source."""

    source: ModelSource
    name: str
    shape: torch.Size
    dtype: torch.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def element_size(self) -> int:
        return self.dtype.itemsize

    def __getitem__(self, rows: slice) -> Tensor:
        block = torch.empty(rows.stop - rows.start, *self.shape[1:], dtype=self.dtype)
        self.source.fill({self.name: Shard(block, rows.start, len(self), True)})
        return block

    def blocks(self, rows: int) -> Iterator[Tensor]:
        """The first `rows` rows."""
        step = max(1, BLOCK_ELEMENTS // math.prod(self.shape[1:]))
        return (self[start : min(start + step, rows)] for start in range(0, rows, step))


def streamed_weights(source: ModelSource) -> list[StreamedWeight]:
    weights = unallocated(source.config).state_dict()
    return [StreamedWeight(source, name, weight.shape, weight.dtype) for name, weight in weights.items()]


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A folder to write in, which becomes `out` only if all goes well."""
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CheckpointError(f"{out} exists and is not an empty folder; name a new one.")
    out.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(".partial", f".{out.name}.", out.parent))
    try:
        (scratch / "new").mkdir()  # with the user's umask, which mkdtemp ignores
        yield scratch / "new"
        (scratch / "new").rename(out)
    finally:
        shutil.rmtree(scratch)
