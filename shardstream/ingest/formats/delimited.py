"""Parsing of TSV and CSV. Every cell is text."""

import csv
import re
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardstream.errors import InputError, format_option
from shardstream.ingest.context import ReadContext
from shardstream.ingest.files import InputFile
from shardstream.ingest.formats.cells import (
    DIALECT_HINT,
    HEADER_SEARCH_ROWS,
    QUOTED_OPTION,
    CellRun,
    find_header,
    read_first_rows,
    select_columns,
)
from shardstream.ingest.formats.dialects import Dialect, detect_dialect
from shardstream.ingest.lines import MAX_RECORD_BYTES, make_too_long_error, read_lines
from shardstream.ingest.rows import RUN_ROWS, Records
from shardstream.ingest.stats import ReadStats
from shardstream.ingest.strings import strings_to_column

# Runs of lines, each with the 1-based number of its first line.
type _LineRuns = Iterator[tuple[pa.Array, int]]

# Replaces \r, at which the csv module would end a row. Decoded text never has a lone surrogate.
_CARRIAGE_RETURN_PLACEHOLDER = "\ud800"
_UNQUOTED_OPTION = format_option("quoted", False)
# The first and any later fragment of a quoted cell. Group 2 is the closing quote, if it has one.
_QUOTED_CELL_START = re.compile(r'"([^"]++|"")*+("?)')
_QUOTED_CELL_CONTINUATION = re.compile(r'([^"]++|"")*+("?)')


def read_tsv(file: InputFile, context: ReadContext) -> Iterator[Records]:
    """Yield the records of `file`. By default, its quotes are text."""
    return _read_delimited(file, context, is_tsv=True)


def read_csv(file: InputFile, context: ReadContext) -> Iterator[Records]:
    """Yield the records of `file`. By default, its quotes wrap cells."""
    return _read_delimited(file, context, is_tsv=False)


def _read_delimited(file: InputFile, context: ReadContext, is_tsv: bool) -> Iterator[Records]:
    # A later excerpt takes its dialect and header from the start of the file. Bad records there
    # belong to the first excerpt, so they are counted separately and discarded.
    is_later_excerpt = file.line_offset > 0
    header_file = file
    header_stats = context.stats
    if is_later_excerpt:
        header_file = file.create_excerpt()
        header_stats = context.create_stats()
    line_runs = _skip_lines(_read_line_runs(header_file, context), context.options.skip_rows)
    first_lines, line_runs = _peek_lines(line_runs)
    dialect = detect_dialect(first_lines, file.name, context, is_tsv)
    runs = _parse_rows(line_runs, dialect, file, header_stats)
    first_rows = read_first_rows(runs)
    if not first_rows.rows:
        return
    header = find_header(first_rows, file.name, context)
    if is_later_excerpt:
        runs = _parse_rows(_read_line_runs(file, context), dialect, file, context.stats)
    else:
        runs = chain(first_rows.consumed_runs, runs)
    yield from select_columns(runs, header, file.name, context)


def _read_line_runs(file: InputFile, context: ReadContext) -> _LineRuns:
    first_line = file.line_offset + 1
    for lines in read_lines(file, context.options.text_encoding, context.stats):
        yield lines, first_line
        first_line += len(lines)


def _peek_lines(line_runs: _LineRuns) -> tuple[list[str], _LineRuns]:
    """Return the first lines, and an iterator over all of `line_runs`."""
    first_lines: list[str] = []
    consumed_runs = []
    for lines, first_line in line_runs:
        consumed_runs.append((lines, first_line))
        first_lines += lines[:HEADER_SEARCH_ROWS].to_pylist()
        if len(first_lines) >= HEADER_SEARCH_ROWS:
            break
    return first_lines[:HEADER_SEARCH_ROWS], chain(consumed_runs, line_runs)


def _skip_lines(line_runs: _LineRuns, skip_rows: int) -> _LineRuns:
    """Drop the lines whose number is at most `skip_rows`."""
    for lines, first_line in line_runs:
        skip_count = max(0, skip_rows + 1 - first_line)
        if skip_count < len(lines):
            yield lines[skip_count:], first_line + skip_count


def _parse_rows(
    line_runs: _LineRuns, dialect: Dialect, file: InputFile, stats: ReadStats
) -> Iterator[CellRun]:
    line_runs = _skip_lines(line_runs, dialect.skip_rows)
    if dialect.quoted:
        return _parse_quoted_rows(line_runs, dialect.delimiter, file.name, stats)
    # A file is only split into excerpts if its quotes are known to be text.
    may_be_quoted = dialect.quoted is None and not file.is_excerpt
    return _parse_unquoted_rows(line_runs, dialect.delimiter, file.name, may_be_quoted)


