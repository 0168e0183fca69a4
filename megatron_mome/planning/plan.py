"""All that `mome plan` reports."""

from typing import Any

from megatron_mome.model.size import count_parameters, flops_per_token, head_flops
from megatron_mome.planning.cluster import Cluster
from megatron_mome.planning.estimate import Estimator
from megatron_mome.planning.layouts import fewest_gpus, layouts_that_fit
from megatron_mome.planning.rows import RowCounter
from megatron_mome.planning.shape import planned_config, table_parameters
from megatron_mome.planning.step_time import TIME_ASSUMPTIONS
from megatron_mome.settings.architecture import describe
from megatron_mome.settings.schema import Settings
from megatron_mome.training.build import with_steps
from mome_data.dataset import Dataset


def make_estimator(settings: Settings, dataset: Dataset | None, cluster: Cluster) -> Estimator:
    config = planned_config(settings, dataset)
    counter = RowCounter(config, settings.train.batch_rows, dataset)
    return Estimator(config, counter, cluster, flops_per_token(config), head_flops(config))


def make_plan(settings: Settings, dataset: Dataset | None, cluster: Cluster) -> dict[str, Any]:
    """Return the plan of a run. `estimates`, `layouts` and `fewest` are modelled, and the rest is counted."""
    estimate = make_estimator(settings, dataset, cluster)
    config = estimate.config
    settings = with_steps(settings, config.vocab_size, config.context)
    sequences = settings.train.steps * settings.train.batch_rows
    assumptions = [*cluster.assumptions(), *TIME_ASSUMPTIONS]
    if config.table_layers:
        sample = "a sample of the data" if dataset else "random tokens that are as skewed as English"
        assumptions.append(f"The rows that a step reads are counted on {sample}.")
        if settings.memory.fetch == "slots":
            assumptions.append("Every slot of those rows is sent, which memory.fetch=slots can only undercut.")
    if config.bank:
        assumptions.append("The activations and the search time of the bank's reads are left out.")
    if not dataset:
        sizes = f"a vocabulary of {config.vocab_size:,} and sequences of {config.context:,}"
        assumptions.insert(0, f"The data will have {sizes}.")
    return {
        "model": describe(config),
        "parameters": count_parameters(config),
        "table_parameters": table_parameters(config),
        "flops_per_token": estimate.flops_per_token,
        "flops": estimate.flops_per_token * sequences * config.context,
        "vocab_size": config.vocab_size,
        "seq_len": config.context,
        "steps": settings.train.steps,
        "tokens": sequences * config.context,
        "gpus": cluster.gpus,
        "gpu": cluster.gpu.name,
        "usable_bytes": cluster.usable_bytes,
        "host_memory_bytes": round(cluster.host_memory),
        "estimates": estimate(settings),
        "layouts": layouts_that_fit(settings, estimate),
        "fewest": fewest_gpus(settings, estimate),
        "assumptions": assumptions,
    }
