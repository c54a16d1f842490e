"""Arrow files, and Arrow tables in memory."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardstream.format.schema import LABEL
from shardstream.ingest.chat import decode_arrow_values
from shardstream.ingest.context import ReadContext
from shardstream.ingest.files import InputFile
from shardstream.ingest.formats.records import RecordConverter
from shardstream.ingest.inference.columns import ColumnInference, ValueGetter
from shardstream.ingest.inference.mapping import ColumnPath, format_path, match_column
from shardstream.ingest.rows import RUN_ROWS, Records, RowLocations
from shardstream.ingest.unused_columns import UnusedColumns

# A dictionary entry is stored once, but every row may refer to it. Runs are short enough to fit
# this limit after decoding, even in that case.
MAX_DECODED_RUN_BYTES = 2**26
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _get_item_type(data_type: pa.DataType) -> pa.DataType | None:
    """Return the item type of any of Arrow's list types, or None for another type."""
    if "list" in type(data_type).__name__.lower():
        return data_type.value_type
    return None


def _iter_leaf_paths(fields: Iterable[pa.Field], path: ColumnPath = ()) -> Iterator[ColumnPath]:
    for field in fields:
        item_type = _get_item_type(field.type)
        if pa.types.is_struct(field.type):
            yield from _iter_leaf_paths(field.type, (*path, field.name))
        # A path iterates over the items of at most one list.
        elif isinstance(item_type, pa.StructType) and None not in path:
            yield from _iter_leaf_paths(item_type, (*path, field.name, None))
        else:
            yield (*path, field.name)


def _resolve_path(schema: pa.Schema, column: str, may_be_object: bool) -> ColumnPath | None:
    """Return the path of the dotted name `column`, in which a number is a 1-based list index."""
    data_type = pa.struct(schema)
    path: list[str | int | None] = []
    for key in column.split("."):
        item_type = _get_item_type(data_type)
        if item_type is not None:
            data_type = item_type
            if key.isdecimal() and int(key) > 0:
                path.append(int(key) - 1)
                continue
            path.append(None)
        if not pa.types.is_struct(data_type):
            return None
        matches = match_column(key, [field.name for field in data_type])
        if not matches:
            return None
        field = data_type[matches[0]]
        path.append(field.name)
        data_type = field.type
    if (pa.types.is_struct(data_type) and not may_be_object) or path.count(None) > 1:
        return None
    return tuple(path)


def find_field_paths(
    schema: pa.Schema, name: str, inference: ColumnInference, get_value: ValueGetter
) -> dict[str, ColumnPath]:
    """Return the path in `schema` of each field of `inference`. `name` is the file's name."""
    # pandas stores its row index as a column.
    paths = [
        path for path in _iter_leaf_paths(schema) if not str(path[0]).startswith("__index_level_")
    ]
    mapping = inference.infer_mapping(
        [format_path(path) for path in paths], name, get_value=get_value
    )
    return mapping.find_paths(paths, name, partial(_resolve_path, schema))


def get_first_value(batch: pa.RecordBatch, column: str) -> Any:
    """Return the value of `column` in the first row of `batch`, or None if it has no rows."""
    values = batch.column(batch.schema.names.index(column))
    return next(iter(decode_arrow_values(values[:1])), None)


def get_class_names(schema: pa.Schema, paths: Mapping[str, ColumnPath]) -> Sequence[str]:
    """Return the names that Hugging Face's datasets stored in `schema` for the label in `paths`."""
    with suppress(KeyError, TypeError, ValueError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for key in paths[LABEL]:
            feature = feature[key]
        return [str(name) for name in feature["names"]]
    return ()


def read_batches(
    batches: Iterator[pa.RecordBatch], name: str, context: ReadContext
) -> Iterator[Records]:
    """Yield the records of `batches`, which have one schema. Errors refer to them as `name`."""
    first_batch = next(batches, None)
    if first_batch is None:
        return
    get_value = partial(get_first_value, first_batch)
    paths = find_field_paths(first_batch.schema, name, context.columns, get_value)
    classes = get_class_names(first_batch.schema, paths)
    for records in select_columns(chain([first_batch], batches), name, paths, context):
        yield replace(records, classes=classes)


def select_columns(
    batches: Iterable[pa.RecordBatch],
    name: str,
    paths: dict[str, ColumnPath],
    context: ReadContext,
    row_offset: int = 0,
) -> Iterator[Records]:
    """Yield the selected columns of `batches` as runs of records.

    Args:
        batches: Consecutive rows of one file.
        name: The file's name.
        paths: The path of each field's column.
        context: The state of the corpus.
        row_offset: The number of rows that precede `batches` in the file.
    """
    # Arrow selects struct fields without copying. Paths into lists are followed in Python.
    is_flat = all(isinstance(key, str) for path in paths.values() for key in path)
    top_level_names = list(dict.fromkeys(path[0] for path in paths.values()))
    converter = RecordConverter(context, paths)
    unused_columns = UnusedColumns(paths.values(), context)
    for batch in batches:
        columns = {}
        for field, (top_level_name, *nested_keys) in paths.items():
            columns[field] = batch[top_level_name]
            if nested_keys and is_flat:
                columns[field] = pc.struct_field(columns[field], nested_keys)
        max_row_bytes = 1 + sum(get_max_entry_bytes(values) for values in columns.values())
        run_rows = min(RUN_ROWS, 1 + MAX_DECODED_RUN_BYTES // max_row_bytes)
        for start in range(0, len(batch), run_rows):
            row_count = min(run_rows, len(batch) - start)
            locations = RowLocations.from_range(name, "row", row_offset + start, row_count)
            unused_columns.check_batch(batch.slice(start, row_count), locations)
            if is_flat:
                run = {field: values.slice(start, row_count) for field, values in columns.items()}
                yield Records(run, locations)
            else:
                records = batch.select(top_level_names).slice(start, row_count).to_pylist()
                yield from converter.convert_run(records, locations)
        row_offset += len(batch)


def get_max_entry_bytes(values: pa.Array) -> int:
    """Return the size of the longest string in the dictionaries of `values`, at any depth."""
    if isinstance(values, pa.StructArray):
        return max((get_max_entry_bytes(child) for child in values.flatten()), default=0)
    if isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return get_max_entry_bytes(values.values)
    if isinstance(values, pa.RunEndEncodedArray) and values.values.type in _TEXT_TYPES:
        return get_max_entry_bytes(values.values.dictionary_encode())
    if isinstance(values, pa.DictionaryArray) and values.type.value_type in _TEXT_TYPES:
        return pc.max(pc.binary_length(values.dictionary)).as_py() or 0
    return 0


def read_arrow(file: InputFile, context: ReadContext) -> Iterator[Records]:
    """Yield the records of `file`, which has Arrow's IPC file format or its stream format."""
    with file.open(seekable=True) as stream:
        # Only the file format starts with a magic number.
        is_stream_format = stream.read(6) != b"ARROW1"
        stream.seek(0)
        if is_stream_format:
            batches = pa.ipc.open_stream(stream)
        else:
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from read_batches(iter(batches), file.name, context)
