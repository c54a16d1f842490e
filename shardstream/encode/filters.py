"""Which samples are dropped from a dataset.

To add a filter, add its option at the end of `Filters`, subclass `SampleFilter`, and list the
subclass in `FILTER_TYPES`. A parameter of the same name in `cli/write.py` gives it a flag.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from numbers import Real
from typing import Any, ClassVar
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.condition import Condition
from shardstream.encode.chat_copies import find_copied_answers, find_equal_conversations
from shardstream.encode.chat_texts import CHAT_FIELDS, iter_message_texts
from shardstream.encode.duplicates import hash_samples
from shardstream.encode.exclusion import TextSet, are_equal
from shardstream.encode.overlap import OverlapIndex
from shardstream.errors import OptionError, format_option, validate_int
from shardstream.format.block import Block, Column
from shardstream.format.schema import (
    CHOSEN,
    LOSS_MASK,
    MAX_LENGTH,
    REJECTED,
    TARGET,
    TEXT_SUFFIX,
    Field,
    Schema,
    is_preference,
)
from shardstream.format.wire import compute_hex_hash
from shardstream.ingest.chat import MESSAGES, USER
from shardstream.ingest.formats.datasets import to_arrow_array
from shardstream.ingest.strings import column_to_strings, is_blank
from shardstream.ragged import Array
from shardstream.text.tokenizer import Tokenizer

EMPTY = "empty"
INPUT_PREFIX = "\0input "
_NO_PREFERENCE = "with chosen equal to rejected"
# The reasons of the filters that need no option. They are reported only if they drop a sample.
DEFAULT_REASONS = (EMPTY, _NO_PREFERENCE)
_ALWAYS_SHOWN_OPTIONS = ("empty", "min_length", "max_length", "max_ratio", "duplicates")


@dataclass(frozen=True, kw_only=True)
class Filters:
    """Which samples to drop. A sample is counted under the first filter that drops it.

    Args:
        empty: Drop samples with an empty side. By default only if that side was text. Unless it is
            False, a preference whose `chosen` and `rejected` have the same ids is dropped too.
        where: Keep only samples that meet a condition, such as "score > 0.7".
        exclude: Drop samples in which a text or a message overlaps these test sets, ignoring case,
            punctuation and spacing: a file, a `Corpus`, or a list of those. A file is read with
            the options of the input.
        exclude_ngram: The number of consecutive words that count as an overlap. A shorter test
            text must occur whole.
        copies: Drop samples whose sides are equal, ignoring case and spacing, and chats in which
            every answer repeats the message before it.
        keep: Keep only samples for which this function, given a dict of the fields, is true.
        min_length: The minimum token count of each side, without special tokens.
        max_length: The maximum token count of each side, with special tokens.
        max_ratio: The maximum length ratio of the longest side to the shortest, without special
            tokens.
        duplicates: Drop samples that equal an earlier one, or one of the dataset that is appended
            to: in every field, or in those listed.
        near_duplicates: Drop samples whose text is at least this similar to that of an earlier
            kept sample, or of one that is appended to. The similarity is the Jaccard index of the
            word 3-grams, estimated by MinHash. 0.8 is a common value.
        max_unknown: Stop the write if more than this fraction of a field's tokens is unknown.
    """

    empty: bool | None = None
    min_length: int | None = None
    max_length: int | None = None
    max_ratio: float | None = None
    duplicates: bool | Sequence[str] = False
    where: str | None = None
    exclude: Any = None
    copies: bool = False
    keep: Callable[[dict[str, Any]], Any] | None = None
    max_unknown: float = 0.5
    exclude_ngram: int = 13
    near_duplicates: float | None = None

    @property
    def compares_samples(self) -> bool:
        """Whether a sample's result depends on the earlier samples."""
        return bool(self.duplicates or self.near_duplicates)

    def __repr__(self) -> str:
        # The states of streams hold a hash of this text. Options that were added later therefore
        # appear only if they are set.
        defaults = vars(Filters())
        options = {
            name: value
            for name, value in vars(self).items()
            if name in _ALWAYS_SHOWN_OPTIONS or value != defaults[name]
        }
        if self.keep:
            options["keep"] = getattr(self.keep, "__name__", "function")
        if self.exclude:
            options["exclude"] = True
        return f"Filters({', '.join(f'{name}={value!r}' for name, value in options.items())})"

    def __post_init__(self) -> None:
        if self.min_length is not None:
            validate_int("min_length", self.min_length, 1)
        if self.max_length is not None:
            validate_int("max_length", self.max_length, 1)
        if self.max_ratio is not None and not self.max_ratio >= 1:
            raise OptionError(f"max_ratio must be 1 or more, not {self.max_ratio!r}.")
        if not 0 <= self.max_unknown <= 1:
            raise OptionError(f"max_unknown must be from 0 to 1, not {self.max_unknown!r}.")
        validate_int("exclude_ngram", self.exclude_ngram, 1)
        if self.exclude_ngram != Filters.exclude_ngram and not self.exclude:
            raise OptionError(
                f"{format_option('exclude_ngram')} requires {format_option('exclude')}."
            )
        threshold = self.near_duplicates
        is_number = isinstance(threshold, Real) and not isinstance(threshold, bool)
        if threshold is not None and not (is_number and 0 < threshold <= 1):
            raise OptionError(
                f"{format_option('near_duplicates', flag='--dedup-near')} must be a similarity in "
                f"(0, 1], such as 0.8, got {threshold!r}."
            )
        if not (self.keep is None or callable(self.keep)):
            raise OptionError(f"keep must be a function of a sample, not {self.keep!r}.")
        if isinstance(self.duplicates, str):
            object.__setattr__(self, "duplicates", (self.duplicates,))
        if self.where is not None:
            Condition(self.where)  # raises on a syntax error


