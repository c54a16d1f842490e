"""Estimating the batches of a window from its blocks' token counts, where counting is too slow.

A pilot packs or fills a few groups of blocks, which represent the epoch as a window does. They are
smaller than any window, and some also have the blocks that fit worst, so they waste more. The
estimate allows every window the highest waste of any group, and a margin. Data that would waste
much is counted exactly instead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardstream.ragged import Array, ceil_div, compute_offsets

# A load is a number of batches in this fixed point. Integer sums are the same on every machine.
FULL_LOAD = 2**24
GROUP_BLOCKS = 8
_GROUP_COUNT = 6
# Every second group has this many of the blocks that fit worst.
_WORST_BLOCK_COUNT = 2
# The sources' own groups have about this many blocks in total, and each has at least one.
_SOURCE_BLOCKS = 32
# The margin is a fraction of the measured waste, since the error of a pilot grows with that.
_RELATIVE_MARGIN = 0.5
_MIN_MARGIN = 0.002
# The slack of a window, in units of its longest sample: a constant, a part for each pool, and a
# part that grows with the square root of the number of sources, whose last blocks are partial.
_WINDOW_SLACK = 4
_POOL_SLACK = 3
_SOURCE_SLACK = 6


@dataclass(frozen=True)
class BatchEstimator:
    """Estimates the batches of any large set of blocks.

    Attributes:
        loads: By block, and by limit of a batch such as a side's budget. They include the waste.
        max_sample_load: The load of the longest sample, or of a packed row.
        waste: The fraction of the first epoch's loads that is waste.
    """

    loads: Array
    max_sample_load: int
    waste: float

    def count_batches(
        self, loads: Array, pool_count: int = 1, partial_source_count: int = 0
    ) -> Array:
        """Return the batches of windows that have `loads`, by window and limit."""
        source_slack = math.isqrt(_SOURCE_SLACK**2 * partial_source_count)
        slack = (_WINDOW_SLACK + _POOL_SLACK * pool_count + source_slack) * self.max_sample_load
        return np.asarray(ceil_div(loads.max(1) + slack, FULL_LOAD))


class PilotGroups(NamedTuple):
    """The blocks that a pilot measures. A group may have a block several times."""

    epoch_groups: list[Array]  # each has evenly spaced quantiles of the first epoch's misfits
    source_groups: list[Array]  # by source; empty if it has no samples
    epoch_sample: Array  # all of those quantiles, which together represent the first epoch

    @property
    def groups(self) -> list[Array]:
        """All groups that have blocks."""
        return [group for group in (*self.epoch_groups, *self.source_groups) if len(group)]


def choose_pilot_groups(
    sample_counts: Array, use_counts: Array, bounds: Array, misfits: Array
) -> PilotGroups:
    """Return groups that depend on no seed, and on no source that the first epoch does not use.

    Args:
        sample_counts: By block.
        use_counts: By block: how often the first epoch takes each sample, up to a common factor.
        bounds: Source `i` has the blocks `bounds[i]:bounds[i + 1]`.
        misfits: By block, a measure of how badly its samples fill batches by themselves.
    """
    # A window takes a block regardless of its size, so the weights must not depend on that either.
    weights = (sample_counts > 0) * use_counts
    by_misfit = np.argsort(-misfits, kind="stable")
    used_blocks = by_misfit[weights[by_misfit] > 0]
    worst_blocks = np.resize(used_blocks[:GROUP_BLOCKS], (_GROUP_COUNT // 2, _WORST_BLOCK_COUNT))
    scale = 2**40 / math.fsum(weights)
    offsets = compute_offsets((weights[used_blocks] * scale).astype(np.int64))
    epoch_groups = []
    quantile_blocks = []
    for index in range(_GROUP_COUNT):
        added_blocks = np.zeros(0, np.int64)
        if index % 2 == 0:
            added_blocks = worst_blocks[index // 2]
        count = GROUP_BLOCKS - len(added_blocks)
        # Each group has other quantiles, so that together they are evenly spaced too.
        quantiles = (np.arange(count) + (index + 0.5) / _GROUP_COUNT) / count
        blocks = used_blocks[offsets.searchsorted(quantiles * offsets[-1], "right") - 1]
        epoch_groups.append(np.append(added_blocks, blocks))
        quantile_blocks.append(blocks)

    used_source_count = np.count_nonzero(np.add.reduceat(weights, bounds[:-1]))
    block_count = min(ceil_div(_SOURCE_BLOCKS, int(used_source_count)), GROUP_BLOCKS)
    source_indices = np.arange(len(bounds) - 1).repeat(np.diff(bounds))
    by_source = by_misfit[np.argsort(source_indices[by_misfit], kind="stable")]
    source_groups = []
    for source_blocks in np.split(by_source, bounds[1:-1]):
        blocks = source_blocks[sample_counts[source_blocks] > 0]
        if len(blocks):
            # These quantiles start with the block that fits worst.
            blocks = blocks[np.arange(block_count) * len(blocks) // block_count]
        source_groups.append(blocks)
    return PilotGroups(epoch_groups, source_groups, np.concatenate(quantile_blocks))


def calibrate_estimator(
    fractions: Array,
    max_sample_fraction: float,
    use_counts: Array,
    bounds: Array,
    pilot: PilotGroups,
    measure_factor: Callable[[Array], float],
    min_factor: float = 1,
) -> BatchEstimator:
    """Return the estimator for blocks that, with no waste, would take `fractions` of batches.

    Args:
        fractions: By block and limit.
        max_sample_fraction: The largest fraction of a batch that one sample or row takes.
        use_counts: As in `choose_pilot_groups`.
        bounds: As in `choose_pilot_groups`.
        pilot: The groups to measure.
        measure_factor: Returns the batches that a group needs, divided by its fractions.
        min_factor: A factor that the first epoch is known to need.
    """
    epoch_factor = max(1, min_factor, *map(measure_factor, pilot.epoch_groups))
    # A later phase may give any source all the weight.
    source_factors = [
        max(epoch_factor, measure_factor(group) if len(group) else 1)
        for group in pilot.source_groups
    ]
    factors = np.repeat(source_factors, np.diff(bounds))
    factors = factors + np.maximum(_MIN_MARGIN, _RELATIVE_MARGIN * (factors - 1))
    used_fractions = fractions.max(1) * use_counts
    waste = 1 - math.fsum(used_fractions) / math.fsum(used_fractions * factors)
    loads = np.ceil(fractions * (factors * FULL_LOAD)[:, None]).astype(np.int64)
    return BatchEstimator(loads, math.ceil(max_sample_fraction * FULL_LOAD), waste)
