"""A checkpoint's manifest: what it holds, in which file, and with what checksum. Reading one needs no torch."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

import xxhash

from megatron_mome.model.config import ModelConfig
from megatron_mome.settings.stored_config import read_config, read_settings
from mome_checkpoints.errors import CheckpointError
from mome_checkpoints.store.bank_log import Write, log_of_checkpoint, read_writes
from mome_checkpoints.store.hold import HeldFiles
from mome_data.files import atomic_file

FORMAT = "megatron-mome checkpoint"
VERSION = 6
MANIFEST = "manifest.json"
SETTINGS = "settings.json"
TOKENIZER = "tokenizer.json"
HISTORY = "table_history"  # the tensor with which a table's rows are caught up
LOCKED_BY_READERS = SETTINGS  # Unlike the manifest, it is never replaced.


class FileEntry(TypedDict):
    """What the manifest says of one file."""

    xxh3_128: str
    rows: dict[str, list[int]]  # by tensor name, the [start, stop) of the rows in this file


@dataclass(frozen=True)
class Provenance:
    """What a checkpoint records beside tensors."""

    step: int
    updates: int  # steps that were not skipped
    model: dict[str, Any]  # from `ModelConfig.to_stored`
    data_fingerprint: str
    tokenizer_fingerprint: str
    conventions: dict[str, Any] = field(default_factory=dict)  # of the pretrained model that the run began from
    facts_fingerprint: str = ""
    data_weights: dict[str, float] = field(default_factory=dict)  # by data set's fingerprint, from version 5 on
    branch: dict[str, Any] = field(default_factory=dict)  # if the run is a branch, from `Branch.to_stored`
    bank_write: str = ""  # the id of the last write in the run's bank log that it has, from version 6 on

    @property
    def config(self) -> ModelConfig:
        return read_config(self.model)


@dataclass(frozen=True)
class Checkpoint:
    """A folder of tensors, as its manifest describes it."""

    folder: Path
    provenance: Provenance
    shapes: dict[str, list[int]]  # of each whole tensor, by name
    files: dict[str, FileEntry]
    held: HeldFiles | None = field(default=None, compare=False, repr=False)
    later_writes: tuple[Write, ...] = field(default=(), compare=False, repr=False)  # see `with_later_writes`

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Read the manifest, and refuse one that is damaged or from a later release."""
        path = folder / MANIFEST
        try:
            content = json.loads(path.read_bytes())
            checksum = content.pop("checksum")
            version = content["version"]
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise _damaged(path) from error
        if checksum != _checksum(content):
            raise _damaged(path)
        if version > VERSION:
            raise CheckpointError(f"{path} has format version {version}, past this release's {VERSION}; upgrade.")
        return cls(
            folder=folder,
            provenance=Provenance(**content["provenance"]),
            shapes=content["shapes"],
            files=content["files"],
        )

    def write(self) -> None:
        """Write the manifest, or replace it in one step."""
        content = {
            "format": FORMAT,
            "version": VERSION,
            "provenance": asdict(self.provenance),
            "shapes": self.shapes,
            "files": self.files,
        }
        with atomic_file(self.folder / MANIFEST) as file:
            file.write(json.dumps({**content, "checksum": _checksum(content)}).encode())

    def with_later_writes(self) -> "Checkpoint":
        """Return this checkpoint with the writes that its run's bank has had since it was saved, as of now."""
        if not self.provenance.model.get("bank"):
            return self
        writes = read_writes(log_of_checkpoint(self.folder), after=self.provenance.bank_write)
        return replace(self, later_writes=tuple(writes))

    @property
    def last_write(self) -> str:
        """The id of the newest write that its bank has, once the later ones are made."""
        return self.later_writes[-1].id if self.later_writes else self.provenance.bank_write

    def lagging_tables(self) -> set[str]:
        """Return the tables whose stored weights may have missed updates. Reading one takes its optimizer state."""
        return {name for name in self.shapes if f"{name}:updated" in self.shapes and f"{name}:exp_avg" in self.shapes}

    def holding_its_model(self) -> "Checkpoint":
        """Return this checkpoint with its model's files held, so that they stay readable while its run goes on."""
        # The rest of the optimizer's state is large, and only the run itself resumes from it.
        needed = {HISTORY, *self.lagging_tables()}
        files = [
            file
            for file, entry in self.files.items()
            if not file.startswith("optimizer-") or any(name.partition(":")[0] in needed for name in entry["rows"])
        ]
        return replace(self, held=HeldFiles(self.folder, files, LOCKED_BY_READERS))

    def release(self) -> None:
        """Let the run remove this checkpoint."""
        if self.held:
            self.held.release()

    def path(self, name: str) -> Path:
        """Return a path at which to open one of its files at once."""
        held_path = self.held.path(name) if self.held else None
        return held_path or self.folder / name

    def verified(self, name: str) -> Path:
        """Return the path of one of its files, once its bytes have matched the manifest."""
        try:
            is_intact = name in self.files and file_checksum(self.path(name)) == self.files[name]["xxh3_128"]
        except OSError as error:
            if (self.folder / name).is_file():
                raise CheckpointError(f"Cannot read {self.folder / name}: {error.strerror}.") from error
            is_intact = False
        if not is_intact:
            raise _damaged(self.folder / name)
        return self.path(name)

    def settings(self) -> dict[str, Any]:
        """Return the run's settings by `section.key`."""
        return read_settings(json.loads(self.verified(SETTINGS).read_bytes()))


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def _damaged(path: Path) -> CheckpointError:
    if not path.parent.exists():
        return CheckpointError(
            f"{path.parent} does not exist, or its run has just removed it. Give the run's folder to read its newest "
            "checkpoint. checkpoint.keep_every keeps older ones."
        )
    return CheckpointError(
        f"{path} is missing, truncated or altered, so its checkpoint was not used. "
        f"Restore the file, or move {path.parent} away to go on from the checkpoint before it."
    )
