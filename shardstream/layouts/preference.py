"""The layout for pairs of a better and a worse response to one prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from shardstream.batch.gather import Rows
from shardstream.batch.joined import JoinedSequences, Side
from shardstream.batch.layout import LengthFilter, count_by_row
from shardstream.batch.template import Sequences, Template, get_sequence_field
from shardstream.errors import OptionError, validate_int
from shardstream.format.block import Column
from shardstream.format.lengths import Lengths
from shardstream.format.schema import CHOSEN, LOSS_MASK, PROMPT, REJECTED, Schema
from shardstream.layouts.causal import build_packing_inputs, get_response_prefix
from shardstream.layouts.conversation import shorten_conversation
from shardstream.layouts.kept import add_kept_values, validate_kept_names
from shardstream.layouts.masks import has_loss_mask
from shardstream.layouts.padding_free import SAMPLE_MASK, PaddingFreeLayout
from shardstream.plan.options import NO_LIMIT, BatchingConfig
from shardstream.ragged import Array, concatenate_ranges

_RESPONSE_PARTS = (3, 5)  # the response and its suffix, as a range of the template's parts
# The only side of a padding-free batch: the chosen row, and the rejected row without its prompt.
_PAIR = "pair"
_PROMPT_PART_COUNT = 2
_JOINED_PART_COUNT = 8
_REJECTED_PARTS = (6, 8)  # the rejected response and its suffix, in that side


@dataclass(frozen=True)
class Preference(PaddingFreeLayout):
    """`input_ids`, `attention_mask` and `completion_mask`: all chosen rows, then all rejected ones.

    `max_tokens` counts both rows of a pair. `batch_size` and `num_tokens` count pairs.

    Args:
        prompt: The token field that starts both rows.
        chosen: The token field of the better response.
        rejected: The token field of the worse response.
        max_prompt_length: In a pair over `max_length`, the prompt is shortened until the pair
            fits or it has this many tokens, by default half. The responses then lose their ends.
            A chat's prompt keeps its opening and its end. Plain text loses its start.
        keep: Stored numbers or strings to add under their own names, such as a margin.
        padding_free: Put the pairs of a batch end to end in one row of `max_tokens`, each as its
            prompt, its chosen response and its rejected response. `prompt_ends` and `chosen_ends`
            locate the three, and `sum_response_log_probs` scores the responses.
    """

    prompt: str = PROMPT
    chosen: str = CHOSEN
    rejected: str = REJECTED
    _: KW_ONLY
    max_prompt_length: int | None = None
    keep: Sequence[str] = ()

    def apply_to_config(self, options: BatchingConfig) -> BatchingConfig:
        if (self.shapes or self.rows_multiple_of != 1) and not self.padding_free:
            raise OptionError(
                "shapes and rows_multiple_of add blank rows, which a loss over pairs cannot "
                'ignore. Use padding="max_length" or pad_to_multiple_of.'
            )
        if self.max_prompt_length is not None:
            if not options.max_length or options.too_long != "truncate":
                raise OptionError(
                    "max_prompt_length is for a dataset that truncates to max_length."
                )
            validate_int("max_prompt_length", self.max_prompt_length, 1, options.max_length - 1)
        max_tokens = options.max_tokens
        # The planner counts one row for each sample, and a padded pair has two of equal width.
        if max_tokens and not self.padding_free:
            max_tokens = max(max_tokens // 2, 1)
        return super().apply_to_config(replace(options, max_tokens=max_tokens, rows_per_sample=2))

    def resolve_defaults(self, schema: Schema, options: BatchingConfig) -> Self:
        return replace(self, keep=validate_kept_names(self.keep, schema))

    def check_schema(self, schema: Schema) -> None:
        if has_loss_mask(schema, (self.prompt, self.chosen, self.rejected)):
            raise OptionError(
                f"The dataset has the field {LOSS_MASK!r}, which Preference cannot apply: it marks "
                "both responses in full. To leave the mask out, read "
                f'Source(url, fields={{"{LOSS_MASK}": None}}).'
            )

    def templates(self, schema: Schema) -> Mapping[str, Template]:
        prompt = get_sequence_field(schema, self.prompt)

        def build_template(name: str) -> Template:
            response = get_sequence_field(schema, name)
            response_prefix = get_response_prefix(prompt, response)
            parts = (prompt.prefix, prompt.name, response_prefix, name, response.suffix)
            return Template(parts, truncate=(name,), keep_eos=False, cuts_suffix=True)

        return {CHOSEN: build_template(self.chosen), REJECTED: build_template(self.rejected)}

    def compute_side_lengths(
        self, schema: Schema, options: BatchingConfig, lengths: Lengths
    ) -> dict[str, Array]:
        max_length = options.max_length or NO_LIMIT
        prompt_lengths = lengths[self.prompt].astype(np.int64)
        if options.max_length:
            capacities = max_length - np.array(self._count_special_tokens(schema))
            response_lengths = np.stack([lengths[self.chosen], lengths[self.rejected]], 1)
            limits = self._compute_prompt_limits(max_length, capacities, response_lengths)
            prompt_lengths = np.minimum(prompt_lengths, limits)
        shortened_lengths = {**lengths, self.prompt: prompt_lengths}
        row_lengths = super().compute_side_lengths(schema, options, shortened_lengths)
        common_lengths = prompt_lengths + len(get_sequence_field(schema, self.prompt).prefix)
        return {_PAIR: row_lengths[CHOSEN] + row_lengths[REJECTED] - common_lengths}

    def build_sides(self, rows: Mapping[str, Sequences]) -> dict[str, Side]:
        return {_PAIR: JoinedSequences(rows[CHOSEN], rows[REJECTED], _PROMPT_PART_COUNT)}

    def shorten_fields(
        self,
        columns: Mapping[str, Sequence[Column]],
        schemas: Sequence[Schema],
        variants: Array | None,
        options: BatchingConfig,
    ) -> dict[str, list[Column]]:
        if not options.max_length:
            return {}
        prompt_lengths, chosen_lengths, rejected_lengths = (
            np.concatenate([np.diff(column.bounds) for column in columns[name]])
            for name in (self.prompt, self.chosen, self.rejected)
        )
        added_counts = np.array([self._count_special_tokens(schema) for schema in schemas])
        if not options.rules.shortens_prompts_by_source:
            # Earlier state versions reserved the maximum over all sources.
            added_counts[:] = added_counts.max()
        capacities = options.max_length - added_counts[0 if variants is None else variants]
        response_lengths = np.stack([chosen_lengths, rejected_lengths], 1)
        max_lengths = self._compute_prompt_limits(options.max_length, capacities, response_lengths)
        too_long = np.flatnonzero(prompt_lengths > max_lengths)
        if not len(too_long):
            return {}

        # Plain text keeps its last ids. Those of a conversation are then overwritten in `ids`.
        prompts = Column.join(columns[self.prompt])
        lengths = np.minimum(prompt_lengths, max_lengths)
        ids = prompts.values[concatenate_ranges(prompts.bounds[1:] - lengths, lengths)]
        shortened = Column(ids, lengths)
        for variant, schema in enumerate(schemas):
            if not self._has_inline_special_tokens(schema):
                continue
            eos_id = get_sequence_field(schema, self.prompt).eos_id
            rows = too_long
            if variants is not None:
                rows = rows[variants[rows] == variant]
            for row in rows.tolist():
                start, stop = shortened.bounds[row : row + 2].tolist()
                prompt = prompts.slice(row, row + 1).values
                ids[start:stop] = shorten_conversation(prompt, stop - start, eos_id)
        return {self.prompt: [shortened]}

    def _count_special_tokens(self, schema: Schema) -> list[int]:
        """Return the number of special tokens in the chosen row and in the rejected row."""
        return [template.term.added_count for template in self.templates(schema).values()]

    def _compute_prompt_limits(
        self, max_length: int, capacities: Array, response_lengths: Array
    ) -> Array:
        """Return each prompt's maximum length. The arrays' last axis is chosen and rejected.

        `capacities` is `max_length` minus a row's special tokens.
        """
        # A prompt is not shortened below this, which leaves at least one id for each response.
        min_lengths = np.minimum(self.max_prompt_length or max_length // 2, capacities.min(-1) - 1)
        # Both rows get the same prompt, so the longer response determines its length.
        return np.asarray((capacities - response_lengths).min(1).clip(min_lengths))

    def _has_inline_special_tokens(self, schema: Schema) -> bool:
        """Return whether the stored ids include special tokens, as a chat template's do."""
        response = get_sequence_field(schema, self.chosen)
        return not response.suffix and (bool(response.tokenizer) or response.eos_id is not None)

    def make_length_filter(self, schema: Schema, options: BatchingConfig) -> LengthFilter | None:
        has_eos = all(
            get_sequence_field(schema, name).suffix for name in (self.chosen, self.rejected)
        )
        if has_eos:  # an empty response still has its EOS to learn
            return None
        return partial(_has_responses, self.chosen, self.rejected)

    def get_scalar_names(self, schema: Schema) -> Sequence[str]:
        return self.keep

    def collate(self, rows: Rows) -> dict[str, Any]:
        if self.padding_free:
            return add_kept_values(_collate_joined_pairs(rows), self.keep, rows)
        sides = (CHOSEN, REJECTED)
        arrays_by_key = {
            "input_ids": [rows.padded(side) for side in sides],
            "attention_mask": [rows.mask(side) for side in sides],
            "completion_mask": [rows.mask(side, _RESPONSE_PARTS) for side in sides],
        }
        # The rows of both sides have one width, so they can be stacked.
        batch = {key: np.concatenate(arrays) for key, arrays in arrays_by_key.items()}
        return add_kept_values(batch, self.keep, rows)

    def recount_tokens(self, batch: Mapping[str, Any]) -> tuple[str, Array] | None:
        if self.padding_free and SAMPLE_MASK in batch:
            return "pairs", count_by_row(batch[SAMPLE_MASK])
        ids = batch.get("input_ids")
        if ids is None or self.padding_free:
            return None
        return "pairs", np.ones(len(ids) // 2, np.int64)


def _collate_joined_pairs(rows: Rows) -> dict[str, Any]:
    """Return a padding-free batch, in which each segment is a prompt and its two responses."""
    ids = rows.padded(_PAIR)
    lengths = rows.segments(_PAIR)
    batch = {
        "input_ids": ids,
        "use_cache": False,
        **build_packing_inputs(lengths, ids.shape, rows.get_max_segment_length(_PAIR)),
        SAMPLE_MASK: rows.ones().astype(bool),
    }
    # A segment of padding is all prompt.
    pair_count = len(batch[SAMPLE_MASK])
    prompt_lengths = lengths.copy()
    prompt_lengths[:pair_count] = rows.lengths(_PAIR, (0, _PROMPT_PART_COUNT))
    chosen_row_lengths = lengths.copy()
    chosen_row_lengths[:pair_count] = rows.lengths(_PAIR, (0, _RESPONSE_PARTS[1]))
    starts = batch["cu_seq_lens_q"][:-1]
    batch["prompt_ends"] = (starts + prompt_lengths).astype(np.int32)
    batch["chosen_ends"] = (starts + chosen_row_lengths).astype(np.int32)

    # The rejected response continues the prompt's positions, as the chosen one does.
    chosen_lengths = (chosen_row_lengths - prompt_lengths).repeat(lengths)
    is_rejected = rows.mask(_PAIR, (_RESPONSE_PARTS[1], _JOINED_PART_COUNT))
    batch["position_ids"] = rows.positions(_PAIR) - chosen_lengths * is_rejected
    batch["completion_mask"] = rows.mask(_PAIR, _RESPONSE_PARTS) + rows.mask(_PAIR, _REJECTED_PARTS)
    return batch


def _has_responses(chosen: str, rejected: str, lengths: Lengths) -> Array:
    return np.asarray((lengths[chosen] > 0) & (lengths[rejected] > 0))
