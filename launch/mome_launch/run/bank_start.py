"""Decides what a stored bank holds when a run goes on from it: its logged writes, and what is new in bank.path."""

from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_mome.bank.building import BankInputs, read_inputs
from megatron_mome.bank.comparison import Comparison, Difference, Verdict, replacements
from megatron_mome.bank.entries import Fact
from megatron_mome.bank.fact_set import FactSet
from megatron_mome.bank.hook import BankUpdate, file_digest, file_name
from megatron_mome.bank.marks import Key, values_by_key
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings
from mome_checkpoints.bank_store import StoredBank
from mome_checkpoints.source import ModelSource
from mome_data.errors import DataError
from mome_launch.reports.sheets import visible

_NAMED = 5  # facts in a message


class BankStart(NamedTuple):
    """One rank works it out, and all make the same update."""

    update: BankUpdate
    notes: list[str]  # for the user


def plan_bank_start(settings: Settings, source: ModelSource, facts: FactSet | None, resumes: bool) -> BankStart:
    """Merge the run's facts into the bank of `source`. A resume or a branch takes no new fact, and refuses any."""
    stored = StoredBank(source)
    notes = []
    if stored.changed_ids:
        notes.append(f"entries brought up to date from {stored.log}: {len(stored.changed_ids):,}")
    if facts:
        notes += _merge(settings, stored, facts, resumes)
    ids = torch.tensor(sorted(stored.changed_ids), dtype=torch.int64)
    update = BankUpdate(ids=ids, rows=stored.editor.bank.entries[ids], sources=stored.sources, marks=stored.marks)
    return BankStart(update, [visible(note) for note in notes])


def _merge(settings: Settings, stored: StoredBank, facts: FactSet, resumes: bool) -> list[str]:
    """Write what the file has changed into `stored`, and return what the user should know."""
    path, marks = settings.bank.path, stored.marks
    sources = {entry.text(facts.tokenizer): source for entry, source in zip(facts.entries, facts.sources, strict=True)}
    in_bank = values_by_key(stored.editor.facts())
    comparison = Comparison(in_bank, values_by_key(sources), marks, file_name(settings))
    is_same_set = facts.fingerprint == stored.source.facts_fingerprint
    has_same_facts = file_digest(facts) == marks.file_digest
    if is_same_set or has_same_facts:
        comparison.mark_all_as_edits()
    else:
        _refuse_lost_changes(settings, in_bank, sources)

    verdicts: dict[Key, Verdict] = {}
    found: dict[Verdict, list[Difference]] = {"take": [], "edited": [], "conflict": [], "missing": []}
    for difference in comparison.differences:
        verdicts[difference.key] = comparison.verdict_of_training(difference)
        found[verdicts[difference.key]].append(difference)

    if found["conflict"]:
        edits = "edits" if marks.is_complete else "what may be edits"
        raise SettingsError(
            f"bank.path={path} would overwrite {edits} in {stored.source.name}: {_named(found['conflict'])}. "
            f"Make the file agree with the bank, or take the file's side with {_apply_command(settings, stored)}."
        )
    if resumes and found["take"]:
        raise SettingsError(
            f"bank.path={path} holds other facts than before: {_named(found['take'])}. "
            f"Take them in with {_apply_command(settings, stored)}, or change the file back."
        )
    if resumes and not is_same_set and (has_same_facts or not comparison.is_new_version):
        raise SettingsError(
            f"bank.path={path} holds other facts or wordings than {stored.source.name} was trained on. "
            "Change that back, or start a new run with run.init_from."
        )

    try:
        changes = stored.editor.replace(replacements(found["take"]))
    except DataError as error:
        raise SettingsError(f"bank.path={path} does not fit the bank of {stored.source.name}. {error}") from error
    stored.note_sources(changes, [sources[change.new] if change.new else "" for change in changes])
    comparison.note_training(verdicts, file_name(settings), file_digest(facts))

    meanings: dict[Verdict, str] = {
        "take": f"changes from {path}",
        "edited": f"edits that stand against {path}",
        "missing": f"facts that stay in the bank, though {path} lacks them",
    }
    # Only counts, since a job's output may be kept where a deleted fact should not be.
    return [f"{meaning}: {len(found[verdict]):,}" for verdict, meaning in meanings.items() if found[verdict]]


def _refuse_lost_changes(settings: Settings, in_bank: Container[Key], built: Container[Fact]) -> None:
    """Refuse a file whose new value for a fact was too long to be built, and would pass for that fact's removal."""
    path = Path(settings.bank.path).expanduser()
    if not path.is_file() or settings.bank.take_what_fits:
        return
    for fact, (place, _) in read_inputs(BankInputs([path])).facts.items():
        if fact not in built and fact[:2] in in_bank:
            raise SettingsError(
                f"{place}: {visible(str(fact))} cannot replace the fact in the bank. "
                f"It needs a value, and must fit an entry of {settings.bank.length} tokens."
            )


def _named(differences: Sequence[Difference]) -> str:
    others = len(differences) - _NAMED
    named = visible(", ".join(map(str, differences[:_NAMED])))
    return f"{named} and {others:,} more" if others > 0 else named


def _apply_command(settings: Settings, stored: StoredBank) -> str:
    return f"`mome bank apply {stored.source.name} {settings.bank.path}` (`diff` shows what it would do)"
