"""`Tokenization`, a tokenizer with its options, and the encoder that applies it to one field."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import OptionError, validate_int
from shardstream.format.block import Column
from shardstream.format.schema import MAX_ID, Field
from shardstream.ragged import concatenate_ranges
from shardstream.text.byte_level import DISABLE_VARIABLE, is_gigatoken_disabled
from shardstream.text.tokenizer import ROLES, Tokenizer
from shardstream.text.vocabulary import Split


@dataclass(frozen=True)
class Tokenization:
    """How the text of a field is converted to ids.

    Args:
        source: A tokenizer's file, directory or Hub name, a `Vocabulary`, or a transformers
            tokenizer.
        dictionary: A vocabulary whose ids replace those of a SentencePiece model or of BPE codes.
        prefix: Text that starts every sample and is never truncated, such as T5's task.
        pad_id: The padding id.
        bos_id: The id that starts every sample. It replaces the template's first id.
        eos_id: The id that ends every sample. It replaces the template's last id.
        unk_id: The id of unknown tokens.
        added_tokens: New tokens, which get the next free ids and are matched in text.
        added_special_tokens: Like `added_tokens`, but omitted when decoding.
        control_tokens: Encode text that spells a special token, such as `</s>`, as that token.
        lowercase: Whether to lowercase text, for a BERT vocab.txt or a word vocabulary. By default
            it is taken from the file.
        split: For a word vocabulary: "whitespace", "character", or a function from text to words.
        src_lang: The source language code, for NLLB, mBART and M2M100.
        tgt_lang: The target language code, for those and for multilingual Marian models.
    """

    source: Any
    _: KW_ONLY
    dictionary: Any = None
    prefix: str = ""
    pad_id: int | None = None
    bos_id: int | None = None
    eos_id: int | None = None
    unk_id: int | None = None
    added_tokens: Sequence[str] = ()
    added_special_tokens: Sequence[str] = ()
    control_tokens: bool = False
    lowercase: bool | None = None
    split: Split | None = None
    src_lang: str | None = None
    tgt_lang: str | None = None

    def __post_init__(self) -> None:
        for role in ROLES:
            name = f"{role}_id"
            token_id = getattr(self, name)
            if token_id is not None:
                # The dataclass is frozen, and a NumPy integer must become an `int`.
                object.__setattr__(self, name, validate_int(name, token_id, 0, MAX_ID))
        for tokens in (self.added_tokens, self.added_special_tokens):
            if isinstance(tokens, str) or not all(tokens):
                raise OptionError(
                    f"Added tokens must be a list of non-empty strings, got {tokens!r}."
                )


class FieldTokenizer(NamedTuple):
    """A tokenizer, and the ids that its template puts before and after one field's text."""

    tokenizer: Tokenizer
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]


