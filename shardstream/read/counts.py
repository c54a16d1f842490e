"""The planner of each epoch, and the counts of the samples that are dropped or truncated."""

import logging
import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from shardstream.batch.collator import count_truncated_tokens, find_truncated_samples
from shardstream.format.lengths import Lengths
from shardstream.format.wire import compute_hex_hash
from shardstream.plan.budgets import (
    EpochSources,
    count_max_augmented_samples,
    count_max_packed_samples,
)
from shardstream.plan.cursor import Cursor
from shardstream.plan.epoch import EpochPlanner, LengthStats, PlainEpochPlanner
from shardstream.plan.margin import LengthSample
from shardstream.plan.options import BatchingConfig
from shardstream.plan.phases import Phases
from shardstream.plan.pilots import (
    MAX_COUNTED_MIX_SAMPLES,
    MAX_COUNTED_SAMPLES,
    can_estimate,
    create_packed_estimator,
)
from shardstream.ragged import Array, concatenate_ranges
from shardstream.read.augmenting import Augmenter
from shardstream.read.candidates import CandidateView
from shardstream.read.costs import SampleCosts
from shardstream.read.estimates import estimate_filled_batches
from shardstream.read.loss_tokens import LossTokenCounter
from shardstream.read.order_policy import OrderPolicy
from shardstream.read.side_lengths import add_budgets
from shardstream.sources.mix import Mix, SourceSize
from shardstream.sources.view import View
from shardstream.storage.counts import is_large, iter_stored_chunks, make_key

# No batch has more copies of a sample, and a larger factor could overflow a histogram.
_MAX_PASS_COUNT = 2**20
# The fraction of a mix's batches that an estimate may reserve, if counting is possible, and if it
# would take long.
_MAX_RESERVE = 0.01
_MAX_LARGE_RESERVE = 0.1
_log = logging.getLogger("shardstream")


