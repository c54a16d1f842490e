"""Splits texts into normalized words and hashes their n-grams, with no Python loop over words.

Normalization ignores case, Unicode form, punctuation and spacing. A symbol is a word, and so is
each character of a script without spaces.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from shardstream.plan.rng import hash_integers
from shardstream.ragged import Array, compute_offsets, split_by_total

# An n-gram is the shortest run of words whose weights sum to n times this. A letter of an
# unspaced alphabet weighs less, since 13 of those may be a single common word.
WORD_WEIGHT = 4
_UNSPACED_RANGES = (
    (0x0E00, 0x0EFF, 1),  # Thai, Lao
    (0x1000, 0x109F, 1),  # Myanmar
    (0x1780, 0x17FF, 1),  # Khmer
    (0x3040, 0x30FF, 2),  # Hiragana, Katakana
    (0x3400, 0x9FFF, WORD_WEIGHT),  # Han
    (0xF900, 0xFAFF, WORD_WEIGHT),
    (0x20000, 0x3FFFF, WORD_WEIGHT),
)
# The class of a character that is a word by itself is its weight.
_SEPARATOR = 0
_LETTER = WORD_WEIGHT + 1
_UNCLASSIFIED = WORD_WEIGHT + 2
# Filled on demand, since classifying all code points would take a second.
_CLASSES = np.full(0x110000, _UNCLASSIFIED, np.uint8)

# Soft hyphens, zero-width and direction marks, and variation selectors.
_INVISIBLE = re.compile("[\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]")
_POSITION_FACTORS = hash_integers(np.arange(256), np.uint64(1)) | np.uint64(1)
_BASE = 0x9E3779B97F4A7C15
# The arrays for this many characters fit in the CPU cache.
_CHUNK_CHARACTERS = 2**18


@dataclass(frozen=True)
class Words:
    """The words of consecutive texts.

    Attributes:
        texts: The normalized texts.
        bounds: The index of each text's first word, and then the word count.
        hashes: The hash of each word.
        weights: The weight of each word.
        starts: The character offset of each word in its text.
        stops: The character offset of each word's end.
    """

    texts: list[str]
    bounds: Array
    hashes: Array
    weights: Array
    starts: Array
    stops: Array

    @cached_property
    def text_indices(self) -> Array:
        """The index of each word's text."""
        return np.arange(len(self.texts)).repeat(np.diff(self.bounds))

    @cached_property
    def text_weights(self) -> Array:
        """The sum of the weights in each text."""
        return np.diff(self._weight_offsets[self.bounds])

    def find_ngrams(self, size: int) -> tuple[Array, Array]:
        """Return the indices of the first word and of the end of each n-gram of `size` words."""
        starts = np.arange(len(self.hashes))
        stops = starts + size
        if (self.weights != WORD_WEIGHT).any():
            offsets = self._weight_offsets
            stops = offsets.searchsorted(offsets[:-1] + size * WORD_WEIGHT)
        is_in_text = stops <= self.bounds[1:].repeat(np.diff(self.bounds))
        return starts[is_in_text], stops[is_in_text]

    def hash_ranges(self, starts: Array, stops: Array) -> Array:
        """Return a hash of the words from each of `starts` to the corresponding stop."""
        sums, inverse_powers = self._polynomial
        return np.asarray((sums[stops] - sums[starts]) * inverse_powers[starts])

    @cached_property
    def _weight_offsets(self) -> Array:
        return compute_offsets(self.weights.astype(np.int64))

    @cached_property
    def _polynomial(self) -> tuple[Array, Array]:
        """The prefix sums of `hashes[i] * _BASE**i`, and the inverse powers, modulo 2**64."""
        count = len(self.hashes)
        sums = np.zeros(count + 1, np.uint64)
        np.cumsum(self.hashes * np.full(count, _BASE, np.uint64).cumprod(), out=sums[1:])
        return sums, np.full(count + 1, pow(_BASE, -1, 2**64), np.uint64).cumprod()


def iter_chunks(character_counts: Array) -> Iterator[tuple[int, int]]:
    """Yield ranges of the items with `character_counts`, each small enough for `split_words`."""
    if len(character_counts):
        bounds = split_by_total(character_counts + 1, _CHUNK_CHARACTERS).tolist()
        yield from ((start, stop) for start, stop in pairwise(bounds) if start < stop)


def split_words(texts: Sequence[str]) -> Words:
    """Return the words of `texts`."""
    normalized = [text.lower() if text.isascii() else _normalize(text) for text in texts]
    # A separator follows each text, so that no word spans two.
    text_offsets = compute_offsets(np.fromiter(map(len, normalized), np.int64) + 1)
    data = "\n".join([*normalized, ""]).encode("utf-32-le", "surrogatepass")
    code_points = np.frombuffer(data, "<u4")
    classes = _classify_characters(code_points)

    is_in_word = classes != _SEPARATOR
    is_start = is_in_word.copy()
    is_letter = classes == _LETTER
    is_start[1:] &= ~(is_letter[1:] & is_letter[:-1])
    starts = np.flatnonzero(is_start)
    # These offsets count only the characters of words.
    word_characters = code_points[is_in_word]
    word_offsets = np.flatnonzero(is_start[is_in_word])
    lengths = np.diff(word_offsets, append=len(word_characters))
    # The cast wraps the positions of long words around, to the size of `_POSITION_FACTORS`.
    positions = (np.arange(len(word_characters)) - word_offsets.repeat(lengths)).astype(np.uint8)
    sums = np.add.reduceat(_POSITION_FACTORS.take(positions) * word_characters, word_offsets)

    bounds = starts.searchsorted(text_offsets)
    weights = np.minimum(classes[starts], WORD_WEIGHT)
    starts -= text_offsets[:-1].repeat(np.diff(bounds))
    hashes = hash_integers(sums, np.uint64(0))
    return Words(normalized, bounds, hashes, weights, starts, starts + lengths)


def _normalize(text: str) -> str:
    # Both are typed for apostrophes, and would otherwise be parts of words.
    text = _INVISIBLE.sub("", text).replace("\xb4", "'").replace("\u02bc", "'")
    return unicodedata.normalize("NFKC", text).casefold()


def _classify_characters(code_points: Array) -> Array:
    classes: Array = _CLASSES.take(code_points)
    new_code_points = np.unique(code_points[classes == _UNCLASSIFIED]).tolist()
    if not new_code_points:
        return classes
    for code_point in new_code_points:
        _CLASSES[code_point] = _classify_character(code_point)
    return _CLASSES.take(code_points)


def _classify_character(code_point: int) -> int:
    category = unicodedata.category(chr(code_point))
    if category in ("Sm", "Sc", "So"):
        return WORD_WEIGHT
    if category[0] not in "LMN":
        return _SEPARATOR
    for first, last, weight in _UNSPACED_RANGES:
        if first <= code_point <= last:
            return weight
    return _LETTER
