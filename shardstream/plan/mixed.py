"""An epoch that takes a fixed number of samples from each source of a mix.

Every window takes a run, which is consecutive samples of a cycle, from each source.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardstream.plan.batcher import ONE_BATCH, WindowContents, compute_pool_histograms
from shardstream.plan.concatenated import ConcatenatedShape, count_pool_tokens
from shardstream.plan.cycles import (
    BlockSlices,
    CostModel,
    Cycle,
    Cycles,
    concatenate_spread_orders,
    estimate_max_loads,
    estimate_prefix_loads,
)
from shardstream.plan.epoch import LAST_WINDOW_FRACTION, EpochPlan, EpochPlanner
from shardstream.plan.estimate import FULL_LOAD
from shardstream.plan.pooling import InterleavedPooling, PerSourcePooling, Pooling
from shardstream.plan.rng import (
    Draw,
    RandomPurpose,
    compute_golden_order,
    make_stratified_permutation,
)
from shardstream.ragged import (
    Array,
    ceil_div,
    compute_offsets,
    concatenate_ranges,
    distribute_evenly,
    downcast_unsigned,
)

# A source with this many blocks in an epoch gives windows whole ones, so that none is read twice.
_MIN_BLOCKS_TO_ALIGN = 128


class SourceQuotas(NamedTuple):
    """How many samples each source gives to every epoch from `first_epoch` on."""

    counts: Sequence[int]
    # By source: the samples that all epochs before `first_epoch` took.
    consumed_counts: Sequence[int]
    first_epoch: int = 0


class _Source(NamedTuple):
    """The first three fields are the arguments of `CostModel.compute_max_weight`."""

    cycle: Cycle
    quota: int  # its samples in an epoch
    counts: Array  # the histogram of the whole source
    consumed_count: int


class _Run(NamedTuple):
    """The samples that one source gives to a window."""

    slices: BlockSlices  # the distinct samples
    pools: Array  # by sample, copies included
    start: int  # its index among the source's samples of the epoch
    source_size: int


class MixedEpochPlanner(EpochPlanner):
    """Plans epochs that take `quotas` from `cycles`.

    An exact batch count is valid for `quotas.first_epoch` alone. A bound or an estimate is valid
    for any epoch.

    Attributes:
        sources: The sources with a quota above 0, which all arrays by source refer to.
        cuts: By source, the bounds of the windows among its samples of an epoch.
        roundings: By source, how far a bound may move to reach a block boundary.
        window_batch_counts: The batches of each window, if they are known exactly.
        excess: Otherwise, by how much each window's batches can exceed the weight of its samples.
        reserve: With an estimator, the fraction of the batches that exceeds the samples' loads.
    """

    def __init__(self, cycles: Cycles, quotas: SourceQuotas) -> None:
        self.quotas = quotas
        self._cycles = cycles
        stats = cycles.stats
        if not all(quotas.counts):
            # The lengths of an unused source must not affect the batch sizes.
            is_used = np.array(quotas.counts) > 0
            stats = stats.restrict(np.repeat(is_used, np.diff(cycles.bounds)))
        self.has_fixed_windows = stats.options.shape.needs_exact_count and not stats.estimator
        self.reserve = 0.0
        self.window_batch_counts: Array | None = None
        super().__init__(stats, sum(quotas.counts))

    def plan_epoch(self, epoch: int, batch_count: int) -> EpochPlan:
        return _MixedEpochPlan(self, epoch, batch_count)

    def cut_batches(self, pools: Sequence[Array], draw: Draw) -> tuple[Array, Array | None]:
        """Return `Batcher.cut_batches(pools, draw)`. State version 1 overrides this."""
        return self.batcher.cut_batches(pools, draw)

    def _compute_use_counts(self, blocks: Array) -> Array:
        sources = self._cycles.bounds.searchsorted(blocks, "right") - 1
        return np.asarray(np.divide(self.quotas.counts, self._cycles.sizes.clip(1))[sources])

    def _size_windows(self) -> int:
        self.cost_model = CostModel(self.stats, self.batcher.weights)
        used_sources = np.flatnonzero(self.quotas.counts).tolist()
        self.sources = [self._build_source(index) for index in used_sources]
        size_bytes = 0
        block_count = 0
        for cycle, quota, _, _ in self.sources:
            size_bytes += int(self.stats.block_bytes[cycle.blocks].sum()) * quota // cycle.size
            block_count += len(cycle.blocks) * quota // cycle.size
        # The sizes of the windows, in units of the small last one.
        full_window_count = self.count_windows(size_bytes, block_count)
        window_sizes = [round(1 / LAST_WINDOW_FRACTION)] * full_window_count
        if full_window_count > 1:
            window_sizes.append(1)
        bounds = compute_offsets(window_sizes)
        self.cuts = np.array([bounds * source.quota // bounds[-1] for source in self.sources])
        if self.options.one_source_per_batch and not self.options.sizes_by_length:
            # Only a source's last run may end with a short batch.
            self.cuts[:, :-1] -= self.cuts[:, :-1] % (self.options.batch_size or 1)
        run_lengths = np.diff(self.cuts)
        self.roundings = np.zeros(len(self.sources), np.int64)
        if not self.options.one_source_per_batch:
            for index, source in enumerate(self.sources):
                self.roundings[index] = _compute_rounding(source, run_lengths[index])
        source_sizes = np.array([source.cycle.size for source in self.sources])
        self.pooling = self._create_pooling(run_lengths, source_sizes)
        return len(window_sizes)

    def _build_source(self, index: int) -> _Source:
        cycle, counts = self._cycles.get_cycle(index, self.batcher.weights)
        return _Source(cycle, self.quotas.counts[index], counts, self.quotas.consumed_counts[index])

    def _create_pooling(self, run_lengths: Array, source_sizes: Array) -> Pooling:
        if self.options.one_source_per_batch:
            return PerSourcePooling(run_lengths, source_sizes, self.options)
        weight = 0
        for cycle, quota, _, _ in self.sources:
            weight += int(self.cost_model.block_weights[cycle.blocks].sum()) * quota // cycle.size
        return InterleavedPooling(run_lengths, source_sizes, self.options, weight // ONE_BATCH)

    def _count_batches(self) -> int:
        max_run_lengths = np.diff(self.cuts) + self.roundings[:, None]
        pool_groups = self.pooling.list_pool_sizes(max_run_lengths)
        self.max_pool_count = int(np.max(sum(pool_counts for pool_counts, _ in pool_groups)))
        if self.stats.estimator:
            return self._estimate_epoch_batches()
        if self.options.concatenates:
            batch_counts, self.window_batch_limits = self._count_concatenated_batches()
        elif self.options.shape.needs_exact_count:
            windows = _EpochWindows(self, self.quotas.first_epoch)
            batch_counts = np.array(
                [windows.count_batches(start, stop) for start, stop in pairwise(windows.starts)]
            )
        elif not self.options.max_tokens:
            batch_size = self.options.batch_size
            batch_counts = np.sum(
                [counts * ceil_div(sizes, batch_size) for counts, sizes in pool_groups], 0
            )
        else:
            return self._compute_batch_bound(pool_groups)
        self.window_batch_counts = batch_counts
        return int(batch_counts.sum())

    def _estimate_epoch_batches(self) -> int:
        """Return a batch count for any epoch: that of the first, and what others can add to it."""
        estimator = self.stats.estimator
        assert estimator
        loads = _EpochWindows(self, self.quotas.first_epoch).estimate_loads()
        max_loads = sum(
            estimate_max_loads(self.stats, estimator.loads, source.cycle, source.quota)
            for source in self.sources
        )
        excess_load = max(int(np.max(max_loads - loads.sum(0))), 0)
        batch_count = int(self._estimate_window_batches(loads).sum())
        # The rounding of the windows differs between epochs too.
        batch_count += ceil_div(excess_load, FULL_LOAD) + math.isqrt(len(loads) - 1)
        self._estimated_count = batch_count
        self.reserve = 1 - int(loads.sum(0).max()) / (batch_count * FULL_LOAD)
        if self.options.concatenates:
            # A window may need more batches than it has samples.
            self.window_batch_limits = np.full(len(loads), batch_count)
        return batch_count

    def _estimate_window_batches(self, loads: Array) -> Array:
        assert self.stats.estimator
        # Only packed rows stay within their pool.
        pool_count = 0
        if self.options.pack and not self.options.concatenates:
            pool_count = self.max_pool_count
        return self.stats.estimator.count_batches(loads, pool_count, len(self.sources))

    def estimate_quotas(self, loads: Array) -> Array:
        """Return the batches of an epoch's windows, which have `loads`, within the planned sum."""
        counts = self._estimate_window_batches(loads)
        # Any excess is taken from the windows' margins.
        excess = max(int(counts.sum()) - self._estimated_count, 0)
        return np.asarray(counts - distribute_evenly(excess, counts - 1))

    def _count_concatenated_batches(self) -> Array:
        """Return two rows by window: the fewest and the most batches that its tokens can make."""
        shape = ConcatenatedShape(self.options)
        windows = _EpochWindows(self, self.quotas.first_epoch)
        batch_counts = np.zeros((2, len(windows.starts) - 1), np.int64)
        for index, (start, stop) in enumerate(pairwise(windows.starts)):
            if start < stop:
                pools = windows.compute_histograms(windows.build_contents(start, stop))
                batch_counts[0, index] = self.batcher.count_batches(*pools)
                batch_counts[1, index] = shape.count_max_batches(pools)
        return batch_counts

    def _compute_batch_bound(self, pool_groups: list[tuple[Array, Array]]) -> int:
        """Return a batch count that suffices for any epoch, and set `excess` accordingly."""
        capacities = self.batcher.capacities
        # The expected histogram of an epoch. It is a float sum, so the order of sources matters.
        expected_counts = np.zeros(len(capacities))
        for cycle, quota, counts, _ in self.sources:
            expected_counts[: len(counts)] += counts * (quota / cycle.size)
        # Limiting the capacities to any value gives a valid bound, with more weight and less
        # slack. The tightest limit is the one that about one batch of each pool could exceed.
        pool_count = sum(int(pool_counts.sum()) for pool_counts, _ in pool_groups)
        limit_cost = np.count_nonzero(expected_counts.cumsum() < pool_count * capacities)
        limit_cost = min(limit_cost, np.flatnonzero(expected_counts)[-1])
        capacities = np.minimum(capacities, capacities[limit_cost])
        self.cost_model = CostModel(self.stats, np.asarray(ceil_div(ONE_BATCH, capacities)))
        used_capacities = capacities[expected_counts > 0]
        slack = self.batcher.compute_slack(used_capacities) + ONE_BATCH
        group_excesses = []
        for pool_counts, pool_sizes in pool_groups:
            # The excess of a small pool is at most all of its batches.
            max_weights = ceil_div(pool_sizes, used_capacities.min()) * ONE_BATCH
            group_excesses.append(pool_counts * np.minimum(max_weights, slack))
        self.excess = np.sum(group_excesses, 0)
        weight = sum(
            self.cost_model.compute_max_weight(source.cycle, source.quota, source.counts)
            for source in self.sources
        )
        return int(weight + sum(self.excess.tolist())) // ONE_BATCH


