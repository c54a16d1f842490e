"""The base class of the layouts for labelled pairs."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from shardstream.batch.gather import Rows
from shardstream.errors import OptionError, format_option
from shardstream.format.schema import LABEL, SOURCE, TARGET, Schema
from shardstream.layouts.padding_free import SAMPLE_MASK, PaddingFreeLayout
from shardstream.plan.options import BatchingConfig


@dataclass(frozen=True)
class LabelledLayout(PaddingFreeLayout):
    """One or two texts and an optional label. `Pair` and `BiEncoder` document the parameters."""

    first: str = SOURCE
    second: str | None = TARGET
    _: KW_ONLY
    label: str | None = LABEL
    # The kinds of field that can be the label.
    _label_kinds: ClassVar[tuple[str, ...]] = ("int", "float")

    def resolve_defaults(self, schema: Schema, options: BatchingConfig) -> Self:
        """Set the default `second` and `label` to None if `schema` lacks those fields."""
        label = schema.get(self.label)
        is_missing = not label and self.label not in (None, LABEL)
        if is_missing or (label and label.kind not in self._label_kinds):
            raise OptionError(
                f"The label {self.label!r} must be a number, and there are {schema.describe()}. "
                f"Write the dataset with {format_option('a label', flag='--label')}, name another "
                "field, or pass label=None."
            )
        if label and label.kind == "float" and self._may_add_blank_rows(options):
            raise OptionError(
                "Fixed shapes and rows_multiple_of add blank rows, and a loss cannot ignore a "
                'score as it does the class -100. Use padding="max_length", or batch_size with '
                "drop_last=True and no global_batches."
            )
        if self.first == self.second:
            raise OptionError(f"Both texts are {self.first!r}. For one text, pass second=None.")
        second = self.second
        if second == TARGET and not schema.get(TARGET):
            second = None
        return replace(self, second=second, label=self.label if label else None)

    def get_scalar_names(self, schema: Schema) -> Sequence[str]:
        return [self.label] if self.label else []

    def _may_add_blank_rows(self, options: BatchingConfig) -> bool:
        has_fixed_heights = self.adds_blank_rows and (self.shapes or self.rows_multiple_of > 1)
        # Only a batch with too few samples gets blank rows.
        has_partial_batches = options.global_batches or not options.drop_last
        return bool(has_fixed_heights and options.yields_batches and has_partial_batches)

    def _collate_labels(self, rows: Rows) -> dict[str, Any]:
        """Return `labels`, and for a padding-free batch the mask of the entries that are used."""
        batch = {}
        if self.label:
            labels = rows.values(self.label)
            if labels.dtype.kind == "f":
                labels = labels.astype(np.float32)
            batch["labels"] = labels
        if self.padding_free:
            batch[SAMPLE_MASK] = rows.ones().astype(bool)
            # Unlike a class, a score has no value that a loss ignores.
            if self.label and labels.dtype.kind == "f":
                labels[~batch[SAMPLE_MASK]] = 0
        return batch
