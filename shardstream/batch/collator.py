"""A layout applied to the schemas and options of a dataset."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from shardstream.batch.layout import Layout, LengthFilter
from shardstream.batch.template import Template, combine_limits, get_sequence_field
from shardstream.errors import OptionError
from shardstream.format.lengths import LengthFunction, Lengths, LengthTerm
from shardstream.format.schema import Schema
from shardstream.plan.budgets import make_default_budgets
from shardstream.plan.options import BatchingConfig
from shardstream.plan.shape import PaddingConfig
from shardstream.ragged import Array


class Collator:
    """The templates and the length function of each schema of a dataset, under one layout.

    If the layout resolves to different fields in different schemas, each schema has its own entry
    in `schema_collators`, and blocks are converted to the layout's common form before batching.

    Args:
        layout: None yields single samples, in which each token field is a separate row.
        schemas: The distinct schemas of the samples. An index into them is called a variant.
        options: The dataset's options, before the layout has modified them.
    """

    def __init__(
        self, layout: Layout | None, schemas: Sequence[Schema], options: BatchingConfig
    ) -> None:
        self.options = options
        self.layout = layout
        self.schemas = schemas
        self.schema_collators: list[Collator] = []
        # The fields that are loaded besides those of the templates.
        self.scalar_names = [field.name for field in schemas[0].fields if field.kind != "tokens"]
        if layout:
            self.options = layout.apply_to_config(options)
            self.options.validate_drop_last()
            self.layout = self._resolve_layout(layout, options)
            self.scalar_names = list(self.layout.get_scalar_names(self.schemas[0]))
        self.templates = [self._build_templates(schema) for schema in self.schemas]

        # Costs are computed from stored lengths, so they do not depend on the common form.
        self.costs: list[LengthFunction] = [collator.costs[0] for collator in self.schema_collators]
        if not self.schema_collators:
            for schema, templates in zip(self.schemas, self.templates, strict=True):
                self.costs.append(self._build_length_function(schema, templates))
        # A cost below this marks a sample that the layout drops.
        self.min_cost = int(any(cost.is_usable for cost in self.costs))
        if self.options.padding_free:
            # A dataset replaces these with budgets that it derives from its index.
            budgets = make_default_budgets(self.compute_side_limits(), self.options)
            self.options = replace(self.options, budgets=budgets)

    def with_options(self, options: BatchingConfig) -> Collator:
        """Return a copy for `options`, which differ only in what the planner derives from data."""
        collator = copy.copy(self)
        collator.options = options
        return collator

    def compute_side_lengths(self, variant: int, lengths: Lengths) -> dict[str, Array]:
        """Return `Layout.compute_side_lengths` for stored samples with the schema `variant`."""
        collator = self
        if self.schema_collators:
            collator = self.schema_collators[variant]
            variant = 0
        assert collator.layout
        schema = collator.schemas[variant]
        return collator.layout.compute_side_lengths(schema, collator.options, lengths)

    def compute_side_limits(self) -> dict[str, int]:
        """Return, by side, the length that truncation and `max_tokens` let no sample exceed."""
        assert self.layout
        max_tokens = self.options.max_tokens or 0
        limits: dict[str, int] = {}
        for schema in self.schemas:
            # A row that joins fields is longest if each of them is either empty or very long.
            names = [field.name for field in schema.sequence_fields]
            is_long = np.vstack([np.eye(len(names)), 1 - np.eye(len(names)), np.ones(len(names))])
            lengths = dict(zip(names, is_long.T.astype(np.int32) * max_tokens, strict=True))
            side_lengths = self.layout.compute_side_lengths(schema, self.options, lengths)
            for side, values in side_lengths.items():
                limits[side] = max(limits.get(side, 1), min(int(values.max()), max_tokens))
        return limits

    @cached_property
    def padding(self) -> PaddingConfig:
        layout = self.layout
        assert layout
        left_sides = set()
        max_widths = {}
        for name, template in self.templates[0].items():
            if (template.padding_side or layout.padding_side) == "left":
                left_sides.add(name)
            if layout.padding == "max_length" and template.max_length:
                rounding = -template.max_length % self.options.pad_to_multiple_of
                max_widths[name] = template.max_length + rounding
        return PaddingConfig(
            has_fixed_shapes=bool(layout.shapes),
            adds_blank_rows=layout.adds_blank_rows and self.options.rows_per_sample == 1,
            left_sides=frozenset(left_sides),
            max_widths=max_widths,
        )

    def get_templates(self, variant: int) -> Mapping[str, Template]:
        """Return the templates of the stored samples whose schema has the index `variant`."""
        if self.schema_collators:
            return self.schema_collators[variant].templates[0]
        return self.templates[variant]

    def get_field_names(self, variant: int) -> list[str]:
        """Return the fields to load for the samples whose schema has the index `variant`."""
        templates = self.get_templates(variant).values()
        sequence_names = [name for template in templates for name in template.fields]
        return list(dict.fromkeys([*sequence_names, *self.scalar_names]))

    def _resolve_layout(self, layout: Layout, options: BatchingConfig) -> Layout:
        """Return one layout for all schemas. If they disagree, switch to the common form."""
        layouts = [layout.resolve_defaults(schema, self.options) for schema in self.schemas]
        different_layouts = [other for other in layouts[1:] if other != layouts[0]]
        if not different_layouts:
            return layouts[0]

        # Each of these applies the layout itself, so it takes the unmodified options.
        self.schema_collators = [Collator(layout, [schema], options) for schema in self.schemas]
        common_form = layouts[0].get_common_form(self.schemas[0])
        if not common_form:
            raise OptionError(
                f"The sources cannot be read together: one gives {layouts[0]}, and another "
                f"{different_layouts[0]}. Give them the same fields, with Source(url, fields=...)."
            )
        common_layout, common_schema = common_form
        self.schemas = [common_schema]
        return common_layout

    def _build_templates(self, schema: Schema) -> Mapping[str, Template]:
        if not self.layout:
            return {field.name: Template.of(schema, field.name) for field in schema.token_fields}
        templates = self.layout.templates(schema)
        if not templates:
            raise OptionError(f"Batches need a sequence, and the data holds {schema.describe()}.")
        for template in templates.values():
            # A float array cannot be concatenated with ids.
            is_single_part = len(template.fields) == 1 and not template.term.added_count
            allowed_kinds = ("tokens", "array") if is_single_part else ("tokens",)
            for name in template.fields:
                get_sequence_field(schema, name, allowed_kinds)
        return templates

    def _build_length_function(
        self, schema: Schema, templates: Mapping[str, Template]
    ) -> LengthFunction:
        options = self.options
        terms = tuple(template.term for template in templates.values())
        for term in terms:
            max_length = combine_limits(term.max_length, options.max_length)
            if max_length <= term.added_count:
                raise OptionError(
                    f"max_length={max_length} leaves no room beside {term.added_count} special "
                    "token(s). Raise it."
                )

        # The filters are chained with `partial`, because workers receive them pickled.
        length_filter = None
        if self.layout:
            length_filter = self.layout.make_length_filter(schema, options)
        # These rows may exceed max_length even after truncation.
        partly_fixed = [
            template
            for template in templates.values()
            if len(template.truncatable_fields) < len(template.fields)
        ]
        truncates_rows = options.too_long == "truncate" and options.rows_per_sample == 1
        if options.max_length and partly_fixed and truncates_rows:
            length_filter = partial(_check_fit, length_filter, partly_fixed, options.max_length)
        # A sample over a template's own limit is dropped, so no row is ever truncated to it.
        if options.too_long == "drop" and any(term.max_length for term in terms):
            length_filter = partial(_accept_untruncated, length_filter, terms)
            terms = tuple(term._replace(max_length=None) for term in terms)
        return LengthFunction(terms, length_filter)


def count_truncated_tokens(
    terms: Sequence[LengthTerm], max_length: int | None, lengths: Lengths
) -> Array:
    """Return, by sample, the maximum that a row exceeds its term's limit or `max_length` by."""
    excess_counts = []
    for term in terms:
        full_lengths = term._replace(max_length=None)(lengths)
        excess_counts.append(full_lengths - combine_limits(term.max_length, max_length))
    return np.asarray(np.max(excess_counts, 0).clip(0))


