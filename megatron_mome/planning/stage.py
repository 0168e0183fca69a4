"""One pipeline stage of a run that has not started: what the formulas for its memory and traffic share."""

import math

import numpy as np

from megatron_mome.backend import WHOLE_UPDATE_FROM
from megatron_mome.model.config import ModelConfig
from megatron_mome.parallel.layout import Placement
from megatron_mome.planning.dense import dense_sizes
from megatron_mome.planning.rows import RowCounter
from megatron_mome.planning.shape import row_state_bytes
from megatron_mome.settings.layout import engine_name
from megatron_mome.settings.schema import Settings
from megatron_mome.tables.working_set import most_tables_in_an_exchange

FP32 = 4
_ZERO_3_REUSE = 10**9  # DeepSpeed's default stage3_max_reuse_distance


class StageShape(Placement):
    """The sizes that follow from the settings alone."""

    def __init__(self, settings: Settings, config: ModelConfig, stage: int, ranks: int) -> None:
        super().__init__(settings, config, stage * ranks // settings.parallel.pipeline, ranks)
        self.settings, self.config, self.ranks = settings, config, ranks
        train = settings.train
        on_cpu = train.dtype == "auto" and settings.run.device == "cpu"
        self.itemsize = FP32 if train.dtype == "fp32" or on_cpu else 2
        self.deepspeed = engine_name(settings, ranks) == "deepspeed"
        self.layers = [layer for part in self.pieces for layer in part.layers]
        self.memory_layers = [layer for layer in config.memory_layers if layer in self.layers]
        self.has_head = self.pieces[-1].has_head
        self.micro_tokens = self.micro_rows * config.context
        self.tokens = self.micro_batches * self.micro_tokens  # with filler sequences

        self.dense = dense_sizes(
            config,
            tuple(self.pieces),
            self.data_size,
            zero=settings.parallel.zero > 0,
            frozen=train.freeze != "none",
            deepspeed=self.deepspeed,
        )
        # The weights that stay on a rank from a forward pass to its backward pass.
        self.kept_whole = min(self.dense.held, _ZERO_3_REUSE) if settings.parallel.zero == 3 else self.dense.held

        self.row_size = math.prod(config.table_shape[1:])
        self.row_bytes = row_state_bytes(settings, config)
        self.on_host = settings.memory.place == "host"
        self.tables = len(config.table_layers)
        self.tables_read = sum(not set(layers).isdisjoint(self.layers) for layers in config.table_layers.values())
        # The tables that travel together, and the exchanges that carry all that the stage reads.
        self.tables_together = 1
        if self.tables_read:
            self.tables_together = min(self.tables_read, most_tables_in_an_exchange(config.table_shape, self.itemsize))
        self.exchanges = max(1, math.ceil(self.tables_read / self.tables_together))
        self.owned_rows = math.ceil(config.table_shape[0] / self.table_size)  # of one table


class PlannedStage(StageShape):
    """A stage with the sizes that also depend on the text."""

    def __init__(self, settings: Settings, config: ModelConfig, counter: RowCounter, stage: int, ranks: int) -> None:
        super().__init__(settings, config, stage, ranks)
        batch_rows = settings.train.batch_rows

        # The rows that a micro-batch reads in one layer, and how many such sets it copies. Layers may share one.
        self.micro_wanted = counter.distinct(self.micro_rows, self.memory_layers[:1])
        self.micro_copies = len(self.memory_layers) if config.indexer.by_layer else self.tables_read

        # The rows of one table that a rank reads in a step, and those of them that other ranks own.
        wanted = counter.by_owner(math.ceil(batch_rows / self.data_size), self.memory_layers, self.table_size)
        places_in_group = np.arange(stage * self.data_size, (stage + 1) * self.data_size) % self.table_size
        self.wanted = float(wanted.sum())
        self.wanted_of_others = self.wanted - float(wanted[places_in_group].mean())
        # Those that the stage's ranks in a table group ask of the busiest owner, with repeats.
        self.most_asked = float(wanted.max()) * min(self.table_size, self.data_size)

        # The rows of one table that a step reads from the stage's mean owner, and from its busiest.
        touched = counter.by_owner(batch_rows, config.memory_layers, self.table_size)[places_in_group]
        self.touched, self.most_touched = float(touched.mean()), float(touched.max())

        # The rows of one table that the busiest owner updates.
        on_cpu = settings.run.device == "cpu" and settings.train.kernels == "auto"
        whole_from = WHOLE_UPDATE_FROM["torch" if on_cpu or settings.train.kernels == "torch" else "triton"]
        updates_all = settings.optim.table == "adamw" and self.most_touched >= whole_from * self.owned_rows
        self.updated_rows = self.owned_rows if updates_all else self.most_touched
        self.updated_bytes = self.tables * self.updated_rows * self.row_bytes
        # What travels in a step between host memory and that owner's GPU, both ways together.
        self.host_link_bytes = 2 * self.updated_bytes if self.on_host else 0
