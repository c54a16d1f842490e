"""The orders of data that has no index: of files among lanes, of items, and of a window."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from shardstream.format.lengths import MAX_DENSE_COST
from shardstream.plan.batcher import Batcher, WindowContents, WindowPlan, compute_cost_ceiling
from shardstream.plan.budgets import check_side_lengths
from shardstream.plan.fill import Fill, FillSamples, count_reference_batches, fill_batches
from shardstream.plan.options import BatchingConfig
from shardstream.plan.rng import Draw, make_permutation
from shardstream.ragged import Array, compute_offsets, concatenate_ranges

# Lanes take whole files if none then has more than this multiple of the mean size.
_MAX_LOAD_RATIO = 1.15
# The consecutive items that `interleave_readers` takes from one reader.
_INTERLEAVE_ITEMS = 16
# The random values that `shuffle_items` draws at a time.
_DRAW_SIZE = 1024


def assign_files(sizes: Sequence[int], order: Sequence[int], lane_count: int) -> list[int] | None:
    """Return the lane of each file, or None if the `lane_count` lanes would be unbalanced.

    Files go by decreasing `sizes`, and ties in `order`, to the lane with the lowest load.
    """
    heap = [(0, lane) for lane in range(lane_count)]
    file_lanes = [0] * len(sizes)
    for file in sorted(order, key=lambda file: -sizes[file]):
        load, lane = heap[0]
        file_lanes[file] = lane
        heapq.heapreplace(heap, (load + sizes[file], lane))
    loads = [load for load, _ in heap]
    if min(loads) and max(loads) * lane_count <= _MAX_LOAD_RATIO * sum(sizes):
        return file_lanes
    return None


def interleave_readers[T](readers: Iterator[Iterator[T]], open_count: int) -> Iterator[T]:
    """Take items round-robin from `open_count` of `readers`, and replace each one that ends."""
    open_readers = deque(islice(readers, open_count))
    while open_readers:
        items = list(islice(open_readers[0], _INTERLEAVE_ITEMS))
        yield from items
        if len(items) == _INTERLEAVE_ITEMS:
            open_readers.rotate(-1)
        else:
            open_readers.popleft()
            open_readers.extend(islice(readers, 1))


def shuffle_items[T](items: Iterator[T], size: int, draw: Draw) -> Iterator[T]:
    """Shuffle `items` through a buffer of `size`. Each call of `draw` must give new bits."""
    buffer = list(islice(items, size))
    if len(buffer) == size:
        # `items` comes first, so that its end causes no further draw.
        for item, slot in zip(items, _draw_slots(size, draw), strict=False):
            yield buffer[slot]
            buffer[slot] = item
    for slot in make_permutation(draw(len(buffer))).tolist():
        yield buffer[slot]


def _draw_slots(size: int, draw: Draw) -> Iterator[int]:
    while True:
        yield from (draw(_DRAW_SIZE) % size).tolist()


def plan_window(costs: Array, options: BatchingConfig, epoch: int, draw: Draw) -> WindowPlan:
    """Return the plan for samples with `costs` in `epoch`. Each call of `draw` gives new bits."""
    if costs.max() > MAX_DENSE_COST:
        ceiling = compute_cost_ceiling(costs, np.ones(len(costs), int), options)
        costs = np.minimum(costs, ceiling, dtype=int)
    counts = np.bincount(costs)
    options = options.adapt_to_max_cost(len(counts) - 1).adapt_to_histogram(counts)
    # `draw` has state, so the order of its calls is fixed: packed rows, samples, and then batches.
    sizes, packing = Batcher(counts, options, len(costs)).cut_measured_batches([counts], draw)
    if options.shuffle:
        sample_bits = draw(len(costs))
        order = make_permutation(draw(len(sizes)))
    else:
        sample_bits = draw(0)
        order = np.arange(len(sizes))
        epoch = 0
    contents = WindowContents(np.arange(1), packing=packing)
    starts = compute_offsets(sizes)[order]
    return WindowPlan(contents, starts, sizes[order], options, epoch, lambda _: sample_bits)


def fill_window(samples: FillSamples, options: BatchingConfig, draw: Draw) -> Fill:
    """Return padding-free batches of `samples`, in the order of delivery."""
    assert options.budgets
    check_side_lengths(samples.lengths, options)
    max_batches = count_reference_batches(samples, options.budgets)
    if not options.shuffle:
        return fill_batches(samples, options.budgets, 0, max_batches)
    order, sizes = fill_batches(samples, options.budgets, int(draw(1)[0]), max_batches)
    batch_order = make_permutation(draw(len(sizes)))
    starts = compute_offsets(sizes)[batch_order]
    return Fill(order[concatenate_ranges(starts, sizes[batch_order])], sizes[batch_order])
