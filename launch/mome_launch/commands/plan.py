"""`mome plan`."""

from typing import Annotated

import typer

from megatron_mome.planning.cluster import DEFAULT_LATENCY_US, DEFAULT_LINK_USE
from megatron_mome.planning.gpus import DISK_GB_PER_S, GPUS, GPUS_PER_NODE, HOST_GB
from mome_launch.commands.train import RecipeArguments
from mome_launch.recipes.files import one_recipe
from mome_launch.reports.output import JsonFlag, report
from mome_launch.reports.plan import print_plan
from mome_launch.run.plan import DEFAULT_GPU, DEFAULT_MFU, DEFAULT_NETWORK_GBIT, plan_run


def plan(
    arguments: RecipeArguments,
    gpus: Annotated[
        int | None, typer.Option(min=1, help="The number of GPUs; by default the fewest that the layout allows.")
    ] = None,
    gpu: Annotated[str, typer.Option(metavar="TYPE", help=f"One of {', '.join(sorted(GPUS))}.")] = DEFAULT_GPU,
    gpus_per_node: Annotated[int, typer.Option(min=1, max=1024, help="GPUs that share fast links.")] = GPUS_PER_NODE,
    tflops: Annotated[
        float | None, typer.Option(min=1e-6, help="A GPU's peak TFLOP/s.", show_default="its data sheet's")
    ] = None,
    mfu: Annotated[
        float, typer.Option(min=0.001, max=1, help="The share of its peak that a GPU computes at.")
    ] = DEFAULT_MFU,
    network: Annotated[
        float, typer.Option(min=0.001, help="Gbit/s that each GPU can send to other nodes.")
    ] = DEFAULT_NETWORK_GBIT,
    link_use: Annotated[
        float, typer.Option(min=0.001, max=1, help="The share of a link's rate that is reached.")
    ] = DEFAULT_LINK_USE,
    latency: Annotated[
        float, typer.Option(min=0.001, help="Microseconds that a message takes between nodes.")
    ] = DEFAULT_LATENCY_US,
    host_memory: Annotated[float, typer.Option(min=0.001, help="GB of host memory in each node.")] = HOST_GB,
    disk: Annotated[float, typer.Option(min=0.001, help="GB/s at which a node writes a checkpoint.")] = DISK_GB_PER_S,
    as_json: JsonFlag = False,
) -> None:
    """Count a run's parameters, FLOPs and steps, estimate its memory, traffic and time, and list layouts that fit."""
    recipe, overrides = one_recipe(arguments)
    result = plan_run(
        recipe,
        overrides,
        gpus=gpus,
        gpu=gpu,
        gpus_per_node=gpus_per_node,
        tflops=tflops,
        mfu=mfu,
        network=network,
        link_use=link_use,
        latency=latency,
        host_memory=host_memory,
        disk=disk,
    )
    report(result, as_json, print_plan)
