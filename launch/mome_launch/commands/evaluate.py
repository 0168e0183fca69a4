"""`mome eval`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from mome_launch.cluster.failure import end_with_launcher, under_torchrun
from mome_launch.commands.check import Ranks
from mome_launch.commands.options import Device, Dtype, Model, Plugins, TablePlaceOption, TextField
from mome_launch.inference.evaluate import Scores, evaluate_model
from mome_launch.reports.output import JsonFlag, report
from mome_launch.reports.scores import print_scores


def evaluate(
    model: Model,
    bpb: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE", help="Score bits per byte on this text or prepared data set; may be repeated."),
    ] = None,
    core: Annotated[
        Path | None,
        typer.Option(metavar="BUNDLE", help="Score the CORE benchmark, from eval_bundle.zip or its folder."),
    ] = None,
    facts: Annotated[
        Path | None,
        typer.Option(
            metavar="BANK", help="Score questions on these facts: the built bank that the model was trained with."
        ),
    ] = None,
    sentences: Annotated[
        bool, typer.Option("--sentences", help="With --facts: score edits in plain sentences, for a pretrained model.")
    ] = False,
    search: Annotated[
        Literal["names", "cells", "exact"] | None,
        typer.Option(help="With --facts: use this in place of the model's bank.search."),
    ] = None,
    crowd: Annotated[
        bool, typer.Option("--crowd", help="With --facts: first fill the bank with facts of almost the same subjects.")
    ] = False,
    tasks: Annotated[str, typer.Option(help="CORE tasks, with commas between them.", show_default="all")] = "",
    max_items: Annotated[int, typer.Option(min=0, help="Most items of each task; 0 is all, and 500 for --facts.")] = 0,
    max_tokens: Annotated[int, typer.Option(min=0, help="Most tokens for --bpb; 0 is all.")] = 0,
    seq_len: Annotated[
        int | None, typer.Option(min=1, help="Tokens in a sequence.", show_default="the model's, up to 2048")
    ] = None,
    text_field: TextField = "text",
    nproc: Ranks = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    table_place: TablePlaceOption = "device",
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a model: bits per byte on any text, the CORE benchmark, and questions on facts."""
    end_with_launcher()
    scores = Scores(
        bpb=bpb or (),
        max_tokens=max_tokens,
        seq_len=seq_len,
        text_field=text_field,
        core=core,
        tasks=tasks.replace(",", " ").split(),
        max_items=max_items,
        facts=facts,
        sentences=sentences,
        search=search,
        crowd=crowd,
    )
    if nproc and not under_torchrun():
        scores.core_tasks()  # so that a wrong task is refused before the ranks start
        from mome_launch.cluster.torchrun import launch_ranks

        raise typer.Exit(launch_ranks(sys.argv[1:], nproc, as_json=False))
    report(evaluate_model(model, scores, device=device, dtype=dtype, table_place=table_place), as_json, print_scores)
