"""Gathering of consecutive batches, and `Rows`, through which a layout reads one of them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from shardstream.batch.joined import Side
from shardstream.batch.segments import SegmentTable
from shardstream.batch.template import Segments
from shardstream.errors import OptionError
from shardstream.format.block import Column
from shardstream.format.schema import IGNORE_INDEX, LOSS_MASK
from shardstream.plan.shape import BatchShape, Placement
from shardstream.ragged import Array

PartRange = tuple[int, int]  # the first of a template's parts, and the one after the last
# Some tokens of each sample: those of the parts, or of all parts if they are None, except for
# the given number of tokens at the start of the sample.
Selection = tuple[PartRange | None, int]
_ALL_TOKENS: Selection = (None, 0)
# The kernel copies the end of a source without vector instructions, so no sample reaches it.
_SOURCE_MARGIN = 64


class Gather:
    """One template over consecutive batches of any shape.

    Each kind of tensor gets a `SegmentTable` for all batches on first use, so that a batch costs
    one allocation and one kernel call.

    Raises:
        IndexError: The segments of a sample do not add up to its length in `placement`.
    """

    def __init__(
        self, sequences: Side, segments: Segments, placement: Placement, shape: BatchShape
    ) -> None:
        if not np.array_equal(segments.total_lengths, placement.lengths):
            raise IndexError("The segments of a sample must add up to its length in the placement.")
        self.pad_id = sequences.field.pad_id or 0
        if sequences.field.name == LOSS_MASK:  # a nonzero pad id would mark padding as learned
            self.pad_id = 0
        self._segments = segments
        self._placement = placement
        self._shape = shape
        # Lists, because indexing them for each batch is faster than indexing arrays.
        self._bounds = placement.bounds.tolist()
        self._blank_counts = placement.blank_counts.tolist()
        self._source = sequences.values
        self._selections = {_ALL_TOKENS: (segments, placement)}
        self._values: dict[Selection, SegmentTable] = {}
        self._masks: dict[Selection, SegmentTable] = {}
        self._totals: dict[Selection, list[int]] = {}

    def gather_values(
        self, batch: int, fill: float, dtype: Any, selection: Selection = _ALL_TOKENS
    ) -> Array:
        """Return `selection`, and `fill` elsewhere. Ids become `dtype`, and floats keep theirs."""
        table = self._values.get(selection)
        if table is None:
            segments, placement = self._select_tokens(selection)
            table = SegmentTable(self._source, segments.starts, segments.lengths, placement)
            self._values[selection] = table
        if isinstance(fill, int) and table.supports_direct_copy(dtype):
            return table.gather_int64(batch, fill)
        # The kernel converts only to int64. Any other result is copied as stored, padded with 0.
        values = table.gather_stored(batch)
        if values.dtype.kind != "f":
            values = values.astype(dtype, copy=False)
        if fill != 0:
            values[~self.gather_mask(batch, bool, selection)] = fill
        return values

    def gather_mask(self, batch: int, dtype: Any, selection: Selection) -> Array:
        """Return 1 where the batch holds `selection`, and 0 for padding and for other tokens."""
        table = self._masks.get(selection)
        if table is None:
            # A mask is gathered like ids, from a source that consists of ones.
            _, placement = self._select_tokens(selection)
            ones = np.ones(placement.lengths.max() + _SOURCE_MARGIN, np.uint8)
            table = SegmentTable.from_prefixes(ones, placement)
            self._masks[selection] = table
        if dtype is np.int64:
            return table.gather_int64(batch, 0)
        return table.gather_stored(batch).view(bool).astype(dtype, copy=False)

    def gather_positions(self, batch: int) -> Array:
        """Return each token's index in its sequence."""
        return self._positions.gather_int64(batch, 0)

    def get_lengths(self, batch: int, selection: Selection) -> Array:
        """Return the length of `selection` in each sample, followed by 0 for each blank row."""
        _, placement = self._select_tokens(selection)
        lengths = placement.lengths[self._bounds[batch] : self._bounds[batch + 1]]
        if not self._blank_counts[batch]:
            return lengths.copy()
        padded_lengths = np.zeros(len(lengths) + self._blank_counts[batch], np.int64)
        padded_lengths[: len(lengths)] = lengths
        return padded_lengths

    def get_total_length(self, batch: int, selection: Selection) -> int:
        """Return the length of `selection` in all samples together."""
        totals = self._totals.get(selection)
        if totals is None:
            _, placement = self._select_tokens(selection)
            totals = np.add.reduceat(placement.lengths, placement.bounds[:-1]).tolist()
            self._totals[selection] = totals
        return totals[batch]

    def get_sequence_lengths(self, batch: int) -> Array:
        """Return the lengths of the sequences within which attention is computed."""
        bounds = self._sequence_placement.bounds
        return self._sequence_placement.lengths[bounds[batch] : bounds[batch + 1]].copy()

    def get_sequence_bounds(self, batch: int) -> Array:
        """Return the int32 offsets of those sequences, from 0 to the size of the batch."""
        return self._sequence_bounds[batch].copy()

    @property
    def max_sequence_length(self) -> int:
        return self._placement.max_sequence_length

    def _select_tokens(self, selection: Selection) -> tuple[Segments, Placement]:
        """Return the segments of `selection`, which are placed as if they were whole samples."""
        if selection in self._selections:
            return self._selections[selection]
        parts, skip_count = selection
        segments = self._segments
        offsets = np.zeros_like(self._placement.starts)
        if parts is not None:
            offsets = segments.sum_lengths(0, parts[0])
            segments = segments.select_parts(*parts)
        if offsets.min() < skip_count:
            skipped_counts = (skip_count - offsets).clip(0, segments.total_lengths)
            segments = segments.slice_tokens(skipped_counts, segments.total_lengths)
            offsets = offsets + skipped_counts
        starts = self._placement.starts + offsets
        placement = replace(self._placement, starts=starts, lengths=segments.total_lengths)
        self._selections[selection] = (segments, placement)
        return segments, placement

    @cached_property
    def _sequence_placement(self) -> Placement:
        return self._shape.place_sequences(self._placement)

    @cached_property
    def _sequence_bounds(self) -> list[Array]:
        # One pass over all batches is several times as fast as a cumulative sum for each.
        placement = self._sequence_placement
        starts = placement.starts.astype(np.int32)
        offsets = np.insert(starts, placement.bounds[1:], placement.shapes.prod(1))
        edges = placement.bounds + np.arange(len(placement.bounds))
        return [offsets[first:stop] for first, stop in pairwise(edges.tolist())]

    @cached_property
    def _positions(self) -> SegmentTable:
        # The positions of a sequence are a prefix of 0, 1, 2 and so on.
        max_length = self._sequence_placement.lengths.max()
        ramp = np.arange(max_length + _SOURCE_MARGIN, dtype=np.uint32)
        return SegmentTable.from_prefixes(ramp, self._sequence_placement)


