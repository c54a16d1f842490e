"""`RemoteDirectory`: a directory on any fsspec file system, where every request is retried."""

import io
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from fsspec.config import conf

from shardstream.errors import StorageError
from shardstream.storage.clients import open_file_system
from shardstream.storage.directory import MISSING_FILE_ERRORS, Directory
from shardstream.storage.failures import RequestFailure
from shardstream.storage.range_file import ObjectInfo, RangeFile
from shardstream.storage.retries import Permission, Retries, ServerState

# Each file system reports an object's version under one of these keys.
_VERSION_KEYS = ("ETag", "etag", "generation", "last_modified", "mtime", "modify", "created")
# No client reports an upload's progress, so a stall is detected by the total time.
_MIN_UPLOAD_BYTES_PER_SECOND = 100_000
_LARGE_UPLOAD_BYTES = 2**20


class RemoteDirectory(Directory):
    """A remote directory. Methods with a `timeout`, in seconds, make a single attempt.

    Args:
        url: The location, with its scheme.
        options: The storage options for fsspec.
        retries: The retry policy.
        server: The state of the host, which other directories may share.
    """

    def __init__(
        self, url: str, options: Mapping[str, Any], retries: Retries, server: ServerState
    ) -> None:
        super().__init__(url, options)
        self._retries = retries
        self._server = server
        # By process id and timeout. A file system does not survive a fork.
        self._file_systems: dict[tuple[int, float], tuple[Any, str]] = {}

    def request[T](self, call: Callable[[float], T], permission: Permission = "read") -> T:
        """Return `call(timeout_seconds)`, with retries. `permission` is what `call` requires."""

        def run_attempt(timeout: float) -> T:
            try:
                return call(timeout)
            except Exception as error:
                failure = RequestFailure(error)
                # Not every client maps a 404 to FileNotFoundError.
                if failure.status == 404:
                    raise FileNotFoundError(self.name) from None
                # adlfs raises FileExistsError for conflicts of other kinds too.
                if failure.azure_conflict_code not in (None, "BlobAlreadyExists"):
                    raise OSError(f"Azure answered 409 {failure.azure_conflict_code}") from error
                raise

        return self._retries.run(run_attempt, self._server, self._reset_clients, permission)

    def fetch(self, file: str, start: int | None, stop: int, timeout: float) -> bytes:
        """Return the bytes of `file` from `start` to `stop`, or all if `start` is None."""
        fs, path = self.locate(file, timeout)
        keywords: dict[str, Any] = {}
        if start is not None:
            keywords = {"start": start, "end": stop}
            # A synchronous file system reads through a buffered file, 5 MiB for each range.
            if not fs.async_impl:
                keywords["cache_type"] = "none"
        return bytes(fs.cat_file(path, **keywords))

    def stat(self, file: str, timeout: float) -> ObjectInfo:
        """Return the current size and version of `file`."""
        fs, path = self.locate(file, timeout)
        fs.invalidate_cache()
        info = fs.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError("It is a directory")
        return ObjectInfo(int(info["size"]), repr([info.get(key) for key in _VERSION_KEYS]))

    def open(self) -> io.RawIOBase:
        """Open the URL itself as a file, whose reads raise if the object changes."""
        return RangeFile(self)

    def glob(self) -> list[str]:
        """Treat the URL as a pattern, and return the URLs that match it."""

        def find_matches(timeout: float) -> list[str]:
            fs, pattern = self._get_file_system(timeout)
            fs.invalidate_cache()
            # An object's name may contain wildcard characters, and then it is taken literally.
            if fs.exists(pattern):
                return [self.url]
            matches = fs.glob(pattern)
            # The URL up to the first wildcard is kept as it was written, because it may contain
            # a host and a login, which fsspec strips from paths.
            wildcard_index = min(f"{pattern}*?[".index(wildcard) for wildcard in "*?[")
            pattern_tail = pattern.rstrip("/")[wildcard_index:]
            url = self.url.rstrip("/")
            if not url.endswith(pattern_tail):
                return [fs.unstrip_protocol(path) for path in matches]
            url_prefix = url.removesuffix(pattern_tail)
            prefix_length = len(pattern[:wildcard_index].lstrip("/"))
            return [url_prefix + path.lstrip("/")[prefix_length:] for path in matches]

        return self.request(find_matches, "list")

    def _read[T](self, file: str, start: int | None, stop: int, check: Callable[[bytes], T]) -> T:
        return self.request(lambda timeout: check(self.fetch(file, start, stop, timeout)))

    def peek(self, file: str, size_bytes: int) -> bytes | None:
        def fetch_start(timeout: float) -> bytes | None:
            try:
                return self.fetch(file, 0, size_bytes, timeout)
            except Exception as error:
                # S3 reports a missing object as forbidden to a user without list permission.
                if not self.can_list and RequestFailure(error).may_be_missing:
                    return None
                raise

        with self.wrap_errors("read", file), suppress(*MISSING_FILE_ERRORS):
            return self.request(fetch_start)
        return None

    def get_size(self, file: str) -> int | None:
        with self.wrap_errors("read", file), suppress(*MISSING_FILE_ERRORS):
            return self.request(lambda timeout: self.stat(file, timeout)).size
        return None

    def list_file_sizes(self) -> dict[str, int]:
        def list_files(timeout: float) -> dict[str, int]:
            fs, path = self.locate("", timeout)
            fs.invalidate_cache()
            files = (info for info in fs.ls(path, detail=True) if info["type"] == "file")
            return {info["name"].rpartition("/")[2]: int(info["size"]) for info in files}

        with self.wrap_errors("list", ""), suppress(*MISSING_FILE_ERRORS):
            return self.request(list_files, "list")
        return {}

    def create(self, file: str, data: bytes, is_durable: bool = True) -> bool:
        def upload_if_absent(timeout: float) -> bool:
            try:
                self._upload(file, data, timeout, mode="create")
            except Exception as error:
                failure = RequestFailure(error)
                if failure.azure_conflict_code not in (None, "BlobAlreadyExists"):
                    raise
                # 412 is the response to a failed If-None-Match precondition.
                if isinstance(error, FileExistsError) or failure.status == 412:
                    return False
                if failure.status == 501 or "NotImplemented" in str(error.__cause__):
                    raise self.make_create_only_error() from None
                raise
            return True

        with self.wrap_errors("write", file):
            return self.request(upload_if_absent, "write")

    def make_create_only_error(self) -> StorageError:
        """Return the error for a store that rejects or ignores conditional writes."""
        return StorageError(
            f"The store of {self.name} has no create-only writes (If-None-Match), without which a "
            "delayed request or another writer could undo this write. Write to a local directory, "
            "and copy that to an empty prefix in the store, with the manifest files last."
        )

    def replace(self, file: str, data: bytes) -> None:
        with self.wrap_errors("write", file):
            self.request(lambda timeout: self._upload(file, data, timeout), "write")

    def delete(self, file: str) -> None:
        def remove_file(timeout: float) -> None:
            fs, path = self.locate(file, timeout)
            fs.rm_file(path)

        with self.wrap_errors("delete", file), suppress(*MISSING_FILE_ERRORS):
            self.request(remove_file, "write")

    def _upload(self, file: str, data: bytes, timeout: float, **keywords: Any) -> None:
        inactivity_timeout = timeout
        # A large object takes a while to leave the socket buffers after its last byte is sent.
        if len(data) > _LARGE_UPLOAD_BYTES:
            inactivity_timeout *= 4
        fs, path = self.locate(file, inactivity_timeout)
        # An asynchronous file system takes `timeout`, and cancels the request in its event loop.
        if fs.async_impl:
            backoff_factor = timeout / self._retries.timeout_seconds
            transfer_seconds = backoff_factor * len(data) / _MIN_UPLOAD_BYTES_PER_SECOND
            keywords["timeout"] = 4 * timeout + transfer_seconds
        fs.pipe_file(path, data, **keywords)

    def locate(self, file: str, timeout: float) -> tuple[Any, str]:
        """Return the file system that has `timeout`, and the path of `file` in it."""
        fs, root = self._get_file_system(timeout)
        if file and root:
            return fs, f"{root.rstrip('/')}/{file}"
        return fs, file or root

    def _get_file_system(self, timeout: float) -> tuple[Any, str]:
        # The parent's entries stay: collecting one in a forked child would wait for a dead loop.
        key = (os.getpid(), timeout)
        entry = self._file_systems.get(key)
        if entry is None:
            entry = open_file_system(self.url, self.options, timeout)
            self._file_systems[key] = entry
        return entry

    def _reset_clients(self) -> None:
        """Discard this process's file systems, so that the credentials are read again."""
        for process_id, timeout in list(self._file_systems):
            if process_id != os.getpid():
                continue
            # Another thread may have removed the entry.
            entry = self._file_systems.pop((process_id, timeout), None)
            if entry:
                entry[0].clear_instance_cache()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process does not inherit what this one put into fsspec's configuration.
        options = {**conf.get(self.url.partition("://")[0], {}), **self.options}
        return {**self.__dict__, "_file_systems": {}, "options": options}
