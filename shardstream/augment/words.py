"""Division of stored ids into words, which a subword model segments independently."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from shardstream.format.block import Column
from shardstream.ragged import Array, compute_offsets, concatenate_ranges, downcast_unsigned

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing
_NO_SYMBOL = 2**30  # above every code point and id, so it is in no pair
_SELECTION_BITS = 10


class PairTable:
    """A vectorized hash table that maps the pair `(firsts[i], seconds[i])` to `i`.

    Attributes:
        missing: The result for an absent pair, which is the number of pairs.
    """

    def __init__(self, firsts: Array, seconds: Array) -> None:
        keys = _pack_pairs(firsts, seconds)
        self.missing = len(keys)
        slot_bits = (8 * len(keys) + 1).bit_length()  # a load factor under 1/8
        self._shift = np.uint64(64 - slot_bits)
        # The sentinel makes `missing` a valid index.
        self._keys = np.append(keys, np.uint64(2**64 - 1))
        # By slot. The extra slots at the end make wraparound unnecessary.
        self._indices = np.full(2**slot_bits + len(keys) + 1, self.missing, np.int32)
        # Linear probing: in the order of their slots, each key takes the first that is free.
        slots = self._hash_keys(keys)
        order = np.argsort(slots, kind="stable")
        ranks = np.arange(len(keys))
        self._indices[np.maximum.accumulate(slots[order] - ranks) + ranks] = order

    def find(self, firsts: Array, seconds: Array) -> Array:
        """Return the index of each pair's first occurrence, or `missing`."""
        keys = _pack_pairs(firsts, seconds)
        slots = self._hash_keys(keys)
        indices = self._indices.take(slots)
        colliding = np.flatnonzero((self._keys.take(indices) != keys) & (indices != self.missing))
        while len(colliding):
            slots[colliding] += 1
            probed = self._indices.take(slots[colliding])
            indices[colliding] = probed
            is_other_key = self._keys.take(probed) != keys[colliding]
            colliding = colliding[is_other_key & (probed != self.missing)]
        return indices

    def _hash_keys(self, keys: Array) -> Array:
        return (keys * _HASH_MULTIPLIER >> self._shift).view(np.int64)


def _pack_pairs(firsts: Array, seconds: Array) -> Array:
    keys: Array = (firsts.astype(np.int64) << 32) + seconds
    return keys.view(np.uint64)


class WordSampler(ABC):
    """Draws a new segmentation for each word of some stored ids.

    A word ends between any two symbols that are adjacent in no token, such as before a space.

    Args:
        symbols: By id, the characters, or BPE's unmerged tokens, that the token consists of.
    """

    def __init__(self, symbols: Mapping[int, Sequence[int]]) -> None:
        self._id_count = max(symbols) + 1  # higher ids share one more row, which has no symbols
        rows = [symbols.get(token_id, ()) for token_id in range(self._id_count + 1)]
        lengths = np.array([len(row) for row in rows])
        self._symbols = Column(np.fromiter(chain(*rows), np.int32), lengths)
        values = self._symbols.values
        starts = self._symbols.bounds[:-1]
        stops = self._symbols.bounds[1:]
        self._first_symbols = np.where(lengths, values.take(starts, mode="clip"), _NO_SYMBOL)
        self._last_symbols = np.where(lengths, values.take(stops - 1, mode="clip"), _NO_SYMBOL)

        # The pairs of symbols that are adjacent in some token.
        pair_starts = concatenate_ranges(starts, (lengths - 1).clip(0))
        pairs = np.unique((values[pair_starts].astype(np.int64) << 32) + values[pair_starts + 1])
        self._adjacent_pairs = PairTable(*np.divmod(pairs, 2**32))

    def resample(self, column: Column, token_bits: Array, word_fraction: float = 1.0) -> Column:
        """Return rows with the same text as `column`, in a random segmentation.

        Args:
            column: The stored ids.
            token_bits: 64 random bits for each id.
            word_fraction: The approximate fraction of the words to resample.
        """
        if not len(column.values):
            return column
        # Ids that the model lacks, such as added tokens, map to the row with no symbols.
        ids = np.minimum(column.values, self._id_count, dtype=np.int64).astype(np.int32)
        word_bounds = self._find_word_bounds(ids, column.bounds)
        starts = word_bounds[:-1]
        lengths = np.diff(word_bounds)
        changed_words, new_ids = self._sample(Column(ids, lengths), token_bits[starts])
        if word_fraction < 1:
            # The samplers compare the high bits, so the low ones are independent of their draws.
            low_bits = token_bits[starts[changed_words]] & np.uint64(2**_SELECTION_BITS - 1)
            selected = np.flatnonzero(low_bits < word_fraction * 2**_SELECTION_BITS)
            changed_words = changed_words[selected]
            new_ids = new_ids.take(selected)

        # Each word is a segment of the stored ids or, if it changed, of the new ids after those.
        all_ids = np.concatenate([column.values, downcast_unsigned(new_ids.values)])
        segment_starts = starts.copy()
        segment_starts[changed_words] = len(ids) + new_ids.bounds[:-1]
        lengths[changed_words] = np.diff(new_ids.bounds)
        row_bounds = compute_offsets(lengths)[word_bounds.searchsorted(column.bounds)]
        return Column(
            all_ids.take(concatenate_ranges(segment_starts, lengths)), np.diff(row_bounds)
        )

    @abstractmethod
    def _sample(self, words: Column, keys: Array) -> tuple[Array, Column]:
        """Draw each word's ids by its key. Return the words that may differ, and their ids."""

    def _find_word_bounds(self, ids: Array, row_bounds: Array) -> Array:
        last_symbols = self._last_symbols.take(ids[:-1])
        first_symbols = self._first_symbols.take(ids[1:])
        pair_indices = self._adjacent_pairs.find(last_symbols, first_symbols)
        is_bound = np.ones(len(ids) + 1, bool)
        is_bound[1:-1] = pair_indices == self._adjacent_pairs.missing
        is_bound[row_bounds] = True
        return np.flatnonzero(is_bound)

    def _count_symbols(self, words: Column) -> Array:
        symbol_counts = np.asarray(self._symbols.lengths).take(words.values)
        return np.asarray(np.add.reduceat(symbol_counts, words.bounds[:-1]))

    def _expand_to_symbols(self, words: Column, symbol_counts: Array) -> Column:
        return Column(self._symbols.take(words.values).values, symbol_counts)
