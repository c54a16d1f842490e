"""Encodes with gigatoken, a fast implementation of byte-level BPE, where it gives the same ids.

The tokenizers library defines the ids. gigatoken ignores some settings without an error, and has
other Unicode tables, so three checks restrict it:

1. `is_byte_level` accepts only known components.
2. The library encodes each text that needs normalization, has a character whose category depends
   on the Unicode version, or has an added token with special matching rules.
3. The library also encodes a sample of each batch, and the results are compared.
"""

import json
import logging
import os
import re
import sys
import threading
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import gigatoken

from shardstream.errors import ShardstreamError
from shardstream.format.block import Column
from shardstream.ingest.strings import strings_to_column
from shardstream.ragged import Array
from shardstream.text.specs import Spec, list_normalizers, list_pre_tokenizers, make_added_token

DISABLE_VARIABLE = "SHARDSTREAM_NO_GIGATOKEN"
# Loading takes about as long as the library needs for this many bytes of text for each token of
# the vocabulary, so gigatoken is not loaded for less.
MIN_BYTES_PER_TOKEN = 16
# gigatoken's cache of words is unbounded, so it is loaded again after this much text.
MAX_BYTES_PER_LOAD = 2**28
_SAMPLE_BYTES = 2**14
# Joins the texts of a batch. It is a noncharacter, so a text that has it is left to the library.
_SEPARATOR = "\U0010ffff"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# The patterns of Llama 3, Qwen2, Qwen3.5 and gpt-oss.
SPLIT_PATTERNS = (
    rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
)
_SPLIT_STEPS = [
    {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    for pattern in SPLIT_PATTERNS
]
_DIGITS_STEP = {"type": "Digits", "individual_digits": True}
# The characters that stand for the 256 bytes in a vocabulary.
_BYTE_TOKENS = [chr(code) for code in (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144))]

_log = logging.getLogger("shardstream")


def is_gigatoken_disabled() -> bool:
    """Return whether the user has turned gigatoken off."""
    return bool(os.environ.get(DISABLE_VARIABLE))


