"""The options of a writer that determine what is stored."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeGuard

import pyarrow as pa

from shardstream.condition import Condition
from shardstream.encode.exclusion import read_excluded_texts
from shardstream.encode.filters import Filters
from shardstream.errors import InputError, OptionError, format_option, validate_int
from shardstream.format.schema import (
    INPUT_IDS,
    MAX_ID,
    PROMPT,
    SOURCE,
    TARGET,
    TEXT_SUFFIX,
    Field,
    Schema,
    find_sides,
    is_negative,
    is_preference,
)
from shardstream.ingest.chat import MESSAGES
from shardstream.ingest.corpus import Corpus
from shardstream.sources.concat import ConcatSource
from shardstream.text.chat import Chat, ChatEncoder
from shardstream.text.json_tokenizer import JsonTokenizer
from shardstream.text.loading import load_chat, load_encoders
from shardstream.text.roles import TokenizerLoader, assign_role, find_misplaced_task
from shardstream.text.stored import Decoder
from shardstream.text.tokenization import FieldEncoder, Tokenization
from shardstream.text.tokenizer import Tokenizer
from shardstream.text.vocabulary import Vocabulary

SpecialIds = int | Mapping[str, int] | None  # one id for all fields, or an id by field name


def _get_field_id(field_name: str, option: str, ids: SpecialIds) -> int | None:
    """Return the validated id that `ids`, the value of `option`, has for a field."""
    token_id = ids.get(field_name) if isinstance(ids, Mapping) else ids
    if token_id is None:
        return None
    return validate_int(option, token_id, 0, MAX_ID)


def _is_by_field(option: Any) -> TypeGuard[Mapping[str, Any]]:
    # A `Vocabulary` is a mapping too, but is one value for all fields.
    return isinstance(option, Mapping) and not isinstance(option, Vocabulary)


def _build_tokenizations(
    tokenizer: Any, default_names: Sequence[str], ids: Mapping[str, SpecialIds]
) -> dict[str, Tokenization]:
    """Return a `Tokenization` for each field, with the values of `ids` where it sets none."""
    if tokenizer is None:
        return {}
    if not _is_by_field(tokenizer):
        tokenizer = dict.fromkeys(default_names, tokenizer)
    tokenizations = {}
    for field_name, tokenization in tokenizer.items():
        if not isinstance(tokenization, Tokenization):
            tokenization = Tokenization(tokenization)
        default_ids: dict[str, Any] = {}
        for option, values in ids.items():
            token_id = _get_field_id(field_name, option, values)
            if getattr(tokenization, option) is None:
                default_ids[option] = token_id
        tokenizations[field_name] = replace(tokenization, **default_ids)
    return tokenizations


class SourceSchema(NamedTuple):
    """How an input dataset stores the fields that are copied from it, under their new names."""

    schema: Schema
    tokenizers: Mapping[str, Tokenizer]
    has_special_tokens: bool = False  # whether the given ids have their prefix and suffix


@dataclass(frozen=True)
class EncoderConfig:
    """`create` builds it from a user's options, and `adapt_to_*` specializes it for an input."""

    encoders: Mapping[str, FieldEncoder]  # by field name
    special_ids: Mapping[str, SpecialIds]  # the options "pad_id" and "eos_id"
    filters: Filters
    keep_text: tuple[str, ...] = ()
    required_names: frozenset[str] = frozenset()  # the fields that options name
    separator: str | None = None
    chat: ChatEncoder | None = None
    keeps_chats: bool = False  # the conversations are stored as JSON, beside their ids
    excluded_texts: pa.Array | None = None  # the texts of test sets, once they are loaded
    unstored_names: tuple[str, ...] = ()  # the fields that are read only for a filter
    source_schema: SourceSchema | None = None  # if the input is a dataset
    is_for_sides: bool = False  # one tokenizer was given, and no field named
    max_bad_fraction: float | None = None  # the fraction of chats that a template may reject
    keeps_padding: bool = False  # given ids are stored unchanged
    base_schema: Schema | None = None  # of the dataset that is appended to
    source_prefix: str = ""  # of a `Tokenization` that was given for both sides

    @classmethod
    def create(
        cls,
        tokenizer: Any = None,
        pad_id: SpecialIds = None,
        eos_id: SpecialIds = None,
        filters: Filters | None = None,
        keep_text: Sequence[str] = (),
        separator: str | None = None,
        chat: bool | Chat = False,
    ) -> Self:
        """Load the tokenizers. `Writer` documents the parameters."""
        if filters is None:
            filters = Filters()
        if not isinstance(filters, Filters):
            raise OptionError(f"filters must be a shardstream.Filters, not {filters!r}.")
        if isinstance(keep_text, str):
            keep_text = [keep_text]
        keep_text = tuple(dict.fromkeys(keep_text))
        ids = {"pad_id": pad_id, "eos_id": eos_id}
        default_names = (INPUT_IDS,) if chat else (SOURCE, TARGET)
        tokenizations = _build_tokenizations(tokenizer, default_names, ids)

        if chat:
            if list(tokenizations) != [INPUT_IDS] or separator is not None:
                raise OptionError("Chats take one tokenizer, and no separator.")
            if keep_text not in ((), (MESSAGES,)):
                option = format_option("keep_text", MESSAGES)
                raise OptionError(
                    f"A chat keeps all of its text together, but keep_text is {keep_text}.",
                    remedy=f"Pass {option}.",
                )
            if not isinstance(chat, Chat):
                chat = Chat()
            encoder, chat_encoder = load_chat(INPUT_IDS, tokenizations[INPUT_IDS], chat)
            return cls(
                {INPUT_IDS: encoder}, ids, filters, chat=chat_encoder, keeps_chats=bool(keep_text)
            )

        if not isinstance(separator, str | None):
            raise OptionError(f"separator is text, not {separator!r}. Give ids to Causal.")
        encoders = load_encoders(tokenizations)
        is_for_sides = not _is_by_field(tokenizer)
        source_prefix = ""
        if is_for_sides and encoders:
            # A task prefix belongs to the model's input, and not to its labels.
            source_prefix = encoders[SOURCE].task
            encoders[TARGET] = encoders[TARGET].with_task("")
        options_by_field = [value for value in (tokenizer, pad_id, eos_id) if _is_by_field(value)]
        return cls(
            encoders,
            ids,
            filters,
            keep_text=keep_text,
            required_names=frozenset(name for option in options_by_field for name in option),
            separator=separator,
            is_for_sides=is_for_sides,
            source_prefix=source_prefix,
        )

    def load_test_sets(self, corpus: Corpus | None = None) -> Self:
        """Return the config with `excluded_texts`, read with the options of `corpus`."""
        if self.excluded_texts is not None:
            return self
        return replace(self, excluded_texts=read_excluded_texts(self.filters.exclude, corpus))

    def adapt_to_fields(self, names: Collection[str]) -> Self:
        """Return the config with an encoder for each side among the input fields `names`.

        One tokenizer for `src` and `tgt` also encodes negatives and the fields of a preference.
        """
        if not (self.is_for_sides and self.encoders):
            target = self.encoders.get(TARGET)
            if not target or TARGET not in names:
                return self
            negatives = {name: target.with_name(name) for name in names if is_negative(name)}
            return replace(self, encoders={**negatives, **self.encoders})
        if self.source_prefix and SOURCE not in names and PROMPT not in names:
            # No field is the model's input alone, so the other sides get the prefix.
            with_prefix = {**self.encoders, TARGET: self.encoders[SOURCE].with_name(TARGET)}
            return replace(self, encoders=with_prefix, source_prefix="").adapt_to_fields(names)
        encoders = dict(self.encoders)
        if SOURCE in names or is_preference(names):
            for name in find_sides(names):
                if name not in self.encoders:
                    role = SOURCE if name == PROMPT else TARGET
                    encoders[name] = self.encoders[role].with_name(name)
        return replace(self, encoders=encoders)

    def adapt_to_corpus(self, corpus: Corpus, may_join: bool = False) -> tuple[Self, Corpus]:
        """Return the config with the defaults of `corpus`, and `corpus` prepared for the config.

        With `may_join`, a prompt and its continuation are tokenized as one text, if the tokenizer
        is a causal model's.
        """
        default_ids = corpus.special_ids
        special_ids = dict(self.special_ids)
        for option, ids in self.special_ids.items():
            if ids is None:
                special_ids[option] = default_ids.get(option)
        config = replace(
            self, special_ids=special_ids, keeps_padding=self.keeps_padding or corpus.keeps_padding
        )
        config = config.load_test_sets(corpus)
        if may_join and corpus.is_continued and self.separator is None and self._is_for_decoder:
            config = replace(config, separator="")
        text_columns: dict[str, Any] = {}
        if self.chat and corpus.has_kept_chats:
            corpus = corpus.select_kept_chats()
            chat = self.chat.inherit_settings(corpus.get_stored_provenance())
            config = replace(config, chat=chat, keeps_chats=True)
        if corpus.stored_input:
            config, text_columns = config._adapt_to_dataset(*corpus.stored_input)

        condition_types = Condition(self.filters.where).types if self.filters.where else {}
        corpus, unstored_names = corpus.prepare_for_write(
            self.encoders, condition_types, text_columns
        )
        if self.chat:
            corpus.set_chat_preference(partial(bool, True))  # a lambda could not be pickled
        config = replace(
            config,
            unstored_names=tuple(unstored_names),
            max_bad_fraction=corpus.read_stats.max_bad_fraction,
        )
        return config, corpus

    @property
    def _is_for_decoder(self) -> bool:
        """Whether both sides have one tokenizer.json that adds no suffix, as a causal model's."""
        source = self.encoders.get(SOURCE)
        target = self.encoders.get(TARGET)
        if not (source and target) or source.tokenizer is not target.tokenizer:
            return False
        return isinstance(source.tokenizer, JsonTokenizer) and not source.tokenizer.get_affixes()[1]

    def _adapt_to_dataset(
        self, data: ConcatSource, columns: Mapping[str, str]
    ) -> tuple[Self, dict[str, Any]]:
        """Return the config for rewriting `data`, and the text columns that replace `columns`.

        A field with a new tokenizer is read from its kept text. Any other is copied as stored.
        """
        schema = data.members[0].schema
        copied_fields = []
        keep_text = list(self.keep_text)
        text_columns: dict[str, Any] = {}
        load = Decoder(data).get_tokenizer
        for name, column in columns.items():
            field = schema.get(column)
            if field and field.tokenizer and name in self.encoders:
                if not schema.get(column + TEXT_SUFFIX):
                    kept_name = MESSAGES if self.chat else column
                    option = format_option(
                        f"keep_text=[{kept_name!r}]", flag=f"--keep-text {kept_name}"
                    )
                    raise OptionError(
                        f"{data.name} holds {column} only as ids, so it cannot be encoded again. "
                        f"Leave out the tokenizer, or write the dataset with {option}."
                    )
                text_columns[name] = column + TEXT_SUFFIX
                if columns.get(name + TEXT_SUFFIX) == text_columns[name] and name in keep_text:
                    keep_text.remove(name)  # the text is already copied as a field
            elif field and field.kind == "tokens" and name not in self.encoders:
                copied_fields.append(_rename_field(field, name, data, lambda f: load(f.tokenizer)))

        # The ids of joined sides are valid only in their stored order, with their tokenizer.
        is_renamed = any(columns.get(side, side) != side for side in (SOURCE, TARGET))
        is_joined = schema.is_joined
        if text_columns or is_renamed:
            if is_joined and self.separator is None:
                raise OptionError(
                    f"{data.name} was written with a separator, so its sides need one again, and "
                    "cannot be swapped."
                )
            is_joined = None
        source_schema = SourceSchema(
            Schema(tuple(copied_fields), schema.pair_template, is_joined),
            {field.tokenizer: load(field.tokenizer) for field in copied_fields if field.tokenizer},
        )
        return replace(self, source_schema=source_schema, keep_text=tuple(keep_text)), text_columns

    def adapt_to_samples(self, data: ConcatSource) -> Self:
        """Return the config for the samples of a `ShardDataset` of `data`, keeping its fields."""
        schemas = [member.schema for member in data.members]
        config = self.adapt_to_fields([field.name for field in schemas[0].fields])
        encoders = dict(config.encoders)
        fields = []
        for field in schemas[0].fields:
            if field.kind != "tokens" and not field.labels:
                continue
            encoder = encoders.get(field.name)
            if encoder and (encoder.task or encoder.tokenizer.key != field.tokenizer):
                continue  # the writer's tokenizer takes precedence over the stored field
            encoders.pop(field.name, None)
            # What differs among the sources of a mix, such as a tag, is stored with the content.
            variants = [schema.get(field.name) or field for schema in schemas]
            prefix = _find_common_prefix([variant.prefix for variant in variants])
            suffix = _find_common_prefix([variant.suffix[::-1] for variant in variants])[::-1]
            fields.append(replace(field, prefix=prefix, suffix=suffix, tag=()))
        load = Decoder(data).get_tokenizer
        stored_keys = {key for member in data.members for key in member.stored.tokenizers}
        # A field cannot refer to a tokenizer that the source did not store.
        fields = [f if f.tokenizer in stored_keys else replace(f, tokenizer=None) for f in fields]
        source_schema = SourceSchema(
            replace(schemas[0], fields=tuple(fields)),
            {field.tokenizer: load(field.tokenizer) for field in fields if field.tokenizer},
            has_special_tokens=True,
        )
        return replace(config, encoders=encoders, is_for_sides=False, source_schema=source_schema)

    def is_inherited(self, name: str) -> bool:
        """Return whether the field `name` is copied from an input dataset, with its tokenizer."""
        return bool(self._get_source_field(name)) and name not in self.encoders

    def has_pad_id(self, name: str) -> bool:
        """Return whether an option sets the pad id of the field `name`."""
        return _get_field_id(name, "pad_id", self.special_ids["pad_id"]) is not None

    def get_stored_field(self, field: Field) -> Field:
        """Return the field in which the input field `field` is stored."""
        return replace(self._get_item_field(field), is_list=field.is_list)

    def _get_item_field(self, field: Field) -> Field:
        encoder = self.encoders.get(field.name)
        if encoder and field.kind == "string":
            return encoder.field
        source_field = self._get_source_field(field.name)
        if field.kind != "tokens":
            if source_field and source_field.kind == field.kind:
                return source_field
            return field
        if encoder:  # `IdNormalizer` decides whether readers add special tokens
            return replace(encoder.field, prefix=(), suffix=())
        ids = self._get_special_ids(field.name)
        if source_field:
            return replace(source_field, **ids)
        return replace(field, pad_id=ids.get("pad_id", 0), eos_id=ids.get("eos_id"))

    def check_appendable(self, new: Schema, old: Schema, location: str) -> None:
        """Raise unless samples of `new` can be added to the dataset of `old` at `location`."""
        if {field.name for field in new.fields} != {field.name for field in old.fields}:
            raise InputError(
                f"{location} holds {old.describe()}, so {new.describe()} cannot be added."
            )
        if bool(new.is_joined) != bool(old.is_joined):
            preposition = "with" if old.is_joined else "without"
            raise InputError(
                f"{location} was written {preposition} a separator, so append {preposition} one."
            )
        for stored in old.fields:
            # The special ids that this write does not set default to the stored ones.
            set_ids = self._get_special_ids(stored.name)
            defaults = {
                option: getattr(stored, option)
                for option in self.special_ids
                if option not in set_ids
            }
            field = replace(new.get(stored.name) or stored, **defaults)
            if field != stored:
                raise InputError(
                    f"{location} stores {stored.to_json()}, so {field.to_json()} cannot be added. "
                    f"{_suggest_append_remedy(stored, field, location)}"
                )

    def _get_source_field(self, name: str) -> Field | None:
        if not self.source_schema:
            return None
        return self.source_schema.schema.get(name)

    def _get_special_ids(self, name: str) -> dict[str, Any]:
        """Return, by option, the special ids that are set for the field `name`."""
        ids = {
            option: _get_field_id(name, option, value) for option, value in self.special_ids.items()
        }
        return {option: token_id for option, token_id in ids.items() if token_id is not None}


