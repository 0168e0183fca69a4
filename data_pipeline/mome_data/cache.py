"""A bounded folder of unpacked shards, which the ranks and jobs of one machine share."""

import os
import re
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import BaseFileLock, FileLock, Timeout

from mome_data.errors import DataError
from mome_data.files import fingerprint
from mome_data.network import log, retrying

DEFAULT_LIMIT = 16 * 10**9

# Nothing else in the folder is counted or removed.
_SHARD = re.compile(r"[0-9a-f]{32}\.rows")
_DOWNLOAD = re.compile(r"(?P<key>[0-9a-f]{32})\.(?P<room>\d+)\.partial")
_POLL_SECONDS = 0.02


class Item(NamedTuple):
    """A shard. `fetch` takes a scratch folder and returns the content, using at most `room` bytes of disk.

    The cached file has `size` bytes: the content, and then what `trailer` makes of it.
    """

    name: str
    key: str
    size: int
    room: int
    fetch: Callable[[Path], bytes | memoryview]
    trailer: Callable[[bytes | memoryview], bytes] = lambda content: b""


class ShardCache:
    """A shard takes its name only once it is whole, and may be removed at any time: an open file stays readable.

    A download lives in a folder whose name reserves its room. Its owner holds a lock in it, so that of a killed
    process is known and removed. Without `folder`, the cache is a private one in the system's temporary folder.
    """

    def __init__(self, folder: Path | None = None, limit: int = DEFAULT_LIMIT, patience: float = 600.0) -> None:
        self.limit = limit
        self.patience = patience
        self._is_default = folder is None
        self._folder = (folder or Path(tempfile.gettempdir(), f"megatron-mome-{os.getuid()}")).expanduser().absolute()
        self._wanted_by: dict[str, set[str]] = {}  # by reader
        self._wanted: set[str] = set()  # by any reader
        self.room_in_use: dict[str, int] = {}  # the most that each reader keeps here at a time
        self._downloads: Counter[str] = Counter()  # Since the last `prefetch`.
        self._checked = False

    def open(self, item: Item) -> BinaryIO:
        """Open a shard's copy, which is fetched or waited for if it is not there."""
        return self._open_cached(item) or retrying(partial(self._wait_for, item), item.name, self.patience)

    def discard(self, item: Item) -> None:
        Path(self._path(item)).unlink(missing_ok=True)

    def prefetch(self, items: Sequence[Item], reader: str = "") -> None:
        """Fetch `items` in the background and in order, instead of the reader's earlier ones, and remove them last."""
        self._wanted_by[reader] = wanted = {item.key for item in items}
        self._wanted = set().union(*self._wanted_by.values())
        self._downloads = Counter()

        def fetch(item: Item) -> None:
            if self._wanted_by[reader] is not wanted:  # A later call has replaced these items.
                return
            if file := self._open_cached(item) or self._download(item):
                file.close()

        def fetch_all() -> None:
            try:
                for item in items:
                    retrying(partial(fetch, item), item.name, self.patience)
            except DataError as error:
                log.warning("Fetching ahead has stopped, and the run will if it needs this shard: %s", error)

        threading.Thread(target=fetch_all, name="prefetch", daemon=True).start()

    def small_folder(self, files: Mapping[str, bytes]) -> Path:
        """Return a folder with these files, which are written again if a cleaner has removed them."""
        folder = self._made_folder() / fingerprint(repr(sorted(files.items())).encode())
        with self._lock():
            folder.mkdir(exist_ok=True)
            for name, content in files.items():
                if not (folder / name).exists() or (folder / name).read_bytes() != content:
                    (folder / name).write_bytes(content)
        return folder

    def _wait_for(self, item: Item) -> BinaryIO:
        deadline = time.monotonic() + self.patience
        while not (file := self._open_cached(item) or self._download(item)):
            if time.monotonic() > deadline:
                raise DataError(
                    f"Another process has held up {item.name} in the cache {self._folder} for {self.patience:g} "
                    "seconds. End it if it is stuck, or set another data.cache."
                )
            time.sleep(_POLL_SECONDS)
        return file

    def _path(self, item: Item) -> str:
        return f"{self._folder}/{item.key}.rows"  # Not a Path, which takes longer to build than the file to open.

    def _open_cached(self, item: Item) -> BinaryIO | None:
        """Open a shard's copy, or return None if there is no whole one."""
        if not self._checked:
            self._made_folder()
        try:
            file = open(self._path(item), "rb", buffering=0)  # noqa: PTH123, SIM115
        except FileNotFoundError:
            return None
        if os.fstat(file.fileno()).st_size != item.size:
            file.close()
            self.discard(item)
            return None
        os.utime(file.fileno())  # The shard that was read longest ago is removed first.
        return file

    def _download(self, item: Item) -> BinaryIO | None:
        """Fetch and open a shard. Return None if it has just arrived, or if others hold it or the room for it."""
        scratch = self._folder / f"{item.key}.{item.room}.partial"
        path = Path(self._path(item))

        # Reserve the shard and its room. The cache's lock is not held during the download itself.
        with self._lock():
            downloads = self._live_downloads()
            if path.exists() or item.key in downloads:
                return None
            if not self._make_room(item.room + sum(downloads.values())):
                return None
            scratch.mkdir()
            owner = FileLock(scratch / "owner")
            owner.acquire()

        try:
            content = item.fetch(scratch)
            self._warn_if_fetched_again(item)
            with (scratch / "rows").open("wb") as written:
                written.write(content)
                written.write(item.trailer(content))
                written.flush()
                os.fsync(written.fileno())
            with self._lock():
                return (scratch / "rows").replace(path).open("rb", buffering=0)
        finally:
            with self._lock():
                owner.release()
                shutil.rmtree(scratch, ignore_errors=True)

    def _warn_if_fetched_again(self, item: Item) -> None:
        """Count a download, and warn once between two calls of `prefetch` if a wanted shard is fetched twice."""
        if item.key not in self._wanted:
            return
        downloads = self._downloads
        has_warned = any(count > 1 for count in list(downloads.values()))
        downloads[item.key] += 1
        if downloads[item.key] > 1 and not has_warned:
            log.warning(
                "%s left the cache while in use, which slows training. Raise data.cache_gb for all jobs that share %s.",
                item.name,
                self._folder,
            )

    def _live_downloads(self) -> dict[str, int]:
        """Return the room that each download has reserved, by key, and remove those whose owner has died."""
        live = {}
        for path in self._folder.iterdir():
            if match := _DOWNLOAD.fullmatch(path.name):
                try:
                    with FileLock(path / "owner").acquire(blocking=False):
                        pass
                    shutil.rmtree(path)
                except Timeout:
                    live[match["key"]] = int(match["room"])
        return live

    def _make_room(self, reserved: int) -> bool:
        """Remove shards until `reserved` more bytes fit, and return whether they can."""
        if reserved > self.limit:
            return False
        shards = {path: path.stat() for path in self._folder.iterdir() if _SHARD.fullmatch(path.name)}
        excess = reserved + sum(status.st_size for status in shards.values()) - self.limit
        # Unwanted shards go first, and among them the one that was read longest ago.
        for path in sorted(shards, key=lambda path: (path.stem in self._wanted, shards[path].st_mtime_ns)):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= shards[path].st_size
        return True

    def _lock(self) -> BaseFileLock:
        return FileLock(self._made_folder() / "cache.lock", timeout=self.patience)

    def _made_folder(self) -> Path:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise DataError(f"Cannot make the cache {self._folder} ({error}). Set another data.cache.") from error
        if self._is_default and self._folder.lstat().st_uid != os.getuid():
            raise DataError(f"The cache {self._folder} belongs to another user. Set data.cache to a folder of yours.")
        self._checked = True
        return self._folder
