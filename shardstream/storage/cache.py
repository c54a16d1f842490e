"""A disk cache of fetched bytes, which the processes of a node share."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from shardstream.errors import validate_int
from shardstream.format.wire import compute_hash
from shardstream.storage.directory import Location

# An entry is named after its hash and its size. Other files are never counted or evicted.
_ENTRY_NAME = re.compile(r"[0-9a-f]{16}-\d+")
_LOCK_TIMEOUT_SECONDS = 10
# Eviction lists the whole directory, so it frees more than one entry needs.
_FILL_FRACTION_AFTER_EVICTION = 0.9
_DEFAULT_MAX_BYTES = 50 * 10**9


@dataclass(frozen=True)
class Cache:
    """Stores data that is read from remote storage, and evicts the least recently used.

    Entries are keyed by their content hash and verified on every read. Datasets may therefore
    share a cache, and a corrupt entry or a full disk costs only another fetch.

    Args:
        folder: The local directory of the cache. It is created if it is missing.
        max_bytes: The capacity. By default it is 50 GB, or half of the disk space that is
            available to the cache if that is less.
    """

    folder: Location
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.max_bytes is not None:
            validate_int("max_bytes", self.max_bytes, 1)
        # An absolute path stays valid if the working directory changes.
        object.__setattr__(self, "folder", Path(self.folder).expanduser().absolute())

    def get(self, content_hash: int, size_bytes: int) -> bytes | None:
        """Return the entry with `content_hash` and `size_bytes`, or None if missing or corrupt."""
        path = self._get_entry_path(content_hash, size_bytes)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        # Eviction orders entries by modification time.
        with suppress(OSError):
            os.utime(path)
        if compute_hash(data) != content_hash:
            return None
        return data

    def put(self, entries: Iterable[tuple[int, bytes]]) -> None:
        """Store `entries`, which are pairs of a hash and its data. Disk errors are ignored."""
        with suppress(OSError), self.lock("entries") as is_locked:
            # The stored total saves a directory listing for each call. Without the lock, another
            # process may be changing it, so it is neither read nor written.
            total_path = Path(self.folder, "shardstream-total")
            used_bytes = None
            if is_locked:
                with suppress(OSError, ValueError):
                    used_bytes = int(total_path.read_text().removesuffix(" bytes"))
            # No total is stored until the new one is written, so a crash leads to a recount.
            total_path.unlink(missing_ok=True)
            if used_bytes is None:
                used_bytes = self._count_used_bytes()

            capacity_bytes = self._compute_capacity(used_bytes)
            for content_hash, data in entries:
                can_fit = len(data) <= capacity_bytes
                if used_bytes + len(data) > capacity_bytes:
                    target_bytes = int(_FILL_FRACTION_AFTER_EVICTION * capacity_bytes)
                    if can_fit:
                        target_bytes -= len(data)
                    used_bytes = self._evict(target_bytes)
                if can_fit and not self.get(content_hash, len(data)):
                    # The write need not be atomic: `get` rejects a partial entry by its hash.
                    self._get_entry_path(content_hash, len(data)).write_bytes(data)
                    used_bytes += len(data)
            if is_locked:
                total_path.write_text(f"{used_bytes} bytes")

    def can_hold(self, size_bytes: int) -> bool:
        """Return whether entries that total `size_bytes` can be stored, and none be evicted."""
        retained_bytes = _FILL_FRACTION_AFTER_EVICTION * self.get_capacity_bytes()
        return size_bytes <= retained_bytes and os.access(self.folder, os.W_OK)

    def get_capacity_bytes(self) -> int:
        """Return the current capacity, which by default depends on the free disk space."""
        with suppress(OSError):
            Path(self.folder).mkdir(parents=True, exist_ok=True)
            return self.max_bytes or self._compute_capacity(self._count_used_bytes())
        return self.max_bytes or 0

    @contextmanager
    def lock(self, name: str, timeout_seconds: float = _LOCK_TIMEOUT_SECONDS) -> Iterator[bool]:
        """Hold the inter-process lock `name`. Yield False if `timeout_seconds` pass without it."""
        with ExitStack() as stack:
            is_locked = False
            # Some mounts have no flock.
            with suppress(OSError, NotImplementedError):
                Path(self.folder).mkdir(parents=True, exist_ok=True)
                path = Path(self.folder, f"shardstream-{name}.lock")
                is_locked = bool(stack.enter_context(FileLock(path, timeout=timeout_seconds)))
            yield is_locked

    def _compute_capacity(self, used_bytes: int) -> int:
        available_bytes = used_bytes + shutil.disk_usage(self.folder).free
        return self.max_bytes or min(_DEFAULT_MAX_BYTES, available_bytes // 2)

    def _list_entries(self) -> list[tuple[os.stat_result, str]]:
        entries = []
        with os.scandir(self.folder) as listing:
            for entry in listing:
                if _ENTRY_NAME.fullmatch(entry.name):
                    # Another process may have evicted it since the listing.
                    with suppress(FileNotFoundError):
                        entries.append((entry.stat(), entry.path))
        return entries

    def _count_used_bytes(self) -> int:
        return sum(status.st_size for status, _ in self._list_entries())

    def _evict(self, target_bytes: int) -> int:
        """Delete the oldest entries down to `target_bytes`, and return the remaining bytes."""
        entries = sorted(self._list_entries(), key=lambda entry: entry[0].st_mtime_ns)
        used_bytes = sum(status.st_size for status, _ in entries)
        for status, path in entries:
            if used_bytes <= target_bytes:
                break
            Path(path).unlink(missing_ok=True)
            used_bytes -= status.st_size
        return used_bytes

    def _get_entry_path(self, content_hash: int, size_bytes: int) -> Path:
        return Path(self.folder, f"{content_hash:016x}-{size_bytes}")