class EpochPlanners:
    """Creates the planner of each epoch, once for each set of blocks.

    The set differs between cursors only if a dataset has been appended to.
    """

    def __init__(
        self,
        costs: SampleCosts,
        stats: LengthStats,
        augmenter: Augmenter | None,
        mix: Mix | None,
        policy: OrderPolicy,
    ) -> None:
        self._costs = costs
        self._stats = stats
        self._augmenter = augmenter
        self._mix = mix
        self._policy = policy
        self._cache: dict[bytes, tuple[LengthStats, EpochPlanner | Phases]] = {}
        self._loss_tokens: dict[bytes, list[int]] = {}

    def get_planner(self, cursor: Cursor) -> EpochPlanner:
        """Return the planner of the cursor's epoch, which counts its samples and batches."""
        stats, planner = self._get_entry(cursor)
        if not isinstance(planner, Phases):
            return planner
        # Without shuffling, every epoch equals the first.
        if not stats.options.shuffle:
            return planner.get_planner(0)
        return planner.get_planner(cursor.epoch)

    def derive_options(self) -> BatchingConfig:
        """Return the options, with the limits that give all batches of new epochs one shape."""
        options = self._stats.options
        if options.padding_free:
            stats, _ = self._get_entry(Cursor(0))
            return stats.options
        if not (options.pack and options.yields_batches):
            return options
        counts = self._stats.counts
        if self._mix:
            counts = self._count_mixed_samples(self._mix)
        sample_count = count_max_packed_samples(counts, options)
        if self._augmenter:
            stats, _ = self._get_entry(Cursor(0))
            sample_count = max(sample_count, stats.options.max_packed_samples or 0)
        return replace(options, max_packed_samples=sample_count)

    def _count_mixed_samples(self, mix: Mix) -> Array:
        """Return a histogram with each sample as often as an epoch of any phase can take it."""
        stats = self._stats
        sizes = self._measure_sources(stats)
        _, sample_count = mix.compute_shares(sizes, 0)
        phase_shares = [mix.compute_shares(sizes, epoch)[0] for epoch in mix.phases]
        counts = np.zeros_like(stats.counts)
        block_ranges = pairwise(self._costs.data.source_bounds.tolist())
        for index, (first, stop) in enumerate(block_ranges):
            quota = max(shares[index] for shares in phase_shares) * sample_count
            pass_count = math.ceil(quota / max(sizes[index].samples, 1))
            source_counts = stats.compute_histogram(range(first, stop))
            counts[: len(source_counts)] += source_counts * min(pass_count, _MAX_PASS_COUNT)
        return counts

    def get_trial(self, cursor: Cursor) -> LengthSample | None:
        """Return the trial augmentation that the cursor's epoch is planned with."""
        if not self._augmenter:
            return None
        stats, _ = self._get_entry(cursor)
        return stats.length_sample

    def get_block_mask(self, cursor: Cursor) -> Array:
        """Return the mask of the blocks that the datasets had when the cursor's epoch began."""
        block_counts = np.diff(self._costs.data.member_bounds)
        limits = block_counts
        if cursor.blocks and len(cursor.blocks) == len(block_counts):
            limits = np.minimum(cursor.blocks, block_counts)
        indices_in_member = concatenate_ranges(np.zeros_like(block_counts), block_counts)
        return indices_in_member < np.repeat(limits, block_counts)

    def _get_entry(self, cursor: Cursor) -> tuple[LengthStats, EpochPlanner | Phases]:
        block_mask = self.get_block_mask(cursor)
        key = np.packbits(block_mask).tobytes()
        if key not in self._cache:
            stats = self._stats
            if not block_mask.all():
                stats = stats.restrict(block_mask)
            if self._augmenter:
                stats.length_sample = self._augmenter.run_trial(stats)
            self._cache[key] = self._create_entry(stats)
        return self._cache[key]

    def _create_entry(self, stats: LengthStats) -> tuple[LengthStats, EpochPlanner | Phases]:
        mix = self._mix
        options = stats.options
        if options.pack and options.yields_batches and stats.length_sample:
            # This limit affects the order, so it depends on neither later phases nor appends.
            sample_count = count_max_augmented_samples(stats.length_sample, options)
            options = replace(options, max_packed_samples=sample_count)
            stats = stats.with_lengths(options, None)
        if mix:
            return self._create_mix_entry(stats, mix)
        sources = EpochSources(self._costs.data.source_bounds, [1], is_mix=False)
        estimated = None
        if stats.sample_count > MAX_COUNTED_SAMPLES and not options.concatenates:
            estimated = self._add_estimator(stats, sources, stats.sample_count)
        if estimated:
            return estimated, PlainEpochPlanner(estimated)
        if options.padding_free:
            stats = add_budgets(self._costs, stats, sources, False)
        planner = PlainEpochPlanner(stats, self._load_window_counts(stats))
        # Only a mix counts batches again, and every worker gets a copy of the planner.
        stats.side_lengths = None
        return stats, planner

    def _create_mix_entry(
        self, stats: LengthStats, mix: Mix
    ) -> tuple[LengthStats, EpochPlanner | Phases]:
        options = stats.options
        sizes = self._measure_sources(stats)
        # Later phases have no effect, because their weights may change during a run.
        shares, sample_count = mix.compute_shares(sizes, 0)
        bounds = self._costs.data.source_bounds
        sources = EpochSources(bounds, list(map(float, shares)), is_mix=True)
        has_pools = options.shuffle or options.one_source_per_batch
        # Measured budgets are the more exact ones.
        is_measured = options.padding_free and stats.sample_count <= MAX_COUNTED_SAMPLES
        if is_measured:
            stats = add_budgets(self._costs, stats, sources, has_pools)

        quotas = zip(mix.compute_counts(shares, sample_count), sizes, strict=True)
        has_equal_epochs = not any(quota % max(size.samples, 1) for quota, size in quotas)
        max_counted = MAX_COUNTED_SAMPLES if has_equal_epochs else MAX_COUNTED_MIX_SAMPLES
        max_reserve = _MAX_LARGE_RESERVE if sample_count > MAX_COUNTED_SAMPLES else _MAX_RESERVE
        if options.padding_free and not is_measured:
            # The alternative is a bound from the costs, which reserves more.
            max_counted = 0
            max_reserve = _MAX_LARGE_RESERVE
        estimated = None
        if sample_count > max_counted:
            estimated = self._add_estimator(stats, sources, sample_count)
        if estimated:
            planner = self._policy.create_mix_planner(mix, estimated, sizes, self._costs)
            assert isinstance(planner, Phases)
            if planner.first_planner.reserve <= max_reserve:
                return estimated, planner
        if options.padding_free and not is_measured:
            stats = add_budgets(self._costs, stats, sources, has_pools)
        return stats, self._policy.create_mix_planner(mix, stats, sizes, self._costs)

    def _add_estimator(
        self, stats: LengthStats, sources: EpochSources, sample_count: int
    ) -> LengthStats | None:
        """Return a copy of `stats` with an estimator, if the shape needs one and it is safe."""
        options = stats.options
        if not (options.yields_batches and options.shape.needs_exact_count):
            return None
        # No block total bounds the lengths of drawn texts.
        if self._costs.draws_texts or not can_estimate(stats, sources, sample_count):
            return None
        if options.padding_free:
            return estimate_filled_batches(self._costs, stats, sources)
        # With an augmentation, a limit on the samples of a batch may add rows.
        if stats.length_sample:
            return None
        stats = stats.with_lengths(options, None)
        stats.estimator = create_packed_estimator(stats, sources)
        return stats if stats.estimator else None

    def _load_window_counts(self, stats: LengthStats) -> Array | None:
        """Return the stored batch counts of a large dataset's windows, if they must be counted."""
        options = stats.options
        if not (options.yields_batches and is_large(stats.sample_count)):
            return None
        members = self._costs.data.members
        views = [member for member in members if isinstance(member, View)]
        contents: object
        if stats.side_lengths:
            length_hash = compute_hex_hash(stats.side_lengths.values.ravel().data)
            contents = (length_hash, compute_hex_hash(stats.block_samples.tobytes()))
        elif options.pack and len(views) == len(members):
            contents = ([view.describe_contents() for view in views], self._costs.by_member)
        else:
            return None
        block_hash = compute_hex_hash(stats.block_bytes.tobytes())
        [chunk] = iter_stored_chunks(
            make_key("window batches", contents, options, block_hash),
            lambda: [{"counts": PlainEpochPlanner(stats).window_batch_counts}],
        )
        return chunk["counts"]

    def _measure_sources(self, stats: LengthStats) -> list[SourceSize]:
        assert self._mix
        block_tokens = np.zeros_like(stats.block_samples)
        # Counting tokens may read the shards' footers, so only weights by token pay for it.
        if self._mix.uses_unit("tokens"):
            block_tokens = self._costs.sum_kept_samples(
                self._stats, self._costs.count_tokens, "tokens"
            )
            # The sums cover all blocks, but `stats` excludes those appended after the epoch began.
            block_tokens[stats.block_samples == 0] = 0
        first_blocks = self._costs.data.source_bounds[:-1]
        sample_counts = np.add.reduceat(stats.block_samples, first_blocks).tolist()
        token_counts = np.add.reduceat(block_tokens, first_blocks).tolist()
        loss_counts = self._count_loss_tokens(stats) or [0] * len(sample_counts)
        return list(map(SourceSize, sample_counts, token_counts, loss_counts))

    def get_loss_tokens(self, cursor: Cursor) -> list[int]:
        """Return each source's loss tokens in the cursor's epoch, if a mix is weighted by them."""
        if not self._counts_loss_tokens:
            return []
        stats, _ = self._get_entry(cursor)
        return self._count_loss_tokens(stats)

    @property
    def _counts_loss_tokens(self) -> bool:
        return bool(self._mix and self._mix.uses_unit("loss_tokens"))

    def _count_loss_tokens(self, stats: LengthStats) -> list[int]:
        if not self._counts_loss_tokens:
            return []
        # Counting reads blocks, so it is done once for each set of them.
        key = np.packbits(stats.block_samples > 0).tobytes()
        if key not in self._loss_tokens:
            counter = LossTokenCounter(self._costs, stats, self._augmenter)
            self._loss_tokens[key] = counter.count_by_source()
        return self._loss_tokens[key]


