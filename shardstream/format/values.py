"""Inferring a field from Python values, and converting values to validated columns."""

import numbers
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from math import prod
from typing import Any

import msgpack
import numpy as np

from shardstream.errors import InputError
from shardstream.format.block import Column
from shardstream.format.schema import MAX_ID, MAX_LENGTH, Field, can_be_list
from shardstream.ragged import Array, downcast_unsigned

_INT64 = np.dtype(np.int64)
_EXPECTED_BY_KIND = {
    "tokens": f"a sequence of integer ids from 0 to {MAX_ID}",
    "int": "a 64-bit integer",
    "float": "a number",
    "string": "a string",
}
_DTYPE_BY_KIND = {"string": "u1", "float": "f8"}


def make_value_error(field: Field, sample_index: int, problem: str) -> InputError:
    """Return the error for `field` of sample `sample_index`. `problem` is like "is missing"."""
    if field.labels:
        expected = f"one of {field.labels!r:.300}"
    else:
        shape = ", ".join(["n", *map(str, field.shape)])
        expected = _EXPECTED_BY_KIND.get(field.kind, f"{field.dtype} values of shape ({shape})")
    if field.is_list:
        expected = f"a list in which each item is {expected}"
    return InputError(
        f"Field {field.name!r} of sample {sample_index:,} {problem}, expected {expected}.",
        remedy="Correct the sample or leave it out.",
    )


def check_length(field: Field, sample_index: int, length: int) -> None:
    """Raise `InputError` if `length`, of `field` in sample `sample_index`, exceeds the limit."""
    if length > MAX_LENGTH:
        raise InputError(
            f"Field {field.name!r} of sample {sample_index:,} has the length {length:,}, and the "
            f"limit is {MAX_LENGTH:,}.",
            remedy="Split the sample.",
        )


def infer_field(name: str, values: Sequence[Any]) -> Field | None:
    """Return the field `name` for the first samples' `values`, or None if no kind fits them."""
    first_value = values[0]
    if isinstance(first_value, str):
        return Field(name, "string")
    is_builtin = isinstance(first_value, list | tuple | range | array | numbers.Real)
    if not (is_builtin or hasattr(first_value, "__array__")):
        return None
    if isinstance(first_value, np.ndarray) and first_value.dtype.kind in "OU":
        return infer_field(name, [first_value.tolist()])
    try:
        example = _find_typed_array(values)
    except TypeError, ValueError:
        # The rows have unequal lengths, or a dtype that NumPy lacks.
        return None

    is_float = example.dtype.kind == "f"
    if example.dtype.kind not in "biuf" or (example.ndim > 1 and not is_float):
        return None
    if example.ndim == 0:
        if is_float or any(isinstance(value, float) for value in values):
            return Field(name, "float")
        return Field(name, "int")
    if is_float:
        return Field(name, "array", example.dtype.name, example.shape[1:])
    return Field(name, "tokens")


def infer_list_field(name: str, values: Sequence[Any]) -> Field | None:
    """Return the field `name` if it may be a list of texts, and the first of `values` are."""
    lists = (value for value in values if isinstance(value, list | tuple | np.ndarray))
    items = next((list(value) for value in lists if len(value)), None)
    item_field = infer_field(name, items) if items and can_be_list(name) else None
    if item_field and item_field.kind in ("tokens", "string"):
        return Field(name, item_field.kind, is_list=True)
    return None


def _find_typed_array(values: Sequence[Any]) -> Array:
    """Return the first of `values` whose dtype is meaningful, or else an empty array of ids."""
    for value in values:
        converted = np.asarray(value)
        # NumPy converts an empty list to a flat float64 array, whatever the list is meant to hold.
        if converted.size or converted.ndim > 1 or converted.dtype != "f8":
            return converted
    return np.zeros(0, int)


def build_field_column(
    field: Field, samples: Sequence[Mapping[str, Any]], first_index: int
) -> Column:
    """Return `field` of `samples` as a column. Errors number the samples from `first_index`."""
    with suppress(KeyError, OverflowError, TypeError, ValueError):
        column = _convert_in_bulk(field, [sample[field.name] for sample in samples])
        if column:
            return column

    # The slow path accepts more types, and identifies the invalid sample.
    builder = create_column_builder(field)
    for sample_index, sample in enumerate(samples, first_index):
        if not (isinstance(sample, Mapping) and field.name in sample):
            raise make_value_error(field, sample_index, "is missing")
        builder.parts.append(builder.convert(sample[field.name], sample_index))
    column = builder.to_column()
    if field.kind == "tokens":
        return Column(downcast_unsigned(column.values), column.lengths, column.items)
    return column


def _convert_in_bulk(field: Field, values: list[Any]) -> Column | None:
    """Convert `values` of the common types at once. For others, return None or raise."""
    if not field.has_lengths:
        dtype = np.int64 if field.kind == "int" else np.float64
        return Column(np.array(values).reshape(len(values)).astype(dtype, casting="same_kind"))
    if field.kind == "string" or field.is_list:
        return None
    lengths = np.fromiter(map(len, values), np.int32, len(values))
    if field.kind == "tokens" and isinstance(values[0], list | tuple | range):
        # Unlike NumPy, `array` rejects a float among the ids.
        flat_values = np.frombuffer(array("q", list(chain.from_iterable(values))), np.int64)
    else:
        flat_values = np.concatenate(values)
    if flat_values.shape[1:] != field.shape:
        return None
    if field.kind == "array":
        return Column(flat_values.astype(field.dtype, casting="same_kind", copy=False), lengths)
    if flat_values.dtype.kind in "biu" and flat_values.min() >= 0:
        return Column(downcast_unsigned(flat_values), lengths)
    return None


