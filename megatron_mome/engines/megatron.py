"""Data, pipeline and expert parallelism on megatron-core's schedules and groups, with our own ZeRO 1."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from megatron_mome.backend import Backend
from megatron_mome.engines.buckets import Buckets
from megatron_mome.engines.dense_exchange import GradientSum, WeightGather
from megatron_mome.engines.dense_sets import DenseSet, dense_sets, use_of_block, use_of_head, use_of_start
from megatron_mome.engines.megatron_shim import on_device, quiet
from megatron_mome.engines.single import Engine
from megatron_mome.engines.stage import Feed, MicroBatch, Stage
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.ops import Ops
from megatron_mome.optim.dense import Owned
from megatron_mome.parallel.layout import Layout
from megatron_mome.parallel.shard import Shard
from megatron_mome.parallel.world import World
from megatron_mome.settings.schema import Settings

with quiet():
    from megatron.core import parallel_state
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig, multi_token_prediction  # noqa: F401 (schedules load it)

    from megatron_mome.engines.megatron_experts import ExpertExchange


class _Chunk(nn.Module):
    """A stage as a schedule wants it. What the schedule does not find here, it looks for in `module`."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, module: Stage, config: TransformerConfig) -> None:
        super().__init__()
        self.module, self.config = module, config


def _release_process_groups() -> None:
    """Make megatron-core let go of the job's process groups, whose threads must end before the interpreter does."""
    parallel_state.destroy_model_parallel()
    parallel_state._INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP = None  # the one that it overlooks


