"""How a step's rows are dealt to ranks and cut into micro-batches."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.model.branches import Branches
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.loss import UNSCORED
from megatron_mome.model.rows import token_rows
from megatron_mome.parallel.layout import Layout
from megatron_mome.parallel.world import share
from megatron_mome.tables.plan import Readers, RowPlan, plan_rows


@dataclass(frozen=True)
class Batch:
    """This rank's part of a step, on the device and ready to run."""

    inputs: Tensor  # [micro-batches, rows, seq]
    targets: Tensor  # [micro-batches, rows * seq]
    scored_tokens: int  # over all ranks
    plan: RowPlan
    branches: Branches | None = None  # each [micro-batches, rows, seq]


@dataclass(frozen=True)
class Batcher:
    """Every rank runs the same number of micro-batches of one shape, filled up with unscored rows."""

    batch_rows: int
    config: ModelConfig
    readers: list[Readers]  # of each table
    layout: Layout
    backend: Backend
    groups: Tensor | None = None  # on the host

    def samples(self, batch: int) -> range:
        """The sample numbers that this rank takes from a batch, counted from 0. All stages of a pipeline share them."""
        mine = share(self.batch_rows, self.layout.data_rank, self.layout.data_size)
        return range(batch * self.batch_rows + mine.start, batch * self.batch_rows + mine.stop)

    def prepare(self, rows: np.ndarray) -> Batch:
        """From this rank's rows [n, seq + 1], padded with negative ids. A collective on the host groups."""
        config, layout = self.config, self.layout
        filled = np.full((layout.micro_batches * layout.micro_rows, config.context + 1), UNSCORED, dtype=np.int32)
        filled[: len(rows)] = rows
        inputs = np.maximum(filled[:, :-1], 0).reshape(layout.micro_batches, layout.micro_rows, -1)
        return self._batch(inputs, np.ascontiguousarray(filled[:, 1:]), None)

    def prepare_branches(self, rows: Branches) -> Batch:
        """From rows of any shape, which may differ between ranks but not between the stages of a pipeline."""
        rows = rows.cut(self.layout.stages)
        batch = self._batch(rows.tokens.numpy(), rows.targets.numpy(), rows.previous)
        return replace(batch, branches=rows.to(self.backend.device))

    def _batch(self, inputs: np.ndarray, targets: np.ndarray, previous: Tensor | None) -> Batch:
        config, layout, upload = self.config, self.layout, self.backend.upload
        plan = RowPlan([], {})
        if self.readers:
            read = token_rows(torch.from_numpy(inputs), config, previous, self.groups).flatten(1).numpy()
            plan = plan_rows(read, config.table_shape[0], self.readers, layout, self.backend)
        scored_tokens = layout.world.sum_on_host(int(np.count_nonzero(targets >= 0))) // layout.stages
        return Batch(upload(inputs), upload(targets.reshape(len(inputs), -1)), scored_tokens, plan)
