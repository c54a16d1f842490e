"""Reading the lengths by which padding-free batches are counted and filled."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

import numpy as np

from shardstream.batch.collator import Collator
from shardstream.format.block import Block, get_lengths
from shardstream.format.lengths import Lengths
from shardstream.plan.budgets import EpochSources, derive_budgets
from shardstream.plan.epoch import LengthStats
from shardstream.plan.side_lengths import SideLengths
from shardstream.ragged import Array, compute_offsets, downcast_unsigned
from shardstream.read.costs import SampleCosts

# Measuring takes time and memory for each sample, so larger data is planned from its index.
MAX_MEASURED_SAMPLES = 2**26


def stack_side_lengths(collator: Collator, variant: int, lengths: Lengths) -> Array:
    """Return `Collator.compute_side_lengths` as one array, by sample and side."""
    sides = collator.compute_side_lengths(variant, lengths).values()
    return downcast_unsigned(np.stack(list(sides), 1))


def compute_block_side_lengths(
    collator: Collator, blocks: Sequence[Block], variants: Array
) -> Array:
    """Return the lengths, by sample and side, of `blocks` with the schemas `variants`."""
    # Consecutive blocks of one schema are measured in one call.
    parts = []
    for variant, run in groupby(zip(variants.tolist(), blocks, strict=True), itemgetter(0)):
        block_lengths = [get_lengths(block, include_masks=False) for _, block in run]
        # Blocks of different sources may differ in the fields that no side has.
        names = set.intersection(*map(set, block_lengths))
        lengths = {name: np.concatenate([part[name] for part in block_lengths]) for name in names}
        parts.append(stack_side_lengths(collator, variant, lengths))
    return np.concatenate(parts)


def add_budgets(
    costs: SampleCosts, stats: LengthStats, sources: EpochSources, sorts_by_cost: bool
) -> LengthStats:
    """Return `stats` with derived budgets in its options and, if measured, with `side_lengths`.

    `sorts_by_cost` is the argument `by_cost` of `LengthStats.get_kept_rows`.
    """
    options = stats.options
    assert options.budgets
    side_lengths = None
    # A cost is no bound for a side that joins several templates.
    joins_templates = options.budgets.token_counts.keys() - costs.collator.templates[0].keys()
    if stats.sample_count <= MAX_MEASURED_SAMPLES or joins_templates:
        side_lengths = _read_side_lengths(costs, stats, sorts_by_cost)
    stats = stats.with_lengths(options, side_lengths)
    budgets = derive_budgets(stats, sources)
    if side_lengths and costs.draws_texts:
        # The budgets hold the longest candidates, but a count by those would leave rows half empty.
        side_lengths = _read_side_lengths(costs, stats, sorts_by_cost, uses_means=True)
    return stats.with_lengths(replace(options, budgets=budgets), side_lengths)


def _read_side_lengths(
    costs: SampleCosts, stats: LengthStats, sorts_by_cost: bool, uses_means: bool = False
) -> SideLengths:
    """Return the lengths of the samples that `stats` keeps, from the shards' footers.

    A text that is drawn has the maximum length of its candidates, or with `uses_means` their mean.
    """

    def read_member(member_index: int) -> list[Array]:
        variant = int(costs.variants[member_index])
        first_block = int(costs.data.member_bounds[member_index])
        shard_values = []
        for _, footer in costs.data.members[member_index].read_footers():
            sample_counts = footer.blocks["samples"]
            is_planned = stats.block_samples[first_block : first_block + len(sample_counts)] > 0
            first_block += len(sample_counts)
            sample_costs = costs.by_member[member_index](footer.lengths, sample_counts.sum())
            rows = np.flatnonzero(stats.are_kept(sample_costs) & is_planned.repeat(sample_counts))
            if sorts_by_cost:
                blocks = downcast_unsigned(np.arange(len(sample_counts))).repeat(sample_counts)
                rows = rows[np.lexsort((downcast_unsigned(sample_costs)[rows], blocks[rows]))]
            lengths: Lengths = footer.lengths
            if uses_means:
                lengths = costs.compute_expected_lengths(variant, lengths)
            kept_lengths = {name: values[rows] for name, values in lengths.items()}
            shard_values.append(stack_side_lengths(costs.collator, variant, kept_lengths))
        return shard_values

    member_indices = range(len(costs.data.members))
    parts = costs.data.map_members(lambda _, index: read_member(index), member_indices)
    values = np.concatenate([values for member_values in parts for values in member_values])
    return SideLengths(values, compute_offsets(stats.block_samples)[:-1])
