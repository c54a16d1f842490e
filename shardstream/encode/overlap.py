"""Finds the texts that overlap a test set.

A test text of at least `ngram_size` words matches by any of its n-grams. A shorter one must occur
whole. The shorter it is, the more likely it is to occur by chance, so the stricter its context:

    8 words or more   anywhere
    3 to 7 words      between punctuation, as at least half of its line, not counting a label
    1 or 2 words      as the last paragraph, or as most of the text after a label such as "Q:"
"""

import re
from collections.abc import Callable, Sequence

import numpy as np

from shardstream.encode.words import WORD_WEIGHT, Words, iter_chunks, split_words
from shardstream.ragged import Array, compute_offsets

_MIN_SENTENCE_WORDS = 8
_MIN_PHRASE_WORDS = 3
# A run of `_MIN_SENTENCE_WORDS` words in more test texts than this is part of a prompt template.
_MAX_TEMPLATE_TEXTS = 10
_LINE_BREAK = re.compile("[\n\t]")
_LABEL_END = re.compile("[\n\t:]")
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")

# Takes the indices of a match's first word and of its end.
type _ContextCheck = Callable[[Words, int, int], bool]


class _HashSet:
    """A set of 64-bit hashes. A bitmap rules out most queries, which saves their binary search."""

    def __init__(self, hashes: Array) -> None:
        self._hashes = np.unique(hashes)
        bit_count = min((16 * len(self._hashes)).bit_length() + 1, 28)
        self._shift = np.uint64(64 - bit_count)
        self._bitmap = np.zeros(2**bit_count, bool)
        self._bitmap[self._hashes >> self._shift] = True

    def __reduce__(self) -> tuple[type[_HashSet], tuple[Array]]:
        # The bitmap is larger than the hashes, and quick to rebuild in a worker.
        return _HashSet, (self._hashes,)

    def find(self, hashes: Array) -> Array:
        """Return the indices of those `hashes` that are in the set."""
        indices = np.flatnonzero(self._bitmap.take((hashes >> self._shift).view(np.int64)))
        positions = self._hashes.searchsorted(hashes[indices]).clip(max=len(self._hashes) - 1)
        return np.asarray(indices[self._hashes[positions] == hashes[indices]])


class _ShortTexts:
    """The test texts at `text_indices` of `words`, which match only as a whole."""

    def __init__(self, words: Words, text_indices: Array) -> None:
        starts = words.bounds[text_indices]
        stops = words.bounds[text_indices + 1]
        self._lengths: list[int] = np.unique(stops - starts).tolist()
        self._hashes = _HashSet(words.hash_ranges(starts, stops))
        self._prefix_length = min(self._lengths, default=0)
        self._prefix_hashes = _HashSet(words.hash_ranges(starts, starts + self._prefix_length))

    def mark_matches(self, words: Words, is_match: Array, check: _ContextCheck | None) -> None:
        """Set `is_match` for each text with an occurrence of a test text that passes `check`."""
        if not self._lengths:
            return
        candidates = np.arange(len(words.hashes) - self._prefix_length + 1)
        prefix_hashes = words.hash_ranges(candidates, candidates + self._prefix_length)
        candidates = self._prefix_hashes.find(prefix_hashes)
        text_stops = words.bounds[words.text_indices[candidates] + 1]
        for length in self._lengths:
            starts = candidates[candidates + length <= text_stops]
            starts = starts[self._hashes.find(words.hash_ranges(starts, starts + length))]
            text_indices = words.text_indices[starts].tolist()
            for start, text_index in zip(starts.tolist(), text_indices, strict=True):
                if not is_match[text_index]:
                    is_match[text_index] = not check or check(words, start, start + length)


