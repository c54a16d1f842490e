"""Finds the columns that no field uses, in every record, and applies the rule of `unused_keys`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import format_option
from shardstream.format.schema import CHOSEN, SOURCE, TARGET
from shardstream.ingest.chat import COMPLETION, MESSAGES
from shardstream.ingest.context import ReadContext
from shardstream.ingest.inference.mapping import PART_PREFIX, ColumnPath, format_path
from shardstream.ingest.redundancy import is_redundant
from shardstream.ingest.rows import RowLocations
from shardstream.ingest.stats import ColumnError
from shardstream.ingest.strings import is_blank
from shardstream.ingest.unused_keys import (
    CONTENT_PATTERN,
    KeyRole,
    account_for_key,
    get_key_role,
    is_ignored_by_name,
    record_ignored_key,
    suggest_ignoring,
    suggest_using_label,
)
from shardstream.ragged import Array

# Rows are converted to Python a few at a time, since the first usually raises and may be large.
_CONVERSION_ROWS = 256
# With more distinct keys, most are probably absent from most records.
_MAX_VECTORIZED_KEYS = 100
# This many distinct values of a run are enough to show that a column is no flag.
_PROFILED_VALUE_COUNT = 100
# Selecting a conversation's columns does not say that these may be dropped.
_CHAT_LABEL_COLUMNS = ("label", "kto_tag")
_CHAT_ANSWER_COLUMNS = ("response", "output", "completion")
# The first of these fields that a mapping has holds the end of the learned text.
_ANSWER_FIELDS = (TARGET, PART_PREFIX + COMPLETION, PART_PREFIX + CHOSEN, CHOSEN, MESSAGES, SOURCE)


class UnusedColumns:
    """Accounts for the columns of one file that are outside `used_paths`.

    Args:
        used_paths: The columns that are read. Everything inside such a column counts as used.
        context: The mapping, and the stats that receive the ignored keys.
    """

    def __init__(self, used_paths: Iterable[ColumnPath], context: ReadContext) -> None:
        self._used_paths = set(used_paths)
        self._parent_paths = {path[:stop] for path in self._used_paths for stop in range(len(path))}
        self._mapping = context.mapping
        self._stats = context.stats
        # Whether each column that has occurred is ignored whatever its values are.
        self._is_ignored: dict[ColumnPath, bool] = {}

    def check_records(self, records: Sequence[Any], locations: RowLocations) -> None:
        """List the unused keys of the Python `records`, or raise for one that is not metadata."""
        for row in np.flatnonzero(self._find_suspect_rows(records, ())).tolist():
            errors = self._find_errors(records[row])
            self._stats.locate_profiles(locations, row)
            if errors:
                # The remedy names all keys of the record, so that one rerun suffices.
                name, error = next(iter(errors.items()))
                remedy = f"{self._suggest_use(name)} {self._suggest_ignoring(list(errors))}"
                raise error.with_remedy(remedy).with_location(locations(row))

    def _find_suspect_rows(self, values: Sequence[Any], path: ColumnPath) -> Array:
        """Return a mask of the `values` at `path` that must be checked one at a time.

        The keys of all other rows are listed here, a column at a time, which is much faster.
        """
        value_types = set(map(type, values))
        if path in self._parent_paths and value_types == {dict}:
            keys = dict.fromkeys(chain.from_iterable(values))
            if len(keys) <= _MAX_VECTORIZED_KEYS:
                is_suspect = np.zeros(len(values), bool)
                for key in keys:
                    child_path = (*path, key)
                    if child_path in self._parent_paths or self._needs_values(child_path):
                        children = [value.get(key) for value in values]
                        is_suspect |= self._find_suspect_rows(children, child_path)
                return is_suspect
        elif path not in self._parent_paths and value_types <= {str, int, bool, NoneType}:
            name = format_path(path)
            record_ignored_key(name, self._stats)
            # Arrow rejects mixed types, large integers and lone surrogates.
            with suppress(pa.ArrowException, OverflowError, UnicodeError):
                return self._find_suspect_values(pa.array(values), name, get_key_role(name))
        return np.ones(len(values), bool)

    def find_checked_paths(
        self, fields: Iterable[pa.Field], parent_path: ColumnPath = ()
    ) -> list[ColumnPath]:
        """List the unused Arrow `fields`, and return those whose values must be checked."""
        checked_paths = []
        for field in fields:
            path = (*parent_path, field.name)
            if path in self._parent_paths and path not in self._used_paths:
                # A path into a list is followed in Python, where `check_records` applies.
                if pa.types.is_struct(field.type):
                    checked_paths += self.find_checked_paths(field.type, path)
            elif self._needs_values(path):
                record_ignored_key(format_path(path), self._stats)
                checked_paths.append(path)
        return checked_paths

    def check_batch(self, batch: pa.RecordBatch, locations: RowLocations) -> None:
        """Like `check_records`, for Arrow. Only the rows that may raise are converted to Python."""
        checked_paths = self.find_checked_paths(batch.schema)
        if not checked_paths:
            return
        is_suspect = np.zeros(len(batch), bool)
        for path in checked_paths:
            values = pc.struct_field(batch.to_struct_array(), list(path))
            name = format_path(path)
            is_suspect |= self._find_suspect_values(values, name, get_key_role(name))
        top_level_names = {path[0] for path in (*self._used_paths, *checked_paths)}
        batch = batch.select(
            [index for index, name in enumerate(batch.schema.names) if name in top_level_names]
        )
        suspect_rows = np.flatnonzero(is_suspect)
        for start in range(0, len(suspect_rows), _CONVERSION_ROWS):
            rows = suspect_rows[start : start + _CONVERSION_ROWS]
            self.check_records(batch.take(rows).to_pylist(), locations.take(rows))

    def _needs_values(self, path: ColumnPath) -> bool:
        """Return whether the values of a column decide. If its name does, list it as ignored."""
        if path in self._used_paths:
            return False
        if path not in self._is_ignored:
            name = format_path(path)
            # A user who names the fields, or one of several labels, has said what to use.
            is_other_label = self._mapping.has_label and "label" in name.casefold()
            is_deselected = self._mapping.is_explicit and not self._affects_chat(name)
            is_ignored = is_deselected or is_other_label or is_ignored_by_name(name, self._stats)
            self._is_ignored[path] = is_ignored
            if is_ignored:
                record_ignored_key(name, self._stats)
        return not self._is_ignored[path]

    def _affects_chat(self, name: str) -> bool:
        """Return whether the column `name` may judge or continue the selected conversation."""
        if not self._mapping.has_chats:
            return False
        if name.casefold() in _CHAT_LABEL_COLUMNS:
            return True
        return MESSAGES in self._mapping.fields and name.casefold() in _CHAT_ANSWER_COLUMNS

    def _iter_columns(self, value: Any, path: ColumnPath) -> Iterator[tuple[ColumnPath, Any]]:
        """Yield the path and value of each used or unused column in `value`, which is at `path`."""
        if path in self._used_paths or path not in self._parent_paths:
            yield path, value
        elif isinstance(value, Mapping):
            for key, item in value.items():
                yield from self._iter_columns(item, (*path, key))
        elif isinstance(value, list | tuple):
            is_exploded = (*path, None) in self._parent_paths
            for index, item in enumerate(value):
                yield from self._iter_columns(item, (*path, None if is_exploded else index))

    def _find_errors(self, record: Any) -> dict[str, ColumnError]:
        """Return the error for each unused column of `record` that must not be dropped."""
        errors = {}
        columns = list(self._iter_columns(record, ()))
        for path, value in columns:
            if not self._needs_values(path):
                continue
            name = format_path(path)
            try:
                account_for_key(name, value, self._stats)
            except ColumnError as error:
                used_values = [item for key, item in columns if key in self._used_paths]
                if is_redundant(name, value, used_values, self._find_answer(columns)):
                    record_ignored_key(name, self._stats)
                else:
                    errors[name] = error
        return errors

    def _find_answer(self, columns: Sequence[tuple[ColumnPath, Any]]) -> Any:
        """Return the value among a record's `columns` that is learned last, or None."""
        fields = self._mapping.fields
        column = next((fields[field] for field in _ANSWER_FIELDS if field in fields), "")
        for path, value in columns:
            if format_path(path).casefold() == column.casefold():
                return value
        return None

    def _suggest_ignoring(self, names: Sequence[str]) -> str:
        remedy = suggest_ignoring(names, self._stats)
        if len(names) == 1:
            return remedy
        return f"The same applies to {', '.join(map(repr, names[1:]))}. {remedy}"

    def _suggest_use(self, name: str) -> str:
        """Return a sentence with the options that use the column `name`."""
        role = get_key_role(name)
        if role is KeyRole.MEDIA:
            return "Only text is tokenized."
        if role is KeyRole.LABEL:
            return suggest_using_label(name)
        field_option = format_option("fields={NAME: COLUMN}", flag="--field NAME=COLUMN")
        return (
            f"To use it, name every field with {field_option}, or put {{{name}}} in "
            f"{format_option('user')} or {format_option('assistant')}."
        )

    def _find_suspect_values(self, values: pa.Array, name: str, role: KeyRole) -> Array:
        """Return a mask that includes every one of `values` for which `account_for_key` raises."""
        data_type = values.type
        is_suspect = np.zeros(len(values), bool)
        if role is KeyRole.METADATA or pa.types.is_null(data_type):
            return is_suspect
        if pa.types.is_struct(data_type):
            for field, children in zip(data_type, values.flatten(), strict=True):
                child_name = f"{name}.{field.name}"
                child_role = get_key_role(child_name) if role is KeyRole.UNKNOWN else role
                is_suspect |= self._find_suspect_values(children, child_name, child_role)
            return is_suspect
        if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            item_rows = np.repeat(np.arange(len(values)), lengths)
            is_suspect[item_rows[self._find_suspect_values(values.flatten(), name, role)]] = True
            return is_suspect
        if pa.types.is_dictionary(data_type):
            # Only the entries in use are decoded, since a long one may be shared by many rows.
            indices = pc.unique(values.indices).drop_null()
            mask = self._find_suspect_values(values.dictionary.take(indices), name, role)
            return _to_mask(pc.is_in(values.indices, indices.filter(mask)))

        is_text = data_type in (pa.string(), pa.large_string())
        is_present = pc.invert(is_blank(values)) if is_text else values.is_valid()
        if role is KeyRole.CONTENT and pa.types.is_boolean(data_type):
            # The name decides for all booleans alike, so the first one represents them.
            return _select_first(is_present)
        if role is not KeyRole.UNKNOWN:
            return _to_mask(is_present)
        if pa.types.is_temporal(data_type):
            return is_suspect
        if is_text:
            is_suspect |= _to_mask(pc.match_substring_regex(values, CONTENT_PATTERN))
        elif not pa.types.is_integer(data_type):
            return _to_mask(is_present)
        return is_suspect | self._add_to_profile(values, is_present, name)

    def _add_to_profile(self, values: pa.Array, is_present: pa.Array, name: str) -> Array:
        """Profile `values`, and return a mask of the row that must give the key its location."""
        is_suspect = np.zeros(len(values), bool)
        if is_ignored_by_name(name, self._stats):
            record_ignored_key(name, self._stats)
            return is_suspect
        profile = self._stats.get_key_profile(name)
        if not profile.location:
            is_suspect = _select_first(is_present)
        # `account_for_key` adds the suspect row.
        is_added = _to_mask(is_present) & ~is_suspect
        distinct_values = []
        if not profile.is_varied:
            distinct_values = pc.unique(values.filter(is_added))[:_PROFILED_VALUE_COUNT].to_pylist()
        profile.add_values(distinct_values, int(is_added.sum()))
        return is_suspect


def _to_mask(booleans: pa.Array) -> Array:
    mask: Array = booleans.fill_null(False).to_numpy(zero_copy_only=False)
    return mask


def _select_first(booleans: pa.Array) -> Array:
    """Return a mask of the first true value of `booleans`."""
    mask = np.zeros(len(booleans), bool)
    mask[np.flatnonzero(_to_mask(booleans))[:1]] = True
    return mask
