"""`mome bank`."""

from pathlib import Path
from typing import Annotated

import typer

from megatron_mome.settings.bank import LONGEST_ENTRY
from mome_launch.commands.options import Device, Dtype, Model, Plugins
from mome_launch.inference import bank as banks
from mome_launch.reports.bank import (
    print_answer,
    print_applied,
    print_built,
    print_changes,
    print_diff,
    print_entries,
    print_trace,
)
from mome_launch.reports.output import JsonFlag, report

bank = typer.Typer(help="Build, read, trace and edit ExplicitLM's facts.", no_args_is_help=True, rich_markup_mode=None)
# A value such as -40 is no option.
_WITH_TEXT = {"ignore_unknown_options": True}
_SHOWN_ENTRIES = 50

ModelOrFacts = Annotated[str, typer.Argument(metavar="MODEL", help="A run, a checkpoint, an export or a built bank.")]
Limit = Annotated[
    int | None, typer.Option(min=0, help="Most entries; 0 is all.", show_default=f"{_SHOWN_ENTRIES}; all with --json")
]
Subject = Annotated[str, typer.Argument(help="What the fact is about, such as France.")]
Relation = Annotated[str, typer.Argument(help="Such as capital.")]
Value = Annotated[str, typer.Argument(help="Such as Paris.")]
Source = Annotated[str, typer.Option(help="Where the fact comes from. It is kept with it, and logged.")]
Names = Annotated[list[Path] | None, typer.Option(help="Ids and the names that replace them; may be repeated.")]
FactFiles = Annotated[list[Path], typer.Argument(help="Files of facts, as for `build`, or a folder from it.")]
RevertEdits = Annotated[bool, typer.Option("--revert-edits", help="Also take the file's side where you have edited.")]
DeleteMissing = Annotated[bool, typer.Option("--delete-missing", help="Delete the facts that even a short file lacks.")]


@bank.command()
def build(
    files: Annotated[
        list[Path], typer.Argument(help="CSV, TSV or JSONL files with a subject, a relation and a value.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder, for bank.path.")],
    templates: Annotated[
        Path | None, typer.Option(help="Wordings: a relation or *, and text with [X] and [Y].")
    ] = None,
    names: Names = None,
    tokenizer: Annotated[str | None, typer.Option(help="As for `mome prepare`. By default one is trained.")] = None,
    entry_length: Annotated[
        int | None,
        typer.Option(min=12, max=LONGEST_ENTRY, help="Token ids in an entry; by default it follows from the facts."),
    ] = None,
    held_out: Annotated[float, typer.Option(min=0, max=0.9, help="Share of subjects kept for testing.")] = 0.1,
    as_json: JsonFlag = False,
) -> None:
    """Turn files of facts into a bank to train with. Every fact that it refuses is listed."""
    result = banks.build_facts(
        files,
        out,
        templates=templates,
        names=names or (),
        tokenizer=tokenizer,
        entry_length=entry_length,
        held_out=held_out,
    )
    report(result, as_json, print_built)


@bank.command()
def show(
    model: ModelOrFacts,
    subject: Annotated[str | None, typer.Argument(help="Only the facts of this subject.")] = None,
    text: Annotated[bool, typer.Option("--text", help="The spans of training text, in place of the facts.")] = False,
    limit: Limit = None,
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """List a bank's entries with their sources."""
    report(banks.list_entries(model, subject, text=text, limit=_limit(limit, as_json)), as_json, print_entries)


@bank.command()
def search(
    model: ModelOrFacts,
    words: Annotated[list[str], typer.Argument(help="All must occur, in any case and any field.")],
    limit: Limit = None,
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the facts and spans of text that hold some words."""
    report(banks.search_entries(model, words, limit=_limit(limit, as_json)), as_json, print_entries)


@bank.command(context_settings=_WITH_TEXT)
def ask(
    model: Model,
    subject: Annotated[str, typer.Argument(help="Or a whole question, such as 'What is the capital of France?'.")],
    relation: Annotated[str | None, typer.Argument(help="Such as capital. A whole question needs none.")] = None,
    device: Device = "auto",
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the model's answer, and the entry that it read for it."""
    report(banks.ask(model, subject, relation, device=device), as_json, print_answer)


@bank.command()
def trace(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="Any text, or a question such as 'France | capital ='.")],
    max_tokens: Annotated[int, typer.Option(min=1, help="Most tokens to add.")] = 16,
    device: Device = "auto",
    dtype: Dtype = "auto",
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Continue a prompt greedily, and show which entry each layer read for each token."""
    report(banks.trace(model, prompt, max_tokens=max_tokens, device=device, dtype=dtype), as_json, print_trace)


@bank.command(context_settings=_WITH_TEXT)
def add(
    model: Model,
    subject: Subject,
    relation: Relation,
    value: Value,
    source: Source = "mome bank add",
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a fact, beside any other values of its subject and relation."""
    report(banks.add_fact(model, subject, relation, value, source=source), as_json, print_changes)


@bank.command(context_settings=_WITH_TEXT)
def edit(
    model: Model,
    subject: Subject,
    relation: Relation,
    value: Value,
    old: Annotated[str | None, typer.Option(help="The value to replace, if there are several.")] = None,
    source: Source = "mome bank edit",
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Replace a fact's value."""
    report(banks.edit_fact(model, subject, relation, value, old=old, source=source), as_json, print_changes)


@bank.command(context_settings=_WITH_TEXT)
def delete(
    model: Model,
    subject: Subject = "",
    relation: Relation = "",
    value: Annotated[str | None, typer.Argument(help="Only this value; by default all.")] = None,
    entry_id: Annotated[int | None, typer.Option("--id", help="In place of those: any one entry.")] = None,
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Remove a fact, or a span of training text."""
    report(banks.delete_entries(model, subject, relation, value, entry_id=entry_id), as_json, print_changes)


@bank.command()
def diff(
    model: Model,
    files: FactFiles,
    names: Names = None,
    revert_edits: RevertEdits = False,
    delete_missing: DeleteMissing = False,
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Show how a file of facts differs from the bank, and what `apply` would do."""
    result = banks.diff_facts(model, files, names=names or (), revert_edits=revert_edits, delete_missing=delete_missing)
    report(result, as_json, print_diff)


@bank.command()
def apply(
    model: Model,
    files: FactFiles,
    names: Names = None,
    revert_edits: RevertEdits = False,
    delete_missing: DeleteMissing = False,
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Make the changes that `diff` shows, all or none."""
    result = banks.apply_facts(
        model, files, names=names or (), revert_edits=revert_edits, delete_missing=delete_missing
    )
    report(result, as_json, print_applied)


@bank.command()
def undo(model: Model, plugins: Plugins = None, as_json: JsonFlag = False) -> None:
    """Take back the last add, edit, delete or apply. Run it again for the one before."""
    report(banks.undo_write(model), as_json, print_changes)


def _limit(given: int | None, as_json: bool) -> int:
    if given is not None:
        return given
    return 0 if as_json else _SHOWN_ENTRIES
