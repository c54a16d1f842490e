"""The layout for cross-encoders: two texts in one row."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from shardstream.batch.gather import Rows
from shardstream.batch.template import Part, Template, count_common_prefix, get_sequence_field
from shardstream.errors import OptionError, check_choice, validate_int
from shardstream.format.schema import Field, Schema, TemplateItem
from shardstream.layouts.labelled import LabelledLayout
from shardstream.plan.options import BatchingConfig
from shardstream.ragged import Array

_TRUNCATIONS = ("longest_first", "only_first", "only_second")


class _TypeRun(NamedTuple):
    """Consecutive parts of a template that have the same token type."""

    type_id: int
    first_part: int
    stop_part: int


@dataclass(frozen=True)
class Pair(LabelledLayout):
    """What a Hugging Face tokenizer returns for two texts, or for one, and `labels`.

    Args:
        first: The token field of the first text.
        second: The token field of the second text, or None.
        label: The field that becomes `labels`: int64 classes or float32 scores.
        truncation: Which text `max_length` shortens. Special tokens are never removed.
        template: Overrides the tokenizer's. Each item is an id, "A" or "B", with its token type.
        token_type_ids: Add `token_type_ids`. By default, if the template has more than one type.
        special_tokens_mask: Add `special_tokens_mask`, which is 1 for padding too.
        length: Add `length`: each row's length without padding.
        padding_free: Put the samples of a batch end to end in one row, so that all batches have one
            shape. `position_ids`, `cu_seq_lens_*` and `max_length_*` replace `attention_mask`, and
            `sample_mask` marks the entries of `labels` that are used.
    """

    _: KW_ONLY
    truncation: Literal["longest_first", "only_first", "only_second"] = "longest_first"
    template: Sequence[TemplateItem] | None = None
    token_type_ids: bool | None = None
    special_tokens_mask: bool = False
    length: bool = False
    # Set by `resolve_defaults`: the runs of nonzero types, and the indices of the parts with text.
    _type_runs: tuple[_TypeRun, ...] = field(default=(), repr=False)
    _text_parts: tuple[int, ...] = field(default=(), repr=False)

    def resolve_defaults(self, schema: Schema, options: BatchingConfig) -> Self:
        check_choice("truncation", self.truncation, _TRUNCATIONS)
        layout = super().resolve_defaults(schema, options)
        if self.truncation == "only_second" and not layout.second:
            raise OptionError('truncation="only_second" needs a second text.')
        parts, type_ids = zip(*layout._build_typed_parts(schema), strict=True)
        type_runs = _find_type_runs(type_ids)
        text_parts = tuple(index for index, part in enumerate(parts) if isinstance(part, str))
        has_types = self.token_type_ids
        if has_types is None:
            items = layout._get_template_items(schema)
            if items:
                has_types = any(type_id for _, type_id in items)
            else:
                # GPT-2 and word vocabularies have no template, and their models take no types.
                was_tokenized = bool(get_sequence_field(schema, self.first).added_count)
                has_types = bool(type_runs) and not was_tokenized
        return replace(
            layout, token_type_ids=has_types, _type_runs=type_runs, _text_parts=text_parts
        )

    def templates(self, schema: Schema) -> Mapping[str, Template]:
        truncated_fields = {"only_first": (self.first,), "only_second": (self.second or "",)}
        parts = tuple(part for part, _ in self._build_typed_parts(schema))
        return {"pair": Template(parts, truncate=truncated_fields.get(self.truncation))}

    def collate(self, rows: Rows) -> dict[str, Any]:
        batch = {"input_ids": rows.padded("pair"), **self._collate_attention(rows, "pair")}
        if self.token_type_ids:
            batch["token_type_ids"] = self._build_type_ids(rows, batch["input_ids"].shape)
        if self.special_tokens_mask:
            text_masks = [rows.mask("pair", (part, part + 1), bool) for part in self._text_parts]
            # With a single text, the first mask is also the last.
            is_text = text_masks[0] | text_masks[-1]
            batch["special_tokens_mask"] = (~is_text).astype(np.int64)
        if self.length:
            batch["length"] = rows.lengths("pair")
        return batch | self._collate_labels(rows)

    def _build_type_ids(self, rows: Rows, shape: tuple[int, ...]) -> Array:
        # In most templates, such as BERT's, the type ids are the mask of the second text.
        if [run.type_id for run in self._type_runs] == [1]:
            return rows.mask("pair", self._type_runs[0][1:])
        type_ids = np.zeros(shape, np.int64)
        for type_id, first_part, stop_part in self._type_runs:
            np.putmask(type_ids, rows.mask("pair", (first_part, stop_part), bool), type_id)
        return type_ids

    def _get_template_items(self, schema: Schema) -> Sequence[TemplateItem]:
        """Return `template` or the tokenizer's. Encoded input has none, and is batched as it is."""
        if self.template is not None:
            _validate_template(self.template, "AB" if self.second else "A")
            return self.template
        has_ids = any(not isinstance(item, str) for item, _ in schema.pair_template)
        was_tokenized = bool(get_sequence_field(schema, self.first).suffix)
        if has_ids and was_tokenized:
            return schema.pair_template
        return ()

    def _build_typed_parts(self, schema: Schema) -> list[tuple[Part, int]]:
        """Return each part of the row with its token type."""
        fields = [get_sequence_field(schema, name) for name in (self.first, self.second) if name]
        items = self._get_template_items(schema)
        if self.template is None and not (items and self.second):
            # No pair template applies, so each text keeps the special tokens of a single text.
            return [
                (part, type_id)
                for type_id, text in enumerate(fields)
                for part in (text.prefix, text.name, text.suffix)
            ]

        # A field's prefix is the template's leading ids, followed by any task prefix or tag.
        leading_count = max(
            _count_leading_ids(schema.pair_template),
            count_common_prefix([item for item, _ in items], fields[0].prefix),
        )
        parts = _expand_template(items, fields, leading_count)
        if self.template is None and leading_count:
            # The writer may have been given a BOS that differs from the template's.
            _, type_id = parts[0]
            parts[0] = (fields[0].prefix[:leading_count], type_id)
        return parts


