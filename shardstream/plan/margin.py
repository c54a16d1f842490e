"""The extra batches that a plan reserves for samples whose lengths an augmentation changes."""

import math
from typing import NamedTuple

import numpy as np

from shardstream.plan.batcher import ONE_BATCH, Batcher
from shardstream.plan.fill import FillSamples, count_reference_batches
from shardstream.plan.options import NO_LIMIT, BatchingConfig
from shardstream.plan.padding_free import Budgets
from shardstream.ragged import Array

_STANDARD_DEVIATIONS = 4
# Added to the factor if the augmentation changed any length.
_RELATIVE_MARGIN = 0.01
# The assumed size of a block, whose samples may all deviate in the same direction.
_BLOCK_SAMPLES = 2048


class BatchCountMargin(NamedTuple):
    """A window of `n` batches gets `factor * n + deviation * sqrt(n) + extra_count` of them."""

    factor: float
    deviation: float
    extra_count: int

    def compute_quotas(self, batch_counts: Array) -> Array:
        """Return the quota of each window that needs `batch_counts` without augmentation."""
        quotas = self.factor * batch_counts + self.deviation * np.sqrt(batch_counts)
        return np.asarray(quotas.astype(np.int64) + self.extra_count)

    def compute_total(self, batch_count: int, window_count: int) -> int:
        """Return a bound of the summed quotas, for `batch_count` in `window_count` windows."""
        # The sum of the square roots is largest if all windows are equal.
        total = self.factor * batch_count + self.deviation * math.sqrt(batch_count * window_count)
        return math.ceil(total) + self.extra_count * window_count


class _Change(NamedTuple):
    """How an augmentation changes the fraction of a batch that each sample takes."""

    fractions_before: Array
    fractions_after: list[Array]  # for each limit of a batch
    # Longer samples may also pack less tightly. This is the ratio of exact counts, if any, or 0.
    count_ratio: float
    has_changes: bool


