"""The bank of a run or an export, opened by itself, with every logged write in it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from megatron_mome.bank.editor import BankEditor, Change
from megatron_mome.bank.entries import Entry
from megatron_mome.bank.hook import packed_marks, unpacked_marks
from megatron_mome.bank.keeper import ENTRIES, ORIGINS, SOURCES, packed_sources, unpacked_sources
from megatron_mome.bank.marks import EDITABLE_MODES, MARKS, Key, Mark, Marks, digest, values_by_key
from megatron_mome.model.bank import Bank, is_fact
from megatron_mome.parallel.shard import Shard
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats.conventions import read_json
from mome_checkpoints.formats.hub_format import HubSource
from mome_checkpoints.source import CheckpointSource, ModelSource
from mome_checkpoints.store.bank_log import LOG, LoggedChange, Write, leading_to, log_of_checkpoint, read_writes
from mome_checkpoints.store.shards import load_shards, read_whole
from mome_data.mixture import ROWS_PER_SOURCE
from mome_data.pretrained import CONFIG

# In an export, these two are metadata of the file that holds the entries, so that one rename replaces all three.
EXPORTED_MARKS, EXPORTED_LAST_WRITE = "bank_marks", "bank_last_write"
EXPORTED_FILE_DIGEST = "facts_digest"  # in config.json


def has_bank(source: ModelSource) -> bool:
    return source.config.bank in EDITABLE_MODES


def log_path(source: ModelSource) -> Path:
    """Return where a bank's log is. An export's lies beside its folder, which must hold no old fact."""
    if isinstance(source, HubSource):
        folder = source.folder.resolve()
        return folder.with_name(f"{folder.name}.{LOG}")
    return log_of_checkpoint(Path(source.name))


class StoredBank:
    """A copy of a stored bank. `mome_checkpoints.bank_writes` stores what is changed in it."""

    def __init__(self, source: ModelSource) -> None:
        if not has_bank(source):
            raise CheckpointError(
                f"{source.name} has no bank. Train one with bank.mode=content, as explicitlm_demo does."
            )
        self.source, self.log = source, log_path(source)
        self.editor = BankEditor(Bank(source.config), source.tokenizer())
        self.changed_ids: set[int] = set()  # of the entries that differ from the stored ones
        # An export has neither sources nor origins: a source may be a path or an address.
        self.sources: dict[str, str] = {}
        self._origins = torch.full((self.editor.bank.capacity,), -1)

        entries = {ENTRIES: Shard.whole(self.editor.bank.entries)}
        if not isinstance(source, CheckpointSource):
            source.fill(entries)
            return
        load_shards(source.checkpoint, entries)
        if notes := read_whole(source.checkpoint, [SOURCES, ORIGINS]):
            self.sources, self._origins = unpacked_sources(notes[SOURCES]), notes[ORIGINS]
        for write in source.checkpoint.later_writes:
            self._repeat(write)

    def described(self, entry_id: int, entry: Entry) -> dict[str, Any]:
        return {"id": entry_id, **entry.text(self.editor.tokenizer)._asdict(), "source": self._source_of(entry_id)}

    def note_sources(self, changes: Sequence[Change], sources: Sequence[str]) -> None:
        """Note where the facts that `editor` has written come from."""
        for change, source in zip(changes, sources, strict=True):
            self.sources.pop(str(change.id), None)
            if change.new and source:
                self.sources[str(change.id)] = source
        ids = [change.id for change in changes]
        self._origins[ids] = -1
        self.changed_ids.update(ids)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the bank as a checkpoint holds it."""
        return {
            ENTRIES: self.editor.bank.entries,
            ORIGINS: self._origins,
            SOURCES: packed_sources(self.sources),
            MARKS: packed_marks(self.marks),
        }

    @cached_property
    def writes(self) -> list[Write]:
        """The writes that this bank has had, oldest first."""
        logged = read_writes(self.log)
        if isinstance(self.source, CheckpointSource):
            return logged
        last_before_version_6 = next((write.id for write in reversed(logged) if not write.has_marks), "")
        return leading_to(self._exported.get(EXPORTED_LAST_WRITE, last_before_version_6), logged)

    @cached_property
    def last_write(self) -> str:
        """The id of the newest write that the bank has."""
        if isinstance(self.source, CheckpointSource):
            return self.source.checkpoint.last_write
        return self.writes[-1].id if self.writes else ""

    @cached_property
    def marks(self) -> Marks:
        """The stored marks, and those that only the log has."""
        if isinstance(self.source, CheckpointSource):
            stored = read_whole(self.source.checkpoint, [MARKS])
            marks = unpacked_marks(stored[MARKS]) if stored else self._missing_marks()
            writes = list(self.source.checkpoint.later_writes)
        else:
            exported = self._exported.get(EXPORTED_MARKS)
            marks = Marks.from_json(exported) if exported else self._missing_marks()
            writes = self.writes
        self._mark_unmarked([change for write in writes if not write.has_marks for change in write.changes], marks)
        for write in writes:
            for change in write.changes if write.has_marks else []:
                if key := changed_key(change):
                    marks.put(key, change.mark)
        return marks

    @cached_property
    def _exported(self) -> dict[str, str]:
        if not isinstance(self.source, HubSource):
            return {}
        with safe_open(self.source.tensors[self.source.key_of(ENTRIES)].path, framework="pt") as file:
            return file.metadata() or {}

    def _missing_marks(self) -> Marks:
        """Stand in for marks that were not stored. They are complete only if the run's log has all of the edits."""
        has_never_had_facts = not self.source.facts_fingerprint and not is_fact(self.editor.bank.entries).any()
        if not isinstance(self.source, CheckpointSource):
            # transformers keeps config.json when it saves a model again, and drops the metadata of the weights.
            stated = read_json(self.source.folder / CONFIG) if isinstance(self.source, HubSource) else {}
            return Marks(is_complete=has_never_had_facts, file_digest=stated.get(EXPORTED_FILE_DIGEST, ""))
        checkpoint = self.source.checkpoint
        settings = checkpoint.settings()
        is_inherited = settings["run.init_from"] or settings["run.branch_from"]
        is_its_own = bool(checkpoint.provenance.data_fingerprint) and not is_inherited
        return Marks(is_complete=is_its_own or has_never_had_facts, file_name=Path(settings["bank.path"]).name)

    def _mark_unmarked(self, changes: Sequence[LoggedChange], marks: Marks) -> None:
        """Mark the keys of a log from before checkpoint 6, by going back through it to the values that they had."""
        changed = {key: None for change in changes if (key := changed_key(change))}
        values: dict[Key, set[str]] = defaultdict(set)
        for key, held in values_by_key(self.editor.facts({subject for subject, _ in changed})).items():
            values[key].update(held)
        for change in reversed(changes):
            if change.new:
                values[change.new[:2]].discard(change.new.value)
            if change.old:
                values[change.old[:2]].add(change.old.value)
        for key in changed:
            marks.put(key, Mark(digest(values[key])))

    def _repeat(self, write: Write) -> None:
        """Make a logged write. Facts are found by their text, since their ids may differ between checkpoints."""
        pairs = []
        for change in write.changes:
            is_span = change.old is not None and not change.old.relation
            if is_span and self.editor.text(change.id) == change.old:
                self.note_sources(self.editor.clear(change.id), [""])
            pairs.append((None if is_span else change.old, change.new))
        sources = {change.new: change.source for change in write.changes}
        changes = self.editor.replace(pairs, {change.new: change.id for change in write.changes if change.new})
        self.note_sources(changes, [sources.get(change.new, "") for change in changes])

    def _source_of(self, entry_id: int) -> str | None:
        if (origin := int(self._origins[entry_id])) >= 0:
            row, place = divmod(origin, self.source.config.context)
            data_set, row = divmod(row, ROWS_PER_SOURCE)
            return f"training sequence {row}{f' of data set {data_set + 1}' if data_set else ''}, token {place}"
        return self.sources.get(str(entry_id))


def changed_key(change: Change | LoggedChange) -> Key | None:
    """Return the subject and relation that a change is about, or None if it only removed a span of text."""
    fact = change.new or change.old
    return fact[:2] if fact and fact.relation else None


def export_metadata(source: ModelSource) -> dict[str, str]:
    """Return what a new export keeps beside the entries of a model's bank."""
    if not has_bank(source):
        return {}
    return {EXPORTED_MARKS: StoredBank(source).marks.for_export().to_json(), EXPORTED_LAST_WRITE: ""}


def export_config(source: ModelSource) -> dict[str, str]:
    """Return the fields of a new export's config.json by which it knows the file that it was trained with."""
    digests = {EXPORTED_FILE_DIGEST: StoredBank(source).marks.file_digest} if has_bank(source) else {}
    return {"facts_fingerprint": source.facts_fingerprint, **digests}


def imported_tensors(source: ModelSource) -> dict[str, Shard]:
    """Return what an imported run keeps beside the entries of a model's bank."""
    return {MARKS: Shard.whole(packed_marks(StoredBank(source).marks))} if has_bank(source) else {}
