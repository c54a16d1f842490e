"""The layout for encoder-decoder models."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from shardstream.batch.gather import Rows
from shardstream.batch.layout import ATTENTION_PARITY_LENGTH, LengthFilter, count_by_row
from shardstream.batch.template import Template, get_sequence_field
from shardstream.errors import OptionError, validate_int
from shardstream.format.lengths import Lengths
from shardstream.format.schema import IGNORE_INDEX, LOSS_MASK, SOURCE, TARGET, Field, Schema
from shardstream.layouts.kept import add_kept_values, validate_kept_names
from shardstream.layouts.masks import check_mask, has_loss_mask
from shardstream.layouts.padding_free import PaddingFreeLayout
from shardstream.plan.options import NO_LIMIT, BatchingConfig
from shardstream.ragged import Array, compute_offsets


@dataclass(frozen=True)
class Seq2Seq(PaddingFreeLayout):
    """`input_ids`, `attention_mask` and `labels`, as a Hugging Face seq2seq model takes them.

    Args:
        source: The field that becomes `input_ids` or, if it holds floats, `input_features`.
        target: The field that becomes `labels`, padded on the right with -100. None omits them.
        decoder_start_id: Add `decoder_input_ids`: this id, followed by all labels but the last.
            With "last", each row's last label moves to the front, as for mBART and fairseq.
        lengths: Add `input_lengths` and `label_lengths`.
        keep: Stored numbers or strings to add under their own names, such as sentence weights.
        max_source_length: `max_length` for the source alone.
        max_target_length: `max_length` for the target alone.
        channels_first: Return features in the shape (batch, channels, frames), as Whisper takes.
        mask: A field with 1 for each stored id of the target to learn, else 0. By default a stored
            `loss_mask`, which False ignores. A mask needs `decoder_start_id`.
        padding_free: Put the sources of a batch end to end in one row, and the targets in another,
            so that all batches have one shape. `position_ids`, `cu_seq_lens_*` and `max_length_*`
            replace `attention_mask`. The target's have the prefix `decoder_`.
    """

    source: str = SOURCE
    target: str | None = TARGET
    _: KW_ONLY
    decoder_start_id: int | Literal["last"] | None = None
    lengths: bool = False
    keep: Sequence[str] = ()
    max_source_length: int | None = None
    max_target_length: int | None = None
    channels_first: bool = False
    mask: str | Literal[False] | None = None

    def apply_to_config(self, options: BatchingConfig) -> BatchingConfig:
        limits = []
        if self.max_source_length is not None:
            limits.append(validate_int("max_source_length", self.max_source_length, 1))
        if self.max_target_length is not None:
            limits.append(validate_int("max_target_length", self.max_target_length, 1))
        if len(limits) == 2:  # no row can then exceed the larger limit
            options = replace(options, max_length=min(max(limits), options.max_length or NO_LIMIT))
        return super().apply_to_config(options)

    def resolve_defaults(self, schema: Schema, options: BatchingConfig) -> Self:
        is_default = (self.source, self.target) == (SOURCE, TARGET)
        sequence_count = len(schema.without_extra_fields().sequence_fields)
        has_only_source = sequence_count == 1 and not schema.get(TARGET)
        # Data with a source alone is for inference, and gives no labels.
        target = None if is_default and has_only_source else self.target
        layout = replace(self, target=target, keep=validate_kept_names(self.keep, schema))
        source = get_sequence_field(schema, self.source, ("tokens", "array"))
        if self.channels_first and not source.shape:
            raise OptionError(f"channels_first is for features, and {self.source!r} has none.")
        if self.padding_free and source.kind != "tokens":
            raise OptionError(
                f"padding_free=True is for token ids, and {self.source!r} holds features, which a "
                "model's convolutions would mix between samples. Omit padding_free."
            )
        if self.decoder_start_id is not None and not layout.target:
            raise OptionError("decoder_start_id needs a target. Leave it out.")
        if self.decoder_start_id not in (None, "last"):
            validate_int("decoder_start_id", self.decoder_start_id, 0)
        field_names = (self.source, target)
        has_mask = target and options.rules.applies_loss_mask and has_loss_mask(schema, field_names)
        if self.mask is None and has_mask:
            return replace(layout, mask=LOSS_MASK)
        if self.mask and not target:
            raise OptionError(f"mask={self.mask!r} needs a target. Leave it out.")
        return layout

    def check_schema(self, schema: Schema) -> None:
        if (self.source, self.target) == (TARGET, SOURCE):
            _check_swappable(
                get_sequence_field(schema, TARGET, ("tokens", "array")),
                get_sequence_field(schema, SOURCE),
            )
        if self.mask and self.decoder_start_id is None:
            # A model would shift the labels to get its decoder's input, and lose the masked ids.
            raise OptionError(
                f"The field {self.mask!r} masks labels, so batches need decoder_input_ids. Pass "
                "layout=Seq2Seq(decoder_start_id=model.config.decoder_start_token_id). To learn "
                "every token of the target, pass layout=Seq2Seq(mask=False)."
            )

    def templates(self, schema: Schema) -> Mapping[str, Template]:
        source = Template.of(schema, self.source)
        templates = {"source": replace(source, max_length=_clamp_limit(self.max_source_length))}
        if self.target:
            # Labels are padded on the right under any padding_side: the decoder starts at column 0.
            target = Template.of(schema, get_sequence_field(schema, self.target).name, "right")
            templates["target"] = replace(target, max_length=_clamp_limit(self.max_target_length))
        if self.target and self.mask:
            field = get_sequence_field(schema, self.target)
            # The stored mask covers the stored ids only. Special tokens are always learned.
            templates["mask"] = Template(
                ((1,) * len(field.prefix), self.mask, (1,) * len(field.suffix)),
                padding_side="right",
                max_length=_clamp_limit(self.max_target_length),
                is_mask=True,
                aligned_with=self.target,
            )
        return templates

    def make_length_filter(self, schema: Schema, options: BatchingConfig) -> LengthFilter | None:
        if self.target and self.mask:
            return partial(_accept_valid_masks, self.mask, self.target)
        return None

    def get_scalar_names(self, schema: Schema) -> Sequence[str]:
        return self.keep

    def collate(self, rows: Rows) -> dict[str, Any]:
        source = rows.padded("source")
        source_key = "input_ids"
        if source.dtype.kind == "f":
            source_key = "input_features"
            if self.channels_first:
                # From (batch, frames, channels).
                source = np.moveaxis(source, 1, -1)
            source = np.ascontiguousarray(source, np.float32)
        batch = {source_key: source, **self._collate_attention(rows, "source")}
        if self.target:
            batch["labels"] = rows.padded("target", IGNORE_INDEX)
        if self.target and self.padding_free:
            batch |= self._collate_attention(rows, "target", "decoder_")
        if self.mask:
            batch["labels"][~rows.padded("mask", False, bool)] = IGNORE_INDEX
        if self.decoder_start_id is not None:
            batch["decoder_input_ids"] = self._build_decoder_inputs(rows)
        if self.lengths:
            batch["input_lengths"] = rows.lengths("source")
            if self.target:
                batch["label_lengths"] = rows.lengths("target")
        return add_kept_values(batch, self.keep, rows)

    def count_tokens(self, rows: Rows, batch: Mapping[str, Any]) -> Array:
        if self.mask:
            return count_by_row(batch["labels"] != IGNORE_INDEX)
        return rows.lengths("target" if self.target else "source")

    def recount_tokens(self, batch: Mapping[str, Any]) -> tuple[str, Array] | None:
        if "labels" in batch or not getattr(batch.get("attention_mask"), "ndim", 0):
            return super().recount_tokens(batch)
        # Without labels, `count_tokens` counts the source's tokens.
        return "source", count_by_row(batch["attention_mask"] != 0)

    def estimate_work(self, widths: Mapping[str, Array]) -> Array:
        # A target token also passes cross-attention and the output layer.
        source = widths["source"]
        target = widths.get("target", 0)
        attention_cells = source * (source + target) + target * target
        return np.asarray(source + 2 * target + attention_cells / ATTENTION_PARITY_LENGTH)

    def _build_decoder_inputs(self, rows: Rows) -> Array:
        # These ids are padded with the pad id, and include those that the labels mask.
        ids = rows.padded("target")
        if self.padding_free:
            self._shift_samples(ids[0], rows.lengths("target"))
            return ids
        last_ids = ids[np.arange(len(ids)), rows.lengths("target") - 1]
        ids[:, 1:] = ids[:, :-1]
        ids[:, 0] = last_ids if self.decoder_start_id == "last" else self.decoder_start_id
        return ids

    def _shift_samples(self, ids: Array, lengths: Array) -> None:
        """Shift each sample right in place, where `ids` holds samples of `lengths` end to end."""
        bounds = compute_offsets(lengths[lengths > 0])
        last_ids = ids[bounds[1:] - 1]
        samples = ids[: bounds[-1]]
        samples[1:] = samples[:-1]
        samples[bounds[:-1]] = (
            last_ids if self.decoder_start_id == "last" else self.decoder_start_id
        )


def _accept_valid_masks(mask_name: str, target_name: str, lengths: Lengths) -> Array:
    check_mask(mask_name, target_name, lengths)
    return np.ones(len(lengths[mask_name]), bool)


def _check_swappable(source: Field, target: Field) -> None:
    """Raise if the special tokens belong to a side, as T5's task prefix does, not to a language."""
    source_counts, target_counts = (
        (len(field.prefix) - len(field.tag), len(field.suffix)) for field in (source, target)
    )
    if source_counts != target_counts:
        raise OptionError(
            f"Seq2Seq({source.name!r}, {target.name!r}) swaps sides that were written with "
            "different prefixes or special tokens, so those of the input would become labels. "
            'Swap them with Source(url, fields={"src": "tgt", "tgt": "src"}) instead.'
        )


def _clamp_limit(max_length: int | None) -> int | None:
    # A tokenizer with no limit has a `model_max_length` that overflows every integer dtype.
    return max_length and min(max_length, NO_LIMIT)
