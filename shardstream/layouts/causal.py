"""The layout for decoder-only models."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from shardstream.batch.gather import Rows
from shardstream.batch.layout import Layout, LengthFilter, count_labels
from shardstream.batch.segments import number_segments
from shardstream.batch.template import (
    Part,
    Sequences,
    Template,
    count_common_prefix,
    get_sequence_field,
)
from shardstream.errors import OptionError, format_option, validate_int
from shardstream.format.block import Block, Column, get_first_one_key
from shardstream.format.lengths import Lengths
from shardstream.format.schema import (
    IGNORE_INDEX,
    INPUT_IDS,
    LABEL,
    LOSS_MASK,
    SOURCE,
    TARGET,
    Field,
    Schema,
)
from shardstream.layouts.kept import add_kept_values, validate_kept_names
from shardstream.layouts.masks import check_mask, has_loss_mask
from shardstream.layouts.padding_free import PaddingFreeLayout, build_attention_inputs
from shardstream.plan.options import NO_LIMIT, BatchingConfig
from shardstream.ragged import Array

# EOS at the end of a truncated row would teach a model to stop in mid-sentence.
_TRUNCATE_WITHOUT_EOS: dict[str, Any] = {"keep_eos": False, "cuts_suffix": True}


@dataclass(frozen=True)
class Causal(PaddingFreeLayout):
    """`input_ids`, `attention_mask`, and `labels` that are -100 outside the response.

    With no field named, it takes `input_ids` with `loss_mask`, else `src` and `tgt`, else the only
    token field. A sample with no label left after truncation is dropped and counted.

    Args:
        prompt: The token field that is not learned, or None.
        response: The token field that follows the prompt, and ends in its EOS.
        mask: Instead of a prompt: a field with 1 for each token of the response to learn, else 0.
            False ignores a stored `loss_mask`.
        separator: Ids between prompt and response. Pass text as the writer's `separator` instead.
        pack: Put several samples in each row of `max_length`, and add the keys that separate them.
            With "concatenate", for pretraining, samples of any length continue across rows.
        keep: Stored numbers or strings to add under their own names, such as KTO's `label`.
        drop_undesirable: Drop the answers whose KTO `label` is false, unless `keep` names `label`.
        padding_free: Put the samples of a batch end to end in one row of `max_tokens`, with the
            keys of `pack`. Unlike packed rows, such batches are random draws.
    """

    prompt: str | None = None
    response: str | None = None
    _: KW_ONLY
    mask: str | Literal[False] | None = None
    separator: Sequence[int] | None = None
    pack: bool | Literal["concatenate"] = False
    keep: Sequence[str] = ()
    drop_undesirable: bool = True

    def apply_to_config(self, options: BatchingConfig) -> BatchingConfig:
        if self.pack not in (False, True, None, "concatenate"):
            raise OptionError(f'pack must be True, False or "concatenate", got {self.pack!r}.')
        if self.pack and self.padding_free:
            raise OptionError(
                f"pack={self.pack!r} and padding_free=True are alternatives. Omit one of them."
            )
        padded_options = super().apply_to_config(options)
        if not self.pack:
            return padded_options
        has_multiples = self.pad_to_multiple_of != 1 or self.rows_multiple_of != 1
        if self.shapes or has_multiples or self.padding_side != "right":
            raise OptionError("Packed batches have one shape. Leave out the options for padding.")
        if self.pack != "concatenate":
            return replace(options, pack=True)
        if not options.yields_batches:
            raise OptionError(
                'pack="concatenate" continues samples across batches, which a sampler cannot. Use '
                'a ShardDataset, or pass pack=True with too_long="split".'
            )
        if not options.max_length:
            raise OptionError('pack="concatenate" needs max_length, the width of a row.')
        if options.too_long != "truncate":
            raise OptionError(
                'pack="concatenate" keeps every token of a long sample, so '
                f'too_long="{options.too_long}" does not apply. Omit too_long.'
            )
        return replace(options, pack=True, row_length=options.max_length, max_length=None)

    def resolve_defaults(self, schema: Schema, options: BatchingConfig) -> Self:
        if isinstance(self.separator, str):
            option = format_option("Writer(separator=...)", flag="--separator")
            raise OptionError(
                f"separator={self.separator!r} is text, whose ids depend on the adjacent text. "
                f"Write the dataset with {option}, or pass ids here."
            )
        for token_id in self.separator or ():
            validate_int("An id of the separator", token_id, 0)
        layout = replace(self._resolve_fields(schema), keep=validate_kept_names(self.keep, schema))
        ignores_mask = layout.mask is None and has_loss_mask(schema, [layout.response])
        if ignores_mask and options.rules.applies_loss_mask:
            raise OptionError(
                f"The dataset has the field {LOSS_MASK!r}, which this layout would ignore. To "
                f"learn only the marked tokens, pass Causal(response={layout.response!r}, "
                f"mask={LOSS_MASK!r}). To learn the whole response, add mask=False."
            )
        if (layout.mask and layout.prompt) or (layout.separator and not layout.prompt):
            raise OptionError("A separator needs a prompt, and a mask replaces both.")
        if self.pack == "concatenate" and (layout.prompt or layout.mask):
            raise OptionError(
                'pack="concatenate" is for plain text: it would cut responses from their prompts '
                f"in {schema.describe()}. Pass pack=True or, to learn every token of one field, "
                'Causal(response=FIELD, mask=False, pack="concatenate").'
            )
        return layout

    def _resolve_fields(self, schema: Schema) -> Self:
        """Return the layout with `prompt`, `response` and `mask` set to fields of `schema`."""
        if self.response:
            return self
        names = [field.name for field in schema.without_extra_fields().token_fields]
        if self.mask is False:
            names = [name for name in names if name != LOSS_MASK]
        if self.mask is None and schema.get(LOSS_MASK) and LOSS_MASK not in names:
            raise OptionError(
                f"{LOSS_MASK} is not a list of integers, so it would be ignored. Write the dataset "
                "again or, to learn every token, pass Causal(mask=False)."
            )
        # The defaults, in order: a masked field, the only token field, and `src` with `tgt`.
        if not self.prompt and (self.mask or LOSS_MASK in names):
            mask_name = self.mask or LOSS_MASK
            other_names = [name for name in names if name != mask_name]
            response = other_names[0] if len(other_names) == 1 else INPUT_IDS
            return replace(self, response=response, mask=mask_name)
        if not self.prompt and len(names) == 1:
            return replace(self, response=names[0])
        return replace(self, prompt=self.prompt or SOURCE, response=TARGET)

    def templates(self, schema: Schema) -> Mapping[str, Template]:
        response = get_sequence_field(schema, self.response or "")
        context: tuple[Part, ...] = (response.prefix,)
        if self.prompt:
            prompt = get_sequence_field(schema, self.prompt)
            self._check_join(schema)
            joining_ids = (*(self.separator or ()), *get_response_prefix(prompt, response))
            context = (prompt.prefix, prompt.name, joining_ids)
        parts = (*context, response.name, response.suffix)
        templates = {"text": Template(parts, truncate=(response.name,), **_TRUNCATE_WITHOUT_EOS)}
        if self.mask:
            # The stored mask covers the stored ids only. Special tokens are not learned.
            mask_parts = ((0,) * len(response.prefix), self.mask, (0,) * len(response.suffix))
            templates["mask"] = Template(mask_parts, is_mask=True, **_TRUNCATE_WITHOUT_EOS)
        return templates

    def _check_join(self, schema: Schema) -> None:
        is_pair = (self.prompt, self.response) == (SOURCE, TARGET)
        if is_pair and schema.is_joined is False and self.separator is None:
            newline_option = format_option("separator", "\n", flag=r"--separator '\n'")
            raise OptionError(
                "The prompts were tokenized apart from their responses. Some run into the "
                "response, as in 'What is 2+2?It is 4', or end in white space, which changes its "
                f"ids. Write the dataset again with {newline_option}, or with "
                f"{format_option('separator', '')} to add nothing. Or pass the ids to insert, "
                "which may be none, as Causal(separator=[...])."
            )

    def make_length_filter(self, schema: Schema, options: BatchingConfig) -> LengthFilter | None:
        has_eos = bool(get_sequence_field(schema, self.response or "").suffix)
        if has_eos and not (self.mask or options.max_length):  # every sample has EOS to learn
            return None
        return partial(self._has_labels, schema, options.max_length or NO_LIMIT)

    def _has_labels(self, schema: Schema, max_length: int, lengths: Lengths) -> Array:
        """Return which samples have a token to learn after truncation to `max_length`."""
        text = self.templates(schema)["text"]
        response = get_sequence_field(schema, self.response or "")
        response_lengths = lengths[response.name]
        if self.mask:
            check_mask(self.mask, response.name, lengths)
            kept_counts = np.minimum(
                response_lengths.astype(np.int64), max_length - response.added_count
            )
            return lengths[get_first_one_key(self.mask)] < kept_counts

        # A response whose stored ids include EOS needs space for that and for one more id.
        has_stored_eos = response.eos_id is not None and not response.suffix
        fits = text.can_fit(lengths, max_length, 2 if has_stored_eos else 1)
        has_response = (response_lengths > 0) | bool(response.suffix)
        # Nothing predicts a sample's first token.
        has_prediction = np.minimum(text.term(lengths), max_length) > 1
        return np.asarray(fits & has_response & has_prediction)

    def get_desirability_field(self, schema: Schema) -> str | None:
        label = schema.get(LABEL)
        if not self.drop_undesirable or not label or label.kind != "int":
            return None
        if LABEL in validate_kept_names(
            self.keep, schema
        ):  # the caller's loss takes both kinds of answer
            return None
        # Named classes rate an answer only if they are the two booleans.
        if [name.lower() for name in label.labels] not in ([], ["false", "true"]):
            return None
        # The label of a plain text, such as a review's sentiment, does not rate an answer.
        layout = self._resolve_fields(schema)
        return LABEL if layout.prompt or layout.mask else None

    def get_scalar_names(self, schema: Schema) -> Sequence[str]:
        return self.keep

    def get_common_form(self, schema: Schema) -> tuple[Layout, Schema]:
        if self.keep:
            raise OptionError("keep does not go with split samples, or with sources that differ.")
        response = get_sequence_field(schema, self.response or "")
        ids = replace(response, name=INPUT_IDS, prefix=(), suffix=(), tag=())
        # Any prompt and response can be expressed as one sequence of ids with a mask.
        layout = replace(self, prompt=None, response=INPUT_IDS, mask=LOSS_MASK, separator=None)
        return layout, Schema((ids, Field(LOSS_MASK, "tokens")))

    def to_common_form(self, rows: Mapping[str, Sequences]) -> Block:
        text = rows["text"]
        samples = np.arange(len(text.lengths))
        ids = text.gather_unpadded(samples)
        if self.mask:
            return {INPUT_IDS: ids, LOSS_MASK: rows["mask"].gather_unpadded(samples)}
        # Each sample's mask is a run of zeros for the prompt, and then a run of ones.
        segments = text.get_segments(samples)
        # A dropped sample keeps a prompt that exceeds `max_length`, so `text.lengths` is too low.
        lengths = segments.lengths.sum(0)
        learned_counts = segments.sum_lengths(*self._learned_parts)
        run_lengths = np.stack([lengths - learned_counts, learned_counts], 1).ravel()
        mask = np.tile(np.array([0, 1], np.uint8), len(samples)).repeat(run_lengths)
        return {INPUT_IDS: Column(ids.values, lengths), LOSS_MASK: Column(mask, lengths)}

    def collate(self, rows: Rows) -> dict[str, Any]:
        ids = rows.padded("text")
        batch: dict[str, Any] = {"input_ids": ids}
        has_row_per_sample = rows.batch_shape.has_row_per_sample
        if has_row_per_sample:
            batch["attention_mask"] = rows.mask("text")
        else:
            # Given a mask or a cache, transformers lets the samples of a row attend to each other.
            batch["use_cache"] = False
            max_length = rows.get_max_segment_length("text")
            batch |= build_packing_inputs(rows.segments("text"), ids.shape, max_length)
        skip_count = 0
        # Positions are needed wherever a sample can start after column 0.
        if not has_row_per_sample or self.padding_side == "left":
            batch["position_ids"] = rows.positions("text")
            # A sample's first token must not be predicted from the token before it.
            skip_count = 1
        if self.mask:
            is_learned = rows.gather_selection("mask", (None, skip_count), False, bool)
            labels = np.full(ids.shape, IGNORE_INDEX)
            # A mask has long runs, for which this is faster than `np.where`.
            np.copyto(labels, ids, where=is_learned)
        else:
            labels = rows.gather_selection("text", (self._learned_parts, skip_count), IGNORE_INDEX)
        batch["labels"] = labels
        return add_kept_values(batch, self.keep, rows)

    def count_tokens(self, rows: Rows, batch: Mapping[str, Any]) -> Array:
        # A packed row has several samples, so such a batch has a single count.
        is_packed = not rows.batch_shape.has_row_per_sample
        # Lengths are faster to count than labels, but a subclass may have masked further labels.
        if is_packed and (self.mask or type(self).collate is not Causal.collate):
            return np.array([np.count_nonzero(batch["labels"] != IGNORE_INDEX)])
        if self.mask:
            return np.asarray((batch["labels"][:, 1:] != IGNORE_INDEX).sum(1, np.int32))
        # Nothing predicts a sample's first token.
        return rows.count_selection("text", (self._learned_parts, 1))

    def recount_tokens(self, batch: Mapping[str, Any]) -> tuple[str, Array] | None:
        label_counts = count_labels(batch, first_column=1)
        if label_counts is None:
            return None
        return "labels", label_counts

    def estimate_work(self, widths: Mapping[str, Array]) -> Array:
        # The mask's row does not reach the model.
        return super().estimate_work({"text": widths["text"]})

    @property
    def _learned_parts(self) -> tuple[int, int]:
        """The response and its suffix, which end the template."""
        return (3, 5) if self.prompt else (1, 3)


def get_response_prefix(prompt: Field, response: Field) -> tuple[int, ...]:
    """Return the prefix of `response` without the leading ids that it shares with `prompt`.

    This removes a BOS that would be in the middle of the row. The response's tag is always kept.
    """
    untagged_prefix = response.prefix[: len(response.prefix) - len(response.tag)]
    return response.prefix[count_common_prefix(prompt.prefix, untagged_prefix) :]


def build_packing_inputs(
    lengths: Array, shape: tuple[int, ...], max_length: int | None = None
) -> dict[str, Any]:
    """Return the keys that separate sequences in FlashAttention, convolutions and Mamba layers.

    Args:
        lengths: The lengths of the sequences that fill the batch, in row-major order.
        shape: The shape of `input_ids`.
        max_length: An upper bound of `lengths`, by default their maximum.
    """
    bounds, sequence_indices = number_segments(lengths, shape)
    attention_inputs = build_attention_inputs(bounds, max_length or int(lengths.max()))
    return {**attention_inputs, "seq_idx": sequence_indices}
