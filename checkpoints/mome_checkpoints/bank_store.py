"""The bank of a run or an export, opened by itself. A write replaces it whole or not at all, and is logged first."""

import json
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import load_file, save

from megatron_mome.bank.editor import BankEditor, Change
from megatron_mome.bank.entries import Entry
from megatron_mome.bank.keeper import ENTRIES, ORIGINS, SOURCES, packed_sources, unpacked_sources
from megatron_mome.model.bank import Bank
from megatron_mome.parallel.shard import Shard
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.formats.hub_format import HubSource
from mome_checkpoints.open_model import open_model
from mome_checkpoints.source import CheckpointSource, ModelSource
from mome_checkpoints.store.lock import RunLock
from mome_checkpoints.store.shards import read_whole, replace_tensors
from mome_data.files import atomic_file
from mome_data.mixture import ROWS_PER_SOURCE

LOG = "bank-log.jsonl"


class StoredBank:
    def __init__(self, source: ModelSource) -> None:
        if source.config.bank not in ("content", "slot"):
            raise CheckpointError(
                f"{source.name} has no bank. Train one with bank.mode=content, as explicitlm_demo does."
            )
        self.source, bank = source, Bank(source.config)
        source.fill({ENTRIES: Shard.whole(bank.entries)})
        self.editor = BankEditor(bank, source.tokenizer())
        # An export has neither: a source may be a path or an address.
        self._notes = read_whole(source.checkpoint, [SOURCES, ORIGINS]) if isinstance(source, CheckpointSource) else {}
        self.sources = unpacked_sources(self._notes[SOURCES]) if self._notes else {}

    def described(self, entry_id: int, entry: Entry) -> dict[str, Any]:
        return {"id": entry_id, **entry.text(self.editor.tokenizer)._asdict(), "source": self._source_of(entry_id)}

    def _source_of(self, entry_id: int) -> str | None:
        if self._notes and (origin := int(self._notes[ORIGINS][entry_id])) >= 0:
            row, place = divmod(origin, self.source.config.context)
            data_set, row = divmod(row, ROWS_PER_SOURCE)
            return f"training row {row}{f' of data set {data_set + 1}' if data_set else ''}, token {place}"
        return self.sources.get(str(entry_id))

    def commit(self, changes: Sequence[Change], origin: str) -> None:
        """Store what `editor` has changed. Call it inside `writable_bank`."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        with log_path(self.source).open("ab") as log:
            length = log.tell()
            for change in changes:
                old, new = (fact and fact._asdict() for fact in change[1:])
                record = {"time": time, "id": change.id, "old": old, "new": new, "source": origin}
                log.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")
            log.flush()
            os.fsync(log.fileno())
            try:
                self._replace(changes, origin)
            except BaseException:
                log.truncate(length)
                raise

    def _replace(self, changes: Sequence[Change], origin: str) -> None:
        entries = self.editor.bank.entries
        if isinstance(self.source, HubSource):
            name = self.source.key_of(ENTRIES)
            path = self.source.tensors[name][0]
            content = save(load_file(path) | {name: entries}, {"format": "pt"})
            with atomic_file(path) as file:
                file.write(content)
            return
        assert isinstance(self.source, CheckpointSource)
        for change in changes:
            self.sources.pop(str(change.id), None)
            self.sources |= {str(change.id): origin} if change.new else {}
        origins = self._notes.get(ORIGINS, torch.full((len(entries) - 1,), -1))
        origins[[change.id for change in changes]] = -1
        tensors = {ENTRIES: entries, ORIGINS: origins, SOURCES: packed_sources(self.sources)}
        replace_tensors(self.source.checkpoint, tensors, f"bank-{secrets.token_hex(4)}")


@contextmanager
def writable_bank(name: str) -> Iterator[StoredBank]:
    """Of a run's newest checkpoint, one checkpoint, or an export. No other write or job can run meanwhile."""
    if not Path(name).expanduser().exists():
        raise CheckpointError(f"{name} does not exist here. To change a model from the Hub, `mome import` it first.")
    source = open_model(name)
    with ExitStack() as stack:
        stack.enter_context(FileLock(log_path(source).with_suffix(".lock")))
        if isinstance(source, CheckpointSource):
            stack.enter_context(RunLock(log_path(source).parent))
        yield StoredBank(open_model(name))


def log_path(source: ModelSource) -> Path:
    """In a run's folder. For an export it is beside the folder, which may be published and must hold no old fact."""
    if isinstance(source, HubSource):
        folder = source.folder.resolve()
        return folder.with_name(f"{folder.name}.{LOG}")
    folder = Path(source.name).resolve()
    return (folder.parents[1] if folder.parent.name == "checkpoints" else folder) / LOG