@dataclass(frozen=True, kw_only=True)
class FilterContext:
    """The user's options, and what a filter may need to know about the fields."""

    options: Filters
    input_fields: Mapping[str, Field]
    input_sides: Sequence[Field]  # none for conversations
    stored_schema: Schema
    stored_sides: Sequence[Field]  # the sides that are stored as ids
    has_chats: bool
    tokenized_names: Collection[str]  # the fields that are given as text and stored as ids
    may_be_empty: Collection[str]  # the fields that may have no ids although they were not empty
    tokenizers: Mapping[str, Tokenizer]  # by field
    excluded_texts: pa.Array | None  # the texts of `options.exclude`
    has_version_2_conditions: bool = False  # for a stream that finishes an older state's epoch

    def describe_input(self) -> str:
        return Schema(tuple(self.input_fields.values())).describe()

    def find_text_field(self, side: Field) -> str | None:
        """Return the name of the input field that has the text of `side`, if there is one."""
        for name in (side.name, side.name + TEXT_SUFFIX):
            if name in self.input_fields and self.input_fields[name].kind == "string":
                return name
        return None

    def get_texts(self, side: Field, samples: Block) -> pa.Array:
        """Return the text of an input side, which is decoded if only its ids are given.

        A list gives one text for each of its items.
        """
        name = self.find_text_field(side)
        if name:
            return column_to_strings(samples[name].flatten())
        return self.decode_ids(side, samples[side.name].flatten())

    def decode_ids(self, side: Field, ids: Column) -> pa.Array:
        """Return the text of `ids`, without the special tokens of the tokenizer of `side`."""
        tokenizer = self.tokenizers[side.name]
        special_ids = set(tokenizer.get_special_tokens().values())
        rows = to_arrow_array(side, ids).to_pylist()
        texts = [tokenizer.decode([i for i in row if i not in special_ids]) for row in rows]
        return pa.array(texts, pa.string())

    def hash_excluded_texts(self) -> str:
        """Return a hash of the test sets, so that a write is not resumed if they have changed."""
        assert self.excluded_texts is not None
        return compute_hex_hash("\0".join(self.excluded_texts.to_pylist()).encode())

    def get_max_lengths(self, samples: Block) -> Array:
        """Return the stored ids of the longest text, with one row for each of `stored_sides`."""
        return np.array([samples[side.name].max_item_lengths for side in self.stored_sides])

    def get_min_lengths(self, samples: Block) -> Array:
        """Return the stored ids of each sample's shortest text."""
        columns = [samples[side.name] for side in self.stored_sides]
        return np.asarray(np.min([_get_min_item_lengths(column) for column in columns], 0))


