"""`mome bench link`."""

from contextlib import suppress
from fractions import Fraction
from typing import Annotated

import typer

from megatron_mome.settings.fields import SettingsError
from mome_launch.bench import benchmarks
from mome_launch.bench.namespace import in_private_network, require_private_network, run_in_private_network
from mome_launch.cluster.failure import end_with_launcher, under_torchrun
from mome_launch.commands.bench_model import Data, Rounds, one_recipe_or_none
from mome_launch.reports.benchmarks import print_links
from mome_launch.reports.output import JsonFlag, report

_DEFAULT_SHARE = "1/12"
_SHARE_RANGE = Fraction(1, 1000), Fraction(100)


def bench_link(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE] [--section.key VALUE ...]",
            help="By default small with 8 layers of width 256, and 64 sequences of 48 tokens in a step.",
        ),
    ] = None,
    nproc: Annotated[int, typer.Option(min=2, help="CPU ranks. Each should have a core of its own.")] = 2,
    share: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FRACTION",
            help="The link: sending the dense weights once takes this share of an unthrottled step. May be repeated.",
            show_default=_DEFAULT_SHARE,
        ),
    ] = None,
    data: Data = None,
    rounds: Rounds = 5,
    steps: Annotated[int, typer.Option(min=1, help="Steps that are timed together, on each link in each round.")] = 4,
    as_json: JsonFlag = False,
) -> None:
    """Time training steps of CPU ranks on a throttled link, in a private network, beside steps with no throttle."""
    end_with_launcher()
    recipe, overrides = one_recipe_or_none(arguments or [])
    shares = [_parse_share(text) for text in share or [_DEFAULT_SHARE]]
    if under_torchrun():
        result = benchmarks.bench_link(recipe, overrides, data=data, shares=shares, rounds=rounds, steps=steps)
        report(result, as_json, print_links)
        return

    # The command starts itself again in a private network, and there starts its ranks.
    options = [f"--nproc={nproc}", f"--rounds={rounds}", f"--steps={steps}", *(f"--share={each}" for each in shares)]
    command = ["bench", "link", *(arguments or []), *options]
    if in_private_network():
        from mome_launch.cluster.torchrun import launch_ranks

        raise typer.Exit(launch_ranks([*command, f"--data={data}"], nproc, as_json))
    require_private_network()
    _, dataset = benchmarks.check_link(recipe, overrides, data=data, ranks=nproc)
    raise typer.Exit(run_in_private_network([*command, f"--data={dataset.path}", *(["--json"] if as_json else [])]))


def _parse_share(text: str) -> float:
    least, most = _SHARE_RANGE
    with suppress(ValueError, ZeroDivisionError):
        if least <= Fraction(text) <= most:
            return float(Fraction(text))
    raise SettingsError(f"--share {text} is not a number from {least} to {most}; write it as 1/12 or 0.25.")
