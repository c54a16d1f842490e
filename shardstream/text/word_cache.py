"""Encodes each distinct word once, where that gives the same ids as encoding complete texts."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.format.block import Column
from shardstream.ingest.strings import column_to_strings, strings_to_column
from shardstream.plan.kernel_loading import load_kernels
from shardstream.ragged import Array

MAX_WORDS = 2**20
_MAX_BYTES = 2**25
# On less text than this, the cache saves less time than loading Numba takes.
MIN_INPUT_BYTES = 2**21
_WORDS_PER_LINE = 64
# A plain word has no whitespace but its leading space, and no control or unassigned character.
_PLAIN_WORD = r"^ ?[\pL\pN\pP\p{Sm}\p{Sc}\p{So}]([\pL\pM\pN\pP\pS\p{Cf}]*[\pL\pM\pN\pP\pS])?$"
# Nor does it start or end with a character that forms a grapheme with an adjacent space.
_COMBINES_WITH_SPACE = r"^ ?[\x{e33}\x{eb3}\x{ff9e}\x{ff9f}]|[\x{d4e}\x{11000}-\x{11fff}]$"


def are_plain_words(words: pa.Array) -> pa.Array:
    """Return, for each word, whether normalization treats it independently of its neighbors."""
    is_plain = pc.match_substring_regex(words, _PLAIN_WORD)
    return pc.and_not(is_plain, pc.match_substring_regex(words, _COMBINES_WITH_SPACE))


def join_words(words: pa.Array, separator: str) -> tuple[list[str], Array]:
    """Join words into lines, which encode faster. Return the lines and their bounds in `words`."""
    bounds = np.append(np.arange(0, len(words), _WORDS_PER_LINE), len(words))
    words_by_line = pa.LargeListArray.from_arrays(bounds, words)
    lines = pc.binary_join(words_by_line, pa.scalar(separator, words.type))
    return lines.to_pylist(), bounds


class _WordTable:
    """Numbers distinct words in the order in which they are added, and stores their ids.

    It has space for twice the words of a full cache. Memory that is never written costs nothing.
    """

    def __init__(self) -> None:
        self._kernels = load_kernels("shardstream.text.word_kernel")
        capacity = 2 * MAX_WORDS
        self.word_count = 0
        self._slots = np.zeros(1 << capacity.bit_length(), np.uint32)
        self._word_slots = np.empty(capacity, np.uint32)
        self._word_bytes = np.empty(2 * _MAX_BYTES, np.uint8)
        self._word_bounds = np.zeros(capacity + 1, np.uint64)
        self._ids = np.empty(0, np.uint32)
        self._id_bounds = np.zeros(capacity + 1, np.uint64)

    @property
    def byte_count(self) -> int:
        return int(self._word_bounds[self.word_count])

    def add_texts(self, texts: Column, max_new_bytes: int) -> tuple[Array, Array] | None:
        """Return the number of each word of `texts`, and each text's bounds in those numbers.

        Returns None if the new words exceed `max_new_bytes` or the table's capacity.
        """
        data = texts.values
        max_row_count = np.count_nonzero(data == ord(" ")) + len(texts)
        starts = np.empty(max_row_count + 1, np.uint64)
        hashes = np.empty(max_row_count, np.uint32)
        row_bounds = np.empty(len(texts) + 1, np.int64)
        row_count = self._kernels.split_words(data, texts.bounds, starts, hashes, row_bounds)
        rows = np.zeros(row_count, np.uint32)
        self.word_count = self._kernels.find_words(
            data,
            starts,
            hashes,
            rows,
            self._slots,
            self.word_count,
            self._word_bytes[: self.byte_count + max_new_bytes],
            self._word_bounds,
            self._word_slots,
        )
        if not rows[-1]:
            return None
        return rows, row_bounds

    def encode_words(self, old_count: int, encode: Callable[[pa.Array], Column]) -> None:
        """Store the ids that `encode` gives all but the first `old_count` words."""
        if self.word_count == old_count:
            return
        bounds = self._word_bounds[old_count : self.word_count + 1]
        words = Column(self._word_bytes[bounds[0] : bounds[-1]], np.diff(bounds))
        column = encode(column_to_strings(words))
        start = int(self._id_bounds[old_count])
        stop = start + len(column.values)
        if stop > len(self._ids):
            ids = np.empty(2 * stop, np.uint32)
            ids[:start] = self._ids[:start]
            self._ids = ids
        self._ids[start:stop] = column.values
        self._id_bounds[old_count : self.word_count + 1] = start + column.bounds

    def gather_ids(self, rows: Array, row_bounds: Array) -> Column:
        """Return the ids of the texts of `add_texts`, or none if a text has a word without ids."""
        lengths = np.empty(len(row_bounds) - 1, np.int64)
        arguments = (rows, row_bounds, self._id_bounds, lengths)
        values = np.empty(self._kernels.count_ids(*arguments), np.uint32)
        self._kernels.copy_ids(*arguments, self._ids, values)
        return Column(values, lengths)

    def truncate(self, word_count: int) -> None:
        """Remove all but the first `word_count` words."""
        # The search for an earlier word passes no slot of a later one.
        self._slots[self._word_slots[word_count : self.word_count]] = 0
        self.word_count = word_count


class WordCache:
    """Caches the ids of up to `MAX_WORDS` words. A text is split before each space.

    Nothing is evicted, since the first words to occur are mostly the frequent ones.

    Args:
        encode: Encodes complete texts. It is used for any text with an uncacheable word.
        encode_words: Encodes words. It returns no ids for an uncacheable word, which is one whose
            ids may depend on its neighbors.
    """

    def __init__(
        self,
        encode: Callable[[list[str]], Column],
        encode_words: Callable[[pa.Array], Column],
    ) -> None:
        self._encode = encode
        self._encode_words = encode_words
        self._input_bytes = 0
        # The tables that no thread is using. A thread that finds none creates one.
        self._idle_tables: list[_WordTable] = []

    def encode(self, texts: pa.Array) -> Column:
        """Return the ids of each of `texts`."""
        text_bytes = strings_to_column(texts)
        self._input_bytes += len(text_bytes.values)
        column = None
        if len(text_bytes.values) and self._input_bytes >= MIN_INPUT_BYTES:
            column = self._look_up(text_bytes)
        if column is None:
            return self._encode(texts.to_pylist())
        # A text with an uncacheable word has no ids yet, and is encoded as a unit.
        rows = np.flatnonzero((column.lengths == 0) & (text_bytes.lengths != 0))
        if not len(rows):
            return column
        return column.replace(rows, self._encode(texts.take(rows).to_pylist()))

    def _look_up(self, texts: Column) -> Column | None:
        """Return `_WordTable.gather_ids` for `texts`, or None if too many words are new."""
        try:
            table = self._idle_tables.pop()
        except IndexError:
            table = _WordTable()
        cached_count = table.word_count
        # Scripts without spaces repeat too few words to benefit from the cache.
        words = table.add_texts(texts, max_new_bytes=len(texts.values) // 2)
        column = None
        if words:
            table.encode_words(cached_count, self._encode_words)
            column = table.gather_ids(*words)
        if not words or table.word_count > MAX_WORDS or table.byte_count > _MAX_BYTES:
            table.truncate(cached_count)
        # After an exception, the table may have words without ids, and so is discarded.
        self._idle_tables.append(table)
        return column
