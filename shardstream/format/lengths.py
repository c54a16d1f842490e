"""Length functions, which give a sample's cost (its width in a batch), and histograms of costs."""

from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import msgpack
import msgspec
import numpy as np

from shardstream.format.pages import release_pages
from shardstream.format.schema import MAX_LENGTH, SOURCE, TARGET, Field, Schema
from shardstream.format.wire import compress, decompress, pack_array, unpack_array
from shardstream.ragged import (
    Array,
    compute_offsets,
    concatenate_ranges,
    downcast_unsigned,
    split_by_total,
)

# By field name, the length of each sample.
Lengths = Mapping[str, Array]

# Up to this cost, an array with an item for each cost is small.
MAX_DENSE_COST = 2**16
_BINS_PER_CHUNK = 2**18


class LengthTerm(NamedTuple):
    """The width of one row of a batch.

    Attributes:
        fields: The fields whose lengths are summed.
        added_count: The number of special ids that are added to them.
        max_length: The width to which this row alone is truncated, if any.
    """

    fields: tuple[str, ...]
    added_count: int
    max_length: int | None = None

    def __str__(self) -> str:
        # This text is part of `LengthFunction.name`, which is stored.
        formula = "+".join([*sorted(self.fields), str(self.added_count)])
        if self.max_length:
            formula += f"<={self.max_length}"
        return formula

    def __call__(self, lengths: Lengths) -> Array:
        # Stored lengths have narrow unsigned dtypes, whose sum would overflow.
        field_lengths = (lengths[name].astype(np.int32) for name in self.fields)
        widths = np.asarray(sum(field_lengths, self.added_count))
        if self.max_length:
            widths = np.minimum(widths, self.max_length)
        return widths


@dataclass(frozen=True)
class LengthFunction:
    """Computes each sample's cost from the lengths of its fields.

    Attributes:
        terms: The widths of the sample's rows. The cost is their maximum.
        is_usable: If set, returns a mask of the samples that can be used. Those cost at least 1,
            and the others cost 0.
    """

    terms: tuple[LengthTerm, ...]
    is_usable: Callable[[Lengths], Array] | None = None

    @classmethod
    def from_longest_field(cls, fields: Iterable[Field]) -> LengthFunction:
        """Return the function that gives the longest of `fields`, with its special ids."""
        return cls(tuple(LengthTerm((field.name,), field.added_count) for field in fields))

    @property
    def name(self) -> str:
        """The key under which an index stores this function's histograms."""
        formulas = sorted(str(term) for term in self.terms)
        return f"max({','.join(formulas)})"

    def __call__(self, lengths: Lengths, sample_count: int) -> Array:
        costs: Array = np.zeros(sample_count, np.int32)
        for term in self.terms:
            costs = np.maximum(costs, term(lengths))
        if self.is_usable:
            costs = np.maximum(costs, 1) * self.is_usable(lengths)
        return costs

    def get_offset_from(self, other: LengthFunction) -> int | None:
        """Return this cost minus that of `other`, or None if that differs between samples."""
        if self.is_usable or any(term.max_length for term in self.terms):
            return None
        added_counts = self._get_added_counts()
        other_counts = other._get_added_counts()
        has_repeated_fields = len(added_counts) < len(self.terms)
        if has_repeated_fields or added_counts.keys() != other_counts.keys():
            return None
        offsets = {added_counts[fields] - other_counts[fields] for fields in added_counts}
        if len(offsets) > 1:
            return None
        return max(offsets, default=0)

    def _get_added_counts(self) -> dict[tuple[str, ...], int]:
        return {tuple(sorted(term.fields)): term.added_count for term in self.terms}


def get_stored_length_functions(schema: Schema) -> list[LengthFunction]:
    """Return the length functions whose histograms a writer stores for `schema`."""
    functions = [LengthFunction.from_longest_field(schema.token_fields)]
    if {SOURCE, TARGET} <= {field.name for field in schema.token_fields}:
        functions.append(LengthFunction((LengthTerm((SOURCE, TARGET), 0),)))
    if schema.sequence_fields != schema.token_fields:
        functions.append(LengthFunction.from_longest_field(schema.sequence_fields))
    return functions


