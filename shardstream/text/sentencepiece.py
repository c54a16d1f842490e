"""Runs a SentencePiece `.model` file, with the ids that the model defines."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece

from shardstream.errors import InputError
from shardstream.format.block import Column
from shardstream.ragged import Array
from shardstream.text.tokenizer import PlainTokenizer, SubwordModel
from shardstream.text.word_cache import WordCache, are_plain_words, join_words

_SPACE_MARKER = "▁"


class SentencePieceTokenizer(PlainTokenizer):
    """A SentencePiece model. Added tokens that it lacks get the ids after its pieces.

    Args:
        model: The bytes of the `.model` file.
        name: The tokenizer's name, for messages.
        added_tokens: Tokens that are matched anywhere in a text.
        special_tokens: Special tokens besides the model's control symbols.
    """

    kind = "sentencepiece"

    def __init__(
        self,
        model: bytes,
        name: str,
        added_tokens: Sequence[str] = (),
        special_tokens: Sequence[str] = (),
    ) -> None:
        # Key order matters: the hash of this JSON identifies the tokenizer in a dataset.
        stored = {
            "model": base64.b64encode(model).decode(),
            "added": added_tokens,
            "special": special_tokens,
        }
        super().__init__(json.dumps(stored).encode(), name)
        processor = self._processor
        self._piece_count = processor.get_piece_size()
        # `piece_to_id` returns the unknown id for a token that the model lacks.
        ids = {token: processor.piece_to_id(token) for token in (*added_tokens, *special_tokens)}
        self._new_tokens = [token for token in ids if processor.id_to_piece(ids[token]) != token]
        for token_id, token in enumerate(self._new_tokens, self._piece_count):
            ids[token] = token_id
        self.added_ids = {token: ids[token] for token in added_tokens}
        control_ids = {
            processor.id_to_piece(token_id): token_id
            for token_id in range(self._piece_count)
            if processor.is_control(token_id)
        }
        self._special_ids = control_ids | {token: ids[token] for token in special_tokens}

    @classmethod
    def from_stored(cls, data: bytes, name: str) -> Self:
        """Load the tokenizer from the `data` that a dataset stores."""
        stored = json.loads(data)
        return cls(base64.b64decode(stored["model"]), name, stored["added"], stored["special"])

    @cached_property
    def _processor(self) -> Any:
        processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(base64.b64decode(json.loads(self.data)["model"]))
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"{self.name} is not a SentencePiece model. Check the file."
            ) from error
        return processor

    def _encode_plain(self, texts: pa.Array) -> Column:
        if not self._word_cache:
            return self._encode_texts(texts.to_pylist())
        # With a leading space, a text's first word has the same cache entry as elsewhere.
        empty = pa.scalar("", texts.type)
        space = pa.scalar(" ", texts.type)
        return self._word_cache.encode(pc.binary_join_element_wise(empty, texts, space))

    def _encode_space_prefixed(self, texts: list[str]) -> Column:
        """Encode texts without their leading space, which the model adds again."""
        return self._encode_texts([text[1:] for text in texts])

    def _encode_texts(self, texts: list[str]) -> Column:
        # Arrays spare a Python integer for each id.
        rows = self._processor.encode(texts, return_type="numpy")
        values = np.frombuffer(bytearray().join(rows), np.uint32)
        return Column(values, np.fromiter(map(len, rows), np.int64, len(rows)))

    @cached_property
    def _is_bpe(self) -> bool:
        # A BPE model's scores are integer ranks. A Unigram model's are log probabilities.
        scores = self._processor.get_score(list(range(self._piece_count)))
        return not any(score % 1 for score in scores)

    @cached_property
    def _is_word_start(self) -> Array:
        """By token id, whether the token starts a word."""
        return np.array([token.startswith(_SPACE_MARKER) for token in self.list_tokens()])

    @cached_property
    def _word_cache(self) -> WordCache | None:
        """A cache, if the model marks the start of each word and no piece spans two words."""
        # Unigram breaks ties by float32 sums, which depend on the preceding words.
        if not self._is_bpe:
            return None
        pieces = self.list_tokens()[: self._piece_count]
        if any(" " in piece or _SPACE_MARKER in piece.lstrip(_SPACE_MARKER) for piece in pieces):
            return None
        if _SPACE_MARKER not in pieces or not self._is_word_start[self._processor.encode("a")[0]]:
            return None
        return WordCache(self._encode_space_prefixed, self._encode_words)

    def _encode_words(self, words: pa.Array) -> Column:
        """Return each word's ids. An uncacheable word gets an empty row."""
        # A word whose first character normalizes to nothing may have no ids at all.
        first_characters = pc.utf8_slice_codeunits(words, 1, 2).dictionary_encode()
        character_ids = self._processor.encode(first_characters.dictionary.to_pylist())
        character_has_ids = np.array(list(map(bool, character_ids)))
        word_has_ids = character_has_ids[first_characters.indices.to_numpy()]
        rows = np.flatnonzero(np.asarray(are_plain_words(words)) & word_has_ids)

        # Encode lines of words, and split the ids at each piece that starts a word.
        lines, line_bounds = join_words(words.take(rows), "")
        ids = self._encode_space_prefixed(lines)
        word_offsets = np.append(np.flatnonzero(self._is_word_start[ids.values]), len(ids.values))
        expected_word_counts = np.diff(line_bounds)
        word_counts = np.diff(word_offsets.searchsorted(ids.bounds))
        # If a word normalizes to several words, the split of its entire line is unreliable.
        is_valid_line = word_counts == expected_word_counts
        valid_rows = rows[is_valid_line.repeat(expected_word_counts)]
        lengths = np.zeros(len(words), np.int64)
        lengths[valid_rows] = np.diff(word_offsets)[is_valid_line.repeat(word_counts)]
        return Column(ids.filter(is_valid_line).values, lengths)

    def _prepare_segments(self, segments: list[str]) -> list[str]:
        """Strip one space on each side of an added token, since the model prepends its own."""
        segments = [segments[0], *(segment.removeprefix(" ") for segment in segments[1:])]
        return [*(segment.removesuffix(" ") for segment in segments[:-1]), segments[-1]]

    def split_pieces(self, texts: pa.Array) -> pa.Array:
        """Return the pieces of each of `texts`, as lists of strings."""
        pieces = self._processor.encode(texts.to_pylist(), out_type=str)
        return pa.array(pieces, pa.large_list(pa.string()))

    def encode_prefix(self, text: str, matched: frozenset[str] = frozenset()) -> list[int]:
        """Encode a prefix. A reserved token is one id, without the space piece before it."""
        ids = super().encode_prefix(text, matched)
        space_id = self.get_token_id(_SPACE_MARKER)
        kept_ids = [
            token_id
            for token_id, next_id in pairwise(ids)
            if token_id != space_id or not self._is_reserved(next_id)
        ]
        return kept_ids + ids[-1:]

    def _is_reserved(self, token_id: int) -> bool:
        """Return whether a piece is a user-defined symbol."""
        processor = self._processor
        if token_id >= self._piece_count:
            return False
        if processor.is_byte(token_id) or processor.is_unknown(token_id):
            return False
        return not _is_learned_score(processor.get_score(token_id))

    def decode(self, ids: Sequence[int]) -> str:
        ids = self._replace_out_of_range_ids(ids)
        parts = []
        for is_new, group in groupby(ids, lambda token_id: token_id >= self._piece_count):
            if is_new:
                parts += [self._new_tokens[token_id - self._piece_count] for token_id in group]
            else:
                parts.append(self._processor.decode(list(group)))
        return " ".join(part for part in parts if part)

    @property
    def size(self) -> int:
        return int(self._piece_count) + len(self._new_tokens)

    def list_tokens(self) -> Sequence[str]:
        return [*self._processor.id_to_piece(list(range(self._piece_count))), *self._new_tokens]

    def get_subword_model(self) -> SubwordModel:
        scores = self._processor.get_score(list(range(self._piece_count)))
        pieces = self.list_tokens()
        piece_ids = {
            pieces[token_id]: token_id
            for token_id, score in enumerate(scores)
            if _is_learned_score(score)
        }
        if not self._is_bpe:
            return SubwordModel(piece_ids, scores)
        # The model stores no merges: any two pieces merge if their concatenation is a piece.
        merges = []
        for piece, token_id in piece_ids.items():
            for index in range(1, len(piece)):
                left = piece[:index]
                right = piece[index:]
                if left in piece_ids and right in piece_ids:
                    merges.append((piece_ids[left], piece_ids[right], token_id))
        merges.sort(key=lambda merge: -scores[merge[2]])
        return SubwordModel(piece_ids, merges=merges)

    def get_role_id(self, role: str) -> int | None:
        token_id = int(getattr(self._processor, f"{role}_id")())
        # The model reports a disabled role as -1.
        if token_id < 0:
            return None
        return token_id

    def get_token_id(self, token: str) -> int | None:
        if token in self._new_tokens:
            return int(self._piece_count + self._new_tokens.index(token))
        token_id = int(self._processor.piece_to_id(token))
        if self._processor.id_to_piece(token_id) != token:
            return None
        return token_id

    def get_special_tokens(self) -> Mapping[str, int]:
        return self._special_ids


def _is_learned_score(score: float) -> bool:
    # Only learned pieces have a negative score, which may be -0.0.
    return math.copysign(1, score) < 0