class Rows:
    """The samples of one batch, as `Layout.collate` receives them.

    Every method returns a new array. In all methods, `name` is a key of `Layout.templates`,
    `parts=(first, stop)` selects the template's `parts[first:stop]`, and `dtype` is a NumPy dtype.
    """

    __slots__ = ("_batch", "_blank_count", "_columns", "_gathers", "_samples", "batch_shape")

    def __init__(
        self,
        batch_shape: BatchShape,
        gathers: Mapping[str, Gather],
        columns: Mapping[str, Column],
        batch: int,
        samples: Array,
        blank_count: int,
    ) -> None:
        self.batch_shape = batch_shape
        self._gathers = gathers
        self._columns = columns
        self._batch = batch
        self._samples = samples
        self._blank_count = blank_count

    def padded(self, name: str, fill: float | None = None, dtype: Any = np.int64) -> Array:
        """Return the rows padded with `fill`, by default the pad id of the first field.

        Ids are converted to `dtype`. Floats keep their stored dtype.
        """
        gather = self._gathers[name]
        if fill is None:
            fill = gather.pad_id
        return gather.gather_values(self._batch, fill, dtype)

    def mask(self, name: str, parts: PartRange | None = None, dtype: Any = np.int64) -> Array:
        """Return 1 where a row holds its sample, or `parts` of it, and 0 elsewhere."""
        return self._gathers[name].gather_mask(self._batch, dtype, (parts or None, 0))

    def lengths(self, name: str, parts: PartRange | None = None) -> Array:
        """Return the length of each sample, or of `parts` of it, after truncation."""
        return self._gathers[name].get_lengths(self._batch, (parts or None, 0))

    def gather_selection(
        self, name: str, selection: Selection, fill: float, dtype: Any = np.int64
    ) -> Array:
        """Return `padded(name, fill, dtype)`, with `fill` for the tokens outside `selection`."""
        return self._gathers[name].gather_values(self._batch, fill, dtype, selection)

    def count_selection(self, name: str, selection: Selection) -> Array:
        """Return the tokens of `selection` in each row, or their sum if rows are not samples."""
        gather = self._gathers[name]
        if self.batch_shape.has_row_per_sample:
            return gather.get_lengths(self._batch, selection)
        return np.array([gather.get_total_length(self._batch, selection)])

    def positions(self, name: str) -> Array:
        """Return each token's index in its sample. Padding has 0, or counts from 0 if packed."""
        return self._gathers[name].gather_positions(self._batch)

    def segments(self, name: str) -> Array:
        """Return the lengths of the samples and of the padding runs in packed rows, in order.

        Segments of length 0 make their number equal in all batches.
        """
        if self.batch_shape.has_row_per_sample:
            raise OptionError("Only packed rows have segments.")
        return self._gathers[name].get_sequence_lengths(self._batch)

    def get_segment_bounds(self, name: str) -> Array:
        """Return 0 and the cumulative sums of `segments(name)`, as int32."""
        if self.batch_shape.has_row_per_sample:
            raise OptionError("Only packed rows have segments.")
        return self._gathers[name].get_sequence_bounds(self._batch)

    def get_max_segment_length(self, name: str) -> int:
        """Return an upper bound of `segments(name)` that is equal in all batches."""
        return self._gathers[name].max_sequence_length

    def values(self, field: str, fill: float = IGNORE_INDEX) -> Any:
        """Return `field` as an array of numbers or a list of strings. Blank rows get `fill`.

        A float array must have one length in the batch, and gives an array with one more axis.
        """
        if field not in self._columns:
            raise OptionError(
                f"The layout asks for the field {field!r}, but the numbers and strings of a sample "
                f"are {list(self._columns)}. Name one of those, or give a sequence a template."
            )
        column = self._columns[field]
        if column.lengths is None:
            values = column.values[self._samples]
        elif column.values.dtype.kind == "f":
            lengths = column.lengths[self._samples]
            if lengths.min() != lengths.max():
                raise OptionError(
                    f"{field!r} must have one length in a batch, got {lengths.min()} and "
                    f"{lengths.max()}. Give every sample as many values."
                )
            values = column.values[column.bounds[self._samples, None] + np.arange(lengths[0])]
        else:
            return column.take(self._samples).to_strings() + [""] * self._blank_count
        if self._blank_count:
            blank_rows = np.full((self._blank_count, *values.shape[1:]), fill, values.dtype)
            return np.concatenate([values, blank_rows])
        return values

    def ones(self) -> Array:
        """Return 1 for each sample, and 0 for each blank row of a fixed shape."""
        ones = np.ones(len(self._samples) + self._blank_count, np.int64)
        ones[len(self._samples) :] = 0
        return ones
