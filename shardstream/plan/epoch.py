"""An epoch's batches as one sequence of windows, which does not depend on ranks or workers."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from shardstream.errors import OptionError
from shardstream.format.lengths import MAX_DENSE_COST, Histograms
from shardstream.plan.batcher import (
    ONE_BATCH,
    Batcher,
    WindowContents,
    WindowPlan,
    compute_cost_ceiling,
)
from shardstream.plan.concatenated import ConcatenatedShape, count_pool_tokens
from shardstream.plan.estimate import BatchEstimator
from shardstream.plan.fill import FillSamples, count_reference_batches
from shardstream.plan.margin import BatchCountMargin, LengthSample
from shardstream.plan.measurements import CutRequest, Planning
from shardstream.plan.options import BatchingConfig
from shardstream.plan.rng import (
    Draw,
    RandomPurpose,
    compute_golden_keys,
    draw_random_bits,
    make_permutation,
    make_stratified_permutation,
)
from shardstream.plan.shape import split_batches
from shardstream.plan.side_lengths import SideLengths
from shardstream.ragged import (
    Array,
    ceil_div,
    compute_offsets,
    distribute_evenly,
    downcast_unsigned,
)

# A reader keeps several integers for each sample, so very short samples count as this large.
MIN_SAMPLE_BYTES = 64
# The size of the last window relative to the others. Every rank may read it for its final step.
LAST_WINDOW_FRACTION = 1 / 8
_MAX_CACHED_SUMS = 4


class LengthStats:
    """The samples that the options keep, by block and by cost.

    Args:
        blocks: The index rows of the blocks.
        histograms: The costs in each block.
        options: The batching options.
        min_cost: Lower costs mark samples that the layout cannot use.
        length_sample: How an augmentation changes the costs.

    Attributes:
        is_kept: A mask by cost.
        counts: The histogram of the kept samples.
        block_samples: The number of kept samples in each block.
        block_bytes: How much of `window_bytes` each block takes.
        token_count: With truncation, the tokens in the longest rows of all samples. Otherwise 0.
        truncated_token_count: How many of those truncation removes.
        side_lengths: The lengths from which padding-free batches are counted, if they are measured.
        estimator: If set, it replaces the exact count of each window's batches.
    """

    side_lengths: SideLengths | None = None
    estimator: BatchEstimator | None = None

    def __init__(
        self,
        blocks: Array,
        histograms: Histograms,
        options: BatchingConfig,
        min_cost: int,
        length_sample: LengthSample | None = None,
    ) -> None:
        self._blocks = blocks
        self._min_cost = min_cost
        self.options = options
        self.length_sample = length_sample
        # Each of these results takes a pass over the histograms, and a mix needs them repeatedly.
        self._block_sums: dict[bytes, Array] = {}
        self._range_counts: dict[range, Array] = {}
        # Tokens are counted first, because the costs may then be clipped.
        self.token_count = 0
        self.truncated_token_count = 0
        if options.max_length and options.too_long == "truncate":
            costs, counts = histograms.count_distinct_costs()
            self.token_count = int(costs @ counts)
            self.truncated_token_count = int((costs - options.max_length).clip(0) @ counts)
        self.histograms = _clip_costs(histograms, options)
        all_counts = self.histograms.count_by_cost()
        self.is_kept = options.are_kept(np.arange(len(all_counts)), min_cost)
        self.counts = all_counts * self.is_kept
        self.sample_count = int(self.counts.sum())
        self.unusable_count = int(all_counts[:min_cost].sum())
        self.over_length_count = 0
        if options.max_length:
            self.over_length_count = int(all_counts[options.max_length + 1 :].sum())
        self.truncated_count = 0
        if options.too_long == "truncate":
            self.truncated_count = self.over_length_count
        if not self.sample_count:
            raise self._make_no_samples_error(all_counts.sum())
        self.block_samples = blocks["samples"]
        if self.sample_count < self.block_samples.sum():
            self.block_samples = self.histograms.sum_by_block(self.is_kept.astype(np.int64))
        # A block with no kept sample is never loaded.
        size_bytes = np.maximum(blocks["raw_bytes"], MIN_SAMPLE_BYTES * blocks["samples"])
        self.block_bytes = np.where(self.block_samples > 0, size_bytes, 0)

    def _make_no_samples_error(self, total: int) -> OptionError:
        max_length = self.options.max_length
        if self.unusable_count:
            return OptionError(
                f"All {total:,} samples are dropped: {self.unusable_count:,} have nothing to "
                f"learn within max_length={max_length}. Raise it, or check the data."
            )
        return OptionError(
            f"All {total:,} samples are longer than max_length={max_length}. "
            'Raise it, or pass too_long="truncate".'
        )

    def restrict(self, is_included: Array) -> LengthStats:
        """Return the statistics of the blocks in the mask `is_included`, with unchanged indices."""
        histograms = self.histograms.mask_blocks(is_included)
        stats = LengthStats(
            self._blocks, histograms, self.options, self._min_cost, self.length_sample
        )
        stats.side_lengths = self.side_lengths
        stats.estimator = self.estimator
        return stats

    def select_blocks(self, indices: Array, histograms: Histograms) -> LengthStats:
        """Return the statistics of the blocks at `indices`, with the samples of `histograms`."""
        stats = LengthStats(
            self._blocks[indices], histograms, self.options, self._min_cost, self.length_sample
        )
        if self.side_lengths:
            stats.side_lengths = self.side_lengths.select_blocks(indices)
        return stats

    def with_lengths(
        self, options: BatchingConfig, side_lengths: SideLengths | None
    ) -> LengthStats:
        """Return a copy with `side_lengths`, and with `options` that keep the same samples."""
        stats = copy.copy(self)
        stats.options = options
        stats.side_lengths = side_lengths
        return stats

    def compute_histogram(self, blocks: Array | range) -> Array:
        """Return the histogram of the kept samples in `blocks`. A range needs less memory."""
        if isinstance(blocks, range):
            if blocks not in self._range_counts:
                histograms = self.histograms.slice_blocks(blocks.start, blocks.stop)
                self._range_counts[blocks] = histograms.count_by_cost()
            counts = self._range_counts[blocks]
        else:
            counts = self.histograms.count_by_cost(blocks)
        return np.asarray(counts * self.is_kept[: len(counts)])

    def sum_by_block(self, value_by_cost: Array) -> Array:
        """Return each block's sum of `value_by_cost` over its kept samples. Do not modify it."""
        values = (value_by_cost * self.is_kept).astype(np.int64)
        key = values.tobytes()
        if key not in self._block_sums:
            if len(self._block_sums) >= _MAX_CACHED_SUMS:
                self._block_sums.clear()
            self._block_sums[key] = self.histograms.sum_by_block(values)
        return self._block_sums[key]

    def are_kept(self, costs: Array) -> Array:
        """Return a mask over `costs`, which may exceed the ceiling of the histograms."""
        return self.is_kept.take(costs, mode="clip")

    def get_kept_rows(self, block: int, costs: Array, by_cost: bool) -> Array:
        """Return the kept rows of `block`, in the order that `WindowContents.indices` refers to.

        `costs` has the cost of each row. The order is by cost if `by_cost`, and else as stored.
        """
        if by_cost:
            rows = np.argsort(downcast_unsigned(costs), kind="stable")
        else:
            rows = np.arange(len(costs))
        if self.block_samples[block] == len(rows):
            return rows
        return np.asarray(rows[self.are_kept(costs[rows])])

    def get_sorted_costs(self, blocks: Array) -> Array:
        """Return the costs of the kept samples of `blocks`, in increasing order in each block."""
        costs = self.histograms.get_sorted_costs(blocks)
        if len(costs) == self.block_samples[blocks].sum():
            return costs
        return np.asarray(costs[self.is_kept[costs]])


