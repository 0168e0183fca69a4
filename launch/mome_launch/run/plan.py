"""What `mome plan` does. A wrong setting or layout is refused before torch is imported."""

import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_mome.planning.cluster import DEFAULT_LATENCY_US, DEFAULT_LINK_USE, Cluster
from megatron_mome.planning.gpus import DISK_GB_PER_S, GPUS, GPUS_PER_NODE, HOST_GB, gpu_called
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.layout import check_layout
from megatron_mome.settings.schema import Settings
from mome_launch.recipes.files import load_recipe

if TYPE_CHECKING:
    from mome_data.mixture import Corpus

DEFAULT_GPU = "h100"
DEFAULT_MFU = 0.45
DEFAULT_NETWORK_GBIT = 400


def plan_run(
    recipe: str,
    overrides: Mapping[str, Any] | None = None,
    *,
    gpus: int | None = None,
    **hardware: Any,
) -> dict[str, Any]:
    """Count a run's parameters, FLOPs and steps, estimate its memory, traffic and time, and list layouts that fit.

    Without `gpus`, the plan is for the fewest that the layout allows. `hardware` takes the keywords of `cluster_of`.
    """
    settings = load_recipe(recipe, dict(overrides or {}))
    parallel = settings.parallel
    cluster = cluster_of(gpus or math.lcm(parallel.pipeline * parallel.expert, parallel.table or 1), **hardware)
    check_layout(settings, cluster.gpus)

    # The built-in text is prepared in a scratch folder, since a plan leaves no files.
    with tempfile.TemporaryDirectory(prefix="mome-") as scratch:
        corpus, notes = _data_if_any(settings, Path(scratch))
        from megatron_mome.planning.plan import make_plan
        from mome_data.mixture import heaviest_set
        from mome_launch.run.branch import branch_of, use_of_sources

        plan = make_plan(settings, heaviest_set(corpus) if corpus else None, cluster)
    sources = use_of_sources(settings, plan["steps"], corpus, branch_of(settings, corpus)) if corpus else []
    if settings.run.branch_from:
        notes.append("The steps, tokens and hours include those of the trunk.")
    return plan | {
        "sources": sources,
        "epochs": max((source["epochs"] for source in sources), default=None),
        "assumptions": [*notes, *plan["assumptions"]],
    }


def cluster_of(
    gpus: int,
    *,
    gpu: str = DEFAULT_GPU,
    gpus_per_node: int = GPUS_PER_NODE,
    tflops: float | None = None,
    mfu: float = DEFAULT_MFU,
    network: float = DEFAULT_NETWORK_GBIT,
    link_use: float = DEFAULT_LINK_USE,
    latency: float = DEFAULT_LATENCY_US,
    host_memory: float = HOST_GB,
    disk: float = DISK_GB_PER_S,
) -> Cluster:
    """Check the options of `mome plan` that describe the hardware, and return the cluster that they describe."""
    card = gpu_called(gpu)
    if card is None:
        raise SettingsError(f"--gpu {gpu} is not known; use the closest of {', '.join(sorted(GPUS))}.")
    if tflops is None:
        tflops = card.flops / 1e12
    for option, share in {"mfu": mfu, "link-use": link_use}.items():
        if not 0 < share <= 1:
            raise SettingsError(f"--{option} {share} must be above 0 and at most 1.")
    amounts = {
        "gpus-per-node": gpus_per_node,
        "tflops": tflops,
        "network": network,
        "latency": latency,
        "host-memory": host_memory,
        "disk": disk,
    }
    for option, amount in amounts.items():
        if not 0 < amount < math.inf:
            raise SettingsError(f"--{option} {amount} must be a finite number above 0.")
    return Cluster(
        gpus=gpus,
        gpu=card._replace(flops=tflops * 1e12),
        mfu=mfu,
        network_gbit=network,
        gpus_per_node=gpus_per_node,
        link_use=link_use,
        latency=latency * 1e-6,
        host_memory=host_memory * 1e9,
        disk_rate=disk * 1e9,
    )


def _data_if_any(settings: Settings, scratch: Path) -> tuple["Corpus | None", list[str]]:
    """Return the run's data or, if that cannot be opened, a note that says why."""
    from mome_checkpoints.store.run_folder import RunFolder
    from mome_data.errors import DataError
    from mome_launch.run.data import open_data

    if not settings.data.paths:
        return None, []
    try:
        return open_data(settings, RunFolder(scratch)), []
    except DataError as error:
        return None, [f"{'The data' if settings.data.mix else 'data.path'} is left aside: {error}"]
