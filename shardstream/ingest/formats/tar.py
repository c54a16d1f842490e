"""A streaming tar reader. For archives of many small files, `tarfile` would dominate the time."""

import re
from collections.abc import Callable, Iterator
from zlib import adler32

from shardstream.errors import InputError
from shardstream.ingest.archives import MAX_HEADER_BYTES
from shardstream.ingest.files import InputFile

_BLOCK_BYTES = 512
_END_MARKER = bytes(_BLOCK_BYTES)
# The values of a header's type flag.
_REGULAR_FILE_TYPES = b"0\x007"
_PAX_TYPE = ord("x")
_LONG_NAME_TYPE = ord("L")
# A directory, a global PAX header, a long link name, and a volume label.
_IGNORED_TYPES = b"5gKV"
_PAX_ENTRY = re.compile(rb"^\d+ (path|size)=(.*)$", re.MULTILINE)


class _ReadBuffer:
    """A window of a file's bytes. `offset` is the position of its first byte in the file."""

    def __init__(self, file: InputFile) -> None:
        self.offset = 0
        self._chunks = file.read_chunks()
        self._data = b""

    def refill(self, start: int, min_bytes: int) -> bytes:
        """Discard the bytes before `start`, and return `min_bytes`, or all that remain."""
        parts = [self._data[start:]]
        self.offset += start
        buffered_bytes = len(parts[0])
        while buffered_bytes < min_bytes:
            chunk = next(self._chunks, b"")
            if not chunk:
                break
            parts.append(chunk)
            buffered_bytes += len(chunk)
        self._data = b"".join(parts)
        return self._data


def read_tar(file: InputFile, get_max_bytes: Callable[[str], int]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each regular file. Raise if the end marker is missing.

    Args:
        file: The tar archive.
        get_max_bytes: Returns the size limit for a member's name.
    """
    buffer = _ReadBuffer(file)
    data = b""
    start = 0
    is_after_end_marker = False
    # The path and size from an extended header, which apply to the next member.
    overrides: dict[bytes, bytes] = {}
    while True:
        if start + _BLOCK_BYTES > len(data):
            data = buffer.refill(start, _BLOCK_BYTES)
            start = 0
            if is_after_end_marker and not data.strip(b"\0") and len(data) < _BLOCK_BYTES:
                return
        header = data[start : start + _BLOCK_BYTES]
        # Another archive may follow the end marker, if tars were concatenated.
        is_after_end_marker = header == _END_MARKER
        if is_after_end_marker:
            start += _BLOCK_BYTES
            continue
        try:
            size = _parse_size(header, overrides)
            type_flag = header[156]
        except IndexError, ValueError:
            raise _make_corruption_error(file, buffer.offset + start) from None
        # No limit is below MAX_HEADER_BYTES, so small members skip this check.
        if size > MAX_HEADER_BYTES:
            name = _parse_name(header, overrides) if type_flag in _REGULAR_FILE_TYPES else ""
            max_bytes = get_max_bytes(name) if name else MAX_HEADER_BYTES
            if size > max_bytes:
                raise InputError(
                    f"{name or 'a header'} takes {size:,} bytes, and the limit is "
                    f"{max_bytes:,}. A shard holds a few small files for each sample.",
                    location=file.name,
                )
        # The content is padded to a multiple of the block size.
        entry_bytes = _BLOCK_BYTES + size + -size % _BLOCK_BYTES
        if start + entry_bytes > len(data):
            data = buffer.refill(start, entry_bytes)
            start = 0
            if entry_bytes > len(data):
                raise _make_corruption_error(file, buffer.offset + len(data))
        content = data[start + _BLOCK_BYTES : start + _BLOCK_BYTES + size]
        start += entry_bytes
        if type_flag == _PAX_TYPE:
            overrides = {}
            # Most PAX headers have only a modification time, and need no regular expression.
            if b" path=" in content or b" size=" in content:
                overrides = dict(_PAX_ENTRY.findall(content))
        elif type_flag == _LONG_NAME_TYPE:
            overrides = {b"path": content.rstrip(b"\0")}
        elif type_flag in _REGULAR_FILE_TYPES:
            yield _parse_name(header, overrides), content
            overrides = {}
        elif type_flag in _IGNORED_TYPES:
            overrides = {}
        else:
            raise InputError(
                f"{_parse_name(header, overrides)} is a link or a special file. "
                "Make the shard of plain files, as tar --dereference --hard-dereference does.",
                location=file.name,
            )


def _parse_size(header: bytes, overrides: dict[bytes, bytes]) -> int:
    """Return the member's size in bytes. Raise `ValueError` if `header` is corrupt."""
    # The checksum is the sum of the header's bytes, with its own field as spaces. The low half of
    # Adler-32 is that sum modulo 65521, and is much faster than `sum`.
    checksum = adler32(header[156:], adler32(header[:148], 8 * ord(" "))) & 0xFFFF
    if len(header) < _BLOCK_BYTES or int(header[148:156].strip(b"\0 "), 8) % 65521 != checksum:
        raise ValueError
    size = (
        int(overrides[b"size"]) if b"size" in overrides else int(header[124:136].strip(b"\0 "), 8)
    )
    if size < 0:
        raise ValueError
    return size


def _parse_name(header: bytes, overrides: dict[bytes, bytes]) -> str:
    name = header[:100].partition(b"\0")[0]
    # The ustar format stores the start of a long path in a separate field.
    if header[345] and header[257:263] == b"ustar\0":
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    return overrides.get(b"path", name).decode("utf-8", "surrogateescape")


def _make_corruption_error(file: InputFile, offset: int) -> InputError:
    return InputError(
        f"{file.name} is cut short or broken at byte {offset:,} of the tar, or is not a tar. "
        "Restore it from a copy, and check that its suffix matches its compression."
    )
