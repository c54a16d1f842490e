"""The batch shape in which each side of a batch is one row of samples end to end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardstream.errors import OptionError
from shardstream.plan.rng import Draw
from shardstream.plan.shape import BatchShape, PaddingConfig, Placement, WorkFunction
from shardstream.ragged import Array, ceil_div

# A bound from histograms has a few spare batches for each pool, so pools must be this large.
_BATCHES_PER_POOL = 256


@dataclass(frozen=True)
class Budgets:
    """The limits of every padding-free batch. The mappings are by side, in the layout's order.

    Attributes:
        token_counts: The width of each side's row.
        max_lengths: The length that no sample exceeds. It is at most the side's token count.
        max_sample_count: The number of samples that no batch exceeds.
        is_measured: Whether batches are counted from the lengths of all sides. Otherwise they are
            counted from costs, as if each sample were as long as its cost on every side.
    """

    token_counts: Mapping[str, int]
    max_lengths: Mapping[str, int]
    max_sample_count: int
    is_measured: bool

    def compute_capacities(self, widths: Array) -> Array:
        """Return how many samples fit a batch if all their sides have one of `widths`."""
        min_token_count = min(self.token_counts.values())
        return np.asarray((min_token_count // widths).clip(1, self.max_sample_count))


class PaddingFreeShape(BatchShape):
    """Every batch has one row for each side, whose width is that side's budget.

    Histograms give only an upper bound of the batches. `plan/fill.py` makes the real ones, from
    the lengths of a loaded window.
    """

    has_row_per_sample = False

    @property
    def budgets(self) -> Budgets:
        """The budgets. Those of `Collator.options` are always set."""
        assert self.options.budgets
        return self.options.budgets

    @property
    def segment_count(self) -> int:
        """The segments of each side: one for each sample, and enough to cover a row of padding."""
        budgets = self.budgets
        padding_counts = [
            ceil_div(token_count, budgets.max_lengths[side])
            for side, token_count in budgets.token_counts.items()
        ]
        return int(budgets.max_sample_count + max(padding_counts))

    @property
    def needs_exact_count(self) -> bool:
        return self.budgets.is_measured

    @property
    def group_size(self) -> int:
        return 1

    @property
    def has_single_row(self) -> bool:
        return True

    def validate_options(self) -> None:
        options = self.options
        if not options.max_tokens:
            raise OptionError(
                "padding_free=True needs max_tokens, the width of a batch's longest row. "
                "batch_size only limits the number of samples in that row."
            )
        if options.pack:
            raise OptionError("pack and padding_free=True are different layouts. Omit one of them.")
        if options.bucket:
            raise OptionError(
                "padding_free=True draws batches at random, and has no padding for bucket=True to "
                "save. Omit bucket."
            )
        if options.pad_to or options.pad_to_multiple_of > 1 or options.rows_multiple_of > 1:
            raise OptionError(
                "padding_free=True gives all batches one shape. Omit padding, shapes, "
                "pad_to_multiple_of and rows_multiple_of."
            )
        options.validate_padded_width(options.max_tokens)

    # Counting batches

    def compute_capacities(self, counts: Array) -> Array:
        return self.budgets.compute_capacities(self.options.compute_widths(np.arange(len(counts))))

    def compute_batch_fractions(self, costs: Array, capacities: Array) -> Array:
        return np.asarray(1 / capacities[costs])

    def count_batches(self, pools: Sequence[Array], capacities: Array) -> int:
        return sum(len(self.compute_sorted_sizes(counts, capacities)) for counts in pools)

    def limit_pool_counts(self, pool_counts: Array, batch_counts: Array) -> Array:
        limits = batch_counts
        if not self.budgets.is_measured:
            limits = batch_counts // _BATCHES_PER_POOL
        return np.asarray(np.minimum(pool_counts, limits.clip(1)))

    def cut_batches(
        self, pools: Sequence[Array], capacities: Array, draw: Draw
    ) -> tuple[Array, None]:
        sizes = [self.compute_sorted_sizes(counts, capacities) for counts in pools]
        return np.concatenate(sizes), None

    def estimate_work(
        self,
        lengths: Mapping[str, Array],
        bounds: Array,
        padding: PaddingConfig,
        work_function: WorkFunction,
    ) -> Array:
        return np.add.reduceat(work_function(lengths), bounds[:-1])

    # Placing samples

    def place_samples(
        self, lengths: Mapping[str, Array], bounds: Array, padding: PaddingConfig
    ) -> dict[str, Placement]:
        """The samples of a batch lie end to end, and each one that it lacks counts as blank."""
        budgets = self.budgets
        sizes = np.diff(bounds)
        blank_counts = budgets.max_sample_count - sizes
        placements = {}
        for side, side_lengths in lengths.items():
            max_length = budgets.max_lengths[side]
            # An attention kernel would give NaN for such a batch, and raise nothing.
            if side_lengths.max() > max_length or blank_counts.min() < 0:
                raise IndexError(
                    f"A batch of {sizes.max():,} samples, or a sample of {side_lengths.max():,} "
                    f"tokens on the side {side!r}, exceeds {budgets}."
                )
            starts = side_lengths.cumsum() - side_lengths
            starts -= starts[bounds[:-1]].repeat(sizes)
            shapes = np.full((len(sizes), 2), (1, budgets.token_counts[side]))
            placements[side] = Placement(
                side_lengths, starts, bounds, shapes, blank_counts, max_length
            )
        return placements

    def place_sequences(self, samples: Placement) -> Placement:
        """Each batch has a sequence for each sample, blank or not, and then those of padding."""
        sample_count = self.budgets.max_sample_count
        sizes = np.diff(samples.bounds)
        lengths = np.zeros((len(sizes), self.segment_count), np.int64)
        lengths[:, :sample_count][np.arange(sample_count) < sizes[:, None]] = samples.lengths
        # The padding is cut into pieces of the maximum length.
        max_length = samples.max_sequence_length
        padding_lengths = samples.shapes[:, 1] - lengths.sum(1)
        piece_starts = np.arange(self.segment_count - sample_count) * max_length
        lengths[:, sample_count:] = (padding_lengths[:, None] - piece_starts).clip(0, max_length)
        starts = lengths.cumsum(1) - lengths
        bounds = np.arange(len(sizes) + 1) * self.segment_count
        return replace(samples, lengths=lengths.ravel(), starts=starts.ravel(), bounds=bounds)
