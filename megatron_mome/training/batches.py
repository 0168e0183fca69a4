"""How a step's sequences are dealt to ranks and cut into micro-batches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.model.boundaries import Boundaries
from megatron_mome.model.branches import Branches
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.loss import UNSCORED
from megatron_mome.model.rows import Constants, Layers, rows_by_layers
from megatron_mome.parallel.layout import Layout
from megatron_mome.parallel.world import share
from megatron_mome.settings.fields import SettingsError
from megatron_mome.tables.plan import Readers, RowPlan, plan_rows


class AnnotatedSequences(NamedTuple):
    """Sequences from a hook, which chooses their targets and has more to tell the model about each position."""

    inputs: np.ndarray  # [n, seq]
    targets: np.ndarray  # [n, seq], negative where unscored
    annotations: Mapping[str, np.ndarray]  # each [n, seq, ...]


@dataclass(frozen=True)
class Batch:
    """This rank's part of a step, on the device and ready to run."""

    inputs: Tensor  # [micro-batches, sequences, seq]
    targets: Tensor  # [micro-batches, sequences * seq]
    scored_tokens: int  # over all ranks
    plan: RowPlan
    branches: Branches | None = None  # each [micro-batches, sequences, seq]
    annotations: Mapping[str, Tensor] = field(default_factory=dict)  # each [micro-batches, sequences, seq, ...]
    few_targets: bool = False  # whether the head is worth running on the scored tokens alone


@dataclass(frozen=True)
class Batcher:
    """Gives every rank the same number of micro-batches of one shape, filled up with unscored sequences."""

    batch_rows: int  # the sequences in a step, over all ranks
    config: ModelConfig
    readers: list[Readers]  # of each table
    layout: Layout
    backend: Backend
    constants: Constants  # the indexer's, on the host
    document_start: int | None = None  # the token that begins a document, if documents are kept apart

    def samples(self, batch: int) -> range:
        """Return the sample numbers that this rank takes from a batch. Both are counted from 0.

        All stages of a pipeline take the same ones.
        """
        first = batch * self.batch_rows
        mine = share(self.batch_rows, self.layout.data_rank, self.layout.data_size)
        return range(first + mine.start, first + mine.stop)

    def prepare(self, sequences: np.ndarray | AnnotatedSequences) -> Batch:
        """Make a batch of this rank's sequences. Plain ones are [n, seq + 1], padded with negative ids.

        Every rank must call it. It communicates only between hosts, so the device can go on working.
        """
        if isinstance(sequences, AnnotatedSequences):
            return self._prepare_annotated(sequences)
        ids = sequences.astype(np.promote_types(sequences.dtype, np.int32), copy=False)
        inputs = self._cut(ids[:, :-1].clip(min=0), filler=0)
        targets = self._cut(ids[:, 1:], filler=UNSCORED)
        return self._plan_and_upload(inputs, targets)

    def prepare_branches(self, sequences: Branches) -> Batch:
        """Make a batch of branched sequences. Every rank must call it.

        Their number and length may differ between ranks, but not between the stages of a pipeline.
        """
        micro_batches = sequences.cut(self.layout.stages)
        batch = self._plan_and_upload(micro_batches.tokens.numpy(), micro_batches.targets.numpy(), micro_batches)
        return replace(batch, branches=micro_batches.to(self.backend.device))

    def boundaries(self, inputs: Tensor, branches: Branches | None, index: int) -> Boundaries:
        """Return what the tokens of micro-batch `index` may see.

        The plan of table rows and the model both ask here, one on the host and the other on the device.
        """
        if branches is not None:
            return branches.at(index).boundaries()
        return Boundaries.of_packed(inputs[index], self.document_start)

    def _prepare_annotated(self, sequences: AnnotatedSequences) -> Batch:
        inputs = self._cut(sequences.inputs, filler=0)
        targets = self._cut(sequences.targets, filler=UNSCORED)
        batch = self._plan_and_upload(inputs, targets)
        annotations = {
            name: self.backend.upload(self._cut(values, filler=0)) for name, values in sequences.annotations.items()
        }
        return replace(batch, annotations=annotations, few_targets=_count_scored(targets) < targets.size / 2)

    def _cut(self, sequences: np.ndarray, filler: int) -> np.ndarray:
        """Reshape [n, ...] to [micro-batches, sequences, ...], with `filler` in the sequences that are missing."""
        micro_batches, per_micro_batch = self.layout.micro_batches, self.layout.micro_rows
        sequence_shape = sequences.shape[1:]
        filled = np.full((micro_batches * per_micro_batch, *sequence_shape), filler, sequences.dtype)
        filled[: len(sequences)] = sequences
        return filled.reshape(micro_batches, per_micro_batch, *sequence_shape)

    def _plan_and_upload(self, inputs: np.ndarray, targets: np.ndarray, branches: Branches | None = None) -> Batch:
        """Make a batch of inputs and targets that are [micro-batches, sequences, seq]."""
        if self.document_start == 0:
            # Padding is id 0 too. Each such token would be a document, and attention has a cost for every one.
            inputs = np.where(_is_padding(targets), 1, inputs)
        plan = self._plan_rows(inputs, branches)
        # Each stage of a pipeline counts the same targets.
        scored_tokens = self.layout.world.sum_on_host(_count_scored(targets)) // self.layout.stages
        return Batch(
            inputs=self.backend.upload(inputs),
            targets=self.backend.upload(targets.reshape(len(targets), -1)),
            scored_tokens=scored_tokens,
            plan=plan,
        )

    def _plan_rows(self, inputs: np.ndarray, branches: Branches | None) -> RowPlan:
        """Find the table rows that the inputs read, and tell their owners."""
        if not self.readers:
            return RowPlan({}, {}, np.empty(0, np.uint32))
        return plan_rows(
            self._reads(inputs, branches), self.config.table_shape[0], self.readers, self.layout, self.backend
        )

    def _reads(self, inputs: np.ndarray, branches: Branches | None) -> Iterator[dict[Layers, np.ndarray]]:
        """Yield the rows that each micro-batch reads on this stage. One at a time, they stay in the host's cache."""
        config, layout = self.config, self.layout
        on_this_stage = [layer for layer in config.memory_layers if layout.stage_of(layer) == layout.stage]
        micro_batches = torch.from_numpy(inputs)
        for index, sequences in enumerate(micro_batches):
            boundaries = self.boundaries(micro_batches, branches, index)
            found = rows_by_layers(sequences, config, on_this_stage, boundaries, self.constants)
            yield {layers: self._within_the_table(rows.flatten().numpy()) for layers, rows in found.items()}

    def _within_the_table(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows, or refuse the indexer that gave them."""
        table_rows = self.config.table_shape[0]
        if rows.min() < 0 or rows.max() >= table_rows:
            raise SettingsError(
                f"memory.rows={self.config.indexer.name} gave rows from {rows.min()} to {rows.max()}, "
                f"for a table of {table_rows}. Its `rows` must stay from 0 to {table_rows - 1}."
            )
        return rows


def _is_padding(targets: np.ndarray) -> np.ndarray:
    """Mark the places after the last scored one in each sequence of targets [..., seq]."""
    return np.logical_and.accumulate(targets[..., ::-1] < 0, axis=-1)[..., ::-1]


def _count_scored(targets: np.ndarray) -> int:
    return int(np.count_nonzero(targets >= 0))
