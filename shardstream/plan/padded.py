"""The batch shape with one sample in each row."""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from shardstream.plan.rng import Draw
from shardstream.plan.shape import BatchShape, PaddingConfig, Placement, WorkFunction
from shardstream.ragged import Array

# Under `max_tokens`, a window has at most one pool for each `_BATCHES_PER_POOL` batches, but it
# may always have `_MIN_POOL_LIMIT` pools.
_BATCHES_PER_POOL = 8
_MIN_POOL_LIMIT = 48
_UNLIMITED = 2**62


class PaddedShape(BatchShape):
    """A batch is a slice of the sorted samples, padded to its longest or to an allowed width."""

    has_row_per_sample = True

    def validate_options(self) -> None:
        self.options.validate_padded_width(min(self.options.pad_to, default=0))

    def compute_capacities(self, counts: Array) -> Array:
        options = self.options
        capacities = np.full(len(counts), min(options.batch_size or _UNLIMITED, _UNLIMITED))
        if not options.max_tokens:
            return capacities
        widths = options.compute_widths(np.arange(len(counts)))
        if options.coarse_buckets:
            widths = self._widen_to_classes(widths, counts)
        return np.asarray(np.minimum(capacities, min(options.max_tokens, _UNLIMITED) // widths))

    def _widen_to_classes(self, widths: Array, counts: Array) -> Array:
        """Return, by cost, the width of the longest sample in its class: any batch may hold it."""
        _, classes = np.unique(self.options.compute_length_classes(widths), return_inverse=True)
        max_widths = np.zeros(classes[-1] + 1, np.int64)
        np.maximum.at(max_widths, classes[counts > 0], widths[counts > 0])
        return np.asarray(np.maximum(widths, max_widths[classes]))

    def compute_batch_fractions(self, costs: Array, capacities: Array) -> Array:
        return np.asarray(1 / capacities[costs])

    def count_batches(self, pools: Sequence[Array], capacities: Array) -> int:
        return sum(len(self.compute_sorted_sizes(counts, capacities)) for counts in pools)

    def limit_pool_counts(self, pool_counts: Array, batch_counts: Array) -> Array:
        if not self.options.max_tokens:
            return pool_counts
        limits = (batch_counts // _BATCHES_PER_POOL).clip(_MIN_POOL_LIMIT)
        return np.asarray(np.minimum(pool_counts, limits))

    def cut_batches(
        self, pools: Sequence[Array], capacities: Array, draw: Draw
    ) -> tuple[Array, None]:
        sizes = [self.compute_sorted_sizes(counts, capacities) for counts in pools]
        return np.concatenate(sizes), None

    def place_samples(
        self, lengths: Mapping[str, Array], bounds: Array, padding: PaddingConfig
    ) -> dict[str, Placement]:
        sizes = np.diff(bounds)
        side_widths = self._compute_widths(lengths, bounds)
        max_widths = reduce(np.maximum, side_widths.values())
        heights = self._compute_heights(sizes, max_widths, padding)
        # The rows of a preference go into one tensor, and `shapes` gives all tensors one width.
        if self.options.rows_per_sample > 1 or padding.has_fixed_shapes:
            side_widths = dict.fromkeys(side_widths, max_widths)
        row_indices = np.arange(bounds[-1]) - bounds[:-1].repeat(sizes)
        placements = {}
        for name, widths in side_widths.items():
            if name in padding.max_widths:
                widths = np.minimum(widths, padding.max_widths[name])
            row_widths = widths.repeat(sizes)
            starts = row_indices * row_widths
            if name in padding.left_sides:
                starts += row_widths - lengths[name]
            shapes = np.stack([heights, widths], 1)
            placements[name] = Placement(lengths[name], starts, bounds, shapes, heights - sizes)
        return placements

    def _compute_widths(self, lengths: Mapping[str, Array], bounds: Array) -> dict[str, Array]:
        """Return, for each side, the width that each batch needs."""
        return {
            name: self.options.compute_widths(np.maximum.reduceat(side_lengths, bounds[:-1]))
            for name, side_lengths in lengths.items()
        }

    def _compute_heights(self, sizes: Array, widths: Array, padding: PaddingConfig) -> Array:
        """Return the rows of each batch, blank ones included."""
        multiple = self.options.rows_multiple_of
        if not padding.adds_blank_rows or not (padding.has_fixed_shapes or multiple > 1):
            return sizes
        heights: Array = np.maximum(self._compute_max_heights(widths), sizes)
        if padding.has_fixed_shapes:
            return heights
        return np.asarray(np.minimum(heights, sizes + -sizes % multiple))

    def _compute_max_heights(self, widths: Array) -> Array:
        return np.array([self.options.compute_max_rows(width) for width in widths.tolist()])

    def place_sequences(self, samples: Placement) -> Placement:
        return samples

    def estimate_work(
        self,
        lengths: Mapping[str, Array],
        bounds: Array,
        padding: PaddingConfig,
        work_function: WorkFunction,
    ) -> Array:
        heights = np.diff(bounds)
        side_widths = self._compute_widths(lengths, bounds)
        if padding.has_fixed_shapes:
            max_widths = reduce(np.maximum, side_widths.values())
            side_widths = dict.fromkeys(side_widths, max_widths)
            heights = self._compute_max_heights(max_widths)
        return np.asarray(work_function(side_widths) * heights)
