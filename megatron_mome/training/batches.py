"""How a step's rows are dealt to ranks and cut into micro-batches."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.loss import UNSCORED
from megatron_mome.model.rows import identity_rows
from megatron_mome.parallel.world import World, share
from megatron_mome.settings.schema import TrainSettings
from megatron_mome.tables.plan import RowPlan, plan_rows


@dataclass(frozen=True)
class Batch:
    """This rank's part of a step, on the device and ready to run."""

    inputs: Tensor  # [micro-batches, rows, seq]
    targets: Tensor  # [micro-batches, rows * seq]
    scored_tokens: int  # over all ranks
    plan: RowPlan | None


class Batcher:
    """Every rank runs the same number of micro-batches of one shape, filled up with unscored rows."""

    def __init__(self, train: TrainSettings, config: ModelConfig, world: World, backend: Backend) -> None:
        self.config, self.world, self.backend = config, world, backend
        self.batch_rows = train.batch_rows
        most_rows = math.ceil(train.batch_rows / world.size)
        self.micro_batches = math.ceil(most_rows / train.micro_rows)
        self.micro_rows = math.ceil(most_rows / self.micro_batches)

    def samples(self, batch: int) -> range:
        """The sample numbers that this rank takes from a batch, counted from 0."""
        mine = share(self.batch_rows, self.world.rank, self.world.size)
        return range(batch * self.batch_rows + mine.start, batch * self.batch_rows + mine.stop)

    def prepare(self, rows: np.ndarray) -> Batch:
        """From this rank's rows [n, seq + 1], padded with negative ids. A collective on the host group."""
        filled = np.full((self.micro_batches * self.micro_rows, self.config.context + 1), UNSCORED, dtype=np.int32)
        filled[: len(rows)] = rows
        inputs = np.maximum(filled[:, :-1], 0).reshape(self.micro_batches, self.micro_rows, -1)
        targets = np.ascontiguousarray(filled[:, 1:]).reshape(self.micro_batches, -1)
        plan = None
        if self.config.memory_layers:
            table_rows = self.config.table_shape[0]
            read = identity_rows(torch.from_numpy(inputs).flatten(1), table_rows)
            plan = plan_rows(read.numpy(), table_rows, self.world, self.backend)
        scored_tokens = self.world.sum_on_host(int(np.count_nonzero(targets >= 0)))
        return Batch(self.backend.upload(inputs), self.backend.upload(targets), scored_tokens, plan)
