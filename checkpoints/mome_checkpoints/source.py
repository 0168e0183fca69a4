"""A stored model in any format, under our weight names. Opening one reads no weights and needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from megatron_mome.model.config import ModelConfig
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats.conventions import with_longer_limits
from mome_checkpoints.store.manifest import TOKENIZER, Checkpoint
from mome_data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_mome.parallel.shard import Shard


@dataclass
class ModelSource(ABC):
    """What loading, importing, exporting and starting a run need of a stored model."""

    name: str
    config: ModelConfig
    # A pretrained model's chat template, special tokens and generation settings: see `conventions.py`.
    conventions: dict[str, Any]
    facts_fingerprint: str = field(default="", kw_only=True)  # of the facts that its bank has already taken in
    table_dtype: str | None = field(default=None, kw_only=True)  # if its tables are quantised; `fill` gives floats

    @abstractmethod
    def tokenizer(self) -> Tokenizer:
        """Return the tokenizer that the model was trained with."""

    @abstractmethod
    def fill(self, shards: Mapping[str, "Shard"]) -> None:
        """Copy in the rows that the shards stand for, and touch no others."""

    def mapped_table(self, name: str, scattered: bool = False) -> "Tensor":
        """Return a table as its file holds it, without reading it. `scattered` suits reads of single rows."""
        raise CheckpointError(
            f"Only an export's tables can stay on disk. Run `mome export` on {self.name}, or keep them on the host."
        )

    def conventions_for(self, config: ModelConfig) -> dict[str, Any]:
        """Return the conventions of a model with this config that is trained from these weights."""
        return with_longer_limits(self.conventions, self.config.longest_input, config.longest_input)

    def release(self) -> None:  # noqa: B027
        """Say that nothing more will be read, so that a run may remove the checkpoint."""


@dataclass
class CheckpointSource(ModelSource):
    """One of our checkpoints. Each of its files is verified once, when it is first read."""

    checkpoint: Checkpoint
    _verified: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "CheckpointSource":
        provenance = checkpoint.provenance
        return cls(
            name=str(checkpoint.folder),
            config=provenance.config,
            conventions=provenance.conventions,
            facts_fingerprint=provenance.facts_fingerprint,
            checkpoint=checkpoint,
        )

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.checkpoint.verified(TOKENIZER))

    def fill(self, shards: Mapping[str, "Shard"]) -> None:
        from megatron_mome.bank.keeper import ENTRIES
        from mome_checkpoints.store.tables import load_weights

        load_weights(self.checkpoint, shards, self._verified)
        if self.checkpoint.later_writes and (shard := shards.get(ENTRIES)):
            shard.tensor.copy_(self._current_entries[shard.first_row :][: len(shard.tensor)])

    @cached_property
    def _current_entries(self) -> "Tensor":
        """The bank's entries, with the writes that its run has had since this checkpoint."""
        from mome_checkpoints.bank_store import StoredBank

        return StoredBank(self).editor.bank.entries

    def release(self) -> None:
        self.checkpoint.release()


class ConvertedSource(ModelSource):
    """Weights in another program's files, which may lack the rows that pad the vocabulary."""

    @abstractmethod
    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        """Return the shape that one of our weights has in those files, or None if it is not there."""

    @abstractmethod
    def read(self, name: str, rows: slice) -> "Tensor":
        """Return some rows of one of our weights."""

    def fill(self, shards: Mapping[str, "Shard"]) -> None:
        for name, shard in shards.items():
            stored_rows = self._stored_rows(name, shard.shape)
            target = shard.tensor.detach()
            count = max(0, min(len(target), stored_rows - shard.first_row))
            if count:
                target[:count] = self.read(name, slice(shard.first_row, shard.first_row + count))
            target[count:] = 0  # These rows only pad the vocabulary.

    def _stored_rows(self, name: str, shape: Sequence[int]) -> int:
        """Return how many rows the files hold of a weight, or raise an error if it does not fit `shape`."""
        rows, *row_shape = shape
        unpadded_rows = self.config.vocab_size if rows == self.config.padded_vocab else rows
        stored = self.stored_shape(name)
        if stored is None or stored not in ((rows, *row_shape), (unpadded_rows, *row_shape)):
            found = "lacks it" if stored is None else f"has {list(stored)}"
            raise CheckpointError(f"By its config, {self.name} needs {name} as {list(shape)}, but {found}.")
        return stored[0]
