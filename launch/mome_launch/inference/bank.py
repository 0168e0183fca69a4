"""What each `mome bank` command does. Importing this module does not import torch."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_mome.bank.comparison import Comparison, Difference, replacements
from megatron_mome.bank.entries import Fact
from megatron_mome.bank.marks import values_by_key
from megatron_mome.settings.fields import SettingsError
from mome_data.errors import DataError
from mome_launch.inference.devices import backend_for

if TYPE_CHECKING:
    from megatron_mome.bank.editor import BankEditor, Change
    from mome_checkpoints.bank_store import StoredBank

Result = dict[str, Any]


def build_facts(
    files: Sequence[str | Path],
    out: str | Path,
    *,
    templates: Path | None = None,
    names: Sequence[Path] = (),
    tokenizer: str | None = None,
    entry_length: int | None = None,
    held_out: float = 0.1,
) -> Result:
    """Turn files of facts into a folder for bank.path. The result lists every record that was refused."""
    from megatron_mome.bank.building import BankInputs
    from mome_launch.run.bank_build import build_bank
    from mome_launch.run.data import locate_tokenizer

    inputs = BankInputs(
        files=[Path(file) for file in files],
        templates=templates,
        names=names,
        tokenizer=locate_tokenizer(tokenizer) if tokenizer else None,
        length=entry_length or 0,
        held_out=held_out,
    )
    return {"out": str(out), **asdict(build_bank(inputs, Path(out)))}


def list_entries(model: str | Path, subject: str | None = None, *, text: bool = False, limit: int = 0) -> Result:
    """List the facts of a model or a built bank, or with `text` its spans of training text. A `limit` of 0 is all."""
    entries = _entries(model, facts=not text, spans=text)
    if subject is not None:
        from megatron_mome.model.bank_spelling import name_key

        wanted = name_key(subject)
        entries = (entry for entry in entries if name_key(entry["subject"]) == wanted)
    return _first(list(entries), limit)


def search_entries(model: str | Path, words: Sequence[str], *, limit: int = 0) -> Result:
    """List the facts and spans of text that hold all of `words`, in any field, whatever their case and accents."""
    from megatron_mome.model.bank_spelling import without_accents

    wanted = without_accents(" ".join(words).casefold()).split()

    def has_all_words(entry: Result) -> bool:
        line = without_accents(entry_line(entry).casefold())
        return all(word in line for word in wanted)

    return _first(list(filter(has_all_words, _entries(model, facts=True, spans=True))), limit)


def entry_line(entry: Mapping[str, Any]) -> str:
    """Return a listed entry as one line. An entry without a relation is a span of text."""
    if not entry["relation"]:
        return repr(entry["subject"] + entry["value"])
    return f"{entry['subject']} | {entry['relation']} | {entry['value']}"


def ask(model: str | Path, subject: str, relation: str | None = None, *, device: str = "auto") -> Result:
    """Return the model's answers to a subject and a relation, or to a question, and what it read for the first."""
    backend = backend_for(device)
    from mome_launch.inference.bank_queries import ask_model

    return ask_model(str(model), backend, subject, relation)


def trace(model: str | Path, prompt: str, *, max_tokens: int = 16, device: str = "auto", dtype: str = "auto") -> Result:
    """Continue a prompt greedily, and return the entry that each layer read for each token."""
    backend = backend_for(device, dtype)
    from mome_launch.inference.bank_queries import trace_model

    return trace_model(str(model), backend, prompt, max_tokens)


def add_fact(model: str | Path, subject: str, relation: str, value: str, *, source: str = "mome bank add") -> Result:
    """Write a fact into a stored model, beside any other values of its subject and relation."""
    return _write(model, lambda editor: editor.add(Fact(subject, relation, value)), source)


def edit_fact(
    model: str | Path,
    subject: str,
    relation: str,
    value: str,
    *,
    old: str | None = None,
    source: str = "mome bank edit",
) -> Result:
    """Replace a fact's value in a stored model. `old` says which value, if there are several."""
    return _write(model, lambda editor: editor.edit(Fact(subject, relation, value), old), source)


def delete_entries(
    model: str | Path, subject: str = "", relation: str = "", value: str | None = None, *, entry_id: int | None = None
) -> Result:
    """Remove the facts of a subject and a relation, or only that with `value`; or else the one entry `entry_id`."""
    names_a_fact = bool(subject and relation)
    if names_a_fact == (entry_id is not None):
        raise SettingsError("Say what to delete: give a subject and a relation, or else --id.")

    def change(editor: "BankEditor") -> list["Change"]:
        return editor.delete(subject, relation, value) if entry_id is None else editor.clear(entry_id)

    return _write(model, change, "mome bank delete")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A large file makes millions of tuples and no cycle. Searching them for cycles takes a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def diff_facts(
    model: str | Path,
    files: Sequence[str | Path],
    *,
    names: Sequence[Path] = (),
    revert_edits: bool = False,
    delete_missing: bool = False,
) -> Result:
    """Return how files of facts differ from a bank, and which differences `apply_facts` would act on."""
    sources = _read_facts(files, names)
    from mome_checkpoints.bank_store import StoredBank
    from mome_checkpoints.open_model import open_model

    comparison = _compare(StoredBank(open_model(str(model))), sources, files)
    found = comparison.for_apply(revert_edits=revert_edits, delete_missing=delete_missing)
    return {group: _listed_differences(differences) for group, differences in found.items()}


