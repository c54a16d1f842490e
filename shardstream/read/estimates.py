"""Reading what the estimate of a large padding-free epoch needs: block totals, and a pilot."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from shardstream.format.block import get_lengths
from shardstream.plan.budgets import EpochSources, check_side_lengths, derive_sampled_budgets
from shardstream.plan.epoch import LengthStats
from shardstream.plan.pilots import FillPilot, choose_fill_groups, create_fill_estimator
from shardstream.ragged import Array, compute_offsets
from shardstream.read.costs import SampleCosts
from shardstream.read.histograms import make_scan_key
from shardstream.read.side_lengths import stack_side_lengths
from shardstream.sources.view import View
from shardstream.storage.counts import Chunk, iter_stored_chunks, make_key


def estimate_filled_batches(
    costs: SampleCosts, stats: LengthStats, sources: EpochSources
) -> LengthStats | None:
    """Return `stats` with an estimator, or None if its estimate would be unsafe.

    The budgets of `stats` are kept if it has `side_lengths`, and are otherwise derived.
    """
    options = stats.options
    assert options.budgets
    totals = _read_totals(costs, stats)
    groups = choose_fill_groups(stats, sources, totals)
    block_indices = np.unique(np.concatenate(groups.groups))
    block_lengths = _read_block_lengths(costs, stats, block_indices)
    pilot = FillPilot(groups, dict(zip(block_indices.tolist(), block_lengths, strict=True)))
    budgets = options.budgets
    if not stats.side_lengths:
        pilots = [pilot.get_lengths(groups.epoch_sample)]
        if len(sources.shares) > 1:
            pilots += [pilot.get_lengths(group) for group in groups.source_groups if len(group)]
        budgets = derive_sampled_budgets(stats, sources, totals, pilots, _count_rows(costs))
    estimator = create_fill_estimator(stats, sources, budgets, totals, pilot)
    if not estimator:
        return None
    stats = stats.with_lengths(replace(options, budgets=budgets), None)
    stats.estimator = estimator
    return stats


def _count_rows(costs: SampleCosts) -> int:
    """Return the most rows that one side joins."""
    collator = costs.collator
    assert collator.options.budgets
    if collator.options.budgets.token_counts.keys() <= collator.templates[0].keys():
        return 1
    return len(collator.templates[0])


def _read_block_lengths(
    costs: SampleCosts, stats: LengthStats, block_indices: Array
) -> Iterator[Array]:
    """Yield the lengths of each block's kept samples, by sample and side."""
    if stats.side_lengths:
        for indices in block_indices[:, None]:
            yield stats.side_lengths.take(indices, stats.block_samples[indices])
        return
    variants = costs.get_block_variants(block_indices).tolist()
    blocks = costs.data.read_blocks(block_indices)
    for index, variant, block in zip(block_indices.tolist(), variants, blocks, strict=True):
        rows = stats.get_kept_rows(index, costs.compute_block_costs(index, block), by_cost=False)
        lengths = get_lengths(block, include_masks=False)
        yield stack_side_lengths(costs.collator, variant, lengths)[rows]


def _sum_measured_lengths(stats: LengthStats) -> Array:
    assert stats.side_lengths
    values = stats.side_lengths.values
    blocks = np.flatnonzero(stats.block_samples)
    totals = np.zeros((len(stats.block_samples), values.shape[1]), np.int64)
    totals[blocks] = np.add.reduceat(
        values, stats.side_lengths.block_starts[blocks], dtype=np.int64
    )
    return totals


def _read_totals(costs: SampleCosts, stats: LengthStats) -> Array:
    """Return the tokens of the kept samples, by block and side.

    The index and the footers give the same result, so the order does not depend on which is read.
    """
    if stats.side_lengths:
        return _sum_measured_lengths(stats)

    def read_member(member_index: int) -> Array:
        totals = _get_index_totals(costs, stats, member_index)
        if totals is not None:
            return totals
        options = stats.options
        key = make_scan_key(
            costs.data.members[member_index],
            "side totals",
            costs.describe_lengths(int(costs.variants[member_index])),
            options.max_tokens,
        )
        chunks = iter_stored_chunks(key, partial(_scan_totals, costs, stats, member_index))
        assert options.budgets
        totals = np.concatenate([chunk["totals"] for chunk in chunks])
        return totals.reshape(-1, len(options.budgets.token_counts))

    member_indices = range(len(costs.data.members))
    parts = costs.data.map_members(lambda _, index: read_member(index), member_indices)
    # `stats` excludes the blocks that were appended after the epoch began.
    return np.asarray(np.concatenate(parts) * (stats.block_samples > 0)[:, None])


def _get_index_totals(costs: SampleCosts, stats: LengthStats, member_index: int) -> Array | None:
    """Return a member's totals, if each side is a whole template of every stored sample."""
    member = costs.data.members[member_index]
    first, stop = costs.data.member_bounds[member_index : member_index + 2]
    sample_counts = member.stored.blocks["samples"]
    if not (isinstance(member, View) and make_key(costs.collator.layout)):
        return None
    if stats.truncated_count or not np.array_equal(stats.block_samples[first:stop], sample_counts):
        return None
    assert stats.options.budgets
    templates = costs.collator.get_templates(int(costs.variants[member_index]))
    side_totals = []
    for side in stats.options.budgets.token_counts:
        if side not in templates or templates[side].term.max_length:
            return None
        term = templates[side].term
        totals = term.added_count * sample_counts
        for name in term.fields:
            summary = member.get_length_summary(name)
            if not summary:
                return None
            totals += summary.block_totals.astype(np.int64)
        side_totals.append(totals)
    return np.stack(side_totals, 1)


def _scan_totals(costs: SampleCosts, stats: LengthStats, member_index: int) -> Iterator[Chunk]:
    variant = int(costs.variants[member_index])
    options = stats.options
    for _, footer in costs.data.members[member_index].read_footers():
        bounds = compute_offsets(footer.blocks["samples"])
        lengths = stack_side_lengths(costs.collator, variant, footer.lengths)
        sample_costs = costs.by_member[member_index](footer.lengths, int(bounds[-1]))
        lengths[~options.are_kept(sample_costs, costs.collator.min_cost)] = 0
        check_side_lengths(lengths, options)
        totals = np.zeros((len(bounds) - 1, lengths.shape[1]), np.int64)
        blocks = np.flatnonzero(footer.blocks["samples"])
        for side, values in enumerate(lengths.T):
            totals[blocks, side] = np.add.reduceat(values, bounds[blocks], dtype=np.int64)
        yield {"totals": totals.ravel()}
