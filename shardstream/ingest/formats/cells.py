"""Rows of text cells from TSV, CSV or a spreadsheet: header detection and column selection."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import InputError, format_option
from shardstream.format.schema import SOURCE, TARGET
from shardstream.ingest.context import ReadContext
from shardstream.ingest.formats.repeated_headers import REPEATED_HEADER, find_repeated_headers
from shardstream.ingest.inference import column_names
from shardstream.ingest.inference.columns import ColumnInference, ValueGetter
from shardstream.ingest.inference.mapping import ColumnMapping, format_fields_option, match_column
from shardstream.ingest.rows import Records, RowLocations
from shardstream.ingest.stats import ColumnError
from shardstream.ingest.strings import is_blank
from shardstream.ingest.unused_columns import UnusedColumns
from shardstream.ragged import Array

# Rows as lists of cells, and the number of the line on which each row starts.
type CellRun = tuple[pa.Array, Array]

HEADER_SEARCH_ROWS = 50
DIALECT_HINT = (
    f"; or name the delimiter with {format_option('delimiter')}, and skip a title above the "
    f"header with {format_option('skip_rows')}"
)
QUOTED_OPTION = format_option("quoted", True)


class HeaderRow(NamedTuple):
    """The row that defines the columns: the header or, if there is none, the first data row.

    Attributes:
        cells: The cells of the row.
        line_number: The 1-based number of its line.
        column_indices: The index of each field's column.
        is_header: The row has column names, and is not a record.
    """

    cells: list[str]
    line_number: int
    column_indices: dict[str, int]
    is_header: bool


class FirstRows(NamedTuple):
    """The first non-blank rows of a file.

    Attributes:
        rows: The cells of each row.
        line_numbers: The line on which each row starts.
        consumed_runs: The runs that were read to obtain them, which the caller must still process.
    """

    rows: list[list[str]]
    line_numbers: list[int]
    consumed_runs: list[CellRun]


def _find_blank_rows(rows: pa.Array) -> Array:
    blank_mask: Array = is_blank(pc.binary_join(rows, "")).to_numpy(zero_copy_only=False)
    return blank_mask


def uses_column_numbers(mapping: ColumnMapping) -> bool:
    """Return whether `mapping` selects columns by number, which means that there is no header."""
    are_numbers = {column.isdecimal() for column in mapping.stored_columns.values()}
    if len(are_numbers) > 1:
        raise ColumnError(
            "Name all columns by header, or all by number: numbers mean that there is no header."
        )
    return bool(mapping.fields) and are_numbers == {True}


def find_header_index(rows: Sequence[Sequence[str]], mapping: ColumnMapping) -> int | None:
    """Return the index of the header in `rows`, or None if there is none.

    The header is the first row with the columns of `mapping` or, if that is empty, with known
    column names. Only titles may precede it, which have fewer non-empty cells.
    """
    max_preceding_width = 0
    for index, row in enumerate(rows):
        cells = [cell.strip() for cell in row]
        width = sum(1 for cell in cells if cell)
        if mapping.fields:
            is_header = all(match_column(name, cells) for name in mapping.stored_columns.values())
        else:
            is_header = column_names.is_header(cells)
        if is_header:
            return index if max_preceding_width < max(width, 2) else None
        max_preceding_width = max(max_preceding_width, width)
    return None


def find_header(first_rows: FirstRows, name: str, context: ReadContext) -> HeaderRow:
    """Return the row of `first_rows` that defines the columns of the file `name`."""
    mapping = context.mapping
    is_numbered = uses_column_numbers(mapping)
    index = 0
    # Without a recognizable header, the first row is the candidate, and inference rejects
    # it if it is ambiguous.
    if not is_numbered:
        index = find_header_index(first_rows.rows, mapping) or 0
    cells = first_rows.rows[index]
    line_number = first_rows.line_numbers[index]
    location = f"{name}, line {line_number:,},"
    names = [cell.strip() for cell in cells]
    # The next row is the first record, unless the file has only a header.
    first_record = dict(zip(names, chain(*first_rows.rows[index + 1 : index + 2]), strict=False))
    if is_numbered:
        if column_names.is_header(names):
            skip_option = format_option("skip_rows", line_number)
            raise ColumnError(
                f"{location} is the header {cells!r:.300}, which would become a pair.",
                remedy=f"Name the columns by it, or pass {skip_option}.",
            )
        # The cells are data, so these names only describe the columns in an error message.
        names = [f"{number} ({cell!r:.40})" for number, cell in enumerate(cells, 1)]
    elif not mapping.fields and not column_names.is_header(names):
        _infer_from_ambiguous_row(names, location, context.columns, first_record.get)
    hint = DIALECT_HINT
    if cells[0].startswith('"'):
        hint = f"; or pass {QUOTED_OPTION} to remove the quotes"
    mapping = context.columns.infer_mapping(names, location, get_value=first_record.get)
    indices = mapping.find_indices(names, location, hint)
    return HeaderRow(cells, line_number, indices, is_header=not is_numbered)


def _infer_from_ambiguous_row(
    names: list[str], location: str, inference: ColumnInference, get_value: ValueGetter
) -> None:
    """Infer the mapping from a row that may be a header or data. Raise if the row is unclear."""
    try:
        if not all(name.isdecimal() for name in names):
            inference.infer_mapping(names, location, get_value=get_value)
            return
    except ColumnError:
        # With these names the row is a header, so the inference's own error is more specific.
        if column_names.find_single_text_column(names) or column_names.find_label_column(names):
            raise
    name_option = format_fields_option({SOURCE: "NAME", TARGET: "NAME"})
    number_option = format_fields_option({SOURCE: "NUMBER", TARGET: "NUMBER"})
    if len(names) == 2:
        number_option = format_fields_option({SOURCE: 1, TARGET: 2})
        are_names = all(column_names.can_be_side(name) and not name.isdecimal() for name in names)
        if are_names and len("".join(names)) < 60:
            name_option = format_fields_option({SOURCE: names[0], TARGET: names[1]})
    raise ColumnError(
        f"{location} is {names!r:.300}, which could be a header or a pair.",
        remedy=f"If it is a header, pass {name_option}. If not, pass {number_option}.",
    )


def read_first_rows(runs: Iterator[CellRun]) -> FirstRows:
    """Consume `runs` until there are enough non-blank rows to search for a header."""
    first_rows = FirstRows([], [], [])
    for rows, line_numbers in runs:
        first_rows.consumed_runs.append((rows, line_numbers))
        indices = np.flatnonzero(~_find_blank_rows(rows))[:HEADER_SEARCH_ROWS]
        first_rows.rows.extend(rows.take(indices).to_pylist())
        first_rows.line_numbers.extend(line_numbers[indices].tolist())
        if len(first_rows.rows) >= HEADER_SEARCH_ROWS:
            break
    return first_rows


def select_columns(
    runs: Iterable[CellRun], header: HeaderRow, name: str, context: ReadContext
) -> Iterator[Records]:
    """Yield the selected columns of the data rows in `runs`, which are from the file `name`.

    A non-blank row that is not as wide as `header` is a bad record.
    """
    # A header such as "a, b" shows that the space is a part of the delimiter.
    is_spaced = header.is_header and all(cell.startswith(" ") for cell in header.cells[1:])
    last_header_line = header.line_number if header.is_header else 0
    for rows, line_numbers in runs:
        # Blank rows with another width are dropped, without counting as bad records.
        has_header_width = pc.list_value_length(rows).to_numpy() == len(header.cells)
        is_data = line_numbers > last_header_line
        is_valid = has_header_width & is_data
        if not is_valid.all():
            for row in np.flatnonzero(~has_header_width & is_data & ~_find_blank_rows(rows)):
                location = f"{name}, line {line_numbers[row]:,}"
                context.stats.skip(_make_width_error(len(rows[row]), header, location))
            rows = rows.filter(is_valid)
            line_numbers = line_numbers[is_valid]
        if header.is_header:
            all_locations = RowLocations(name, "line", line_numbers)
            header_indices = find_repeated_headers(rows, header.cells, all_locations)
            if len(header_indices):
                context.stats.drop_records(REPEATED_HEADER, name, line_numbers[header_indices])
                rows = rows.take(np.delete(np.arange(len(rows)), header_indices))
                line_numbers = np.delete(line_numbers, header_indices)
        if not len(rows):
            continue
        columns = {}
        for field, index in header.column_indices.items():
            columns[field] = pc.list_element(rows, index)
            if is_spaced and index > 0:
                columns[field] = pc.replace_substring_regex(columns[field], "^ ", "")
        locations = RowLocations(name, "line", line_numbers)
        _check_unused_columns(rows, header, locations, context)
        yield Records(columns, locations, is_untyped=True)


def _check_unused_columns(
    rows: pa.Array, header: HeaderRow, locations: RowLocations, context: ReadContext
) -> None:
    """List the columns of `rows` that no field uses, or raise for one that is not metadata."""
    indices_by_name: dict[str, int] = {}
    for index, cell in enumerate(header.cells):
        name = cell.strip()
        # A column with no name of its own is known by its number.
        if not header.is_header or not name or name in indices_by_name:
            name = str(index + 1)
        indices_by_name[name] = index
    used_indices = set(header.column_indices.values())
    used_paths = [(name,) for name, index in indices_by_name.items() if index in used_indices]
    unused_columns = UnusedColumns(used_paths, context)
    fields = [pa.field(name, pa.string()) for name in indices_by_name]
    checked_paths = unused_columns.find_checked_paths(fields)
    if checked_paths:
        names = [str(path[0]) for path in (*used_paths, *checked_paths)]
        columns = {name: pc.list_element(rows, indices_by_name[name]) for name in names}
        unused_columns.check_batch(pa.record_batch(columns), locations)


def _make_width_error(width: int, header: HeaderRow, location: str) -> InputError:
    return InputError(
        f"the row has {width} column(s), "
        f"but line {header.line_number:,} has {len(header.cells)}: {header.cells!r:.200}.",
        location=location,
        remedy=f"Correct the row; or pass {QUOTED_OPTION} if a spreadsheet saved "
        f"the file{DIALECT_HINT}.",
    )
