"""Division of text files into ranges of lines, from per-chunk line counts that workers compute."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from shardstream.format.wire import compute_hash
from shardstream.ingest.files import InputFile
from shardstream.ragged import Array, ceil_div, compute_offsets

CHUNK_BYTES = 2**18
_CHUNKS_PER_READ = 8
_CHUNKS_PER_SCAN = 128
_JSON_RECORD_BOUNDARY = re.compile(rb"\}\r?\n(?=\{)")


class LineScan(NamedTuple):
    """The result of scanning a file, with one entry for each chunk of `CHUNK_BYTES`.

    Attributes:
        line_counts: The number of newlines.
        hashes: The hash, with which a worker detects that the file has changed.
        summaries: The result of `LineRule.summarize_chunk`.
    """

    line_counts: Array
    hashes: Array
    summaries: Array

    @classmethod
    def concatenate(cls, scans: Sequence[Self]) -> Self:
        """Combine the `scans` of consecutive parts of one file."""
        return cls(*(np.concatenate(arrays) for arrays in zip(*scans, strict=True)))


class LineRule:
    """Decides between which lines a format may be split. This base class allows any newline."""

    def summarize_chunk(self, chunk: bytes) -> int:
        """Return what `find_boundaries` needs to know about `chunk`. This runs on a worker."""
        return 0

    def find_boundaries(self, scan: LineScan) -> Array:
        """Return for each chunk the 1-based number of a newline to split at, or 0 for none."""
        return np.minimum(scan.line_counts, 1)


class JsonRule(LineRule):
    """Splits between `}` and `{`: in valid JSON, only top-level records meet without a comma."""

    def summarize_chunk(self, chunk: bytes) -> int:
        match = _JSON_RECORD_BOUNDARY.search(chunk)
        if not match:
            return 0
        return chunk.count(b"\n", 0, match.end())

    def find_boundaries(self, scan: LineScan) -> Array:
        return scan.summaries


@dataclass(frozen=True)
class _LineRange:
    """Reads a range of lines from the chunks that contain it.

    Attributes:
        first_chunk: The index of the first chunk.
        hashes: The expected hash of each chunk.
        skip_count: The lines of the first chunk that precede the range.
        line_count: The lines in the range, or None if it extends to the end of the file.
    """

    first_chunk: int
    hashes: Sequence[int]
    skip_count: int
    line_count: int | None

    def __call__(self, file: InputFile) -> Iterator[bytes]:
        skip_count = self.skip_count
        remaining_count = self.line_count
        for chunk_offset, data in _read_chunks(file, self.first_chunk, len(self.hashes)):
            # If the file changed after the scan, the line counts would select the wrong lines.
            expected_hashes = self.hashes[chunk_offset : chunk_offset + _CHUNKS_PER_READ]
            view = memoryview(data)
            for index, expected_hash in enumerate(expected_hashes):
                if compute_hash(view[index * CHUNK_BYTES :][:CHUNK_BYTES]) != expected_hash:
                    raise file.make_changed_error()
            data = data[_find_line_start(data, skip_count) :]
            skip_count = 0
            if remaining_count is not None:
                newline_count = data.count(b"\n")
                if newline_count >= remaining_count:
                    data = data[: _find_line_start(data, remaining_count)]
                remaining_count -= newline_count
            if data:
                yield data


def _find_line_start(data: bytes, line_index: int) -> int:
    """Return the byte offset in `data` that follows `line_index` newlines."""
    if line_index == 0:
        return 0
    newline_offsets = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    return int(newline_offsets[line_index - 1]) + 1


def _read_chunks(
    file: InputFile, first_chunk: int, chunk_count: int
) -> Iterator[tuple[int, bytes]]:
    """Yield several chunks at a time, each time with their offset in chunks from `first_chunk`."""
    with file.open() as stream:
        stream.seek(first_chunk * CHUNK_BYTES)
        for chunk_offset in range(0, chunk_count, _CHUNKS_PER_READ):
            read_count = min(_CHUNKS_PER_READ, chunk_count - chunk_offset)
            yield chunk_offset, stream.read(read_count * CHUNK_BYTES)


def create_scan_tasks(file: InputFile, rule: LineRule) -> list[Callable[[], LineScan]]:
    """Return picklable tasks that together scan the pinned `file` for the boundaries of `rule`."""
    chunk_count = ceil_div(file.stored_bytes or 1, CHUNK_BYTES)
    return [
        partial(_scan_chunks, file, rule, start, min(_CHUNKS_PER_SCAN, chunk_count - start))
        for start in range(0, chunk_count, _CHUNKS_PER_SCAN)
    ]


def _scan_chunks(file: InputFile, rule: LineRule, first_chunk: int, chunk_count: int) -> LineScan:
    file.check_unchanged()
    line_counts = []
    hashes = []
    summaries = []
    for _, data in _read_chunks(file, first_chunk, chunk_count):
        # An empty file counts as one empty chunk.
        for start in range(0, len(data) or 1, CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            line_counts.append(chunk.count(b"\n"))
            hashes.append(compute_hash(chunk))
            summaries.append(rule.summarize_chunk(chunk))
    return LineScan(np.array(line_counts), np.array(hashes, np.uint64), np.array(summaries))


def split_by_lines(
    files: Sequence[InputFile], scans: Sequence[LineScan], rule: LineRule, target_bytes: int
) -> list[tuple[tuple[InputFile, ...], int]]:
    """Divide parallel files at the same lines.

    Args:
        files: The files, whose lines are aligned.
        scans: The scan of each file.
        rule: Decides at which lines the first file may be split.
        target_bytes: The approximate total size of the excerpts of one range.

    Returns:
        For each range of lines, an excerpt of each file and their approximate total size. The list
        is empty if no boundary is suitable.
    """
    # For each file, the number of newlines that precede each chunk.
    line_offsets = [compute_offsets(scan.line_counts) for scan in scans]
    boundaries = rule.find_boundaries(scans[0])
    candidate_lines = (line_offsets[0][:-1] + boundaries)[boundaries > 0]
    # Files of unequal length all end in the last range, whose reader reports the mismatch.
    min_line_count = min(offsets[-1] for offsets in line_offsets)
    candidate_lines = candidate_lines[candidate_lines < min_line_count]
    # The approximate bytes that precede each candidate, summed over the files.
    chunk_counts = [offsets.searchsorted(candidate_lines) for offsets in line_offsets]
    candidate_bytes = np.sum(chunk_counts, 0) * CHUNK_BYTES

    total_bytes = sum(file.stored_bytes or 0 for file in files)
    range_count = max(round(total_bytes / target_bytes), 1)
    # Select the first candidate at or after each of the evenly spaced byte offsets.
    ideal_bytes = np.linspace(0, total_bytes, range_count + 1)[1:-1]
    selected = np.unique(np.searchsorted(candidate_bytes, ideal_bytes))
    selected = selected[selected < len(candidate_lines)]
    if not len(selected):
        return []

    starts = [0, *candidate_lines[selected].tolist()]
    stops = [*starts[1:], None]
    sizes = np.diff([0, *candidate_bytes[selected], total_bytes]).tolist()
    ranges = []
    for start, stop, size_bytes in zip(starts, stops, sizes, strict=True):
        excerpts = tuple(
            _create_excerpt(file, scan, offsets, start, stop)
            for file, scan, offsets in zip(files, scans, line_offsets, strict=True)
        )
        ranges.append((excerpts, max(size_bytes, 0)))
    return ranges


def _create_excerpt(
    file: InputFile, scan: LineScan, line_offsets: Array, start: int, stop: int | None
) -> InputFile:
    # Line `start` begins in the chunk that has the newline of the preceding line.
    first_chunk = max(int(line_offsets.searchsorted(start)) - 1, 0)
    stop_chunk = None
    line_count = None
    if stop is not None:
        stop_chunk = int(line_offsets.searchsorted(stop))
        line_count = stop - start
    hashes = scan.hashes[first_chunk:stop_chunk].tolist()
    skip_count = start - int(line_offsets[first_chunk])
    return file.create_excerpt(start, _LineRange(first_chunk, hashes, skip_count, line_count))
