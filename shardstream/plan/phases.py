"""The epochs of a mix, which all have the same batch count although their weights may differ.

The first phase of the schedule sets that count. A later phase takes as many samples as fill those
batches, and each source continues where it stopped. So no epoch depends on a later phase.
"""

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from shardstream.errors import OptionError
from shardstream.plan.batcher import check_widths
from shardstream.plan.cycles import Cycles
from shardstream.plan.mixed import MixedEpochPlanner, SourceQuotas
from shardstream.sources.mix import Mix, SourceSize, apportion_total

# The search for a phase's sample count ends at this fraction of the batches, or after this many
# attempts.
_MIN_FILL_FRACTION = 0.995
_MAX_ATTEMPTS = 5
# A packed mix has as many batches as the fullest of its first epochs needs. If the sample limit
# prevents counting them all, a relative margin is added.
_COUNTED_EPOCHS = 8
_MAX_COUNTED_SAMPLES = 2**21
_UNCOUNTED_MARGIN = 0.003
# Without an estimator, to reach an epoch of a packed mix, all earlier ones must be counted.
_MAX_PACKED_EPOCHS = 2**14


class Phases:
    """Gives the planner for each epoch of `mix`, whose sources have `cycles` and `sizes`."""

    def __init__(self, mix: Mix, cycles: Cycles, sizes: Sequence[SourceSize]) -> None:
        options = cycles.stats.options
        self._cycles = cycles
        self._phase_starts = mix.phases
        self._shares = [mix.compute_shares(sizes, epoch)[0] for epoch in self._phase_starts]
        # If every batch has one source and none may be short, quotas are whole batches.
        self._quota_multiple = 1
        if options.one_source_per_batch and options.drop_last and not options.padding_free:
            self._quota_multiple = options.batch_size or 1
        unit_count = max(mix.compute_shares(sizes, 0)[1] // self._quota_multiple, 1)
        is_used = np.any([mix.compute_counts(shares, unit_count) for shares in self._shares], 0)
        for (name, _), size, is_source_used in zip(mix.iter_leaves(), sizes, is_used, strict=True):
            if is_source_used and size.samples < self._quota_multiple:
                raise OptionError(
                    f"{name!r} has {size.samples:,} samples, too few for a batch of its own. Lower "
                    "batch_size, or omit drop_last."
                )
        if len(self._phase_starts) > 1:
            # A sample that fits no batch raises now, and not when its phase begins.
            counts = cycles.stats.restrict(is_used.repeat(np.diff(cycles.bounds))).counts
            check_widths(np.arange(len(counts)), counts, options)
        sample_count = unit_count * self._quota_multiple
        self.first_planner = self._create_planner(0, [0] * len(sizes), sample_count)
        # The quotas that have been computed so far, by increasing `first_epoch`.
        self._quotas = [self.first_planner.quotas]
        self._latest_planner = self.first_planner
        if self._is_single_epoch(self.first_planner.quotas):
            self._reserve_batches()

    def _create_planner(
        self, epoch: int, consumed_counts: Sequence[int], sample_count: int
    ) -> MixedEpochPlanner:
        shares: list[Fraction] = self._shares[bisect_right(self._phase_starts, epoch) - 1]
        unit_counts = apportion_total(shares, sample_count // self._quota_multiple)
        counts = [count * self._quota_multiple for count in unit_counts]
        return MixedEpochPlanner(self._cycles, SourceQuotas(counts, consumed_counts, epoch))

    def _is_single_epoch(self, quotas: SourceQuotas) -> bool:
        """Return whether the next epoch has other samples, which may pack into more batches."""
        remainders = np.remainder(quotas.counts, self._cycles.sizes.clip(1))
        return self.first_planner.has_fixed_windows and bool(remainders.any())

    def _reserve_batches(self) -> None:
        """Raise the batch count, so that later epochs rarely have to take fewer samples."""
        planner = self.first_planner
        counts = planner.quotas.counts
        epoch_count = min(_MAX_COUNTED_SAMPLES // planner.sample_count, _COUNTED_EPOCHS)
        batch_count = planner.batch_count
        if epoch_count < _COUNTED_EPOCHS:
            batch_count += int(batch_count * _UNCOUNTED_MARGIN)
        for epoch in range(1, epoch_count):
            quotas = SourceQuotas(counts, [epoch * count for count in counts], epoch)
            batch_count = max(batch_count, MixedEpochPlanner(self._cycles, quotas).batch_count)
        planner.batch_count = min(batch_count, planner.max_batch_count)

    def get_planner(self, epoch: int) -> MixedEpochPlanner:
        """Return the planner that is valid for `epoch`."""
        planner = self._latest_planner
        # Each entry of `_quotas` depends on the samples that the previous one consumed.
        while True:
            quotas = self._quotas[-1]
            stop_epoch = self._find_stop_epoch(quotas)
            if stop_epoch is None or stop_epoch > epoch:
                break
            if self._is_single_epoch(quotas) and epoch > _MAX_PACKED_EPOCHS:
                raise OptionError(
                    f"A padding-free or packed Mix has at most {_MAX_PACKED_EPOCHS:,} epochs, and "
                    f"this is epoch {epoch:,}. Raise epoch_samples."
                )
            consumed_counts = [
                consumed_count + int(stop_epoch - quotas.first_epoch) * count
                for consumed_count, count in zip(quotas.consumed_counts, quotas.counts, strict=True)
            ]
            planner = self._fit_planner(int(stop_epoch), consumed_counts)
            # A new list, so that a reference to the current one never sees a change.
            self._quotas = [*self._quotas, planner.quotas]
        index = bisect_right(self._quotas, epoch, key=lambda quotas: quotas.first_epoch) - 1
        quotas = self._quotas[index]
        if quotas is not planner.quotas:
            planner = self.first_planner
            if quotas.first_epoch:
                planner = MixedEpochPlanner(self._cycles, quotas)
        planner.batch_count = self.first_planner.batch_count
        self._latest_planner = planner
        return planner

    def _find_stop_epoch(self, quotas: SourceQuotas) -> int | None:
        """Return the first epoch for which `quotas` is not valid, if there is one."""
        if self._is_single_epoch(quotas):
            return quotas.first_epoch + 1
        return next((start for start in self._phase_starts if start > quotas.first_epoch), None)

    def _fit_planner(self, epoch: int, consumed_counts: Sequence[int]) -> MixedEpochPlanner:
        """Return a planner with no more batches than the first, and not many fewer."""
        first = self.first_planner
        planner = self._create_planner(epoch, consumed_counts, first.sample_count)
        batch_size = planner.options.fixed_rows
        if batch_size:
            # With bucket=False the batch size follows from the longest sample, so it can change.
            if batch_size == first.options.fixed_rows:
                return planner
            full_batch_count, remainder = divmod(first.sample_count, first.options.fixed_rows or 1)
            sample_count = full_batch_count * batch_size
            if remainder:
                sample_count += 1
            return self._create_planner(epoch, consumed_counts, sample_count)
        batch_count = first.batch_count
        # An epoch of the first phase never takes more samples than the first epoch.
        is_first_phase = bisect_right(self._phase_starts, epoch) == 1
        # One sample for each batch always fits, unless a sample can fill several batches.
        min_sample_count = 1 if planner.options.concatenates else batch_count
        best = None
        for attempt in itertools.count():
            fits = planner.batch_count <= batch_count
            if fits and (not best or planner.sample_count > best.sample_count):
                best = planner
            if best:
                is_full = best.batch_count >= _MIN_FILL_FRACTION * batch_count
                if is_first_phase or is_full or attempt >= _MAX_ATTEMPTS:
                    break
            sample_count = planner.sample_count * batch_count // planner.batch_count
            if not fits:
                if planner.sample_count <= min_sample_count:
                    break
                # The reduction grows by 1% with each attempt, so the loop ends.
                sample_count -= sample_count * max(attempt - 1, 0) // 100
            sample_count = max(sample_count, min_sample_count)
            planner = self._create_planner(epoch, consumed_counts, sample_count)
        if not best or best.max_batch_count < batch_count:
            raise OptionError(
                f"The samples of epoch {epoch:,} of the Mix are too long or too short for the "
                f"{batch_count:,} batches that every epoch has. Raise epoch_samples, so that no "
                "single sample is most of an epoch."
            )
        return best
