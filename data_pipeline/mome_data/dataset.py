"""Read a data set."""

import json
import tempfile
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mome_data.cache import ShardCache
from mome_data.errors import DataError
from mome_data.files import fingerprint
from mome_data.foreign import convert_shard, token_rows
from mome_data.location import Location
from mome_data.manifest import (
    MANIFEST_NAME,
    TOKENIZER_NAME,
    UNFINISHED_NAME,
    Manifest,
    SplitCounts,
    content_fingerprint,
    damaged,
)
from mome_data.mds import INDEX_NAME, IndexEntry, RowFormat, Shard, parse_index
from mome_data.network import retrying
from mome_data.shard_files import CachedShards, LocalShards, ShardFiles, check_contents, check_sizes

if TYPE_CHECKING:
    from mome_data.tokenizer import Tokenizer


class Split:
    """The training or validation sequences of a data set, each a row of seq_len + 1 ids.

    `tokens` counts the targets among them.
    """

    def __init__(self, files: ShardFiles, shard_rows: list[int], row_format: RowFormat, tokens: int) -> None:
        self.tokens = tokens
        self.shard_starts = np.cumsum([0, *shard_rows])
        self._starts: list[int] = self.shard_starts.tolist()  # faster to search for a few rows
        self._files = files
        self.format = row_format

    def __len__(self) -> int:
        return self._starts[-1]

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """Return the rows at `indices` [n], as int32 [n, seq_len + 1] with -1 for padding."""
        stored = np.empty((len(indices), self.format.width), self.format.dtype)
        self.fill(np.asarray(indices).tolist(), stored)
        return as_ids(stored, self.format)

    def fill(self, indices: list[int], stored: Iterable[np.ndarray]) -> None:
        """Read the row at each index into an array [seq_len + 1] of the type that it is stored in."""
        # Group the rows by shard, so that each file is opened once.
        wanted: dict[int, list[tuple[int, np.ndarray]]] = {}
        for index, row in zip(indices, stored, strict=True):
            if not 0 <= index < self._starts[-1]:
                raise IndexError(f"sequence {index} was asked of a split with {len(self)}")
            shard = bisect_right(self._starts, index) - 1
            wanted.setdefault(shard, []).append((index - self._starts[shard], row))
        for shard, rows_of_shard in wanted.items():
            self._files.read(shard, rows_of_shard)

    def prefetch(self, shards: Iterable[int]) -> None:
        """Announce the shards that will be read next, in order."""
        self._files.prefetch(shards)


def as_ids(stored: np.ndarray, row_format: RowFormat) -> np.ndarray:
    """Return stored rows as int32, with -1 for padding."""
    rows = stored.astype(np.int32)
    # uint32's padding has already wrapped round to -1.
    if row_format.dtype.itemsize == 2:
        for padded in np.flatnonzero(rows[:, -1] == row_format.padding):
            rows[padded, rows[padded] == row_format.padding] = -1
    return rows


