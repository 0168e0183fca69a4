"""How a step's rows are dealt to ranks and cut into micro-batches."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_mome.backend import Backend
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


@dataclass(frozen=True)
class Batcher:
    """Every rank runs the same number of micro-batches of one shape, filled up with unscored rows."""

    batch_rows: int
    config: ModelConfig
    readers: list[Readers]  # of each table
    layout: Layout
    backend: Backend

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
        targets = np.ascontiguousarray(filled[:, 1:]).reshape(layout.micro_batches, -1)
        plan = RowPlan([], {})
        if self.readers:
            read = token_rows(torch.from_numpy(inputs), config).flatten(1).numpy()
            plan = plan_rows(read, config.table_shape[0], self.readers, layout, self.backend)
        scored_tokens = layout.world.sum_on_host(int(np.count_nonzero(targets >= 0))) // layout.stages
        return Batch(self.backend.upload(inputs), self.backend.upload(targets), scored_tokens, plan)
