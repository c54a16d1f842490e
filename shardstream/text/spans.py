"""Encodes texts with all special tokens matched, and turns character spans into a token mask."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.format.block import Column
from shardstream.ingest.strings import strings_to_column
from shardstream.ragged import Array, compute_offsets
from shardstream.text.byte_level import ByteLevelEncoder, is_byte_level
from shardstream.text.json_tokenizer import Engine, JsonTokenizer
from shardstream.text.specs import Spec, parse_spec, rename_tokens
from shardstream.text.tokenizer import rows_to_column

Spans = Sequence[Sequence[tuple[int, int]]]  # for each text, the start and stop of each span
_TEXTS_PER_CALL = 256


class SpanEncoder:
    """Encodes rendered conversations.

    Args:
        tokenizer: The tokenizer.
        new_names: Replacement texts for some of its tokens.
    """

    def __init__(self, tokenizer: JsonTokenizer, new_names: Mapping[str, str]) -> None:
        spec = parse_spec(tokenizer.data, tokenizer.name)
        if new_names:
            self._engine = Engine(json.dumps(rename_tokens(spec, new_names)), tokenizer.name)
        else:
            self._engine = tokenizer.engine
        self._byte_level_encoder = None
        if is_byte_level(spec):
            encode_with_library = partial(self._engine.encode, matches_special_tokens=True)
            self._byte_level_encoder = ByteLevelEncoder(
                spec, encode_with_library, tokenizer.name, matches_special_tokens=True
            )
            self._token_byte_counts = _count_token_bytes(spec)

    def encode(self, texts: Sequence[str], spans: Spans) -> tuple[Column, Column]:
        """Return the ids of `texts`, and a mask that is 1 for each token that overlaps `spans`."""
        if not self._byte_level_encoder:
            return self._encode_with_offsets(texts, spans)
        # A byte-level token's length gives its offsets, which are slow to get from the library.
        strings = pa.array(texts, pa.large_string())
        ids = self._byte_level_encoder.encode(strings)
        text_byte_counts = np.diff(strings_to_column(strings).bounds)
        token_offsets = compute_offsets(self._token_byte_counts.take(ids.values))
        byte_spans = list(spans)
        for row, byte_count in enumerate(text_byte_counts.tolist()):
            # In ASCII text, character offsets are byte offsets already.
            if len(texts[row]) != byte_count:
                byte_spans[row] = _to_byte_spans(texts[row], spans[row])
        text_offsets = token_offsets[ids.bounds]
        mask = _make_mask(ids, token_offsets[:-1], token_offsets[1:], text_offsets[:-1], byte_spans)

        # Where normalization changed a text's length, only the library knows the offsets.
        rows: Any = np.flatnonzero(np.diff(text_offsets) != text_byte_counts)
        if len(rows):
            _, row_mask = self._encode_with_offsets(
                [texts[row] for row in rows], [spans[row] for row in rows]
            )
            mask = mask.replace(rows, row_mask)
        return ids, mask

    def _encode_with_offsets(self, texts: Sequence[str], spans: Spans) -> tuple[Column, Column]:
        id_columns = []
        mask_columns = []
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            batch_texts = texts[start : start + _TEXTS_PER_CALL]
            batch_spans = spans[start : start + _TEXTS_PER_CALL]
            encodings = self._engine.run_batch(
                batch_texts, matches_special_tokens=True, needs_offsets=True
            )
            ids = rows_to_column([encoding.ids for encoding in encodings])
            offset_pairs = [pair for encoding in encodings for pair in encoding.offsets]
            # Shape (2, tokens): each token's start and stop within its text.
            local_offsets = rows_to_column(offset_pairs).values.reshape(-1, 2).T
            # A gap of one between texts keeps an offset from belonging to two of them.
            text_starts = compute_offsets([len(text) + 1 for text in batch_texts])[:-1]
            text_start_by_token = text_starts.repeat(np.diff(ids.bounds))
            token_starts, token_stops = local_offsets + text_start_by_token
            # A token whose offsets were trimmed to nothing counts as the preceding character.
            token_starts -= (token_starts == token_stops) & (token_starts > text_start_by_token)
            id_columns.append(ids)
            mask_columns.append(
                _make_mask(ids, token_starts, token_stops, text_starts, batch_spans)
            )
        return Column.join(id_columns), Column.join(mask_columns)


def _count_token_bytes(spec: Spec) -> Array:
    """Return, by token id, the number of UTF-8 bytes that a byte-level token covers."""
    # A model's token has one character for each byte. An added token is ordinary text.
    vocabulary = spec["model"]["vocab"]
    added_tokens = spec["added_tokens"]
    ids = [*vocabulary.values(), *(token["id"] for token in added_tokens)]
    added_byte_counts = [len(token["content"].encode()) for token in added_tokens]
    byte_counts = np.zeros(max(ids) + 1, np.int32)
    byte_counts[ids] = [*map(len, vocabulary), *added_byte_counts]
    return byte_counts


def _to_byte_spans(text: str, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    return [(len(text[:start].encode()), len(text[:stop].encode())) for start, stop in spans]


def _make_mask(
    ids: Column, token_starts: Array, token_stops: Array, text_starts: Array, spans: Spans
) -> Column:
    """Return a mask with the shape of `ids` that is 1 for each token that overlaps a span.

    `token_starts`, `token_stops` and `text_starts` are offsets into the concatenated texts. Each of
    `spans` is relative to its text.
    """
    span_counts = list(map(len, spans))
    flat_spans = [span for text_spans in spans for span in text_spans]
    local_offsets = np.array(flat_spans, np.int64).reshape(-1, 2).T
    span_starts, span_stops = local_offsets + text_starts.repeat(span_counts)
    # Convert each span to a range of token indices, within the tokens of its text.
    min_indices = ids.bounds[:-1].repeat(span_counts)
    max_indices = ids.bounds[1:].repeat(span_counts)
    start_indices = token_stops.searchsorted(span_starts, "right").clip(min_indices, max_indices)
    stop_indices = token_starts.searchsorted(span_stops).clip(min_indices, max_indices)
    is_nonempty = (span_starts < span_stops) & (start_indices < stop_indices)
    # The running sum of starts minus stops is the number of ranges that cover a token.
    size = len(ids.values) + 1
    start_counts = np.bincount(start_indices[is_nonempty], minlength=size)
    stop_counts = np.bincount(stop_indices[is_nonempty], minlength=size)
    is_covered = (start_counts - stop_counts)[:-1].cumsum() > 0
    return Column(is_covered.view(np.uint8), ids.lengths)
