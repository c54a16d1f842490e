"""JSON Lines and JSON arrays. Both are streamed, and their content distinguishes them."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from shardstream.errors import InputError
from shardstream.ingest.context import ReadContext
from shardstream.ingest.files import InputFile
from shardstream.ingest.formats.records import FloatLiteral, RecordConverter
from shardstream.ingest.lines import MAX_RECORD_BYTES, make_too_long_error, read_text
from shardstream.ingest.rows import Records, RowLocations
from shardstream.ingest.stats import ReadStats
from shardstream.ingest.unused_columns import UnusedColumns
from shardstream.ragged import Array

# This always matches, which mypy cannot know.
_WHITESPACE: Any = re.compile(r"\s*")
# An array of records. A line such as `["a", "b"]` is itself a record.
_ARRAY_START = re.compile(r"\s*\[\s*(?=[\[{\]])")
_ITEM_SEPARATOR = re.compile(r"\s*(?:,\s*(?=\S)|(?=\]))")
_OBJECT_LIST_START = re.compile(r"\[\s*(?=\{)")
# A first record that is longer than this may be an object that wraps the list of records.
_WRAPPER_MIN_CHARACTERS = 2**20
# Arrow stores a value of every key for every row, which is too much if the keys are data.
_MAX_ARROW_KEYS = 1000


def _has_later_line(text: str, position: int) -> bool:
    line_end = text.find("\n", _WHITESPACE.match(text, position).end())
    return line_end >= 0 and _WHITESPACE.match(text, line_end).end() < len(text)


class _JsonParser:
    """An incremental parser of JSON records.

    Args:
        name: The file's name.
        line_number: The 1-based line at which the input starts.
        stats: Receives the lines that are not JSON.

    Attributes:
        line_number: The line on which the buffered text starts.
        wrapper_values: The other keys of an object whose list of records is streamed.
    """

    def __init__(self, name: str, line_number: int, stats: ReadStats) -> None:
        self.line_number = line_number
        self.wrapper_values: dict[str, Any] = {}
        self._name = name
        self._stats = stats
        self._text = ""
        # The index in `_text` up to which it is parsed.
        self._position = 0
        # None means undetermined: at the start of the file, and after the end of an array.
        # A file is only split between top-level records, so a later excerpt is not in an array.
        self._is_in_array = None if line_number == 1 else False
        self._may_have_wrapper = line_number == 1
        self._wrapper_key = ""

    @property
    def is_json_lines(self) -> bool:
        return self._is_in_array is False

    def append_text(self, text: str) -> None:
        """Discard the parsed text, and append `text` to the remainder."""
        self.line_number += self._text.count("\n", 0, self._position)
        self._text = self._text[self._position :] + text
        self._position = 0

    def peek_complete_lines(self) -> str:
        """Return the complete buffered lines if the input is JSON Lines, or else ""."""
        if self._is_in_array is not False or len(self._text) > MAX_RECORD_BYTES:
            return ""
        return self._text[: self._text.rfind("\n") + 1]

    def skip_lines(self, character_count: int, line_count: int) -> None:
        """Discard the result of `peek_complete_lines`, which the caller has parsed."""
        self._text = self._text[character_count:]
        self.line_number += line_count

    def parse_records(self, is_final: bool) -> tuple[list[Any], Array]:
        """Return the complete records and their first lines. `is_final` marks the end of input."""
        text = self._text
        self._position = _WHITESPACE.match(text).end()
        is_undetermined = self._is_in_array is None and not self._wrapper_key
        # A lone "[" may start either an array of records or a record that is a list.
        if is_undetermined and text[self._position :].rstrip() not in ("", "["):
            array_start = _ARRAY_START.match(text)
            self._is_in_array = bool(array_start)
            if array_start:
                self._position = array_start.end()
        records: list[Any] = []
        starts: list[int] = []
        while self._scan_and_recover(records, starts, is_final):
            pass
        self._check_first_record_size(starts)
        if records:
            self._may_have_wrapper = False
        # Counting only between consecutive records keeps this linear in the size of the text.
        line_gaps = [text.count("\n", start, stop) for start, stop in pairwise([0, *starts])]
        return records, self.line_number + np.cumsum(line_gaps, dtype=np.int64)

    def _check_first_record_size(self, starts: list[int]) -> None:
        # Only the first record can span several reads, so no other can exceed the limit.
        if len(starts) > 1:
            start, stop = starts[:2]
        elif starts:
            start = starts[0]
            stop = self._position
        else:
            start = self._position
            stop = len(self._text)
        if stop - start > MAX_RECORD_BYTES:
            raise make_too_long_error(self._format_location(start))

    def _format_location(self, position: int) -> str:
        return f"{self._name}, line {self._get_line_number(position):,}"

    def _get_line_number(self, position: int) -> int:
        return self.line_number + self._text.count("\n", 0, position)

    def _scan_and_recover(self, records: list[Any], starts: list[int], is_final: bool) -> bool:
        """Scan up to the first error, and return whether scanning can resume after it."""
        text = self._text
        try:
            self._scan_records(records, starts, is_final)
            if self._is_in_array and is_final:
                raise json.JSONDecodeError("the array is not closed", text, len(text))
        except (ValueError, RecursionError) as error:
            error_position = getattr(error, "pos", self._position)
            # An error in the last buffered line may only mean that the record is incomplete.
            if not (is_final or _has_later_line(text, error_position)):
                is_large = len(text) > _WRAPPER_MIN_CHARACTERS
                return not records and is_large and self._enter_wrapped_list()
            self._skip_invalid_line(getattr(error, "msg", str(error)), error_position)
            return True
        return False

    def _skip_invalid_line(self, reason: str, error_position: int) -> None:
        """Skip the first line of the current record, or raise if that is not allowed."""
        text = self._text
        if "\n" in text[self._position : error_position]:
            line_number = self._get_line_number(self._position)
            reason = f"{reason}, in the record that starts on line {line_number:,}"
        problem = f"this is not JSON ({reason}). Correct it."
        location = self._format_location(error_position)
        # In an array, the start of the next record is unknown.
        if self._is_in_array is not False:
            raise InputError(problem, location=location) from None
        if self._stats.max_bad_fraction is not None:
            location = self._format_location(self._position)
        self._stats.skip(InputError(problem, location=location))
        # Only one line is skipped: after a truncated record, the following lines may be valid.
        next_line_start = text.find("\n", self._position) + 1 or len(text)
        self._position = _WHITESPACE.match(text, next_line_start).end()

    def _enter_wrapped_list(self) -> bool:
        """Start streaming the list of a large `{"data": [{...}, ...]}`, if the text is one.

        Each item becomes the record `{"data": [item]}`, so that column paths stay the same.
        """
        if not self._may_have_wrapper:
            return False
        for match in _OBJECT_LIST_START.finditer(self._text, 0, _WRAPPER_MIN_CHARACTERS):
            with suppress(ValueError):
                # This only parses if the list is a value of the top-level object.
                *other_items, (key, _) = json.loads(self._text[: match.start()] + "0}").items()
                # A list that is already complete is short, and precedes the one with the records.
                with suppress(ValueError):
                    json.JSONDecoder().raw_decode(self._text, match.start())
                    continue
                self.wrapper_values.update(other_items)
                self._wrapper_key = key
                self._is_in_array = True
                self._position = match.end()
                self._may_have_wrapper = False
                return True
        return False

    def _scan_records(self, records: list[Any], starts: list[int], is_final: bool) -> None:
        """Append each record and its start index, until the text ends or a decode error raises."""
        text = self._text
        decode = json.JSONDecoder(parse_float=FloatLiteral.parse).raw_decode
        while self._position < len(text):
            # The remainder of the wrapping object has no records.
            if self._wrapper_key and self._is_in_array is None:
                if is_final:
                    self.wrapper_values |= json.loads('{"": 0' + text[self._position :])
                    del self.wrapper_values[""]
                    self._position = len(text)
                return
            if self._is_in_array and text[self._position] == "]":
                # Another array may follow, if files were concatenated.
                self._is_in_array = None
                self._position = _WHITESPACE.match(text, self._position + 1).end()
                array_start = _ARRAY_START.match(text, self._position)
                if array_start:
                    self._is_in_array = True
                    self._position = array_start.end()
                continue
            record, end = decode(text, self._position)
            separator = (_ITEM_SEPARATOR if self._is_in_array else _WHITESPACE).match(text, end)
            if not separator:
                raise json.JSONDecodeError("a comma or ] must follow the record", text, end)
            if self._wrapper_key:
                record = {self._wrapper_key: [record]}
            records.append(record)
            starts.append(self._position)
            self._position = separator.end()


def read_json(file: InputFile, context: ReadContext) -> Iterator[Records]:
    """Yield the records of `file`, which has JSON Lines, arrays, or an object that wraps one."""
    if not file.line_offset:
        return _read_records(file, context, RecordConverter(context))
    # An excerpt takes its columns and types from the file's first records, which it does not count.
    probe_context = replace(context, stats=context.create_stats())
    converter = RecordConverter(probe_context)
    next(_read_records(file.create_excerpt(), probe_context, converter), None)
    converter.set_stats(context.stats)
    return _read_records(file, context, converter)


def _read_records(
    file: InputFile, context: ReadContext, converter: RecordConverter
) -> Iterator[Records]:
    parser = _JsonParser(file.name, file.line_offset + 1, context.stats)
    # The keys that Python has parsed so far. The fast path accepts no others.
    schema = pa.schema([])
    # None marks the end of the input.
    for text in chain(read_text(file, context.options.text_encoding, context.stats), [None]):
        parser.append_text(text or "")
        lines = parser.peek_complete_lines() if text else ""
        parsed = _parse_with_arrow(lines, converter, schema)
        if parsed:
            batch, columns = parsed
            line_offset = parser.line_number - 1
            locations = RowLocations.from_range(file.name, "line", line_offset, len(batch))
            UnusedColumns(converter.paths.values(), context).check_batch(batch, locations)
            yield Records(columns, locations)
            parser.skip_lines(len(lines), len(batch))
            continue
        records, line_numbers = parser.parse_records(is_final=text is None)
        if records:
            yield from converter.convert_run(records, RowLocations(file.name, "line", line_numbers))
            if parser.is_json_lines:
                schema = _extend_schema(schema, records, converter)
    if parser.wrapper_values and converter.paths:
        locations = RowLocations.from_range(file.name, "line", 0, 1)
        unused_columns = UnusedColumns(converter.paths.values(), context)
        unused_columns.check_records([parser.wrapper_values], locations)


def _extend_schema(schema: pa.Schema, records: list[Any], converter: RecordConverter) -> pa.Schema:
    """Return `schema` with the keys of `records`, if the fast path can read such records."""
    if None in converter.types.values():
        return schema
    with suppress(pa.ArrowException, TypeError, ValueError):
        new_schema = pa.schema(pa.infer_type(records))
        # If a key has changed its type, the following records probably have the new one.
        with suppress(pa.ArrowException):
            new_schema = pa.unify_schemas([schema, new_schema], promote_options="permissive")
        # The text of a type has one colon for each key.
        if str(pa.struct(new_schema)).count(":") <= _MAX_ARROW_KEYS:
            return new_schema
    return schema


def _iter_leaf_types(
    fields: Iterable[pa.Field], parent_path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], pa.DataType]]:
    for field in fields:
        path = (*parent_path, field.name)
        if pa.types.is_struct(field.type) and field.type.num_fields:
            yield from _iter_leaf_types(field.type, path)
        else:
            yield path, field.type


def _parse_with_arrow(
    lines: str, converter: RecordConverter, schema: pa.Schema
) -> tuple[pa.RecordBatch, dict[str, pa.Array]] | None:
    """The fast path. Return all columns of `lines`, and the values of each field.

    The result is None unless each line is a record with the previous run's types, and with no
    unused key that `schema` lacks.
    """
    paths = converter.paths
    types = converter.types
    if not lines or not types or None in types.values():
        return None
    is_flat = all(isinstance(key, str) for path in paths.values() for key in path)
    has_repeated_path = len(set(paths.values())) < len(paths)
    if not is_flat or has_repeated_path:
        return None
    types_by_path = dict(_iter_leaf_types(schema))
    types_by_path |= {paths[field]: data_type for field, data_type in types.items()}
    # With an explicit schema, Arrow infers no types, such as timestamps.
    parse_options = pyarrow.json.ParseOptions(
        explicit_schema=pa.schema(_build_fields(types_by_path)), unexpected_field_behavior="error"
    )
    data = pa.py_buffer(lines.encode())
    try:
        read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=data.size + 1)
        table = pyarrow.json.read_json(pa.BufferReader(data), read_options, parse_options)
    except pa.ArrowException:
        return None
    columns = {}
    for field, path in paths.items():
        values = pc.struct_field(table.to_struct_array(), list(path)).combine_chunks()
        columns[field] = converter.cast_to_field_type(field, values)
    # Line numbers need one record per line. Arrow reads a missing key as null, but it is an error.
    if len(table) != lines.count("\n") or any(values.null_count for values in columns.values()):
        return None
    return table.combine_chunks().to_batches()[0], columns


def _build_fields(
    types_by_path: dict[tuple[Any, ...], pa.DataType],
) -> list[tuple[str, pa.DataType]]:
    """Return the fields of a nested struct that has the type of each path."""
    fields = []
    for name in dict.fromkeys(path[0] for path in types_by_path):
        child_types = {
            path[1:]: data_type for path, data_type in types_by_path.items() if path[0] == name
        }
        if () in child_types:
            fields.append((name, child_types[()]))
        else:
            fields.append((name, pa.struct(_build_fields(child_types))))
    return fields
