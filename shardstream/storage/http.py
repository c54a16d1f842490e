"""`HttpDirectory`: a web server, which may ignore ranges and need not report a file's size."""

import io
from typing import Any

import xxhash
from fsspec.asyn import sync

from shardstream.errors import StorageError
from shardstream.integrations.private_names import check_private_names
from shardstream.storage.range_file import ObjectInfo, make_changed_error
from shardstream.storage.remote import RemoteDirectory

_READ_BYTES = 2**20


class HttpDirectory(RemoteDirectory):
    """A read-only directory. The query string of its URL is sent with every request."""

    is_http = True

    def locate(self, file: str, timeout: float) -> tuple[Any, str]:
        fs, _ = self._get_file_system(timeout)
        if not file:
            return fs, self.url
        root, separator, query = self.url.partition("?")
        return fs, f"{root.rstrip('/')}/{file}{separator}{query}"

    def send(self, method: str, file: str, timeout: float, **headers: str) -> _Response:
        """Send one `method` request for `file`, with `headers`, and raise for an error status."""
        # fsspec's `open` and `info` would report every failure as a missing file.
        fs, url = self.locate(file, timeout)
        # Not checked at import, because importing the class needs the optional aiohttp.
        check_private_names("fsspec", fs, "_set_request_auth")

        async def send_request() -> Any:
            keywords = {**fs.kwargs, "headers": {**fs.kwargs["headers"], **headers}}
            fs._set_request_auth(url, keywords)
            session = await fs.set_session()
            response = await session.request(method, fs.encode_url(url), **keywords)
            response.raise_for_status()
            return response

        return _Response(fs.loop, sync(fs.loop, send_request))

    def fetch(self, file: str, start: int | None, stop: int, timeout: float) -> bytes:
        # The body is returned as it was sent. `cat_file` would hide that a server ignores Range.
        headers = {}
        if start is not None:
            headers["Range"] = f"bytes={start}-{stop - 1}"
        response = self.send("GET", file, timeout, **headers)
        try:
            return response.read(-1)
        finally:
            response.close()

    def stat(self, file: str, timeout: float) -> ObjectInfo:
        try:
            response = self.send("HEAD", file, timeout)
        except Exception as error:
            # Some servers reject HEAD, and a signed URL is valid only for GET.
            if getattr(error, "status", 0) not in (400, 403, 405, 501):
                raise
            response = self.send("GET", file, timeout)
        response.close()
        return ObjectInfo(response.size, response.version)

    def open(self) -> io.RawIOBase:
        return _Download(self)

    def list_file_sizes(self) -> dict[str, int]:
        raise StorageError(
            f"Cannot write to {self.name}: a web server is read-only. "
            "Write to a local directory or an object store."
        )


class _Response:
    """A blocking wrapper of an aiohttp response, whose I/O runs in the event loop `loop`."""

    def __init__(self, loop: Any, response: Any) -> None:
        self._loop = loop
        self._response = response
        headers = response.headers
        self.is_partial = response.status == 206
        # If the server compresses anyway, its lengths and ranges refer to the compressed bytes.
        is_uncompressed = headers.get("Content-Encoding", "identity") == "identity"
        self.size: int | None = response.content_length if is_uncompressed else None
        self.version: str = headers.get("ETag") or headers.get("Last-Modified") or ""

    def read(self, size_bytes: int) -> bytes:
        return bytes(sync(self._loop, self._response.content.read, size_bytes))

    def close(self) -> None:
        # aiohttp objects are not thread-safe.
        self._loop.call_soon_threadsafe(self._response.close)


class _Download(io.RawIOBase):
    """A sequential download. After a failure it reconnects, and resumes at the same byte."""

    def __init__(self, remote: HttpDirectory) -> None:
        self._remote = remote
        # The number and the hash of the bytes that have been received.
        self._position = 0
        self._hasher = xxhash.xxh3_64()
        # Set before the request, because `close` also runs if the constructor raises.
        self._response: _Response | None = None
        self._first_response = remote.request(lambda timeout: remote.send("GET", "", timeout))
        self._response = self._first_response
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(self._remote.request(self._read_chunk))
            self._hasher.update(self._unread)
            self._position += len(self._unread)
        data = self._unread[: len(buffer)]
        self._unread = self._unread[len(buffer) :]
        memoryview(buffer)[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._close_response()
        super().close()

    def _read_chunk(self, timeout: float) -> bytes:
        if self._position == self._first_response.size:
            return b""
        try:
            response = self._response or self._reconnect(timeout)
            data = response.read(_READ_BYTES)
            if not data and self._first_response.size:
                raise ConnectionError("The response body is truncated")
        except Exception:
            self._close_response()
            raise
        return data

    def _reconnect(self, timeout: float) -> _Response:
        """Return a response that continues at the current position of the same file version."""
        first = self._first_response
        headers = {}
        # Without a version, a change of the file can be detected only by rereading its start.
        if first.size and first.version:
            headers["Range"] = f"bytes={self._position}-{first.size - 1}"
        try:
            response = self._remote.send("GET", "", timeout, **headers)
        except Exception as error:
            # The range is past the end, so the file has shrunk.
            if getattr(error, "status", 0) == 416:
                raise make_changed_error(self._remote.name) from None
            raise
        self._response = response

        # The size of a partial response excludes the bytes before the range.
        total_bytes = response.size
        if total_bytes and response.is_partial:
            total_bytes += self._position
        has_other_size = None not in (first.size, total_bytes) and first.size != total_bytes
        if has_other_size or response.version != first.version:
            raise make_changed_error(self._remote.name)
        # Any other response starts at byte 0, even if a range was requested.
        if not response.is_partial:
            self._skip_received_bytes(response)
        return response

    def _skip_received_bytes(self, response: _Response) -> None:
        """Read `response` up to the current position, and raise if those bytes have changed."""
        hasher = xxhash.xxh3_64()
        remaining_bytes = self._position
        while remaining_bytes:
            data = response.read(min(remaining_bytes, _READ_BYTES))
            if not data:
                break
            hasher.update(data)
            remaining_bytes -= len(data)
        if hasher.digest() != self._hasher.digest():
            raise make_changed_error(self._remote.name)

    def _close_response(self) -> None:
        response = self._response
        self._response = None
        if response:
            response.close()