class SampleFilter(ABC):
    """One reason to drop a sample. A constructor raises if its option does not fit the fields."""

    reason: ClassVar[str]
    """The key under which the manifest counts the dropped samples."""
    needs_ids: ClassVar[bool] = False
    """Whether it is given the stored columns, after tokenization, instead of the input columns."""
    input_names: Collection[str] = ()
    """With `needs_ids`, the input fields that it is also given, under `INPUT_PREFIX` + name."""
    settings: object = None
    """A JSON value for whatever decides the result besides `repr(Filters)`, to resume a write."""

    def __init__(self, context: FilterContext) -> None:
        self.context = context

    @staticmethod
    @abstractmethod
    def is_enabled(context: FilterContext) -> bool:
        """Return whether the options ask for this filter."""

    @abstractmethod
    def find_violations(self, samples: Block, is_kept: Array) -> Array:
        """Return which samples to drop. The result is ignored where `is_kept` is false."""


class BlankTextFilter(SampleFilter):
    reason = EMPTY

    @staticmethod
    def is_enabled(context: FilterContext) -> bool:
        return context.options.empty is not False

    def find_violations(self, samples: Block, is_kept: Array) -> Array:
        violations = np.zeros_like(is_kept)
        for side in self.context.stored_sides:
            if side.name in self.context.tokenized_names:
                column = samples[side.name]
                texts = column_to_strings(column.flatten())
                blank_mask = is_blank(texts).to_numpy(zero_copy_only=False)
                # A sample needs a positive, but may have no negatives.
                violations |= column.reduce_items(np.logical_or, blank_mask, side.name == TARGET)
        return violations


class ConditionFilter(SampleFilter):
    reason = "where"

    @staticmethod
    def is_enabled(context: FilterContext) -> bool:
        where = context.options.where
        return bool(where and not Condition(where).length_fields)

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        assert context.options.where
        self._condition = Condition(context.options.where, not context.has_version_2_conditions)
        fields = context.input_fields
        # Fail before any sample is read.
        for name in self._condition.types:
            if (
                name not in fields
                or fields[name].kind in ("tokens", "array")
                or fields[name].is_list
            ):
                raise OptionError(
                    f"{context.options.where!r} needs {name} as a number or a string, and the "
                    f"samples hold {context.describe_input()}."
                )
        if not context.has_version_2_conditions:
            self._condition.check_classes({name: field.labels for name, field in fields.items()})

    def find_violations(self, samples: Block, is_kept: Array) -> Array:
        values = {name: self._get_values(name, samples[name]) for name in self._condition.types}
        return ~self._condition(values)

    def _get_values(self, name: str, column: Column) -> Array:
        field = self.context.input_fields[name]
        # A class is compared by name if the condition has a string, and otherwise by index.
        if field.labels and self._condition.types[name] == "string":
            return np.asarray(np.array(field.labels, object)[column.values])
        if field.kind == "string":
            return np.asarray(column_to_strings(column).to_numpy(zero_copy_only=False))
        if column.values.dtype.kind == "f" and self.context.has_version_2_conditions:
            return _restore_decimals(column.values)
        return column.values


class LengthConditionFilter(ConditionFilter):
    """A condition with `length(field)`, which counts tokens and so must follow tokenization."""

    needs_ids = True

    @staticmethod
    def is_enabled(context: FilterContext) -> bool:
        where = context.options.where
        return bool(where and Condition(where).length_fields)

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        self.input_names = list(self._condition.types)
        for term, name in self._condition.length_fields.items():
            field = context.stored_schema.get(name)
            if not field or not field.has_lengths:
                raise OptionError(
                    f"{term} needs {name!r} as tokens, an array or a string, and the stored "
                    f"samples hold {context.stored_schema.describe()}."
                )

    def find_violations(self, samples: Block, is_kept: Array) -> Array:
        values = {
            name: self._get_values(name, samples[INPUT_PREFIX + name]) for name in self.input_names
        }
        for term, name in self._condition.length_fields.items():
            field = self.context.stored_schema.get(name)
            if field and field.kind == "string":
                lengths = pc.utf8_length(column_to_strings(samples[name].flatten())).to_numpy()
                values[term] = samples[name].reduce_items(np.maximum, lengths, 0)
            else:
                values[term] = samples[name].max_item_lengths
        return ~self._condition(values)


