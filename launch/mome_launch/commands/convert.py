"""`mome export` and `mome import`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from megatron_mome.model.table_options import TableDtype
from mome_launch.commands.options import Model, Plugins
from mome_launch.inference.convert import DEFAULT_SHARD_MB, StoredType, export_folder, import_run
from mome_launch.reports.output import JsonFlag, report


def export(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    dtype: Annotated[StoredType, typer.Option(help="The type of the stored weights.")] = "fp32",
    table_dtype: Annotated[
        TableDtype | None, typer.Option(help="Quantise the memory's tables.", show_default="as --dtype")
    ] = None,
    shard_mb: Annotated[
        int, typer.Option(min=1, help="Most megabytes in a file, unless one tensor has more.")
    ] = DEFAULT_SHARD_MB,
    with_text: Annotated[
        bool, typer.Option("--with-text", help="Keep a bank's verbatim spans of training text.")
    ] = False,
    license: Annotated[
        str | None, typer.Option(metavar="ID", help="The licence on the model card, such as apache-2.0.")
    ] = None,
    base_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The base model on the card, if it was not fetched from the Hub.")
    ] = None,
    transformers_serve: Annotated[
        bool, typer.Option("--transformers-serve", help="Write a config that `transformers serve` can load.")
    ] = False,
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a model as a folder that Hugging Face transformers loads by itself."""
    result = export_folder(
        model,
        out,
        dtype=dtype,
        table_dtype=table_dtype,
        shard_mb=shard_mb,
        with_text=with_text,
        license=license,
        base_model=base_model,
        transformers_serve=transformers_serve,
    )
    report(result, as_json, partial(_print, advice=f"{out / 'README.md'} shows how to load it."))


def import_(
    source: Annotated[
        str, typer.Argument(help="An export, a Llama or Qwen3 model by folder or name, or the authors' checkpoint.")
    ],
    out: Annotated[Path, typer.Option(metavar="RUN", help="A new or empty folder.")],
    tokenizer: Annotated[str | None, typer.Option(help="For the authors' checkpoint: its tokenizer.pkl.")] = None,
    groups: Annotated[Path | None, typer.Option(help="For the authors' grouped models: the map of rows.")] = None,
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Turn a model from elsewhere into a run that every command reads. None of its code is run."""
    result = import_run(source, out, tokenizer=tokenizer, groups=groups)
    report(result, as_json, partial(_print, advice=f"Try: mome generate {shlex.quote(str(out))} The"))


def _print(result: dict[str, Any], advice: str) -> None:
    print(f"Wrote {result['out']} from {result['source']}: {result['bytes'] / 1e6:,.1f} MB")
    print(f"{result['parameters']:,} parameters: {result['model']}")
    print(advice)
