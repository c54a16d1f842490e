"""`BatchShape`: how samples are grouped into batches, and where they lie in a batch's tensors.

The planner and the collator ask the shape, which is `BatchingConfig.shape`, and never test its
class. The subclasses are in `padded.py`, `packed.py`, `concatenated.py` and `padding_free.py`.
"""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from shardstream.plan.rng import Draw
from shardstream.ragged import Array, ceil_div, compute_offsets, concatenate_ranges

if TYPE_CHECKING:
    from shardstream.plan.options import BatchingConfig

# Consecutive batches that get one size, so that they can swap samples to separate duplicates.
GROUP_BATCHES = 4

# Maps the widths of each side, by sample or by batch, to a model's work for one sample.
WorkFunction = Callable[[Mapping[str, Array]], Array]


@dataclass(frozen=True)
class PaddingConfig:
    """The padding settings of a layout that do not affect the plan. A side is a template."""

    has_fixed_shapes: bool  # the layout has `shapes`
    adds_blank_rows: bool
    left_sides: frozenset[str]  # the sides that are padded on the left
    max_widths: Mapping[str, int]  # by side, where it is less than the width of the others


@dataclass(frozen=True)
class Placement:
    """Where the samples of one side lie in consecutive batches. All arrays are int64.

    Raises:
        IndexError: `bounds` does not partition the samples. The kernel relies on this check.
    """

    lengths: Array  # by sample
    starts: Array  # by sample: its first index in the flattened tensor of its batch
    bounds: Array  # batch `b` holds the samples `bounds[b]:bounds[b + 1]`
    shapes: Array  # by batch: its height and its width
    blank_counts: Array  # by batch: the blank rows that count as samples of length 0
    # If nonzero, a length that no sequence exceeds, and that is equal in all batches.
    max_sequence_length: int = 0

    def __post_init__(self) -> None:
        bounds = self.bounds
        if self.lengths.shape != self.starts.shape:
            raise IndexError("Each sample needs a start and a length.")
        is_increasing = (bounds[:-1] < bounds[1:]).all()
        if not (is_increasing and bounds[0] == 0 and bounds[-1] == len(self.starts)):
            raise IndexError(f"bounds must partition {len(self.starts):,} samples, got {bounds}.")

    def get_limits(self) -> Array:
        """Return, by sample, the start of the next one, or else the size of its batch."""
        limits = np.empty_like(self.starts)
        limits[:-1] = self.starts[1:]
        limits[self.bounds[1:] - 1] = self.shapes.prod(1)
        return limits