class Dataset:
    """A folder or bucket written by `mome prepare`, or, given their `tokenizer`, MDSWriter's token shards.

    `fingerprint` identifies its content, wherever it lies. Only local, uncompressed shards of ours bypass `cache`.
    """

    def __init__(self, path: Path | str, cache: ShardCache | None = None, tokenizer: str | Path | None = None) -> None:
        self._cache = cache or ShardCache()
        self._location = location = Location(path, self._cache.patience)
        self.path = Path(str(location)) if location.folder else str(location)
        self._tokenizer_json = b""
        self._tokenizer_file: Path | None = None
        given = _load_tokenizer(tokenizer) if tokenizer else None
        if (described := location.read(MANIFEST_NAME)) is not None:
            self.manifest = Manifest.parse(described, str(location))
            splits = self._open_prepared()
            if given and given.json.encode() != self._tokenizer_json:
                raise DataError(f"{location} was made with another tokenizer than {tokenizer}. Unset data.tokenizer.")
        elif given and not self._is_unfinished():
            self._tokenizer_json = given.json.encode()
            self.manifest, splits = self._open_foreign(given.vocab_size)
        else:
            raise DataError(self._explain_missing())
        self.seq_len = self.manifest.seq_len
        self.vocab_size = self.manifest.vocab_size
        self.fingerprint = self.manifest.fingerprint
        self.tokenizer_fingerprint = self.manifest.tokenizer_fingerprint
        self.train: Split = splits["train"]
        self.val: Split | None = splits.get("val")

    @property
    def tokenizer_path(self) -> Path:
        """The path of the tokenizer that the data set had when it was opened. Read it at once."""
        with suppress(OSError):
            if self._tokenizer_file and self._tokenizer_file.read_bytes() == self._tokenizer_json:
                return self._tokenizer_file
        return cached_tokenizer(self._tokenizer_json, self._cache)

    def _open_prepared(self) -> dict[str, Split]:
        location, manifest = self._location, self.manifest
        self._tokenizer_json, indexes = _read_prepared(location, manifest)
        if location.folder:
            self._tokenizer_file = location.folder / TOKENIZER_NAME
        row_format = RowFormat(manifest.seq_len, manifest.vocab_size)
        splits = {}
        for name, entries in indexes.items():
            files: ShardFiles
            if location.folder and not any(entry["compression"] for entry in entries):
                files = LocalShards(location.folder / name, entries)
            else:
                files = CachedShards(
                    location, name, entries, identity=manifest.fingerprint, cache=self._cache, row_format=row_format
                )
            rows = [entry["samples"] for entry in entries]
            splits[name] = Split(files, rows, row_format, manifest.splits[name].tokens)
        return splits

    def _open_foreign(self, vocab_size: int) -> tuple[Manifest, dict[str, Split]]:
        """Open MDSWriter's shards, and make up the manifest that they lack."""
        location = self._location
        # The training shards lie in train/, or else in the folder itself.
        folders = {"train": "train", "val": "val"}
        train = _read_index(location, "train")
        if not train:
            folders["train"] = ""
            train = _read_index(location, "")
        if not train:
            raise DataError(f"{location} has no {INDEX_NAME} that lists shards, nor has its train/. Check data.path.")

        # The index may give neither the length of a row nor any checksum, so the first shard has to.
        first_name = location.name(folders["train"], train[0]["raw_data"]["basename"])
        with tempfile.TemporaryDirectory() as scratch:
            fetch = partial(location.read_shard, folders["train"], train[0], Path(scratch))
            first_shard = retrying(fetch, first_name, self._cache.patience)
        first_row = next(token_rows(first_name, train[0], first_shard))
        row_format = RowFormat(seq_len=len(first_row) - 1, vocab_size=vocab_size)

        indexes = {"train": train}
        if val := _read_index(location, "val"):
            indexes["val"] = val
        tokenizer = fingerprint(self._tokenizer_json)
        identity = fingerprint(json.dumps([tokenizer, fingerprint(first_shard), indexes], sort_keys=True).encode())

        splits, counts = {}, {}
        for name, entries in indexes.items():
            files = CachedShards(
                location,
                folders[name],
                entries,
                identity=identity,
                cache=self._cache,
                row_format=row_format,
                convert=partial(convert_shard, row_format),
            )
            rows = [entry["samples"] for entry in entries]
            counts[name] = SplitCounts(rows=sum(rows), tokens=sum(rows) * row_format.seq_len)
            splits[name] = Split(files, rows, row_format, counts[name].tokens)
        manifest = Manifest(
            fingerprint=identity,
            tokenizer_fingerprint=tokenizer,
            seq_len=row_format.seq_len,
            vocab_size=vocab_size,
            splits=counts,
            inputs={},
        )
        return manifest, splits

    def _is_unfinished(self) -> bool:
        return bool(self._location.folder and (self._location.folder / UNFINISHED_NAME).exists())

    def _explain_missing(self) -> str:
        location, folder = self._location, self._location.folder
        if self._is_unfinished():
            return (
                f"The data set {location} is unfinished. Run the same `mome prepare` command again to finish it, "
                "with --merge if it was made in parts."
            )
        if folder and not folder.exists():
            return f"{location} does not exist. Make a data set with `mome prepare SOURCE --out DIR`, and use that DIR."
        return (
            f"{location} is not a prepared data set (it has no {MANIFEST_NAME}"
            f"{'' if folder else ' that your credentials may read'}). Make one with `mome prepare SOURCE --out DIR`. "
            "For token shards from MDSWriter, name their tokenizer in data.tokenizer."
        )


def cached_tokenizer(content: bytes, cache: ShardCache) -> Path:
    """Return the path of a copy of a tokenizer that we stored."""
    # Only beside a manifest does `Tokenizer.find` take a file as it is, without choosing its BOS anew.
    return cache.small_folder({TOKENIZER_NAME: content, MANIFEST_NAME: b""}) / TOKENIZER_NAME


def check_prepared(folder: Path) -> Manifest:
    """Check every byte of a folder's shards and tokenizer, without needing what reads compressed shards."""
    manifest = Manifest.read(folder)
    _, indexes = _read_prepared(Location(folder, patience=0), manifest)
    for name, entries in indexes.items():
        check_contents(folder / name, entries)
    return manifest


def _read_prepared(location: Location, manifest: Manifest) -> tuple[bytes, dict[str, list[IndexEntry]]]:
    """Return the tokenizer's file and each split's index, if they are those that `manifest` describes."""
    if (tokenizer := location.read(TOKENIZER_NAME)) is None:
        raise damaged(location.name(TOKENIZER_NAME), "it is missing")
    if fingerprint(tokenizer) != manifest.tokenizer_fingerprint:
        raise damaged(location.name(TOKENIZER_NAME), "it is not the tokenizer that made these tokens")
    indexes = {name: _read_index(location, name) for name in manifest.splits}
    if empty := [name for name, entries in indexes.items() if not entries]:
        raise damaged(location.name(empty[0], INDEX_NAME), "it is missing or empty")
    content = {name: (manifest.splits[name].tokens, list(map(Shard.of, entries))) for name, entries in indexes.items()}
    if content_fingerprint(manifest.tokenizer_fingerprint, manifest.seq_len, content) != manifest.fingerprint:
        raise damaged(str(location), "its shards are not the ones that were prepared")
    return _shared(tokenizer), indexes


@lru_cache(1)
def _shared(tokenizer: bytes) -> bytes:
    """Return one object for equal bytes, so that a mixture's sets do not each keep a copy of their tokenizer."""
    return tokenizer


def _read_index(location: Location, split: str) -> list[IndexEntry]:
    """Return the entries of a split's shards, or [] if it has no index. Local shards must have their sizes."""
    content = location.read(split, INDEX_NAME)
    try:
        entries = [] if content is None else parse_index(content)
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(location.name(split, INDEX_NAME), f"it cannot be read ({error!r})") from error
    if location.folder:
        check_sizes(location.folder / split, entries)
    return entries


def _load_tokenizer(name_or_path: str | Path) -> "Tokenizer":
    from mome_data.tokenizer import Tokenizer  # Loads the tokenizer libraries, which prepared data does not need.

    return Tokenizer.find(name_or_path)
