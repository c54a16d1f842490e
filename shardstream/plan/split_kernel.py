"""The compiled loop that finds the candidates of a split by count in a large dataset."""

import numpy as np

from shardstream.plan.jit import compile_kernel
from shardstream.ragged import Array


def _find_hashes_below(start: int, stop: int, key: int, max_hash: int, indices: Array) -> int:
    """Store in `indices` each index from `start` to `stop` whose hash is at most `max_hash`.

    The hash is that of `hash_integers`. Returns the number of such indices.
    """
    count = 0
    for index in range(start, stop):
        bits = np.uint64(index) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        if bits ^ (bits >> np.uint64(31)) <= max_hash:
            indices[count] = index
            count += 1
    return count


find_hashes_below = compile_kernel(
    _find_hashes_below, "int64(int64, int64, uint64, uint64, int64[::1])"
)
