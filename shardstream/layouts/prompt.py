"""The layout for generating with a decoder-only model."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from shardstream.batch.gather import Rows
from shardstream.batch.layout import Layout, LengthFilter
from shardstream.batch.template import Template, get_sequence_field
from shardstream.errors import OptionError, format_option, validate_int
from shardstream.format.block import Column, get_first_one_key, get_lengths
from shardstream.format.lengths import Lengths
from shardstream.format.schema import INPUT_IDS, LOSS_MASK, PROMPT, SOURCE, TARGET, Field, Schema
from shardstream.layouts.causal import get_response_prefix
from shardstream.layouts.conversation import shorten_chat_prompt
from shardstream.layouts.kept import add_kept_values, validate_kept_names
from shardstream.layouts.masks import check_mask, has_loss_mask
from shardstream.plan.options import NO_LIMIT, BatchingConfig
from shardstream.ragged import Array, take_ranges

_TEXT = "text"


@dataclass(frozen=True)
class Prompt(Layout):
    """`input_ids` and `attention_mask`, padded on the left, for `generate` to continue.

    A row holds what a model sees in training before the first token that it learns, so a chat ends
    in its generation prompt. A row over `max_length` keeps its end, and a chat also its first turn.

    Args:
        prompt: The token field. By default `input_ids` up to the first 1 of its `loss_mask`, else
            the `prompt` of a preference, else `src`, else the only token field.
        separator: Ids after each prompt, as in `Causal`.
        keep: Stored numbers or strings to add under their own names, such as a reference answer.
            By default all of them, except for added fields.
    """

    prompt: str | None = None
    _: KW_ONLY
    separator: Sequence[int] = ()
    keep: Sequence[str] | None = None
    padding_side: Literal["right", "left"] = "left"
    # Set by `resolve_defaults`: whether a loss mask marks where each prompt ends.
    _has_mask: bool = field(default=False, repr=False)

    def resolve_defaults(self, schema: Schema, options: BatchingConfig) -> Self:
        for token_id in self.separator:
            validate_int("An id of the separator", token_id, 0)
        prompt = self.prompt or _find_prompt_field(schema.without_extra_fields())
        keep = self.keep
        if keep is None:
            keep = super().get_scalar_names(schema.without_extra_fields())
        # A mask beside a pair or a preference marks the response.
        has_mask = prompt not in (SOURCE, PROMPT) and has_loss_mask(schema, [prompt])
        return replace(
            self, prompt=prompt, keep=validate_kept_names(keep, schema), _has_mask=has_mask
        )

    def templates(self, schema: Schema) -> Mapping[str, Template]:
        prompt = self._get_field(schema)
        ending = tuple(self.separator)
        target = schema.get(TARGET)
        if target and prompt.name == SOURCE:
            ending += get_response_prefix(prompt, target)
        # The field's suffix is omitted, since a model does not continue after EOS.
        parts = (prompt.prefix, prompt.name, ending)
        if not self._has_mask:
            return {_TEXT: Template(parts)}
        length_key = get_first_one_key(LOSS_MASK)
        return {
            _TEXT: Template(parts, length_key=length_key),
            "mask": Template((LOSS_MASK,), is_mask=True, length_key=length_key),
        }

    def make_length_filter(self, schema: Schema, options: BatchingConfig) -> LengthFilter | None:
        prompt = self._get_field(schema)
        if self._has_mask:
            return partial(_has_masked_prompt, prompt.name)
        if prompt.prefix:
            return None
        return partial(_has_ids, prompt.name)

    def shorten_fields(
        self,
        columns: Mapping[str, Sequence[Column]],
        schemas: Sequence[Schema],
        variants: Array | None,
        options: BatchingConfig,
    ) -> dict[str, list[Column]]:
        if not (self._has_mask or options.max_length):
            return {}
        name = self._get_field(schemas[0]).name
        stored = Column.join(columns[name])
        full_lengths = np.diff(stored.bounds)
        if self._has_mask:
            masks = {LOSS_MASK: Column.join(columns[LOSS_MASK])}
            full_lengths = get_lengths(masks)[get_first_one_key(LOSS_MASK)].astype(np.int64)
        if variants is None:
            variants = np.zeros(len(stored), np.int64)
        added_counts = np.array([self.templates(s)[_TEXT].term.added_count for s in schemas])
        capacities = (options.max_length or NO_LIMIT) - added_counts[variants]
        lengths = np.minimum(full_lengths, capacities)

        # Plain text keeps its last ids. Those of a conversation are then overwritten in `ids`.
        stops = stored.bounds[:-1] + full_lengths
        ids = take_ranges(stored.values, stops - lengths, lengths)
        prompts = Column(ids, lengths)
        fields = [self._get_field(schema) for schema in schemas]
        for row in np.flatnonzero(lengths < full_lengths).tolist():
            prompt = fields[variants[row]]
            # A chat template has written the special tokens, so the reader adds none.
            if prompt.tokenizer and not prompt.added_count and prompt.name != SOURCE:
                start, stop = prompts.bounds[row : row + 2].tolist()
                conversation = stored.values[stored.bounds[row] : stops[row]]
                ids[start:stop] = shorten_chat_prompt(conversation, stop - start, prompt.eos_id)
        if not self._has_mask:
            return {name: [prompts]}
        return {name: [prompts], LOSS_MASK: [Column(np.zeros(len(ids), np.uint8), lengths)]}

    def get_scalar_names(self, schema: Schema) -> Sequence[str]:
        return self.keep or ()

    def collate(self, rows: Rows) -> dict[str, Any]:
        batch = {"input_ids": rows.padded(_TEXT), "attention_mask": rows.mask(_TEXT)}
        return add_kept_values(batch, self.keep or (), rows)

    def estimate_work(self, widths: Mapping[str, Array]) -> Array:
        # The mask's row does not reach the model.
        return super().estimate_work({_TEXT: widths[_TEXT]})

    def _get_field(self, schema: Schema) -> Field:
        return get_sequence_field(schema, self.prompt or "")


def _find_prompt_field(schema: Schema) -> str:
    names = [field.name for field in schema.token_fields if field.name != LOSS_MASK]
    if len(names) == 1:
        return names[0]
    return next((name for name in (INPUT_IDS, PROMPT, SOURCE) if name in names), PROMPT)


def _has_ids(name: str, lengths: Lengths) -> Array:
    return np.asarray(lengths[name] > 0)


def _has_masked_prompt(name: str, lengths: Lengths) -> Array:
    """Return which samples have ids, or raise if the loss mask shows no prompt."""
    check_mask(LOSS_MASK, name, lengths)
    # The first token is never predicted, so a mask of only ones has its first 1 at position 1.
    if ((lengths[get_first_one_key(LOSS_MASK)] == 1) & (lengths[name] > 1)).any():
        option = format_option("Chat(learn='all')", flag="--learn all")
        raise OptionError(
            f"{LOSS_MASK} marks some samples from their start, so they have no prompt.",
            remedy=f"Write the dataset without {option}.",
        )
    return _has_ids(name, lengths)
