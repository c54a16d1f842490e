"""`RangeFile`: a remote object as a seekable file. Each range request is retried separately."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from shardstream.errors import UnreadableError

_MIN_REQUEST_BYTES = 2**16
_MAX_REQUEST_BYTES = 2**23


class ObjectInfo(NamedTuple):
    """The metadata by which a change of a remote object is detected."""

    size: int | None  # in bytes, if the server reports it
    version: str  # opaque, such as an ETag


class RemoteObject(Protocol):
    """The methods of `RemoteDirectory` that `RangeFile` calls. The file "" is the object itself."""

    name: str

    def request[T](self, call: Callable[[float], T]) -> T: ...

    def fetch(self, file: str, start: int | None, stop: int, timeout: float) -> bytes: ...

    def stat(self, file: str, timeout: float) -> ObjectInfo: ...


def make_changed_error(name: str) -> UnreadableError:
    """Return the error for the remote file `name`, which was modified during a read."""
    return UnreadableError(
        f"{name} changed while it was being read. Start again, and do not modify it meanwhile."
    )


class RangeFile(io.RawIOBase):
    """Reads `remote` with a read-ahead that doubles for as long as reads are sequential."""

    def __init__(self, remote: RemoteObject) -> None:
        self._remote = remote
        self._info = remote.request(lambda timeout: remote.stat("", timeout))
        self._size = self._info.size or 0
        self._position = 0
        # The last range that was fetched, and its offset in the object.
        self._chunk = memoryview(b"")
        self._chunk_start = 0
        self._read_ahead_bytes = _MIN_REQUEST_BYTES

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = (0, self._position, self._size)
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._chunk_start < len(self._chunk):
            self._load_chunk(len(buffer))
        offset = self._position - self._chunk_start
        data = self._chunk[offset : offset + len(buffer)]
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _load_chunk(self, requested_bytes: int) -> None:
        is_sequential = self._position == self._chunk_start + len(self._chunk)
        if is_sequential:
            self._read_ahead_bytes = min(2 * self._read_ahead_bytes, _MAX_REQUEST_BYTES)
        else:
            self._read_ahead_bytes = _MIN_REQUEST_BYTES
        chunk_bytes = max(self._read_ahead_bytes, min(requested_bytes, _MAX_REQUEST_BYTES))
        self._chunk = self._fetch(self._position, min(self._position + chunk_bytes, self._size))
        self._chunk_start = self._position

    def _fetch(self, start: int, stop: int) -> memoryview:
        remote = self._remote

        def check_unchanged(timeout: float) -> None:
            if remote.stat("", timeout) != self._info:
                raise make_changed_error(remote.name)

        def fetch_range(timeout: float) -> bytes:
            data = remote.fetch("", start, stop, timeout)
            if len(data) != stop - start:
                raise OSError(f"The server sent {len(data):,} bytes, expected {stop - start:,}")
            return data

        try:
            data = remote.request(fetch_range)
        except OSError as error:
            # A change of the object may be the cause. `Retries` adds a note after a long outage,
            # in which case another request would only wait as long again.
            if not getattr(error, "__notes__", None):
                remote.request(check_unchanged)
            raise
        # Checked after the fetch, so that no byte of a newer version is ever returned.
        remote.request(check_unchanged)
        return memoryview(data)