class LengthSummary(NamedTuple):
    """The stored lengths of one field: their range, and their sum in each block."""

    min_length: int
    max_length: int
    block_totals: Array

    @classmethod
    def from_lengths(cls, lengths: Array, sample_counts: Array) -> LengthSummary:
        """Return the summary of blocks that have the next `sample_counts[b]` of `lengths`."""
        totals = np.add.reduceat(lengths, compute_offsets(sample_counts)[:-1], dtype=np.int64)
        return cls(int(lengths.min()), int(lengths.max()), downcast_unsigned(totals))

    @classmethod
    def join(cls, parts: Sequence[LengthSummary]) -> LengthSummary:
        """Return the summary of all blocks of `parts`."""
        return cls(
            min(part.min_length for part in parts),
            max(part.max_length for part in parts),
            np.concatenate([part.block_totals for part in parts]),
        )


@dataclass(frozen=True)
class Histograms:
    """A sparse histogram of costs for each block.

    Attributes:
        bins: The number of bins of each block, at least 1. Block `b` owns the next `bins[b]`
            items of `costs` and `counts`.
        costs: The cost of each bin, in ascending order within a block.
        counts: The number of samples in each bin.
    """

    bins: Array
    costs: Array
    counts: Array

    @classmethod
    def from_block(cls, costs: Array) -> Self:
        """Return the histogram of one block, whose samples have `costs`."""
        distinct_costs, counts = np.unique(costs, return_counts=True)
        return cls._from_wide_arrays(np.array([len(distinct_costs)]), distinct_costs, counts)

    @classmethod
    def from_blocks(cls, costs: Array, sample_counts: Array) -> Self:
        """Return the histograms of blocks, where block `b` has the next `sample_counts[b]` `costs`.

        A block with no samples gets one empty bin.
        """
        # One key encodes a block and a cost, so a single pass counts all blocks.
        stride = int(costs.max(initial=0)) + 1
        keys = (np.arange(len(sample_counts)) * stride).repeat(sample_counts) + costs
        # Counting is faster than sorting, unless most of the possible keys are unused.
        if stride * len(sample_counts) <= 4 * len(costs):
            dense_counts = np.bincount(keys)
            keys = np.flatnonzero(dense_counts)
            counts = dense_counts[keys]
        else:
            keys, counts = np.unique(keys, return_counts=True)

        empty_keys = np.flatnonzero(sample_counts == 0) * stride
        positions = keys.searchsorted(empty_keys)
        keys = np.insert(keys, positions, empty_keys)
        counts = np.insert(counts, positions, 0)
        bin_blocks, bin_costs = np.divmod(keys, stride)
        return cls._from_wide_arrays(np.bincount(bin_blocks), bin_costs, counts)

    @classmethod
    def _from_wide_arrays(cls, bins: Array, costs: Array, counts: Array) -> Self:
        return cls(downcast_unsigned(bins), downcast_unsigned(costs), downcast_unsigned(counts))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Return the concatenation of `parts`."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            np.concatenate([part.bins for part in parts]),
            np.concatenate([part.costs for part in parts]),
            np.concatenate([part.counts for part in parts]),
        )

    @cached_property
    def bounds(self) -> Array:
        """The index of each block's first bin, and then the bin count."""
        return compute_offsets(self.bins)

    @cached_property
    def max_cost(self) -> int:
        """The highest cost of any bin."""
        return max(int(self.costs[bin_slice].max()) for _, bin_slice in self._iter_chunks())

    def mask_blocks(self, mask: Array) -> Self:
        """Return histograms with zero counts in the blocks where `mask` is false."""
        return type(self)(self.bins, self.costs, self.counts * np.repeat(mask, self.bins))

    def shift_costs(self, offset: int) -> Self:
        """Return histograms with `offset`, which may be negative, added to each cost."""
        if not offset:
            return self
        # The costs have the narrowest dtype that fits them, which the sum may overflow.
        dtype = np.min_scalar_type(self.max_cost + abs(offset))
        costs = self.costs.astype(np.promote_types(dtype, self.costs.dtype))
        # NumPy does not add a negative integer to an unsigned array.
        costs = costs + offset if offset > 0 else costs - abs(offset)
        return type(self)(self.bins, costs, self.counts)

    def take(self, block_indices: Array) -> Self:
        """Return a copy of the histograms of `block_indices`, in that order."""
        bin_counts = self.bins[block_indices]
        bin_indices = concatenate_ranges(self.bounds[block_indices], bin_counts)
        selected = type(self)(bin_counts, self.costs[bin_indices], self.counts[bin_indices])
        self.release_pages()
        return selected

    def get_sorted_costs(self, block_indices: Array) -> Array:
        """Return the cost of every sample of `block_indices`, ascending within each block."""
        selected = self.take(block_indices)
        return np.repeat(selected.costs, selected.counts)

    def slice_blocks(self, start: int, stop: int) -> Self:
        """Return a view of the histograms of the blocks from `start` to `stop`."""
        bin_slice = slice(self.bounds[start], self.bounds[stop])
        return type(self)(self.bins[start:stop], self.costs[bin_slice], self.counts[bin_slice])

    def count_by_cost(self, block_indices: Array | None = None) -> Array:
        """Return the number of samples at each cost, in `block_indices` or in all blocks."""
        if block_indices is not None:
            selected = self.take(block_indices)
            # With weights, `bincount` returns float64, which is exact up to 2**53.
            return np.bincount(selected.costs, selected.counts).astype(np.int64)
        counts = np.zeros(self.max_cost + 1, np.int64)
        for _, bin_slice in self._iter_chunks():
            self._add_counts(bin_slice, counts)
        return counts

    def _add_counts(self, bin_slice: slice, totals: Array) -> None:
        counts = np.bincount(self.costs[bin_slice], self.counts[bin_slice])
        totals[: len(counts)] += counts.astype(np.int64)

    def count_distinct_costs(self) -> tuple[Array, Array]:
        """Return the costs that occur, in ascending order, and the number of samples at each."""
        if self.max_cost <= MAX_DENSE_COST:
            dense_counts = self.count_by_cost()
            costs = np.flatnonzero(dense_counts)
            return costs, dense_counts[costs]
        costs, cost_indices = np.unique(self.costs, return_inverse=True)
        counts = np.bincount(cost_indices, self.counts).astype(np.int64)
        return costs[counts > 0].astype(np.int64), counts[counts > 0]

    def sum_by_block(self, value_by_cost: Array | None = None) -> Array:
        """Return each block's sum, over its samples, of the cost or of `value_by_cost[cost]`.

        The last item of `value_by_cost` also applies to all higher costs.
        """
        sums = []
        for block_starts, bin_slice in self._iter_chunks():
            if value_by_cost is None:
                values = self.costs[bin_slice].astype(np.int64)
                sums.append(np.add.reduceat(values * self.counts[bin_slice], block_starts))
            else:
                sums.append(self._sum_values(bin_slice, block_starts, value_by_cost))
        return np.concatenate(sums)

    def _sum_values(self, bin_slice: slice, block_starts: Array, value_by_cost: Array) -> Array:
        values = value_by_cost.take(self.costs[bin_slice], mode="clip")
        return np.add.reduceat(values * self.counts[bin_slice], block_starts)

    def _count_by_block(self) -> Array:
        counts = [
            np.add.reduceat(self.counts[bin_slice], block_starts, dtype=np.int64)
            for block_starts, bin_slice in self._iter_chunks()
        ]
        return np.concatenate(counts)

    def _iter_chunks(self) -> Iterator[tuple[Array, slice]]:
        """Yield the offsets of the blocks within each chunk of bins, and the chunk's slice."""
        # A billion samples have some 60 million bins: whole-array temporaries would take gigabytes.
        for start, stop in pairwise(split_by_total(self.bins, _BINS_PER_CHUNK)):
            bounds = self.bounds[start : stop + 1]
            yield bounds[:-1] - bounds[0], slice(bounds[0], bounds[-1])
            self.release_pages()

    def release_pages(self) -> None:
        """If the bins are mapped from a file, make them non-resident."""
        release_pages(self.costs)
        release_pages(self.counts)

    def pack(self) -> bytes:
        """Serialize the histograms as one zstd frame."""
        arrays = (self.bins, self.costs, self.counts)
        return compress(msgpack.packb([pack_array(array) for array in arrays]))

    @classmethod
    def unpack(cls, frame: Buffer, sample_counts: Array) -> Self:
        """Deserialize `frame`, whose counts must sum to `sample_counts` in each block."""
        # An upper bound from the block table, so that a corrupt frame cannot exhaust the memory.
        max_bytes = 8 * int(sample_counts.sum() + len(sample_counts)) + 2**10
        data = decompress(frame, max_bytes)
        # Unlike msgpack, msgspec does not copy the arrays.
        packed_arrays = msgspec.msgpack.decode(data, type=list[tuple[str, memoryview]])
        arrays = [unpack_array(list(packed)) for packed in packed_arrays]
        histograms = cls(*arrays)
        # Each check relies on those before it.
        is_valid = (
            all(array.dtype.kind == "u" and array.itemsize < 8 for array in arrays)
            and histograms.bins.all()
            and histograms.bounds[-1] == len(histograms.costs) == len(histograms.counts)
            and histograms.max_cost < 4 * MAX_LENGTH
            and np.array_equal(histograms._count_by_block(), sample_counts)
        )
        if not is_valid:
            raise ValueError("its histograms are inconsistent")
        return histograms