class ExclusionFilter(SampleFilter):
    """Drops a sample if a side equals a test text, or if any of its texts overlaps one."""

    reason = "excluded"

    @staticmethod
    def is_enabled(context: FilterContext) -> bool:
        return context.excluded_texts is not None and not context.has_chats

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        sides = [side for side in context.input_sides if side.name != LOSS_MASK]
        has_text = all(context.find_text_field(s) or s.name in context.tokenizers for s in sides)
        if not (sides and has_text):
            raise OptionError(
                "A test set is excluded by the text of the sides, and the samples hold "
                f"{context.describe_input()}. For ids, pass their tokenizer too."
            )
        self._sides = sides
        self._other_fields = []
        # An epoch that began under state version 2 dropped only the samples with an equal side.
        self._finds_overlaps = not context.has_version_2_conditions
        if self._finds_overlaps:
            side_names = {name for s in sides for name in (s.name, context.find_text_field(s))}
            for name, field in context.input_fields.items():
                is_text = field.kind == "string" or name in context.tokenizers
                if is_text and name not in side_names:
                    self._other_fields.append(field)
        # By the key of the tokenizer that a field's text has passed through, or None.
        self._test_sets: dict[str | None, tuple[TextSet, OverlapIndex]] = {}
        for field in (*sides, *self._other_fields):
            key = self._get_tokenizer_key(field)
            if key not in self._test_sets:
                self._test_sets[key] = self._index_test_set(field)
        self.settings = context.hash_excluded_texts()

    def find_violations(self, samples: Block, is_kept: Array) -> Array:
        violations = np.zeros_like(is_kept)
        for field in (*self._sides, *self._other_fields):
            text_set, overlap_index = self._test_sets[self._get_tokenizer_key(field)]
            texts = self.context.get_texts(field, samples)
            is_side = field in self._sides
            is_excluded = np.zeros(len(texts), bool)
            if is_side and len(texts):
                is_excluded |= text_set.contains(texts)
            if self._finds_overlaps and len(texts):
                is_excluded |= overlap_index.find_overlaps(texts.to_pylist(), is_side)
            violations |= samples[field.name].reduce_items(np.logical_or, is_excluded, False)
        return violations

    def _get_tokenizer_key(self, field: Field) -> str | None:
        if self.context.find_text_field(field):
            return None
        return self.context.tokenizers[field.name].key

    def _index_test_set(self, field: Field) -> tuple[TextSet, OverlapIndex]:
        context = self.context
        texts = context.excluded_texts
        assert texts is not None
        if not context.find_text_field(field):
            # The field is given as ids, so the test set must lose what the tokenizer loses.
            texts = context.decode_ids(field, context.tokenizers[field.name].encode(texts))
        return TextSet(texts), OverlapIndex(texts.to_pylist(), context.options.exclude_ngram)


