"""A source of a mix as a cycle of samples, of which each epoch takes the next run.

A block's samples are taken in spread order: by cost, and then with the bits of the index reversed.
That order depends only on the block's histogram, so the planner knows the costs in any slice of a
block without reading it.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardstream.plan.epoch import LengthStats
from shardstream.plan.rng import (
    RandomPurpose,
    compute_golden_order,
    compute_spread_order,
    draw_random_bits,
)
from shardstream.ragged import Array, ceil_div, compute_offsets, concatenate_ranges


class BlockSlices(NamedTuple):
    """Slice `i` is `counts[i]` samples of `blocks[i]`, from index `starts[i]` in spread order."""

    blocks: Array
    starts: Array
    counts: Array

    @classmethod
    def concatenate(cls, *parts: BlockSlices) -> BlockSlices:
        """Return the slices of all `parts`, in order."""
        return cls(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    def take(self, indices: Array) -> BlockSlices:
        """Return the slices at `indices`."""
        return BlockSlices(self.blocks[indices], self.starts[indices], self.counts[indices])


class Cycle:
    """The samples of `slices` in order, repeated without end. One repetition is a pass."""

    def __init__(self, slices: BlockSlices) -> None:
        self.slices = slices
        self.starts = compute_offsets(slices.counts)
        self.size = int(self.starts[-1])

    @cached_property
    def blocks(self) -> Array:
        """The distinct blocks, sorted."""
        # This is much faster than `np.unique`.
        return np.flatnonzero(np.bincount(self.slices.blocks))

    def locate(self, indices: Array) -> tuple[Array, Array, Array]:
        """Return the pass, the slice, and the offset in that slice of each of `indices`."""
        pass_indices, indices = np.divmod(indices, self.size)
        slice_indices = self.starts.searchsorted(indices, "right") - 1
        return pass_indices, slice_indices, indices - self.starts[slice_indices]

    def get_slices(self, start: int, length: int) -> BlockSlices:
        """Return `length` samples from index `start`. `length` is at most `size`."""
        start %= self.size
        if start + length > self.size:
            tail_length = self.size - start
            return BlockSlices.concatenate(
                self.get_slices(start, tail_length), self.get_slices(0, length - tail_length)
            )
        first = self.starts.searchsorted(start, "right") - 1
        stop = self.starts.searchsorted(start + length) if length else first
        bounds = self.starts[first : stop + 1]
        clipped_bounds = bounds.clip(start, start + length)
        starts = self.slices.starts[first:stop] + (clipped_bounds - bounds)[:-1]
        return BlockSlices(self.slices.blocks[first:stop], starts, np.diff(clipped_bounds))


class Cycles:
    """The cycle of each source, which does not depend on the weights of the mix.

    Args:
        stats: The statistics of all sources' blocks.
        bounds: Source `i` has the blocks `bounds[i]:bounds[i + 1]`.
        first_epochs: By source, the epoch in which it joins the mix.

    Attributes:
        sizes: The sample count of each source.
        by_sample: The sources whose cycles have a slice for each sample, not for each block.
    """

    def __init__(
        self, stats: LengthStats, bounds: Array, first_epochs: Sequence[float] = ()
    ) -> None:
        self.stats = stats
        self.bounds = bounds
        self.sizes = np.add.reduceat(stats.block_samples, bounds[:-1])
        self.by_sample: set[int] = set()
        if stats.options.shape.needs_exact_count and not stats.estimator:
            # Under an exact count, one heavy epoch would leave unused capacity in all others.
            # The smallest sources, which together fit in a window, therefore go sample by sample.
            size_bytes = np.add.reduceat(stats.block_bytes, bounds[:-1])
            by_size = np.argsort(size_bytes, kind="stable")
            if first_epochs and stats.options.rules.prefers_earlier_sources:
                by_size = np.lexsort((size_bytes, np.array(first_epochs)))
            fits_window = size_bytes[by_size].cumsum() <= stats.options.window_bytes
            self.by_sample = set(by_size[fits_window].tolist())
        self._cache: dict[int, tuple[Cycle, Array]] = {}
        self._block_weights: Array | None = None

    def get_cycle(self, source: int, weights: Array) -> tuple[Cycle, Array]:
        """Return the cycle and the histogram of `source`.

        All runs of one length in the cycle have about the same weight. `weights` is by cost, and
        only that of the first call is used, so that every phase of a schedule has the same cycles.
        """
        if self._block_weights is None:
            self._block_weights = CostModel(self.stats, weights).block_weights
        if source not in self._cache:
            self._cache[source] = self._build_cycle(source, self._block_weights)
        return self._cache[source]

    def _build_cycle(self, source: int, block_weights: Array) -> tuple[Cycle, Array]:
        stats = self.stats
        first, stop = self.bounds[source : source + 2].tolist()
        blocks = first + np.flatnonzero(stats.block_samples[first:stop])
        sizes = stats.block_samples[blocks]
        if source in self.by_sample:
            keys = stats.get_sorted_costs(blocks)[concatenate_spread_orders(sizes)]
            starts = concatenate_ranges(np.zeros_like(sizes), sizes)
            slices = BlockSlices(blocks.repeat(sizes), starts, np.ones_like(starts))
        else:
            keys = block_weights[blocks] // sizes
            slices = BlockSlices(blocks, np.zeros_like(blocks), sizes)
        # In golden-ratio order over the sorted slices, any run has light and heavy ones evenly.
        offset = draw_random_bits(1, stats.options.seed, 0, RandomPurpose.CYCLE, source)[0]
        order = np.argsort(keys, kind="stable")[compute_golden_order(len(keys), offset)]
        return Cycle(slices.take(order)), stats.compute_histogram(range(first, stop))


def estimate_prefix_loads(
    stats: LengthStats, block_loads: Array, cycle: Cycle, indices: Array
) -> Array:
    """Return the loads from the start of `cycle` to each of `indices`, by index and limit.

    Each sample counts as the mean of its block. `block_loads` is by block and limit.
    """
    blocks, _, sample_counts = cycle.slices
    loads = block_loads[blocks]
    block_sizes = stats.block_samples[blocks][:, None]
    prefix_sums = np.zeros((len(blocks) + 1, loads.shape[1]), np.int64)
    np.cumsum(loads * sample_counts[:, None] // block_sizes, 0, out=prefix_sums[1:])
    pass_indices, slice_indices, offsets = cycle.locate(indices)
    last_loads = loads[slice_indices] * offsets[:, None] // block_sizes[slice_indices]
    whole_loads = pass_indices[:, None] * prefix_sums[-1] + prefix_sums[slice_indices]
    return np.asarray(whole_loads + last_loads)


def estimate_max_loads(stats: LengthStats, block_loads: Array, cycle: Cycle, length: int) -> Array:
    """Return, by limit, the highest load of any `length` consecutive samples of `cycle`."""
    starts = np.zeros(1, np.int64)
    if length % cycle.size:
        # The heaviest run starts or ends at a block boundary.
        starts = np.concatenate([cycle.starts[:-1], (cycle.starts[:-1] - length) % cycle.size])
    loads = estimate_prefix_loads(stats, block_loads, cycle, starts + length)
    loads -= estimate_prefix_loads(stats, block_loads, cycle, starts)
    return np.asarray(loads.max(0))


def concatenate_spread_orders(sizes: Array) -> Array:
    """Return the permutation that puts each of consecutive blocks of `sizes` in spread order."""
    orders = np.concatenate([compute_spread_order(size) for size in sizes.tolist()])
    return np.asarray(orders + compute_offsets(sizes)[:-1].repeat(sizes))


class CostModel:
    """Computes the weight of slices from the histograms in `stats` and the `weights` by cost."""

    def __init__(self, stats: LengthStats, weights: Array) -> None:
        self._stats = stats
        self._weights = weights
        self.block_weights = stats.sum_by_block(weights)

    def compute_weights(self, slices: BlockSlices) -> Array:
        """Return the exact weight of each of `slices`."""
        sizes = self._stats.block_samples[slices.blocks]
        weights: Array = np.where(slices.counts == sizes, self.block_weights[slices.blocks], 0)
        partial_slices = np.flatnonzero((slices.counts > 0) & (slices.counts < sizes))
        for block in set(slices.blocks[partial_slices].tolist()):
            costs = self._stats.get_sorted_costs(np.array([block]))
            prefix_sums = compute_offsets(self._weights[costs[compute_spread_order(len(costs))]])
            indices = partial_slices[slices.blocks[partial_slices] == block]
            starts = slices.starts[indices]
            weights[indices] = prefix_sums[starts + slices.counts[indices]] - prefix_sums[starts]
        return weights

    def compute_prefix_weights(self, cycle: Cycle, indices: Array) -> Array:
        """Return the weight from the start of `cycle` to each of `indices`, in any pass."""
        pass_indices, slice_indices, offsets = cycle.locate(indices)
        prefix_sums = compute_offsets(self.compute_weights(cycle.slices))
        last_slices = cycle.slices.take(slice_indices)._replace(counts=offsets)
        weights: Array = pass_indices * prefix_sums[-1] + prefix_sums[slice_indices]
        return np.asarray(weights + self.compute_weights(last_slices))

    def compute_max_weight(self, cycle: Cycle, length: int, counts: Array) -> int:
        """Return an upper bound of the weight of any `length` consecutive samples of `cycle`.

        `counts` is the cycle's histogram.
        """
        blocks, _, sizes = cycle.slices
        pass_count, remainder = divmod(length, cycle.size)
        # Python integers, because the product can exceed int64.
        full_pass_weight = pass_count * sum(self.block_weights[blocks].tolist())
        if not remainder:
            return full_pass_weight
        mean_weights = ceil_div(self.block_weights[blocks], sizes)
        prefix_sums = compute_offsets(mean_weights * sizes)

        def estimate_prefix_weights(indices: Array) -> Array:
            pass_indices, slice_indices, offsets = cycle.locate(indices)
            weights: Array = prefix_sums[slice_indices] + mean_weights[slice_indices] * offsets
            weights += pass_indices * prefix_sums[-1]
            return weights

        # If every sample had its block's mean weight, the heaviest run would start or end at a
        # block boundary.
        starts = np.concatenate([cycle.starts[:-1], (cycle.starts[:-1] - remainder) % cycle.size])
        estimates = estimate_prefix_weights(starts + remainder) - estimate_prefix_weights(starts)
        # The first t samples in spread order include t * k / m of the k cheapest of a block's m,
        # within twice the discrepancy of van der Corput's sequence. A run has two partial blocks.
        discrepancy = math.ceil(int(sizes.max()).bit_length() / 3) + 1
        sample_weights = self._weights[np.flatnonzero(counts)]
        max_error = 4 * discrepancy * int(sample_weights.max() - sample_weights.min())
        trivial_bound = remainder * int(sample_weights.max())
        return full_pass_weight + min(int(estimates.max()) + max_error, trivial_bound)
