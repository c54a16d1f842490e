"""Parallel files: one file for each field, with one line for each sample."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import InputError
from shardstream.ingest.context import ReadContext
from shardstream.ingest.files import InputFile
from shardstream.ingest.formats import fairseq, wmt
from shardstream.ingest.lines import read_lines
from shardstream.ingest.pipes import PipeGroup
from shardstream.ingest.rows import Records, RowLocations
from shardstream.ingest.sniffing import check_not_markup
from shardstream.ingest.strings import is_blank


def has_lines(file: InputFile) -> bool:
    """Return whether the parallel file `file` is plain text."""
    return file.suffix not in (*fairseq.SUFFIXES, *wmt.SEGMENT_SUFFIXES)


class _LineBuffer:
    """Buffers the lines of one file, so that files with runs of unequal length stay aligned."""

    def __init__(self, file: InputFile, context: ReadContext) -> None:
        self.name = file.name
        self.line_offset = file.line_offset
        self.segment_names: list[str] = []
        self._is_binary = file.suffix in fairseq.SUFFIXES
        self._lines = pa.array([], pa.string())
        if self._is_binary:
            self._runs = fairseq.read_ids(file)
        elif file.suffix in wmt.SEGMENT_SUFFIXES:
            self.segment_names, texts = wmt.read_segments(file, context)
            self._runs = iter([pa.array(texts, pa.string())])
        else:
            self._runs = _read_sentences(file, context)

    def fill(self) -> int:
        """Read a run if the buffer is empty. Return the buffered line count, or 0 at the end."""
        if not len(self._lines):
            self._lines = next(self._runs, self._lines)
        return len(self._lines)

    def take_lines(self, count: int) -> pa.Array:
        lines = self._lines[:count]
        self._lines = self._lines[count:]
        self.line_offset += count
        return lines

    def drain(self) -> bool:
        """Read to the end of the file, and return whether all remaining lines were blank."""
        are_blank = True
        while self.fill():
            lines = self.take_lines(len(self._lines))
            if self._is_binary or not pc.all(is_blank(lines)).as_py():
                are_blank = False
        return are_blank


def _read_sentences(file: InputFile, context: ReadContext) -> Iterator[pa.Array]:
    runs = read_lines(file, context.options.text_encoding, context.stats)
    first_run = next(runs, None)
    if first_run is None:
        return
    if not file.line_offset:
        first_lines = pc.utf8_slice_codeunits(first_run[:30], 0, 200).to_pylist()
        check_not_markup("\n".join(first_lines), file.name, file.suffix)
    yield first_run
    yield from runs


def read_parallel(files: Mapping[str, InputFile], context: ReadContext) -> Iterator[Records]:
    """Yield strings or ids from `files`, by field. Raise if their line counts differ."""
    pipes = [file for file in files.values() if file.is_pipe]
    # One program may write to all of the pipes, and would block if only one were read.
    if len(pipes) > 1:
        group = PipeGroup()
        for pipe in pipes:
            pipe.connect_pipe(group)
    buffers_by_field = {field: _LineBuffer(file, context) for field, file in files.items()}
    buffers = list(buffers_by_field.values())
    file_names = {field: file.name for field, file in files.items()}
    wmt.check_aligned(
        {buffer.name: buffer.segment_names for buffer in buffers if buffer.segment_names}
    )
    while count := min(buffer.fill() for buffer in buffers):
        locations = RowLocations.from_range(buffers[0].name, "line", buffers[0].line_offset, count)
        columns = {field: buffer.take_lines(count) for field, buffer in buffers_by_field.items()}
        yield Records(columns, replace(locations, file_names=file_names), is_untyped=True)

    aligned_count = min(buffer.line_offset for buffer in buffers)
    # Trailing blank lines, which editors add, do not affect the alignment. Every file is read to
    # its end, so that the error has the line count of each.
    are_blank = [buffer.drain() for buffer in buffers]
    if not all(are_blank):
        counts = " but ".join(
            f"{buffer.name} has {buffer.line_offset:,} lines" for buffer in buffers
        )
        raise InputError(
            f"{counts}, so line {aligned_count + 1:,} has no partner. Nothing was written. "
            "Parallel files need one line per pair."
        )
