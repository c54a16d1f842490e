"""`Encoder`: from samples as users give them to samples as they are stored."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardstream.encode.chat import DROPPED_REASONING, REJECTED_BY_TEMPLATE, find_rejected_chats
from shardstream.encode.chat_texts import CHAT_FIELDS
from shardstream.encode.columns import take_rows
from shardstream.encode.config import EncoderConfig, SourceSchema
from shardstream.encode.duplicates import (
    DUPLICATE,
    NEAR_DUPLICATE,
    DuplicateKeys,
    DuplicateStatus,
    hash_samples,
    select_hashed_fields,
    select_stored_fields,
    sort_chat_keys,
)
from shardstream.encode.filters import (
    DEFAULT_REASONS,
    EMPTY,
    INPUT_PREFIX,
    FilterContext,
    create_filters,
)
from shardstream.encode.id_normalizer import IdNormalizer
from shardstream.encode.sample_encoders import create_sample_encoders
from shardstream.encode.signatures import SIGNATURE_SLOTS, SignatureEncoder
from shardstream.errors import InputError, format_option
from shardstream.format.block import Block, Column, count_samples, take_samples
from shardstream.format.schema import (
    INPUT_IDS,
    LOSS_MASK,
    PREFERENCE_FIELDS,
    SOURCE,
    TEXT_SUFFIX,
    Field,
    Schema,
    find_sides,
)
from shardstream.ingest.chat import MESSAGES
from shardstream.ingest.rows import FILE, LINE
from shardstream.ragged import Array, downcast_unsigned
from shardstream.text.tokenization import FieldEncoder
from shardstream.text.tokenizer import Tokenizer

# For each filter that ran, its reason and the indices of the samples that it dropped.
type DroppedRows = list[tuple[str, Array]]


@dataclass(frozen=True)
class EncodeResult:
    samples: Block
    dropped_rows: DroppedRows
    is_kept: Array  # for each input sample
    breaks_when_joined: bool = False  # the ids of a prompt and its response give a wrong text
    dropped_reasoning_count: int = 0  # the learned turns whose reasoning a chat template omitted

    @property
    def filtered(self) -> Counter[str]:
        """The number of dropped samples, by reason."""
        counts: Counter[str] = Counter()
        for reason, rows in self.dropped_rows:
            # A filter that the user enabled is reported even if it drops nothing.
            if len(rows) or reason not in DEFAULT_REASONS:
                counts[reason] += len(rows)
        return counts


class Encoder:
    """Normalizes, filters and tokenizes blocks of samples. It may run in any process.

    Args:
        input_fields: The fields of the samples as they are given.
        config: The options that decide what is stored.
        first_sample: Shows whether given ids have special tokens. Without it, ids stay as given.
        has_version_2_conditions: Evaluate `where` as state versions 1 and 2 did.
    """

    def __init__(
        self,
        input_fields: tuple[Field, ...],
        config: EncoderConfig,
        first_sample: Block | None = None,
        *,
        has_version_2_conditions: bool = False,
    ) -> None:
        self.input_fields = input_fields
        self.input_names = {field.name for field in input_fields}
        self.config = config.adapt_to_fields(self.input_names).load_test_sets()
        self._text_encoders = _select_text_encoders(input_fields, self.config)
        self._normalizer = IdNormalizer(input_fields, self.config, first_sample)
        self._sample_encoders = create_sample_encoders(
            input_fields, self._text_encoders, self.config
        )
        stored_fields = self._build_stored_fields()
        self._field_tokenizers = self._find_tokenizers(stored_fields)
        self.schema = self._build_schema(stored_fields)
        context = self._build_filter_context()
        self._filters = create_filters(
            replace(context, has_version_2_conditions=has_version_2_conditions)
        )
        self._hashed_fields = select_hashed_fields(
            input_fields, config.filters.duplicates, config.unstored_names
        )
        self._stored_hashed_fields: list[Field] = []
        if config.base_schema:
            self._stored_hashed_fields = select_stored_fields(
                self.schema, config.filters.duplicates, has_chats=bool(config.chat)
            )
        self._signature_encoder = None
        if config.filters.near_duplicates:
            self._signature_encoder = SignatureEncoder(
                self._select_text_fields(), self._field_tokenizers, config.chat
            )

    @property
    def tokenizers(self) -> list[Tokenizer]:
        """The distinct tokenizers of the stored fields."""
        by_key = {tokenizer.key: tokenizer for tokenizer in self._field_tokenizers.values()}
        return list(by_key.values())

    @property
    def tokenizes(self) -> bool:
        return bool(self._text_encoders or self.config.chat)

    @property
    def settings(self) -> list[object]:
        """What decides the result besides the schema and the input, as JSON values."""
        config = self.config
        return [
            repr(config.filters),
            [sample_filter.settings for sample_filter in self._filters],
            self._normalizer.settings,
            {name: encoder.settings for name, encoder in self._text_encoders.items()},
            config.separator,
            config.chat and config.chat.settings,
        ]

    def get_tokenizer(self, name: str) -> Tokenizer | None:
        """Return the tokenizer of the stored field `name`, if it has one."""
        return self._field_tokenizers.get(name)

    def encode(self, samples: Block, statuses: Array | None = None) -> EncodeResult:
        """Samples that pass the filters are dropped if their `DuplicateStatus` says so."""
        return self._encode_normalized(self._normalizer(samples), statuses)

    def compute_keys(self, samples: Block) -> DuplicateKeys:
        """Return the hashes and signatures of `samples`, which are 0 for those that filters drop.

        A dropped sample must not hide a later duplicate that passes the filters.
        """
        samples = self._normalizer(samples)
        sample_count = count_samples(samples)
        hashes = None
        signatures = None
        if self.config.filters.duplicates:
            hashes = np.zeros(sample_count, np.uint64)
        if self._signature_encoder:
            signatures = np.zeros((sample_count, SIGNATURE_SLOTS), np.uint16)

        if self.config.base_schema:
            # The dataset that is appended to has only ids, so the samples are compared as ids.
            encoded = self._encode_normalized(samples, None)
            if encoded.is_kept.any():
                stored_keys = self.compute_stored_keys(encoded.samples)
                if hashes is not None and stored_keys.hashes is not None:
                    hashes[encoded.is_kept] = stored_keys.hashes
                if signatures is not None and stored_keys.signatures is not None:
                    signatures[encoded.is_kept] = stored_keys.signatures
            return DuplicateKeys(sample_count, hashes, signatures)

        if self._signature_encoder and signatures is not None:
            # Similar samples may differ in anything that a filter tests.
            is_kept = self._find_kept(samples, has_equal_sides=False)
            kept_samples = take_rows(samples, np.flatnonzero(is_kept))
            signatures[is_kept] = self._signature_encoder.encode(kept_samples)
        if hashes is not None:
            hashes = self._compute_hashes(samples)
        return DuplicateKeys(sample_count, hashes, signatures)

    def compute_stored_keys(self, stored_samples: Block) -> DuplicateKeys:
        """In an append, return what `compute_keys` gives for the input of `stored_samples`."""
        hashes = None
        signatures = None
        if self.config.filters.duplicates:
            hashes = hash_samples(self._stored_hashed_fields, stored_samples)
        if self._signature_encoder:
            signatures = self._signature_encoder.encode(stored_samples)
        return DuplicateKeys(count_samples(stored_samples), hashes, signatures)

    def _select_text_fields(self) -> list[Field]:
        """Return the fields by which near-duplicates are found: in an append, the stored ones."""
        if self.config.chat:
            stored_names = {INPUT_IDS, *PREFERENCE_FIELDS}
            input_names = set(CHAT_FIELDS)
        else:
            stored_names = {field.name for field in self.schema.token_fields} - {LOSS_MASK}
            if not stored_names:
                string_fields = [field for field in self.schema.fields if field.kind == "string"]
                stored_names = {*find_sides(field.name for field in string_fields)} - {FILE, LINE}
            input_names = stored_names
        if self.config.base_schema:
            return [field for field in self.schema.fields if field.name in stored_names]
        return [field for field in self.input_fields if field.name in input_names]

    def _compute_hashes(self, samples: Block) -> Array:
        if self.config.chat:
            hashes = hash_samples(self._hashed_fields, sort_chat_keys(samples))
        else:
            hashes = hash_samples(self._hashed_fields, samples)
        if len(self._hashed_fields) == len(self.input_fields):
            return hashes  # a duplicate is dropped by the same filters as its original
        side_names = {side.name for side in _get_stored_sides(self.schema)}
        has_equal_sides = side_names <= {field.name for field in self._hashed_fields}
        hashes[~self._find_kept(samples, has_equal_sides)] = 0
        return hashes

    def _find_kept(self, samples: Block, has_equal_sides: bool) -> Array:
        """Return which samples pass the filters that may tell a duplicate from its original.

        If duplicates have equal sides, the filters on ids cannot, which saves tokenizing.
        """
        filters_by_ids = any(f.needs_ids and f.reason != EMPTY for f in self._filters)
        skips_chats = self.config.chat and self.config.max_bad_fraction is not None
        needs_ids = (filters_by_ids or skips_chats or not self.tokenizes) and not has_equal_sides
        if needs_ids or any(sample_filter.input_names for sample_filter in self._filters):
            return self._encode_normalized(samples, None).is_kept
        return self._apply_filters(samples, [], needs_ids=False)

    def _encode_normalized(self, samples: Block, statuses: Array | None) -> EncodeResult:
        dropped: DroppedRows = []
        is_kept = self._apply_filters(samples, dropped, needs_ids=False)
        try:
            encoded = self._encode_rows(samples, is_kept)
        except InputError:
            if not self.config.chat or self.config.max_bad_fraction is None:
                raise
            # Finding the rejected chats renders each separately, so it is done only on failure.
            _drop_rows(
                is_kept,
                find_rejected_chats(self.config.chat, samples),
                REJECTED_BY_TEMPLATE,
                dropped,
            )
            encoded = self._encode_rows(samples, is_kept)
        rows = np.flatnonzero(is_kept)
        if not len(rows):
            return EncodeResult({}, dropped, is_kept)

        dropped_counts = encoded.pop(DROPPED_REASONING, None) if self.config.chat else None
        # `is_stored` is indexed like `encoded`, which holds only `rows`.
        input_columns = {
            INPUT_PREFIX + name: samples[name].take(rows)
            for sample_filter in self._filters
            for name in sample_filter.input_names
        }
        dropped_by_ids: DroppedRows = []
        is_stored = self._apply_filters(encoded | input_columns, dropped_by_ids, needs_ids=True)
        if statuses is not None and self.config.filters.duplicates:
            is_duplicate = statuses[rows] == DuplicateStatus.EXACT
            _drop_rows(is_stored, is_duplicate, DUPLICATE, dropped_by_ids)
        if statuses is not None and self.config.filters.near_duplicates:
            is_duplicate = statuses[rows] == DuplicateStatus.NEAR
            _drop_rows(is_stored, is_duplicate, NEAR_DUPLICATE, dropped_by_ids)
        dropped += [(reason, rows[indices]) for reason, indices in dropped_by_ids]
        is_kept[rows] = is_stored
        breaks = any(e.breaks_when_joined(samples, is_kept) for e in self._sample_encoders)
        dropped_count = 0
        if dropped_counts is not None:
            dropped_count = int(dropped_counts.values[is_stored].sum())
        stored = take_samples(encoded, np.flatnonzero(is_stored))
        return EncodeResult(stored, dropped, is_kept, breaks, dropped_count)

    def _apply_filters(self, samples: Block, dropped: DroppedRows, needs_ids: bool) -> Array:
        """Return which samples pass the filters of one stage, and add the rest to `dropped`."""
        is_kept = np.ones(count_samples(samples), bool)
        for sample_filter in self._filters:
            if sample_filter.needs_ids == needs_ids:
                violations = sample_filter.find_violations(samples, is_kept)
                _drop_rows(is_kept, violations, sample_filter.reason, dropped)
        return is_kept

    def _encode_rows(self, samples: Block, is_kept: Array) -> Block:
        if not is_kept.any():
            return {}
        if not is_kept.all():
            samples = take_rows(samples, np.flatnonzero(is_kept))
        columns = dict(samples)
        for name in self.config.keep_text:
            columns[name + TEXT_SUFFIX] = samples[name]
        for sample_encoder in self._sample_encoders:
            columns |= sample_encoder.encode(samples)
        encoded = {field.name: columns[field.name] for field in self.schema.fields}
        for field in self.schema.token_fields:
            ids = encoded[field.name]
            self._check_id_range(field.name, ids)
            encoded[field.name] = replace(ids, values=downcast_unsigned(ids.values))
        if self.config.chat:
            encoded[DROPPED_REASONING] = columns[DROPPED_REASONING]
        return encoded

    def _check_id_range(self, name: str, ids: Column) -> None:
        tokenizer = self._field_tokenizers.get(name)
        if not tokenizer or name in self._text_encoders or self.config.chat:
            return  # only ids that the user supplied can be out of range
        max_id = ids.values.max(initial=0)
        if max_id >= tokenizer.size:
            raise InputError(
                f"{name} holds the id {max_id}, and the tokenizer {tokenizer.name} has only "
                f"{tokenizer.size:,}. Give the tokenizer that made the ids, with any added tokens, "
                "or none."
            )

    def _build_stored_fields(self) -> list[Field]:
        config = self.config
        fields = [config.get_stored_field(field) for field in self.input_fields]
        fields = [field for field in fields if field.name not in config.unstored_names]
        for sample_encoder in self._sample_encoders:
            fields = sample_encoder.update_fields(fields)
        fields = [self._normalizer.get_stored_field(field) for field in fields]
        # A kept text is stored as an additional string field beside its ids.
        for name in config.keep_text:
            if name not in self._text_encoders or name + TEXT_SUFFIX in self.input_names:
                raise InputError(
                    f"The text of {name!r} cannot be kept: it must be a field that is tokenized, "
                    f"with no {name + TEXT_SUFFIX!r} beside it, in "
                    f"{Schema(self.input_fields).describe()}."
                )
            is_list = any(field.name == name and field.is_list for field in self.input_fields)
            fields.append(Field(name + TEXT_SUFFIX, "string", is_list=is_list))
        return fields

    def _find_tokenizers(self, stored_fields: Sequence[Field]) -> dict[str, Tokenizer]:
        """Return the tokenizer of each field that has one, which may be an input dataset's."""
        encoders = {
            name: encoder
            for name, encoder in self.config.encoders.items()
            if name in self.input_names
        }
        for sample_encoder in self._sample_encoders:
            encoders = {**sample_encoder.field_encoders, **encoders}
        source_schema = self.config.source_schema or SourceSchema(Schema(()), {})
        tokenizers = {}
        for field in stored_fields:
            if field.tokenizer and field.name in encoders:
                tokenizers[field.name] = encoders[field.name].tokenizer
            elif field.tokenizer:
                tokenizers[field.name] = source_schema.tokenizers[field.tokenizer]
        return tokenizers

    def _build_schema(self, stored_fields: Sequence[Field]) -> Schema:
        # None means that it is unknown whether the sides can be joined.
        is_joined = None
        if any(encoder.prompt_name == SOURCE for encoder in self._sample_encoders):
            is_joined = True
        elif self.config.source_schema:
            is_joined = self.config.source_schema.schema.is_joined
        # The first field that has a tokenizer determines the pair template.
        templates = (tokenizer.pair_template for tokenizer in self._field_tokenizers.values())
        return Schema(tuple(stored_fields), next(templates, ()), is_joined)

    def _build_filter_context(self) -> FilterContext:
        stored_sides = _get_stored_sides(self.schema)
        side_names = [side.name for side in stored_sides]
        if not side_names:  # with no tokenizer, text is stored as strings and can still be filtered
            side_names = find_sides(f.name for f in self.schema.fields if f.kind == "string")
        if self.config.chat:
            side_names = []
        # A row of special tokens alone was not empty as given.
        may_be_empty = set(self._normalizer.wrapped_fields)
        # A short prompt may be entirely inside the first token of its response.
        may_be_empty |= {e.prompt_name for e in self._sample_encoders if e.prompt_name}
        if self.schema.is_joined:
            may_be_empty.add(SOURCE)
        return FilterContext(
            options=self.config.filters,
            input_fields={field.name: field for field in self.input_fields},
            input_sides=[field for field in self.input_fields if field.name in side_names],
            stored_schema=self.schema,
            stored_sides=stored_sides,
            has_chats=bool(self.config.chat),
            tokenized_names=set(self._text_encoders),
            may_be_empty=may_be_empty,
            tokenizers=self._field_tokenizers,
            excluded_texts=self.config.excluded_texts,
        )


