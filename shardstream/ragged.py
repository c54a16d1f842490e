"""Index arithmetic for ragged arrays: rows of unequal length, concatenated in one array."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
_MIN_SLICE_LENGTH = 48


def compute_offsets(lengths: ArrayLike) -> Array:
    """Return the start of each row, and then the sum of `lengths`, as int64."""
    row_lengths = np.asarray(lengths)
    offsets = np.empty(len(row_lengths) + 1, np.int64)
    offsets[0] = 0
    # Copy first: a cumulative sum that also casts is several times slower.
    offsets[1:] = row_lengths
    return offsets.cumsum(out=offsets)


def concatenate_ranges(starts: Array, lengths: Array) -> Array:
    """Return the concatenation of `arange(starts[i], starts[i] + lengths[i])` for every `i`."""
    offsets = compute_offsets(lengths)
    indices: Array = np.repeat(starts - offsets[:-1], lengths)
    indices += np.arange(offsets[-1])
    return indices


def take_ranges(values: Array, starts: Array, lengths: Array) -> Array:
    """Return the concatenation of the `lengths[i]` of `values` from each `starts[i]` on."""
    # A slice costs about as much as indexing `_MIN_SLICE_LENGTH` values.
    if lengths.sum() <= _MIN_SLICE_LENGTH * len(lengths):
        return values[concatenate_ranges(starts, lengths)]
    bounds = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return np.concatenate([values[start:stop] for start, stop in bounds])


def unpack_bit_range(bits: Array, start: int, count: int) -> Array:
    """Return `count` booleans from bit `start` on, and unpack only the bytes that cover them."""
    unpacked = np.unpackbits(bits[start // 8 : (start + count) // 8 + 1])
    return unpacked[start % 8 : start % 8 + count].view(bool)


def downcast_unsigned(values: Array) -> Array:
    """Return the non-negative integers `values` in the smallest unsigned dtype that fits them."""
    return values.astype(np.min_scalar_type(int(values.max(initial=0))), copy=False)


def sort_indices(indices: Array, keys: Sequence[Array]) -> Array:
    """Return `indices` sorted stably by their non-negative `keys`, of which the last is primary."""
    bit_counts = [int(key.max(initial=0)).bit_length() for key in keys]
    position_bits = len(indices).bit_length()
    if sum(bit_counts) > 32 or position_bits > 32:
        return indices.take(np.lexsort([key.take(indices) for key in keys]))
    combined = keys[-1].astype(np.uint32)
    for key, bit_count in zip(keys[-2::-1], bit_counts[-2::-1], strict=True):
        combined <<= bit_count
        np.bitwise_or(combined, key, out=combined, dtype=np.uint32, casting="unsafe")
    # Sorting keys with the position in their low bits is several times faster than argsort.
    dtype = np.uint32 if sum(bit_counts) + position_bits <= 32 else np.uint64
    packed = np.left_shift(combined.take(indices), position_bits, dtype=dtype)
    packed |= np.arange(len(indices), dtype=np.uint32)
    packed.sort()
    packed &= (1 << position_bits) - 1
    # `take` would convert unsigned indices to a signed copy.
    return indices.take(packed.view(f"i{packed.itemsize}"))


def split_by_total(sizes: Array, total: int) -> Array:
    """Return the bounds of consecutive groups of `sizes`, each of which sums to about `total`."""
    # An item belongs to the group in which it starts.
    group_indices = compute_offsets(sizes)[:-1] // total
    return np.append(np.flatnonzero(np.diff(group_indices, prepend=-1)), len(sizes))


def ceil_div[N: (int, Array)](dividend: N, divisor: Any) -> N:
    """Return the integer quotient of `dividend` and `divisor`, rounded up."""
    return -(-dividend // divisor)  # type: ignore[no-any-return]


def distribute_evenly(total: int, capacities: Array) -> Array:
    """Return counts that sum to `total`, and are as equal as their `capacities` allow."""
    counts = np.zeros_like(capacities)
    remaining = total
    while remaining:
        # With fewer units than open slots, the first slots get one each.
        indices = np.flatnonzero(counts < capacities)[:remaining]
        increments = np.minimum(capacities[indices] - counts[indices], remaining // len(indices))
        counts[indices] += increments
        remaining -= int(increments.sum())
    return counts
