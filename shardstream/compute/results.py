"""Converts the results of one rank to columns, and saves them at intervals."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from shardstream.compute.store import ResultStore
from shardstream.encode.field_values import (
    TokenRows,
    Values,
    convert_values,
    has_token_settings,
    make_token_rows,
)
from shardstream.errors import InputError, OptionError
from shardstream.format.block import Column
from shardstream.format.schema import INPUT_IDS, TARGET, Field
from shardstream.layouts.labelled import LabelledLayout
from shardstream.ragged import Array
from shardstream.read.reader import DatasetReader
from shardstream.text.roles import get_task_ids

_SAVE_INTERVAL_SECONDS = 300
_MAX_BUFFERED_BYTES = 2**25


class FieldConverter:
    """Converts a function's values for one field.

    Args:
        reader: The dataset that the function reads.
        inferred: The field that the first values suggest.
        like: The option of `compute_fields`.
        existing: The field that earlier values have, if any.
    """

    def __init__(
        self,
        reader: DatasetReader,
        inferred: Field,
        like: Mapping[str, str | None],
        existing: Field | None,
    ) -> None:
        name = inferred.name
        [[view]] = reader.resolved.members
        load_tokenizer = reader.inputs.tokenizers.load_for_field
        like_name = like.get(name)
        self._token_rows: TokenRows | None = None
        if like_name is not None:
            like_field = view.schema.get(like_name)
            self._token_rows = make_token_rows(name, like_field, like_name, load_tokenizer)
        elif inferred.kind == "tokens" and name not in like and not name.endswith("mask"):
            like_field = _find_generated_field(reader)
            if like_field:
                self._token_rows = make_token_rows(name, like_field, "", load_tokenizer)
        self.field = self._token_rows.field if self._token_rows else inferred
        if existing and existing != self.field:
            if name in like and (self._token_rows or has_token_settings(existing)):
                raise OptionError(
                    f"like has {name!r}: {like_name!r}, and the earlier values of {name!r} were "
                    "stored with other special tokens.",
                    remedy=f"Omit {name!r} from like, or discard those values with drop_fields.",
                )
            # New values must be stored in the same form as the earlier ones.
            self.field = existing
            self._token_rows = None
            if has_token_settings(existing):
                self._token_rows = make_token_rows(name, existing, name, load_tokenizer)

    def convert(self, values: Values, indices: Array) -> Column:
        """Return `values`, of the samples `indices`, as a column that shares no memory."""
        try:
            return Column.join([self._convert(values, 0)])
        except InputError:
            # That error has the row in the batch. Find the sample, to report its index instead.
            for row, index in enumerate(indices.tolist()):
                try:
                    self._convert(values[row : row + 1], index)
                except InputError as error:
                    raise error.with_location("The function's result").with_remedy("") from None
            raise

    def _convert(self, values: Values, first_index: int) -> Column:
        if self._token_rows:
            return self._token_rows.convert(values, first_index)
        column = convert_values(self.field, values, first_index)
        if self.field.has_lengths:
            return column
        # The dtype may change between batches, and the stored values must not depend on those.
        return Column(column.values.astype(np.float64 if self.field.kind == "float" else np.int64))


def _find_generated_field(reader: DatasetReader) -> Field | None:
    """Return the field whose special tokens a model generates, or None for a classifier."""
    layout = reader.collator.layout
    if isinstance(layout, LabelledLayout):
        return None
    [[view]] = reader.resolved.members
    schema = view.schema.without_extra_fields()
    names = [getattr(layout, key, None) for key in ("target", "response", "chosen")]
    for name in (*names, TARGET, INPUT_IDS):
        field = view.schema.get(name)
        if field and field.kind == "tokens":
            return field
    if not schema.token_fields:
        return None
    # There is only a source, whose task prefix and tag a model does not repeat.
    field = schema.token_fields[0]
    task_ids = get_task_ids(field, view.stored.schema, reader.inputs.tokenizers.load_for_field)
    template_length = len(field.prefix) - len(task_ids) - len(field.tag)
    return replace(field, prefix=field.prefix[:template_length], tag=())


class ResultBuffer:
    """Holds results until half a window's samples have them, or a size or a time limit is reached.

    Args:
        store: Saves the results.
        reader: The dataset, whose windows set the limit.
    """

    def __init__(self, store: ResultStore, reader: DatasetReader) -> None:
        self._store = store
        self._first_samples = reader.data.members[0].stored.first_samples
        # By block: the share of a window that one sample takes.
        sample_bytes = reader.stats.block_bytes / reader.stats.block_samples.clip(1)
        self._window_fractions = sample_bytes / reader.options.window_bytes
        self._parts: dict[Field, list[tuple[Array, Column]]] = defaultdict(list)
        self._reset_limits()

    def add(self, field: Field, indices: Array, column: Column) -> None:
        """Buffer the values `column` of the samples `indices`."""
        if len(indices):
            self._parts[field].append((indices, column))
            self._size_bytes += indices.nbytes + column.values.nbytes

    def finish_batch(self, indices: Array) -> None:
        """Count the batch of the samples `indices`, and save the buffer if it is due."""
        block_indices = self._first_samples.searchsorted(indices, "right") - 1
        self._window_fraction += float(self._window_fractions[block_indices].sum())
        is_full = self._window_fraction >= 0.5 or self._size_bytes >= _MAX_BUFFERED_BYTES
        if is_full or time.monotonic() >= self._deadline:
            self.save()

    def save(self) -> None:
        """Save all buffered results."""
        while self._parts:
            field, parts = self._parts.popitem()
            indices = np.concatenate([part_indices for part_indices, _ in parts])
            self._store.save(field, indices, Column.join([column for _, column in parts]))
        self._reset_limits()

    def _reset_limits(self) -> None:
        self._size_bytes = 0
        self._window_fraction = 0.0
        self._deadline = time.monotonic() + _SAVE_INTERVAL_SECONDS