class FieldEncoder:
    """Encodes the text of one field. If the template has no suffix, EOS becomes the suffix.

    The prefix and the suffix are not stored with each sample. `field` records them for readers.

    Args:
        name: The field's name.
        field_tokenizer: The loaded tokenizer and its template.
        options: The user's options for this field.
    """

    def __init__(self, name: str, field_tokenizer: FieldTokenizer, options: Tokenization) -> None:
        tokenizer, prefix, suffix = field_tokenizer
        self.tokenizer = tokenizer
        # The special tokens that are recognized in text.
        if options.control_tokens:
            self._matched = frozenset(tokenizer.get_special_tokens())
        else:
            self._matched = frozenset(options.added_special_tokens)
        if options.bos_id is not None:
            prefix = (options.bos_id, *prefix[1:])
        self._template_prefix = prefix
        suffix, eos_id = _resolve_eos(suffix, tokenizer.get_role_id("eos"), options.eos_id)
        self._tokenizer_unk_id = tokenizer.get_role_id("unk")
        self.field: Field = Field(
            name,
            "tokens",
            pad_id=_choose_id(options.pad_id, tokenizer.get_role_id("pad"), eos_id, 0),
            eos_id=eos_id,
            unk_id=_choose_id(options.unk_id, self._tokenizer_unk_id),
            prefix=prefix,
            suffix=suffix,
            tokenizer=tokenizer.key,
        )
        self._set_task(options.prefix, tokenizer.encode_prefix)

    def with_task(self, text: str, encode: Callable[..., list[int]] | None = None) -> FieldEncoder:
        """Return a copy with the prefix `text`. `encode` replaces `Tokenizer.encode_prefix`."""
        encoder = copy.copy(self)
        encoder._set_task(text, encode or self.tokenizer.encode_prefix)
        return encoder

    def _set_task(self, text: str, encode: Callable[..., list[int]]) -> None:
        self.task = ""
        # Trailing whitespace of the task that is tokenized with each sample instead.
        self._leading_whitespace = ""
        prefix = self._template_prefix
        if text.strip():
            self.task = text
            prefix = (*prefix, *self._encode_task(text, partial(encode, matched=self._matched)))
        self.field = replace(self.field, prefix=prefix)

    def _encode_task(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Return the task's ids such that, with a sample's, they are those of the joined text."""
        task = text.rstrip()
        whitespace = text[len(task) :]
        joined_ids = encode(f"{text}a")
        task_ids = encode(task)
        if joined_ids == task_ids + encode("a"):
            return task_ids
        # Byte-level tokenizers merge the whitespace into the following token.
        if joined_ids == task_ids + encode(f"{whitespace}a"):
            self._leading_whitespace = whitespace
            return task_ids
        return encode(text)

    def with_name(self, name: str) -> FieldEncoder:
        """Return a copy that encodes the field `name`."""
        encoder = copy.copy(self)
        encoder.field = replace(self.field, name=name)
        return encoder

    @property
    def settings(self) -> list[str]:
        """Everything besides `field` that determines the ids. A resumed write compares it."""
        settings = [self._leading_whitespace, *sorted(self._matched)]
        if is_gigatoken_disabled():
            # Shards that gigatoken encoded must not be reused.
            settings.append(DISABLE_VARIABLE)
        if self.tokenizer.runs_user_code:
            # A change to a user's function cannot be detected, so no earlier settings may match.
            settings.append(uuid4().hex)
        return settings

    def encode(self, texts: pa.Array, is_start: bool = True) -> Column:
        """Return the ids of `texts`, without affixes. `is_start` says that they follow the task."""
        if self._leading_whitespace and is_start:
            whitespace = pa.scalar(self._leading_whitespace, texts.type)
            texts = pc.binary_join_element_wise(whitespace, texts, pa.scalar("", texts.type))
        column = self.tokenizer.encode(texts, self._matched)
        if self._tokenizer_unk_id is None or self._tokenizer_unk_id == self.field.unk_id:
            return column
        is_unknown = column.values == self._tokenizer_unk_id
        values = np.where(is_unknown, np.int64(self.field.unk_id or 0), column.values)
        return Column(values, column.lengths)

    def strip_spelled_affixes(self, ids: Column, is_end: bool = True) -> Column:
        """Strip the prefix and suffix tokens that the text itself spelled, since readers add them.

        The suffix is stripped only if `is_end` says that `ids` end the sample.
        """
        special_ids = self.tokenizer.get_special_tokens()
        matched_ids = {special_ids[token] for token in special_ids if token in self._matched}
        if not matched_ids or not len(ids.values):
            return ids
        starts = ids.bounds[:-1].copy()
        stops = ids.bounds[1:].copy()
        for token_id in self.field.prefix:
            if token_id in matched_ids:
                starts += (starts < stops) & (ids.values.take(starts, mode="clip") == token_id)
        for token_id in reversed(self.field.suffix):
            if is_end and token_id in matched_ids:
                stops -= (starts < stops) & (ids.values[stops - 1] == token_id)
        lengths = stops - starts
        return Column(ids.values[concatenate_ranges(starts, lengths)], lengths)


def _resolve_eos(
    suffix: tuple[int, ...], tokenizer_eos_id: int | None, requested_eos_id: int | None
) -> tuple[tuple[int, ...], int | None]:
    """Return a field's suffix and EOS id, given the `suffix` of the tokenizer's template."""
    if requested_eos_id is not None:
        index = max(len(suffix) - 1, 0)
        # EOS is not always last: mBART's suffix is EOS and then the language.
        if tokenizer_eos_id in suffix:
            index = suffix.index(tokenizer_eos_id)
        return (*suffix[:index], requested_eos_id, *suffix[index + 1 :]), requested_eos_id
    if not suffix:
        if tokenizer_eos_id is None:
            return (), None
        return (tokenizer_eos_id,), tokenizer_eos_id
    if tokenizer_eos_id in suffix:
        return suffix, tokenizer_eos_id
    return suffix, suffix[-1]


def _choose_id(*candidates: int | None) -> int | None:
    """Return the first of `candidates` that is not None."""
    return next((token_id for token_id in candidates if token_id is not None), None)
