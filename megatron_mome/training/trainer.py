"""One optimizer step. Everything that changes a weight is called from here."""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.profiler import record_function

from megatron_mome.backend import Backend
from megatron_mome.engines.stage import Feed, MicroBatch, StepTotals
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.init import initialise_rows
from megatron_mome.model.memory_layer import Lookup
from megatron_mome.model.rows import empty_constants
from megatron_mome.optim.dense import DenseOptimizer
from megatron_mome.optim.norm import reduce_norm
from megatron_mome.optim.schedule import Schedule
from megatron_mome.optim.timeline import Inherited
from megatron_mome.parallel.layout import Layout
from megatron_mome.parallel.shard import Shard
from megatron_mome.parallel.world import World
from megatron_mome.settings.schema import Settings
from megatron_mome.tables.optimizer import TABLE_OPTIMIZERS
from megatron_mome.training.batches import Batch, Batcher
from megatron_mome.training.build import build_engine, build_tables, build_working_sets
from megatron_mome.training.hook import Hook
from megatron_mome.training.softmax_groups import draw_groups


class Trainer:
    """One rank's share of a model, its tables and its optimizer. Every rank must make the same calls.

    The weights are unset until `weights()` are filled, as `initialise` does, and `engine.publish` is called.
    """

    def __init__(
        self,
        settings: Settings,
        config: ModelConfig,
        world: World,
        backend: Backend,
        hook: Hook,
        inherited: Inherited | None = None,
        *,
        start_id: int,  # the token that begins a document
    ) -> None:
        self.settings, self.config, self.world, self.backend = settings, config, world, backend
        self.hook = hook
        # The layout's host groups are for planning batches, which another thread does during a step.
        self.layout = Layout(settings, config, world.with_new_host_group())
        self.engine = build_engine(settings, config, self.layout, backend)
        self.table_optimizer = TABLE_OPTIMIZERS[settings.optim.table](backend)
        self.tables = build_tables(settings, config, self.layout, self.table_optimizer)
        self.working_sets = build_working_sets(settings, config, self.tables.values())
        self.constants = empty_constants(config, "cpu")  # the indexer's, which are among the `weights()`
        self.batcher = Batcher(
            batch_rows=settings.train.batch_rows,
            config=config,
            readers=[table.readers for table in self.tables.values()],
            layout=self.layout,
            backend=backend,
            constants=self.constants,
            document_start=start_id if config.document_mask else None,
        )
        self.schedule = Schedule(settings, config, inherited)
        self.optimizer = DenseOptimizer(
            self.engine.owned, self.engine.declared, self.schedule, backend.dtype, settings.optim.adam == "apex"
        )

        # These two describe the last step, over all ranks: the tokens that chose each expert, and the parts' losses.
        self.loads = torch.zeros(config.layers, config.experts, dtype=torch.float64, device=backend.device)
        self.extra_loss = self.loads.new_zeros(1)
        self.steps_done = 0
        self.skipped_last = False
        self.updates_done = 0  # skipped steps do not count towards Adam's bias correction

    def initialise(self, given: Container[str] = ()) -> None:
        """Set all weights but `constants`. If a trained model has `given` some, the others start with no effect."""
        for name, shard in self.weights().items():
            if name in self.constants or name in given:
                continue
            # A rank declares only the experts that it holds, and they start as part of all.
            weight = replace(self.engine.declared[name].weight, shape=shard.shape)
            initialise_rows(shard.tensor, shard.first_row, name, weight, self.settings.run.seed, added=bool(given))

    def compute_gradients(
        self, batch: Batch, wants_stop: Callable[[], bool] = lambda: False, next_batch: Batch | None = None
    ) -> Tensor:
        """Take the first half of a step. Return [global norm, loss, ranks that want to stop], on the device."""
        totals = StepTotals(loads=self.loads.zero_(), extra_loss=self.extra_loss.zero_())
        feed = self._fetch(batch, totals, next_batch)
        with record_function("mome/compute"):
            losses = self.engine.forward_backward(feed)
        with record_function("mome/return"):
            for working_set in self.working_sets:
                working_set.return_grad()
        return self._sum_over_ranks(losses, wants_stop)

    @record_function("mome/optimizer")
    def apply_gradients(self, norm: float) -> bool:
        """Take the second half of a step. With a non-finite norm, only count the step and return False."""
        is_finite = math.isfinite(norm)
        if is_finite:
            self._update_weights(norm)
            self._rebalance_experts()
        self.steps_done += 1
        self.skipped_last = not is_finite
        self.engine.publish()
        return is_finite

    def after_step(self, batch: Batch) -> None:
        """Let the hook act on a step that has changed the weights."""
        self.hook.after_step(self, batch)

    def evaluate(self, batch: Batch) -> Tensor | None:
        """Return the loss of each of `batch.targets`, flat and 0 where unscored. Only the last stage has them.

        For branched sequences, return `judge`'s verdicts.
        """
        feed = self._fetch(batch, totals=None)
        losses = self.engine.evaluate(feed, batch.inputs.shape)
        return torch.cat(losses) if losses else None

    def weights(self) -> dict[str, Shard]:
        """Return the fp32 weights that this rank keeps, by name. A table's rows are as they were last updated."""
        self.engine.wait_for_weights()  # in fp32 they share their memory with the model's
        shards = {item.name: item.weight for item in (*self.engine.owned, *self.engine.frozen)}
        for name, constant in self.constants.items():
            shards[name] = Shard.whole(constant, primary=self.world.rank == 0)
        for name, buffer in self.engine.buffers.items():
            shards[name] = Shard.whole(buffer, primary=self.layout.data_rank == 0)
        for name, table in self.tables.items():
            shards[name] = table.shard(table.store.state().weight)
        return shards

    def optimizer_state(self) -> dict[str, Shard]:
        """Return the moments that this rank keeps, by `parameter name:kind`."""
        weights = self.weights()
        states = self.optimizer.state | {
            name: table.store.state().optimizer_state() for name, table in self.tables.items()
        }
        return {
            f"{name}:{kind}": weights[name].beside(tensor)
            for name, state in states.items()
            for kind, tensor in state.items()
        }

    def catch_up_tables(self) -> None:
        """Make every row current, to compare it with another run's. It changes the last bits of the steps after it."""
        for table in self.tables.values():
            self.table_optimizer.catch_up(table.store.state())

    @property
    def table_stall_seconds(self) -> float:
        """How long this rank has waited for rows from host memory so far."""
        return sum(table.store.stall_seconds for table in self.tables.values())

    def gradients(self) -> dict[str, Shard]:
        """Return copies of the gradients by `parameter name:grad`. Call it between the two halves of a step."""
        dense = {f"{item.name}:grad": item.weight.beside(item.grad.clone()) for item in self.engine.owned}
        of_tables = {f"{name}:grad": table.shard(table.dense_grad()) for name, table in self.tables.items()}
        return dense | of_tables

    @record_function("mome/fetch")
    def _fetch(self, batch: Batch, totals: StepTotals | None, next_batch: Batch | None = None) -> Feed:
        """Fetch the tables' working sets, which must end before a schedule starts. Evaluation has no `totals`."""
        next_plan = next_batch.plan if next_batch else None
        for working_set in self.working_sets:
            working_set.fetch(batch.plan, with_grad=totals is not None, next_plan=next_plan)
        return partial(self._micro_batches, batch, totals)

    def _micro_batches(self, batch: Batch, totals: StepTotals | None, layers: range) -> Iterator[MicroBatch]:
        """Yield the micro-batches for some layers. Each copies its table rows only when its turn comes."""
        loss_scale = 0.0 if totals is None else 1 / max(batch.scored_tokens, 1)
        groups = None if totals is None else draw_groups(self.settings, self.config, self.steps_done, self.backend)
        for index in range(len(batch.inputs)):
            annotations = {name: values[index] for name, values in batch.annotations.items()}
            yield MicroBatch(
                inputs=batch.inputs[index],
                targets=batch.targets[index],
                boundaries=self.batcher.boundaries(batch.inputs, batch.branches, index),
                lookups=self._lookups(batch, index, layers),
                model_arguments=self.hook.model_arguments(annotations, loss_scale),
                scored_tokens=batch.scored_tokens,
                sequences=self.batcher.batch_rows,
                totals=totals,
                few_targets=batch.few_targets,
                wants_verdicts=batch.branches is not None,
                groups=groups,
            )

    def _lookups(self, batch: Batch, index: int, layers: range) -> dict[int, Lookup]:
        """Return the table rows that micro-batch `index` reads in each of `layers` that has a memory."""
        lookups: dict[int, Lookup] = {}
        for name, all_readers in self.config.table_layers.items():
            table = self.tables[name]
            working_set = next(each for each in self.working_sets if table in each.tables)
            for with_same_rows, micro_batches in batch.plan.micro_batches.items():
                readers = [layer for layer in all_readers if layer in with_same_rows and layer in layers]
                if readers:
                    copies = working_set.lookups(table, micro_batches[index], len(readers))
                    lookups.update(zip(readers, copies, strict=True))
        return lookups

    @record_function("mome/norm")
    def _sum_over_ranks(self, losses: list[Tensor], wants_stop: Callable[[], bool]) -> Tensor:
        """Find the global norm, and sum the step's totals in the same all-reduce."""
        grads = [item.weight.beside(item.grad) for item in self.engine.owned]
        grads += [table.shard(table.grad) for table in self.tables.values()]
        # Only the last stage has losses, and the zero stands in for them elsewhere.
        loss = torch.stack([self.loads.new_zeros(()), *losses]).sum()
        stop = loss.new_full((1,), wants_stop())
        mine = torch.cat([loss[None], stop, self.extra_loss, self.loads.flatten()])

        summed = reduce_norm(grads, mine, self.world)  # the norm, and then the sums of `mine`
        norm_loss_and_stops, self.extra_loss, loads = summed.split([3, 1, self.loads.numel()])
        self.loads = loads.view(self.loads.shape)
        return norm_loss_and_stops

    def _update_weights(self, norm: float) -> None:
        """Clip the gradients, and update this rank's table shards and dense weights."""
        self.updates_done += 1
        clip = self.settings.optim.clip
        scale = clip / norm if 0 < clip < norm else 1.0
        if self.tables:
            rates = self.schedule.table_rates(self.steps_done)
            for table in self.tables.values():
                table.update(rates, grad_scale=scale)
            self.table_optimizer.count_update(rates)
        if scale != 1:
            for item in self.engine.owned:
                item.grad.mul_(scale)
        self.optimizer.step(self.steps_done, self.updates_done)

    def _rebalance_experts(self) -> None:
        """Move the routers' biases towards an even load. They belong to the backbone, and are frozen with it."""
        if self.settings.train.freeze != "none":
            return
        for stage in self.engine.stages:
            for layer, mixture in stage.mixtures().items():
                mixture.rebalance(self.loads[layer], self.settings.moe.balance_rate)
