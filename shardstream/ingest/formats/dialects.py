"""Detection of the delimiter and the quoting of TSV and CSV, and of where they may be split."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardstream.errors import format_option
from shardstream.ingest.context import ReadContext, ReadOptions
from shardstream.ingest.formats.cells import find_header_index, uses_column_numbers
from shardstream.ingest.line_ranges import LineRule, LineScan
from shardstream.ingest.stats import ColumnError
from shardstream.ragged import Array, compute_offsets

_DELIMITERS = ("\t", ",", ";", " ||| ")
# Excel reads and writes a first line such as `sep=;`.
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)
# The summaries of a chunk. A literal quote is inside a cell, where CSV quoting cannot produce it.
_NO_QUOTES, _AMBIGUOUS_QUOTES, _LITERAL_QUOTES = range(3)


class Dialect(NamedTuple):
    """How to parse a delimited file.

    Attributes:
        delimiter: The text between cells.
        quoted: Whether quotes wrap cells. With None they are text, but reading raises if all of
            them could be a spreadsheet's quoting.
        skip_rows: The number of lines to skip at the start of the file.
    """

    delimiter: str
    quoted: bool | None
    skip_rows: int


def detect_dialect(lines: Sequence[str], name: str, context: ReadContext, is_tsv: bool) -> Dialect:
    """Return the dialect of a file. The user's options take precedence.

    Args:
        lines: The first lines after those that `skip_rows` skips.
        name: The file's name.
        context: The options, and the columns that a header must have.
        is_tsv: Whether the format is TSV, and not CSV.
    """
    declared_delimiter = context.options.delimiter
    skip_rows = context.options.skip_rows
    separator_match = lines and _SEPARATOR_LINE.fullmatch(lines[0])
    if separator_match:
        declared_delimiter = declared_delimiter or separator_match[1]
        skip_rows += 1
        lines = lines[1:]
    lines = [line for line in lines if line.strip()]

    def create_dialect(delimiter: str) -> Dialect:
        quoted = context.options.quoted
        # The csv module only supports delimiters of one character.
        if len(delimiter) > 1:
            quoted = False
        elif quoted is None and (not is_tsv or _is_clearly_quoted(lines, delimiter, context)):
            quoted = True
        return Dialect(delimiter, quoted, skip_rows)

    if declared_delimiter:
        return create_dialect(declared_delimiter)
    default_delimiter = "\t" if is_tsv else ","
    # The default comes first, so that it wins if several delimiters give a header.
    rows_by_dialect = {}
    for delimiter in dict.fromkeys((default_delimiter, *_DELIMITERS)):
        dialect = create_dialect(delimiter)
        rows_by_dialect[dialect] = _parse_first_lines(lines, delimiter, bool(dialect.quoted))
    if not uses_column_numbers(context.mapping):
        for dialect, rows in rows_by_dialect.items():
            if find_header_index(rows, context.mapping) is not None:
                return dialect
    return _select_by_row_width(rows_by_dialect, name, is_tsv)


def _select_by_row_width(
    rows_by_dialect: dict[Dialect, list[list[str]]], name: str, is_tsv: bool
) -> Dialect:
    """Return the dialect that gives rows of equal width, or else the first: the default."""
    default = next(iter(rows_by_dialect))
    candidates = []
    ragged_candidates = []
    for dialect, rows in rows_by_dialect.items():
        # A TSV file may be plain sentences, whose commas and semicolons are no evidence.
        if is_tsv and dialect.delimiter in ",;":
            continue
        width, row_count = (Counter(map(len, rows)).most_common(1) or [(0, 0)])[0]
        if width > 1 and row_count == len(rows):
            candidates.append(dialect)
        elif width > 1 and 2 * row_count > len(rows):
            ragged_candidates.append(dialect)
    # Sentences contain commas and semicolons. One bad row must not decide between those two.
    if len(candidates) == 1 and candidates[0].delimiter in ",;":
        candidates += ragged_candidates
    if len(candidates) > 1 and not is_tsv:
        options = " or ".join(
            format_option("delimiter", dialect.delimiter, flag=f"--delimiter {dialect.delimiter!r}")
            for dialect in candidates
        )
        raise ColumnError(
            f"{name} has the same number of cells on most lines with two delimiters.",
            remedy=f"Pass {options}",
        )
    # A TSV file that has any tab is delimited by tabs, even if its rows differ in width.
    has_tabs = is_tsv and any(len(row) > 1 for row in rows_by_dialect[default])
    if not candidates or has_tabs:
        return default
    return candidates[0]


def _parse_first_lines(lines: Sequence[str], delimiter: str, quoted: bool) -> list[list[str]]:
    if not quoted:
        return [line.split(delimiter) for line in lines]
    csv_lines = [line.replace("\r", "") + "\n" for line in lines]
    rows: list[list[str]] = []
    try:
        # `extend` keeps the rows that precede an error.
        rows.extend(csv.reader(csv_lines, delimiter=delimiter, strict=True))
    except csv.Error as error:
        # `lines` may end inside a quoted cell. After any other error, an empty row makes the
        # widths unequal, which disqualifies this dialect.
        if not re.search("end of data|field limit", str(error)):
            rows.append([])
    return rows


def _is_clearly_quoted(lines: Sequence[str], delimiter: str, context: ReadContext) -> bool:
    """Return whether the header only matches with its quotes removed, or every cell is quoted."""
    if not any('"' in line for line in lines):
        return False
    mapping = context.mapping
    if not uses_column_numbers(mapping):
        literal_rows = _parse_first_lines(lines, delimiter, quoted=False)
        unquoted_rows = _parse_first_lines(lines, delimiter, quoted=True)
        has_literal_header = find_header_index(literal_rows, mapping) is not None
        if not has_literal_header and find_header_index(unquoted_rows, mapping) is not None:
            return True
    cell_pattern = r'"([^"]|"")*"'
    row_pattern = re.compile(rf"{cell_pattern}({re.escape(delimiter)}{cell_pattern})+")
    return len(lines) > 1 and all(row_pattern.fullmatch(line) for line in lines)


@dataclass(frozen=True)
class _QuoteRule(LineRule):
    """Splits a file only if no cell can span lines: it has no quotes, or they are provably text."""

    delimiter: bytes
    allows_literal_quotes: bool
    skip_rows: int

    def summarize_chunk(self, chunk: bytes) -> int:
        if b'"' not in chunk:
            return _NO_QUOTES
        text_byte = rb'[^"\r\n\t,;%s]' % re.escape(self.delimiter)
        # The chunk's first line is skipped, since its start is in the previous chunk.
        later_lines = chunk[chunk.find(b"\n") + 1 :]
        # The pattern starts with the quote, and not with the lookbehind, for a fast search.
        if re.search(rb'"(?<=%s")%s' % (text_byte, text_byte), later_lines):
            return _LITERAL_QUOTES
        return _AMBIGUOUS_QUOTES

    def find_boundaries(self, scan: LineScan) -> Array:
        is_after_skipped_rows = compute_offsets(scan.line_counts)[:-1] >= self.skip_rows
        has_literal_quotes = ((scan.summaries == _LITERAL_QUOTES) & is_after_skipped_rows).any()
        if not scan.summaries.any() or (self.allows_literal_quotes and has_literal_quotes):
            return super().find_boundaries(scan)
        return np.zeros_like(scan.line_counts)


def create_line_rule(options: ReadOptions, is_tsv: bool) -> LineRule:
    """Return the rule for splitting a TSV or CSV file that is read with `options`."""
    if options.quoted is False:
        return LineRule()
    delimiter = (options.delimiter or "").encode()
    return _QuoteRule(delimiter, is_tsv and not options.quoted, options.skip_rows)
