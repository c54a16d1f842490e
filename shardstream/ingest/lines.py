"""Text files as Arrow arrays of lines. Only `\\n` ends a line, unless a file has none."""

import codecs
import os
import re
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import InputError, format_option
from shardstream.ingest.files import InputFile
from shardstream.ingest.sniffing import check_is_text
from shardstream.ingest.stats import SKIP_HINT, ReadStats
from shardstream.storage.directory import Location
from shardstream.storage.opening import Storage

MAX_RECORD_BYTES = 16 * 2**20
# With `skip_bad`, this replaces an undecodable byte. The record that contains it is only known
# after parsing, and is skipped then.
DECODE_ERROR_MARKER = "\ufdd0\ufdd1"
codecs.register_error("shardstream", lambda error: (DECODE_ERROR_MARKER, getattr(error, "end", 0)))
_MAX_PEEK_BYTES = 2**16
_NON_ASCII = re.compile(r"[^\0-\x7f]")


def make_too_long_error(location: str) -> InputError:
    """Return the error for a record at `location` that exceeds `MAX_RECORD_BYTES`."""
    return InputError(
        f"the record is longer than the limit of {MAX_RECORD_BYTES:,} bytes. "
        "Split it, and check the file's line ends and quotes.",
        location=location,
    )


def _peek_first_line(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Return a prefix that includes the first line, and an iterator over all of the data."""
    prefix = b""
    for chunk in chunks:
        prefix += chunk
        if b"\n" in chunk or len(prefix) >= _MAX_PEEK_BYTES:
            break
    if not prefix:
        return prefix, chunks
    return prefix, chain([prefix], chunks)


def _read_checked_chunks(file: InputFile, encoding: str) -> Iterator[bytes]:
    prefix, chunks = _peek_first_line(file.read_chunks())
    if not file.line_offset:
        check_is_text(prefix, file.name, encoding)
    yield from chunks


def read_text(file: InputFile, encoding: str, stats: ReadStats | None = None) -> Iterator[str]:
    """Yield the text of `file` in chunks, without a byte order mark.

    An undecodable byte raises, or becomes `DECODE_ERROR_MARKER` if `stats` allows bad records.
    """
    error_handler = "strict"
    if stats and stats.max_bad_fraction is not None:
        error_handler = "shardstream"
    decoder = codecs.getincrementaldecoder(encoding)(error_handler)
    line_number = file.line_offset + 1
    is_file_start = line_number == 1
    chunks = _read_checked_chunks(file, encoding)
    while True:
        data = next(chunks, b"")
        decoder_state = decoder.getstate()
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError as error:
            byte_description = "a byte"
            if isinstance(error, UnicodeDecodeError):
                # Decode the valid prefix again, to count its lines. `error.object` may also
                # include bytes that the decoder buffered from the previous chunk.
                decoder.setstate(decoder_state)
                valid_bytes = max(0, len(data) - len(error.object) + error.start)
                line_number += decoder.decode(data[:valid_bytes]).count("\n")
                byte_description = f"the byte 0x{error.object[error.start]:02x}"
            remedy = _suggest_encoding_remedy(data, encoding)
            if stats:
                remedy += f" {SKIP_HINT}"
            raise InputError(
                f"{byte_description} is not {encoding}.",
                location=f"{file.name}, line {line_number:,}",
                remedy=remedy,
            ) from None
        line_number += text.count("\n")
        if text:
            if is_file_start:
                text = text.removeprefix("\ufeff")
                is_file_start = False
            yield text
        if not data:
            return


def _suggest_encoding_remedy(data: bytes, encoding: str) -> str:
    # If the file has valid multi-byte characters, another encoding would corrupt them.
    if is_utf8(encoding) and _NON_ASCII.search(data.decode(errors="ignore")):
        return "Other text in the file is, so correct this line."
    return f"Name the file's encoding with {format_option('encoding')}."


def is_utf8(encoding: str) -> bool:
    """Return whether `encoding` is an alias of UTF-8."""
    return codecs.lookup(encoding).name == "utf-8"


def read_lines(
    file: InputFile, encoding: str = "utf-8", stats: ReadStats | None = None
) -> Iterator[pa.Array]:
    """Yield runs of lines, without their line ends. The parameters are those of `read_text`."""
    chunks: Iterator[bytes]
    if is_utf8(encoding):
        # Arrow validates UTF-8 without decoding it.
        chunks = _read_checked_chunks(file, encoding)
    else:
        chunks = map(str.encode, read_text(file, encoding, stats))
    prefix, chunks = _peek_first_line(chunks)
    prefix = prefix.rstrip(b"\r\n")
    line_offset = file.line_offset
    # Some spreadsheet programs end each line with only a carriage return.
    if not line_offset and b"\r" in prefix and b"\n" not in prefix:
        chunks = _convert_carriage_returns(chunks, file.name)

    partial_line = b""
    for chunk in chunks:
        data = partial_line + chunk
        # Only the first line can span several chunks, so no other can exceed the limit.
        if len(data) > MAX_RECORD_BYTES and data.find(b"\n", 0, MAX_RECORD_BYTES + 1) < 0:
            raise make_too_long_error(f"{file.name}, line {line_offset + 1:,}")
        end = data.rfind(b"\n") + 1
        partial_line = data[end:]
        if end:
            lines = _split_lines(data, end - 1, file, line_offset, stats)
            line_offset += len(lines)
            yield lines
    # The last line may lack a newline. A file with only a byte order mark has no lines.
    if partial_line and (line_offset or partial_line != codecs.BOM_UTF8):
        yield _split_lines(partial_line, len(partial_line), file, line_offset, stats)


def _convert_carriage_returns(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Replace each `\\r` with `\\n`, unless the start of the file has a `\\n` too."""
    prefix = b""
    for chunk in chunks:
        prefix += chunk
        if len(prefix) >= _MAX_PEEK_BYTES:
            break
    if b"\n" in prefix.rstrip(b"\r\n") or prefix.endswith(b"\n"):
        yield from chain([prefix], chunks)
        return
    for chunk in chain([prefix], chunks):
        if b"\n" in chunk:
            raise InputError(
                f"{name} ends some lines in \\r and others in \\n. Save it with \\n alone."
            )
        yield chunk.replace(b"\r", b"\n")


def _split_lines(
    data: bytes, end: int, file: InputFile, line_offset: int, stats: ReadStats | None
) -> pa.Array:
    """Return the lines of `data[:end]`, which follow `line_offset` earlier lines of `file`."""
    start = 0
    if not line_offset and data.startswith(codecs.BOM_UTF8):
        start = len(codecs.BOM_UTF8)
    # Wrap the bytes as a single Arrow string, without copying them.
    bounds = pa.py_buffer(np.array([start, end], np.int32))
    text = pa.StringArray.from_buffers(1, bounds, pa.py_buffer(data))
    try:
        text.validate(full=True)
    except pa.ArrowInvalid:
        # Python's decoder reports the byte and its line, or inserts the marker.
        excerpt = file.create_excerpt(line_offset, lambda _: [data[:end]])
        text = pa.array(["".join(read_text(excerpt, "utf-8", stats))])
    lines = pc.split_pattern(text, "\n").flatten()
    if b"\r" in data:
        return pc.ascii_rtrim(lines, "\r")
    return lines


def read_all_lines(path: Location) -> list[str]:
    """Return the lines of the small UTF-8 file at `path`, without trailing blank lines."""
    runs = read_lines(InputFile(os.fspath(path), None, Storage()))
    lines = [line for run in runs for line in run.to_pylist()]
    while lines and not lines[-1].strip(" \t"):
        lines.pop()
    return lines
