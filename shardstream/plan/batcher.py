"""How one window is shuffled, sorted and cut into batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shardstream.errors import OptionError
from shardstream.format.lengths import MAX_DENSE_COST
from shardstream.plan.concatenated import RowCuts
from shardstream.plan.options import BatchingConfig
from shardstream.plan.rng import Draw, make_permutation
from shardstream.ragged import Array, ceil_div, sort_indices

# The weight of one batch, in fixed point. Integer sums are identical on every machine.
ONE_BATCH = 2**28


@dataclass(frozen=True)
class WindowContents:
    """The samples of a window, and the minimum number of batches that hold them."""

    blocks: Array
    # Indices into the blocks' kept samples, or None for all of them.
    indices: Array | None = None
    # The pool of each index. With pools, a block's samples are numbered by increasing cost, and
    # without them in stored order.
    pools: Array | None = None
    # The permutation that puts the sorted samples into packed rows, or the unsorted samples into
    # padding-free batches.
    packing: Array | None = None
    # The size of each batch, or None if batches have a fixed size.
    sizes: Array | None = None
    # For augmentation: how many times each sample has already occurred in the epoch.
    pass_indices: Array | None = None
    # The indices of the samples that must stay unaugmented for the window to fit its batches.
    unaugmented: Array | None = None
    # Whether no drawn text may exceed its planned length, for the window to fit its batches.
    limits_draws: bool = False
    # With concatenation: the tokens of each pool, and the rows, which `sizes` then counts.
    pool_tokens: Array | None = None
    row_cuts: RowCuts | None = None


class StepBatches(NamedTuple):
    """Batches of a window, each with the step or the update that delivers it."""

    starts: Array
    sizes: Array
    steps: Array


@dataclass(frozen=True)
class WindowPlan:
    """Batch `b` of a window takes `sizes[b]` of the arranged samples, from index `starts[b]`."""

    contents: WindowContents
    starts: Array
    sizes: Array
    options: BatchingConfig
    epoch: int
    draw: Draw  # shuffles the samples
    # For each topology of the epoch: the batches between which copies of a text are swapped.
    step_batches: tuple[StepBatches, ...] = ()
    # The last samples, which `drop_last` omits unless the topology changes.
    spare_sample_count: int = 0

    def with_steps(self, batches: Array, steps: Array) -> WindowPlan:
        """Return a plan in which those `batches` that have equal `steps` share no text."""
        if not len(batches):
            return self
        step_batches = StepBatches(self.starts[batches], self.sizes[batches], steps)
        return replace(self, step_batches=(*self.step_batches, step_batches))

    def arrange(self, rows: Array, lengths: Sequence[Array]) -> Array:
        """Return `rows` shuffled, sorted within each pool, and packed.

        `lengths[side][row]` is the length of each side by which samples are sorted. If batches of
        a fixed size cannot hold all rows, random ones are omitted.
        """
        pools = self.contents.pools
        used_count = len(rows)
        if self.contents.sizes is None:
            used_count = self.sizes.sum()
        scheduled_count = used_count - self.spare_sample_count
        is_random = self.options.shuffle or pools is not None
        keys = self._compute_sort_keys(rows, lengths)
        if not is_random and scheduled_count == len(rows):
            return self._sort_rows(rows, np.arange(len(rows)), keys)
        order = make_permutation(self.draw(len(rows)))
        sorted_rows = []
        # Spare samples are sorted separately, so that they are a random draw, not whole buckets.
        for indices in (order[:scheduled_count], order[scheduled_count:used_count]):
            if not len(indices):
                continue
            if not is_random:
                indices = np.sort(indices)
            sorted_rows.append(self._sort_rows(rows, indices, keys))
        if len(sorted_rows) == 1:
            return sorted_rows[0]
        return np.concatenate(sorted_rows)

    def _compute_sort_keys(self, rows: Array, lengths: Sequence[Array]) -> list[Array]:
        """Return the keys of `rows`, the primary one last."""
        keys = []
        if self.options.buckets:
            side_lengths = [side.take(rows) for side in lengths]
            keys = self.options.shape.compute_sort_keys(side_lengths, self.epoch)
        pools = self.contents.pools
        if pools is not None and pools.any():
            keys.append(pools)
        return keys

    def _sort_rows(self, rows: Array, indices: Array, keys: Sequence[Array]) -> Array:
        """Return `rows[indices]` sorted and packed. Ties keep the order of `indices`."""
        if keys:
            indices = sort_indices(indices, keys)
        if self.contents.packing is not None:
            indices = indices.take(self.contents.packing)
        return rows.take(indices)

    def match_batches(self, indices: Array, keys: Array, work: Array) -> WindowPlan:
        """Return a plan with the batches at `indices` reordered so that `work` rises with `keys`.

        All windows have similar samples, so similar keys get similar work in any window.
        """
        # Batches of one sample sort first, so that `compute_min_sizes` finds them without `work`.
        by_work = np.lexsort((work[indices], self.sizes[indices] > 1))
        by_key = np.argsort(keys, kind="stable")
        order = np.arange(len(self.sizes))
        order[indices[by_key]] = indices[by_work]
        return replace(self, starts=self.starts[order], sizes=self.sizes[order])

    def compute_min_sizes(self, indices: Array, keys: Array) -> Array:
        """Return a lower bound of each size after `match_batches(indices, keys, work)`."""
        sorted_sizes = np.sort(self.sizes[indices])
        larger_sizes = sorted_sizes[np.count_nonzero(sorted_sizes == 1) :]
        min_larger_size = larger_sizes[:1].sum() or 1
        min_sizes = self.sizes.copy()
        min_sizes[indices[np.argsort(keys, kind="stable")]] = sorted_sizes.clip(max=min_larger_size)
        return min_sizes


class Batcher:
    """Computes batch sizes from histograms alone.

    Args:
        counts: The histogram of all samples that may be batched.
        options: The batching options.
        sample_count: An upper limit of any batch size.

    Attributes:
        capacities: By cost, the size of a batch whose longest sample has that cost.
        weights: By cost, the weight of one sample.
        slack: `compute_slack` for the costs that occur in `counts`.

    Raises:
        OptionError: A sample fits no batch.
    """

    def __init__(self, counts: Array, options: BatchingConfig, sample_count: int) -> None:
        self._shape = options.shape
        costs = np.flatnonzero(counts)
        check_widths(costs, counts[costs], options)
        capacities = options.round_row_counts(self._shape.compute_capacities(counts))
        self.capacities = capacities.clip(1, sample_count)
        # Weights round up, so that a sum of them stays an upper bound.
        self.weights = np.asarray(ceil_div(ONE_BATCH, self.capacities))
        self.slack = self.compute_slack(self.capacities[counts > 0])

    def compute_slack(self, capacities: Array) -> int:
        """Return by how much the batches of a pool with `capacities` can exceed its weight.

        The result is a weight, and excludes the rounding up to a whole batch.
        """
        return (compute_greedy_slack(capacities) + ONE_BATCH) * self._shape.group_size - ONE_BATCH

    def compute_sorted_sizes(self, counts: Array) -> Array:
        """Return the sizes of the fewest batches that are slices of the sorted pool `counts`."""
        return self._shape.compute_sorted_sizes(counts, self.capacities)

    def count_batches(self, *pools: Array) -> int:
        """Return the number of batches that `cut_batches` gives for the histograms `pools`."""
        return self._shape.count_batches(pools, self.capacities)

    def cut_batches(self, pools: Sequence[Array], draw: Draw) -> tuple[Array, Array | None]:
        """Return the batch sizes for the histograms `pools`, and `WindowContents.packing`.

        `draw` shuffles packed rows.
        """
        return self._shape.cut_batches(pools, self.capacities, draw)

    def cut_measured_batches(
        self, pools: Sequence[Array], draw: Draw, max_batches: float = math.inf
    ) -> tuple[Array, Array | None]:
        """Return `cut_batches` for costs that the index does not have.

        Batches stay within the shape's limit on samples, unless that takes over `max_batches`.
        """
        sizes, packing = self.cut_batches(pools, draw)
        widened_pools = self._shape.widen_short_samples(pools, sizes)
        if widened_pools and self.count_batches(*widened_pools) <= max_batches:
            return self.cut_batches(widened_pools, draw)
        return sizes, packing


def compute_pool_histograms(costs: Array, pools: Array | None) -> list[Array]:
    """Return the histogram of each non-empty pool, where sample `i` is in `pools[i]`."""
    if pools is None or not pools.any():
        return [np.bincount(costs)]
    costs_by_pool = costs[np.argsort(pools, kind="stable")]
    pool_stops = np.bincount(pools).cumsum()
    pool_costs = np.split(costs_by_pool, pool_stops[:-1])
    return [np.bincount(part) for part in pool_costs if len(part)]


def compute_cost_ceiling(costs: Array, counts: Array, options: BatchingConfig) -> int:
    """Return a cost to which higher ones can be clipped, so that histograms stay small.

    `counts[i]` samples have cost `costs[i]`. Raises `OptionError` if a kept one fits no batch.
    """
    is_kept = options.are_kept(costs)
    check_widths(costs[is_kept], counts[is_kept], options)
    limit = options.max_length or options.max_tokens or max(options.pad_to, default=0)
    return max(limit + 1, MAX_DENSE_COST)


def check_widths(costs: Array, counts: Array, options: BatchingConfig) -> None:
    """Raise `OptionError` if a sample fits no batch. `counts[i]` samples have cost `costs[i]`."""
    if options.concatenates:
        return
    widths = options.compute_widths(costs)
    max_shape = int(options.compute_widths(np.array(options.pad_to[-1:])).max(initial=0))
    # Unless batches are padding-free, `options.max_tokens` is the user's value divided by this.
    rows_per_sample = 1 if options.padding_free else options.rows_per_sample
    limits = (
        ("max_tokens", options.max_tokens, rows_per_sample),
        ("the widest shape", max_shape, 1),
    )
    for name, limit, row_count in limits:
        if not limit:
            continue
        too_wide_count = int(counts[widths > limit].sum())
        if not too_wide_count:
            continue
        token_count = int(widths[counts > 0].max()) * row_count
        size = f"{token_count:,} tokens"
        if row_count > 1:
            size += f" in {row_count} rows"
        raise OptionError(
            f"{name}={limit * row_count} cannot hold {too_wide_count:,} of the samples: the "
            f"longest takes {size}. Raise {name} to {token_count}, or set a max_length that fits "
            'in it, with too_long="truncate" or too_long="drop".'
        )


def compute_greedy_slack(capacities: Array) -> int:
    """Return a weight `slack` so that greedy sizing gives at most `ceil(weight + slack)` batches.

    The samples of a batch weigh at least its capacity divided by the next batch's, which is less
    than 1 by at most the logarithm of their ratio. Over all `capacities` those logarithms
    telescope.
    """
    log_ratio = math.log(int(capacities.max()) / int(capacities.min()))
    # Rounding to 1/1024 removes the last bits of the logarithm, which differ between machines.
    return math.ceil(log_ratio * 1024) * (ONE_BATCH // 1024)