@dataclass(frozen=True)
class BatchShape(ABC):
    """A shape counts batches from histograms, arranges a window, and places samples.

    In a histogram, `counts[c]` samples have cost `c`. A pool is the histogram of samples that are
    sorted together. `capacities[c]` is the number of samples in a batch whose longest has cost `c`.
    """

    options: BatchingConfig

    # Row `i` of every tensor is sample `i`. Otherwise the shape has a token capacity, and the
    # lengths of the samples decide how many fit.
    has_row_per_sample: ClassVar[bool]

    @property
    def needs_exact_count(self) -> bool:
        """Whether the planner counts each window's batches, as no bound is tight enough.

        Epochs with the same samples then keep the same windows.
        """
        return False

    @abstractmethod
    def validate_options(self) -> None:
        """Raise `OptionError` if the options do not define batches of this shape."""

    @property
    def has_single_row(self) -> bool:
        """Whether the shape puts all samples of a batch in one row."""
        return False

    # Counting batches

    @abstractmethod
    def compute_capacities(self, counts: Array) -> Array:
        """Return `capacities` for the costs of a histogram."""

    @abstractmethod
    def compute_batch_fractions(self, costs: Array, capacities: Array) -> Array:
        """Return the fraction of a batch that a sample of each of `costs` takes."""

    @abstractmethod
    def count_batches(self, pools: Sequence[Array], capacities: Array) -> int:
        """Return the number of batches that `cut_batches` gives."""

    @abstractmethod
    def limit_pool_counts(self, pool_counts: Array, batch_counts: Array) -> Array:
        """Return, by window, how many of the pools are worth the padding that small pools add."""

    @property
    def group_size(self) -> int:
        """The number of consecutive batches to which `compute_sorted_sizes` gives one size."""
        if self.options.separates_texts and self.options.max_tokens:
            return GROUP_BATCHES
        return 1

    def compute_sorted_sizes(self, counts: Array, capacities: Array) -> Array:
        """Return the sizes of the fewest batches that are slices of the sorted pool `counts`."""
        if self.group_size == 1:
            return compute_greedy_sizes(counts, capacities)
        # Size whole groups, and then cut each into batches of its longest sample's capacity.
        group_sizes = compute_greedy_sizes(counts, capacities * self.group_size)
        sorted_costs = np.arange(len(counts))[::-1].repeat(counts[::-1])
        group_capacities = capacities[sorted_costs[compute_offsets(group_sizes)[:-1]]]
        sizes = group_capacities.repeat(ceil_div(group_sizes, group_capacities))
        sizes[-1] -= sizes.sum() - group_sizes.sum()
        return sizes

    # Arranging a window

    def compute_sort_keys(self, lengths: Sequence[Array], epoch: int) -> list[Array]:
        """Return the keys, the primary one last, by which a shuffled pool is sorted.

        `lengths` has an array for each side. By default the longest samples come first, and those
        of one width go by the difference between their sides.
        """
        options = self.options
        if options.coarse_buckets:
            classes = options.compute_length_classes(
                options.compute_widths(reduce(np.maximum, lengths))
            )
            return [classes.max() - classes]
        widths = [options.compute_widths(side) for side in lengths]
        if options.pad_to_multiple_of > 1:
            widths = [side // options.pad_to_multiple_of for side in widths]
        max_widths = reduce(np.maximum, widths)
        keys = [max_widths.max() - max_widths]
        if len(widths) > 1:
            # The direction alternates, so that a batch across two widths holds similar samples.
            directions = 1 - 2 * ((max_widths + epoch % 2) & 1)
            differences = (widths[0] - widths[1]) * directions
            keys.insert(0, differences - differences.min())
        return keys

    @abstractmethod
    def cut_batches(
        self, pools: Sequence[Array], capacities: Array, draw: Draw
    ) -> tuple[Array, Array | None]:
        """Return the batch sizes, and the permutation of the sorted samples, if there is one."""

    def widen_short_samples(self, pools: Sequence[Array], sizes: Array) -> list[Array] | None:
        """Return histograms to cut instead of `pools`, if their batches have too many samples.

        `sizes` is the result of `cut_batches` for `pools`.
        """
        return None

    # Placing samples

    @abstractmethod
    def place_samples(
        self, lengths: Mapping[str, Array], bounds: Array, padding: PaddingConfig
    ) -> dict[str, Placement]:
        """Return the placement of each side. Batch `b` has samples `bounds[b]:bounds[b + 1]`."""

    @abstractmethod
    def place_sequences(self, samples: Placement) -> Placement:
        """Return the ranges that a model takes for sequences: in each, positions start at 0."""

    @abstractmethod
    def estimate_work(
        self,
        lengths: Mapping[str, Array],
        bounds: Array,
        padding: PaddingConfig,
        work_function: WorkFunction,
    ) -> Array:
        """Return a model's work for each batch. The other arguments are as in `place_samples`."""


def compute_greedy_sizes(counts: Array, capacities: Array) -> Array:
    """Return the sizes of the fewest batches that hold `counts`, longest samples first."""
    costs = np.flatnonzero(counts)[::-1]
    batch_counts = []
    free_rows = 0
    for count, capacity in zip(counts[costs].tolist(), capacities[costs].tolist(), strict=True):
        # The samples first fill the free rows of the previous batch. The division rounds up.
        batch_count = max(0, -((free_rows - count) // capacity))
        free_rows += batch_count * capacity - count
        batch_counts.append(batch_count)
    sizes = np.repeat(capacities[costs], batch_counts)
    sizes[-1] -= free_rows
    return sizes


def split_batches(sizes: Array, extra_count: int) -> tuple[Array, Array, Array]:
    """Split batches of `sizes` evenly into `extra_count` more, largest parts first.

    Returns:
        For each part: the index of its batch, its first row in that batch, and its size.
    """
    part_counts = np.ones(len(sizes), np.int64)
    # Only the `extra_count` largest batches can be split. A sorted list is a valid heap, and ties
    # go to the earlier batch.
    candidates = np.argsort(-sizes, kind="stable")[:extra_count].tolist()
    heap = [(-float(sizes[index]), index) for index in candidates]
    for _ in range(extra_count):
        largest = heap[0][1]
        part_counts[largest] += 1
        heapq.heapreplace(heap, (-float(sizes[largest] / part_counts[largest]), largest))
    batches = np.arange(len(sizes)).repeat(part_counts)
    quotients, remainders = np.divmod(sizes, part_counts)
    part_indices = concatenate_ranges(np.zeros_like(part_counts), part_counts)
    # The first `remainder` parts of a batch get one more row.
    part_sizes = quotients[batches] + (part_indices < remainders[batches])
    first_rows = compute_offsets(part_sizes)[:-1] - compute_offsets(sizes)[batches]
    return batches, first_rows, part_sizes