def find_truncated_samples(
    terms: Sequence[LengthTerm], max_length: int | None, lengths: Lengths
) -> Array:
    """Return which samples have a row that exceeds its term's limit or `max_length`."""
    return count_truncated_tokens(terms, max_length, lengths) > 0


def _accept_untruncated(
    length_filter: LengthFilter | None, terms: Sequence[LengthTerm], lengths: Lengths
) -> Array:
    """Return which samples pass `length_filter` and are within the limit of every term."""
    is_accepted = ~find_truncated_samples(terms, None, lengths)
    if length_filter:
        return is_accepted & length_filter(lengths)
    return is_accepted


def _check_fit(
    length_filter: LengthFilter | None,
    templates: Sequence[Template],
    max_length: int,
    lengths: Lengths,
) -> Array:
    """Return which samples pass `length_filter`, or raise if one of those cannot be made to fit."""
    if length_filter:
        is_accepted = length_filter(lengths)
    else:
        is_accepted = np.ones(len(lengths[templates[0].fields[0]]), bool)
    # A sample that is dropped anyway need not fit.
    for template in templates:
        if (is_accepted & ~template.can_fit(lengths, max_length)).any():
            raise OptionError(
                f"Some samples do not fit max_length={max_length} however much of "
                f"{' and '.join(template.truncatable_fields)} is truncated. Raise max_length, "
                'truncate the other text too, or pass too_long="drop".'
            )
    return is_accepted