def _suggest_append_remedy(stored: Field, field: Field, location: str) -> str:
    if stored.labels and field.labels and set(field.labels) <= set(stored.labels):
        option = format_option(f"labels={list(stored.labels)!r:.300}", flag=f"--labels {location}")
        return f"To keep its classes, pass {option}"
    if {stored.kind, field.kind} == {"int", "float"}:
        option = format_option("types", {field.name: "float"}, flag=f"--type {field.name}=float")
        return f"Give both writes {option}."
    return "Append with the tokenizer and options of the first write."


def _rename_field(field: Field, name: str, data: ConcatSource, load: TokenizerLoader) -> Field:
    schema = data.members[0].schema
    renamed = assign_role(field, name, schema.get(name), load)
    task = find_misplaced_task(renamed, field.name, schema, load)
    if task:
        raise OptionError(
            f"{data.name} was written with the prefix {task!r}, which may be wrong for "
            f"{field.name!r} stored as {name!r}. Read it as Source(url, fields=..., "
            f'prefixes={{"{name}": TEXT}}), and pass a ShardDataset of that to Writer.write_all.'
        )
    return renamed


def _find_common_prefix(sequences: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    prefix = []
    for ids in zip(*sequences, strict=False):
        if len(set(ids)) > 1:
            break
        prefix.append(ids[0])
    return tuple(prefix)