def _clip_costs(histograms: Histograms, options: BatchingConfig) -> Histograms:
    """Limit the costs, so that one very long sample does not enlarge every array by cost."""
    max_cost = histograms.max_cost
    # Concatenated rows are counted from exact costs.
    if max_cost <= MAX_DENSE_COST or options.concatenates:
        return histograms
    ceiling = min(compute_cost_ceiling(*histograms.count_distinct_costs(), options), max_cost)
    return replace(histograms, costs=np.minimum(histograms.costs, ceiling))


class EpochPlanner(ABC):
    """Computes one batch count that suffices for every epoch, and plans each epoch.

    Args:
        stats: The samples to draw from.
        sample_count: The number of samples in an epoch.

    Attributes:
        options: `stats.options`, adapted to the lengths of the samples.
        batch_count: The batches of an epoch, before they are rounded to the ranks.
        margin: The allowance for an augmentation, if that can change the number of batches.
    """

    # The maximum number of pools in a window.
    max_pool_count = 1
    # With a fixed batch size, a window's batch count is a multiple of this.
    window_multiple = 1
    # By window: the most batches that it can be divided into, unless that is its sample count.
    window_batch_limits: Array | None = None

    def __init__(self, stats: LengthStats, sample_count: int) -> None:
        self.stats = stats
        self.sample_count = sample_count
        length_sample = stats.length_sample
        max_cost = int(np.flatnonzero(stats.counts)[-1])
        if length_sample:
            max_cost = max(max_cost, length_sample.max_cost)
        self.options = stats.options.adapt_to_max_cost(max_cost).adapt_to_histogram(stats.counts)
        possible_counts = stats.counts
        if length_sample and length_sample.draws_texts:
            # A draw can become the longest sample of a shorter class, and lower its capacity.
            costs = np.flatnonzero(stats.counts)
            possible_counts = stats.counts.copy()
            possible_counts[costs[0] : costs[-1]] = stats.counts[costs[0] : costs[-1]].clip(1)
        self.batcher = Batcher(possible_counts, self.options, sample_count)
        self.margin: BatchCountMargin | None = None
        window_count = self._size_windows()
        if self.options.fixed_rows:
            self.batch_count = ceil_div(sample_count, self.options.fixed_rows)
            return
        batch_count = self._count_batches()
        if length_sample and self.options.sizes_by_length:
            use_counts = self._compute_use_counts(length_sample.blocks)
            self.margin = length_sample.compute_margin(
                use_counts, self.options, window_count, self.max_pool_count
            )
            batch_count = self.margin.compute_total(batch_count, window_count)
        self.batch_count = min(self.max_batch_count, batch_count)

    @property
    def max_batch_count(self) -> int:
        """The most batches that an epoch can be divided into, since none may be empty."""
        if self.window_batch_limits is None:
            return self.sample_count
        return int(self.window_batch_limits.sum())

    @property
    def full_batch_count(self) -> int:
        """The batches that `drop_last` may deliver."""
        if self.options.padding_free:
            return self.batch_count
        return self.sample_count // (self.options.batch_size or 1)

    @property
    def has_divisible_batches(self) -> bool:
        """Whether any batch may have several samples or, with concatenation, several rows."""
        if self.options.concatenates:
            return not self.options.shape.has_single_row
        return self.batch_count != self.sample_count

    def _compute_use_counts(self, blocks: Array) -> Array:
        """Return how often, on average, an epoch takes a sample of each of `blocks`."""
        return np.ones(len(blocks))

    def count_windows(self, size_bytes: int, block_count: int) -> int:
        """Return the number of full windows for `block_count` blocks of `size_bytes` in total.

        If there are several, a small last window follows them.
        """
        return max(min(round(size_bytes / self.options.window_bytes), block_count), 1)

    def count_filled_batches(self, contents: WindowContents) -> int:
        """Return the number of padding-free batches for `contents`, from `stats.side_lengths`."""
        assert self.stats.side_lengths
        assert self.options.budgets
        blocks = contents.blocks
        lengths = self.stats.side_lengths.take(blocks, self.stats.block_samples[blocks])
        if contents.indices is not None:
            lengths = lengths.take(contents.indices, 0)
        samples = FillSamples(lengths, contents.pools, self.options.one_source_per_batch)
        return count_reference_batches(samples, self.options.budgets)

    def make_draw(self, epoch: int, purpose: RandomPurpose, window: int = 0) -> Draw:
        """Return a `Draw` for `epoch`, `purpose` and `window`. Each call restarts its sequence."""
        seed = self.options.seed
        return partial(draw_random_bits, seed=seed, epoch=epoch, purpose=purpose, window=window)

    @abstractmethod
    def _size_windows(self) -> int:
        """Compute what the windows of all epochs have in common, and return their maximum count."""

    @abstractmethod
    def _count_batches(self) -> int:
        """Return a number of batches, of no fixed size, that suffices for every epoch."""

    @abstractmethod
    def plan_epoch(self, epoch: int, batch_count: int) -> EpochPlan:
        """Return the plan that divides `epoch` into `batch_count` batches."""


