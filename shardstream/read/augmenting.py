"""Applying augmentations to blocks, and measuring how they change the lengths of samples."""

from collections.abc import Iterator, Sequence
from itertools import batched, groupby, pairwise
from typing import NamedTuple

import numpy as np

from shardstream.augment.base import BlockFunction, Fallback, SampleSeeds
from shardstream.batch.collator import count_truncated_tokens, find_truncated_samples
from shardstream.errors import OptionError
from shardstream.format.block import Block, concatenate_blocks, count_samples, get_lengths
from shardstream.format.lengths import Lengths, LengthTerm
from shardstream.plan.batcher import WindowContents
from shardstream.plan.epoch import LengthStats
from shardstream.plan.margin import LengthSample
from shardstream.plan.options import BatchingConfig
from shardstream.plan.rng import (
    RandomPurpose,
    draw_random_bits,
    hash_integers,
    make_permutation,
)
from shardstream.ragged import Array, compute_offsets, split_by_total
from shardstream.read.augmented_samples import (
    AugmentedRun,
    AugmentedSamples,
    check_deliverable,
    restore_samples,
)
from shardstream.read.candidates import CandidateView
from shardstream.read.costs import SampleCosts
from shardstream.read.side_lengths import stack_side_lengths

# The augmentation is called on runs of about this many samples, which bounds its temporary arrays.
_RUN_SAMPLE_COUNT = 2**14
# The size of the trial, which estimates how much the augmentation lengthens samples.
_TRIAL_BLOCK_COUNT = 32
_TRIAL_SAMPLE_COUNT = 2048
_MIN_TRIAL_SAMPLES_PER_BLOCK = 32
# These samples of the trial are augmented twice, to detect a nondeterministic function.
_RECHECKED_SAMPLES = slice(None, None, 8)
# `count_truncated` holds this many blocks in memory at a time.
_COUNTING_BLOCK_COUNT = 16


class BoundAugment(NamedTuple):
    """An augmentation that is bound to the schema of one member.

    Attributes:
        function: Augments a block.
        fallback: What happens to an augmented sample that fits no batch.
        truncated_input: The length of an input that `function` itself truncates, if any.
    """

    function: BlockFunction
    fallback: Fallback
    truncated_input: LengthTerm | None


