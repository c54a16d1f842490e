"""Samples of the inspected batches, as the text of each token."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, zip_longest
from typing import NamedTuple

from shardstream.inspection.report.batches import BatchSide, InspectedBatch
from shardstream.read.reader import DatasetReader
from shardstream.text.stored import Decoder
from shardstream.text.tokenizer import Tokenizer

_MAX_SAMPLES = 16
# A longer row keeps both ends, because the prompt starts it and the response ends it.
_MAX_ROW_TOKENS = 2048
_MAX_VALUE_CHARACTERS = 2000
# A byte-level tokenizer can end several tokens in a row inside a character.
_MAX_SPAN_TOKENS = 16
_REPLACEMENT_CHARACTER = "\ufffd"
# The C0 and C1 controls except the line feed, Unicode's line separators, and its bidi controls.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class TokenSpan(NamedTuple):
    """One token, or the tokens that share the bytes of a character."""

    text: str
    ids: list[int]
    is_special: bool
    is_learned: bool


@dataclass(frozen=True)
class SampleRow:
    """One side of a sample. `omitted_count` tokens lie between `head` and `tail`."""

    name: str
    length: int
    learned_count: int | None
    is_float: bool
    head: list[TokenSpan]
    omitted_count: int
    tail: list[TokenSpan]


@dataclass(frozen=True)
class ShownSample:
    index: int
    source: str | None
    step: int
    rank: int
    rows: list[SampleRow]
    scalars: dict[str, str]


def escape_controls(text: str) -> str:
    """Return `text` with escapes for the characters that are invisible or reorder other text."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def describe_samples(reader: DatasetReader, batches: Sequence[InspectedBatch]) -> list[ShownSample]:
    """Return a few samples of `batches`, from as many batches and sources as possible."""
    decoder = Decoder(reader.data)

    @cache
    def get_row_decoder(key: str | None) -> RowDecoder:
        if key and any(key in member.stored.tokenizers for member in reader.data.members):
            return RowDecoder(decoder.get_tokenizer(key))
        return RowDecoder(None)

    samples = []
    for batch, position in _choose_samples(batches):
        source = None
        if batch.sources is not None:
            source = reader.source_names[batch.sources[position]]
        rows = [
            _describe_row(side, position, get_row_decoder(side.field.tokenizer))
            for side in batch.sides
        ]
        scalars = {}
        for name, values in batch.scalars.items():
            value = values[position]
            field = reader.data.schema.get(name)
            if field and field.labels and 0 <= value < len(field.labels):
                value = field.labels[value]
            text = str(value)
            if len(text) > _MAX_VALUE_CHARACTERS:
                text = text[:_MAX_VALUE_CHARACTERS] + "…"
            scalars[name] = escape_controls(text)
        index = int(batch.indices[position])
        samples.append(ShownSample(index, source, batch.step, batch.rank, rows, scalars))
    return samples


def _choose_samples(batches: Sequence[InspectedBatch]) -> list[tuple[InspectedBatch, int]]:
    """Return batches and positions in them. Sources take turns, and within them batches do."""
    by_source: dict[int, list[tuple[InspectedBatch, int]]] = {}
    for position in range(max(len(batch.indices) for batch in batches)):
        for batch in batches:
            if position < len(batch.indices) and not batch.is_filler:
                source = 0 if batch.sources is None else int(batch.sources[position])
                by_source.setdefault(source, []).append((batch, position))
    interleaved = chain.from_iterable(zip_longest(*by_source.values()))
    return [item for item in interleaved if item][:_MAX_SAMPLES]


def _describe_row(side: BatchSide, position: int, decoder: RowDecoder) -> SampleRow:
    placement = side.placement
    length = int(placement.lengths[position])
    if side.ids is None:
        return SampleRow(side.name, length, None, True, [], 0, [])
    offset = int(placement.lengths[:position].sum())
    ids = side.ids[offset : offset + length].tolist()
    mask = [False] * length
    learned_count = None
    if side.is_learned is not None:
        start = placement.starts[position]
        mask = side.is_learned[start : start + length].tolist()
        learned_count = sum(mask)

    omitted_count = max(length - _MAX_ROW_TOKENS, 0)
    head_stop = length
    if omitted_count:
        head_stop = _MAX_ROW_TOKENS // 2
    tail_start = head_stop + omitted_count
    # Without a tokenizer, only the field shows which ids are special.
    field = side.field
    affix_ids = {*field.prefix, *field.suffix, field.eos_id}
    head = decoder.split_spans(ids[:head_stop], mask[:head_stop], affix_ids)
    tail = decoder.split_spans(ids[tail_start:], mask[tail_start:], affix_ids)
    return SampleRow(side.name, length, learned_count, False, head, omitted_count, tail)


class RowDecoder:
    """Decodes a row token by token. Without a `tokenizer`, a token's text is its id."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        special_tokens = tokenizer.get_special_tokens() if tokenizer else {}
        self._special_texts = {token_id: text for text, token_id in special_tokens.items()}

    def split_spans(
        self, ids: list[int], mask: list[bool], affix_ids: set[int | None]
    ) -> list[TokenSpan]:
        """Return the spans of `ids`. None of them crosses a change in the loss `mask`."""
        if not self._tokenizer:
            return [
                TokenSpan(f"{token_id} ", [token_id], token_id in affix_ids, is_learned)
                for token_id, is_learned in zip(ids, mask, strict=True)
            ]
        spans = []
        context: list[int] = []
        start = 0
        while start < len(ids):
            stop = start + 1
            is_special = ids[start] in self._special_texts
            if is_special:
                text = self._special_texts[ids[start]]
            else:
                text = self._decode_after(context, ids[start:stop])
            # A token that ends inside a character is joined with those that complete it.
            max_stop = min(start + _MAX_SPAN_TOKENS, len(ids))
            while text.endswith(_REPLACEMENT_CHARACTER) and stop < max_stop:
                if mask[stop] != mask[start] or ids[stop] in self._special_texts:
                    break
                stop += 1
                text = self._decode_after(context, ids[start:stop])
            context = ids[start:stop]
            spans.append(TokenSpan(escape_controls(text), context, is_special, mask[start]))
            start = stop
        return spans

    def _decode_after(self, context: list[int], ids: list[int]) -> str:
        """Return the text of `ids`. The preceding `context` preserves a leading space."""
        assert self._tokenizer
        context_text = self._tokenizer.decode(context)
        text = self._tokenizer.decode(context + ids)
        if text.startswith(context_text):
            return text.removeprefix(context_text)
        # The decoder has rewritten the context, as it does to the space before an apostrophe.
        return self._tokenizer.decode(ids)
