"""`Directory`: the interface to a dataset's files. `storage/opening.py` selects the subclass."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

from shardstream.storage.messages import redact_secrets, wrap_storage_errors

Location = str | os.PathLike[str]
HTTP_SCHEMES = ("http://", "https://")
MISSING_FILE_ERRORS = (FileNotFoundError, NotADirectoryError)


class Directory(ABC):
    """A flat set of files. Every error names its file, and contains no secret.

    A parameter `file` is a name within the directory. The empty name stands for `url` itself.

    Attributes:
        url: The location, which may contain credentials.
        options: The user's storage options.
        name: `url` without secrets, for messages.
        can_list: Whether the user is known to have list permission. Without it, S3 reports a
            missing file as forbidden.
        creates_exclusively: Whether only one of two concurrent `create` calls for the same file
            can succeed, also on different machines.
    """

    is_local = False
    is_http = False
    can_list = False
    creates_exclusively = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = url
        self.options = dict(options)
        self.name = redact_secrets(url)

    def describe(self, file: str) -> str:
        """Return the full name of `file`, for messages."""
        if not file:
            return self.name
        return f"{self.name.rstrip('/')}/{file}"

    def read(self, file: str) -> bytes | None:
        """Return the whole content of `file`, or None if it is missing."""
        return self.read_checked(file, None, 0, lambda data: data)

    def read_checked[T](
        self, file: str, start: int | None, stop: int, check: Callable[[bytes | None], T]
    ) -> T:
        """Read a byte range of `file`, and return `check(data)`.

        Args:
            file: The file to read.
            start: The offset of the first byte, or None to read the whole file.
            stop: The offset after the last byte.
            check: Gets the data, or None if the file is missing. If it raises
                `DamagedDataError`, a remote read is retried.
        """
        with self.wrap_errors("read", file), suppress(*MISSING_FILE_ERRORS):
            return self._read(file, start, stop, check)
        return check(None)

    def peek(self, file: str, size_bytes: int) -> bytes | None:
        """Return the first `size_bytes` of `file`, which is likely to be missing, or None."""
        return self.read_checked(file, 0, size_bytes, lambda data: data)

    def exists(self, file: str) -> bool:
        """Return whether `file` exists now."""
        # fsspec's `exists` answers from cached listings, which may be stale.
        return self.peek(file, 1) is not None

    @abstractmethod
    def _read[T](self, file: str, start: int | None, stop: int, check: Callable[[bytes], T]) -> T:
        """Implement `read_checked`, but raise one of `MISSING_FILE_ERRORS` for a missing file."""

    @abstractmethod
    def get_size(self, file: str) -> int | None:
        """Return the size of `file` in bytes, or None if it is missing."""

    @abstractmethod
    def list_file_sizes(self) -> dict[str, int]:
        """Return the size in bytes of each file, by name. Readers never need a listing."""

    @abstractmethod
    def create(self, file: str, data: bytes, is_durable: bool = True) -> bool:
        """Write `data` to the new file `file`. If `is_durable`, flush it to the disk.

        Return False if the file exists. An attempt of this call that timed out may have created it.
        """

    @abstractmethod
    def replace(self, file: str, data: bytes) -> None:
        """Write `data` to `file` atomically, whether or not the file exists."""

    @abstractmethod
    def delete(self, file: str) -> None:
        """Delete `file` if it exists."""

    def sync(self) -> None:  # noqa: B027
        """Make the directory's current entries survive a power failure."""

    def take_staged(self, files: Iterable[str]) -> dict[str, Any]:
        """Remove and return the upload records of `files`, for the process that commits."""
        return {}

    def wrap_errors(self, action: str, file: str) -> AbstractContextManager[None]:
        """Return a context that reports any failure as "Cannot `action` `file`"."""
        return wrap_storage_errors(f"{action} {self.describe(file)}", self.url, self.options)
