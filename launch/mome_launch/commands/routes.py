"""`mome routes`."""

from pathlib import Path
from typing import Annotated

import typer

from megatron_mome.settings.fields import SettingsError
from mome_launch.analysis.routes import EditName, edit_routes, text_usage, word_routes, word_senses
from mome_launch.commands.options import Device, Dtype, Html, Model, Overwrite, Plugins, TextField
from mome_launch.reports.output import JsonFlag, report
from mome_launch.reports.page import announce_page, check_free

routes = typer.Typer(
    help="See how a memory routes, and test it by intervention.", no_args_is_help=True, rich_markup_mode=None
)

Layers = Annotated[list[int] | None, typer.Option("--layer", help="Only this layer, from 0; may be repeated.")]
Heads = Annotated[list[int] | None, typer.Option("--head", help="Only this value head, from 0; may be repeated.")]
MaxTokens = Annotated[int, typer.Option(min=0, help="Most tokens of the text; 0 is all.")]
_SOURCE_HELP = "Text as for `mome prepare`, or a prepared data set"


@routes.command()
def show(
    model: Model,
    word: Annotated[
        str,
        typer.Argument(metavar="WORD", help="The word to look at, as the sentences spell it. Its last mention counts."),
    ],
    sentences: Annotated[
        list[str], typer.Argument(metavar="SENTENCE...", help="Sentences that hold the word, each in quotes.")
    ],
    html: Html = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    dtype: Dtype = "auto",
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the slots, weights and gates of a word in your sentences, by layer and head."""
    check_free(html, overwrite)
    result = word_routes(model, word, sentences, device=device, dtype=dtype)
    if html:
        from mome_launch.reports.route_pictures import write_routes_page

        write_routes_page(html, result)
    from mome_launch.reports.route_sheets import print_routes

    report(result, as_json, print_routes)
    announce_page(html)


@routes.command()
def usage(
    model: Model,
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help=f"{_SOURCE_HELP}.")],
    word: Annotated[str | None, typer.Option(help="Also list the contexts that most prefer each of its slots.")] = None,
    contexts: Annotated[int, typer.Option(min=1, help="Contexts for each slot.")] = 3,
    layers: Layers = None,
    heads: Heads = None,
    max_tokens: MaxTokens = 0,
    text_field: TextField = "text",
    device: Device = "auto",
    dtype: Dtype = "auto",
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure the effective slot count, dead slots and gate strength on any text."""
    result = text_usage(
        model,
        sources,
        word=word,
        contexts=contexts,
        layers=layers or (),
        heads=heads or (),
        max_tokens=max_tokens,
        text_field=text_field,
        device=device,
        dtype=dtype,
    )
    from mome_launch.reports.route_sheets import print_usage

    report(result, as_json, print_usage)


@routes.command()
def wic(
    model: Model,
    folder: Annotated[Path, typer.Argument(metavar="WIC", help="The WiC data set: its train, dev and test folders.")],
    candidates: Annotated[
        int,
        typer.Option(
            min=1, help="Sites (a layer's head) that are chosen on WiC's train split, and tested on the rest."
        ),
    ] = 5,
    resamples: Annotated[int, typer.Option(min=100, help="Bootstrap draws for each interval and test.")] = 2000,
    seed: Annotated[int, typer.Option(min=0, help="Seed of those draws.")] = 0,
    html: Html = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    dtype: Dtype = "auto",
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Test whether routes follow word senses, by the paper's analysis and on held-out pairs."""
    check_free(html, overwrite)
    result = word_senses(
        model, folder, candidates=candidates, resamples=resamples, seed=seed, device=device, dtype=dtype
    )
    if html:
        from mome_launch.reports.route_pictures import write_senses_page

        write_senses_page(html, result)
    from mome_launch.reports.route_sheets import print_senses

    report(result, as_json, print_senses)
    announce_page(html)


@routes.command()
def intervene(
    model: Model,
    word: Annotated[
        str | None,
        typer.Argument(metavar="[WORD]", help="The word whose route is edited; without one, every token's is."),
    ] = None,
    sentences: Annotated[
        list[str] | None, typer.Argument(metavar="[SENTENCE...]", help="Sentences that hold the word, each in quotes.")
    ] = None,
    knock_out: Annotated[
        int | None, typer.Option(metavar="SLOT", help="Forbid this slot; the next best takes its place.")
    ] = None,
    force: Annotated[int | None, typer.Option(metavar="SLOT", help="Read only this slot.")] = None,
    swap: Annotated[bool, typer.Option("--swap", help="Exchange the word's routes in two sentences.")] = False,
    freeze: Annotated[
        bool,
        typer.Option(
            "--freeze", help="Give each token its mean router logits over --text, or else over the sentences."
        ),
    ] = False,
    close_gate: Annotated[
        bool, typer.Option("--close-gate", help="Set the gate to 0, so that the memory adds nothing.")
    ] = False,
    text: Annotated[list[str] | None, typer.Option(metavar="SOURCE", help=f"{_SOURCE_HELP}; may be repeated.")] = None,
    layers: Layers = None,
    heads: Heads = None,
    top: Annotated[int, typer.Option(min=1, help="Predictions to list.")] = 5,
    max_tokens: MaxTokens = 0,
    text_field: TextField = "text",
    device: Device = "auto",
    dtype: Dtype = "auto",
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Edit routes, and see how the loss and the top predictions change. The model's files stay as they are."""
    is_asked: dict[EditName, bool] = {
        "knock_out": knock_out is not None,
        "force": force is not None,
        "swap": swap,
        "freeze": freeze,
        "close_gate": close_gate,
    }
    edits = [edit for edit in is_asked if is_asked[edit]]
    if len(edits) != 1:
        raise SettingsError("Name one edit: --knock-out SLOT, --force SLOT, --swap, --freeze or --close-gate.")
    result = edit_routes(
        model,
        edits[0],
        word,
        sentences or (),
        slot=force if knock_out is None else knock_out,
        text=text or (),
        layers=layers or (),
        heads=heads or (),
        top=top,
        max_tokens=max_tokens,
        text_field=text_field,
        device=device,
        dtype=dtype,
    )
    from mome_launch.reports.route_sheets import print_effects

    report(result, as_json, print_effects)