def _parse_unquoted_rows(
    line_runs: _LineRuns, delimiter: str, name: str, may_be_quoted: bool
) -> Iterator[CellRun]:
    """Treat quotes as text. With `may_be_quoted`, raise at the end if all are valid CSV quoting."""
    first_quoted_line = None
    is_in_quotes = False
    for lines, first_line in line_runs:
        rows = pc.split_pattern(lines, delimiter)
        if may_be_quoted and (strings_to_column(lines).values == ord('"')).any():
            if first_quoted_line is None:
                first_quoted_line = first_line + pc.match_substring(lines, '"').index(True).as_py()
            cells = rows.flatten()
            for cell in cells.filter(pc.match_substring(cells, '"')).to_pylist():
                # A quoted cell that contains delimiters or newlines was split into fragments.
                pattern = _QUOTED_CELL_CONTINUATION if is_in_quotes else _QUOTED_CELL_START
                match = pattern.fullmatch(cell)
                if not match:
                    may_be_quoted = False
                    break
                is_in_quotes = not match[2]
        yield rows, np.arange(first_line, first_line + len(lines))
    if may_be_quoted and first_quoted_line and not is_in_quotes:
        raise InputError(
            "a cell is wrapped in quotes, as spreadsheets save them.",
            location=f"{name}, line {first_quoted_line:,}",
            remedy=f"Pass {QUOTED_OPTION} to remove such quotes, or {_UNQUOTED_OPTION} to keep "
            "them as text.",
        )


def _parse_quoted_rows(
    line_runs: _LineRuns, delimiter: str, name: str, stats: ReadStats
) -> Iterator[CellRun]:
    for lines, first_line in line_runs:
        rows = _parse_with_arrow(lines, delimiter)
        if rows:
            yield rows, np.arange(first_line, first_line + len(lines))
        else:
            # A row may continue in the next run, so the fallback may consume further runs.
            remaining_runs = chain([(lines, first_line)], line_runs)
            yield from _parse_with_python(remaining_runs, first_line, name, delimiter, stats)


def _parse_with_arrow(lines: pa.Array, delimiter: str) -> pa.Array | None:
    """The fast path. Return None unless each line is a valid row, and all have the same width."""
    # Arrow accepts malformed quoting that the strict csv module rejects. Validating the lines
    # first makes both parsers give the same result.
    escaped = f"\\x{{{ord(delimiter):x}}}"
    cell_pattern = rf'("([^"\r]|"")*"|[^"\r{escaped}][^\r{escaped}]*|)'
    row_pattern = f"^{cell_pattern}({escaped}{cell_pattern})+$"
    if pc.match_substring_regex(lines, row_pattern).false_count or not delimiter.isascii():
        return None
    # This is an upper bound, since quoted cells may contain the delimiter.
    max_width = lines[0].as_py().count(delimiter) + 1
    column_types = {f"f{index}": pa.string() for index in range(max_width)}
    # Without the leading newline, Arrow would drop a byte order mark that starts the first cell.
    data = b"\n" + strings_to_column(pc.binary_join_element_wise(lines, "", "\n")).values.tobytes()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, autogenerate_column_names=True
            ),
            pyarrow.csv.ParseOptions(delimiter=delimiter),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=column_types),
        )
    except pa.ArrowInvalid:
        return None
    # Transpose the cells from column-major to row-major order.
    width = table.num_columns
    cells = pa.concat_arrays([column.combine_chunks() for column in table.columns])
    cells = cells.take(np.arange(len(cells)).reshape(width, -1).T.ravel())
    return pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, width), cells)


def _parse_with_python(
    line_runs: _LineRuns, start_line: int, name: str, delimiter: str, stats: ReadStats
) -> Iterator[CellRun]:
    """Parse from `start_line` until a row ends at the end of a run, where Arrow can resume."""
    # The limit is global to the process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_BYTES))
    row_line = start_line
    run_stop_line = 0
    has_carriage_returns = False
    # The characters that the reader has consumed since the last yield, and up to the current row.
    consumed_size = 0
    row_start_size = 0

    def iter_lines() -> Iterator[str]:
        nonlocal consumed_size, has_carriage_returns, run_stop_line
        for lines, first_line in line_runs:
            run_stop_line = first_line + len(lines)
            for text in lines.to_pylist():
                consumed_size += len(text) + 1
                if consumed_size - row_start_size > MAX_RECORD_BYTES:
                    raise make_too_long_error(f"{name}, line {row_line:,}")
                if "\r" in text:
                    text = text.replace("\r", _CARRIAGE_RETURN_PLACEHOLDER)
                    has_carriage_returns = True
                yield text + "\n"

    reader = csv.reader(iter_lines(), delimiter=delimiter, strict=True)
    rows = []
    line_numbers = []
    while row_line != run_stop_line:
        try:
            row = next(reader, None)
            if row is None:
                break
            if has_carriage_returns:
                row = [cell.replace(_CARRIAGE_RETURN_PLACEHOLDER, "\r") for cell in row]
            rows.append(row)
            line_numbers.append(row_line)
        except csv.Error as csv_error:
            error = InputError(
                f"the quotes are not valid CSV ({csv_error}).",
                location=f"{name}, line {row_line:,}",
                remedy=f"If quotes are plain text here, pass {_UNQUOTED_OPTION}{DIALECT_HINT}.",
            )
            # A malformed row of several lines cannot be skipped, since its end is unknown.
            if start_line + reader.line_num > row_line + 1:
                raise error from None
            stats.skip(error)
        row_line = start_line + reader.line_num
        row_start_size = consumed_size
        if len(rows) == RUN_ROWS or consumed_size > MAX_RECORD_BYTES // 4:
            yield pa.array(rows, pa.list_(pa.string())), np.array(line_numbers, np.int64)
            rows = []
            line_numbers = []
            consumed_size = 0
            row_start_size = 0
    yield pa.array(rows, pa.list_(pa.string())), np.array(line_numbers, np.int64)
