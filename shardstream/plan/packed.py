"""The batch shape with several samples in each row, and the packers that fill those rows."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np

from shardstream.errors import OptionError
from shardstream.plan.rng import Draw, make_permutation
from shardstream.plan.shape import BatchShape, PaddingConfig, Placement, WorkFunction
from shardstream.ragged import (
    Array,
    ceil_div,
    compute_offsets,
    concatenate_ranges,
    downcast_unsigned,
)

# A batch is allocated whatever the data is.
_MAX_BATCH_TOKENS = 2**27
# A window has at most one pool for this many rows, since small pools pack less well.
_ROWS_PER_POOL = 64
# The widths that are tried as the first of two samples that fill a gap.
_MAX_PAIR_CANDIDATES = 16
# Without an index, a batch has room for samples of this mean length, or else for this many.
_ASSUMED_SAMPLE_LENGTH = 16
_MIN_SAMPLE_LIMIT = 512
# The widths in a row, each with its sample count.
_Row = tuple[tuple[int, int], ...]


class PackedShape(BatchShape):
    """Every batch has `height` rows of `width` tokens. A sample stays within one row."""

    has_row_per_sample = False

    @property
    def needs_exact_count(self) -> bool:
        return True

    @property
    def width(self) -> int:
        return self.options.max_length or 0

    @property
    def height(self) -> int:
        """The row count, or 0 for a `collate_fn` with no budget, whose batches vary in height."""
        return self.options.compute_max_rows(self.width)

    @property
    def has_single_row(self) -> bool:
        return self.height == 1

    @property
    def max_sample_count(self) -> int:
        """The samples that a batch has entries for, or 0 if batches vary in height.

        Where the index does not give the lengths, `widen_short_samples` keeps batches within it.
        """
        if self.options.max_packed_samples:
            return self.options.max_packed_samples
        token_count = self.height * self.width
        sample_count = int(ceil_div(token_count, _ASSUMED_SAMPLE_LENGTH))
        return min(max(sample_count, _MIN_SAMPLE_LIMIT, self.height), token_count)

    @property
    def max_sequence_count(self) -> int:
        """The sequences of a batch, padding included, or 0 if batches vary in height."""
        if not self.height:
            return 0
        # Each row ends in at most one sequence of padding.
        return self.max_sample_count + self.height

    def validate_options(self) -> None:
        self._validate_size()
        if self.options.bucket is False:
            raise OptionError("Packing chooses a row's samples by length. Omit bucket=False.")

    def _validate_size(self) -> None:
        if not 0 < self.width <= (self.options.max_tokens or np.inf):
            raise OptionError(
                "Packing needs max_length, the width of a row, and no more than max_tokens."
            )
        self.options.validate_padded_width(self.width)
        if self.height * self.width > _MAX_BATCH_TOKENS:
            raise OptionError(
                f"A packed batch would have {self.height:,} rows of {self.width:,} tokens, and the "
                f"limit is {_MAX_BATCH_TOKENS:,} tokens. Lower batch_size, max_tokens or "
                "max_length."
            )

    def compute_capacities(self, counts: Array) -> Array:
        widths = self.options.compute_widths(np.arange(len(counts)))
        return np.asarray(self.width // widths * self.height)

    def compute_batch_fractions(self, costs: Array, capacities: Array) -> Array:
        return costs / (self.height * self.width)

    def count_batches(self, pools: Sequence[Array], capacities: Array) -> int:
        row_counts = [self._pack_pool(counts).row_count for counts in pools]
        if self.options.one_source_per_batch:
            return sum(ceil_div(row_count, self.height) for row_count in row_counts)
        return ceil_div(sum(row_counts), self.height)

    def limit_pool_counts(self, pool_counts: Array, batch_counts: Array) -> Array:
        limits = (batch_counts * self.height // _ROWS_PER_POOL).clip(1)
        return np.asarray(np.minimum(pool_counts, limits))

    def cut_batches(
        self, pools: Sequence[Array], capacities: Array, draw: Draw
    ) -> tuple[Array, Array | None]:
        pool_patterns = [self._pack_pool(counts) for counts in pools]
        row_bounds = compute_offsets([patterns.row_count for patterns in pool_patterns])
        pool_bits = np.split(draw(int(row_bounds[-1])), row_bounds[1:-1])
        row_sizes = []
        orders = []
        sample_count = 0
        for patterns, bits in zip(pool_patterns, pool_bits, strict=True):
            sizes, order = patterns.arrange(make_permutation(bits))
            row_sizes.append(sizes)
            orders.append(order + sample_count)
            sample_count += len(order)
        if not self.options.one_source_per_batch:  # a batch may hold rows of several pools
            row_bounds = row_bounds[[0, -1]]
        first_rows = [np.arange(first, stop, self.height) for first, stop in pairwise(row_bounds)]
        batch_sizes = np.add.reduceat(np.concatenate(row_sizes), np.concatenate(first_rows))
        return batch_sizes, np.concatenate(orders)

    def widen_short_samples(self, pools: Sequence[Array], sizes: Array) -> list[Array] | None:
        if not self.options.rules.limits_packed_samples or sizes.max() <= self.max_sample_count:
            return None
        min_width = ceil_div(self.height * self.width, self.max_sample_count)
        # The widths keep their order, so a packing of them applies to the sorted samples.
        return [
            np.bincount(np.arange(len(counts)).clip(min_width), counts).astype(np.int64)
            for counts in pools
        ]

    def _pack_pool(self, counts: Array) -> RowPatterns:
        widths = self.options.compute_widths(np.arange(len(counts)))
        width_counts = np.bincount(widths, counts).astype(np.int64)
        return pack_rows(width_counts, self.width, self.options.rules.tries_best_fit)

    def place_samples(
        self, lengths: Mapping[str, Array], bounds: Array, padding: PaddingConfig
    ) -> dict[str, Placement]:
        """Samples stay in order, and one that does not fit starts a row.

        The first side decides the rows. Any other side is a mask of the same lengths.
        """
        width = self.width
        first_lengths = next(iter(lengths.values()))
        token_bounds = compute_offsets(first_lengths)
        gaps = np.zeros(len(first_lengths), np.int64)  # the padding after each sample
        first_samples = bounds[:-1]
        min_height = self.height
        height = 0
        # Each iteration fills one row of every batch. A batch that has no more samples adds the
        # blank row to its last gap.
        while height < min_height or (first_samples < bounds[1:]).any():
            row_starts = token_bounds[first_samples]
            stop_samples = token_bounds.searchsorted(row_starts + width, "right") - 1
            stop_samples = np.minimum(stop_samples, bounds[1:])
            gaps[stop_samples - 1] += width - (token_bounds[stop_samples] - row_starts)
            first_samples = stop_samples
            height += 1
        sizes = np.diff(bounds)
        starts = compute_offsets(first_lengths + gaps)[:-1]
        starts -= starts[bounds[:-1]].repeat(sizes)
        shapes = np.full((len(sizes), 2), (height, width))
        # Kept values then have one length. Only a sampler's batch or an old order can exceed it.
        blank_counts = np.zeros_like(sizes)
        if self.height:
            blank_counts = -sizes % self.max_sample_count
        # A blank row is one sequence. Batches that vary in height need no constant bound.
        max_length = width if self.height else 0
        return {
            name: Placement(side_lengths, starts, bounds, shapes, blank_counts, max_length)
            for name, side_lengths in lengths.items()
        }

    def place_sequences(self, samples: Placement) -> Placement:
        """The padding at the end of a row, and each blank row, is a separate sequence.

        Empty sequences follow, up to `max_sequence_count` or else to a multiple of it.
        """
        width = self.width
        gaps = samples.get_limits() - samples.starts - samples.lengths
        # Only the last sample of a row is followed by at most one tail, and by blank rows.
        last_samples = np.flatnonzero(gaps)
        blank_counts, tail_lengths = np.divmod(gaps[last_samples], width)
        has_tail = tail_lengths > 0
        has_tokens = samples.lengths > 0
        # By sample: its own sequence, and those that follow it.
        counts = has_tokens.astype(np.int64)
        counts[last_samples] += has_tail + blank_counts
        if self.max_sequence_count:
            sequence_counts = np.add.reduceat(counts, samples.bounds[:-1])
            counts[samples.bounds[1:] - 1] += -sequence_counts % self.max_sequence_count
        offsets = compute_offsets(counts)
        lengths = np.zeros(offsets[-1], np.int64)
        lengths[offsets[:-1][has_tokens]] = samples.lengths[has_tokens]
        tail_indices = offsets[last_samples] + has_tokens[last_samples]
        lengths[tail_indices[has_tail]] = tail_lengths[has_tail]
        lengths[concatenate_ranges(tail_indices + has_tail, blank_counts)] = width
        bounds = offsets[samples.bounds]
        starts = compute_offsets(lengths)[:-1]
        starts -= starts[bounds[:-1]].repeat(np.diff(bounds))
        return replace(samples, lengths=lengths, starts=starts, bounds=bounds)

    def estimate_work(
        self,
        lengths: Mapping[str, Array],
        bounds: Array,
        padding: PaddingConfig,
        work_function: WorkFunction,
    ) -> Array:
        return np.add.reduceat(work_function(lengths), bounds[:-1])


@dataclass(frozen=True)
class RowPatterns:
    """Packed rows, with identical ones stored once as a pattern.

    Pattern `p` occurs in `repeats[p]` rows, and consists of the next `entry_counts[p]` entries.
    Entry `e` is `copies[e]` samples of the width `widths[e]`.
    """

    repeats: Array
    entry_counts: Array
    widths: Array
    copies: Array

    @property
    def row_count(self) -> int:
        return int(self.repeats.sum())

    def arrange(self, row_order: Array) -> tuple[Array, Array]:
        """Return the sample count of each row in `row_order`, and the samples of those rows.

        Samples are numbered from the widest to the narrowest.
        """
        patterns = np.repeat(np.arange(len(self.repeats)), self.repeats)[row_order]
        entry_counts = self.entry_counts[patterns]
        entries = concatenate_ranges(compute_offsets(self.entry_counts)[patterns], entry_counts)
        copies = self.copies[entries]
        keys = np.repeat(downcast_unsigned(self.widths.max() - self.widths)[entries], copies)
        # Invert the sort: the `i`th widest position in the rows gets sample `i`.
        order = np.empty(len(keys), np.int64)
        order[np.argsort(keys, kind="stable")] = np.arange(len(keys))
        return np.add.reduceat(copies, compute_offsets(entry_counts)[:-1]), order


def pack_rows(counts: Array, row_width: int, tries_best_fit: bool = True) -> RowPatterns:
    """Fill rows of `row_width` with `counts[w]` samples of each width `w`.

    If `tries_best_fit`, a second packer runs when the first is over 0.05% above the lower bound.
    """
    patterns = _pack_row_by_row(counts, row_width)
    min_row_count = ceil_div(counts @ np.arange(len(counts)), row_width)
    if not tries_best_fit or patterns.row_count <= min_row_count + min_row_count // 2000:
        return patterns
    # Best fit can be better where a row holds only two or three samples.
    best_fit = _pack_best_fit(counts, row_width)
    if best_fit.row_count < patterns.row_count:
        return best_fit
    return patterns


def _pack_best_fit(counts: Array, row_width: int) -> RowPatterns:
    """Put each sample, widest first, in the row with the smallest gap that holds it."""
    # Each pattern with its row count. The insertion order of the dict is the order of the result.
    rows_by_gap: dict[int, list[tuple[int, _Row]]] = {}
    sorted_gaps: list[int] = []

    def add_rows(gap: int, row_count: int, row: _Row) -> None:
        if not row_count:
            return
        if gap not in rows_by_gap:
            insort(sorted_gaps, gap)
            rows_by_gap[gap] = []
        rows_by_gap[gap].append((row_count, row))

    widths = np.flatnonzero(counts)[::-1]
    for width, remaining_count in zip(widths.tolist(), counts[widths].tolist(), strict=True):
        while remaining_count:
            index = bisect_left(sorted_gaps, width)
            fits_existing_row = index < len(sorted_gaps)
            if fits_existing_row:
                gap = sorted_gaps[index]
                row_count, row = rows_by_gap[gap].pop()
                if not rows_by_gap[gap]:
                    del rows_by_gap[sorted_gaps.pop(index)]
            else:
                gap = row_width
                row_count = remaining_count
                row = ()
            copies = min(gap // width, remaining_count)
            used_row_count = min(row_count, remaining_count // copies)
            add_rows(gap - copies * width, used_row_count, (*row, (width, copies)))
            if fits_existing_row:
                add_rows(gap, row_count - used_row_count, row)
            remaining_count -= used_row_count * copies
    repeats, patterns = zip(*chain(*rows_by_gap.values()), strict=True)
    entry_counts = np.array([len(pattern) for pattern in patterns])
    entry_widths, entry_copies = np.array(list(chain(*patterns))).T
    return RowPatterns(np.array(repeats), entry_counts, entry_widths, entry_copies)


def _pack_row_by_row(counts: Array, row_width: int) -> RowPatterns:
    """Fill one row, repeat it while its widths last, and continue with the remaining samples."""
    # The sorted widths that still have samples, and the count of each.
    available = np.flatnonzero(counts).tolist()
    remaining = dict(zip(available, counts[available].tolist(), strict=True))
    repeats = []
    entry_counts = []
    widths: list[int] = []
    copies: list[int] = []
    while available:
        row = _fill_row(available, remaining, row_width)
        extra_row_count = min(remaining[width] // count for width, count in row.items())
        if extra_row_count:
            for width, count in row.items():
                _consume_samples(available, remaining, width, extra_row_count * count)
        repeats.append(1 + extra_row_count)
        entry_counts.append(len(row))
        widths += row.keys()
        copies += row.values()
    return RowPatterns(
        np.array(repeats), np.array(entry_counts), np.array(widths), np.array(copies)
    )


def _fill_row(available: list[int], remaining: dict[int, int], gap: int) -> dict[int, int]:
    """Take the widest samples, and close the row with a pair. Return the counts by width.

    Filling gaps with the narrowest samples would exhaust those, and leave gaps in later rows.
    """
    row: dict[int, int] = {}
    while True:
        fitting_count = bisect_right(available, gap)
        if not fitting_count:
            return row
        width = available[fitting_count - 1]
        # One sample fewer than fit, so that a gap for a pair remains.
        count = min(max(gap // width - 1, 1), remaining[width])
        if row and width < gap < 2 * width:
            width = _choose_pair_width(available, remaining, gap)
        _consume_samples(available, remaining, width, count)
        row[width] = row.get(width, 0) + count
        gap -= width * count


def _choose_pair_width(available: list[int], remaining: dict[int, int], gap: int) -> int:
    """Return the width that, with a second one, fills `gap` best. Ties go to the more even pair."""
    stop = bisect_right(available, gap)
    best_width = available[stop - 1]
    min_waste = gap - best_width
    start = bisect_left(available, (gap + 1) // 2)
    for width in available[start : min(stop, start + _MAX_PAIR_CANDIDATES)]:
        fitting_count = bisect_right(available, gap - width)
        if 2 * width == gap and remaining[width] == 1:
            fitting_count -= 1  # a sample cannot pair with itself
        if not fitting_count:
            continue
        waste = gap - width - available[fitting_count - 1]
        if waste < min_waste:
            best_width = width
            min_waste = waste
            if not waste:
                break
    return best_width


def _consume_samples(
    available: list[int], remaining: dict[int, int], width: int, count: int
) -> None:
    remaining[width] -= count
    if not remaining[width]:
        del available[bisect_left(available, width)]
