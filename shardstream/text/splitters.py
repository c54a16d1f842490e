"""Splits text into the words or pieces that a vocabulary lists."""

import re
import string
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import InputError, OptionError, format_option
from shardstream.ingest.strings import strings_to_column
from shardstream.ragged import Array, compute_offsets
from shardstream.text.vocabulary import Split

Splitter = Callable[[pa.Array], pa.Array]  # from texts to lists of strings
_END_OF_WORD = "</w>"
_VISIBLE_ASCII = string.digits + string.ascii_letters + string.punctuation
_MAX_CACHED_WORDS = 2**18
_MAX_CACHED_WORD_LENGTH = 63


def _compute_list_offsets(lists: pa.Array) -> Array:
    # Unlike `lists.offsets`, these start at 0 for a sliced array, as `flatten()` does.
    return compute_offsets(pc.list_value_length(lists).to_numpy())


def _drop_empty_words(word_lists: pa.Array) -> pa.Array:
    """Drop the empty strings that splitting yields next to spaces."""
    words = word_lists.flatten()
    is_nonempty = pc.binary_length(words).to_numpy() > 0
    if is_nonempty.all():
        return word_lists
    offsets = compute_offsets(is_nonempty)[_compute_list_offsets(word_lists)]
    return pa.LargeListArray.from_arrays(offsets, words.filter(is_nonempty))


def split_on_whitespace(texts: pa.Array) -> pa.Array:
    """Return the words of each of `texts`."""
    return _drop_empty_words(pc.utf8_split_whitespace(texts))


def split_characters(texts: pa.Array) -> pa.Array:
    """Return the characters of each of `texts`, spaces included, so that decoding is lossless."""
    data = strings_to_column(texts).values
    # A character starts at each byte that is not a UTF-8 continuation byte.
    byte_offsets = np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data))
    characters = pa.LargeStringArray.from_buffers(
        len(byte_offsets) - 1, pa.py_buffer(byte_offsets), pa.py_buffer(data)
    )
    text_offsets = compute_offsets(pc.utf8_length(texts).to_numpy())
    return pa.LargeListArray.from_arrays(text_offsets, characters)


def _split_with_function(function: Callable[[str], Iterable[Any]], texts: pa.Array) -> pa.Array:
    # The function may return token objects, as spaCy does.
    word_lists = [list(map(str, function(text))) for text in texts.to_pylist()]
    return pa.array(word_lists, pa.large_list(pa.string()))


def _split_and_lowercase(splitter: Splitter, texts: pa.Array) -> pa.Array:
    word_lists = splitter(texts)
    words = pc.utf8_lower(word_lists.flatten())
    return pa.LargeListArray.from_arrays(_compute_list_offsets(word_lists), words)


def make_word_splitter(split: Split, lowercase: bool) -> Splitter:
    """Return the splitter that `split` selects. With `lowercase`, it lowercases the words."""
    splitter: Splitter
    if callable(split):
        splitter = partial(_split_with_function, split)
    elif split == "whitespace":
        splitter = split_on_whitespace
    elif split == "character":
        splitter = split_characters
    else:
        raise OptionError(
            f"split must be 'whitespace', 'character' or a function, got {split!r}.",
            remedy="A vocabulary that was built with a function needs it again: "
            f"{format_option('split=FUNCTION', flag='--split MODULE:FUNCTION')}.",
        )
    if lowercase:
        return partial(_split_and_lowercase, splitter)
    return splitter


def is_fastbpe_format(lines: Sequence[str]) -> bool:
    """Return whether `lines` are fastBPE codes, which end in a count like a fairseq dictionary."""
    return all(re.fullmatch(r"[^ ]+ [^ ]+ \d+", line) for line in lines)


