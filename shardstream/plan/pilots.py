"""When packed and padding-free batches are estimated, and the pilots that calibrate that."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardstream.plan.budgets import EpochSources, compute_use_counts
from shardstream.plan.epoch import LAST_WINDOW_FRACTION, LengthStats
from shardstream.plan.estimate import (
    GROUP_BLOCKS,
    BatchEstimator,
    PilotGroups,
    calibrate_estimator,
    choose_pilot_groups,
)
from shardstream.plan.fill import FillSamples, fill_reference
from shardstream.plan.packed import PackedShape, pack_rows
from shardstream.plan.padding_free import Budgets
from shardstream.ragged import Array

# Counting a larger epoch takes too long.
MAX_COUNTED_SAMPLES = 2**26
# An epoch of a mix depends on the counts of all earlier ones, so it has a lower limit.
MAX_COUNTED_MIX_SAMPLES = 2**17
# With more waste, a window's batches depend too much on its exact lengths.
_MAX_PACKED_WASTE = 0.015
_MAX_FILLED_WASTE = 0.04


class FillPilot(NamedTuple):
    """The groups of a padding-free pilot, with the side lengths of each of their blocks."""

    groups: PilotGroups
    block_lengths: Mapping[int, Array]

    def get_lengths(self, group: Array) -> Array:
        """Return the lengths in `group`, by sample and side."""
        return np.concatenate([self.block_lengths[block] for block in group.tolist()])


def can_estimate(stats: LengthStats, sources: EpochSources, sample_count: int) -> bool:
    """Return whether each window of an epoch of `sample_count` is a draw of many blocks."""
    options = stats.options
    if not (options.shuffle and options.rules.estimates_batches) or options.one_source_per_batch:
        return False
    # By block: the fraction of it that an epoch takes.
    use_counts = compute_use_counts(stats, sources) * (sample_count / sum(sources.shares))
    block_count = float(use_counts[stats.block_samples > 0].sum())
    window_count = round(float((use_counts * stats.block_bytes).sum()) / options.window_bytes)
    if window_count > 1:
        block_count *= LAST_WINDOW_FRACTION / window_count
    return round(block_count) >= GROUP_BLOCKS


def _choose_packed_groups(stats: LengthStats, sources: EpochSources, width: int) -> PilotGroups:
    """Return the groups of a pilot for rows of `width`."""
    widths = stats.options.compute_widths(np.arange(len(stats.is_kept))).clip(max=width)
    # By cost: a sample's part of the padding, in a row of equal samples.
    paddings = width % widths * 2**10 // (width // widths) * stats.is_kept
    misfits = stats.histograms.sum_by_block(paddings)
    use_counts = compute_use_counts(stats, sources)
    return choose_pilot_groups(stats.block_samples, use_counts, sources.bounds, misfits)


def choose_fill_groups(stats: LengthStats, sources: EpochSources, totals: Array) -> PilotGroups:
    """Return the groups of a padding-free pilot. `totals` has the tokens by block and side."""
    use_counts = compute_use_counts(stats, sources)
    # Budgets are in the ratio of the sides' tokens, so a short text may take much of a narrow side.
    shares = [side / (math.fsum(use_counts * side) or 1) for side in totals.T]
    misfits = np.max(shares, 0) / stats.block_samples.clip(1)
    return choose_pilot_groups(stats.block_samples, use_counts, sources.bounds, misfits)


def create_packed_estimator(stats: LengthStats, sources: EpochSources) -> BatchEstimator | None:
    """Return the estimator of packed or concatenated batches, or None if it would be unsafe."""
    options = stats.options
    shape = options.shape
    assert isinstance(shape, PackedShape)
    widths = options.compute_widths(np.arange(len(stats.is_kept))) * stats.is_kept
    block_tokens = stats.histograms.sum_by_block(widths)

    def measure_factor(group: Array) -> float:
        if options.concatenates:
            return 1
        counts = stats.compute_histogram(group)
        width_counts = np.bincount(widths[: len(counts)], counts).astype(np.int64)
        # A window's slack covers the last row.
        full_row_count = pack_rows(width_counts, shape.width).row_count - 1
        return float(full_row_count * shape.width / block_tokens[group].sum())

    estimator = calibrate_estimator(
        block_tokens[:, None] / (shape.height * shape.width),
        max(shape.width, int(widths.max())) / (shape.height * shape.width),
        compute_use_counts(stats, sources),
        sources.bounds,
        _choose_packed_groups(stats, sources, shape.width),
        measure_factor,
    )
    if estimator.waste > _MAX_PACKED_WASTE:
        return None
    return estimator


def create_fill_estimator(
    stats: LengthStats, sources: EpochSources, budgets: Budgets, totals: Array, pilot: FillPilot
) -> BatchEstimator | None:
    """Return the estimator of padding-free batches, or None if it would be unsafe.

    `totals` has the tokens by block and side.
    """
    limits = _get_limits(budgets)
    fractions = np.column_stack([totals, stats.block_samples]) / limits
    use_counts = compute_use_counts(stats, sources)
    # Batches waste most when several limits bind at once, as they do in a window. In a group, one
    # limit often binds alone, so the sample is measured with limits in the epoch's proportions.
    epoch_fractions = np.array([math.fsum(use_counts * column) for column in fractions.T])
    sample = pilot.groups.epoch_sample
    # The first group adds the blocks that fit worst, which may be too rare for the sample.
    sample_factors = []
    for blocks in (sample, np.append(sample, pilot.groups.epoch_groups[0])):
        lengths = pilot.get_lengths(blocks)
        scaled_budgets = _scale_budgets(budgets, lengths, epoch_fractions)
        sample_factors.append(_measure_fill_factor(lengths, scaled_budgets))
    estimator = calibrate_estimator(
        fractions,
        float((np.array([*budgets.max_lengths.values(), 1]) / limits).max()),
        use_counts,
        sources.bounds,
        pilot.groups,
        lambda group: _measure_fill_factor(pilot.get_lengths(group), budgets),
        max(sample_factors),
    )
    if estimator.waste > _MAX_FILLED_WASTE:
        return None
    return estimator


def _get_limits(budgets: Budgets) -> Array:
    """Return the token count of each side, and then the sample count."""
    return np.array([*budgets.token_counts.values(), budgets.max_sample_count])


def _compute_fractions(lengths: Array, budgets: Budgets) -> Array:
    """Return, by limit, the batches that `lengths` would take with no waste."""
    return np.asarray(np.append(lengths.sum(0, np.int64), len(lengths)) / _get_limits(budgets))


def _scale_budgets(budgets: Budgets, lengths: Array, epoch_fractions: Array) -> Budgets:
    """Return lower budgets, of which `lengths` take fractions in the ratio of `epoch_fractions`."""
    fractions = _compute_fractions(lengths, budgets)
    # A side with no tokens never binds.
    scales = np.divide(
        fractions, epoch_fractions, out=np.zeros_like(fractions), where=epoch_fractions > 0
    )
    limits = np.rint(_get_limits(budgets) * scales / scales.max()).astype(np.int64)
    *token_counts, sample_count = np.maximum(limits, [*budgets.max_lengths.values(), 1]).tolist()
    return replace(
        budgets,
        token_counts=dict(zip(budgets.token_counts, token_counts, strict=True)),
        max_sample_count=sample_count,
    )


def _measure_fill_factor(lengths: Array, budgets: Budgets) -> float:
    """Return the batches that `lengths` need, divided by those that they would with no waste."""
    order, sizes = fill_reference(FillSamples(lengths), budgets)
    if len(sizes) == 1:
        return 1
    # A window's count is rounded up, which covers the last batch.
    full_lengths = lengths[order[: -sizes[-1]]]
    return float((len(sizes) - 1) / _compute_fractions(full_lengths, budgets).max())
