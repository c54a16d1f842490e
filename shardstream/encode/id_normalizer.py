"""Removal of padding, and of the special tokens that readers add, from ids that users write."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shardstream.encode.config import EncoderConfig
from shardstream.errors import InputError, format_option
from shardstream.format.block import Block, Column
from shardstream.format.schema import INPUT_IDS, LOSS_MASK, SOURCE, TARGET, Field, find_sides
from shardstream.format.values import has_special_tokens
from shardstream.ragged import Array, concatenate_ranges
from shardstream.text.tokenizer import Tokenizer

_KEEP_ADVICE = f"To store the ids as given, pass {format_option('padding', 'keep')}."
# Fields with a value for each id of another, which must therefore keep its length.
_ALIGNED_WITH = {
    LOSS_MASK: (INPUT_IDS, TARGET),
    **dict.fromkeys(("attention_mask", "token_type_ids", "position_ids"), (INPUT_IDS, SOURCE)),
}
# A pad token with another name, such as Qwen's <|endoftext|>, can also end a text.
_PAD_TOKEN = re.compile(r"pad|blank", re.IGNORECASE)


@dataclass(frozen=True)
class _Padding:
    """What pads the rows of one field. Its repr is part of a write's checkpoint."""

    pad_id: int
    eos_id: int | None
    is_special: bool  # no text has pad_id
    is_reserved: bool  # pad_id has no other use
    start_id: int | None = None  # the decoder start token of rows from generate()

    def remove(self, ids: Column) -> Column:
        """Return `ids` without leading and trailing padding, and without the start token."""
        # The indices of all ids that are not padding.
        positions = np.flatnonzero(ids.values != self.pad_id)
        if not len(ids.values) or (len(positions) == len(ids.values) and self.start_id is None):
            return ids
        starts = ids.bounds[:-1]
        stops = ids.bounds[1:]
        # The range of each row between its leading and its trailing pad ids.
        inner_starts = np.append(positions, stops[-1])[positions.searchsorted(starts)]
        inner_starts = np.minimum(inner_starts, stops)
        inner_stops = np.append(0, positions + 1)[positions.searchsorted(stops)]
        inner_stops = np.maximum(inner_stops, inner_starts)

        if self.pad_id == self.eos_id:  # the first of the trailing pad ids is EOS
            stops = np.minimum(inner_stops + 1, stops)
        elif self.is_reserved:
            stops = inner_stops
        elif self.eos_id is not None:  # pad_id may be text, unless it follows EOS
            follows_eos = (inner_stops > starts) & (ids.values[inner_stops - 1] == self.eos_id)
            stops = np.where(follows_eos, inner_stops, stops)

        if self.is_reserved or self.start_id == self.pad_id:
            starts = inner_starts
        elif self.is_special:  # the last of the run may serve as BOS
            starts = np.maximum(inner_starts - 1, starts)
        if self.start_id is not None:
            has_start = ids.values.take(starts, mode="clip") == self.start_id
            starts = starts + (has_start & (stops - starts > 1))
        return _slice_rows(ids, starts, stops)