@_collector_paused()
def apply_facts(
    model: str | Path,
    files: Sequence[str | Path],
    *,
    names: Sequence[Path] = (),
    revert_edits: bool = False,
    delete_missing: bool = False,
) -> Result:
    """Give a stored model's bank the facts of some files, in one write. The result also lists what was left alone."""
    sources = _read_facts(files, names)
    from mome_checkpoints.bank_writes import writable_bank

    with writable_bank(str(model)) as stored:
        comparison = _compare(stored, sources, files)
        found = comparison.for_apply(revert_edits=revert_edits, delete_missing=delete_missing)
        changes = stored.editor.replace(replacements(found.pop("take")))
        if changes:
            stored.commit(changes, sources, from_new_version=comparison.is_new_version)
    return _written(stored, changes) | {group: _listed_differences(differences) for group, differences in found.items()}


@_collector_paused()
def undo_write(model: str | Path) -> Result:
    """Take back a stored model's last write. Another call takes back the one before."""
    from mome_checkpoints.bank_writes import writable_bank

    with writable_bank(str(model)) as stored:
        changes = stored.undo()
    return _written(stored, changes)


def _read_facts(files: Sequence[str | Path], names: Sequence[Path]) -> dict[Fact, str]:
    """Return the source of each fact in some files or built folders. A line that cannot be read refuses them all."""
    from megatron_mome.bank.building import BankInputs, read_inputs
    from megatron_mome.bank.fact_set import FactSet

    sources: dict[Fact, str] = {}
    for path in (Path(file).expanduser() for file in files):
        if path.is_dir():
            built = FactSet.load(path)
            sources |= zip((entry.text(built.tokenizer) for entry in built.entries), built.sources, strict=True)
            continue
        read = read_inputs(BankInputs([path], names=names))
        problems = [f"{each['source']}: {each['reason']}" for each in read.report.refused]
        problems += [f"{place}: a field is empty" for fact, (place, _) in read.facts.items() if not all(fact)]
        if problems:
            raise DataError(f"{path} has lines that cannot be used ({len(problems):,}), such as {problems[0]}.")
        if not read.facts:
            raise DataError(f"{path} holds no fact.")
        sources |= {fact: source for fact, (_, source) in read.facts.items()}
    return sources


def _compare(stored: "StoredBank", facts: Iterable[Fact], files: Sequence[str | Path]) -> Comparison:
    in_bank = values_by_key(stored.editor.facts())
    return Comparison(in_bank, values_by_key(facts), stored.marks, file_name=Path(files[0]).name)


def _listed_differences(differences: Iterable[Difference]) -> list[Result]:
    return [
        {"subject": subject, "relation": relation, "bank": list(in_bank), "file": list(in_file)}
        for (subject, relation), in_bank, in_file in differences
    ]


def _write(model: str | Path, change: Callable[["BankEditor"], list["Change"]], source: str) -> Result:
    from mome_checkpoints.bank_writes import writable_bank

    with writable_bank(str(model)) as stored:
        changes = change(stored.editor)
        if changes:
            stored.commit(changes, source)
    return _written(stored, changes)


def _written(stored: "StoredBank", changes: Sequence["Change"]) -> Result:
    listed = [{"id": id_, "old": old and old._asdict(), "new": new and new._asdict()} for id_, old, new in changes]
    return {"changes": listed, "remaining_tokens": stored.editor.remaining_tokens(changes), "log": str(stored.log)}


def _entries(model: str | Path, *, facts: bool, spans: bool) -> Iterable[Result]:
    """Yield the entries of the kinds that are asked for, facts first."""
    from megatron_mome.bank.fact_set import MANIFEST, FactSet

    folder = Path(model).expanduser()
    if (folder / MANIFEST).exists():
        built = FactSet.load(folder)
        if facts:  # a built bank holds no spans of text
            for entry_id, (entry, source) in enumerate(zip(built.entries, built.sources, strict=True)):
                yield {"id": entry_id, **entry.text(built.tokenizer)._asdict(), "source": source}
        return
    from mome_checkpoints.bank_store import StoredBank
    from mome_checkpoints.open_model import open_model

    stored = StoredBank(open_model(str(model)))
    if facts:
        yield from (stored.described(entry_id, entry) for entry_id, entry in stored.editor.listing(facts=True))
    if spans:
        yield from (stored.described(entry_id, entry) for entry_id, entry in stored.editor.listing(facts=False))


def _first(entries: list[Result], limit: int) -> Result:
    return {"count": len(entries), "entries": entries[: limit or None]}