class OverlapIndex:
    """The hashed n-grams of `test_texts`, of `ngram_size` words each."""

    def __init__(self, test_texts: Sequence[str], ngram_size: int) -> None:
        self._ngram_size = ngram_size
        words = split_words(test_texts)
        self._ngram_hashes = _HashSet(_hash_specific_ngrams(words, ngram_size))
        weights = words.text_weights
        is_short = (weights > 0) & (weights < ngram_size * WORD_WEIGHT)
        is_sentence = is_short & (weights >= _MIN_SENTENCE_WORDS * WORD_WEIGHT)
        is_fragment = is_short & (weights < _MIN_PHRASE_WORDS * WORD_WEIGHT)
        is_phrase = is_short & ~is_sentence & ~is_fragment
        self._sentences = _ShortTexts(words, np.flatnonzero(is_sentence))
        self._phrases = _ShortTexts(words, np.flatnonzero(is_phrase))
        self._fragments = _ShortTexts(words, np.flatnonzero(is_fragment))

    def find_overlaps(self, texts: Sequence[str], is_side: bool) -> Array:
        """Return which of `texts` overlap the test set.

        Test texts of 1 or 2 words count only if `is_side`. They are common as the values of
        metadata, and as the later turns of a conversation.
        """
        is_match = np.zeros(len(texts), bool)
        for start, stop in iter_chunks(np.fromiter(map(len, texts), np.int64)):
            words = split_words(texts[start:stop])
            chunk_matches = is_match[start:stop]
            starts, stops = words.find_ngrams(self._ngram_size)
            matched_starts = starts[self._ngram_hashes.find(words.hash_ranges(starts, stops))]
            chunk_matches[words.text_indices[matched_starts]] = True
            self._sentences.mark_matches(words, chunk_matches, None)
            self._phrases.mark_matches(words, chunk_matches, _is_main_phrase)
            if is_side:
                self._fragments.mark_matches(words, chunk_matches, _is_final_input)
        return is_match


def _hash_specific_ngrams(words: Words, ngram_size: int) -> Array:
    """Return the hashes of the n-grams of `words`, except those that are mostly a template.

    An instruction that the test set repeats would match every sample of the same task.
    """
    starts, stops = words.find_ngrams(_MIN_SENTENCE_WORDS)
    is_repeated = _count_texts(words, starts, stops) > _MAX_TEMPLATE_TEXTS
    boundary_count = len(words.hashes) + 1
    opened = np.bincount(starts[is_repeated], minlength=boundary_count)
    closed = np.bincount(stops[is_repeated], minlength=boundary_count)
    is_specific = (opened - closed).cumsum()[:-1] == 0

    starts, stops = words.find_ngrams(ngram_size)
    specific_offsets = compute_offsets(is_specific.astype(np.int64))
    specific_counts = specific_offsets[stops] - specific_offsets[starts]
    is_kept = 2 * specific_counts >= stops - starts
    # A text that is mostly a template keeps its most specific n-grams.
    max_counts = np.zeros(len(words.texts), np.int64)
    np.maximum.at(max_counts, words.text_indices[starts], specific_counts)
    is_most_specific = specific_counts == max_counts[words.text_indices[starts]]
    is_kept |= is_most_specific & (_count_texts(words, starts, stops) <= _MAX_TEMPLATE_TEXTS)
    return words.hash_ranges(starts[is_kept], stops[is_kept])


def _count_texts(words: Words, starts: Array, stops: Array) -> Array:
    """Return, for each range of words, the number of distinct texts that contain those words."""
    hashes = words.hash_ranges(starts, stops)
    text_hashes = words.hash_ranges(words.bounds[:-1], words.bounds[1:])
    _, first_indices = np.unique(
        hashes ^ text_hashes[words.text_indices[starts]] << np.uint64(1), return_index=True
    )
    _, hash_indices = np.unique(hashes, return_inverse=True)
    return np.bincount(hash_indices[first_indices], minlength=len(hashes))[hash_indices]


def _get_gap(words: Words, text_index: int, word_index: int) -> str:
    """Return the text before a word, or a blank line at the start or the end of its text."""
    if word_index in words.bounds[text_index : text_index + 2]:
        return "\n\n"
    return words.texts[text_index][words.stops[word_index - 1] : words.starts[word_index]]


def _is_main_phrase(words: Words, start: int, stop: int) -> bool:
    """Return whether punctuation delimits the words, and they are at least half of their line."""
    text_index = words.text_indices[start]
    for boundary in (start, stop):
        if not _get_gap(words, text_index, boundary).strip(" "):
            return False
    max_line_words = 2 * (stop - start)
    # The line starts after a label that ends in a colon, such as "Translate to German:".
    while not _LABEL_END.search(_get_gap(words, text_index, start)):
        start -= 1
        if stop - start > max_line_words:
            return False
    while not _LINE_BREAK.search(_get_gap(words, text_index, stop)):
        stop += 1
        if stop - start > max_line_words:
            return False
    return True


def _is_final_input(words: Words, start: int, stop: int) -> bool:
    """Return whether the words end their text, after a blank line or after a shorter label."""
    text_index = words.text_indices[start]
    if stop != words.bounds[text_index + 1]:
        return False
    gap = _get_gap(words, text_index, start)
    # Alpaca's `input` follows its instruction after a blank line.
    if _PARAGRAPH_BREAK.search(gap):
        return True
    return bool(_LABEL_END.search(gap) and start - words.bounds[text_index] < stop - start)
