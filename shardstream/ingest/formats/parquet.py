"""Parquet files."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pyarrow.parquet as pq

from shardstream.format.schema import MAX_LENGTH
from shardstream.ingest.context import ReadContext
from shardstream.ingest.files import InputFile
from shardstream.ingest.formats.arrow import (
    MAX_DECODED_RUN_BYTES,
    find_field_paths,
    get_class_names,
    get_first_value,
    get_max_entry_bytes,
    select_columns,
)
from shardstream.ingest.lines import MAX_RECORD_BYTES, make_too_long_error
from shardstream.ingest.rows import RUN_ROWS, Records
from shardstream.ingest.unused_columns import UnusedColumns
from shardstream.ragged import Array, ceil_div

_RUN_BYTES = 2**23


def read_parquet(file: InputFile, context: ReadContext) -> Iterator[Records]:
    """Yield the records of `file`, or only those of its `row_groups` if it is an excerpt."""
    with file.open(seekable=True) as stream:
        parquet, row_groups = _open_parquet(stream)
        get_value = partial(_read_first_value, parquet)
        paths = find_field_paths(parquet.schema_arrow, file.name, context.columns, get_value)
        # An unused column is only read if its name does not show that it can be ignored.
        unused_columns = UnusedColumns(paths.values(), context)
        read_paths = [*paths.values(), *unused_columns.find_checked_paths(parquet.schema_arrow)]
        columns = list(dict.fromkeys(str(path[0]) for path in read_paths))
        group_indices = file.row_groups or range(len(row_groups))
        batch_rows = min(
            (_compute_batch_rows(file, stream, parquet, index, columns) for index in group_indices),
            default=1,
        )
        batches = parquet.iter_batches(
            batch_rows, list(group_indices), columns=columns, use_threads=False
        )
        row_offset = sum(group.num_rows for group in row_groups[: group_indices.start])
        classes = get_class_names(parquet.schema_arrow, paths)
        runs = select_columns(_merge_batches(batches), file.name, paths, context, row_offset)
        for records in runs:
            yield replace(records, classes=classes)


def _open_parquet(stream: Any) -> tuple[Any, list[Any]]:
    """Return the `ParquetFile`, and the metadata of its row groups."""
    parquet = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    return parquet, [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]


def _read_first_value(parquet: Any, column: str) -> Any:
    for batch in parquet.iter_batches(1, columns=[column], use_threads=False):
        return get_first_value(batch, column)
    return None


def _compute_batch_rows(
    file: InputFile, stream: Any, parquet: Any, group_index: int, columns: list[str]
) -> int:
    """Return how many rows of a row group fit in memory, even if decoding expands them."""
    group = parquet.metadata.row_group(group_index)
    row_count = max(group.num_rows, 1)
    column_prefixes = tuple(f"{column}." for column in columns)
    mean_row_bytes = 1
    max_row_bytes = 1
    for column_index in range(group.num_columns):
        chunk = group.column(column_index)
        # A nested column has a chunk for each of its leaves.
        if not f"{chunk.path_in_schema}.".startswith(column_prefixes):
            continue
        values_per_row = ceil_div(chunk.num_values, row_count)
        chunk_bytes = chunk.total_uncompressed_size
        max_chunk_bytes = row_count * max(MAX_RECORD_BYTES + 2**10, 8 * values_per_row)
        if values_per_row > MAX_LENGTH or chunk_bytes > max_chunk_bytes:
            raise make_too_long_error(f"{file.name}, row group {group_index + 1:,}")
        # Run-length encoded ids may take far less on disk than their 8 bytes in memory.
        mean_row_bytes += max(chunk_bytes // row_count, 8 * values_per_row)

        # Only dictionaries and shared prefixes let many strings repeat the same stored bytes.
        shares_prefixes = "DELTA_BYTE_ARRAY" in chunk.encodings
        can_expand = shares_prefixes or chunk.has_dictionary_page
        if chunk.physical_type != "BYTE_ARRAY" or not can_expand:
            continue
        max_value_bytes = min(chunk_bytes, MAX_RECORD_BYTES)
        if not shares_prefixes and chunk_bytes * chunk.num_values > MAX_DECODED_RUN_BYTES:
            entry_bytes = _read_max_entry_bytes(stream, parquet, group_index, chunk.path_in_schema)
            max_value_bytes = entry_bytes or max_value_bytes
        max_row_bytes += max_value_bytes * values_per_row

    batch_rows = min(RUN_ROWS, 1 + _RUN_BYTES // mean_row_bytes)
    if max_row_bytes * row_count > MAX_DECODED_RUN_BYTES:
        return min(batch_rows, 1 + MAX_DECODED_RUN_BYTES // max_row_bytes)
    return batch_rows


def _read_max_entry_bytes(stream: Any, parquet: Any, group_index: int, column: str) -> int:
    """Return the size of the longest entry in a column's dictionary, or 0 if it is unknown."""
    dictionary_reader = pq.ParquetFile(
        stream,
        metadata=parquet.metadata,
        read_dictionary=[column],
        buffer_size=2**16,
        pre_buffer=False,
    )
    # Reading one row loads the dictionary, unless that row has no value.
    batches = dictionary_reader.iter_batches(1, [group_index], columns=[column], use_threads=False)
    return get_max_entry_bytes(next(batches).column(0))


def _merge_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Concatenate batches that were sized for the worst case, and turned out to be small."""
    pending = []
    row_count = 0
    size_bytes = 0
    for batch in batches:
        pending.append(batch)
        row_count += len(batch)
        size_bytes += batch.get_total_buffer_size()
        # The merged dictionaries of two row groups may overflow their index type.
        has_dictionary = "dictionary" in str(batch.schema.types)
        if 2 * row_count >= RUN_ROWS or size_bytes >= _RUN_BYTES or has_dictionary:
            yield pa.concat_batches(pending) if len(pending) > 1 else batch
            pending = []
            row_count = 0
            size_bytes = 0
    if pending:
        yield pa.concat_batches(pending)


def read_row_group_sizes(file: InputFile) -> Array:
    """Return the stored bytes of each row group of the pinned `file`."""
    file.check_unchanged()
    with file.open() as stream:
        _, row_groups = _open_parquet(stream)
    sizes = [
        sum(group.column(index).total_compressed_size for index in range(group.num_columns))
        for group in row_groups
    ]
    return np.array(sizes, np.int64)
