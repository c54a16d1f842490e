"""Random choices that are identical in every process and with every release of NumPy."""

from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache

import numpy as np

from shardstream.ragged import Array, ceil_div, downcast_unsigned

# 2**64 divided by the golden ratio. Its multiples modulo 2**64 are spaced evenly.
_GOLDEN_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
# Takes a count, and returns that many random 64-bit integers.
Draw = Callable[[int], Array]


class RandomPurpose(IntEnum):
    """Draws for different purposes are independent. The values are part of the seed."""

    BLOCKS = 1
    SAMPLES = 2
    BATCHES = 3
    ROWS = 4
    CYCLE = 5
    STAGE = 6
    FILES = 7
    STEPS = 8
    SPLIT = 9
    AUGMENT = 10


def make_bit_generator(
    seed: int, epoch: int, purpose: RandomPurpose, *keys: int
) -> np.random.PCG64:
    """Return an independent generator for each `seed`, `epoch`, `purpose` and `keys`."""
    # seed + epoch would make (0, 1) replay (1, 0).
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(epoch, purpose, *keys)))


def draw_random_bits(
    count: int, seed: int, epoch: int, purpose: RandomPurpose, window: int = 0
) -> Array:
    """Return the first `count` random uint64 values for `seed`, `epoch`, `purpose` and `window`."""
    # NumPy keeps raw bits the same across releases, which it does not guarantee for shuffles.
    return make_bit_generator(seed, epoch, purpose, window).random_raw(count)


def hash_integers(values: Array, keys: Array | np.uint64) -> Array:
    """Return output number `values[i]` of the SplitMix64 generator with the seed `keys[i]`."""
    bits = compute_golden_keys(values, keys)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def make_permutation(bits: Array) -> Array:
    """Return the order that sorts the random `bits` along their last axis."""
    count = bits.shape[-1]
    index_mask = np.uint64((1 << count.bit_length()) - 1)
    # Sorting keys with the index in their low bits is several times faster than argsort, and has
    # no ties.
    keys = bits & ~index_mask
    keys |= np.arange(count, dtype=np.uint64)
    keys.sort()
    keys &= index_mask
    order: Array = keys.view(np.int64)
    return order


def compute_golden_keys(values: Array, offset: Array | np.uint64) -> Array:
    """Return uint64 keys, shifted by `offset`, that any consecutive `values` cover evenly."""
    return values.astype(np.uint64) * _GOLDEN_INCREMENT + offset


def compute_golden_order(count: int, offset: np.uint64) -> Array:
    """Return a permutation of `range(count)` that any slice covers evenly. `offset` rotates it."""
    return np.argsort(compute_golden_keys(np.arange(count), offset))


def make_stratified_permutation(count: int, partition_count: int, draw: Draw) -> Array:
    """Return a permutation of `range(count)` from the bits of `draw`.

    Each of its `partition_count` equal slices samples the whole range evenly.
    """
    # A row of consecutive indices gives one to each partition, which is a column. Rows are taken
    # in golden-ratio order, so that a part of a partition also samples the range evenly.
    row_count = ceil_div(count, partition_count)
    bits = draw(row_count * partition_count + 1)
    row_starts = partition_count * np.arange(row_count)[:, None]
    table = make_permutation(bits[1:].reshape(row_count, partition_count)) + row_starts
    indices: Array = table[compute_golden_order(row_count, bits[0])].T.ravel()
    return indices[indices < count]


@lru_cache(1024)
def compute_spread_order(count: int) -> Array:
    """Return `range(count)` sorted by reversed bits, so that any prefix covers it evenly."""
    order = np.zeros(1, np.int64)
    while len(order) < count:
        order = np.concatenate([2 * order, 2 * order + 1])
    return downcast_unsigned(order[order < count])
