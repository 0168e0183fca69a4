"""The files that hold a split's rows: where they lie, or copies in the cache. Each row is checked as it is read."""

import hashlib
import math
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol

import xxhash

from mome_data.cache import Item, ShardCache
from mome_data.errors import DataError
from mome_data.files import fingerprint
from mome_data.location import Location
from mome_data.manifest import damaged
from mome_data.mds import CHECKSUMS_SUFFIX, IndexEntry, RowFormat, Shard, header_bytes, scan_shard, stored_file
from mome_data.mosaic import mosaic
from mome_data.network import log
from mome_data.order import WINDOW_SHARDS, window_count
from mome_data.row_checksums import CHECKSUM, WantedRows, checksum_rows, read_checked, seed_of

# From a shard's name, its entry and its content to its rows in our format.
Convert = Callable[[str, IndexEntry, bytes], bytes]

# A batch may span two windows. The checksums of a shard take at most 128 kB.
_SHARDS_REMEMBERED = 2 * WINDOW_SHARDS
_CHANGED = "its bytes are not the ones that were prepared"
_CHANGED_OR_REPLACED = f"{_CHANGED}, or it was replaced after this job started"


class ShardFiles(Protocol):
    def read(self, shard: int, wanted: WantedRows) -> None:
        """Fill the wanted rows with what was prepared, or raise DataError."""

    def prefetch(self, shards: Iterable[int]) -> None: ...


class LocalShards:
    """Reads the folder that it opened, even after another has taken its name.

    A large shard has the checksums of its rows in a file beside it. Any other is read whole at its first use, checked
    against the index, and its rows' checksums are kept in memory.
    """

    def __init__(self, folder: Path, entries: list[IndexEntry]) -> None:
        self._folder = folder
        self._shards = [Shard.of(entry) for entry in entries]
        self._checksums: dict[int, bytes] = {}  # by shard, oldest first
        self._descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, shard: int, wanted: WantedRows) -> None:
        name = self._shards[shard].name
        try:
            descriptor = self._open(name)
            try:
                if self._read_from(descriptor, shard, wanted):
                    return
            finally:
                os.close(descriptor)
        except OSError as error:
            raise damaged(self._folder / name, f"it can no longer be read ({error.strerror})") from error
        raise damaged(self._folder / name, _CHANGED_OR_REPLACED)

    def prefetch(self, shards: Iterable[int]) -> None:
        """Do nothing, since the shards are here already."""

    def _read_from(self, descriptor: int, shard: int, wanted: WantedRows) -> bool:
        if shard not in self._checksums:
            self._remember(shard, self._stored_checksums(self._shards[shard].name))
        if self._read_checked(descriptor, shard, wanted):
            return True
        # The checksums may be missing or damaged themselves. That of the whole shard decides.
        with os.fdopen(descriptor, "rb", buffering=0, closefd=False) as file:
            self._remember(shard, scan_shard(file, self._shards[shard]) or b"")
        return self._read_checked(descriptor, shard, wanted)

    def _read_checked(self, descriptor: int, shard: int, wanted: WantedRows) -> bool:
        described = self._shards[shard]
        known = self._checksums[shard]
        size = CHECKSUM.itemsize
        checksums = [known[number * size : (number + 1) * size] for number, _ in wanted]
        return read_checked(descriptor, header_bytes(described.rows), wanted, checksums, seed_of(described.checksum))

    def _stored_checksums(self, name: str) -> bytes:
        with suppress(OSError), os.fdopen(self._open(name + CHECKSUMS_SUFFIX), "rb", buffering=0) as file:
            return file.read()
        return b""

    def _remember(self, shard: int, checksums: bytes) -> None:
        self._checksums[shard] = checksums
        if len(self._checksums) > _SHARDS_REMEMBERED:
            del self._checksums[next(iter(self._checksums))]

    def _open(self, name: str) -> int:
        """Return a bare descriptor, since a mixture opens a file for nearly every row."""
        try:
            return os.open(name, os.O_RDONLY, dir_fd=self._descriptor)
        except OSError:  # The folder has been removed, and a copy may stand in its place.
            return os.open(self._folder / name, os.O_RDONLY)