def _compute_rounding(source: _Source, run_lengths: Array) -> int:
    """Return how far a window's bound may move to reach a block boundary, or 0 if it may not."""
    cycle = source.cycle
    max_block_size = int(cycle.slices.counts.max())
    block_count = len(cycle.blocks) * min(source.quota, cycle.size) // cycle.size
    # A longer run must not contain a sample twice.
    if block_count >= _MIN_BLOCKS_TO_ALIGN and int(run_lengths.max()) + max_block_size < cycle.size:
        return max_block_size
    return 0


class _EpochWindows:
    """The samples of an epoch, ordered by window and then by source."""

    def __init__(self, planner: MixedEpochPlanner, epoch: int) -> None:
        self._planner = planner
        self._epoch = epoch
        shuffled = [self._shuffle_source(index) for index in range(len(planner.sources))]
        self.cycles = [cycle for cycle, _ in shuffled]
        # By source and then by window, as `planner.cuts`, but rounded to blocks.
        self.cuts = np.array([cuts for _, cuts in shuffled])
        self._run_starts = compute_offsets(np.diff(self.cuts).T.ravel())
        self.starts: list[int] = self.cuts.sum(0).tolist()

    def _shuffle_source(self, source_index: int) -> tuple[Cycle, Array]:
        """Return a cycle that starts with the epoch's samples, and the windows' bounds in it."""
        planner = self._planner
        cycle, quota, _, consumed_count = planner.sources[source_index]
        cuts = planner.cuts[source_index].copy()
        # Under an exact count, epochs that have the same samples must have the same windows.
        draw_epoch = 0 if planner.has_fixed_windows else self._epoch
        # Each source has three independent draws: one for offsets, and one for each part.
        offset_draw, *part_draws = (
            planner.make_draw(draw_epoch, RandomPurpose.BLOCKS, 3 * source_index + index)
            for index in range(3)
        )
        start, rounding_bits = offset_draw(2).tolist()
        # After whole passes any start gives the same samples. Otherwise the epoch continues where
        # the previous one stopped.
        remainder = quota % cycle.size
        if remainder:
            start = consumed_count + (self._epoch - planner.quotas.first_epoch) * remainder
        # The part that occurs once more than the other is first, and therefore also last.
        parts = [
            cycle.get_slices(start, remainder),
            cycle.get_slices(start + remainder, cycle.size - remainder),
        ]
        for index, part in enumerate(parts):
            slice_count = len(part.blocks)
            if slice_count > 1:
                window_count = ceil_div((len(cuts) - 1) * int(part.counts.sum()), max(quota, 1))
                partition_count = max(min(window_count, slice_count), 1)
                order = make_stratified_permutation(slice_count, partition_count, part_draws[index])
                parts[index] = part.take(np.argsort(part.blocks, kind="stable")[order])
        cycle = Cycle(BlockSlices.concatenate(*parts))
        rounding = int(planner.roundings[source_index])
        if rounding:
            # Each source rounds at a different offset, so that the errors in a window cancel.
            pass_indices, slice_indices, _ = cycle.locate(cuts[1:-1] + rounding_bits % rounding)
            cuts[1:-1] = np.minimum(pass_indices * cycle.size + cycle.starts[slice_indices], quota)
        return cycle, cuts

    def _iterate_runs(self, start: int, stop: int) -> Iterator[_Run]:
        """Yield the non-empty parts of runs among the epoch's samples `start:stop`."""
        pooling = self._planner.pooling
        current_window = 0
        first_pool = 0
        pool_count = 0
        first_run = int(self._run_starts.searchsorted(start, "right")) - 1
        for run_index in range(first_run, int(self._run_starts.searchsorted(stop))):
            window, source = divmod(run_index, len(self.cycles))
            run_start, run_stop = self._run_starts[run_index : run_index + 2].tolist()
            low = max(start, run_start) - run_start
            high = min(stop, run_stop) - run_start
            if low >= high:
                continue
            # With a fixed batch size a window extends into the next, whose pools stay separate.
            if window != current_window:
                current_window = window
                first_pool = pool_count
            pools = pooling.assign_pools(source, window, np.arange(low, high), run_stop - run_start)
            pools = pools + first_pool
            pool_count = max(pool_count, int(pools.max()) + 1)
            cycle = self.cycles[source]
            source_start = int(self.cuts[source, window]) + low
            slices = cycle.get_slices(source_start, min(high - low, cycle.size))
            yield _Run(slices, pools, source_start, cycle.size)

    def build_contents(self, start: int, stop: int) -> WindowContents:
        """Return the epoch's samples `start:stop`, with no batch sizes."""
        stats = self._planner.stats
        runs = list(self._iterate_runs(start, stop))
        slices = BlockSlices.concatenate(*(run.slices for run in runs))
        blocks = np.unique(slices.blocks)
        block_sizes = stats.block_samples[blocks]
        block_starts = compute_offsets(block_sizes)
        slice_starts = block_starts[blocks.searchsorted(slices.blocks)] + slices.starts
        spread_indices = concatenate_ranges(slice_starts, slices.counts)
        indices = concatenate_spread_orders(block_sizes).take(spread_indices)
        run_lengths = np.array([len(run.pools) for run in runs])
        if len(indices) < run_lengths.sum():
            # A run that is longer than its source repeats its samples.
            run_stops = np.cumsum([run.slices.counts.sum() for run in runs])
            distinct_indices = np.split(indices, run_stops[:-1])
            indices = np.concatenate(list(map(np.resize, distinct_indices, run_lengths)))
        pass_indices = None
        if stats.length_sample:
            run_starts = np.array([run.start for run in runs])
            source_sizes = np.array([run.source_size for run in runs]).repeat(run_lengths)
            pass_indices = concatenate_ranges(run_starts, run_lengths) // source_sizes
        pools = downcast_unsigned(np.concatenate([run.pools for run in runs]))
        return WindowContents(blocks, indices, pools, pass_indices=pass_indices)

    def estimate_loads(self) -> Array:
        """Return the loads of the planner's estimator, by window and limit."""
        stats = self._planner.stats
        assert stats.estimator
        prefix_loads = sum(
            estimate_prefix_loads(stats, stats.estimator.loads, cycle, cuts)
            for cycle, cuts in zip(self.cycles, self.cuts, strict=True)
        )
        return np.diff(prefix_loads, axis=0)

    def compute_histograms(self, contents: WindowContents) -> list[Array]:
        """Return the histogram of each pool of `contents`."""
        costs = self._planner.stats.get_sorted_costs(contents.blocks)[contents.indices]
        return compute_pool_histograms(costs, contents.pools)

    def count_batches(self, start: int, stop: int) -> int:
        """Return the exact number of batches for the epoch's samples `start:stop`."""
        if start == stop:
            return 0
        contents = self.build_contents(start, stop)
        if self._planner.options.padding_free:
            return self._planner.count_filled_batches(contents)
        return self._planner.batcher.count_batches(*self.compute_histograms(contents))


