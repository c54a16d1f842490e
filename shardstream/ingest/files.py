"""The byte sources of a corpus: files, globs, URLs, pipes, and members of archives."""

import bz2
import copy
import glob
import gzip
import io
import lzma
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import PurePosixPath
from typing import Any, BinaryIO

from shardstream.errors import InaccessiblePathError, UnreadableError
from shardstream.format.wire import compute_hex_hash
from shardstream.ingest import archives
from shardstream.ingest.pipes import PipeGroup, PipeReader
from shardstream.ingest.sniffing import check_not_lfs_pointer
from shardstream.storage.directory import HTTP_SCHEMES
from shardstream.storage.messages import redact_secrets, wrap_storage_errors
from shardstream.storage.opening import Storage
from shardstream.storage.patterns import expand_pattern, sort_matches
from shardstream.storage.range_file import ObjectInfo

STDIN = "-"
_READ_BYTES = 2**21
_FINGERPRINT_BYTES = 2**12
_MAX_LFS_POINTER_BYTES = 200
# These paths mean something else, or nothing, in another process.
_PROCESS_LOCAL_PREFIXES = ("memory://", "/dev/fd/", "/dev/stdin", "/proc/")
_MEMBER_SPEC = re.compile(r"(.+?\.(?:zip|tgz|tar(?:\.\w+)?)(?:\?.*?)?)::(.+)", re.IGNORECASE)
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # Unlike zstandard's reader, this detects a truncated stream. 31 supports `zstd --long`.
    ".zst": lambda file: zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31}),
}


def _get_compression_suffix(name: str) -> str:
    suffix = PurePosixPath(name.lower()).suffix
    return suffix if suffix in _DECOMPRESSORS else ""


def _get_format_suffix(name: str) -> str:
    path = PurePosixPath(name.lower())
    if path.suffix == ".tgz":
        return ".tar"
    if path.suffix in _DECOMPRESSORS:
        return path.with_suffix("").suffix
    return path.suffix


