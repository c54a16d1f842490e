"""Excel and OpenDocument workbooks. Every cell is text."""

import datetime
from collections.abc import Iterator
from itertools import batched, chain
from typing import Any

import numpy as np
import pyarrow as pa
lazy from python_calamine import CalamineWorkbook

from shardstream.errors import format_option
from shardstream.ingest.context import ReadContext
from shardstream.ingest.files import InputFile
from shardstream.ingest.formats.cells import (
    CellRun,
    find_header,
    find_header_index,
    read_first_rows,
    select_columns,
    uses_column_numbers,
)
from shardstream.ingest.rows import RUN_ROWS, Records
from shardstream.ingest.stats import ColumnError


def read_spreadsheet(file: InputFile, context: ReadContext) -> Iterator[Records]:
    """Yield the records of the selected sheet of `file`, or of the only one that has data."""
    options = context.options
    runs_by_sheet = {}
    with file.open(seekable=True) as stream:
        workbook = CalamineWorkbook.from_filelike(stream)
        for name in workbook.sheet_names:
            if options.sheet in (None, name):
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                runs_by_sheet[name] = _read_sheet(sheet, options.skip_rows)
    first_rows = {name: read_first_rows(runs) for name, runs in runs_by_sheet.items()}
    candidates = [name for name in runs_by_sheet if first_rows[name].rows]
    # If only some sheets have a header, the others are assumed to be notes.
    if len(candidates) > 1 and not uses_column_numbers(context.mapping):
        sheets_with_header = [
            name
            for name in candidates
            if find_header_index(first_rows[name].rows, context.mapping) is not None
        ]
        candidates = sheets_with_header or candidates
    if len(candidates) > 1 or not runs_by_sheet:
        raise ColumnError(
            f"{file.name} has the sheets {', '.join(workbook.sheet_names)}.",
            remedy=f"Choose with {format_option('sheet', 'NAME')}.",
        )
    for name in candidates:
        header = find_header(first_rows[name], file.name, context)
        runs = chain(first_rows[name].consumed_runs, runs_by_sheet[name])
        yield from select_columns(runs, header, file.name, context)


def _read_sheet(sheet: Any, skip_rows: int) -> Iterator[CellRun]:
    # Leading empty rows are kept, so that row numbers match those of the spreadsheet.
    rows = sheet.to_python(skip_empty_area=False)[skip_rows:]
    first_row_number = skip_rows + 1
    for run in batched(rows, RUN_ROWS, strict=False):
        cells = [[_format_cell(cell) for cell in row] for row in run]
        row_numbers = np.arange(first_row_number, first_row_number + len(run))
        yield pa.array(cells, pa.list_(pa.string())), row_numbers
        first_row_number += len(run)


def _format_cell(cell: Any) -> str:
    """Return `cell` as a user would type it. Its display format is not available."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        if cell.is_integer() and abs(cell) < 2**53:
            return str(int(cell))
        # Spreadsheets keep 15 significant digits.
        return f"{cell:.15g}"
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    return str(cell)
