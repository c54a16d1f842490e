"""The compiled loops of the word cache. Use them through `text/word_cache.py`.

Indices are unsigned because Numba tests a signed index for wraparound.
"""

import numpy as np

from shardstream.plan.jit import compile_kernel, prefetch
from shardstream.ragged import Array

_SPACE = ord(" ")
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_ONE = np.uint64(1)
# Most rare words are cache misses. Each step of a lookup is requested this far before the next.
_PREFETCH_WORDS = np.uint64(8)


def _split_words(
    data: Array, text_bounds: Array, starts: Array, hashes: Array, row_bounds: Array
) -> int:
    """Split texts before each space, and return the number of words.

    Word `i` is `data[starts[i] : starts[i + 1]]`, and text `t` has the words from `row_bounds[t]`
    to `row_bounds[t + 1]`.
    """
    count = np.uint64(0)
    row_bounds[0] = 0
    for text in range(len(text_bounds) - 1):
        position = np.uint64(text_bounds[text])
        stop = np.uint64(text_bounds[text + 1])
        while position < stop:
            starts[count] = position
            bits = np.uint64(data[position]) + _ONE
            position += _ONE
            while position < stop and data[position] != _SPACE:
                bits = bits * np.uint64(257) + data[position]
                position += _ONE
            # The high bits of a product depend on all bits of its factor.
            hashes[count] = (bits * _HASH_MULTIPLIER) >> np.uint64(32)
            count += _ONE
        row_bounds[text + 1] = count
    starts[count] = len(data)
    return int(count)


def _find_words(
    data: Array,
    starts: Array,
    hashes: Array,
    rows: Array,
    slots: Array,
    word_count: np.uint64,
    word_bytes: Array,
    word_bounds: Array,
    word_slots: Array,
) -> int:
    """Store in `rows` each word's number in a hash table, into which new words are inserted.

    The table's words are numbered from 1. Word `i` is the `word_bytes` from `word_bounds[i - 1]` to
    `word_bounds[i]`, and `slots[word_slots[i - 1]]` is `i`. The size of `slots` is a power of two.

    Returns:
        The new `word_count`. If `word_bytes` or `word_slots` becomes full, the search stops, and
        the last of `rows` is not written.
    """
    mask = np.uint64(len(slots) - 1)
    last_index = np.uint64(len(rows) - 1)
    for index in range(np.uint64(len(rows))):
        later_index = min(index + _PREFETCH_WORDS, last_index)
        prefetch(word_bytes, word_bounds[slots[hashes[later_index] & mask]] - _ONE)
        later_index = min(later_index + _PREFETCH_WORDS, last_index)
        prefetch(word_bounds, slots[hashes[later_index] & mask])
        later_index = min(later_index + _PREFETCH_WORDS, last_index)
        prefetch(slots, hashes[later_index] & mask)

        start = starts[index]
        length = starts[index + _ONE] - start
        slot = hashes[index] & mask
        while slots[slot]:
            word_start = word_bounds[slots[slot] - _ONE]
            if word_bounds[slots[slot]] - word_start == length:
                offset = np.uint64(0)
                while offset < length and word_bytes[word_start + offset] == data[start + offset]:
                    offset += _ONE
                if offset == length:
                    break
            slot = (slot + _ONE) & mask

        if not slots[slot]:
            word_start = word_bounds[word_count]
            if word_count >= len(word_slots) or word_start + length > len(word_bytes):
                break
            for byte_index in range(length):
                word_bytes[word_start + byte_index] = data[start + byte_index]
            word_slots[word_count] = slot
            word_count += _ONE
            word_bounds[word_count] = word_start + length
            slots[slot] = word_count
        rows[index] = slots[slot]
    return int(word_count)


def _count_ids(rows: Array, row_bounds: Array, id_bounds: Array, lengths: Array) -> int:
    """Store the id count of each text in `lengths`, or 0 if one of its words has no ids.

    Word `i` has the ids from `id_bounds[i - 1]` to `id_bounds[i]`. Returns the sum of `lengths`.
    """
    last_index = np.uint64(len(rows) - 1)
    total = 0
    for text in range(len(lengths)):
        length = 0
        for index in range(np.uint64(row_bounds[text]), np.uint64(row_bounds[text + 1])):
            prefetch(id_bounds, rows[min(index + _PREFETCH_WORDS, last_index)])
            word = rows[index]
            id_count = int(id_bounds[word] - id_bounds[word - _ONE])
            if not id_count:
                length = 0
                break
            length += id_count
        lengths[text] = length
        total += length
    return total


def _copy_ids(
    rows: Array, row_bounds: Array, id_bounds: Array, lengths: Array, ids: Array, output: Array
) -> int:
    """Copy to `output` the `ids` that `_count_ids` has counted, and return their number."""
    last_index = np.uint64(len(rows) - 1)
    position = np.uint64(0)
    for text in range(len(lengths)):
        if not lengths[text]:
            continue
        for index in range(np.uint64(row_bounds[text]), np.uint64(row_bounds[text + 1])):
            later_index = min(index + _PREFETCH_WORDS, last_index)
            prefetch(ids, id_bounds[rows[later_index] - _ONE])
            prefetch(id_bounds, rows[min(later_index + _PREFETCH_WORDS, last_index)])
            word = rows[index]
            id_index = id_bounds[word - _ONE]
            while id_index < id_bounds[word]:
                output[position] = ids[id_index]
                position += _ONE
                id_index += _ONE
    return int(position)


_TEXT = "Array(uint8, 1, 'C', readonly=True)"  # as Arrow's buffers are
split_words = compile_kernel(
    _split_words, f"int64({_TEXT}, int64[::1], uint64[::1], uint32[::1], int64[::1])"
)
find_words = compile_kernel(
    _find_words,
    f"int64({_TEXT}, uint64[::1], uint32[::1], uint32[::1], uint32[::1], uint64, uint8[::1], "
    "uint64[::1], uint32[::1])",
)
count_ids = compile_kernel(_count_ids, "int64(uint32[::1], int64[::1], uint64[::1], int64[::1])")
copy_ids = compile_kernel(
    _copy_ids, "int64(uint32[::1], int64[::1], uint64[::1], int64[::1], uint32[::1], uint32[::1])"
)
