"""Conversion of Python records, such as parsed JSON, to columns."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.errors import InputError
from shardstream.format.schema import CHOSEN, LABEL, PROMPT, REJECTED, SOURCE, TARGET
from shardstream.ingest.chat import assemble_chats
from shardstream.ingest.context import ReadContext
from shardstream.ingest.inference.mapping import (
    ALPACA_INPUT,
    ColumnPath,
    format_path,
    format_type_option,
    match_column,
)
from shardstream.ingest.inference.retrieval import SCORE_FIELDS
from shardstream.ingest.rows import Records, RowLocations
from shardstream.ingest.stats import ColumnError, ReadStats
from shardstream.ingest.unused_columns import UnusedColumns
from shardstream.ragged import Array

_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_INFERENCE_RECORD_COUNT = 100


class FloatLiteral(float):
    """A float that keeps its source text, for fields in which 1.10 differs from 1.1."""

    __slots__ = ("text",)
    text: str

    @classmethod
    def parse(cls, text: str) -> FloatLiteral:
        number = cls(text)
        number.text = text
        return number


def _is_object_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _iter_leaf_paths(record: Any, path: ColumnPath = ()) -> Iterator[ColumnPath]:
    if isinstance(record, Mapping):
        for key, value in record.items():
            yield from _iter_leaf_paths(value, (*path, key))
    # A path iterates over the items of at most one list.
    elif path and _is_object_list(record) and None not in path:
        yield from _iter_leaf_paths(record[0], (*path, None))
    elif path:
        yield path
    # The columns of a record that is itself a list are its items.
    elif isinstance(record, list | tuple):
        yield from ((index,) for index in range(len(record)))


def _resolve_path(records: Sequence[Any], column: str, may_be_object: bool) -> ColumnPath | None:
    """Return the path of the dotted name `column` in the first of `records` that has it."""
    for value in records:
        path: list[Any] = []
        for name in column.split("."):
            if _is_object_list(value) and not name.isdecimal() and None not in path:
                path.append(None)
                value = value[0]
            if isinstance(value, Mapping):
                matches = match_column(name, [str(key) for key in value])
                if not matches:
                    break
                path.append(list(value)[matches[0]])
            # A number is a 1-based list index.
            elif path and isinstance(value, list) and name.isdecimal():
                if not 0 < int(name) <= len(value):
                    break
                path.append(int(name) - 1)
            else:
                break
            value = value[path[-1]]
        else:
            if isinstance(value, Mapping) and not may_be_object:
                return None
            return tuple(path)
    return None


def _get_first_value(records: Sequence[Any], column: str) -> Any:
    values = (record.get(column) for record in records if isinstance(record, Mapping))
    return next((value for value in values if value is not None), None)


def copy_record(value: Any) -> Any:
    """Return a copy of the record `value`, which a generator may modify and yield again."""
    if isinstance(value, Mapping):
        # Most values are strings, for which this avoids a call.
        return {
            key: item if type(item) is str else copy_record(item) for key, item in value.items()
        }
    if isinstance(value, list | np.ndarray):
        return value.copy()
    return value


class RecordConverter:
    """Extracts the selected columns from runs of Python records, and converts them to Arrow.

    Args:
        context: The state of the corpus.
        paths: The path of each field's column. By default, the first records determine them.

    Attributes:
        types: The Arrow type of each field in the last run, or None if its values differed in type
            or need Python's conversion.
    """

    def __init__(self, context: ReadContext, paths: Mapping[str, ColumnPath] | None = None) -> None:
        self.paths = dict(paths or {})
        self.types: dict[str, pa.DataType | None] = {}
        self._context = context
        # In these fields, numbers are converted to text.
        self._text_fields = {SOURCE, TARGET, PROMPT, CHOSEN, REJECTED, ALPACA_INPUT}
        self._text_fields.update(context.types.text_fields)
        if context.mapping.has_label:
            self._text_fields.add(LABEL)
        self._is_integer_field: dict[str, bool] = {}

    def convert_run(self, records: list[Any], locations: RowLocations) -> Iterator[Records]:
        """Yield the valid `records` as one run, or nothing if there are none."""
        if not self.paths:
            self._infer_paths(records, f"{locations(0)},")
        convert = partial(self._convert_rows, records, locations)
        run = self._context.stats.convert_valid_rows(len(records), convert)
        if run:
            yield run

    def set_stats(self, stats: ReadStats) -> None:
        """Count the bad records of later runs in `stats`."""
        self._context = replace(self._context, stats=stats)

    def _infer_paths(self, records: list[Any], location: str) -> None:
        first_records = records[:_INFERENCE_RECORD_COUNT]
        leaf_paths = self._find_leaf_paths(first_records)
        names = [format_path(path) for path in leaf_paths]
        get_value = partial(_get_first_value, first_records)
        mapping = self._context.columns.infer_mapping(names, location, get_value=get_value)
        self.paths = mapping.find_paths(leaf_paths, location, partial(_resolve_path, first_records))
        # A part that the first records lack may still occur in later ones.
        for name, column in mapping.optional_columns.items():
            if name == ALPACA_INPUT or (mapping.is_chat_part(name) and "{" not in name):
                self.paths.setdefault(name, (column,))
        if len(self._get_list_paths()) > 1:
            raise ColumnError(
                f"{location} has the columns in different lists.",
                remedy="Name an item of each, as in list.1.key.",
            )

    def _get_list_paths(self) -> list[ColumnPath]:
        """Return the distinct paths of the lists whose items the fields iterate over."""
        list_paths = (path[: path.index(None)] for path in self.paths.values() if None in path)
        return list(dict.fromkeys(list_paths))

    def _find_leaf_paths(self, records: list[Any]) -> tuple[ColumnPath, ...]:
        """Return the columns that the first records of a file show."""
        shapes = [tuple(_iter_leaf_paths(record)) for record in records]
        # A null may stand where later records have columns, so prefer a record with none.
        paths = shapes[0]
        for record, shape in zip(records, shapes, strict=True):
            has_null = isinstance(record, Mapping) and any(v is None for v in record.values())
            if shape and not has_null:
                paths = shape
                break
        # The first record may be a bad one, so use the most frequent shape.
        if self._context.stats.max_bad_fraction is not None:
            paths = max([paths, *shapes], key=lambda shape: (shapes.count(shape), len(shape)))
        if self._context.mapping.fields:
            return paths
        # A column that only some records have can make the inference ambiguous.
        keys = {path[0] for path in paths}
        other_paths = [
            path
            for shape in shapes
            for path in shape
            if isinstance(path[0], str) and path[0] not in keys
        ]
        return tuple(dict.fromkeys([*paths, *other_paths]))

    def _convert_rows(
        self, records: list[Any], locations: RowLocations, rows: Array | None
    ) -> Records:
        if rows is not None:
            records = [records[row] for row in rows]
            locations = locations.take(rows)
        # A single row from the search for bad records must not determine a field's type.
        can_infer_type = rows is None or len(rows) > 1
        run = self._convert_columns(records, locations, can_infer_type)
        # This comes last, so that the keys of a bad record do not prevent skipping it.
        UnusedColumns(self.paths.values(), self._context).check_records(records, locations)
        return run

    def _convert_columns(
        self, records: list[Any], locations: RowLocations, can_infer_type: bool
    ) -> Records:
        paths = self.paths
        # `_infer_paths` has verified that there is at most one such list.
        list_paths = self._get_list_paths()
        if list_paths:
            records, locations, paths = _explode_list(records, locations, paths, list_paths[0])
        mapping = self._context.mapping
        values_by_field = {
            name: _get_values(records, path, locations, self.paths[name], mapping.is_optional(name))
            for name, path in paths.items()
        }
        # Chats are assembled before the conversion to Arrow, since messages differ in their keys.
        columns, other_values = assemble_chats(
            values_by_field,
            mapping.get_chat_parts(paths),
            locations,
            templates=mapping.templates,
            column_names=mapping.all_columns,
            has_class_label=mapping.has_label,
            stats=self._context.stats,
        )
        # Conversations have no Arrow type, which disables the fast path of JSON Lines.
        self.types |= dict.fromkeys(columns)
        for name, values in other_values.items():
            columns[name] = self._to_arrow_array(name, values, locations, can_infer_type)
        return Records(columns, locations, mapping.has_chats)

    def cast_to_field_type(self, field: str, values: pa.Array) -> pa.Array:
        """Return the `values` that Arrow parsed for `field`, as `convert_run` would return them."""
        if field in self._text_fields and values.type == pa.int64():
            return values.cast(pa.string())
        return values

    def _check_integers(
        self, field: str, values: list[Any], value_types: set[type], locations: RowLocations
    ) -> None:
        """Raise for a non-integer in a field whose first records had only integers."""
        has_only_integers = value_types == {int} and field not in self._text_fields
        if not self._is_integer_field.setdefault(field, has_only_integers):
            return
        if all(issubclass(value_type, Integral) for value_type in value_types):
            return
        row = next(row for row, value in enumerate(values) if not isinstance(value, Integral))
        # A float shows that the column's type is wrong, so the record must not be skipped.
        error_type = ColumnError if isinstance(values[row], float) else InputError
        raise error_type(
            f"{field} is {values[row]!r:.60}, and the first records hold integers.",
            location=locations(row),
            remedy=f"Correct it, or pass {format_type_option(field, 'float')}.",
        )

    def _to_arrow_array(
        self, field: str, values: list[Any], locations: RowLocations, can_infer_type: bool
    ) -> pa.Array:
        scalar_types = self._context.types.scalar_types
        value_types = set(map(type, values))
        self.types[field] = None
        if value_types == {str}:
            self.types[field] = pa.string()
        elif value_types == {int}:
            self.types[field] = pa.int64()
        is_score = field == LABEL and self._context.mapping.has_inferred_score
        has_type = field in scalar_types or is_score
        if not has_type and (can_infer_type or field in self._is_integer_field):
            self._check_integers(field, values, value_types, locations)
        # One string makes the field text, in this run and in all later ones.
        if str in value_types or scalar_types.get(field) == "string":
            self._text_fields.add(field)
        if field in self._text_fields and value_types & {int, float, FloatLiteral, bool}:
            values = [
                _format_number(value) if isinstance(value, int | float) else value
                for value in values
            ]
        try:
            array = pa.array(values)
        except _CONVERSION_ERRORS:
            row = _find_unconvertible_row(values)
            raise InputError(
                f"{field} is {values[row]!r:.60}. A column must hold valid text, or "
                "lists of ids, or numbers, in every record. Correct the record.",
                location=locations(row),
            ) from None
        if pa.types.is_struct(array.type):
            raise InputError(
                f"{field} is an object. Name one of its keys.",
                location=locations(array.is_valid().index(True).as_py()),
            )
        fast_list_types = [pa.list_(pa.int64()), pa.list_(pa.string())]
        if field in SCORE_FIELDS:
            fast_list_types.append(pa.list_(pa.float64()))
        if value_types == {list} and array.type in fast_list_types:
            self.types[field] = array.type
        return array


def _explode_list(
    records: list[Any], locations: RowLocations, paths: dict[str, ColumnPath], list_path: ColumnPath
) -> tuple[list[Any], RowLocations, dict[str, ColumnPath]]:
    """Return a `(record, item)` row for each item at `list_path`, with its locations and paths."""
    lists = _get_values(records, list_path, locations)
    for row, items in enumerate(lists):
        if not isinstance(items, list | None):
            raise InputError(
                f"{format_path(list_path)} is not a list. Correct the record.",
                location=locations(row),
            )
    record_indices = np.repeat(np.arange(len(records)), [len(items or ()) for items in lists])
    pairs = [
        (record, item) for record, items in zip(records, lists, strict=True) for item in items or ()
    ]
    pair_paths: dict[str, ColumnPath] = {}
    for field, path in paths.items():
        if None in path:
            pair_paths[field] = (1, *path[len(list_path) + 1 :])
        else:
            pair_paths[field] = (0, *path)
    return pairs, locations.take(record_indices), pair_paths


def _find_unconvertible_row(values: list[Any]) -> int:
    """Return the length of the longest prefix of `values` that Arrow converts, by bisection."""
    valid_length = 0
    invalid_length = len(values)
    while invalid_length - valid_length > 1:
        middle = (valid_length + invalid_length) // 2
        try:
            pa.array(values[:middle])
            valid_length = middle
        except _CONVERSION_ERRORS:
            invalid_length = middle
    return valid_length


def _format_number(number: int | float) -> str:
    if isinstance(number, FloatLiteral):
        return number.text
    return json.dumps(number)


def _get_values(
    records: list[Any],
    path: ColumnPath,
    locations: RowLocations,
    original_path: ColumnPath = (),
    is_optional: bool = False,
) -> list[Any]:
    """Return the value at `path` of each record.

    Args:
        records: The records, or the pairs of `_explode_list`.
        path: The keys and indices to follow.
        locations: The location of each record.
        original_path: The path before `_explode_list`, for an error message.
        is_optional: Whether a missing key gives None, instead of raising.
    """
    # The fast path excludes integer keys, which would also index the characters of a string.
    if not any(isinstance(key, int) for key in path):
        with suppress(LookupError, TypeError):
            values = records
            for key in path:
                values = list(map(itemgetter(key), values))
            return values
    original_path = original_path or path
    values = []
    for row, record in enumerate(records):
        value = record
        try:
            for key in path:
                if isinstance(value, str):
                    raise TypeError
                # A null along the path is a missing value, whereas a missing key is an error.
                if value is None:
                    break
                value = value[key]
        except LookupError, TypeError:
            if not is_optional:
                parent = record if original_path == path else record[path[0]]
                names = ", ".join(format_path(leaf) for leaf in _iter_leaf_paths(parent))
                raise InputError(
                    f"the record has no column {format_path(original_path)!r}. "
                    f"Its columns are: {names or 'none'}. Correct the record.",
                    location=locations(row),
                ) from None
            value = None
        values.append(value)
    return values