def _count_leading_ids(items: Sequence[TemplateItem]) -> int:
    """Return the number of ids before the first text of a template."""
    for index, (item, _) in enumerate(items):
        if item in ("A", "B"):
            return index
    return len(items)


def _expand_template(
    items: Sequence[TemplateItem], fields: Sequence[Field], leading_count: int
) -> list[tuple[Part, int]]:
    """Return typed parts in which "A" and "B" are `fields`, and adjacent ids are merged."""
    parts: list[tuple[Part, int]] = []
    runs = groupby(items, key=lambda item: (isinstance(item[0], str), item[1]))
    for (is_text, type_id), run in runs:
        if not is_text:
            parts.append((tuple(int(token_id) for token_id, _ in run), type_id))
            continue
        for placeholder, _ in run:
            text = fields[1] if placeholder == "B" else fields[0]
            prefix = text.prefix
            if text.suffix:  # the prefix of encoded input, which has no suffix, is only a tag
                prefix = prefix[leading_count:]
            parts += [(prefix, type_id), (text.name, type_id)]
    return parts


def _find_type_runs(type_ids: Sequence[int]) -> tuple[_TypeRun, ...]:
    """Return the runs of equal `type_ids`, except those of type 0."""
    runs = []
    first_part = 0
    for type_id, run in groupby(type_ids):
        stop_part = first_part + len(list(run))
        if type_id:
            runs.append(_TypeRun(type_id, first_part, stop_part))
        first_part = stop_part
    return tuple(runs)


def _validate_template(template: Sequence[TemplateItem], placeholders: str) -> None:
    is_valid = all(isinstance(item, Sequence) and len(item) == 2 for item in template)
    if is_valid:
        is_valid = sorted(item for item, _ in template if isinstance(item, str)) == [*placeholders]
    if not is_valid:
        raise OptionError(
            f"template must hold {' and '.join(placeholders)} once, and give every item its token "
            f'type, as in [(101, 0), ("A", 0), (102, 0), ("B", 1), (102, 1)]; got {template!r}.'
        )
    for item in template:
        for value in item:
            if value not in ("A", "B"):
                validate_int("An id or a type of the template", value, 0)