class EpochPlan(ABC):
    """Gives each window of `epoch` its quota of the `batch_count` batches.

    With a fixed batch size, `batch_count` may be too low for the samples. The omitted ones are
    those of the last windows and, in the window where the plan ends, random ones.

    Attributes:
        window_starts: Window `w` has the batches `window_starts[w]:window_starts[w + 1]`.
    """

    # The last batches, for which the epoch's first topology has no steps.
    spare_batch_count = 0
    # Under an exact count: the planner's index of each window.
    _window_order: Array

    def __init__(self, planner: EpochPlanner, epoch: int, batch_count: int) -> None:
        self.planner = planner
        self.options = planner.options
        self.batch_count = batch_count
        self.epoch = epoch if self.options.shuffle else 0
        self._make_draw = partial(planner.make_draw, self.epoch)
        self._sample_starts = self._order_samples()
        if self.options.fixed_rows:
            window_starts = self._align_windows(self.options.fixed_rows)
        else:
            window_starts = compute_offsets(self._compute_quotas())
        self.window_starts = np.minimum(window_starts, batch_count)

    def _align_windows(self, batch_size: int) -> Array:
        """Move `_sample_starts` to batch boundaries, even inside blocks. Return those batches."""
        if self.options.separates_steps and len(self._sample_starts) > 2:
            # The small last window has too few steps to separate a text's copies, so it is merged.
            self._sample_starts = np.delete(self._sample_starts, -2)
        multiple = self.planner.window_multiple
        # `unique` removes the windows that the rounding empties.
        starts = np.unique(ceil_div(self._sample_starts, batch_size * multiple)) * multiple
        self._sample_starts = np.minimum(starts * batch_size, self.planner.sample_count)
        return np.asarray(starts)

    def _shuffle_fixed_windows(self, window_count: int, draw: Draw) -> Array:
        """Return an order of windows that have the same samples in every epoch."""
        # The small window stays last, unless `drop_last` would then always omit its samples.
        if self.options.drop_last:
            return make_permutation(draw(window_count))
        return np.append(make_permutation(draw(window_count - 1)), window_count - 1)

    def _compute_quotas(self) -> Array:
        """Return each window's batch count: what it can need, and an even part of the surplus."""
        limits = np.diff(self._sample_starts)
        if len(limits) == 1:
            return np.array([self.batch_count])
        if self.planner.window_batch_limits is not None:
            limits = self.planner.window_batch_limits.take(self._window_order)
        quotas = self._compute_max_batch_counts()
        if self.planner.margin:
            quotas = self.planner.margin.compute_quotas(quotas)
        quotas = np.minimum(limits, quotas)
        surplus = max(self.batch_count - int(quotas.sum()), 0)
        return np.asarray(quotas + distribute_evenly(surplus, limits - quotas))

    @abstractmethod
    def _order_samples(self) -> Array:
        """Order the epoch's samples. Return the start of each window, and the end of the last."""

    @abstractmethod
    def _compute_max_batch_counts(self) -> Array:
        """Return, by window, an upper bound of the batches that its samples need."""

    @abstractmethod
    def _build_contents(self, window_index: int, start: int, stop: int) -> WindowContents:
        """Return the contents of the window with the epoch's samples `start:stop`."""

    @abstractmethod
    def _order_batches(self, contents: WindowContents, sizes: Array, window_index: int) -> Array:
        """Return the order in which the batches of a sorted window are delivered."""

    def compute_step_keys(self, steps: Array) -> Array:
        """Return a key for each of `steps` or updates. A higher key gets heavier batches."""
        return compute_golden_keys(steps, self._make_draw(RandomPurpose.STEPS)(1)[0])

    def find_window(self, batch: int) -> int:
        """Return the index of the window that contains `batch`."""
        return int(self.window_starts.searchsorted(batch, "right")) - 1

    def get_contents(self, window_index: int) -> WindowContents:
        """Return the samples of window `window_index`, and the batches they need unaugmented."""
        start, stop = self._sample_starts[window_index : window_index + 2].tolist()
        return self._build_contents(window_index, start, stop)

    def plan_window(self, window_index: int) -> Planning[WindowPlan]:
        """Return the batches of window `window_index`.

        This requests a measurement if histograms do not give their sizes: after an augmentation, or
        if they are padding-free.
        """
        contents = self.get_contents(window_index)
        first_batch, stop_batch = self.window_starts[window_index : window_index + 2].tolist()
        quota = stop_batch - first_batch
        row_draw = self._make_draw(RandomPurpose.ROWS, window_index)
        if self.planner.margin or self.options.padding_free:
            contents = yield CutRequest(window_index, contents, quota, row_draw)
        if contents.pool_tokens is not None:
            cuts = ConcatenatedShape(self.options).cut_rows(contents.pool_tokens, quota, row_draw)
            contents = replace(contents, sizes=cuts.batch_sizes, row_cuts=cuts)
        if self.planner.stats.estimator and contents.sizes is not None:
            _check_estimate(len(contents.sizes), quota)
        batch_size = self.options.fixed_rows or 1
        if contents.sizes is None:
            sizes = np.full(quota, batch_size)
        else:
            # The quota is an upper bound, which splitting meets exactly.
            _, _, sizes = split_batches(contents.sizes, max(quota - len(contents.sizes), 0))
        # Spare batches stay last and unshuffled, so that they do not affect the order of others.
        scheduled_count = self.batch_count - self.spare_batch_count - first_batch
        scheduled_count = min(max(scheduled_count, 0), quota)
        spare_count = quota - scheduled_count
        order = np.arange(quota)
        if scheduled_count and (self.options.buckets or contents.sizes is not None):
            scheduled_sizes = sizes[: len(sizes) - spare_count]
            shuffled = self._order_batches(contents, scheduled_sizes, window_index)
            order[:scheduled_count] = shuffled[:scheduled_count]
        if contents.sizes is None:
            # Only the batch that is delivered last may be short.
            sample_count = self._sample_starts[window_index + 1] - self._sample_starts[window_index]
            sizes[order[-1]] = min(batch_size, sample_count - (quota - 1) * batch_size)
        return WindowPlan(
            contents,
            compute_offsets(sizes)[order],
            sizes[order],
            self.options,
            self.epoch,
            self._make_draw(RandomPurpose.SAMPLES, window_index),
            spare_sample_count=spare_count * batch_size,
        )


