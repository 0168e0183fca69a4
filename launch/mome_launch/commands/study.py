"""`mome study`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from mome_launch.analysis.compare import STUDY_PAGE, run_study
from mome_launch.analysis.study_arms import EVERY_OPTIONAL_ARM, OPTIONAL_ARMS
from mome_launch.cluster.preemption import PREEMPTED, listen_for_stop
from mome_launch.commands.options import TextField, split_sources
from mome_launch.reports.comparison import print_comparison
from mome_launch.reports.output import JsonFlag, report


def study(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE... [--section.key VALUE ...]",
            help="Text as for `mome prepare`, or else --data.path; and settings to change in every run.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the data, the runs and study.html.")] = Path(
        "runs/study"
    ),
    val: Annotated[
        list[str] | None, typer.Option(metavar="SOURCE", help="Validation text. By default a small share is held out.")
    ] = None,
    recipe: Annotated[
        str, typer.Option(help="The recipe of each run.", show_default="study, or study_gpu on a GPU")
    ] = "",
    arm: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"Add one of {', '.join(OPTIONAL_ARMS)} or {EVERY_OPTIONAL_ARM}, and search for table rates first.",
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each model, with seeds counted up from run.seed.")] = 3,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Runs at a time.", show_default="one for each core up to 4; 1 on a GPU")
    ] = None,
    vocab_size: Annotated[int, typer.Option(help="Size of the tokenizer to train.")] = 4096,
    seq_len: Annotated[int, typer.Option(help="Tokens in a training sequence.")] = 128,
    text_field: TextField = "text",
    as_json: JsonFlag = False,
) -> None:
    """Train and compare no memory, Value Embedding, MoME and a token-conditioned router. Run it again to resume."""
    sources, overrides = split_sources(arguments, recipe)
    result = run_study(
        sources,
        out,
        val=val or (),
        recipe=recipe,
        overrides=overrides,
        arms=arm or (),
        seeds=seeds,
        jobs=jobs,
        vocab_size=vocab_size,
        seq_len=seq_len,
        text_field=text_field,
        listen=listen_for_stop,
    )
    if result is None:
        print("Saved and stopped. The same command goes on.", file=sys.stderr)
        raise typer.Exit(PREEMPTED)
    report(result, as_json, print_comparison)
    print(f"The curves are in {out / STUDY_PAGE}.", file=sys.stderr)