class IdNormalizer:
    """Makes the ids of a write equal to those that their text would have given.

    The first sample decides whether the ids have the special tokens that readers add, so the
    result does not depend on how the samples are divided among processes. With no
    `first_sample`, all ids stay as given.
    """

    def __init__(
        self, input_fields: Sequence[Field], config: EncoderConfig, first_sample: Block | None
    ) -> None:
        self.wrapped_fields: dict[str, Field] = {}
        """The fields whose prefix and suffix are removed, as they are stored."""
        self._paddings: dict[str, _Padding] = {}
        self._unknown_pad_id: int | None = None  # of a target whose special ids were not given
        fields = [field for field in input_fields if field.kind == "tokens"]
        if first_sample is None or config.chat or config.keeps_padding:
            return
        if config.source_schema:
            # Ids that are copied from a dataset have no padding.
            for field in fields:
                if config.source_schema.has_special_tokens and config.is_inherited(field.name):
                    self.wrapped_fields[field.name] = config.get_stored_field(field)
            fields = [field for field in fields if not config.is_inherited(field.name)]
        # The ids in a list of texts stay as they are given.
        fields = [field for field in fields if not field.is_list]
        first_rows = {field.name: first_sample[field.name].values.tolist() for field in fields}
        # Removing ids from a field would misalign its mask.
        aligned = _find_aligned_fields(first_rows)
        sides = find_sides(field.name for field in input_fields)
        fields = [f for f in fields if f.name not in aligned and f.name not in _ALIGNED_WITH]
        fields = [f for f in fields if f.name in sides or f.name in config.encoders]
        for field in fields:
            self._add_padding(config.get_stored_field(field), config, first_rows[field.name])
        has_text = any(field.kind == "string" and field.name in sides for field in input_fields)
        self._add_wrapped(fields, config, first_rows, has_text)

    @property
    def settings(self) -> list[str]:
        return [repr(self._paddings)] if self._paddings else []

    def __call__(self, samples: Block) -> Block:
        samples = dict(samples)
        if self._unknown_pad_id is not None:
            _check_not_padded(samples[TARGET], self._unknown_pad_id)
        for name, padding in self._paddings.items():
            samples[name] = padding.remove(samples[name])
        for name, field in self.wrapped_fields.items():
            samples[name] = samples[name].map_items(partial(_remove_special_tokens, field))
        return samples

    def _add_padding(self, field: Field, config: EncoderConfig, first_row: list[int]) -> None:
        encoder = config.encoders.get(field.name)
        pad_id = field.pad_id or 0
        # Without a tokenizer, padding can be recognized only if both special ids are known.
        if not encoder and (field.eos_id is None or not config.has_pad_id(field.name)):
            if field.name == TARGET:
                self._unknown_pad_id = pad_id
            return
        token = None
        if encoder and pad_id != field.unk_id:
            token = _get_special_token(encoder.tokenizer, pad_id)
        is_eos = pad_id == field.eos_id
        is_reserved = bool(token and _PAD_TOKEN.search(token)) and not is_eos
        # generate() starts each row with a decoder start token, usually the pad id or EOS.
        start_id = None
        if field.name == TARGET and len(first_row) > 1 and not is_eos:
            bos_ids = encoder.field.prefix[:1] if encoder else ()
            if first_row[0] in (pad_id, field.eos_id) and first_row[0] not in bos_ids:
                start_id = first_row[0]
        self._paddings[field.name] = _Padding(
            pad_id, field.eos_id, bool(token) or is_eos, is_reserved, start_id
        )

    def _add_wrapped(
        self,
        fields: Sequence[Field],
        config: EncoderConfig,
        first_rows: Mapping[str, list[int]],
        has_text: bool,
    ) -> None:
        candidates = []
        for encoder in (config.encoders[f.name] for f in fields if f.name in config.encoders):
            field = encoder.field
            if config.base_schema:  # an append stores what the dataset does
                base_field = config.base_schema.get(field.name)
                if base_field and base_field.added_count:
                    self.wrapped_fields[field.name] = field
            elif encoder.task:
                self.wrapped_fields[field.name] = field
            elif field.name != INPUT_IDS and (field.prefix or not has_text):
                # Windows of a long text, and generated rows that reached their limit, have no EOS.
                row = _make_column(first_rows[field.name])
                if len(self._paddings[field.name].remove(row).values) == len(row.values):
                    candidates.append(field)
        # The fields are unwrapped together or not at all.
        if all(has_special_tokens(f, _make_column(first_rows[f.name]))[0] for f in candidates):
            self.wrapped_fields |= {field.name: field for field in candidates if field.added_count}

    def get_stored_field(self, field: Field) -> Field:
        """Return `field` with the prefix and the suffix that are removed from its ids."""
        wrapped = self.wrapped_fields.get(field.name, field)
        return replace(field, prefix=wrapped.prefix, suffix=wrapped.suffix)


def _find_aligned_fields(first_rows: Mapping[str, list[int]]) -> set[str]:
    aligned = set()
    for mask_name in _ALIGNED_WITH.keys() & first_rows.keys():
        for name in first_rows.keys() & _ALIGNED_WITH[mask_name]:
            if len(first_rows[name]) == len(first_rows[mask_name]):
                aligned.add(name)
    return aligned


def _get_special_token(tokenizer: Tokenizer, token_id: int) -> str | None:
    return next(
        (token for token, i in tokenizer.get_special_tokens().items() if i == token_id), None
    )


def _make_column(row: list[int]) -> Column:
    return Column(np.array(row, np.int64), np.array([len(row)]))


def _slice_rows(ids: Column, starts: Array, stops: Array) -> Column:
    return Column(ids.values[concatenate_ranges(starts, stops - starts)], stops - starts)


def _remove_special_tokens(field: Field, ids: Column) -> Column:
    if not field.added_count:
        return ids
    matches = has_special_tokens(field, ids)
    if not matches.all():
        index = int(matches.argmin())
        row = ids.slice(index, index + 1).values.tolist()
        raise InputError(
            f"Each {field.name} must start with the ids {list(field.prefix)} and end with "
            f"{list(field.suffix)}, like the first sample or as the prefix option requires, but "
            f"one is {row!r:.200}. Add those ids, or leave out that sample. {_KEEP_ADVICE}"
        )
    starts = ids.bounds[:-1] + len(field.prefix)
    return _slice_rows(ids, starts, ids.bounds[1:] - len(field.suffix))


def _check_not_padded(ids: Column, pad_id: int) -> None:
    """Raise if many rows end in a run of `pad_id`, always after one id, which is then EOS."""
    stops = ids.bounds[1:][np.diff(ids.bounds) > 3]
    stops = stops[(ids.values[stops - 1] == pad_id) & (ids.values[stops - 2] == pad_id)]
    if len(stops) < max(2, len(ids) / 5):
        return
    positions = np.append(0, np.flatnonzero(ids.values != pad_id))
    # The distinct ids that precede a trailing run of pad_id.
    last_ids = np.unique(ids.values[positions[positions.searchsorted(stops) - 1]])
    # A sequence of binary tags also ends in zeros after a 1.
    if len(last_ids) == 1 and ids.values.max() > 1 and last_ids[0] != pad_id:
        raise InputError(
            f"{len(stops):,} of {len(ids):,} rows of {TARGET} end in the id {last_ids[0]} and "
            f"several of {pad_id}, which looks like EOS and padding. To remove the padding, pass "
            f"the tokenizer, or pad_id={pad_id} and eos_id={last_ids[0]}. {_KEEP_ADVICE}"
        )