class SampleCounts:
    """The samples that the layout and the options drop or truncate.

    Attributes:
        dropped_count: The samples that are dropped, the undesirable ones included.
        truncated_count: The samples that are truncated before any augmentation.
    """

    def __init__(
        self,
        costs: SampleCosts,
        stats: LengthStats,
        augmenter: Augmenter | None,
        planners: EpochPlanners,
        undesirable_count: int,
    ) -> None:
        self._costs = costs
        self._stats = stats
        self._augmenter = augmenter
        self._planners = planners
        self._undesirable_count = undesirable_count
        self._truncation_by_epoch: dict[int, tuple[int, int]] = {}
        self.dropped_count = costs.data.sample_count - stats.sample_count + undesirable_count
        views = [member for member in costs.data.members if isinstance(member, CandidateView)]
        self._candidate_views = views
        self.dropped_count += sum(view.dropped_count for view in views)
        self.truncated_count, self._truncated_tokens = self._count_stored_truncation()

    def count_truncation(self, epoch: int) -> tuple[int, int]:
        """Return the samples that are truncated in `epoch`, and the tokens that they lose."""
        if not self._augmenter or not (self.truncated_count or self._augmenter.can_add_truncation):
            return self.truncated_count, self._truncated_tokens
        # This reads the entire dataset, so the result is cached.
        if epoch not in self._truncation_by_epoch:
            planned_options = self._planners.get_planner(Cursor(epoch)).options
            counts = self._augmenter.count_truncated(self._stats, epoch, planned_options)
            self._truncation_by_epoch[epoch] = counts
        return self._truncation_by_epoch[epoch]

    def log_warnings(self) -> None:
        """Log how many samples are truncated or dropped."""
        stats = self._stats
        if self.truncated_count or stats.over_length_count:
            self._log_count(
                self.truncated_count or stats.over_length_count, self._describe_over_length()
            )
        if self._undesirable_count:
            _log.warning(
                "%s: %s samples have label=false, which marks an undesirable answer in KTO's "
                "format, and are dropped. If the label means something else, pass "
                "Causal(drop_undesirable=False).",
                self._costs.data.name,
                f"{self._undesirable_count:,}",
            )
        for view in self._candidate_views:
            view.log_warnings()
        if stats.unusable_count:
            reason = "have nothing to learn, or not within the limits of length, and are dropped"
            self._log_count(stats.unusable_count, reason)

    def _log_count(self, sample_count: int, reason: str) -> None:
        data = self._costs.data
        unit = "samples"
        if self._stats.options.too_long == "split":
            unit = "pieces of samples"
        total = f"of {data.sample_count:,} {unit}"
        _log.warning("%s: %s %s %s.", data.name, f"{sample_count:,}", total, reason)

    def _describe_over_length(self) -> str:
        stats = self._stats
        limit = f"max_length={stats.options.max_length}"
        if not self.truncated_count:
            return f"are longer than {limit}, and are dropped"
        if self.truncated_count != stats.over_length_count:
            limit = "the limit of their side"
        reason = f"are longer than {limit}, and are truncated"
        if stats.truncated_token_count:
            total = f"{stats.token_count:,} tokens"
            row_counts = [
                len(self._costs.get_row_templates(variant)) for variant in self._costs.variants
            ]
            # The histograms count only the longest row of each sample.
            if max(row_counts) > 1:
                total = f"their longest rows' {total}"
            fraction = stats.truncated_token_count / stats.token_count
            reason += f", which loses {stats.truncated_token_count:,} of {total} ({fraction:.0%})"
        return reason

    def _count_stored_truncation(self) -> tuple[int, int]:
        length_functions = self._costs.collator.costs
        max_length = self._stats.options.max_length
        # The histograms suffice unless a row has a separate limit, such as `max_source_length`.
        if not any(term.max_length for function in length_functions for term in function.terms):
            return self._stats.truncated_count, self._stats.truncated_token_count

        def mark_truncated(variant: int, lengths: Lengths) -> Array:
            return find_truncated_samples(length_functions[variant].terms, max_length, lengths)

        def count_lost_tokens(variant: int, lengths: Lengths) -> Array:
            return count_truncated_tokens(length_functions[variant].terms, max_length, lengths)

        sample_counts = self._costs.sum_kept_samples(self._stats, mark_truncated, "truncated")
        token_counts = self._costs.sum_kept_samples(self._stats, count_lost_tokens, "lost tokens")
        return int(sample_counts.sum()), int(token_counts.sum())
