"""The division of a mix's window into pools, which are sorted separately.

Sorting a whole window would make the copies of an upsampled sample adjacent, and put them in one
batch. A run is the samples that one source gives to one window: `run_lengths[s, w]` of them.
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from shardstream.plan.options import BatchingConfig
from shardstream.ragged import Array, ceil_div

# The denominator of fractions in fixed point.
_FRACTION_SCALE = 1024


class Pooling(ABC):
    """Assigns the samples of each run to pools."""

    @abstractmethod
    def assign_pools(self, source: int, window: int, indices: Array, run_length: int) -> Array:
        """Return the pools of `indices` in the `run_length` samples of `source` in `window`."""

    @abstractmethod
    def list_pool_sizes(self, run_lengths: Array) -> list[tuple[Array, Array]]:
        """Return groups of pools for `run_lengths`: their count and maximum size, by window."""


class InterleavedPooling(Pooling):
    """Each pool has at most one pass of each source.

    A large pool needs less padding, so a source's first pass goes to the first pool, its second
    to the next, and so on. A fraction of every source is divided among all pools, so that the
    later ones hold more than the copies of the source with the highest repetition.

    Args:
        run_lengths: The sample counts, by source and window.
        source_sizes: The number of distinct samples in each source.
        options: The batching options.
        batch_count: An estimate of the epoch's batches.
    """

    def __init__(
        self, run_lengths: Array, source_sizes: Array, options: BatchingConfig, batch_count: int
    ) -> None:
        self._source_sizes = source_sizes
        window_sizes = run_lengths.sum(0)
        pass_counts = ceil_div(run_lengths, source_sizes[:, None])
        max_pass_counts = pass_counts.max(0).clip(1)
        # By window: the repeated samples of the sources that reach over half of the pools.
        repeat_counts = (run_lengths - source_sizes[:, None]).clip(0)
        copy_counts = np.where(2 * pass_counts > max_pass_counts, repeat_counts, 0).sum(0)
        # Small pools add padding, so beyond this limit copies share a pool.
        window_batch_counts = window_sizes * batch_count // run_lengths.sum()
        self._pool_counts = options.shape.limit_pool_counts(max_pass_counts, window_batch_counts)
        # The copies are diluted with half as many other samples, or two batches for each pool.
        min_shared_counts = 2 * (options.fixed_rows or 0) * self._pool_counts
        shared_counts = np.maximum(copy_counts // 2, min_shared_counts)
        fractions = ceil_div(shared_counts * _FRACTION_SCALE, (window_sizes - copy_counts).clip(1))
        # Unless samples are sorted into padded rows, a large first pool has no benefit.
        min_fraction = _FRACTION_SCALE
        if options.buckets and options.shape.has_row_per_sample:
            min_fraction = 0
        # By window: the fraction of each run that is divided evenly among all pools.
        self._shared_fractions = fractions.clip(min_fraction, _FRACTION_SCALE)

    def _compute_limits(
        self, run_lengths: Array, source_sizes: Array, window: int | slice
    ) -> tuple[Array, Array]:
        """Return the minimum and the maximum number of samples that a pool gets from each run."""
        pool_counts = self._pool_counts[window]
        min_counts = run_lengths * self._shared_fractions[window] // (_FRACTION_SCALE * pool_counts)
        return min_counts, np.maximum(source_sizes, ceil_div(run_lengths, pool_counts))

    def assign_pools(self, source: int, window: int, indices: Array, run_length: int) -> Array:
        later_pool_count = int(self._pool_counts[window]) - 1
        if not later_pool_count:
            return np.zeros(len(indices), np.int64)
        limits = self._compute_limits(np.array(run_length), self._source_sizes[source], window)
        min_count, max_count = map(int, limits)
        if run_length <= max_count:
            # A coprime stride near the golden ratio permutes the run, so that a pool does not get
            # samples that are adjacent in the corpus.
            stride = run_length * 618 // 1000
            while math.gcd(stride, run_length) > 1:
                stride += 1
            indices = indices * stride % run_length
        # The first pool is filled to `max_count`, and the overflow fills the later ones in order.
        # A pool gets consecutive samples, of at most one pass, so they are distinct.
        overflow = run_length - min_count * later_pool_count - max_count
        headroom = max_count - min_count
        extra_counts = (overflow - headroom * np.arange(later_pool_count)).clip(0, headroom)
        pool_starts = run_length - np.cumsum((min_count + extra_counts)[::-1])[::-1]
        return np.asarray(pool_starts.searchsorted(indices, "right"))

    def list_pool_sizes(self, run_lengths: Array) -> list[tuple[Array, Array]]:
        source_sizes = self._source_sizes[:, None]
        min_counts, max_counts = self._compute_limits(run_lengths, source_sizes, slice(None))
        later_sizes = np.where(run_lengths > max_counts, max_counts, min_counts).sum(0)
        first_pools = (np.ones_like(later_sizes), run_lengths.sum(0))
        return [first_pools, (self._pool_counts - 1, later_sizes)]


class PerSourcePooling(Pooling):
    """Each pool is one pass of one source, or the part of a pass that fills whole batches.

    The arguments are as for `InterleavedPooling`.
    """

    def __init__(self, run_lengths: Array, source_sizes: Array, options: BatchingConfig) -> None:
        batch_size = 1
        if not options.sizes_by_length:
            batch_size = options.batch_size or 1
        rounded_sizes = source_sizes - source_sizes % batch_size
        self._pool_sizes = np.where(source_sizes < batch_size, source_sizes, rounded_sizes)
        pool_counts = ceil_div(run_lengths, self._pool_sizes[:, None])
        # By source and window: the index of the run's first pool.
        self._first_pools = np.cumsum(pool_counts, 0) - pool_counts

    def assign_pools(self, source: int, window: int, indices: Array, run_length: int) -> Array:
        return np.asarray(self._first_pools[source, window] + indices // self._pool_sizes[source])

    def list_pool_sizes(self, run_lengths: Array) -> list[tuple[Array, Array]]:
        full_counts, remainders = np.divmod(run_lengths, self._pool_sizes[:, None])
        full_sizes = np.broadcast_to(self._pool_sizes[:, None], run_lengths.shape)
        full_pools = zip(full_counts, full_sizes, strict=True)
        partial_pools = zip(remainders.clip(max=1), remainders, strict=True)
        return [*full_pools, *partial_pools]