def _check_estimate(batch_count: int, quota: int) -> None:
    if batch_count > quota:
        raise OptionError(
            f"A window needs {batch_count:,} batches, and {quota:,} were estimated from other "
            "blocks, whose lengths differ greatly from its own. Raise window_bytes, or write the "
            "dataset in shuffled order."
        )


class PlainEpochPlanner(EpochPlanner):
    """Plans epochs in which every sample of `stats` occurs once.

    Args:
        stats: The samples.
        known_counts: The `window_batch_counts` of an equal planner, if they are at hand.
    """

    def __init__(self, stats: LengthStats, known_counts: Array | None = None) -> None:
        self._known_counts = known_counts
        super().__init__(stats, stats.sample_count)

    def _size_windows(self) -> int:
        block_count = int(np.count_nonzero(self.stats.block_samples))
        self._full_window_count = self.count_windows(int(self.stats.block_bytes.sum()), block_count)
        if self._full_window_count == 1:
            return 1
        return self._full_window_count + 1

    def plan_epoch(self, epoch: int, batch_count: int) -> EpochPlan:
        return PlainEpochPlan(self, epoch, batch_count)

    def _count_batches(self) -> int:
        stats = self.stats
        batcher = self.batcher
        if self.options.shape.needs_exact_count:
            # The count is valid only for these windows, so all epochs use them.
            blocks, bounds = self.assign_blocks(self.make_draw(0, RandomPurpose.BLOCKS))
            self.fixed_windows = [blocks[start:stop] for start, stop in pairwise(bounds)]
            if self._known_counts is not None:
                self.window_batch_counts = self._known_counts
            elif stats.estimator:
                loads = np.add.reduceat(stats.estimator.loads[blocks], bounds[:-1])
                self.window_batch_counts = stats.estimator.count_batches(loads)
            else:
                counts = map(self._count_window, self.fixed_windows)
                self.window_batch_counts = np.array(list(counts))
            if self.options.concatenates:
                self.window_batch_limits = self.window_batch_counts
            return int(self.window_batch_counts.sum())
        if self._full_window_count == 1:
            return batcher.count_batches(stats.counts)
        # This bound holds for any assignment of blocks: each window exceeds its weight by at most
        # the slack, and by one batch for rounding up.
        self.block_weights = stats.histograms.sum_by_block(batcher.weights * stats.is_kept)
        slack = (self._full_window_count + 1) * (batcher.slack + ONE_BATCH)
        return int(sum(self.block_weights.tolist()) + slack) // ONE_BATCH

    def _count_window(self, blocks: Array) -> int:
        if self.options.padding_free:
            return self.count_filled_batches(WindowContents(blocks))
        return self.batcher.count_batches(self.stats.compute_histogram(blocks))

    def assign_blocks(self, draw: Draw) -> tuple[Array, Array]:
        """Return the blocks, shuffled by `draw`, and the bounds of the windows among them."""
        window_count = self._full_window_count
        blocks = np.flatnonzero(self.stats.block_samples)
        if self.options.shuffle:
            blocks = blocks[make_stratified_permutation(len(blocks), window_count, draw)]
        if window_count == 1:
            return blocks, np.array([0, len(blocks)])
        byte_offsets = compute_offsets(self.stats.block_bytes[blocks])
        window_bytes = int(int(byte_offsets[-1]) / (window_count + LAST_WINDOW_FRACTION))
        starts = byte_offsets.searchsorted(window_bytes * np.arange(window_count + 1))
        return blocks, np.unique(np.append(starts, len(blocks)))


