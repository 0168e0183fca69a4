"""From settings to a number of steps, an engine and tables."""

from collections.abc import Iterable
from dataclasses import replace

from megatron_mome.backend import Backend
from megatron_mome.engines.single import Engine
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.size import flops_per_token
from megatron_mome.parallel.layout import Layout
from megatron_mome.settings.architecture import model_config
from megatron_mome.settings.layout import engine_name
from megatron_mome.settings.schema import Settings
from megatron_mome.tables.optimizer import TableOptimizer
from megatron_mome.tables.slots import SlotWorkingSet
from megatron_mome.tables.table import ShardedTable
from megatron_mome.tables.working_set import WorkingSet, sharing_an_exchange


def with_steps(settings: Settings, vocab_size: int, seq_len: int) -> Settings:
    """Return the settings with a budget of tokens or FLOPs turned into train.steps."""
    train = settings.train
    if train.steps:
        return settings
    tokens = train.tokens or train.flops / flops_per_token(model_config(settings, vocab_size, seq_len))
    steps = max(1, round(tokens / (train.batch_rows * seq_len)))
    return replace(settings, train=replace(train, steps=steps))


def build_engine(settings: Settings, config: ModelConfig, layout: Layout, backend: Backend) -> Engine:
    """Return the engine that the settings call for. Only its own library is imported, since each takes seconds."""
    match engine_name(settings, layout.world.size):
        case "megatron":
            from megatron_mome.engines.megatron import MegatronEngine

            return MegatronEngine(settings, config, layout, backend)
        case "deepspeed":
            from megatron_mome.engines.deepspeed import DeepSpeedEngine

            return DeepSpeedEngine(settings, config, layout, backend)
    return Engine(settings, config, layout, backend)


def build_tables(
    settings: Settings, config: ModelConfig, layout: Layout, optimizer: TableOptimizer
) -> dict[str, ShardedTable]:
    """Return the tables by name. Every rank holds a share of every table, whichever stages read it."""
    tables: dict[str, ShardedTable] = {}
    on_host = settings.memory.place == "host"
    for name, layers in config.table_layers.items():
        stages = tuple(sorted({layout.stage_of(layer) for layer in layers}))
        tables[name] = ShardedTable(config.table_shape, stages, layout, optimizer, on_host)
    return tables


def build_working_sets(settings: Settings, config: ModelConfig, tables: Iterable[ShardedTable]) -> list[WorkingSet]:
    """Return the working sets through which the tables are read. Each has one exchange for all of its tables."""
    if settings.memory.fetch == "slots":
        return [SlotWorkingSet(together, config.top_k) for together in sharing_an_exchange(tables)]
    return [WorkingSet(together) for together in sharing_an_exchange(tables)]
