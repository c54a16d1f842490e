"""The augmented samples of a window, and batching them within the plan's batch quota."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardstream.errors import OptionError
from shardstream.format.block import Block
from shardstream.plan.batcher import Batcher, WindowContents, compute_pool_histograms
from shardstream.plan.fill import FillSamples, count_reference_batches
from shardstream.plan.options import BatchingConfig
from shardstream.plan.rng import (
    Draw,
)
from shardstream.ragged import Array, compute_offsets

_OPT_IN_REMEDY = (
    "If a sample is valid data as it is stored, set the attribute f.allow_unaugmented = True on "
    "the function instead, which keeps saved states valid."
)
_log = logging.getLogger("shardstream")


class QuotaError(OptionError):
    """The samples of a window need more batches than the plan has for it."""


class AugmentedRun(NamedTuple):
    """Consecutive samples of one member, before and after augmentation."""

    member_index: int
    stored: Block
    stored_costs: Array
    augmented: Block
    augmented_costs: Array
    is_unfit: Array  # by sample: whether no batch can hold its augmented form
    allows_stored: bool
    # By sample and side. They have no sides unless batches are padding-free.
    stored_sides: Array
    augmented_sides: Array


class AugmentedSamples:
    """The augmented samples of a window.

    Args:
        runs: The samples. A row is an index into their concatenation.
        rows: The row of each of the window's samples.
        indices: By row, the index of the sample in its dataset.
    """

    def __init__(self, runs: Sequence[AugmentedRun], rows: Array, indices: Array) -> None:
        self.runs = runs
        self.rows = rows
        self.indices = indices
        self.member_indices = np.array([run.member_index for run in runs])
        self._is_unfit = np.concatenate([run.is_unfit for run in runs])
        self._allows_stored = np.concatenate(
            [np.full(len(run.stored_costs), run.allows_stored) for run in runs]
        )
        self.stored_costs = np.concatenate([run.stored_costs for run in runs])
        augmented_costs = np.concatenate([run.augmented_costs for run in runs])
        # An unfit sample is delivered as stored or raises, so its stored cost is planned for.
        self.augmented_costs = np.where(self._is_unfit, self.stored_costs, augmented_costs)
        self.stored_sides = np.concatenate([run.stored_sides for run in runs])
        augmented_sides = np.concatenate([run.augmented_sides for run in runs])
        self.augmented_sides = np.where(self._is_unfit[:, None], self.stored_sides, augmented_sides)

    def find_undeliverable(self) -> Array:
        """Return the indices of the samples that fit no batch and have no stored fallback."""
        return np.asarray(self.indices[self._is_unfit & ~self._allows_stored])

    def build_blocks(self, unaugmented_rows: Array | None) -> list[Block]:
        """Return a block for each run, with unfit samples and `unaugmented_rows` as stored."""
        check_deliverable(self.find_undeliverable())
        is_stored = self._is_unfit.copy()
        remedy = "Raise max_length or max_tokens."
        if unaugmented_rows is not None and len(unaugmented_rows):
            is_stored[unaugmented_rows] = True
            remedy = "To plan more batches, give the function an attribute, as in f.growth = 1.5."
        if is_stored.any():
            _log.warning(
                "%s of a window's %s samples come as they are stored: once augmented, they had "
                "nothing to learn, or exceeded the length limits or the planned batch count. %s",
                f"{is_stored.sum():,}",
                f"{len(is_stored):,}",
                remedy,
            )
        run_offsets = compute_offsets([len(run.stored_costs) for run in self.runs])
        masks = np.split(is_stored, run_offsets[1:-1])
        return [restore_samples(run, mask) for run, mask in zip(self.runs, masks, strict=True)]

    def plan_batches(
        self, contents: WindowContents, max_batches: int, options: BatchingConfig, draw: Draw
    ) -> WindowContents:
        """Return `contents` with the sizes of at most `max_batches` batches.

        If the samples need more, those whose cost has grown most stay unaugmented, where their
        fallback allows that.
        """
        costs = self.augmented_costs.copy()
        for reverted_rows in self._iterate_reversions(self.augmented_costs - self.stored_costs):
            costs[reverted_rows] = self.stored_costs[reverted_rows]
            widths = np.minimum(costs, options.max_length or 2**30)[self.rows]
            batcher = Batcher(np.bincount(widths), options, len(widths))
            histograms = compute_pool_histograms(widths, contents.pools)
            sizes, packing = batcher.cut_measured_batches(histograms, draw, max_batches)
            if len(sizes) <= max_batches:
                return replace(contents, sizes=sizes, packing=packing, unaugmented=reverted_rows)
        raise _make_overflow_error(
            len(sizes), max_batches, ", or use batch_size instead of max_tokens"
        )

    def fit_side_lengths(
        self, contents: WindowContents, max_batches: int, options: BatchingConfig
    ) -> tuple[WindowContents, Array]:
        """Return `contents`, and side lengths with which it fills `max_batches` at most.

        Samples stay unaugmented as in `plan_batches`.
        """
        assert options.budgets
        lengths = self.augmented_sides.copy()
        growth = (lengths - self.stored_sides).clip(0).sum(1)
        for reverted_rows in self._iterate_reversions(growth):
            lengths[reverted_rows] = self.stored_sides[reverted_rows]
            candidates = [lengths]
            if len(reverted_rows) == np.count_nonzero(growth):
                # Shorter samples can fill worse by chance, and the plan has counted stored lengths.
                candidates.append(self.stored_sides)
            for sides in candidates:
                samples = FillSamples(
                    sides[self.rows], contents.pools, options.one_source_per_batch
                )
                batch_count = count_reference_batches(samples, options.budgets)
                if batch_count <= max_batches:
                    return replace(contents, unaugmented=reverted_rows), samples.lengths
        raise _make_overflow_error(batch_count, max_batches, "")

    def _iterate_reversions(self, growth: Array) -> Iterator[Array]:
        """Yield no rows, and then more and more of those with the highest `growth`."""
        yield np.zeros(0, np.int64)
        # A sample without a stored fallback counts as not grown, so it is never reverted.
        growth = growth * self._allows_stored
        grown_rows = np.argsort(-growth, kind="stable")[: (growth > 0).sum()]
        reverted_count = 0
        while reverted_count < len(grown_rows):
            # The count grows geometrically, since each attempt batches the entire window.
            reverted_count += reverted_count // 2 + 1 + len(grown_rows) // 64
            yield grown_rows[:reverted_count]


def _make_overflow_error(batch_count: int, max_batches: int, alternative: str) -> QuotaError:
    return QuotaError(
        f"Once augmented, a window needs {batch_count:,} batches, but the plan has "
        f"{max_batches:,}. Plan for more with an attribute on the function, such as "
        f"f.growth = 1.5{alternative}. {_OPT_IN_REMEDY}"
    )


def restore_samples(run: AugmentedRun, is_stored: Array) -> Block:
    """Return the run's augmented block, with the stored sample wherever `is_stored` is true."""
    rows = np.flatnonzero(is_stored)
    if not len(rows):
        return run.augmented
    columns = run.augmented.items()
    return {name: column.replace(rows, run.stored[name].take(rows)) for name, column in columns}


def check_deliverable(undeliverable_indices: Array) -> None:
    """Raise `OptionError` if `undeliverable_indices` names any sample."""
    if len(undeliverable_indices):
        raise OptionError(
            f"In every attempt, augment leaves sample {undeliverable_indices[0]:,} with nothing to "
            "learn, or too long for max_tokens, the widest shape or max_length. Raise the limit, "
            'set a max_length with too_long="truncate", or change the function. '
            f"{_OPT_IN_REMEDY}"
        )