class MegatronEngine(Engine):
    def __init__(self, settings: Settings, config: ModelConfig, layout: Layout, backend: Backend) -> None:
        assert layout.world.timeout is not None
        interleave = len(layout.pieces) if len(layout.pieces) > 1 else None
        parallel_state.destroy_model_parallel()  # it keeps one layout per process
        layout.world.clean_up.callback(_release_process_groups)
        parallel_state.initialize_model_parallel(
            pipeline_model_parallel_size=layout.stages,
            virtual_pipeline_model_parallel_size=interleave,
            expert_model_parallel_size=layout.expert_size,
            distributed_timeout_minutes=layout.world.timeout.total_seconds() / 60,
            create_gloo_process_groups=False,
        )
        assert parallel_state.get_pipeline_model_parallel_rank() == layout.stage
        assert parallel_state.get_expert_model_parallel_rank() == layout.data_rank % layout.expert_size
        with quiet():
            self._schedule_config = TransformerConfig(
                num_layers=len(layout.chunks),  # it only checks that they divide; our own split may be uneven
                hidden_size=config.boundary_width,
                num_attention_heads=1,
                pipeline_model_parallel_size=layout.stages,
                virtual_pipeline_model_parallel_size=interleave,
                pipeline_dtype=backend.dtype,
                batch_p2p_comm=False,  # batched, two interleaved stages swap each other's messages
                calculate_per_token_loss=True,  # the loss arrives divided by the global token count, and stays as it is
            )
        self._schedule = get_forward_backward_func()
        self._sums: list[GradientSum] = []
        self._gathers: dict[DenseSet, WeightGather] = {}
        self._kept_rows: dict[str, slice] = {}
        self._has_published = False
        super().__init__(settings, config, layout, backend)
        for stage in self.stages:
            _wait_as_needed(stage, list(self._gathers.values()))

    def forward_backward(self, feed: Feed) -> list[Tensor]:
        for gradients in self._sums:
            gradients.begin_step()
        shape = self.layout.micro_batches, self.layout.micro_rows, self.config.context
        losses = self._run_schedule(feed, shape, forward_only=False)
        for gradients in self._sums:
            gradients.send_the_rest()
        for gradients in self._sums:
            gradients.wait()
        for item in self.owned:
            if item.name == "tied_embedding" and self.layout.stages > 1:
                # The first and the last stage each hold a copy, and take the same step on it.
                World.of(parallel_state.get_embedding_group()).sum(item.grad)
        return losses

    @torch.no_grad()
    def evaluate(self, feed: Feed, shape: torch.Size) -> list[Tensor]:
        return self._run_schedule(feed, shape, forward_only=True)

    def publish(self) -> None:
        """Start the new weights on their way to all ranks. Frozen weights travel once."""
        self.wait_for_weights()
        super().publish()
        for kind, gather in self._gathers.items():
            if kind.trained or not self._has_published:
                gather.start()
        self._has_published = True

    def wait_for_weights(self) -> None:
        _wait(self._gathers.values(), math.inf)

    def _run_schedule(self, feed: Feed, shape: Sequence[int], forward_only: bool) -> list[Tensor]:
        def keep(loss: Tensor) -> tuple[Tensor, int, Tensor]:
            return loss, 0, loss.detach()

        def forward_step(batches: Iterator[MicroBatch], chunk: _Chunk) -> tuple[Tensor, Callable]:
            return chunk.module(next(batches)), keep

        micro_batches, rows, seq = shape
        with on_device(self.backend.device):
            return self._schedule(
                forward_step_func=forward_step,
                data_iterator=[feed(stage.piece.layers) for stage in self.stages],
                model=[_Chunk(stage, self._schedule_config) for stage in self.stages],
                num_microbatches=micro_batches,
                # They only shape the boundary tensor, and ours has rows first.
                seq_length=rows,
                micro_batch_size=seq,
                forward_only=forward_only,
            )

    def _ops(self) -> Ops:
        ops = super()._ops()
        return ops._replace(dispatch=ExpertExchange(self.config, self.backend)) if self.layout.expert_size > 1 else ops

    def _in_model(self, name: str) -> Tensor:
        return self.parameters[name].data[self._kept_rows[name]]

    def _take_ownership(self) -> list[Owned]:
        sets = dense_sets(
            {stage.piece: stage.declarations() for stage in self.stages},
            ranks=self.layout.data_size,
            expert_ranks=self.layout.expert_size,
            zero=self.settings.parallel.zero > 0,
            frozen=self.settings.train.freeze != "none",
        )
        early_first = sorted(sets, key=lambda kind: not kind.leaves_early)
        return [item for kind in early_first for item in self._share(kind, sets[kind])]

    def _share(self, kind: DenseSet, buckets: Buckets) -> Iterator[Owned]:
        """Set up the exchange of one set of weights, and yield what this rank keeps of them."""
        group = parallel_state.get_expert_data_parallel_group if kind.spread else parallel_state.get_data_parallel_group
        replicas = World.of(group())
        parameters = {name: self.parameters[name] for name in buckets.weights}
        if kind.sharded:
            self._gathers[kind] = WeightGather(buckets, parameters, replicas)
        if kind.trained:
            gradients = GradientSum(buckets, parameters, replicas, self.layout.micro_batches, kind)
            self._sums.append(gradients)

        for name, parameter in parameters.items():
            # Without sharding, every rank keeps all rows, and the owner is only the one that saves them.
            rows = buckets.owned_rows(name, replicas.rank)
            if kind.sharded and not rows:
                continue
            kept = slice(rows.start, rows.stop) if kind.sharded else slice(0, len(parameter))
            self._kept_rows[name] = kept
            weight = Shard(
                self._in_model(name).float(),
                first_row=self.layout.pieces[0].experts.start if kind.spread else kept.start,
                total_rows=self.config.experts if kind.spread else len(parameter),
                primary=bool(rows) and not (kind.tied and self.layout.stage > 0),
            )
            grad = gradients.grads[name][kept] if kind.trained else parameter.new_empty(0)
            yield Owned(name, weight, grad)


def _wait_as_needed(stage: Stage, gathers: list[WeightGather]) -> None:
    """Make each part of a stage's forward pass wait for its own weights, while later ones are still on their way."""
    stage.register_forward_pre_hook(partial(_wait, gathers, use_of_start(stage.piece)))
    for layer, block in stage.numbered_blocks():
        block.register_forward_pre_hook(partial(_wait, gathers, use_of_block(layer)))
    stage.before_head = partial(_wait, gathers, use_of_head(stage.piece))


def _wait(gathers: Iterable[WeightGather], use: float, *_: object) -> None:
    for gather in gathers:
        gather.wait(use)
