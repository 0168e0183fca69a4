"""Arguments that several commands share."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from megatron_mome.model.table_options import TablePlace
from megatron_mome.settings.plugins import load_plugins
from mome_launch.recipes.files import split_arguments

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, one of its checkpoints, an export or a Hugging Face model.")
]
Device = Annotated[str, typer.Option(help="auto (a GPU if there is one), cpu or cuda.")]
Dtype = Annotated[str, typer.Option(help="auto (bf16 on a GPU, fp32 on a CPU), bf16 or fp32.")]
TextField = Annotated[str, typer.Option(help="The JSON field or Parquet or Arrow column that holds the text.")]
TablePlaceOption = Annotated[
    TablePlace, typer.Option(help="Hold the memory's tables on the device, in host memory, or an export's on disk.")
]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one self-contained page with pictures.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Let --html replace a file.")]

PLUGIN_HELP = "A Python file or module that defines parts of the model; may be repeated."


def _load_named_plugins(context: typer.Context, plugins: list[str] | None) -> list[str] | None:
    """Load the plug-ins before the command starts, unless its words are only being looked at."""
    if not context.resilient_parsing:
        load_plugins(plugins or ())
    return plugins


Plugins = Annotated[
    list[str] | None, typer.Option("--plugin", metavar="FILE_OR_MODULE", help=PLUGIN_HELP, callback=_load_named_plugins)
]


def split_sources(arguments: Sequence[str], recipe: str | None) -> tuple[list[str], dict[str, Any]]:
    """Separate the files of text among `arguments` from the `--section.key VALUE` pairs that change `recipe`."""
    sources = []
    settings = [recipe] if recipe else []
    words = iter(arguments)
    for word in words:
        if not word.startswith("--"):
            sources.append(word)
        elif "=" in word:
            settings.append(word)
        else:
            settings += [word, *islice(words, 1)]
    _, overrides = split_arguments(settings)
    return sources, overrides
