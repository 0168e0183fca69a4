"""`mome bench train`, `mome bench decode` and `mome bench exchange`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings
from mome_launch.commands.check import Ranks
from mome_launch.failure import end_with_launcher
from mome_launch.output import JsonFlag, print_json
from mome_launch.recipe_files import load_recipe, split_arguments

Recipes = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE ...] [--section.key VALUE ...]",
        help="The first is the baseline; settings apply to all. By default d12_base and d12_mome_c1_m6.",
    ),
]
Data = Annotated[Path | None, typer.Option(help="A prepared data set; by default this Python's own text.")]
Rounds = Annotated[int, typer.Option(min=1, help="Timed rounds, of which the median is reported.")]

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "recipe": ("recipe", str),
    "layout": ("layout", str),
    "sent_bytes": ("MB sent per rank and step", lambda size: f"{size / 1e6:,.2f}"),
    "saving": ("whole table / sent", "{:.2f}x".format),
    "peak_bytes": ("peak MB per rank", lambda size: f"{size / 1e6:,.0f}"),
    "step_ms": ("ms/step", "{:,.1f}".format),
    "token_ms": ("ms/token", "{:.3f}".format),
    "tokens_per_s": ("tokens/s", "{:,.0f}".format),
    "mfu": ("MFU", "{:.1%}".format),
    "cost": ("time over the first", "{:+.1%}".format),
}


def bench_train(arguments: Recipes = None, data: Data = None, rounds: Rounds = 5, as_json: JsonFlag = False) -> None:
    """Time training steps of several recipes on one device."""
    recipes = _load(arguments)
    from mome_launch.bench.model import time_training
    from mome_launch.bench.text import bench_dataset

    _report(time_training(recipes, bench_dataset(data), rounds), as_json)


def bench_decode(arguments: Recipes = None, data: Data = None, rounds: Rounds = 5, as_json: JsonFlag = False) -> None:
    """Time decoding, one token at a time, for several recipes."""
    recipes = _load(arguments)
    from mome_launch.bench.model import time_decoding
    from mome_launch.bench.text import bench_dataset

    _report(time_decoding(recipes, bench_dataset(data), rounds), as_json)


def bench_exchange(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RECIPE] [--section.key VALUE ...]", help="By default d12_mome_c1_m6."),
    ] = None,
    nproc: Ranks = None,
    data: Data = None,
    rounds: Annotated[int, typer.Option(min=1, help="Steps to average over.")] = 20,
    as_json: JsonFlag = False,
) -> None:
    """Measure one table's traffic, memory and time: sharded by rows, by slots, and replicated."""
    end_with_launcher()
    names, overrides = split_arguments(arguments or [])
    settings = load_recipe(names[0] if names else "d12_mome_c1_m6", overrides)
    from mome_launch.bench.text import bench_dataset
    from mome_launch.preflight import job_size

    if len(names) > 1 or settings.memory.kind != "mome" or (nproc or job_size()) < 2:
        raise SettingsError("mome bench exchange needs one recipe with MoME, and --nproc 2 or more, or torchrun.")
    dataset = bench_dataset(data)
    if nproc:
        from mome_launch.torchrun import launch_ranks

        options = ["--data", str(dataset.path), "--rounds", str(rounds)]
        raise typer.Exit(launch_ranks(["bench", "exchange", *(arguments or []), *options], nproc, as_json))
    from mome_launch.bench.exchange import time_exchange

    if result := time_exchange(settings, dataset, rounds):
        _report(result, as_json)


def _load(arguments: list[str] | None) -> dict[str, Settings]:
    names, overrides = split_arguments(arguments or [])
    return {name: load_recipe(name, overrides) for name in names or ["d12_base", "d12_mome_c1_m6"]}


def _report(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    from rich.console import Console
    from rich.table import Column, Table

    keys = list(result["results"][0])
    table = Table(*(Column(_COLUMNS[key][0], justify="left" if key == keys[0] else "right") for key in keys), box=None)
    for row in result["results"]:
        table.add_row(*(_COLUMNS[key][1](row[key]) for key in keys))
    print(f"{result['device']}, torch {result['torch']}")
    Console(markup=False, emoji=False).print(table)
