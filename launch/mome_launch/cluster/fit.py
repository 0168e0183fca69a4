"""Refuses a model that cannot fit its GPUs or machine, before any of it is allocated.

Only memory that is certain to be needed counts, so a run that would fit is never refused.
"""

import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import mean

import torch

from megatron_mome.backend import Backend
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.table_options import TablePlace
from megatron_mome.model.transformer import unallocated
from megatron_mome.parallel.world import World
from megatron_mome.planning.host import COPY_SHARE
from megatron_mome.planning.memory import certain_bytes
from megatron_mome.planning.shape import backbone_parameters, planned_config
from megatron_mome.planning.stage import FP32, StageShape
from megatron_mome.settings.architecture import describe
from megatron_mome.settings.fields import SettingsError, part_key
from megatron_mome.settings.schema import Settings
from mome_data.mixture import Corpus
from mome_launch.cluster.memory_limits import Limit, free_memory, process_limits, shared_limit
from mome_launch.reports.plan import show_bytes

_PLANNER_ERROR = 0.03  # by which its figures for a run's state may be too high
_NAMED_SHARE = 0.01  # a refusal leaves out kinds of memory that take less of the total
# Past these, even a model without storage takes too long to build, or its sizes overflow.
_MOST_LAYERS, _MOST_PARAMETERS = 1000, 10**15
# The settings that a refusal names, unless they are at their defaults.
_SIZE_KEYS = (
    *("model.layers", "model.width", "model.hidden", "model.vocab_size", "moe.experts", "moe.width"),
    *("memory.slots", "memory.bigram_factor", "memory.rows_per_head", "memory.row_width", "bank.entries"),
    *("train.batch_rows", "train.micro_rows"),
)

Bytes = Mapping[str, float]  # by kind


def require_room_to_train(
    settings: Settings, dataset: Corpus, ranks: int, backend: Backend, backward: bool = True
) -> None:
    """Refuse a run whose state and activations cannot fit. Without `backward` passes, no activations are kept."""
    config = planned_config(settings, dataset)
    train = replace(settings.train, dtype="fp32" if backend.dtype == torch.float32 else "bf16")
    fullest, average = _training_bytes(replace(settings, train=train), config, ranks)
    on_host = ("table_shards",) if settings.memory.place == "host" else ()
    shortage_of = partial(_shortage, device=backend.device, local_ranks=min(ranks, _local_ranks()), on_host=on_host)
    in_state = shortage_of({**fullest, "activations": 0}, {**average, "activations": 0})
    shortage = shortage_of(fullest, average) if backward else in_state
    if not shortage:
        return
    values, defaults = settings.flat(), Settings().flat()
    unused = settings.parts.keys() - {part_key(type(part), name) for part in config.parts for name in part.settings()}
    stated = [key for key in _SIZE_KEYS if values[key] != defaults[key] and key not in unused]
    sizes = ", ".join(f"{key}={values[key]}" for key in stated)
    if in_state:
        way_out = "Use a smaller model or batch, or spread it over more machines or GPUs"
        if fullest.get("table_shards", 0) > sum(fullest.values()) / 2:
            way_out += _lighter_tables(settings, backend.device)
    else:
        way_out = f"Lower train.micro_rows={settings.train.micro_rows} or set train.recompute=true"
    raise SettingsError(
        f"A run with {sizes} cannot fit: {shortage}. {way_out}; `mome plan` lists the layouts that should fit."
    )


def require_room_to_load(
    name: str, config: ModelConfig, backend: Backend, table_dtype: str | None = None, table_place: TablePlace = "device"
) -> None:
    """Refuse a model whose weights cannot fit when each rank holds all of them."""
    if _too_large_to_build(config):
        needed = {"weights": backend.dtype.itemsize * backbone_parameters(config)}
    else:
        needed = _loaded_bytes(config, backend.dtype, table_dtype)
    if table_place == "disk":
        needed.pop("tables", None)  # Their pages are the system's cache, which it frees when it must.
    on_host = ["tables"] if table_place == "host" else []
    if shortage := _shortage(needed, needed, backend.device, _local_ranks(), on_host):
        ways_out = ["more memory"]
        if backend.dtype == torch.float32:
            ways_out.append("bf16, which takes half")
        if needed.get("tables"):
            ways_out.append("an export with --table-place disk")
        raise SettingsError(f"{name} ({describe(config)}) cannot fit: {shortage}. Use {', or '.join(ways_out)}.")