class LengthSample(NamedTuple):
    """The costs of some samples before and after augmentation. All arrays are by sample."""

    blocks: Array
    # How many samples of the data each one represents.
    weights: Array
    costs_before: Array
    costs_after: Array
    # The growth that the augmentation declares.
    min_factor: float
    # The lengths, by sample and side. They have no sides unless batches are padding-free.
    sides_before: Array
    sides_after: Array
    # Whether every augmentation may deliver a sample as it is stored.
    allows_stored: bool
    # False if texts are only drawn from lists, so that no length exceeds the one before.
    can_lengthen: bool = True
    # Whether texts are drawn from lists, so that a sample may have any cost up to its planned one.
    draws_texts: bool = False

    @property
    def max_cost(self) -> int:
        return int(self.costs_after.max())

    def compute_margin(
        self, use_counts: Array, options: BatchingConfig, window_count: int, pool_count: int
    ) -> BatchCountMargin:
        """Return a margin that the augmented windows are very unlikely to exceed.

        Args:
            use_counts: How often an epoch takes the samples that each of these represents.
            options: The batching options.
            window_count: The number of windows in an epoch.
            pool_count: The maximum number of pools in a window.
        """
        # The result fixes an epoch's batch count, and so the order of saved states. Keep the
        # order of the floating-point operations, and `fsum`, which is exact on every machine.
        weights = self.weights
        if use_counts.any():
            weights = weights * use_counts
        max_cost = options.max_length or NO_LIMIT
        costs_before = np.minimum(self.costs_before, max_cost)
        costs_after = np.minimum(self.costs_after, max_cost)
        counts = np.bincount(np.concatenate([costs_before, costs_after]))
        batcher = Batcher(counts, options, 2**40)
        budgets = options.budgets
        if budgets and budgets.is_measured:
            change = self._compare_fills(weights, budgets)
        else:
            change = _compare_costs(costs_before, costs_after, weights, batcher, options)
        # The slack of a pool does not shrink with its samples.
        slack = batcher.compute_slack(batcher.capacities[costs_after]) / ONE_BATCH + 1
        margins = [
            self._estimate_margin(
                change, fractions, weights, options, window_count, pool_count * slack
            )
            for fractions in change.fractions_after
        ]
        return BatchCountMargin(*map(max, zip(*margins, strict=True)))

    def _compare_fills(self, weights: Array, budgets: Budgets) -> _Change:
        repeats = _compute_repeats(weights).astype(int)
        batch_counts = []
        fractions = []
        for lengths in (self.sides_before, self.sides_after):
            samples = FillSamples(lengths.repeat(repeats, 0))
            batch_counts.append(count_reference_batches(samples, budgets))
            # Any side can be the one that fills a batch, and so can the number of samples.
            side_fractions = (lengths / np.array(list(budgets.token_counts.values()))).T
            fractions.append([*side_fractions, np.full(len(lengths), 1 / budgets.max_sample_count)])
        fractions_before = max(fractions[0], key=lambda values: math.fsum(weights * values))
        has_changes = not np.array_equal(self.sides_before, self.sides_after)
        if not has_changes:
            return _Change(fractions_before, [fractions_before], 1, has_changes)
        return _Change(fractions_before, fractions[1], batch_counts[1] / batch_counts[0], True)

    def _estimate_margin(
        self,
        change: _Change,
        fractions_after: Array,
        weights: Array,
        options: BatchingConfig,
        window_count: int,
        slack: float,
    ) -> BatchCountMargin:
        """Return the margin for one limit of a batch. `slack` is a window's, in batches."""
        fractions_before = change.fractions_before
        # `factor` is a ratio estimate of the batches after and before, and `total` is in batches.
        total = math.fsum(weights * fractions_before)
        factor = math.fsum(weights * fractions_after) / total
        residuals = fractions_after - factor * fractions_before
        sample_variance = math.fsum(weights * residuals**2) / total
        standard_error = math.sqrt(math.fsum((weights * residuals) ** 2)) / total

        # The samples of a block may be similar, so their residuals are correlated.
        _, block_indices = np.unique(self.blocks, return_inverse=True)
        block_totals = np.bincount(block_indices, weights * fractions_before)
        block_residuals = np.bincount(block_indices, weights * residuals)
        is_used = block_totals > 0
        block_deviations = block_residuals[is_used] / block_totals[is_used]
        block_variance = math.fsum(block_totals[is_used] * block_deviations**2) / total

        factor = max(factor, change.count_ratio)
        # A single window has all blocks, so their differences cancel.
        batches_per_block = 0
        if window_count > 1:
            batches_per_block = total / weights.sum() * _BLOCK_SAMPLES
            if not options.shuffle:
                # A window of consecutive blocks may consist of those that grow fastest.
                factor += block_deviations.max()
        variance = sample_variance + block_variance * min(batches_per_block, total)
        deviation = _STANDARD_DEVIATIONS * math.sqrt(variance)

        extra_count = 0
        if change.has_changes:
            factor *= 1 + _RELATIVE_MARGIN
            extra_count = 2
        # The estimate must be a NumPy float, for which `round` resolves near-ties differently.
        estimate = np.float64(factor + _STANDARD_DEVIATIONS * standard_error)
        factor = max(estimate, self.min_factor)
        # A factor below 1 must not scale the slack.
        extra_count += math.ceil(slack * max(1 - factor, 0))
        # Rounding removes the last bits, which differ between machines.
        return BatchCountMargin(round(factor, 3), round(deviation, 2), extra_count)


def _compare_costs(
    costs_before: Array,
    costs_after: Array,
    weights: Array,
    batcher: Batcher,
    options: BatchingConfig,
) -> _Change:
    count_ratio = 0.0
    if options.shape.needs_exact_count:
        repeats = _compute_repeats(weights)
        count_before = batcher.count_batches(np.bincount(costs_before, repeats).astype(int))
        count_after = batcher.count_batches(np.bincount(costs_after, repeats).astype(int))
        count_ratio = count_after / count_before
    return _Change(
        options.shape.compute_batch_fractions(costs_before, batcher.capacities),
        [options.shape.compute_batch_fractions(costs_after, batcher.capacities)],
        count_ratio,
        bool((costs_before != costs_after).any()),
    )


def _compute_repeats(weights: Array) -> Array:
    """Return how often to repeat each sample, to count the batches of about 2**16 samples."""
    return np.asarray(np.ceil(weights * 2**16 / weights.sum()))