def _select_text_encoders(
    input_fields: tuple[Field, ...], config: EncoderConfig
) -> Mapping[str, FieldEncoder]:
    """Return the encoders of the string fields, or raise if `config` names an absent field."""
    input_names = {field.name for field in input_fields}
    missing_names = config.required_names - input_names
    if not (missing_names or config.chat or input_names & config.encoders.keys()):
        # A tokenizer that applies to no field would be ignored silently.
        missing_names = frozenset(config.encoders)
    if missing_names:
        remedy = "Name those, as in tokenizer={field: tokenizer}."
        if MESSAGES in input_names:
            remedy = f"For chats, pass {format_option('chat', True, flag='--chat COLUMN')}."
        raise InputError(
            f"Options are given for {' and '.join(sorted(missing_names))}, but the samples hold "
            f"{Schema(input_fields).describe()}.",
            remedy=remedy,
        )
    string_names = [field.name for field in input_fields if field.kind == "string"]
    return {name: config.encoders[name] for name in string_names if name in config.encoders}


def _get_stored_sides(schema: Schema) -> list[Field]:
    side_names = find_sides(field.name for field in schema.fields)
    return [field for field in schema.token_fields if field.name in side_names]


def _drop_rows(is_kept: Array, violations: Array, reason: str, dropped: DroppedRows) -> None:
    """Clear `is_kept` in place, and record the samples that no earlier filter dropped."""
    dropped.append((reason, np.flatnonzero(is_kept & violations)))
    is_kept &= ~violations
