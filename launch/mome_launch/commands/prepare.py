"""`mome prepare`: text to a data set."""

from pathlib import Path
from typing import Annotated

import typer

from megatron_mome.settings.fields import SettingsError
from mome_launch.commands.options import TextField, split_sources
from mome_launch.reports.output import JsonFlag, report
from mome_launch.reports.prepare import print_prepared
from mome_launch.run.prepare import prepare_data


def prepare(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE... [--section.key VALUE ...]",
            help="Files, folders, globs or addresses (hf://, s3://, https://) of .txt, .jsonl, .json (also .gz, .zst), "
            ".parquet or .arrow; or climbmix or fineweb-edu. Settings change the recipe of --for.",
        ),
    ] = None,
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the data set.")],
    recipe: Annotated[
        str | None,
        typer.Option(
            "--for",
            metavar="RECIPE",
            help="Build what this recipe trains on. If it names a corpus, SOURCE may be your copy of its files.",
        ),
    ] = None,
    val: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SOURCE",
            help="Validation text; may be repeated. By default a folder's validation files, or a held-out share.",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_PATH",
            help="A tokenizer.json or .pkl, a folder that holds one, a run, or a Hugging Face name. "
            "By default one is trained.",
        ),
    ] = None,
    vocab_size: Annotated[
        int | None, typer.Option(help="Size of the tokenizer to train.", show_default="32768")
    ] = None,
    seq_len: Annotated[int, typer.Option(help="Tokens in a training sequence.")] = 2048,
    max_tokens: Annotated[
        float | None, typer.Option(metavar="N", help="Stop once the training sequences hold N tokens, such as 100e9.")
    ] = None,
    compress: Annotated[bool, typer.Option("--compress", help="Store the shards with zstd.")] = False,
    drop_unencodable: Annotated[
        bool, typer.Option("--drop-unencodable", help="Leave out and count documents that cannot be encoded unchanged.")
    ] = False,
    parts: Annotated[int | None, typer.Option(metavar="N", help="Divide the files among N jobs.")] = None,
    part: Annotated[int | None, typer.Option(metavar="I", help="Do the job I of --parts, counted from 0.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Join the finished --parts into one data set.")] = False,
    workers: Annotated[int | None, typer.Option(help="Threads that encode.", show_default="all cores")] = None,
    text_field: TextField = "text",
    as_json: JsonFlag = False,
) -> None:
    """Tokenize text and pack it into shards for training. Run it again to go on after an interruption."""
    _refuse_stray_options(arguments or [], recipe)
    sources, overrides = split_sources(arguments or [], recipe)
    # Without a recipe only --plugin is left, and parsing it has loaded it.
    result = prepare_data(
        sources,
        out,
        recipe=recipe,
        overrides=overrides if recipe else None,
        val=val or (),
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        seq_len=seq_len,
        max_tokens=max_tokens,
        compress=compress,
        drop_unencodable=drop_unencodable,
        parts=parts,
        part=part,
        merge=merge,
        workers=workers,
        text_field=text_field,
    )
    report(result, as_json, print_prepared)


def _refuse_stray_options(arguments: list[str], recipe: str | None) -> None:
    options = [word.partition("=")[0] for word in arguments if word.startswith("--")]
    for option in options:
        if "." not in option and option != "--plugin":
            raise SettingsError(f"{option} is not an option. `mome prepare --help` lists them.")
        if "." in option and not recipe:
            raise SettingsError(f"{option} changes a recipe, so it needs --for RECIPE.")
