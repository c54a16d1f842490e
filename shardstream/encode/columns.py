"""Arrow arrays and Python samples as checked columns, which are the input of an `Encoder`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import InputError
from shardstream.format.block import Block, Column
from shardstream.format.schema import MAX_ID, MAX_LENGTH, SOURCE, TARGET, Field, can_be_list
from shardstream.format.values import (
    check_length,
    create_column_builder,
    infer_field,
    infer_list_field,
    make_value_error,
)
from shardstream.ingest.arrow_types import to_plain_array
from shardstream.ingest.strings import strings_to_column
from shardstream.ragged import Array

# These bound the memory that tokenizing and converting one slice of a table takes.
_MAX_SLICE_SAMPLES = 16_384
MAX_SLICE_BYTES = 2**22

_STORABLE_VALUES = "A field holds integer ids, a number, a string, or an array of floats."


def _is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_integer(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(data_type) or pa.types.is_boolean(data_type))


def _is_string(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def infer_array_field(name: str, values: pa.Array, sample_index: int) -> Field:
    """Return the field that stores `values`, which is not empty and starts at `sample_index`.

    An ordered dictionary array holds classes.
    """
    if isinstance(values, pa.DictionaryArray) and values.type.ordered:
        labels = tuple(str(label) for label in values.dictionary.to_pylist())
        return Field(name, "int", labels=labels)
    values = to_plain_array(values)
    data_type = values.type
    if _is_integer(data_type):
        return Field(name, "int")
    if pa.types.is_floating(data_type):
        return Field(name, "float")
    if _is_string(data_type):
        return Field(name, "string")
    # Lists that are all empty have the item type null.
    if _is_list(data_type) and (
        _is_integer(data_type.value_type) or pa.types.is_null(data_type.value_type)
    ):
        return Field(name, "tokens")
    if _is_list(data_type) and can_be_list(name):
        item_type = data_type.value_type
        if _is_string(item_type):
            return Field(name, "string", is_list=True)
        if _is_list(item_type) and _is_integer(item_type.value_type):
            return Field(name, "tokens", is_list=True)

    # The first row gives the shape. Its first dimension is the length, which may vary.
    shape = []
    while _is_list(values.type):
        has_first_item = len(values) and values[0].is_valid
        shape.append(len(values[0]) if has_first_item else 0)
        values = values.flatten()
    if pa.types.is_floating(values.type):
        return make_float_field(name, f"float{values.type.bit_width}", tuple(shape[1:]))
    raise InputError(
        f"Field {name!r} of sample {sample_index:,} has the type {data_type}, which cannot be "
        f"stored. {_STORABLE_VALUES}"
    )


def infer_value_field(name: str, value: Any, sample_index: int) -> Field:
    """Return the field that stores `value`, a Python value of the sample `sample_index`."""
    field = infer_field(name, [value]) or infer_list_field(name, [value])
    if not field:
        raise InputError(
            f"Field {name!r} of sample {sample_index:,} is {value!r:.60}, which cannot be stored. "
            f"{_STORABLE_VALUES}"
        )
    if field.dtype:
        return make_float_field(name, field.dtype, field.shape)
    return field


def make_float_field(name: str, dtype: str, shape: tuple[int, ...]) -> Field:
    """Return the field for sequences whose items are arrays of `dtype` and `shape`."""
    if name in (SOURCE, TARGET) and not shape:
        return Field(name, "tokens")  # ids that became floats by mistake: converting them raises
    if 0 in shape or dtype not in ("float16", "float32", "float64"):
        raise InputError(f"Field {name!r} holds {dtype} rows of shape {shape}: none can be stored.")
    return Field(name, "array", dtype, shape)


def split_table(table: pa.Table) -> Iterator[pa.RecordBatch]:
    """Return the rows of `table` in non-empty slices of bounded size."""
    rows_within_bytes = 1 + MAX_SLICE_BYTES * len(table) // max(table.nbytes, 1)
    batches = table.to_batches(min(_MAX_SLICE_SAMPLES, rows_within_bytes))
    return (batch for batch in batches if len(batch))


def convert_table(fields: Sequence[Field], table: pa.Table, first_sample: int) -> Iterator[Block]:
    """Yield the `fields` of `table` as blocks. Errors number its rows from `first_sample`."""
    for batch in split_table(table):
        yield {f.name: convert_array(f, batch[f.name], first_sample) for f in fields}
        first_sample += len(batch)


def convert_array(field: Field, values: pa.Array, first_sample: int) -> Column:
    """Return `values` as a checked column of `field`, which shares their memory if possible.

    Errors number the rows from `first_sample`.
    """
    values = to_plain_array(values)
    if field.labels and not values.null_count:
        # A class is stored as its index in `field.labels`.
        ids = pc.index_in(values.cast(pa.string()), pa.array(field.labels))
        row = ids.is_null().index(True).as_py()
        if row >= 0:
            raise make_value_error(field, first_sample + row, f"is {values[row].as_py()!r:.60}")
        values = ids
    if values.null_count:
        raise make_value_error(
            field, first_sample + values.is_null().index(True).as_py(), "is missing"
        )
    if field.is_list:
        column = _convert_text_lists(field, values, first_sample)
    elif field.kind == "string" and _is_string(values.type):
        column = strings_to_column(values)
    elif field.kind in ("tokens", "array") and _is_list(values.type):
        column = _convert_lists(field, values, first_sample)
    elif field.kind == "int" and _is_integer(values.type):
        scalars = values.to_numpy(zero_copy_only=False)
        if scalars.max() > MAX_ID:
            raise make_value_error(field, first_sample + scalars.argmax(), f"is {scalars.max()}")
        column = Column(scalars.astype(np.int64))
    elif field.kind == "float" and (_is_integer(values.type) or pa.types.is_floating(values.type)):
        column = Column(values.to_numpy(zero_copy_only=False).astype(np.float64))
    else:
        raise make_value_error(field, first_sample, f"has the type {values.type}")
    if column.lengths is not None:
        check_length(field, first_sample + int(column.lengths.argmax()), column.lengths.max())
    return column


def _convert_text_lists(field: Field, values: pa.Array, first_sample: int) -> Column:
    if not _is_list(values.type):
        raise make_value_error(field, first_sample, f"has the type {values.type}")
    counts = pc.list_value_length(values).to_numpy()
    texts = values.flatten()
    if not len(texts):
        return Column(np.zeros(0, np.uint8), np.zeros(0, np.int64)).group_rows(counts)
    item_field = replace(field, is_list=False)
    try:
        return convert_array(item_field, texts, first_sample).group_rows(counts)
    except InputError:
        # That error counts texts, and not samples. Converting each sample finds the right one.
        builder = create_column_builder(field)
        for sample_index, value in enumerate(values.to_pylist(), first_sample):
            builder.convert(value, sample_index)
        raise


def _convert_lists(field: Field, values: pa.Array, first_sample: int) -> Column:
    lengths = pc.list_value_length(values).to_numpy()

    def make_item_error(is_invalid: Array, problem: str) -> InputError:
        # `is_invalid` may belong to any nesting level, so its index is scaled to the first one.
        item_index = is_invalid.argmax() * lengths.sum() // len(is_invalid)
        row = lengths.cumsum().searchsorted(item_index, "right")
        return make_value_error(field, first_sample + row, problem)

    flat = values.flatten()
    if not len(flat):
        return Column(np.empty((0, *field.shape), field.dtype or np.uint8), lengths)
    # Each pass checks one fixed dimension, and removes one level of nesting.
    for size in field.shape:
        if not _is_list(flat.type):
            raise make_value_error(field, first_sample, f"has the type {values.type}")
        is_invalid = pc.list_value_length(flat).to_numpy(zero_copy_only=False) != size
        if is_invalid.any():
            raise make_item_error(is_invalid, "has another shape")
        flat = flat.flatten()
    if flat.null_count:
        raise make_item_error(flat.is_null().to_numpy(zero_copy_only=False), "has a missing value")
    is_item_type = _is_integer if field.kind == "tokens" else pa.types.is_floating
    if not is_item_type(flat.type):
        raise make_value_error(field, first_sample, f"has the type {values.type}")
    items = flat.to_numpy(zero_copy_only=False)
    if field.kind == "array":
        # A cast to a smaller float would lose precision silently.
        if not np.can_cast(items.dtype, np.dtype(field.dtype)):
            raise make_value_error(field, first_sample, f"holds {items.dtype} values")
        return Column(items.astype(field.dtype, copy=False).reshape(-1, *field.shape), lengths)
    if items.dtype == np.uint64:
        items = items.view(np.int64)  # so that ids past MAX_ID are negative too
    if items.dtype.kind == "i" and items.min() < 0:
        raise make_item_error(items < 0, f"holds {flat[(items < 0).argmax()]}")
    return Column(items, lengths)


def take_rows(samples: Block, rows: Array) -> Block:
    """Return the samples at the indices `rows`."""
    return {name: _take_column_rows(column, rows) for name, column in samples.items()}


def _take_column_rows(column: Column, rows: Array) -> Column:
    if column.lengths is None or not len(column.values):
        return column.take(rows)
    # Arrow copies a row at a time, whereas NumPy would need an index for each byte of a string.
    values = np.ascontiguousarray(column.values)
    buffers = [None, pa.py_buffer(column.bounds * values[:1].nbytes), pa.py_buffer(values)]
    taken = pa.Array.from_buffers(pa.large_binary(), len(column), buffers).take(rows)
    lengths = column.lengths[rows]
    element_count = int(lengths.sum()) * values[0].size
    elements = np.frombuffer(taken.buffers()[2] or b"", values.dtype, element_count)
    items = None if column.items is None else column.items.take(rows)
    return Column(elements.reshape(-1, *values.shape[1:]), lengths, items)


class SampleBuffer:
    """Checks and copies samples one at a time, until there are enough to encode in bulk."""

    def __init__(self, fields: tuple[Field, ...]) -> None:
        self.size_bytes = 0
        self._builders = [create_column_builder(field) for field in fields]

    def add(self, sample: Mapping[str, Any], index: int) -> None:
        """Add all fields of `sample` or, on an error, none. An absent field raises KeyError."""
        size_bytes = 64  # for the sample itself, so that empty ones fill the buffer too
        try:
            for builder in self._builders:
                value = sample[builder.name]
                # The fast path: unsigned ids in the builder's dtype need no further check.
                if (
                    type(value) is np.ndarray
                    and value.dtype is builder.unsigned_dtype
                    and value.ndim == 1
                    and len(value) <= MAX_LENGTH
                ):
                    data = value.tobytes()
                else:
                    data = builder.convert(value, index)
                builder.parts.append(data)
                size_bytes += len(data)
        except BaseException:
            # The last builder holds only complete samples.
            for builder in self._builders:
                del builder.parts[len(self._builders[-1].parts) :]
            raise
        self.size_bytes += size_bytes

    def to_block(self) -> Block:
        return {builder.name: builder.to_column() for builder in self._builders}
