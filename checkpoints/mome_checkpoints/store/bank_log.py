"""The log of a bank's writes, with a line of JSON for each entry that a write changed. It needs no torch.

A run's log decides what its bank holds. A checkpoint names the last write that it has, and readers add the later ones.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from megatron_mome.bank.entries import Fact
from megatron_mome.bank.marks import Mark
from mome_checkpoints.errors import CheckpointError
from mome_data.files import atomic_file

LOG = "bank-log.jsonl"


class LoggedChange(NamedTuple):
    """One entry before and after a write, with its source and the mark of its subject and relation."""

    id: int
    old: Fact | None
    new: Fact | None
    old_source: str = ""
    source: str = ""
    old_mark: Mark | None = None
    mark: Mark | None = None


class Write(NamedTuple):
    """The changes of one command."""

    id: str
    time: str
    changes: list[LoggedChange]
    after: str = ""  # the id of the bank's write before this one
    undoes: str = ""  # the id of the write that this one takes back
    has_marks: bool = True  # Logs from before checkpoint 6 have none.


def log_of_checkpoint(folder: Path) -> Path:
    """Return the log of the run that a checkpoint lies in. A checkpoint by itself has the log in its own folder."""
    folder = folder.resolve()
    return (folder.parents[1] if folder.parent.name == "checkpoints" else folder) / LOG


def read_writes(log: Path, after: str = "") -> list[Write]:
    """Return the writes that follow the one with the id `after`, or all if the log has none such."""
    content = log.read_bytes() if log.exists() else b""
    # Only the lines that are asked for are parsed, since one `apply` may have left 100,000.
    last_known = content.rfind(b'{"write": "%s"' % after.encode())
    start = content.find(b"\n", last_known) + 1 if last_known >= 0 else 0
    *lines, _unfinished = content[start:].split(b"\n")
    try:
        writes = list(_grouped(json.loads(line) for line in lines if line.strip()))
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{log} is damaged ({error!r}). Restore it, or move it away: the newest checkpoint keeps its edits."
        ) from error
    ids = [write.id for write in writes]
    return writes[ids.index(after) + 1 :] if after in ids else writes


def _grouped(lines: Iterable[dict[str, Any]]) -> Iterator[Write]:
    previous = ""
    # Before checkpoint 6 a write had no id, and only its time tells it from the next.
    for write_id, group in groupby(lines, lambda line: line.get("write") or line["time"]):
        records = list(group)
        first = records[0]
        yield Write(
            id=write_id,
            time=first["time"],
            changes=[_change(record) for record in records],
            after=first.get("after", previous),
            undoes=first.get("undoes", ""),
            has_marks="write" in first,
        )
        previous = write_id


def _change(record: dict[str, Any]) -> LoggedChange:
    return LoggedChange(
        id=record["id"],
        old=record["old"] and Fact(**record["old"]),
        new=record["new"] and Fact(**record["new"]),
        old_source=record.get("old_source", ""),
        source=record["source"],
        old_mark=Mark.from_stored(record.get("old_mark")),
        mark=Mark.from_stored(record.get("mark")),
    )


@contextmanager
def logging_write(log: Path, write: Write) -> Iterator[None]:
    """Add all of a write's lines to the log in one step, and take them out again if the block fails."""
    content = log.read_bytes() if log.exists() else b""
    content = content[: content.rfind(b"\n") + 1]  # A crash of an earlier release could leave half a line.
    with atomic_file(log) as file:
        if log.exists():
            shutil.copymode(log, file.name)  # It holds deleted facts, so its owner may have restricted it.
        file.write(content)
        file.writelines(_lines(write))
    try:
        yield
    except Exception:
        os.truncate(log, len(content))
        raise


def _lines(write: Write) -> Iterator[bytes]:
    shared = {"write": write.id, "time": write.time, "after": write.after, "undoes": write.undoes}
    for change in write.changes:
        facts = {"old": change.old and change.old._asdict(), "new": change.new and change.new._asdict()}
        yield json.dumps(shared | change._asdict() | facts, ensure_ascii=False).encode() + b"\n"


def leading_to(last: str, writes: Iterable[Write]) -> list[Write]:
    """Return the writes that one bank has had, up to `last`. A log may hold those of an earlier export of its name."""
    by_id = {write.id: write for write in writes}
    chain = []
    while last in by_id:
        chain.append(by_id.pop(last))
        last = chain[-1].after
    return chain[::-1]