def is_byte_level(spec: Spec) -> bool:
    """Return whether `spec` is a byte-level BPE tokenizer that `ByteLevelEncoder` supports."""
    model = spec["model"]
    *earlier_steps, last_step = list_pre_tokenizers(spec) or [{}]
    if last_step.get("use_regex", True):
        is_split_known = earlier_steps in ([], [_DIGITS_STEP])
    else:
        is_split_known = len(earlier_steps) == 1 and earlier_steps[0] in _SPLIT_STEPS
    model_options = ("continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
    return (
        spec.get("version") == "1.0"
        and "merges" in model
        and not any(model.get(option) for option in model_options)
        and last_step.get("type") == "ByteLevel"
        and not last_step.get("add_prefix_space", True)
        and is_split_known
        and all(step["type"] == "NFC" for step in list_normalizers(spec))
    )


class ByteLevelEncoder:
    """Encodes texts to the ids of `encode_with_library`.

    Args:
        spec: A tokenizer for which `is_byte_level` is true.
        encode_with_library: Encodes texts with the tokenizers library.
        name: The tokenizer's name, for messages.
        matches_special_tokens: Whether `encode_with_library` matches special tokens in text.
    """

    def __init__(
        self,
        spec: Spec,
        encode_with_library: Callable[[list[str]], Column],
        name: str,
        matches_special_tokens: bool,
    ) -> None:
        self._spec: Spec | None = spec
        self._encode_with_library = encode_with_library
        self._name = name
        self._matches_special_tokens = matches_special_tokens
        self._bytes_until_load = MIN_BYTES_PER_TOKEN * len(spec["model"]["vocab"])
        self._engine: _GigatokenEngine | None = None
        self._has_returned_ids = False
        self._rng = np.random.default_rng(0)
        self._lock = threading.Lock()

    def encode(self, texts: pa.Array) -> Column:
        """Return the ids of each of `texts`."""
        with self._lock:
            column = self._encode_with_gigatoken(texts)
        if column is None:
            return self._encode_with_library(texts.to_pylist())
        return column

    def _encode_with_gigatoken(self, texts: pa.Array) -> Column | None:
        byte_counts = np.diff(strings_to_column(texts).bounds)
        self._bytes_until_load -= int(byte_counts.sum())
        if self._spec and self._bytes_until_load < 0 and not is_gigatoken_disabled():
            try:
                self._engine = _GigatokenEngine(self._spec, self._select_simple_tokens(self._spec))
            except (RuntimeError, ValueError) as error:
                _log.debug("gigatoken does not load %s: %s", self._name, error)
            self._spec = None
        if not self._engine or not len(texts):
            return None

        column, unsupported_rows = self._engine.encode(texts)
        if len(unsupported_rows):
            row_ids = self._encode_with_library(texts.take(unsupported_rows).to_pylist())
            column = column.replace(unsupported_rows, row_ids)
        supported_rows = np.delete(np.arange(len(texts)), unsupported_rows)
        sample_rows = self._draw_sample(supported_rows, byte_counts)
        if self._matches_library(texts.take(sample_rows), column.take(sample_rows)):
            self._has_returned_ids = True
            return column
        if self._has_returned_ids:
            raise ShardstreamError(
                f"gigatoken and the tokenizers library give different ids for {self._name}, so "
                "those of earlier texts may be wrong.",
                remedy=f"Run again with the environment variable {DISABLE_VARIABLE}=1.",
            )
        self._engine = None
        return None

    def _select_simple_tokens(self, spec: Spec) -> dict[str, int]:
        """Return the ids of the added tokens that one search for the longest match finds."""
        tokens = [
            token
            for token in spec["added_tokens"]
            if (self._matches_special_tokens or not token.get("special"))
            and not any(map(token.get, ("lstrip", "rstrip", "single_word")))
            and token["content"].isascii()
        ]
        # The library searches for the normalized tokens in a second pass.
        tokens = [token for token in tokens if not token.get("normalized")] or tokens
        # It also renumbers tokens if the file's ids have gaps.
        library_ids = self._encode_with_library([token["content"] for token in tokens])
        return {
            token["content"]: token["id"]
            for index, token in enumerate(tokens)
            if library_ids.slice(index, index + 1).values.tolist() == [token["id"]]
        }

    def _draw_sample(self, rows: Array, byte_counts: Array) -> Array:
        """Return random `rows`: at least one, up to `_SAMPLE_BYTES` or a tenth of their bytes."""
        if not len(rows):
            return rows
        max_bytes = min(_SAMPLE_BYTES, byte_counts.sum() // 10)
        sample_rows = self._rng.choice(rows, min(len(rows), 1024), replace=False)
        row_count = np.cumsum(byte_counts[sample_rows]).searchsorted(max_bytes) + 1
        return sample_rows[:row_count]

    def _matches_library(self, texts: pa.Array, ids: Column) -> bool:
        expected = self._encode_with_library(texts.to_pylist())
        has_same_lengths = np.array_equal(ids.bounds, expected.bounds)
        return has_same_lengths and np.array_equal(ids.values, expected.values)


class _GigatokenEngine:
    """Runs gigatoken, and finds the texts for which it may differ from the library.

    Args:
        spec: The tokenizer.
        simple_ids: The added tokens that gigatoken matches. A text with any other is unsupported.
    """

    def __init__(self, spec: Spec, simple_ids: dict[str, int]) -> None:
        *earlier_steps, byte_level_step = list_pre_tokenizers(spec)
        isolates_digits = earlier_steps == [_DIGITS_STEP]
        self._is_normalized = bool(list_normalizers(spec))
        self._characters = _CharacterFilter(isolates_digits)
        self._token_patterns = [
            re.escape(token["content"])
            for token in spec["added_tokens"]
            if token["content"] not in simple_ids
        ]

        vocabulary = dict(spec["model"]["vocab"])
        added_ids = [token["id"] for token in spec["added_tokens"]]
        self._separator_id = 1 + max([*vocabulary.values(), *added_ids])
        # gigatoken requires a token for each byte. These get the ids after the separator's.
        missing_tokens = [token for token in _BYTE_TOKENS if token not in vocabulary]
        for token_id, token in enumerate(missing_tokens, self._separator_id + 1):
            vocabulary[token] = token_id
        pre_tokenizer = spec["pre_tokenizer"]
        if isolates_digits:
            # gigatoken lacks this step, but an added token splits a text in the same way.
            pre_tokenizer = byte_level_step
            simple_ids = {digit: vocabulary[digit] for digit in "0123456789"} | simple_ids
        simple_ids = {**simple_ids, _SEPARATOR: self._separator_id}
        model = {**spec["model"], "type": "BPE", "vocab": vocabulary, "dropout": None}
        added_tokens = [make_added_token(*item, is_special=True) for item in simple_ids.items()]
        self._spec_json = json.dumps(
            {"added_tokens": added_tokens, "pre_tokenizer": pre_tokenizer, "model": model}
        )
        self._load()

    def _load(self) -> None:
        self._backend: Any = gigatoken.Tokenizer.from_json(self._spec_json)
        self._encoded_bytes = 0

    def encode(self, texts: pa.Array) -> tuple[Column, Array]:
        """Return the ids of `texts`, and the rows whose ids must be replaced by the library's."""
        if self._encoded_bytes > MAX_BYTES_PER_LOAD:
            self._load()
        texts = texts.cast(pa.large_string())
        is_unsupported = self._find_unsupported_texts(texts)
        empty = pa.scalar("", texts.type)
        if is_unsupported.any():
            texts = pc.if_else(is_unsupported, empty, texts)
        # One call on one buffer creates no Python strings, and starts no threads.
        terminated = pc.binary_join_element_wise(texts, empty, pa.scalar(_SEPARATOR, texts.type))
        data = strings_to_column(terminated).values.tobytes()
        self._encoded_bytes += len(data)
        ids = self._backend.encode(data)

        is_separator = ids == self._separator_id
        separator_indices = np.flatnonzero(is_separator)
        missing_byte_indices = np.flatnonzero(ids > self._separator_id)
        is_unsupported[separator_indices.searchsorted(missing_byte_indices)] = True
        column = Column(ids[~is_separator], np.diff(separator_indices, prepend=-1) - 1)
        return column, np.flatnonzero(is_unsupported)

    def _find_unsupported_texts(self, texts: pa.Array) -> Array:
        is_unsupported = np.zeros(len(texts), bool)
        characters = self._characters.find_unsupported(strings_to_column(texts).values)
        # Separate searches are faster, since RE2 skips to the prefix that all tokens share.
        if characters:
            is_unsupported |= np.asarray(pc.match_substring_regex(texts, f"[{characters}]"))
        if self._token_patterns:
            pattern = "|".join(self._token_patterns)
            is_unsupported |= np.asarray(pc.match_substring_regex(texts, pattern))
        if self._is_normalized:
            # A text that is in NFC by Python's Unicode tables is also in NFC by older ones.
            rows = np.flatnonzero(pc.invert(pc.string_is_ascii(texts)))
            strings = texts.take(rows).to_pylist()
            is_nfc = [unicodedata.is_normalized("NFC", text) for text in strings]
            is_unsupported[rows] |= ~np.array(is_nfc, bool)
        return is_unsupported


class _CharacterFilter:
    """Finds the characters that gigatoken may classify differently from the library.

    Args:
        isolates_digits: Whether the tokenizer splits around each numeric character.
    """

    def __init__(self, isolates_digits: bool) -> None:
        self._isolates_digits = isolates_digits
        self._is_known_supported = np.zeros(sys.maxunicode + 1, bool)

    def find_unsupported(self, data: Array) -> str:
        """Return the distinct unsupported characters of the UTF-8 bytes `data`."""
        non_ascii_text = data[data >= 0x80].tobytes().decode()
        codes = np.frombuffer(non_ascii_text.encode("utf-32-le"), np.uint32)
        unsupported = []
        for code in np.unique(codes[~self._is_known_supported[codes]]).tolist():
            if self._is_supported(chr(code)):
                self._is_known_supported[code] = True
            else:
                unsupported.append(chr(code))
        return "".join(unsupported)

    def _is_supported(self, character: str) -> bool:
        category = unicodedata.category(character)
        old_category = unicodedata.ucd_3_2_0.category(character)
        if category == "Cn" or (self._isolates_digits and category[0] == "N"):
            return False
        # The long s matches "s" without regard to case, but not in gigatoken's contractions.
        if character == "\u017f":
            return False
        # No pattern distinguishes symbols, such as new emoji, from unassigned characters.
        return category == old_category or {category[0], old_category[0]} <= set("CPS")