def _loaded_bytes(config: ModelConfig, dtype: torch.dtype, table_dtype: str | None) -> dict[str, int]:
    model = unallocated(config, tables=False)
    model.add_tables(table_dtype)

    def size(module: torch.nn.Module) -> int:
        types = ((weight, dtype if weight.is_floating_point() else weight.dtype) for weight in module.parameters())
        return sum(weight.numel() * held_as.itemsize for weight, held_as in types)

    tables = sum(map(size, model.tables().values()))
    return {"weights": size(model) - tables, "tables": tables}


def copy_fits_in_host_memory(copy_bytes: int, world: World) -> bool:
    """Return whether every rank can now make its copy for a background save. This rank's takes `copy_bytes`.

    The ranks of a machine share its free memory. Every rank must call it, and all get the same answer.
    """
    free = free_memory()  # measured before the exchange, after which other ranks may start to copy
    machine = socket.gethostname()
    on_this_machine = sum(size for name, size in world.gather((machine, copy_bytes)) if name == machine)
    fits_machine = on_this_machine <= COPY_SHARE * free
    fits_process = all(copy_bytes <= COPY_SHARE * limit.size for limit in process_limits())
    return all(world.gather(fits_machine and fits_process))


def _lighter_tables(settings: Settings, device: torch.device) -> str:
    """Return the clauses that name the settings with which the same tables would take less room."""
    lighter = ", or set optim.table=rowwise" if settings.optim.table == "adamw" else ""
    elsewhere = ", or set memory.place=host" if settings.memory.place == "device" and device.type == "cuda" else ""
    return lighter + elsewhere


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _too_large_to_build(config: ModelConfig) -> bool:
    largest = max(backbone_parameters(config), config.width * config.bank_entries)
    return config.layers > _MOST_LAYERS or largest > _MOST_PARAMETERS


def _training_bytes(settings: Settings, config: ModelConfig, ranks: int) -> tuple[Bytes, Bytes]:
    """Return what the fullest rank and the mean rank hold."""
    if _too_large_to_build(config):
        # In any layout, some rank has each weight in fp32, and unless it is frozen its gradient and a moment.
        share = FP32 * backbone_parameters(config) // ranks
        trained = share if settings.train.freeze == "none" else 0
        rough = {"weights": share, "gradients": trained, "optimizer": trained}
        return rough, rough
    stages = [StageShape(settings, config, stage, ranks) for stage in range(settings.parallel.pipeline)]
    fullest = max((certain_bytes(stage, stage.dense) for stage in stages), key=lambda kinds: sum(kinds.values()))
    means = [certain_bytes(stage, stage.dense.of_mean_rank()) for stage in stages]
    return fullest, {kind: mean(kinds[kind] for kinds in means) for kind in fullest}


def _shortage(
    fullest: Bytes, average: Bytes, device: torch.device, local_ranks: int, on_host: Sequence[str] = ()
) -> str | None:
    """Say which limit is too low, if one is. The kinds in `on_host` stay in host memory even beside a GPU."""
    for subject, needed, limit in _demands(fullest, average, device, local_ranks, on_host):
        total = sum(needed.values())
        if (1 - _PLANNER_ERROR) * total > limit.size:
            named = {kind.replace("_", " "): size for kind, size in needed.items() if size >= _NAMED_SHARE * total}
            kinds = ", ".join(f"{kind} {show_bytes(size)}" for kind, size in named.items())
            return f"{subject} at least {show_bytes(total)} ({kinds}), and {limit.source} is {show_bytes(limit.size)}"
    return None


def _demands(
    fullest: Bytes, average: Bytes, device: torch.device, local_ranks: int, on_host: Sequence[str]
) -> Iterator[tuple[str, Bytes, Limit]]:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        on_gpu = {kind: size for kind, size in fullest.items() if kind not in on_host}
        yield "a GPU needs", on_gpu, Limit(card.total_memory, f"the memory of this {card.name}")
        fullest, average = ({kind: kinds.get(kind, 0) for kind in on_host} for kinds in (fullest, average))
    for limit in (*process_limits(), shared_limit()):
        yield "a process needs", fullest, limit
    together = {kind: local_ranks * size for kind, size in average.items()}
    yield f"the {local_ranks} ranks of a machine need", together, shared_limit()
