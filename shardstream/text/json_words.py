"""Decides whether a `tokenizer.json` encodes words independently, and builds its word cache.

A text is split before each space, so every word but the first keeps its leading space. The text's
ids are the concatenation of its words' ids if three conditions hold:

1. The normalizer works on one character or grapheme at a time, and maps a space to a space.
2. The pre-tokenizer always splits before a single space between other characters, and treats what
   follows the same at any position. Models never merge across such a split.
3. No added token can span a space.

`is_word_independent` checks these against a list of known components. The remaining cases depend on
the word: such a word is uncacheable, and a text that contains one is encoded without the cache.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import InputError
from shardstream.format.block import Column
from shardstream.text.specs import Spec, list_normalizers, list_pre_tokenizers
from shardstream.text.word_cache import WordCache, are_plain_words, join_words

# Normalizers that work on one character or grapheme at a time.
_LOCAL_NORMALIZERS = {
    *("BertNormalizer", "Lowercase", "StripAccents", "Nmt", "Precompiled"),
    *("NFC", "NFD", "NFKC", "NFKD"),
}
_SPACE_DROPPING_PRE_TOKENIZERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_SPACE_COLLAPSING_NORMALIZER = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}


def is_word_independent(spec: Spec) -> bool:
    """Return whether `spec` meets the three conditions in this module's docstring."""
    if spec.get("version") != "1.0":
        return False
    normalizers = list_normalizers(spec)
    pre_tokenizers = list_pre_tokenizers(spec)
    step_types = [step["type"] for step in pre_tokenizers]
    added_tokens = [token["content"] for token in spec["added_tokens"] if not token["special"]]
    if not all(token.isascii() and token.split() == [token] for token in added_tokens):
        return False
    is_local = all(
        step["type"] in _LOCAL_NORMALIZERS or step == _SPACE_COLLAPSING_NORMALIZER
        for step in normalizers
    )
    if step_types and step_types[0] in _SPACE_DROPPING_PRE_TOKENIZERS:
        are_later_steps_known = set(step_types[1:]) <= {"Metaspace", "Punctuation", "Digits"}
        depends_on_position = any(step.get("prepend_scheme") == "first" for step in pre_tokenizers)
        return is_local and are_later_steps_known and not depends_on_position
    if added_tokens:
        # They may consume adjacent spaces, or separate a word from its leading space.
        return False
    if step_types == ["Metaspace"]:
        return is_local and bool(pre_tokenizers[0].get("split", True))
    if step_types == ["ByteLevel"]:
        # This step prepends a space to each text. Otherwise `byte_level.py` encodes the texts.
        uses_regex = pre_tokenizers[0].get("use_regex", True)
        return uses_regex and all(step["type"] == "NFC" for step in normalizers)
    return False


def _find_delimiter(encode: Callable[[list[str]], Column]) -> tuple[str, int | None]:
    """Return a rare word that encodes to one id, and that id. The id is None if there is none."""
    for delimiter in "|~^=*":
        try:
            ids = encode([f" {delimiter}"]).values
        except InputError:  # the word is unknown, and the vocabulary has no unknown token
            continue
        if len(ids) == 1:
            return delimiter, int(ids[0])
    return "|", None


def create_word_cache(
    encode: Callable[[list[str]], Column], spec: Spec, get_token_id: Callable[[str], int | None]
) -> WordCache | None:
    """Return a word cache, or None if caching could change the ids.

    Args:
        encode: Encodes texts without special tokens.
        spec: The tokenizer that `encode` runs.
        get_token_id: Returns the id of one of its tokens.
    """
    if not is_word_independent(spec):
        return None
    # If spaces are collapsed, a word that ends in a space after normalization affects the next.
    space_ids = []
    pre_tokenizers = list_pre_tokenizers(spec)
    if pre_tokenizers and pre_tokenizers[0]["type"] == "Metaspace":
        space_id = get_token_id(pre_tokenizers[0]["replacement"])
        if space_id is None:
            return None
        space_ids.append(space_id)
    return WordCache(encode, _WordEncoder(encode, space_ids))


class _WordEncoder:
    """Encodes words for the cache. One whose last id is in `space_ids` is uncacheable."""

    def __init__(self, encode: Callable[[list[str]], Column], space_ids: list[int]) -> None:
        self._encode = encode
        self._space_ids = space_ids
        self._delimiter = "|"
        self._delimiter_id: int | None = None
        # A delimiter after each word would hide a trailing space id.
        if not space_ids:
            self._delimiter, self._delimiter_id = _find_delimiter(encode)

    def __call__(self, words: pa.Array) -> Column:
        """Return each word's ids. An uncacheable word gets an empty row."""
        has_delimiter = pc.match_substring(words, self._delimiter)
        can_join = pc.and_not(pc.starts_with(words, " "), has_delimiter)
        is_plain = are_plain_words(words)
        joined_rows = np.flatnonzero(pc.and_(is_plain, can_join))
        separate_rows = np.flatnonzero(pc.and_not(is_plain, can_join))
        joined_ids = self._encode_joined(words.take(joined_rows))
        separate_ids = self._encode_separately(words.take(separate_rows))
        empty_rows = Column(np.empty(0, np.uint32), np.zeros(len(words), np.int64))
        rows = np.append(joined_rows, separate_rows)
        return empty_rows.replace(rows, Column.join([joined_ids, separate_ids]))

    def _encode_separately(self, words: pa.Array) -> Column:
        ids = self._encode(words.to_pylist())
        if not len(ids.values):
            return ids
        lengths = np.diff(ids.bounds)
        is_cacheable = ~np.isin(ids.values[ids.bounds[1:] - 1], self._space_ids)
        values = ids.values[np.repeat(is_cacheable, lengths)]
        return Column(values, np.where(is_cacheable, lengths, 0))

    def _encode_joined(self, words: pa.Array) -> Column:
        """Encode lines of delimited words, which the library does twice as fast as single words."""
        if self._delimiter_id is None or not len(words):
            return self._encode_separately(words)
        delimiter = f" {self._delimiter}"
        lines, _ = join_words(words, delimiter)
        ids = self._encode([line + delimiter for line in lines]).values
        delimiter_indices = np.flatnonzero(ids == self._delimiter_id)
        if len(delimiter_indices) != len(words):
            # A word normalizes to the delimiter.
            return self._encode_separately(words)
        lengths = np.diff(delimiter_indices, prepend=-1) - 1
        return Column(np.delete(ids, delimiter_indices), lengths)