class ChatExclusionFilter(SampleFilter):
    """Drops a chat if a message, or another string field, overlaps a test text."""

    reason = ExclusionFilter.reason

    @staticmethod
    def is_enabled(context: FilterContext) -> bool:
        return context.excluded_texts is not None and context.has_chats

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        assert context.excluded_texts is not None
        test_texts = context.excluded_texts.to_pylist()
        self._index = OverlapIndex(test_texts, context.options.exclude_ngram)
        self.settings = context.hash_excluded_texts()

    def find_violations(self, samples: Block, is_kept: Array) -> Array:
        violations = np.zeros_like(is_kept)
        for name, field in self.context.input_fields.items():
            if field.kind != "string":
                continue
            texts = column_to_strings(samples[name]).to_pylist()
            if name in CHAT_FIELDS:
                violations[self._find_chat_rows(texts)] = True
            else:
                violations |= self._index.find_overlaps(texts, is_side=False)
        return violations

    def _find_chat_rows(self, conversations: Sequence[str]) -> Array:
        """Return the indices of the `conversations` that overlap the test set."""
        rows = []
        texts = []
        questions = []
        for row, conversation in enumerate(conversations):
            messages = list(iter_message_texts(conversation))
            # The user's first message is the counterpart of a pair's source.
            question = next((text for role, text in messages if role == USER), "")
            other_texts = [text for _, text in messages if text is not question]
            questions.append(question)
            texts += other_texts
            rows += [row] * len(other_texts)
        question_rows = np.flatnonzero(self._index.find_overlaps(questions, is_side=True))
        other_rows = np.array(rows, np.int64)[self._index.find_overlaps(texts, is_side=False)]
        return np.concatenate([question_rows, other_rows])


class CopyFilter(SampleFilter):
    reason = "copy"

    @staticmethod
    def is_enabled(context: FilterContext) -> bool:
        return context.options.copies and not context.has_chats

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        sides = context.input_sides
        if is_preference([side.name for side in sides]):
            sides = [side for side in sides if side.name in (CHOSEN, REJECTED)]
        self._sides = sides
        if len(sides) != 2 or sides[0].kind != sides[1].kind or any(s.is_list for s in sides):
            raise OptionError(
                "Dropping copies needs two sides of one kind, and the samples hold "
                f"{context.describe_input()}."
            )

    def find_violations(self, samples: Block, is_kept: Array) -> Array:
        context = self.context
        first, second = self._sides
        if context.find_text_field(first) and context.find_text_field(second):
            return are_equal(context.get_texts(first, samples), context.get_texts(second, samples))
        return np.asarray(hash_samples([first], samples) == hash_samples([second], samples))


class ChatCopyFilter(SampleFilter):
    reason = CopyFilter.reason

    @staticmethod
    def is_enabled(context: FilterContext) -> bool:
        return context.options.copies and context.has_chats

    def find_violations(self, samples: Block, is_kept: Array) -> Array:
        if is_preference(samples):
            return find_equal_conversations(samples[CHOSEN], samples[REJECTED])
        return find_copied_answers(samples[MESSAGES])


class FunctionFilter(SampleFilter):
    reason = "rejected"

    @staticmethod
    def is_enabled(context: FilterContext) -> bool:
        return bool(context.options.keep)

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        # The function may have changed since an interrupted write, which is then never resumed.
        self.settings = uuid4().hex

    def find_violations(self, samples: Block, is_kept: Array) -> Array:
        keep = self.context.options.keep
        assert keep
        fields = self.context.input_fields
        columns = [_convert_to_python(field, samples[name]) for name, field in fields.items()]
        # The function never receives a sample that an earlier filter dropped.
        rows = compress(zip(*columns, strict=True), is_kept.tolist())
        violations = np.zeros_like(is_kept)
        # A strict zip for each row would be measurably slower.
        violations[is_kept] = [not keep(dict(zip(fields, row))) for row in rows]  # noqa: B905
        return violations


class EmptyIdsFilter(SampleFilter):
    reason = EMPTY
    needs_ids = True

    @staticmethod
    def is_enabled(context: FilterContext) -> bool:
        return context.options.empty is None or context.options.empty

    def find_violations(self, samples: Block, is_kept: Array) -> Array:
        context = self.context
        violations = np.zeros_like(is_kept)
        for side in context.stored_sides:
            is_checked = context.options.empty or side.name in context.tokenized_names
            if is_checked and side.name not in context.may_be_empty:
                violations |= _get_min_item_lengths(samples[side.name]) == 0
        return violations


