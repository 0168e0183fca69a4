"""The files that hold a split's rows: where they lie, or copies in the cache. Each ends with its rows."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO, Protocol

from mome_data.cache import Item, ShardCache
from mome_data.errors import DataError
from mome_data.files import fingerprint
from mome_data.location import Location
from mome_data.manifest import damaged
from mome_data.mds import IndexEntry, RowFormat, stored_file
from mome_data.mosaic import mosaic
from mome_data.order import window_count

# From a shard's name, its entry and its content to its rows in our format.
Convert = Callable[[str, IndexEntry, bytes], bytes]


class ShardFiles(Protocol):
    sizes: list[int]

    def open(self, shard: int) -> BinaryIO: ...

    def prefetch(self, shards: Iterable[int]) -> None: ...


class LocalShards:
    def __init__(self, folder: Path, entries: list[IndexEntry]) -> None:
        self.sizes = [entry["raw_data"]["bytes"] for entry in entries]
        self._paths = [folder / entry["raw_data"]["basename"] for entry in entries]

    def open(self, shard: int) -> BinaryIO:
        return self._paths[shard].open("rb", buffering=0)

    def prefetch(self, shards: Iterable[int]) -> None:
        """They are here already."""


class CachedShards:
    """`identity` must change with the data set's content."""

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
        self._cache = cache

        def fetch(name: str, entry: IndexEntry, scratch: Path) -> bytes:
            content = location.read_shard(split, entry, scratch)
            return convert(name, entry, content) if convert else content

        self._items = []
        for entry in entries:
            stored = stored_file(entry)
            name = location.name(split, stored["basename"])
            # Without a checksum, nothing in the index shows that a shard was written again.
            version = stored["hashes"] or [name, location.folder and Path(name).stat().st_mtime_ns]
            key = fingerprint(f"{identity} {split} {entry['raw_data']['basename']} {version}".encode())
            size = entry["samples"] * row_format.row_bytes if convert else entry["raw_data"]["bytes"]
            self._items.append(Item(name, key, size, max(size, stored["bytes"]), partial(fetch, name, entry)))
        self.sizes = [item.size for item in self._items]
        # Training draws from a whole window of shards while the next one arrives. Validation reads one by one.
        self._require_room(1 if split == "val" else 2 * -(-len(entries) // window_count(len(entries))))

    def open(self, shard: int) -> BinaryIO:
        return self._cache.open(self._items[shard])

    def prefetch(self, shards: Iterable[int]) -> None:
        self._cache.prefetch([self._items[shard] for shard in shards])

    def _require_room(self, shards: int) -> None:
        largest = sorted(item.room for item in self._items)[-shards:]
        if sum(largest) > self._cache.limit:
            raise DataError(
                f"data.cache_gb={self._cache.limit / 1e9:g} is too small: a run keeps {len(largest)} of these shards "
                f"at a time, which take {sum(largest):,} bytes. Set it to {1.01 * sum(largest) / 1e9:.3g} or more."
            )


def check_sizes(folder: Path, entries: list[IndexEntry]) -> None:
    for stored in map(stored_file, entries):
        path = folder / stored["basename"]
        try:
            size = path.stat().st_size
        except OSError as error:
            raise damaged(path, f"it cannot be opened ({error.strerror})") from error
        if size != stored["bytes"]:
            raise damaged(path, f"it has {size:,} bytes and should have {stored['bytes']:,}")