class PlainEpochPlan(EpochPlan):
    """An epoch of a `PlainEpochPlanner`."""

    planner: PlainEpochPlanner

    def _order_samples(self) -> Array:
        planner = self.planner
        draw = self._make_draw(RandomPurpose.BLOCKS)
        if self.options.shape.needs_exact_count:
            # Only the order of the windows changes.
            self._window_order = np.arange(len(planner.fixed_windows))
            if self.options.shuffle:
                self._window_order = self._shuffle_fixed_windows(len(self._window_order), draw)
            windows = [planner.fixed_windows[index] for index in self._window_order]
            self._blocks = np.concatenate(windows)
            self._window_bounds = compute_offsets([len(window) for window in windows])
        else:
            self._blocks, self._window_bounds = planner.assign_blocks(draw)
        self._block_starts = compute_offsets(planner.stats.block_samples[self._blocks])
        return np.asarray(self._block_starts[self._window_bounds])

    def _order_batches(self, contents: WindowContents, sizes: Array, window_index: int) -> Array:
        if not self.options.shuffle:
            return np.arange(len(sizes))
        return make_permutation(self._make_draw(RandomPurpose.BATCHES, window_index)(len(sizes)))

    def _compute_max_batch_counts(self) -> Array:
        planner = self.planner
        if self.options.shape.needs_exact_count:
            return planner.window_batch_counts.take(self._window_order)
        weights = np.add.reduceat(planner.block_weights[self._blocks], self._window_bounds[:-1])
        return np.asarray(ceil_div(weights + planner.batcher.slack, ONE_BATCH))

    def _build_contents(self, window_index: int, start: int, stop: int) -> WindowContents:
        first = self._block_starts.searchsorted(start, "right") - 1
        bounds = self._block_starts[first : self._block_starts.searchsorted(stop) + 1]
        blocks = self._blocks[first : first + len(bounds) - 1]
        if not self.options.fixed_rows:
            counts = self.planner.stats.compute_histogram(blocks)
            if self.options.concatenates:
                return WindowContents(blocks, pool_tokens=count_pool_tokens([counts]))
            draw = self._make_draw(RandomPurpose.ROWS, window_index)
            sizes, packing = self.planner.batcher.cut_batches([counts], draw)
            return WindowContents(blocks, packing=packing, sizes=sizes)
        if bounds[0] == start and bounds[-1] == stop:
            return WindowContents(blocks)
        return WindowContents(blocks, np.arange(start, stop) - bounds[0])