class EqualResponsesFilter(SampleFilter):
    """Drops a preference whose responses have the same ids, since it gives no gradient."""

    reason = _NO_PREFERENCE
    needs_ids = True

    @staticmethod
    def is_enabled(context: FilterContext) -> bool:
        # An epoch that began under state version 2 has these samples.
        if context.options.empty is False or context.has_version_2_conditions:
            return False
        return is_preference([side.name for side in context.stored_sides])

    def find_violations(self, samples: Block, is_kept: Array) -> Array:
        chosen = samples[CHOSEN]
        rejected = samples[REJECTED]
        # Most responses differ in length, so few rows are compared.
        violations = np.diff(chosen.bounds) == np.diff(rejected.bounds)
        rows = np.flatnonzero(violations)
        if len(rows):
            candidates = {CHOSEN: chosen.take(rows), REJECTED: rejected.take(rows)}
            chosen_hashes = hash_samples([Field(CHOSEN, "tokens")], candidates)
            violations[rows] = chosen_hashes == hash_samples(
                [Field(REJECTED, "tokens")], candidates
            )
        return np.asarray(violations)


class MinLengthFilter(SampleFilter):
    reason = "too_short"
    needs_ids = True

    @staticmethod
    def is_enabled(context: FilterContext) -> bool:
        return bool(context.options.min_length and context.stored_sides)

    def find_violations(self, samples: Block, is_kept: Array) -> Array:
        return np.asarray(self.context.get_min_lengths(samples) < self.context.options.min_length)


class MaxLengthFilter(SampleFilter):
    reason = "too_long"
    needs_ids = True

    @staticmethod
    def is_enabled(context: FilterContext) -> bool:
        return bool(context.options.max_length and context.stored_sides)

    def find_violations(self, samples: Block, is_kept: Array) -> Array:
        special_counts = np.array([[side.added_count] for side in self.context.stored_sides])
        lengths = self.context.get_max_lengths(samples) + special_counts
        return np.asarray(lengths.max(0) > self.context.options.max_length)


class LengthRatioFilter(SampleFilter):
    reason = "ratio"
    needs_ids = True

    @staticmethod
    def is_enabled(context: FilterContext) -> bool:
        return bool(context.options.max_ratio and context.stored_sides)

    def find_violations(self, samples: Block, is_kept: Array) -> Array:
        context = self.context
        max_lengths = context.get_max_lengths(samples).max(0)
        return np.asarray(
            max_lengths > context.options.max_ratio * context.get_min_lengths(samples)
        )


# In the order in which they run. A sample is counted under the first filter that drops it.
FILTER_TYPES: list[type[SampleFilter]] = [
    BlankTextFilter,
    ConditionFilter,
    ExclusionFilter,
    ChatExclusionFilter,
    CopyFilter,
    ChatCopyFilter,
    FunctionFilter,
    EmptyIdsFilter,
    LengthConditionFilter,
    EqualResponsesFilter,
    MinLengthFilter,
    MaxLengthFilter,
    LengthRatioFilter,
]


def create_filters(context: FilterContext) -> list[SampleFilter]:
    return [filter_type(context) for filter_type in FILTER_TYPES if filter_type.is_enabled(context)]


def _get_min_item_lengths(column: Column) -> Array:
    """Return the length of each row's shortest text. An empty list has no text that is short."""
    return column.reduce_items(np.minimum, np.diff(column.flatten().bounds), MAX_LENGTH)


def _restore_decimals(numbers: Array) -> Array:
    """Return float64 values in which a float32 score of 0.7 is 0.7 again, and not 0.69999999."""
    restored = numbers.astype(np.float64)
    with np.errstate(over="ignore"):
        as_float32 = numbers.astype(np.float32)
    # Only fractions that float32 represents exactly can have come from a float32.
    rows = np.flatnonzero((as_float32 == numbers) & (numbers != np.floor(numbers)))
    restored[rows] = pa.array(as_float32[rows]).cast(pa.string()).cast(pa.float64()).to_numpy()
    return restored


def _convert_to_python(field: Field, column: Column) -> list[Any]:
    values = to_arrow_array(field, column).to_numpy(zero_copy_only=False)
    if field.labels:
        values = np.array(field.labels, object)[values]
    return list(values.tolist())