class Augmenter:
    """Applies each member's augmentation, with random seeds that do not depend on the topology.

    Args:
        costs: The blocks of all sources, with each member's length function.
        augments: Each member's augmentation, or None to leave its samples unchanged.
        stats: Supplies the batching options.
        min_growth: The factor of cost growth that the augmentations declare.
    """

    def __init__(
        self,
        costs: SampleCosts,
        augments: Sequence[BoundAugment | None],
        stats: LengthStats,
        min_growth: float,
    ) -> None:
        self._costs = costs
        self._data = costs.data
        self._augments = augments
        self._length_functions = costs.by_member
        self._options = stats.options
        self._min_growth = min_growth
        # A function with a usability test gives cost 0 to a sample that has nothing to learn.
        self._min_cost = int(any(function.is_usable for function in costs.by_member))
        self._undeliverable_in_trial = np.zeros(0, np.int64)

    @property
    def can_add_truncation(self) -> bool:
        """Whether a sample that fits as it is stored may be truncated once it is augmented."""
        terms = [term for function in self._length_functions for term in function.terms]
        has_limit = self._options.max_length or any(term.max_length for term in terms)
        if self._options.too_long != "truncate" or not has_limit:
            return False
        return any(not augment.fallback.avoids_truncation for augment in self._augments if augment)

    def augment_window(
        self,
        contents: WindowContents,
        blocks: Sequence[Block],
        rows: Array,
        epoch: int,
        planned_options: BatchingConfig,
    ) -> AugmentedSamples:
        """Augment the samples at `rows` of the concatenated `blocks`, which `contents` lists.

        `planned_options` are those of the epoch's planner.
        """
        # This fails before the first step, not hours later. Opening must not fail, because an
        # epoch that began under an older state version is finished with that version's fallback.
        check_deliverable(self._undeliverable_in_trial)
        return self._augment_samples(contents, blocks, rows, epoch, planned_options)

    def _augment_samples(
        self,
        contents: WindowContents,
        blocks: Sequence[Block],
        rows: Array,
        epoch: int,
        planned_options: BatchingConfig,
    ) -> AugmentedSamples:
        # In storage order, the samples of each member are consecutive.
        order = np.argsort(rows, kind="stable")
        sorted_rows = rows[order]
        indices = self._data.get_indices(contents.blocks)[sorted_rows]
        if contents.pass_indices is None:
            pass_indices = np.zeros(len(rows), int)
        else:
            pass_indices = contents.pass_indices[order]
        epoch_key = draw_random_bits(1, planned_options.seed, epoch, RandomPurpose.AUGMENT)[0]

        runs = []
        start = 0
        for member_index, run_blocks, block_rows in self._iterate_runs(
            contents.blocks, blocks, sorted_rows
        ):
            stop = start + sum(map(len, block_rows))
            source_index = self._data.member_sources[member_index : member_index + 1]
            # The pass index gives each copy of an upsampled sample a different seed.
            keys = hash_integers(indices[start:stop], hash_integers(source_index, epoch_key))
            keys = hash_integers(pass_indices[start:stop], keys)
            seeds = SampleSeeds(keys, indices[start:stop], int(source_index[0]))
            block = self._take_samples(
                member_index, run_blocks, block_rows, keys, contents.limits_draws
            )
            runs.append(self._augment_with_redraws(member_index, block, seeds, planned_options))
            start = stop
        # This maps each of `rows` to its position in the runs.
        inverse_order = np.empty(len(rows), np.int64)
        inverse_order[order] = np.arange(len(rows))
        samples = AugmentedSamples(runs, inverse_order, indices)
        if contents.limits_draws:
            # No draw exceeds the planned lengths, for which the quota always suffices.
            _, planned_sides = self._measure_blocks(contents.blocks, blocks)
            samples.stored_sides = planned_sides[sorted_rows]
        return samples

    def _take_samples(
        self,
        member_index: int,
        blocks: Sequence[Block],
        block_rows: Sequence[Array],
        keys: Array,
        limits_draws: bool,
    ) -> Block:
        """Return the samples at `block_rows[i]` of each `blocks[i]`, with any texts drawn."""
        member = self._data.members[member_index]
        if not (isinstance(member, CandidateView) and member.draws_texts):
            return concatenate_blocks(list(map(_take_rows, blocks, block_rows, strict=True)))
        block_starts = compute_offsets([count_samples(block) for block in blocks])[:-1]
        rows = np.concatenate(block_rows) + block_starts.repeat(list(map(len, block_rows)))
        return member.draw_texts(blocks, rows, keys, limits_draws)

    def _augment_with_redraws(
        self, member_index: int, stored: Block, seeds: SampleSeeds, planned_options: BatchingConfig
    ) -> AugmentedRun:
        """Augment `stored`, and retry its unfit samples with new seeds."""
        run = self._augment_once(member_index, stored, seeds, planned_options)
        augment = self._augments[member_index]
        if not augment:
            return run
        for attempt in range(augment.fallback.redraw_count):
            rows = np.flatnonzero(run.is_unfit)
            if not len(rows):
                break
            keys = hash_integers(np.full(len(rows), attempt), seeds.keys[rows])
            new_seeds = SampleSeeds(keys, seeds.indices[rows], seeds.source, attempt + 1)
            unfit_block = _take_rows(stored, rows)
            redrawn = self._augment_once(member_index, unfit_block, new_seeds, planned_options)
            for name, column in redrawn.augmented.items():
                run.augmented[name] = run.augmented[name].replace(rows, column)
            run.augmented_costs[rows] = redrawn.augmented_costs
            run.augmented_sides[rows] = redrawn.augmented_sides
            run.is_unfit[rows] = redrawn.is_unfit
        return run

    def _augment_once(
        self, member_index: int, stored: Block, seeds: SampleSeeds, planned_options: BatchingConfig
    ) -> AugmentedRun:
        augment = self._augments[member_index]
        length_function = self._length_functions[member_index]
        augmented = stored
        if augment:
            augmented = augment.function(stored, seeds)
        stored_lengths = get_lengths(stored)
        augmented_lengths = get_lengths(augmented)
        stored_costs = length_function(stored_lengths, len(seeds.keys))
        augmented_costs = length_function(augmented_lengths, len(seeds.keys))
        is_unfit = ~self._fits_batch(augmented_costs, planned_options)
        if augment and augment.fallback.avoids_truncation:
            # Only truncation that the augmentation causes makes a sample unfit.
            terms = length_function.terms
            max_length = self._options.max_length
            was_truncated = find_truncated_samples(terms, max_length, stored_lengths)
            is_truncated = find_truncated_samples(terms, max_length, augmented_lengths)
            is_unfit |= is_truncated & ~was_truncated
        stored_sides = augmented_sides = np.zeros((len(seeds.keys), 0), np.int32)
        if planned_options.budgets:
            stored_sides = self._compute_side_lengths(member_index, stored_lengths)
            augmented_sides = self._compute_side_lengths(member_index, augmented_lengths)
            is_unfit |= (augmented_sides > list(planned_options.budgets.max_lengths.values())).any(
                1
            )
        return AugmentedRun(
            member_index=member_index,
            stored=stored,
            stored_costs=stored_costs,
            augmented=augmented,
            augmented_costs=augmented_costs,
            is_unfit=is_unfit,
            allows_stored=not augment or augment.fallback.allows_stored,
            stored_sides=stored_sides,
            augmented_sides=augmented_sides,
        )

    def _compute_side_lengths(self, member_index: int, lengths: Lengths) -> Array:
        variant = int(self._costs.variants[member_index])
        return stack_side_lengths(self._costs.collator, variant, lengths).astype(np.int32)

    def count_truncated(
        self, stats: LengthStats, epoch: int, planned_options: BatchingConfig
    ) -> tuple[int, int]:
        """Return the number of samples that `epoch` truncates, and of the tokens that they lose.

        It reads and augments every sample that `stats` keeps.
        """
        sample_count = 0
        token_count = 0
        nonempty_blocks = np.flatnonzero(stats.block_samples)
        for chunk in batched(nonempty_blocks, _COUNTING_BLOCK_COUNT, strict=False):
            block_indices = np.array(chunk)
            blocks = self._data.read_blocks(block_indices)
            kept_masks = self._compute_kept_masks(block_indices, blocks, stats)
            rows = np.flatnonzero(np.concatenate(kept_masks))
            contents = WindowContents(block_indices)
            samples = self._augment_samples(contents, blocks, rows, epoch, planned_options)
            for run in samples.runs:
                lost_counts = self._count_lost_tokens(run)
                sample_count += int(np.count_nonzero(lost_counts))
                token_count += int(lost_counts.sum())
        return sample_count, token_count

    def _count_lost_tokens(self, run: AugmentedRun) -> Array:
        lengths = get_lengths(restore_samples(run, run.is_unfit))
        terms = self._length_functions[run.member_index].terms
        counts = count_truncated_tokens(terms, self._options.max_length, lengths)
        augment = self._augments[run.member_index]
        if augment and augment.truncated_input:
            stored_lengths = get_lengths(run.stored, include_masks=False)
            counts += count_truncated_tokens([augment.truncated_input], None, stored_lengths)
        return counts

    def _compute_kept_masks(
        self, block_indices: Array, blocks: Sequence[Block], stats: LengthStats
    ) -> list[Array]:
        """Return, for each block, the mask of the stored samples that are not dropped."""
        masks = []
        member_indices = self._data.get_member_indices(block_indices)
        for member_index, block in zip(member_indices, blocks, strict=True):
            costs = self._length_functions[member_index](get_lengths(block), count_samples(block))
            masks.append(stats.are_kept(costs))
        return masks

    def _iterate_runs(
        self, block_indices: Array, blocks: Sequence[Block], sorted_rows: Array
    ) -> Iterator[tuple[int, list[Block], list[Array]]]:
        """Yield a member's index, some of its blocks, and the part of `sorted_rows` in each."""
        block_starts = compute_offsets([count_samples(block) for block in blocks])
        rows_by_block = np.split(sorted_rows, sorted_rows.searchsorted(block_starts[1:-1]))
        member_indices = self._data.get_member_indices(block_indices).tolist()
        used_blocks = [index for index, rows in enumerate(rows_by_block) if len(rows)]
        for member_index, member_blocks in groupby(used_blocks, lambda i: member_indices[i]):
            indices = list(member_blocks)
            block_rows = [rows_by_block[index] - block_starts[index] for index in indices]
            sizes = np.array([len(rows) for rows in block_rows])
            for first, stop in pairwise(split_by_total(sizes, _RUN_SAMPLE_COUNT).tolist()):
                run_blocks = [blocks[index] for index in indices[first:stop]]
                yield member_index, run_blocks, block_rows[first:stop]

    def _fits_batch(self, costs: Array, planned_options: BatchingConfig) -> Array:
        """Return the mask of the `costs` that a batch can hold."""
        options = self._options
        # Without bucketing, the planner has replaced `max_tokens` with a fixed `batch_size`.
        row_count = 1
        if not planned_options.max_tokens:
            row_count = planned_options.batch_size or 1
        widest_shape = int(options.compute_widths(np.array(options.pad_to[-1:])).max(initial=0))
        max_width = min((options.max_tokens or 2**62) // row_count, widest_shape or 2**62)
        is_kept = options.are_kept(costs, self._min_cost)
        return is_kept & (options.compute_widths(costs) <= max_width)

    def run_trial(self, stats: LengthStats) -> LengthSample:
        """Augment a few of the samples that `stats` keeps, to measure how their costs change.

        Raises:
            OptionError: The augmentation is not a function of its seeds.
        """
        sort_keys = np.zeros(len(stats.block_samples))
        if self._options.rules.samples_trial_by_cost:
            # Growth depends on length, so the trial must not miss a few blocks of unusual length.
            kept_costs = np.arange(len(stats.is_kept)) * stats.is_kept
            sort_keys = stats.histograms.sum_by_block(kept_costs) / stats.block_samples.clip(1)
        block_indices, block_weights = _choose_trial_blocks(
            stats.block_samples, self._data.source_bounds, sort_keys
        )
        blocks = self._data.read_blocks(block_indices)
        per_block = max(_TRIAL_SAMPLE_COUNT // len(block_indices), _MIN_TRIAL_SAMPLES_PER_BLOCK)
        kept_masks = self._compute_kept_masks(block_indices, blocks, stats)
        rows, pass_indices = _choose_trial_rows(kept_masks, per_block, self._options.seed)

        def augment_selection(selection: slice) -> AugmentedSamples:
            contents = WindowContents(block_indices, pass_indices=pass_indices[selection])
            samples = self._augment_samples(contents, blocks, rows[selection], 0, self._options)
            undeliverable = samples.find_undeliverable()
            if len(undeliverable):
                self._undeliverable_in_trial = undeliverable
            return samples

        samples = augment_selection(slice(None))
        augmented_costs = samples.augmented_costs[samples.rows]
        rechecked = augment_selection(_RECHECKED_SAMPLES)
        rechecked_costs = rechecked.augmented_costs[rechecked.rows]
        if not np.array_equal(augmented_costs[_RECHECKED_SAMPLES], rechecked_costs):
            raise OptionError(
                "augment gives a sample other lengths when it is called again, so ranks would "
                "lose and repeat samples. Take all random choices from its second argument."
            )
        weights = (block_weights / per_block).repeat(per_block)
        planned_costs, planned_sides = self._measure_blocks(block_indices, blocks)
        return LengthSample(
            block_indices.repeat(per_block),
            weights,
            planned_costs[rows],
            augmented_costs,
            self._min_growth,
            planned_sides[rows],
            samples.augmented_sides[samples.rows],
            all(augment.fallback.allows_stored for augment in self._augments if augment),
            can_lengthen=any(self._augments),
            draws_texts=self._costs.draws_texts,
        )

    def _measure_blocks(self, block_indices: Array, blocks: Sequence[Block]) -> tuple[Array, Array]:
        """Return the costs and the side lengths that the plan has for the samples of `blocks`."""
        costs = []
        sides = []
        member_indices = self._data.get_member_indices(block_indices).tolist()
        for member_index, block in zip(member_indices, blocks, strict=True):
            lengths = get_lengths(block)
            costs.append(self._length_functions[member_index](lengths, count_samples(block)))
            if self._options.budgets:
                variant = int(self._costs.variants[member_index])
                expected_lengths = self._costs.compute_expected_lengths(variant, lengths)
                sides.append(self._compute_side_lengths(member_index, expected_lengths))
            else:
                sides.append(np.zeros((count_samples(block), 0), np.int32))
        return np.concatenate(costs), np.concatenate(sides)


def _choose_trial_blocks(
    block_samples: Array, source_bounds: Array, sort_keys: Array
) -> tuple[Array, Array]:
    """Return the indices of each source's blocks at evenly spaced quantiles of `sort_keys`.

    The second result is each block's weight: the number of samples that it represents.
    """
    blocks_per_source = max(_TRIAL_BLOCK_COUNT // (len(source_bounds) - 1), 1)
    block_indices = []
    weights = []
    for first, stop in pairwise(source_bounds.tolist()):
        candidates = first + np.flatnonzero(block_samples[first:stop])
        count = min(blocks_per_source, len(candidates))
        sorted_candidates = candidates[np.argsort(sort_keys[candidates], kind="stable")]
        positions = np.linspace(0, len(candidates) - 1, count).astype(int)
        if count == 1 and sort_keys.any():
            # The median represents the source better than its minimum does.
            positions += len(candidates) // 2
        chosen = np.sort(sorted_candidates[positions])
        scale = block_samples[candidates].sum() / max(block_samples[chosen].sum(), 1)
        block_indices.append(chosen)
        weights.append(block_samples[chosen] * scale)
    return np.concatenate(block_indices), np.concatenate(weights)


def _choose_trial_rows(kept_masks: Sequence[Array], count: int, seed: int) -> tuple[Array, Array]:
    """Return `count` random kept rows of each block, and the pass index of each row."""
    rows = []
    pass_indices = []
    block_start = 0
    for is_kept in kept_masks:
        kept_rows = np.flatnonzero(is_kept)
        bits = draw_random_bits(len(kept_rows), seed, 0, RandomPurpose.AUGMENT, 1)
        # A small block repeats its rows, and each repetition gets different seeds.
        rows.append(block_start + np.resize(kept_rows[make_permutation(bits)], count))
        pass_indices.append(np.arange(count) // len(kept_rows))
        block_start += len(is_kept)
    return np.concatenate(rows), np.concatenate(pass_indices)


def _take_rows(block: Block, rows: Array) -> Block:
    # Most windows take entire blocks, which need no copy.
    if np.array_equal(rows, np.arange(count_samples(block))):
        return block
    return {name: column.take(rows) for name, column in block.items()}