class _MixedEpochPlan(EpochPlan):
    planner: MixedEpochPlanner

    def _order_samples(self) -> Array:
        self._windows = _EpochWindows(self.planner, self.epoch)
        sizes = np.diff(self._windows.starts)
        self._window_order = np.arange(len(sizes))
        if self.planner.has_fixed_windows:
            # No window has the index `len(sizes)`, so this draw is independent of theirs.
            draw = self._make_draw(RandomPurpose.BATCHES, len(sizes))
            self._window_order = self._shuffle_fixed_windows(len(sizes), draw)
        return compute_offsets(sizes[self._window_order])

    def _order_batches(self, contents: WindowContents, sizes: Array, window_index: int) -> Array:
        # Sources differ in length, and so fill different batches. Sorting the batches by pool and
        # size, and taking them in golden-ratio order, keeps the sources' proportions over time.
        assert contents.pools is not None
        pool_stops = np.bincount(contents.pools).cumsum()
        batch_starts = compute_offsets(sizes)[:-1]
        if contents.row_cuts and contents.pool_tokens is not None:
            pool_stops = contents.pool_tokens.cumsum()
            batch_starts = contents.row_cuts.starts[batch_starts]
        pool_keys = pool_stops.searchsorted(batch_starts, "right")
        if not self.options.one_source_per_batch:
            # All pools after the first have similar contents.
            pool_keys = pool_keys == 0
        offset = self._make_draw(RandomPurpose.BATCHES, window_index)(1)[0]
        return np.lexsort((sizes, pool_keys)).take(compute_golden_order(len(sizes), offset))

    def _compute_max_batch_counts(self) -> Array:
        planner = self.planner
        if planner.window_batch_counts is not None:
            return planner.window_batch_counts.take(self._window_order)
        if planner.stats.estimator:
            return planner.estimate_quotas(self._windows.estimate_loads())
        prefix_weights = np.zeros(len(self._windows.starts), np.int64)
        for cycle, cuts in zip(self._windows.cycles, self._windows.cuts, strict=True):
            prefix_weights += planner.cost_model.compute_prefix_weights(cycle, cuts)
        return np.asarray((np.diff(prefix_weights) + planner.excess) // ONE_BATCH)

    def _build_contents(self, window_index: int, start: int, stop: int) -> WindowContents:
        if self.planner.has_fixed_windows:
            unshuffled_index = self._window_order[window_index]
            start, stop = self._windows.starts[unshuffled_index : unshuffled_index + 2]
        contents = self._windows.build_contents(start, stop)
        if self.options.fixed_rows:
            return contents
        pools = self._windows.compute_histograms(contents)
        if self.options.concatenates:
            return replace(contents, pool_tokens=count_pool_tokens(pools))
        draw = self._make_draw(RandomPurpose.ROWS, window_index)
        sizes, packing = self.planner.cut_batches(pools, draw)
        return replace(contents, sizes=sizes, packing=packing)
