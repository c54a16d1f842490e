"""`Layout`: how stored fields become the tensors that a model takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from shardstream.batch.gather import Rows
from shardstream.batch.joined import Side
from shardstream.batch.template import Sequences, Template
from shardstream.errors import OptionError, check_choice, validate_int
from shardstream.format.block import Block, Column
from shardstream.format.lengths import Lengths
from shardstream.format.schema import IGNORE_INDEX, Schema
from shardstream.plan.options import NO_LIMIT, BatchingConfig
from shardstream.ragged import Array

# Returns, from the stored lengths of some samples, which of them to keep.
type LengthFilter = Callable[[Lengths], Array]

# The sequence length at which a Transformer's attention costs as much as its other layers.
ATTENTION_PARITY_LENGTH = 12_000


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    """A subclass defines the rows of a sample, and the tensors that are built from them.

    A sample's cost is the length of its longest row. Bucketing, truncation, the token budget and
    resuming are derived from that.

    Args:
        padding: Pad to the "longest" row of the batch, or to "max_length".
        padding_side: "right" or "left".
        pad_to_multiple_of: Round the width of every tensor up to a multiple of this.
        shapes: The only widths that batches have. Blank rows give each width one height too.
        rows_multiple_of: Give every batch a multiple of this many rows, if the budget holds that
            many. The few batches with other sample counts end in blank rows.
    """

    padding: Literal["longest", "max_length"] = "longest"
    padding_side: Literal["right", "left"] = "right"
    pad_to_multiple_of: int = 1
    shapes: Sequence[int] = ()
    rows_multiple_of: int = 1
    # Whether `shapes` fixes the height too. A contrastive loss would treat blank rows as texts.
    adds_blank_rows: ClassVar[bool] = True

    @abstractmethod
    def templates(self, schema: Schema) -> Mapping[str, Template]:
        """Return the rows of a sample of `schema`, by the names that `collate` uses."""

    @abstractmethod
    def collate(self, rows: Rows) -> dict[str, Any]:
        """Return one batch, built from `rows`. NumPy arrays become tensors."""

    def count_tokens(self, rows: Rows, batch: Mapping[str, Any]) -> Array:
        """Return how many terms each row adds to the loss. Their sum is `batch.num_tokens`.

        Args:
            rows: The argument of `collate`.
            batch: The result of `collate`.
        """
        return rows.ones()

    def recount_tokens(self, batch: Mapping[str, Any]) -> tuple[str, Array] | None:
        """Count the loss terms from `batch` alone, which a `Loader`'s transform may have changed.

        Returns:
            The unit, by default "labels" or else "rows", and the count for each row. None if
            `batch` has nothing to count.
        """
        label_counts = count_labels(batch)
        if label_counts is not None:
            return "labels", label_counts
        for value in batch.values():
            if getattr(value, "ndim", 0):
                return "rows", np.ones(len(value), np.int64)
        return None

    def estimate_work(self, widths: Mapping[str, Array]) -> Array:
        """Return a model's work for one sample, on any scale.

        `balance` and `global_batches` give the ranks of a step batches of similar work. The default
        is a Transformer over each row, whose attention costs as much as the rest at 12,000 tokens.

        Args:
            widths: By template name, the padded widths of the rows.
        """
        row_work = (width + width * width / ATTENTION_PARITY_LENGTH for width in widths.values())
        return np.asarray(sum(row_work))

    def get_scalar_names(self, schema: Schema) -> Sequence[str]:
        """Return the number and string fields that `collate` reads. By default all are loaded."""
        return [field.name for field in schema.fields if field not in schema.sequence_fields]

    def resolve_defaults(self, schema: Schema, options: BatchingConfig) -> Self:
        """Return the layout with values for the defaults that depend on `schema` and `options`."""
        return self

    def check_schema(self, schema: Schema) -> None:
        """Raise if batches of `schema` would be wrong. It is called before any batch is built.

        Opening does not call it, so that an epoch of an earlier state version can be finished.
        """
        return

    def make_length_filter(self, schema: Schema, options: BatchingConfig) -> LengthFilter | None:
        """Return a picklable filter for the samples of `schema`, or None to keep all samples."""
        return None

    def compute_side_lengths(
        self, schema: Schema, options: BatchingConfig, lengths: Lengths
    ) -> dict[str, Array]:
        """Return, by side of a padding-free batch, the tokens of each sample after truncation.

        By default each template that is not a mask is a side. No value may be too low, because
        batches are filled by these.

        Args:
            schema: The schema that `templates` received.
            options: Provides `max_length`.
            lengths: By field, the stored length of each sample. The arrays may be empty.
        """
        return {
            name: np.minimum(template.term(lengths), options.max_length or NO_LIMIT)
            for name, template in self.templates(schema).items()
            if not template.is_mask
        }

    def build_sides(self, rows: Mapping[str, Sequences]) -> dict[str, Side]:
        """Return the sides that `compute_side_lengths` measures, from each template's `rows`."""
        return {name: side for name, side in rows.items() if not side.template.is_mask}

    def get_desirability_field(self, schema: Schema) -> str | None:
        """Return an int field that, if it holds only 0 and 1, is 0 in the samples to drop."""
        return None

    def get_bucketing_template(self, options: BatchingConfig) -> str | None:
        """Return the name of the only template by whose length samples are sorted, if any.

        It must be None where a token budget depends on the order.
        """
        return None

    def shorten_fields(
        self,
        columns: Mapping[str, Sequence[Column]],
        schemas: Sequence[Schema],
        variants: Array | None,
        options: BatchingConfig,
    ) -> dict[str, list[Column]]:
        """Return replacements for the `columns` that lose ids before the templates are truncated.

        `variants` is each sample's index into `schemas`, or None if there is one schema.
        """
        return {}

    def get_common_form(self, schema: Schema) -> tuple[Layout, Schema] | None:
        """Return one layout and schema for sources in which this layout finds different fields."""
        return None

    def to_common_form(self, rows: Mapping[str, Sequences]) -> Block:
        """Return all samples of one source's `rows` in the schema of `get_common_form`."""
        raise NotImplementedError

    def apply_to_config(self, options: BatchingConfig) -> BatchingConfig:
        """Validate the layout, and return `options` with the settings that it implies."""
        check_choice("padding", self.padding, ("longest", "max_length"))
        check_choice("padding_side", self.padding_side, ("right", "left"))
        if not isinstance(self.shapes, Sequence):
            raise OptionError(f"shapes lists widths, such as (32, 64, 128), not {self.shapes!r}.")
        widths = tuple(sorted({validate_int("a shape", width, 1, 2**30) for width in self.shapes}))
        if self.padding == "max_length":
            if not options.max_length or widths:
                raise OptionError('padding="max_length" needs a max_length, and no shapes.')
            widths = (options.max_length,)
        return replace(
            options,
            pad_to=widths,
            pad_to_multiple_of=self.pad_to_multiple_of,
            rows_multiple_of=self.rows_multiple_of,
        )


def count_labels(batch: Mapping[str, Any], first_column: int = 0) -> Array | None:
    """Return, by row, the labels from `first_column` on that a loss does not ignore.

    The result is None if `batch` has no array or tensor `labels`.
    """
    labels: Any = batch.get("labels")
    if not getattr(labels, "ndim", 0):
        return None
    if "float" in str(labels.dtype):  # a score, or one for each class
        return np.ones(len(labels), np.int64)
    return count_by_row(labels != IGNORE_INDEX, first_column)


def count_by_row(mask: Any, first_column: int = 0) -> Array:
    """Return, by row, the nonzero cells of an array or a tensor from `first_column` on."""
    if hasattr(mask, "cpu"):
        mask = mask.cpu()
    cells = np.asarray(mask)
    cells = cells[:, first_column:] if cells.ndim > 1 else cells[:, None]
    return np.asarray(np.count_nonzero(cells, tuple(range(1, cells.ndim))))
