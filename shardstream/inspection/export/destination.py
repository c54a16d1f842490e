"""Output files that are staged, and published only after all of them are complete."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
from fsspec.core import url_to_fs

from shardstream.errors import DatasetExistsError, format_option
from shardstream.storage.directory import MISSING_FILE_ERRORS
from shardstream.storage.messages import redact_secrets, wrap_storage_errors
from shardstream.storage.opening import Storage
from shardstream.storage.remote import RemoteDirectory

STDOUT = "-"
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


def is_stream(url: str) -> bool:
    """Return whether `url` is standard output, a pipe or a device, which cannot be staged."""
    return url == STDOUT or (
        os.path.exists(url) and not (os.path.isfile(url) or os.path.isdir(url))
    )


class Destination:
    """The output files of an export, staged in a temporary directory until `publish`.

    Existing files are replaced only if `overwrite` is true. `stack` deletes the directory.
    """

    def __init__(self, overwrite: bool, stack: ExitStack) -> None:
        self._overwrite = overwrite
        self._stack = stack
        self._staging_directory: Path | None = None
        self._stale_urls: list[str] = []
        self.staged_files: dict[str, Path] = {}  # by final URL

    @contextmanager
    def open(self, url: str) -> Iterator[Any]:
        """Yield a binary file for `url`. A staged file is compressed according to its suffix."""
        if url == STDOUT:
            yield sys.stdout.buffer
            return
        with _wrap_write_errors(url), ExitStack() as stack:
            if is_stream(url):
                yield stack.enter_context(open(url, "wb"))
                return
            self._check_writable(url)
            if self._staging_directory is None:
                self._staging_directory = self._create_staging_directory(url)
            staged_file = self._staging_directory / str(len(self.staged_files))
            self.staged_files[url] = staged_file
            # Redaction removes a query string, which would hide the suffix.
            codec = CODECS.get(PurePosixPath(redact_secrets(url)).suffix)
            yield stack.enter_context(pa.output_stream(staged_file, codec))

    def _check_writable(self, url: str) -> None:
        entry_type = _call_file_system(url, _get_entry_type)
        if entry_type == "directory":
            raise DatasetExistsError(f"{redact_secrets(url)} exists. Name a file, not a directory.")
        if entry_type and not self._overwrite:
            raise DatasetExistsError(
                f"{redact_secrets(url)} exists. "
                f"To replace it, pass {format_option('overwrite', True)}."
            )

    def _create_staging_directory(self, url: str) -> Path:
        # On the file system of a local `url`, publishing is a rename and not a copy.
        parent = None
        local_path = _get_local_path(url)
        if local_path:
            parent = os.path.dirname(local_path)
            os.makedirs(parent, exist_ok=True)
        directory = tempfile.TemporaryDirectory(prefix=".unfinished-", dir=parent)
        return Path(self._stack.enter_context(directory))

    def schedule_deletion(self, url: str) -> bool:
        """Return whether `url` exists. If it does, `publish` deletes it."""
        with _wrap_write_errors(url):
            if not _call_file_system(url, _get_entry_type):
                return False
        if not self._overwrite:
            raise DatasetExistsError(
                f"{redact_secrets(url)} exists.",
                remedy=f"To remove it, pass {format_option('overwrite', True)}.",
            )
        self._stale_urls.append(url)
        return True

    def publish(self) -> None:
        """Delete the stale files, then move or upload each staged file to its URL."""
        for url in self._stale_urls:
            with _wrap_write_errors(url):
                _call_file_system(url, lambda file_system, path: file_system.rm_file(path))
        for url, staged_file in self.staged_files.items():
            with _wrap_write_errors(url):
                local_path = _get_local_path(url)
                if local_path:
                    os.makedirs(os.path.dirname(local_path), exist_ok=True)
                    shutil.move(staged_file, local_path)
                else:
                    _call_file_system(url, partial(_upload_file, staged_file))


def _get_local_path(url: str) -> str | None:
    if not Storage().open_directory(url).is_local:
        return None
    _, path = url_to_fs(url)
    # Resolving a symbolic link replaces its target and keeps the link.
    return str(os.path.realpath(path))


def _call_file_system[T](url: str, operation: Callable[[Any, str], T]) -> T:
    """Return `operation(file_system, path)` for `url`, with retries if it is remote."""
    directory = Storage().open_directory(url)
    if isinstance(directory, RemoteDirectory):
        return directory.request(lambda timeout: operation(*directory.locate("", 4 * timeout)))
    return operation(*url_to_fs(url))


def _get_entry_type(file_system: Any, path: str) -> str | None:
    """Return fsspec's type of `path`, such as "file" or "directory", or None if it is missing."""
    with suppress(*MISSING_FILE_ERRORS):
        return str(file_system.info(path)["type"])
    return None


def _upload_file(file: Path, file_system: Any, path: str) -> None:
    file_system.put_file(str(file), path)


def _wrap_write_errors(url: str) -> AbstractContextManager[None]:
    return wrap_storage_errors(f"write {redact_secrets(url)}", url, {})
