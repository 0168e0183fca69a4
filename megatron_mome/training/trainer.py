"""One optimizer step. Everything that changes a weight is called from here."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.engines.single import Engine, MicroBatch
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.init import initialise_rows
from megatron_mome.model.transformer import Transformer
from megatron_mome.optim.dense import DenseOptimizer
from megatron_mome.optim.norm import reduce_loss_and_norm
from megatron_mome.optim.schedule import Schedule
from megatron_mome.parallel.shard import Shard
from megatron_mome.parallel.world import World
from megatron_mome.settings.schema import Settings
from megatron_mome.tables.table import ShardedTable
from megatron_mome.training.batches import Batch, Batcher


class Trainer:
    """Its weights are unset until `initialise`, or until `weights()` are filled and `engine.publish` is called."""

    def __init__(self, settings: Settings, config: ModelConfig, world: World, backend: Backend) -> None:
        self.settings, self.config, self.world, self.backend = settings, config, world, backend
        with backend.device:
            model = Transformer(config, backend.kernels.ops)
        self.engine = _build_engine(model, world, backend)
        self.tables = {layer: ShardedTable(config.table_shape, world, backend) for layer in config.memory_layers}
        self.batcher = Batcher(settings.train, config, world, backend)
        self.schedule = Schedule(settings, config)
        self.optimizer = DenseOptimizer(self.engine.owned, self.schedule, backend.dtype)
        self.steps_done = 0
        self.updates_done = 0  # skipped steps do not count towards Adam's bias correction

    def initialise(self) -> None:
        for name, shard in self.weights().items():
            initialise_rows(shard.tensor, shard.first_row, shard.shape, name, self.config.width, self.settings.run.seed)
        self.engine.publish()

    def compute_gradients(self, batch: Batch) -> Tensor:
        """The first half of a step. Returns [loss, global norm] without waiting for the device."""
        loss = self.engine.forward_backward(self._micro_batches(batch, with_grad=True), batch.scored_tokens)
        if batch.plan:
            for table in self.tables.values():
                table.return_grad(batch.plan)
        dense_grads = [item.grad for item in self.engine.owned]
        return reduce_loss_and_norm(loss, dense_grads, [table.grad for table in self.tables.values()], self.world)

    def apply_gradients(self, batch: Batch, norm: float) -> bool:
        """The second half. With a non-finite norm it changes only the step count, and returns False."""
        step = self.steps_done
        self.steps_done += 1
        if not math.isfinite(norm):
            return False
        self.updates_done += 1
        clip = self.settings.optim.clip
        scale = clip / norm if 0 < clip < norm else 1.0
        if batch.plan:
            for table in self.tables.values():
                table.update(batch.plan, step=self.updates_done, grad_scale=scale, **self.schedule.adam("table", step))
        if scale != 1:
            torch._foreach_mul_([item.grad for item in self.engine.owned], scale)
        self.optimizer.step(step, self.updates_done)
        self.engine.publish()
        return True

    def evaluate(self, batch: Batch) -> Tensor:
        """The loss of each of `batch.targets`, flat; 0 where unscored."""
        return self.engine.evaluate(self._micro_batches(batch, with_grad=False))

    def weights(self) -> dict[str, Shard]:
        """The fp32 weights by parameter name."""
        shards = {item.name: Shard.whole(item.weight) for item in self.engine.owned}
        for layer, table in self.tables.items():
            shards[self.config.table_names[layer]] = table.shard(table.weight)
        return shards

    def optimizer_state(self) -> dict[str, Shard]:
        """Moments by `parameter name:kind`."""
        shards = {
            f"{name}:{kind}": Shard.whole(tensor)
            for name, state in self.optimizer.state.items()
            for kind, tensor in state.items()
        }
        for layer, table in self.tables.items():
            for kind, tensor in table.moments.items():
                shards[f"{self.config.table_names[layer]}:{kind}"] = table.shard(tensor)
        return shards

    def _micro_batches(self, batch: Batch, with_grad: bool) -> Iterator[MicroBatch]:
        """Fetches the working set at once; each micro-batch copies its rows only when its turn comes."""
        plan = batch.plan
        if plan is None:
            return (
                MicroBatch(inputs, targets, {}) for inputs, targets in zip(batch.inputs, batch.targets, strict=True)
            )
        for table in self.tables.values():
            table.fetch(plan, with_grad)
        return (
            MicroBatch(inputs, targets, {layer: table.lookup(rows) for layer, table in self.tables.items()})
            for inputs, targets, rows in zip(batch.inputs, batch.targets, plan.micro_batches, strict=True)
        )


def model_config(settings: Settings, vocab_size: int, seq_len: int) -> ModelConfig:
    model, memory = settings.model, settings.memory
    slots = 0 if memory.kind == "none" else memory.slots
    return ModelConfig(
        vocab_size, seq_len, model.layers, model.width, model.head_dim, model.kv_heads, slots, memory.top_k
    )


def _build_engine(model: Transformer, world: World, backend: Backend) -> Engine:
    if not world.distributed:
        return Engine(model, backend)
    from megatron_mome.engines.megatron import MegatronEngine  # takes seconds to import

    return MegatronEngine(model, backend, world)