class InputFile:
    """One file, or one member of an archive. Every read error includes its name.

    Args:
        path: A local path, a URL, or `STDIN`.
        member: The name of a member, if `path` is an archive.
        storage: The options for remote access.

    Attributes:
        name: The name for messages, without the secrets of a URL.
        suffix: The lowercase suffix of the format, ignoring that of the compression.
        size_bytes: The stored size, if `path` is a local regular file.
        is_pipe: The data can be read only once.
        line_offset: The number of lines that precede this excerpt.
        row_groups: The row groups of this excerpt, or None for all.
    """

    def __init__(self, path: str, member: str | None, storage: Storage) -> None:
        self.path = path
        self._member = member
        self._storage = storage
        self._remote = storage.open_remote(path) if "://" in path else None
        # The "outer" file is the one at `path`: for a member, it is the archive.
        self._outer_name = "standard input" if path == STDIN else redact_secrets(path)
        self.name = self._outer_name
        if member:
            self.name += f"::{member}"
        self.suffix = _get_format_suffix(member or self._outer_name)
        self.size_bytes: int | None = None
        self.is_pipe = path == STDIN
        self.line_offset = 0
        self.row_groups: range | None = None
        self._completed_bytes = 0
        self._pipe: PipeReader | None = None
        self._local_stream: Any = None
        self._pinned_info: ObjectInfo | None = None
        self._read_excerpt: Callable[[InputFile], Iterable[bytes]] | None = None
        if not (self._remote or self.is_pipe):
            self._inspect_local_file(path)

    def _inspect_local_file(self, path: str) -> None:
        with self._wrap_errors():
            status = os.stat(path)
        # Workers may have another working directory.
        self.path = os.path.abspath(path)
        self.is_pipe = stat.S_ISFIFO(status.st_mode)
        if not stat.S_ISREG(status.st_mode):
            return
        self.size_bytes = status.st_size
        if 0 < self.size_bytes < _MAX_LFS_POINTER_BYTES:
            with self._wrap_errors(), open(path, "rb") as stream:
                check_not_lfs_pointer(stream.read(), self.name)

    def with_suffix(self, suffix: str) -> InputFile:
        """Return the sibling file or member whose format suffix is `suffix`."""
        name = self._member or self.path
        separator = query = ""
        if self._is_http and not self._member:
            name, separator, query = name.partition("?")
        stem, _, compression_suffix = name.rpartition(self.suffix)
        name = stem + suffix + compression_suffix + separator + query
        if self._member:
            return InputFile(self.path, name, self._storage)
        return InputFile(name, None, self._storage)

    @property
    def is_shareable(self) -> bool:
        """Whether another process can read this file without reading other data first."""
        if self._member or self.path.startswith(_PROCESS_LOCAL_PREFIXES):
            return False
        return bool(self._remote) or self.size_bytes is not None

    @property
    def can_split(self) -> bool:
        """Whether another process can start reading at any byte offset."""
        is_sequential = bool(_get_compression_suffix(self._outer_name)) or self._is_http
        return self.is_shareable and not is_sequential

    @property
    def is_compressed(self) -> bool:
        has_compression_suffix = bool(_get_compression_suffix(self._outer_name))
        return has_compression_suffix or self.suffix in (".parquet", ".pq")

    @property
    def is_excerpt(self) -> bool:
        """Whether this is a range of the file's lines."""
        return self._read_excerpt is not None

    @property
    def stored_bytes(self) -> int | None:
        """The stored size, if it is known without a request."""
        if self._pinned_info:
            return self._pinned_info.size
        return self.size_bytes

    @property
    def is_member(self) -> bool:
        return bool(self._member)

    @property
    def qualified_path(self) -> str:
        """The path with the member's name, which identifies this file."""
        if self._member:
            return f"{self.path}::{self._member}"
        return self.path

    def fetch_size(self) -> int | None:
        """Return the stored size in bytes, or None for a member. This may send a request."""
        if self._member:
            return None
        if self._remote:
            return self._fetch_info().size
        return self.size_bytes

    def pin_version(self) -> InputFile:
        """Return a copy that records the file's current version, for `check_unchanged`."""
        pinned = copy.copy(self)
        pinned._pinned_info = self._fetch_info()
        return pinned

    def check_unchanged(self) -> None:
        """Raise unless this process sees the version that was pinned."""
        try:
            info = self._fetch_info()
        except UnreadableError as error:
            raise InaccessiblePathError(error.problem) from None
        if info != self._pinned_info:
            raise self.make_changed_error()

    def make_changed_error(self) -> UnreadableError:
        return UnreadableError(
            f"{self.name} changed during the write, or differs between machines. "
            "Do not modify it, and give every worker the same file at that path or URL."
        )

    def _fetch_info(self) -> ObjectInfo:
        remote = self._remote
        with self._wrap_errors():
            if remote:
                return remote.request(lambda timeout: remote.stat("", timeout))
            # Copies of a local file on other machines have other modification times, so its
            # version is a hash of its first and last bytes.
            with open(self.path, "rb") as stream:
                prefix = stream.read(_FINGERPRINT_BYTES)
                size_bytes = stream.seek(0, os.SEEK_END)
                stream.seek(max(size_bytes - _FINGERPRINT_BYTES, 0))
                version = compute_hex_hash(prefix + stream.read(_FINGERPRINT_BYTES))
                return ObjectInfo(size_bytes, version)

    def create_excerpt(
        self,
        line_offset: int = 0,
        read_excerpt: Callable[[InputFile], Iterable[bytes]] | None = None,
        row_groups: range | None = None,
    ) -> InputFile:
        """Return a part of the file or, with no arguments, the entire file.

        Args:
            line_offset: The number of lines that precede the excerpt.
            read_excerpt: Yields the bytes of the excerpt's lines.
            row_groups: The excerpt's row groups, for a format that has them.
        """
        excerpt = copy.copy(self)
        excerpt.line_offset = line_offset
        excerpt._read_excerpt = read_excerpt
        excerpt.row_groups = row_groups
        return excerpt

    def __getstate__(self) -> dict[str, Any]:
        # Open streams belong to this object alone: copies and workers open their own.
        return {**self.__dict__, "_local_stream": None, "_pipe": None}

    def get_position_bytes(self) -> int:
        """Return how much of `size_bytes` has been read."""
        if self._local_stream and self.size_bytes:
            return int(self._local_stream.tell())
        return self._completed_bytes

    def connect_pipe(self, group: PipeGroup) -> None:
        """If this is a pipe, open it as a member of `group`."""
        if not self.is_pipe or self._pipe is not None:
            return
        with self._wrap_errors():
            if self.path == STDIN:
                descriptor = os.dup(sys.stdin.fileno())
            else:
                # Do not wait for the producer, which may open another pipe first.
                descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
                os.set_blocking(descriptor, True)
            self._pipe = group.add_pipe(open(descriptor, "rb"))  # noqa: SIM115

    def read_chunks(self) -> Iterator[bytes]:
        """Yield the decompressed content, in chunks that are never empty."""
        if self._read_excerpt:
            yield from self._read_excerpt(self)
            return
        with self.open() as stream:
            read = stream.read
            if self.is_pipe:
                # Yield what a slow producer has written so far.
                read = getattr(stream, "read1", read)
            yield from iter(partial(read, _READ_BYTES), b"")

    @contextmanager
    def open(self, seekable: bool = False) -> Iterator[BinaryIO]:
        """Yield a stream of the decompressed bytes. `seekable` may require a temporary copy."""
        with self._wrap_errors(), ExitStack() as stack:
            stream = self._open_outer(stack, seekable and not self._member)
            if self._member:
                # Callbacks run in reverse order, so this one runs after the member is closed.
                if not self._is_zip:
                    stack.push(partial(_drain_stream, stream))
                stream = archives.open_member(
                    stream, self._is_zip, self._member, self._outer_name, stack
                )
                stream = _decompress_stream(stream, self._member, stack)
                if seekable:
                    stream = _spool_stream(stream, stack)
            yield stream
        self._completed_bytes = self.size_bytes or 0

    def list_members(self) -> list[str]:
        """Return the names of the regular files in this archive."""
        with self._wrap_errors(), ExitStack() as stack:
            return archives.list_members(self._open_outer(stack, seekable=False), self._is_zip)

    @property
    def _is_zip(self) -> bool:
        return _get_format_suffix(self._outer_name) == ".zip"

    @property
    def _is_http(self) -> bool:
        return self.path.startswith(HTTP_SCHEMES)

    def _open_outer(self, stack: ExitStack, seekable: bool) -> Any:
        # Standard input only joins a group when it is read beside other pipes.
        if self.path != STDIN:
            self.connect_pipe(PipeGroup())
        raw_stream: Any
        if self._remote:
            raw_stream = stack.enter_context(io.BufferedReader(self._remote.open()))
        elif self._pipe is not None:
            raw_stream = stack.enter_context(io.BufferedReader(self._pipe))
            self._pipe = None
        elif self.path == STDIN:
            raw_stream = sys.stdin.buffer
        else:
            raw_stream = stack.enter_context(open(self.path, "rb"))  # noqa: SIM115
            self._local_stream = raw_stream
            stack.callback(setattr, self, "_local_stream", None)
        stream = _decompress_stream(raw_stream, self._outer_name, stack)
        can_seek = stream is raw_stream and not (self._is_http or self.is_pipe)
        # A zip archive has its directory at the end, so it always requires seeking.
        if (seekable or self._is_zip) and not can_seek:
            return _spool_stream(stream, stack)
        return stream

    def _wrap_errors(self) -> AbstractContextManager[None]:
        remedy = "Check the path, and that the file is complete and matches its suffix."
        return wrap_storage_errors(
            f"read {self.name}", self.path, self._storage.options, UnreadableError, remedy
        )