class CachedShards:
    """A copy in the cache holds a shard's rows, and then their checksums. One that is damaged is fetched again.

    `identity` must change with the data set's content.
    """

    def __init__(
        self,
        location: Location,
        split: str,
        entries: list[IndexEntry],
        identity: str,
        cache: ShardCache,
        row_format: RowFormat,
        convert: Convert | None = None,
    ) -> None:
        mosaic()  # Here, so that a missing package stops a run before it starts.
        self._location = location
        self._split = split
        self._identity = identity
        self._cache = cache
        self._convert = convert
        self._row_bytes = row_format.row_bytes
        self._shard_rows = [entry["samples"] for entry in entries]
        self._items = [self._item(entry, identity) for entry in entries]
        # Training draws from a whole window of shards while the next one arrives. Validation reads one by one.
        window_shards = math.ceil(len(entries) / window_count(len(entries)))
        self._require_room(1 if split == "val" else 2 * window_shards)

    def read(self, shard: int, wanted: WantedRows) -> None:
        if self._read_checked(shard, wanted):
            return
        item = self._items[shard]
        log.warning("The copy of %s in the cache is damaged, and is fetched again.", item.name)
        self._cache.discard(item)
        if not self._read_checked(shard, wanted):
            raise DataError(f"The copy of {item.name} in the cache is damaged again. Set data.cache to another disk.")

    def prefetch(self, shards: Iterable[int]) -> None:
        self._cache.prefetch([self._items[shard] for shard in shards], reader=self._identity)

    def _read_checked(self, shard: int, wanted: WantedRows) -> bool:
        item, size = self._items[shard], CHECKSUM.itemsize
        end_of_rows = self._shard_rows[shard] * self._row_bytes
        # No file stays open or mapped, which would keep the disk space of a shard that the cache has removed.
        with self._cache.open(item) as file:
            checksums = [os.pread(file.fileno(), size, end_of_rows + number * size) for number, _ in wanted]
            return read_checked(file.fileno(), 0, wanted, checksums, seed_of(item.key))

    def _item(self, entry: IndexEntry, identity: str) -> Item:
        stored = stored_file(entry)
        name = self._location.name(self._split, stored["basename"])
        version = self._version(name, entry)
        key = fingerprint(f"checked rows {identity} {self._split} {entry['raw_data']['basename']} {version}".encode())
        size = entry["samples"] * (self._row_bytes + CHECKSUM.itemsize)
        return Item(
            name=name,
            key=key,
            size=size,
            room=max(size, stored["bytes"]),
            fetch=partial(self._fetch, name, entry, version),
            trailer=partial(checksum_rows, row_bytes=self._row_bytes, seed=seed_of(key)),
        )

    def _fetch(self, name: str, entry: IndexEntry, version: str, scratch: Path) -> bytes | memoryview:
        content = self._location.read_shard(self._split, entry, scratch)
        if self._version(name, entry) != version:
            raise DataError(f"{name} was written again after this job started. Train on data that stays as it is.")
        if self._convert:
            return self._convert(name, entry, content)
        return memoryview(content)[header_bytes(entry["samples"]) :]

    def _version(self, name: str, entry: IndexEntry) -> str:
        """Return what changes when a shard is written again. Without a checksum, nothing in the index does."""
        if hashes := stored_file(entry)["hashes"]:
            return str(hashes)
        return f"{name} {Path(name).stat().st_mtime_ns}" if self._location.folder else name

    def _require_room(self, shards: int) -> None:
        """Refuse a cache that cannot hold so many of the largest shards, beside those of a mixture's other sets."""
        largest = sorted(item.room for item in self._items)[-shards:]
        needed, kept = sum(largest), f"{len(largest)} of these shards"
        if self._split == "train":
            self._cache.room_in_use[self._identity] = needed
            if len(self._cache.room_in_use) > 1:
                needed, kept = sum(self._cache.room_in_use.values()), f"{kept}, and some of each set before it,"
        if needed > self._cache.limit:
            raise DataError(
                f"data.cache_gb={self._cache.limit / 1e9:g} is too small: a run keeps {kept} "
                f"at a time, which take {needed:,} bytes. Set it to {1.01 * needed / 1e9:.3g} or more."
            )


def check_sizes(folder: Path, entries: list[IndexEntry]) -> None:
    """Refuse a folder in which a shard is missing, or has another size than its entry gives."""
    for stored in map(stored_file, entries):
        path = folder / stored["basename"]
        try:
            size = path.stat().st_size
        except OSError as error:
            raise damaged(path, f"it cannot be opened ({error.strerror})") from error
        if size != stored["bytes"]:
            raise damaged(path, f"it has {size:,} bytes and should have {stored['bytes']:,}")


def check_contents(folder: Path, entries: list[IndexEntry]) -> None:
    """Read each of our shards whole, compressed or not, and compare it with the index."""
    for stored in map(stored_file, entries):
        path = folder / stored["basename"]
        with path.open("rb") as file:
            if hashlib.file_digest(file, xxhash.xxh64).hexdigest() != stored["hashes"].get("xxh64"):
                raise damaged(path, _CHANGED)
