"""`mome bench` for whole models: train, score, decode, exchange, memory, update, inference, tables and bank."""

from pathlib import Path
from typing import Annotated, Any

import typer

from megatron_mome.settings.fields import SettingsError
from mome_launch.bench import benchmarks
from mome_launch.bench.benchmarks import DEFAULT_BANK_SIZES, DEFAULT_RECIPES, DEFAULT_SHARES, ROUTED_RECIPE
from mome_launch.cluster.failure import end_with_launcher
from mome_launch.commands.check import Ranks
from mome_launch.commands.options import Model, Plugins
from mome_launch.recipes.files import split_arguments
from mome_launch.reports.benchmarks import print_results
from mome_launch.reports.output import JsonFlag, report

Recipes = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE ...] [--section.key VALUE ...]",
        help=f"The first is the baseline; settings apply to all. By default {' and '.join(DEFAULT_RECIPES)}.",
    ),
]
OneRecipe = Annotated[
    list[str] | None, typer.Argument(metavar="[RECIPE] [--section.key VALUE ...]", help=f"By default {ROUTED_RECIPE}.")
]
Data = Annotated[Path | None, typer.Option(help="A prepared data set; by default this Python's own text.")]
Rounds = Annotated[int, typer.Option(min=1, help="Timed rounds, of which the median is reported.")]
Hidden = Annotated[bool, typer.Option(help="Also time each MoME with its memory injected into the hidden state.")]


def bench_train(
    arguments: Recipes = None,
    data: Data = None,
    rounds: Rounds = 5,
    hidden: Hidden = True,
    after: Annotated[int, typer.Option(min=0, help="Untimed steps first, so that rows have been idle.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Time training steps of several recipes on one device."""
    recipes, overrides = split_arguments(arguments or [])
    recipes = recipes or list(DEFAULT_RECIPES)
    result = benchmarks.bench_train(recipes, overrides, data=data, rounds=rounds, hidden=hidden, after=after)
    report(result, as_json, print_results)


def bench_score(arguments: Recipes = None, data: Data = None, rounds: Rounds = 5, as_json: JsonFlag = False) -> None:
    """Time the loss of whole sequences, without gradients, for several recipes."""
    recipes, overrides = split_arguments(arguments or [])
    result = benchmarks.bench_score(recipes or DEFAULT_RECIPES, overrides, data=data, rounds=rounds)
    report(result, as_json, print_results)


def bench_decode(
    arguments: Recipes = None, data: Data = None, rounds: Rounds = 5, hidden: Hidden = True, as_json: JsonFlag = False
) -> None:
    """Time decoding, one token at a time, for several recipes."""
    recipes, overrides = split_arguments(arguments or [])
    result = benchmarks.bench_decode(recipes or DEFAULT_RECIPES, overrides, data=data, rounds=rounds, hidden=hidden)
    report(result, as_json, print_results)


def bench_exchange(
    arguments: OneRecipe = None,
    nproc: Ranks = None,
    data: Data = None,
    rounds: Annotated[int, typer.Option(min=1, help="Steps to average over.")] = 20,
    as_json: JsonFlag = False,
) -> None:
    """Measure one table's traffic, memory and time: sharded by rows, by slots, and replicated."""
    end_with_launcher()
    recipe, overrides = _one_recipe(arguments or [])
    if nproc:
        _, dataset = benchmarks.check_exchange(recipe, overrides, data=data, ranks=nproc)
        from mome_launch.cluster.torchrun import launch_ranks

        options = ["--data", str(dataset.path), "--rounds", str(rounds)]
        raise typer.Exit(launch_ranks(["bench", "exchange", *(arguments or []), *options], nproc, as_json))
    report(benchmarks.bench_exchange(recipe, overrides, data=data, rounds=rounds), as_json, print_results)


def bench_memory(
    arguments: OneRecipe = None,
    data: Data = None,
    rounds: Rounds = 5,
    as_json: JsonFlag = False,
) -> None:
    """Time all that one MoME table adds to a training step, beside the authors' formulation with dense AdamW."""
    recipe, overrides = _one_recipe(arguments or [])
    report(benchmarks.bench_memory(recipe, overrides, data=data, rounds=rounds), as_json, print_results)


def bench_update(
    parameters: Annotated[int, typer.Option(min=1, help="Size of the table. Each takes 48 bytes here.")] = 2**27,
    row_width: Annotated[int, typer.Option(min=1, help="Parameters in a row.")] = 128,
    share: Annotated[
        list[float] | None,
        typer.Option(min=0, max=1, help="Of the rows that are read; may be repeated.", show_default="0.01, 0.1, 0.9"),
    ] = None,
    rounds: Rounds = 9,
    as_json: JsonFlag = False,
) -> None:
    """Time a table's update beside PyTorch's fused AdamW and SparseAdam."""
    shares = share or DEFAULT_SHARES
    result = benchmarks.bench_update(parameters=parameters, row_width=row_width, shares=shares, rounds=rounds)
    report(result, as_json, print_results)


def bench_inference(
    model: Model,
    core: Annotated[Path | None, typer.Option(metavar="BUNDLE", help="Also time CORE.")] = None,
    max_items: Annotated[int, typer.Option(min=1, help="Items of each CORE task.")] = 20,
    rounds: Rounds = 5,
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Time generation beside transformers on the same export, and CORE beside scoring item by item."""
    report(benchmarks.bench_inference(model, core=core, max_items=max_items, rounds=rounds), as_json, print_results)


def bench_tables(
    export: Annotated[str, typer.Argument(metavar="EXPORT", help="An export of a model with a memory.")],
    rounds: Rounds = 5,
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure decoding's speed and private memory with the tables on disk, on the host and on the device."""
    from mome_launch.bench.table_places import time_table_places

    report(time_table_places(export, rounds=rounds), as_json, print_results)


def bench_bank(
    model: Model,
    facts: Annotated[Path, typer.Option(metavar="BANK", help="The built facts that it was trained with.")],
    text: Annotated[str, typer.Option(metavar="SOURCE", help="Text to cut spans from; 30 MB fill the larger bank.")],
    entries: Annotated[
        list[int] | None,
        typer.Option(min=64, max=2**24 - 1, help="Entries in a bank; may be repeated.", show_default="2^16 and 2^20"),
    ] = None,
    rounds: Rounds = 5,
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Time reads and writes in full banks of several sizes."""
    result = benchmarks.bench_bank(model, facts, text, entries=entries or DEFAULT_BANK_SIZES, rounds=rounds)
    report(result, as_json, print_results)


def one_recipe_or_none(arguments: list[str]) -> tuple[str | None, dict[str, Any]]:
    recipes, overrides = split_arguments(arguments)
    if len(recipes) > 1:
        raise SettingsError(f"This benchmark takes one recipe; found {', '.join(recipes)}.")
    return recipes[0] if recipes else None, overrides


def _one_recipe(arguments: list[str]) -> tuple[str, dict[str, Any]]:
    recipe, overrides = one_recipe_or_none(arguments)
    return recipe or ROUTED_RECIPE, overrides