class ColumnBuilder:
    """Collects the values of `field`, one sample at a time.

    Attributes:
        parts: The value of each sample, as the bytes of an array of `dtype`.
        dtype: The dtype of all parts. For ids it widens to int64 if the samples' dtypes differ.
        unsigned_dtype: If set, a flat array of this dtype needs no validation except of its length.
    """

    def __init__(self, field: Field) -> None:
        self.field = field
        self.name = field.name
        self.parts: list[bytes] = []
        self.dtype = np.dtype(field.dtype or _DTYPE_BY_KIND.get(field.kind, "i8"))
        self.unsigned_dtype: np.dtype | None = None

    def convert(self, value: Any, sample_index: int) -> bytes:
        """Return a validated copy of `value`, from sample `sample_index`, to append to `parts`."""
        try:
            if self.field.kind == "tokens":
                data = self._convert_ids(value, sample_index)
            else:
                data = self._convert_other(value)
        except InputError:
            raise
        except (AttributeError, OverflowError, TypeError, ValueError) as error:
            raise make_value_error(self.field, sample_index, f"is {value!r:.60}") from error
        # The size in bytes is an upper bound of the length, and is cheaper to get.
        if len(data) > MAX_LENGTH:
            check_length(self.field, sample_index, len(data) // self._item_bytes)
        return data

    def to_column(self) -> Column:
        """Return `parts` as a column."""
        values = np.frombuffer(b"".join(self.parts), self.dtype).reshape(-1, *self.field.shape)
        if not self.field.has_lengths:
            return Column(values)
        part_sizes = np.fromiter(map(len, self.parts), np.int64, len(self.parts))
        return Column(values, part_sizes // self._item_bytes)

    @property
    def _item_bytes(self) -> int:
        return self.dtype.itemsize * prod(self.field.shape)

    def _convert_ids(self, value: Any, sample_index: int) -> bytes:
        if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu":
            # Narrow unsigned ids are always valid, so they are stored without a conversion.
            if not self.parts and value.dtype.kind == "u" and value.itemsize < 8:
                self.dtype = value.dtype
                self.unsigned_dtype = value.dtype
            if value.dtype == self.dtype and self.dtype is not _INT64:
                return value.tobytes()
            data = value.astype(_INT64, copy=False).tobytes()
        else:
            ids = value.tolist() if hasattr(value, "tolist") else value
            if not isinstance(ids, list | tuple | range):
                raise TypeError
            data = array("q", ids).tobytes()
        # Every eighth byte has the sign bit of an id. This is much faster than min().
        if not data[7::8].isascii():
            invalid_id = next(int(item) for item in value if not 0 <= int(item) <= MAX_ID)
            raise make_value_error(self.field, sample_index, f"holds {invalid_id}")
        if self.dtype is not _INT64:
            self._widen_parts()
        return data

    def _widen_parts(self) -> None:
        self.parts[:] = [
            np.frombuffer(part, self.dtype).astype(_INT64).tobytes() for part in self.parts
        ]
        self.dtype = _INT64
        self.unsigned_dtype = None

    def _convert_other(self, value: Any) -> bytes:
        field = self.field
        if field.kind == "string":
            return str.encode(value)
        if field.kind == "array":
            rows = np.asarray(value)
            # Python numbers have no dtype, so they may be rounded to that of the field.
            if isinstance(value, list | tuple) and rows.dtype.kind in "if":
                rows = rows.astype(self.dtype)
                if not value:
                    rows = rows.reshape(0, *field.shape)
            if not rows.ndim or rows.shape[1:] != field.shape:
                raise TypeError
            return rows.astype(self.dtype, casting="safe").tobytes()
        if field.labels:
            if isinstance(value, str):
                value = field.labels.index(value)
            if not 0 <= value < len(field.labels):
                raise ValueError
        if not isinstance(value, numbers.Real):
            value = np.asarray(value)[()].item()
        return array("q" if field.kind == "int" else "d", [value]).tobytes()


class _ListColumnBuilder(ColumnBuilder):
    """Collects lists of texts. A part is a MessagePack array of the bytes of each text."""

    def convert(self, value: Any, sample_index: int) -> bytes:
        if not isinstance(value, list | tuple | np.ndarray):
            raise make_value_error(self.field, sample_index, f"is {value!r:.60}")
        parts = []
        for item in value:
            # As lists, the ids of all items get one dtype.
            plain_item = item.tolist() if hasattr(item, "tolist") else item
            parts.append(super().convert(plain_item, sample_index))
        return bytes(msgpack.packb(parts))

    def to_column(self) -> Column:
        rows = [msgpack.unpackb(part) for part in self.parts]
        item_builder = ColumnBuilder(self.field)
        item_builder.parts = list(chain.from_iterable(rows))
        return item_builder.to_column().group_rows(np.array([len(row) for row in rows], np.int64))


def create_column_builder(field: Field) -> ColumnBuilder:
    """Return an empty builder for the values of `field`."""
    if field.is_list:
        return _ListColumnBuilder(field)
    return ColumnBuilder(field)


def has_special_tokens(field: Field, column: Column) -> Array:
    """Return which rows of `column` start with the prefix of `field` and end with its suffix."""
    starts = column.bounds[:-1]
    stops = column.bounds[1:]
    matches: Array = stops - starts >= field.added_count
    if matches.any():
        for offset, token_id in enumerate(field.prefix):
            matches &= column.values.take(starts + offset, mode="clip") == token_id
        for offset, token_id in enumerate(field.suffix, -len(field.suffix)):
            matches &= column.values.take(stops + offset, mode="clip") == token_id
    return matches
