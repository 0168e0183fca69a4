"""Writes to the bank of a run or an export. A write is logged first, and happens whole or not at all."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from safetensors.torch import load_file, save

from megatron_mome.bank.editor import Change
from megatron_mome.bank.entries import Fact
from megatron_mome.bank.keeper import ENTRIES
from megatron_mome.bank.marks import Key, Mark, values_by_key
from mome_checkpoints.bank_store import EXPORTED_LAST_WRITE, EXPORTED_MARKS, StoredBank, changed_key, log_path
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats.hub_format import HubSource
from mome_checkpoints.open_model import open_model
from mome_checkpoints.source import CheckpointSource
from mome_checkpoints.store.bank_log import LoggedChange, Write, logging_write
from mome_checkpoints.store.lock import RunLock
from mome_checkpoints.store.run_folder import RunFolder
from mome_checkpoints.store.shards import replace_tensors
from mome_data.files import atomic_file


class WritableBank(StoredBank):
    """Takes one write: change it through `editor` and call `commit`, or call `undo`."""

    def commit(
        self, changes: Sequence[Change], source: str | Mapping[Fact, str], from_new_version: bool = False
    ) -> None:
        """Store what `editor` has changed. `source` is one for all, or gives each fact's place in a file.

        What comes from a new version of the training file gives way to the next version. Other writes do not.
        """
        if isinstance(source, str):
            sources = [source] * len(changes)
        else:
            sources = [source[change.new] if change.new else "mome bank apply" for change in changes]
        self._store(changes, sources, self._marks_after(changes, from_new_version))

    def undo(self) -> list[Change]:
        """Take back the newest write of facts that still stands. A span of text that was removed stays removed."""
        undone = {write.undoes for write in self.writes}
        standing = [write for write in self.writes if not write.undoes and write.id not in undone]
        write = next((each for each in reversed(standing) if any(map(changed_key, each.changes))), None)
        if write is None:
            raise CheckpointError(f"{self.log} has no write of a fact that is left to undo.")
        pairs = [(change.new, change.old if change.old and change.old.relation else None) for change in write.changes]
        changes = self.editor.replace(pairs, {change.old: change.id for change in write.changes if change.old})
        if not changes:
            raise CheckpointError(f"The last write in {self.log} is not in {self.source.name}, so it was not undone.")

        marks = self._marks_after(changes, from_new_version=False)
        for change in write.changes:
            key = changed_key(change)
            # A mark that training has changed since says what the file holds now, and must stay.
            if key and write.has_marks and self.marks.of(key) == change.mark:
                marks[key] = change.old_mark
        old_sources = {change.old: change.old_source for change in write.changes}
        self._store(changes, [old_sources.get(change.new, "") for change in changes], marks, undoes=write.id)
        return changes

    def _marks_after(self, changes: Sequence[Change], from_new_version: bool) -> dict[Key, Mark | None]:
        """Return the mark that each changed key is to get."""
        keys = {key for change in changes if (key := changed_key(change))}
        after = values_by_key(self.editor.facts({subject for subject, _ in keys}))
        removed = values_by_key(change.old for change in changes if change.old)
        added = values_by_key(change.new for change in changes if change.new)
        marks = {}
        for key in keys:
            before = set(after.get(key, ())).difference(added.get(key, ())).union(removed.get(key, ()))
            marks[key] = self.marks.after_write(key, tuple(before), after.get(key, ()), from_new_version)
        return marks

    def _store(
        self, changes: Sequence[Change], sources: Sequence[str], marks: Mapping[Key, Mark | None], undoes: str = ""
    ) -> None:
        logged = []
        for change, source in zip(changes, sources, strict=True):
            line = LoggedChange(*change, old_source=self.sources.get(str(change.id), ""), source=source)
            if key := changed_key(change):
                line = line._replace(old_mark=self.marks.of(key), mark=marks[key])
            logged.append(line)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        write = Write(id=secrets.token_hex(8), time=now, changes=logged, after=self.last_write, undoes=undoes)

        self.note_sources(changes, sources)
        for key, mark in marks.items():
            self.marks.put(key, mark)
        with logging_write(self.log, write):
            if isinstance(self.source, HubSource):
                self._replace_in_export(self.source, write)
            else:
                assert isinstance(self.source, CheckpointSource)
                checkpoint = self.source.checkpoint
                provenance = replace(checkpoint.provenance, bank_write=write.id)
                replace_tensors(replace(checkpoint, provenance=provenance), self.tensors(), f"bank-{write.id}")

    def _replace_in_export(self, export: HubSource, write: Write) -> None:
        name = export.key_of(ENTRIES)
        path = export.tensors[name].path
        metadata = {"format": "pt", EXPORTED_MARKS: self.marks.for_export().to_json(), EXPORTED_LAST_WRITE: write.id}
        content = save(load_file(path) | {name: self.editor.bank.entries}, metadata)
        with atomic_file(path) as file:
            file.write(content)


@contextmanager
def writable_bank(name: str) -> Iterator[WritableBank]:
    """Open the bank of a run or an export, and keep every other write and job out of it meanwhile.

    All checkpoints of a run share its writes, so whichever of them is named, the newest is the one that is rewritten.
    """
    if not Path(name).expanduser().exists():
        raise CheckpointError(f"{name} does not exist here. To change a model from the Hub, `mome import` it first.")
    source = open_model(name)
    log = log_path(source)
    with ExitStack() as stack:
        stack.enter_context(FileLock(log.with_suffix(".lock")))
        if isinstance(source, CheckpointSource):
            stack.enter_context(RunLock(log.parent))
            if RunFolder(log.parent).steps():
                name = str(log.parent)
        yield WritableBank(open_model(name))
