"""The `padding_free` keyword, and the keys that separate the samples of a row."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardstream.batch.gather import Rows
from shardstream.batch.layout import Layout, count_by_row, count_labels
from shardstream.errors import OptionError
from shardstream.plan.options import BatchingConfig
from shardstream.ragged import Array

SAMPLE_MASK = "sample_mask"
_PADDING_KEYWORDS = ("padding", "padding_side", "pad_to_multiple_of", "shapes", "rows_multiple_of")


@dataclass(frozen=True, kw_only=True)
class PaddingFreeLayout(Layout):
    """A layout whose `collate` can also make padding-free batches."""

    padding_free: bool = False

    def apply_to_config(self, options: BatchingConfig) -> BatchingConfig:
        if not self.padding_free:
            return super().apply_to_config(options)
        for keyword in _PADDING_KEYWORDS:
            value = getattr(self, keyword)
            # The class attribute is the default. An empty list of `shapes` equals it.
            if value and value != getattr(Layout, keyword):
                raise OptionError(
                    f"padding_free=True gives all batches one shape, so {keyword}={value!r} does "
                    "not apply. Omit one of them."
                )
        return replace(options, padding_free=True)

    def recount_tokens(self, batch: Mapping[str, Any]) -> tuple[str, Array] | None:
        if SAMPLE_MASK not in batch or not self.padding_free:
            return super().recount_tokens(batch)
        sample_counts = count_by_row(batch[SAMPLE_MASK])
        label_counts = count_labels(batch)
        if label_counts is None:
            return "rows", sample_counts
        # A transform may have added labels for tokens, which have a single row.
        if len(label_counts) != len(sample_counts):
            return "labels", label_counts
        return "labels", label_counts * sample_counts

    def _collate_attention(self, rows: Rows, name: str, prefix: str = "") -> dict[str, Any]:
        """Return the keys, each with `prefix`, that delimit the samples of the template `name`."""
        if not self.padding_free:
            return {f"{prefix}attention_mask": rows.mask(name)}
        bounds = rows.get_segment_bounds(name)
        keys = build_attention_inputs(bounds, rows.get_max_segment_length(name), prefix)
        return {f"{prefix}position_ids": rows.positions(name), **keys}


def build_attention_inputs(bounds: Array, max_length: int, prefix: str = "") -> dict[str, Any]:
    """Return the arguments of variable-length attention, for segments with the int32 `bounds`."""
    return {
        f"{prefix}cu_seq_lens_q": bounds,
        f"{prefix}cu_seq_lens_k": bounds.copy(),
        f"{prefix}max_length_q": max_length,
        f"{prefix}max_length_k": max_length,
    }
