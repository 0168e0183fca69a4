"""A checkpoint's manifest: what it holds, in which file, and with what checksum. Reading one needs no torch."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import xxhash

from megatron_mome.settings.schema import Settings
from mome_checkpoints.errors import CheckpointError
from mome_data.files import atomic_file

FORMAT, VERSION = "megatron-mome checkpoint", 2
MANIFEST, SETTINGS, TOKENIZER = "manifest.json", "settings.json", "tokenizer.json"


class FileEntry(TypedDict):
    xxh3_128: str
    rows: dict[str, list[int]]  # by tensor name, the [start, stop) of the rows in this file


@dataclass(frozen=True)
class Provenance:
    """What a checkpoint records beside tensors."""

    step: int
    updates: int  # steps that were not skipped
    model: dict[str, Any]  # the fields of ModelConfig
    data_fingerprint: str
    tokenizer_fingerprint: str
    conventions: dict[str, Any] = field(default_factory=dict)  # of the pretrained model that the run began from
    facts_fingerprint: str = ""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    provenance: Provenance
    shapes: dict[str, list[int]]
    files: dict[str, FileEntry]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        path = folder / MANIFEST
        try:
            content = json.loads(path.read_bytes())
            checksum, version = content.pop("checksum"), content["version"]
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise _damaged(path) from error
        if checksum != _checksum(content):
            raise _damaged(path)
        if version > VERSION:
            raise CheckpointError(f"{path} has format version {version}, past this release's {VERSION}; upgrade.")
        return cls(folder, Provenance(**content["provenance"]), content["shapes"], content["files"])

    def write(self) -> None:
        content = {
            "format": FORMAT,
            "version": VERSION,
            "provenance": asdict(self.provenance),
            "shapes": self.shapes,
            "files": self.files,
        }
        with atomic_file(self.folder / MANIFEST) as file:
            file.write(json.dumps({**content, "checksum": _checksum(content)}).encode())

    def verified(self, name: str) -> Path:
        """The path of one of its files, once its bytes have matched the manifest."""
        path = self.folder / name
        if name not in self.files or not path.is_file() or file_checksum(path) != self.files[name]["xxh3_128"]:
            raise _damaged(path)
        return path

    def settings(self) -> dict[str, Any]:
        """The run's settings by `section.key`. A key that is newer than the checkpoint had its default there."""
        return Settings().flat() | json.loads(self.verified(SETTINGS).read_bytes())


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
    return CheckpointError(
        f"{path} is missing, truncated or altered, so its checkpoint was not used. "
        f"Restore the file, or move {path.parent} away to go on from the checkpoint before it."
    )