def _drain_stream(stream: Any, error_type: object, *_: object) -> None:
    """An exit callback that reads to the end, where a compressed tar's checksum is verified."""
    while not error_type and stream.read(_READ_BYTES):
        pass


def _decompress_stream(stream: Any, name: str, stack: ExitStack) -> Any:
    decompress = _DECOMPRESSORS.get(_get_compression_suffix(name))
    if decompress is None:
        return stream
    return stack.enter_context(decompress(stream))


def _spool_stream(stream: Any, stack: ExitStack) -> Any:
    spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, spool)
    spool.seek(0)
    return spool


def _is_text(file: InputFile) -> bool:
    # `tar` is also a language code. A tar archive has NULs in its first header.
    if file.is_pipe:
        return False
    with file.open() as stream:
        return b"\0" not in stream.read(512)


def find_input_files(
    spec: str, storage: Storage, is_single_file: Callable[[InputFile], bool] = _is_text
) -> list[InputFile]:
    """Return the files that `spec` names.

    Args:
        spec: `PATH` or `ARCHIVE::MEMBER`. Both parts may be globs.
        storage: The options for remote access.
        is_single_file: Whether a `.tar` for which no member is named is itself the input.
    """
    path_pattern = spec
    member_pattern = ""
    match = _MEMBER_SPEC.fullmatch(spec)
    if match:
        path_pattern, member_pattern = match.groups()
    files = []
    for path in expand_pattern(path_pattern, storage):
        file = InputFile(path, None, storage)
        is_archive = file.suffix in (".zip", ".tar")
        if file.suffix == ".tar" and not member_pattern:
            is_archive = not is_single_file(file)
        if not is_archive:
            files.append(file)
        elif member_pattern and not glob.has_magic(member_pattern):
            # Listing a tar reads all of it, which an exact name does not require.
            files.append(InputFile(path, member_pattern, storage))
        else:
            names = archives.select_members(file.list_members(), member_pattern, file.name)
            for name in sort_matches(names, member_pattern):
                files.append(InputFile(path, name, storage))
    return files
