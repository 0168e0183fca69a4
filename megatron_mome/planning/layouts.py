"""The layouts that fit some GPUs, and the fewest GPUs that any layout fits."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from megatron_mome.model.config import NO_MEMORY
from megatron_mome.planning.cluster import Cluster
from megatron_mome.planning.estimate import Estimator
from megatron_mome.planning.shape import backbone_parameters
from megatron_mome.planning.stage import FP32
from megatron_mome.settings.fields import SettingsError, divisors
from megatron_mome.settings.layout import check_layout
from megatron_mome.settings.schema import ParallelSettings, Settings

_MOST_NODES = 128  # that the search for the fewest GPUs tries
_MOST_STAGES = 8
_LEAST_WEIGHT_BYTES = 2


def layouts_that_fit(settings: Settings, estimate: Estimator) -> list[dict[str, Any]]:
    """Return each layout's estimates and the `options` that select it, fastest first."""
    return sorted(_fitting(settings, estimate), key=lambda layout: layout["hours"])


def fewest_gpus(settings: Settings, estimate: Estimator) -> dict[str, Any] | None:
    """Return the fewest `gpus` that fit, with their fastest layout. Beyond one node, only whole nodes are tried."""

    def fits(gpus: int) -> bool:
        return any(_fitting(settings, estimate.on(gpus)))

    per_node = estimate.cluster.gpus_per_node
    fewest = next(filter(fits, range(1, per_node + 1)), None)
    nodes = 1
    while fewest is None and nodes < _MOST_NODES:
        # Powers of two allow the most layouts. Double the nodes until they fit, and then bisect the last doubling.
        counts = range((nodes + 1) * per_node, 2 * nodes * per_node + 1, per_node)
        if fits(counts[-1]):
            fewest = counts[bisect_left(counts[:-1], True, key=fits)]
        nodes *= 2
    if fewest is None:
        return None
    return {"gpus": fewest, **layouts_that_fit(settings, estimate.on(fewest))[0]}


def _fitting(settings: Settings, estimate: Estimator) -> Iterator[dict[str, Any]]:
    """Yield the layouts that fit, each at the micro-batch size that suits it."""
    for parallel in _candidates(settings, estimate.cluster):
        candidate = replace(settings, parallel=parallel)
        if _is_hopeless(candidate, estimate):
            continue
        best = _best_variant(candidate, estimate)
        if not best and settings.memory.kind != NO_MEMORY and settings.memory.place == "device":
            best = _best_variant(replace(candidate, memory=replace(settings.memory, place="host")), estimate)
        if best:
            chosen, figures = best
            before, after = settings.flat(), chosen.flat()
            yield {"options": {key: after[key] for key in after if after[key] != before[key]}, **figures}


def _candidates(settings: Settings, cluster: Cluster) -> Iterator[ParallelSettings]:
    gpus = cluster.gpus
    stages = [count for count in divisors(gpus) if count <= _MOST_STAGES]
    expert_groups = divisors(settings.moe.experts or 1)
    table_groups = [gpus if settings.parallel.table == gpus else 0]  # both mean all ranks of the job
    if gpus > cluster.gpus_per_node and settings.memory.kind != NO_MEMORY:
        table_groups.append(cluster.gpus_per_node)
    zero_stages = (1, 3) if gpus > 1 else (1,)
    for pipeline, expert, table, zero in product(stages, expert_groups, table_groups, zero_stages):
        yield ParallelSettings(zero=zero, table=table, expert=expert, pipeline=pipeline)


def _is_hopeless(settings: Settings, estimate: Estimator) -> bool:
    """Tell whether the backbone's weights and gradients alone overflow a GPU. Unlike an estimate, it takes no time."""
    parallel, cluster = settings.parallel, estimate.cluster
    sharing = cluster.gpus if parallel.zero == 3 else parallel.pipeline * parallel.expert
    bytes_each = _LEAST_WEIGHT_BYTES + (FP32 if settings.train.freeze == "none" else 0)
    return bytes_each * backbone_parameters(estimate.config) / sharing > cluster.usable_bytes


def _best_variant(settings: Settings, estimate: Estimator) -> tuple[Settings, dict[str, Any]] | None:
    """Return the fastest micro-batch size that fits this layout, as settings with their estimates.

    Blocks run twice only if nothing else fits, or under ZeRO 3, which would otherwise keep gathered weights.
    """
    recompute_choices = [True] if settings.parallel.zero == 3 else [False, True]
    for recompute in recompute_choices:
        fitting = []
        # From the smallest up, so that a layout that cannot fit is given up at once.
        for micro_rows in _micro_batch_sizes(settings, estimate.cluster.gpus):
            variant = replace(settings, train=replace(settings.train, recompute=recompute, micro_rows=micro_rows))
            try:
                check_layout(variant, estimate.cluster.gpus)
            except SettingsError:
                return None
            figures = estimate(variant)
            if not figures["fits"]:
                break
            fitting.append((variant, figures))
        if fitting:
            # Of sizes that come to the same micro-batches, the one that is set already needs no option.
            return min(fitting, key=lambda pair: (pair[1]["hours"], pair[0] != settings))
    return None


def _micro_batch_sizes(settings: Settings, gpus: int) -> list[int]:
    """Return in ascending order the size that is set, all of a rank's sequences at once, and halvings of that."""
    sequences = math.ceil(settings.train.batch_rows * settings.parallel.pipeline / gpus)
    halvings = {math.ceil(sequences / 2**times) for times in range(sequences.bit_length() + 1)}
    return sorted({settings.train.micro_rows, *halvings})