class BpeCodes:
    """A splitter that applies BPE codes. All pieces of a word but the last end in `@@`.

    Args:
        lines: The codes file of subword-nmt, version 0.1 or 0.2, or of fastBPE.
        name: Identifies the file in an error.
    """

    def __init__(self, lines: Sequence[str], name: str) -> None:
        has_header = lines[0].startswith("#version:")
        # In version 0.1, "</w>" starts as a separate symbol. Later, it is attached to the last one.
        self._has_end_symbol = not has_header or lines[0].split()[-1] == "0.1"
        if is_fastbpe_format(lines[:100]):
            lines = [line.rpartition(" ")[0] for line in lines]
            self._has_end_symbol = False
        self._rank_by_pair: dict[tuple[str, ...], int] = {}
        self._pieces_by_word: dict[str, list[str]] = {}
        header_line_count = int(has_header)
        for line_number, line in enumerate(lines[header_line_count:], 1 + header_line_count):
            pair = tuple(line.strip(" ").split(" "))
            if len(pair) != 2:
                raise InputError(
                    f"{name}, line {line_number:,}: {line!r:.60} is not two BPE symbols."
                )
            self._rank_by_pair.setdefault(pair, line_number)
        if not any(pair[1].endswith(_END_OF_WORD) for pair in self._rank_by_pair):
            raise InputError(
                f"{name} has no {_END_OF_WORD} markers, so it contains no subword-nmt codes. "
                "For a byte-level merges.txt, pass the model's tokenizer.json."
            )

    def list_pieces(self) -> list[str]:
        """Return every piece that the codes can yield, for their own characters and for ASCII."""
        symbols = ["".join(pair) for pair in self._rank_by_pair]
        characters = {*"".join(symbols).replace(_END_OF_WORD, ""), *_VISIBLE_ASCII}
        pieces = []
        for character in sorted(characters):
            pieces += [character, f"{character}@@"]
        for symbol in symbols:
            if symbol.endswith(_END_OF_WORD):
                pieces.append(symbol.removesuffix(_END_OF_WORD))
                continue
            pieces.append(f"{symbol}@@")
            # If "</w>" stays a separate symbol, any other can be the last of a word.
            if self._has_end_symbol:
                pieces.append(symbol)
        return pieces

    def __call__(self, texts: pa.Array) -> pa.Array:
        word_lists = _drop_empty_words(pc.split_pattern(texts, " "))
        words = word_lists.flatten().dictionary_encode()
        distinct_pieces = list(map(self._split_word, words.dictionary.to_pylist()))
        pieces_by_word = pa.array(distinct_pieces, pa.large_list(pa.string())).take(words.indices)
        offsets = _compute_list_offsets(pieces_by_word)[_compute_list_offsets(word_lists)]
        return pa.LargeListArray.from_arrays(offsets, pieces_by_word.flatten())

    def _split_word(self, word: str) -> list[str]:
        if word in self._pieces_by_word:
            return self._pieces_by_word[word]
        symbols = list(word)
        if self._has_end_symbol:
            symbols.append(_END_OF_WORD)
        else:
            symbols[-1] += _END_OF_WORD
        symbols = self._merge_symbols(symbols)
        last_symbol = symbols.pop().removesuffix(_END_OF_WORD)
        if last_symbol:
            symbols.append(last_symbol)
        pieces = [f"{symbol}@@" for symbol in symbols[:-1]] + symbols[-1:]
        if len(self._pieces_by_word) < _MAX_CACHED_WORDS and len(word) <= _MAX_CACHED_WORD_LENGTH:
            self._pieces_by_word[word] = pieces
        return pieces

    def _merge_symbols(self, symbols: list[str]) -> list[str]:
        # Each iteration applies one code everywhere, so there are at most as many as codes.
        while True:
            mergeable_pairs = self._rank_by_pair.keys() & pairwise(symbols)
            if not mergeable_pairs:
                return symbols
            left, right = min(mergeable_pairs, key=self._rank_by_pair.__getitem__)
            merged: list[str] = []
            follows_left = False
            for symbol in symbols:
                if follows_left and symbol == right:
                    merged[-1] = left + right
                    follows_left = False
                else:
                    merged.append(symbol)
                    follows_left = symbol == left
            symbols = merged
