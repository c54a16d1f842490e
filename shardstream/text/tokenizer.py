"""The interface that every type of tokenizer implements."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.format.block import Column
from shardstream.format.schema import TemplateItem
from shardstream.format.wire import compute_hex_hash

ROLES = ("pad", "bos", "eos", "unk")


def rows_to_column(rows: Sequence[Sequence[int]]) -> Column:
    """Return lists of ids as one uint32 column."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return Column(np.fromiter(chain.from_iterable(rows), np.uint32, lengths.sum()), lengths)


class SubwordModel(NamedTuple):
    """A Unigram or a BPE model.

    Attributes:
        pieces: The id of each learned piece. Special, added and byte tokens are excluded.
        scores: For Unigram, the log probability of each id.
        merges: For BPE, the left, right and merged id of each merge, by descending priority.
    """

    pieces: Mapping[str, int]
    scores: Sequence[float] = ()
    merges: Sequence[tuple[int, int, int]] = ()


class Tokenizer(ABC):
    """Converts text to ids, without the special tokens of a template.

    Args:
        data: The bytes that a dataset stores to decode the ids. Their hash is `key`.
        name: The tokenizer's name, for messages.
    """

    kind: ClassVar[str]
    runs_user_code = False
    pair_template: tuple[TemplateItem, ...] = ()

    def __init__(self, data: bytes, name: str) -> None:
        self.data = data
        self.name = name
        self.key = compute_hex_hash(data)

    @abstractmethod
    def encode(self, texts: pa.Array, matched: frozenset[str] = frozenset()) -> Column:
        """Return the ids of `texts`.

        Text that spells a special token, such as `</s>`, stays text unless it is in `matched`.
        """

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The highest id plus one."""

    @abstractmethod
    def get_role_id(self, role: str) -> int | None:
        """Return the id of the token for `role`, one of `ROLES`, or None if there is none."""

    @abstractmethod
    def get_token_id(self, token: str) -> int | None:
        """Return the id of `token`, or None if it is not in the vocabulary."""

    @abstractmethod
    def get_special_tokens(self) -> Mapping[str, int]:
        """Return the id of each special token."""

    @abstractmethod
    def list_tokens(self) -> Sequence[str | None]:
        """Return the token of each id, or None for an unused id."""

    def get_subword_model(self) -> SubwordModel | None:
        """Return the model, if it can segment a word in several ways."""
        return None

    def encode_prefix(self, text: str, matched: frozenset[str] = frozenset()) -> list[int]:
        """Return the ids of a task or a tag. All special tokens in `text` are matched."""
        return self.encode_with_special_tokens(text, matched)

    def encode_with_special_tokens(
        self, text: str, matched: frozenset[str] = frozenset()
    ) -> list[int]:
        """Encode `text`, matching the special tokens that it contains as well as `matched`."""
        matched |= {token for token in self.get_special_tokens() if token in text}
        return list(self.encode(pa.array([text]), matched).values.tolist())

    def get_affixes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the ids that the tokenizer's template puts before and after a text."""
        return (), ()

    def __getstate__(self) -> dict[str, Any]:
        # Cached properties hold engines and caches, which each process builds again.
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }


class PlainTokenizer(Tokenizer):
    """Implements added tokens for a tokenizer that has none, by splitting text around them."""

    added_ids: Mapping[str, int]

    @abstractmethod
    def _encode_plain(self, texts: pa.Array) -> Column:
        """Return the ids of `texts`, without matching added or special tokens."""

    def _replace_out_of_range_ids(self, ids: Sequence[int]) -> Sequence[int]:
        """Replace ids beyond the vocabulary by the unknown id, or drop them if there is none."""
        # A model whose embedding table is padded can generate such ids.
        size = self.size
        if max(ids, default=0) < size:
            return ids
        unk_id = self.get_role_id("unk")
        if unk_id is None:
            return [token_id for token_id in ids if token_id < size]
        return [token_id if token_id < size else unk_id for token_id in ids]

    def _prepare_segments(self, segments: list[str]) -> list[str]:
        """Return the texts to encode for the `segments` around one row's added tokens."""
        return segments

    def encode(self, texts: pa.Array, matched: frozenset[str] = frozenset()) -> Column:
        token_ids = dict(self.added_ids)
        for token, token_id in self.get_special_tokens().items():
            if token in matched:
                token_ids[token] = token_id
        column = self._encode_plain(texts)
        if not token_ids:
            return column
        # Longest first, since a regex alternation takes its first match.
        pattern = "|".join(map(re.escape, sorted(token_ids, key=len, reverse=True)))
        rows = np.flatnonzero(pc.match_substring_regex(texts, pattern))
        if not len(rows):
            return column

        # Each row's parts alternate between a text segment and a token, and end with a segment.
        parts_by_row = [re.split(f"({pattern})", text) for text in texts.take(rows).to_pylist()]
        segments = [text for parts in parts_by_row for text in self._prepare_segments(parts[::2])]
        segment_column = self._encode_plain(pa.array(segments))
        segment_ids = iter(np.split(segment_column.values, segment_column.bounds[1:-1]))
        encoded_rows = []
        for parts in parts_by_row:
            row_ids = list(next(segment_ids))
            for token in parts[1::2]:
                row_ids.append(token_ids[token])
                row_ids.extend(next(segment_ids))
            encoded_rows.append(row_ids)
        return column.replace(rows, rows_to_column(encoded_rows))
