"""Conversion of samples from Python dicts to blocks, so that they are batched like stored ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardstream.batch.collator import Collator
from shardstream.batch.layout import Layout
from shardstream.errors import InputError
from shardstream.format.block import Block, Column, get_lengths
from shardstream.format.schema import Field, Schema
from shardstream.format.values import (
    build_field_column,
    has_special_tokens,
    infer_field,
    infer_list_field,
)
from shardstream.plan.options import BatchingConfig
from shardstream.ragged import Array, concatenate_ranges, downcast_unsigned

Samples = Sequence[Mapping[str, Any]]


class SampleBlock(NamedTuple):
    block: Block  # without the special tokens that the templates add
    variants: Array  # by sample: the index of its schema in `Collator.schemas`
    costs: Array  # by sample


class BlockBuilder:
    """Builds blocks from samples that include their special tokens.

    Args:
        layout: The layout of the batches.
        options: The batching options.
        known_schemas: The schemas of the sources. Their special tokens are recognized and removed.
            A sample that has none of them is batched unchanged, like encoded input.
        first_samples: The samples from which the fields are inferred.
        pad_id: Overrides the pad id of every token field.
        drops_undesirable: An answer whose KTO label is false gets the cost 0, which marks a sample
            that the layout drops.
    """

    def __init__(
        self,
        layout: Layout,
        options: BatchingConfig,
        known_schemas: Sequence[Schema],
        first_samples: Samples,
        pad_id: int | None = None,
        drops_undesirable: bool = True,
    ) -> None:
        inferred_fields = _infer_fields(first_samples)
        schemas = sorted(
            {_merge_fields(inferred_fields, schema, pad_id) for schema in known_schemas},
            key=_get_matching_priority,
        )
        base_schema = schemas[0] if schemas else _merge_fields(inferred_fields, Schema(()), pad_id)
        # The bare schema has no special tokens, so it matches every sample.
        bare_fields = tuple(replace(field, prefix=(), suffix=()) for field in base_schema.fields)
        bare_schema = replace(base_schema, fields=bare_fields)
        self.collator = Collator(layout, schemas or [bare_schema], options)

        # Fields cannot be joined into one row if the positions of their special tokens are unknown.
        templates = self.collator.templates[0].values()
        joins_fields = any(len(template.fields) > 1 for template in templates)
        if schemas and bare_schema not in schemas and not joins_fields:
            self.collator = Collator(layout, [*schemas, bare_schema], options)
        used_names = {name for template in templates for name in template.fields}
        used_names.update(self.collator.scalar_names)
        self._fields = [field for field in bare_fields if field.name in used_names]

        self._label = _find_desirability_field(layout, bare_schema, known_schemas, first_samples)
        if not (drops_undesirable and options.rules.drops_undesirable):
            self._label = None
        if self._label:
            self.collator.min_cost = 1

    def build_block(self, samples: Samples, first_index: int = 0) -> SampleBlock:
        """Return `samples` as columns. Error messages number the samples from `first_index`."""
        block = {
            field.name: build_field_column(field, samples, first_index) for field in self._fields
        }
        variants = self._match_schemas(block, len(samples))
        if variants.min() < 0:
            raise InputError(
                f"Sample {first_index + variants.argmin():,} lacks the special tokens that its "
                "source gave it, so its texts cannot be joined. Leave those at its ends."
            )
        for field in self._fields:
            if field.kind == "tokens":
                block[field.name] = self._remove_special_tokens(field.name, block, variants)

        field_lengths = get_lengths(block)
        costs = np.zeros(len(samples), np.int32)
        # The schemas that occur, each of which has its own length function.
        for variant in np.flatnonzero(np.bincount(variants)).tolist():
            is_selected = variants == variant
            selected = {name: lengths[is_selected] for name, lengths in field_lengths.items()}
            costs[is_selected] = self.collator.costs[variant](selected, int(is_selected.sum()))
        if self._label:
            costs[~_read_desirability(self._label, samples, first_index)] = 0
        return SampleBlock(block, downcast_unsigned(variants), costs)

    def _match_schemas(self, block: Block, sample_count: int) -> Array:
        """Return, by sample, the index of the first schema whose special tokens it has, or -1."""
        variants = np.full(sample_count, -1)
        # In reverse, so that an earlier schema overwrites a later one.
        for variant, schema in reversed(list(enumerate(self.collator.schemas))):
            matches = [
                has_special_tokens(field, block[field.name])
                for field in schema.fields
                if field.added_count and field.name in block
            ]
            if matches:
                variants[np.all(matches, 0)] = variant
            else:
                variants[:] = variant
        return variants

    def _remove_special_tokens(self, name: str, block: Block, variants: Array) -> Column:
        counts_by_variant = [
            (len(field.prefix), field.added_count)
            for schema in self.collator.schemas
            for field in schema.fields
            if field.name == name
        ]
        prefix_lengths, added_counts = np.array(counts_by_variant)[variants].T
        column = block[name]
        if not added_counts.any():
            return column
        lengths = np.diff(column.bounds) - added_counts
        indices = concatenate_ranges(column.bounds[:-1] + prefix_lengths, lengths)
        return Column(column.values[indices], lengths)


def _infer_fields(samples: Samples) -> list[Field]:
    """Return a field for each key of the first sample whose values can be batched."""
    if not isinstance(samples[0], Mapping):
        raise InputError(
            f"Batches are made of dicts, and a sample is {samples[0]!r:.60}. "
            'Map each to one such as {"src": [5, 6], "tgt": [7]}.'
        )
    mappings = [sample for sample in samples if isinstance(sample, Mapping)]
    fields = []
    for name in samples[0]:
        values = [sample.get(name) for sample in mappings]
        # A list of texts is inferred too, so that a layout rejects it instead of missing it.
        field = infer_field(name, values) or infer_list_field(name, values)
        if field:
            fields.append(field)
    return fields


def _merge_fields(inferred_fields: Sequence[Field], schema: Schema, pad_id: int | None) -> Schema:
    """Return a schema of `inferred_fields`, with the special ids that `schema` has for them."""
    fields = []
    for field in inferred_fields:
        if field.kind == "tokens":
            known_field = schema.get(field.name)
            if known_field and known_field.kind == "tokens":
                field = replace(known_field, is_list=field.is_list)
            if pad_id is not None:
                field = replace(field, pad_id=pad_id)
        fields.append(field)
    return replace(schema, fields=tuple(fields))


def _get_matching_priority(schema: Schema) -> tuple[int, str]:
    # A tagged sample also matches the schema without the tag, so the longest match comes first.
    # The repr breaks ties identically in every process.
    return -sum(field.added_count for field in schema.fields), repr(schema)


def _find_desirability_field(
    layout: Layout, schema: Schema, known_schemas: Sequence[Schema], first_samples: Samples
) -> Field | None:
    """Return the field of KTO's label, unless a schema or the first samples show other classes."""
    name = layout.get_desirability_field(schema)
    if not name or any(sample.get(name) not in (0, 1) for sample in first_samples):
        return None
    for known_schema in known_schemas:
        field = known_schema.get(name)
        if field and field.labels and not layout.get_desirability_field(known_schema):
            return None
    return schema.get(name)


def _read_desirability(field: Field, samples: Samples, first_index: int) -> Array:
    values = build_field_column(field, samples, first_index).values
    invalid = np.flatnonzero((values != 0) & (values != 1))
    if len(invalid):
        raise InputError(
            f"Sample {first_index + invalid[0]:,} has {field.name}={values[invalid[0]]}, but the "
            "first samples had only 0 and 1, so those with 0 were dropped as KTO's undesirable "
            "answers. If the field holds classes, pass layout=Causal(drop_undesirable=False)."
        )
    return values.astype(bool)
