"""The layout for models that encode each text separately."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from shardstream.batch.gather import Rows
from shardstream.batch.template import Template, get_sequence_field
from shardstream.errors import OptionError, validate_int
from shardstream.format.lengths import Lengths
from shardstream.format.schema import (
    INPUT_IDS,
    LOSS_MASK,
    SOURCE,
    TARGET,
    Field,
    Schema,
    is_negative,
)
from shardstream.layouts.labelled import LabelledLayout
from shardstream.plan.options import BatchingConfig
from shardstream.ragged import Array

_MAX_NEGATIVE_COUNT = 1024


@dataclass(frozen=True)
class BiEncoder(LabelledLayout):
    """`FIELD_input_ids` and `FIELD_attention_mask` for each text, and `labels`.

    Args:
        first: The token field of the first text. If there is no `src`, the default texts are all
            token fields, in order.
        second: The token field of the second text, or None. From a list, each epoch draws one.
        label: The field that becomes `labels`: int64 classes, float32 scores, or float32 vectors.
            If texts are drawn, a vector has the scores of the drawn positive and negatives.
        negatives: Further texts. By default the fields `negative`, `negative_1` and so on.
        negative_count: Draw this many of each sample's negatives in each epoch, as `negative_1`
            and so on. A sample with fewer repeats them, and one with none is dropped. By default
            each field gives one text.
        max_first_length: A `max_length` for the first text alone.
        no_duplicates: Prevent a text from occurring twice in a batch and, with `drop_last`, in the
            batches of all ranks in a step. Batches of `batch_size` with `shuffle=False` keep the
            stored order.
        padding_free: Put each field's texts end to end in one row, so that all batches have one
            shape. `FIELD_position_ids`, `FIELD_cu_seq_lens_*` and `FIELD_max_length_*` replace the
            attention mask, and `sample_mask` marks the samples that are used.
    """

    _: KW_ONLY
    negatives: Sequence[str] | None = None
    no_duplicates: bool = True
    negative_count: int | None = None
    max_first_length: int | None = None
    # Set by the reader: the negatives that some sources of a mix lack.
    _optional_names: tuple[str, ...] = field(default=(), repr=False)
    adds_blank_rows: ClassVar[bool] = False
    _label_kinds: ClassVar[tuple[str, ...]] = ("int", "float", "array")

    def __post_init__(self) -> None:
        if self.negative_count is not None:
            validate_int("negative_count", self.negative_count, 0, _MAX_NEGATIVE_COUNT)
        if self.max_first_length is not None:
            validate_int("max_first_length", self.max_first_length, 1)

    @property
    def has_varying_texts(self) -> bool:
        """Whether the number of texts differs between batches. Only a resolved layout knows."""
        return bool(self._optional_names)

    def apply_to_config(self, options: BatchingConfig) -> BatchingConfig:
        options = replace(options, no_duplicates=bool(self.no_duplicates))
        if options.rules.plans_for_negatives:
            options = replace(options, is_contrastive=True)
            # Sorting by length would give a sample the same negatives in every epoch.
            # Padding-free batches are never sorted.
            if options.bucket is None and options.shuffle and not self.padding_free:
                if options.max_tokens:
                    options = replace(options, coarse_buckets=True)
                else:
                    options = replace(options, bucket=False)
        return super().apply_to_config(options)

    def resolve_defaults(self, schema: Schema, options: BatchingConfig) -> Self:
        if self.rows_multiple_of != 1:
            raise OptionError(
                "rows_multiple_of adds blank rows, which a contrastive loss would treat as texts. "
                "For equal rows, use batch_size with drop_last=True."
            )
        if self.negative_count is not None:
            # A reader that draws has replaced the layout with one for the drawn fields.
            raise OptionError(
                "negative_count draws texts for each epoch's batches of a ShardDataset, whose "
                "sources must have the same first and second field. Use one, or omit "
                "negative_count."
            )
        layout = self.resolve_text_fields(schema)
        return LabelledLayout.resolve_defaults(layout, schema, options)

    def templates(self, schema: Schema) -> Mapping[str, Template]:
        # `Template.of` alone would accept a float array too.
        names = [get_sequence_field(schema, name).name for name in self._text_names]
        templates = {
            name: replace(Template.of(schema, name), is_optional=name in self._optional_names)
            for name in names
        }
        templates[self.first] = replace(templates[self.first], max_length=self.max_first_length)
        return templates

    def compute_side_lengths(
        self, schema: Schema, options: BatchingConfig, lengths: Lengths
    ) -> dict[str, Array]:
        sides = super().compute_side_lengths(schema, options, lengths)
        # Budgets follow the total lengths. If an absent negative counted as 0, the sources that
        # have one would get a budget for only a few samples.
        for name in self._optional_names:
            sides[name] = np.where(sides[name] > 0, sides[name], sides[self.second or self.first])
        return sides

    def collate(self, rows: Rows) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for name in self._text_names:
            if name in self._optional_names and not rows.lengths(name).any():
                continue
            batch[f"{name}_input_ids"] = rows.padded(name)
            batch |= self._collate_attention(rows, name, f"{name}_")
        return batch | self._collate_labels(rows)

    @property
    def _text_names(self) -> list[str]:
        return [name for name in (self.first, self.second, *(self.negatives or ())) if name]

    def get_candidate_fields(self, schema: Schema) -> list[Field]:
        """Return the field of the positive and those of the negatives, which may be lists."""
        item_fields = tuple(replace(stored, is_list=False) for stored in schema.fields)
        fields = []
        for name in (self.second or TARGET, *(self.negatives or ())):
            # This raises for a name that is no token field.
            item_field = get_sequence_field(Schema(item_fields), name)
            fields.append(schema.get(name) or item_field)
        return fields

    def resolve_text_fields(self, schema: Schema) -> Self:
        """Return the layout with `first`, `second` and `negatives` set to fields of `schema`."""
        schema = schema.without_extra_fields()
        names = [stored.name for stored in schema.token_fields if stored.name != LOSS_MASK]
        is_default = (self.first, self.second) == (SOURCE, TARGET)
        negatives = self.negatives
        if isinstance(negatives, str):
            negatives = [negatives]
        # Fields such as anchor, positive and negative are taken in their stored order.
        if is_default and len(names) > 1 and not (schema.get(SOURCE) or schema.get(TARGET)):
            if negatives is None:
                negatives = names[2:]
            return replace(self, first=names[0], second=names[1], negatives=tuple(negatives))

        if negatives is None:
            negatives = [
                stored.name
                for stored in schema.fields
                if is_negative(stored.name) and stored.name not in (self.first, self.second)
            ]
            # A stored text is never ignored silently.
            unused_names = sorted(set(names) - {SOURCE, TARGET, INPUT_IDS, *negatives})
            if is_default and unused_names:
                raise OptionError(
                    f"The data also holds the texts {unused_names}. To use them, pass layout="
                    f"BiEncoder(negatives={unused_names}), and to leave them out, "
                    "BiEncoder(negatives=[])."
                )
        return replace(self, negatives=tuple(negatives))
