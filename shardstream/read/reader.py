"""`DatasetReader`: a source that has been opened with a layout and options. It needs no torch."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Protocol, runtime_checkable

import numpy as np

from shardstream.augment.base import Augment
from shardstream.batch.collator import Collator
from shardstream.errors import OptionError
from shardstream.format.schema import LABEL, Schema
from shardstream.plan.cursor import Topology
from shardstream.plan.epoch import LengthStats
from shardstream.plan.options import BatchingConfig
from shardstream.ragged import Array, ceil_div, downcast_unsigned
from shardstream.read.augmenting import Augmenter, BoundAugment
from shardstream.read.costs import SampleCosts
from shardstream.read.counts import EpochPlanners, SampleCounts
from shardstream.read.description import StateDescription
from shardstream.read.fields import remove_fields, unify_tokenizer_keys
from shardstream.read.resolving import ReaderInputs, ResolvedSources, resolve_sources
from shardstream.sources.classes import check_same_classes
from shardstream.sources.concat import (
    ConcatSource,
    check_same_fields,
    check_same_tokenizers,
    keep_common_fields,
)
from shardstream.sources.view import MemberSource


class DatasetReader:
    """The opened data, with everything that planning an epoch and loading its windows need.

    Args:
        inputs: The opened datasets, the layout and the options.
        resolved: The block sources to read, by default `resolve_sources(inputs)`.

    Attributes:
        data: The blocks of all sources.
        planners: The planner of each epoch.
        counts: The numbers of dropped and truncated samples.
        description: What a saved state records about the data and the options.
        stats: The samples that the options keep, by block and by cost.
        earlier_readers: The readers that `read/legacy_orders.py` has made for saved states.
    """

    def __init__(self, inputs: ReaderInputs, resolved: ResolvedSources | None = None) -> None:
        self.inputs = inputs
        self.resolved = resolved or resolve_sources(inputs)
        self.costs = _concatenate_sources(inputs, self.resolved)
        self.data = self.costs.data
        self.collator = self.costs.collator
        histograms = self.costs.read_histograms()
        blocks = inputs.policy.estimate_block_sizes(self.costs, histograms)
        self.stats = LengthStats(blocks, histograms, self.options, self.collator.min_cost)
        self.augmenter = self._create_augmenter()
        self.planners = EpochPlanners(
            self.costs, self.stats, self.augmenter, inputs.mix, inputs.policy
        )
        self.collator = self.collator.with_options(self.planners.derive_options())
        self.counts = SampleCounts(
            self.costs, self.stats, self.augmenter, self.planners, self.resolved.undesirable.total
        )
        self.description = StateDescription(
            self.costs, self.planners, inputs.mix, self.resolved.tags, inputs.policy
        )
        self.earlier_readers: dict[Hashable, DatasetReader] = {}

    @property
    def options(self) -> BatchingConfig:
        """The options, with those that the layout sets."""
        return self.collator.options

    @property
    def source_names(self) -> tuple[str, ...]:
        """The names of a mix's sources. There are none without a mix."""
        if not self.inputs.mix:
            return ()
        return tuple(self.inputs.sources)

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes of the layout's label field."""
        field = self.data.schema.get(getattr(self.collator.layout, "label", None) or LABEL)
        if not field:
            return ()
        return field.labels

    def check_sources(self) -> None:
        """Raise if a source reads samples that another holds out, or misplaces a prefix or a tag.

        Opening does not raise for these, so that an older state can still finish its epoch.
        """
        if self.resolved.error_message:
            raise OptionError(self.resolved.error_message)

    def get_topology(self, rank_count: int, lane_count: int, step_multiple: int) -> Topology:
        """Return the topology that determines the order, which `global_batches` overrides."""
        global_batches = self.options.global_batches
        if not global_batches:
            return Topology(rank_count, lane_count, step_multiple)
        if step_multiple > 1:
            raise OptionError(
                "global_batches sets the steps of an update. Leave out step_multiple."
            )
        # The order then does not depend on the number of workers.
        return Topology(rank_count, 1, ceil_div(global_batches, rank_count))

    def extract_source(self, index: int) -> DatasetReader | None:
        """Return a reader of one source of a mix, or None if all its samples are dropped."""
        first_block, stop_block = self.data.source_bounds[index : index + 2]
        if not self.stats.block_samples[first_block:stop_block].any():
            return None
        inputs = replace(
            self.inputs,
            mix=None,
            augments=[self.inputs.augments[index]],
            options=replace(self.inputs.options, one_source_per_batch=False),
        )
        member_indices = np.flatnonzero(self.data.member_sources == index)
        members = [self.data.members[member_index] for member_index in member_indices]
        undesirable = self.resolved.undesirable
        undesirable = undesirable._replace(by_source=undesirable.by_source[index : index + 1])
        resolved = replace(self.resolved, members=[members], undesirable=undesirable)
        return DatasetReader(inputs, resolved)

    def _create_augmenter(self) -> Augmenter | None:
        augments = _list_member_augments(self.inputs, self.resolved)
        if not (any(augments) or self.costs.draws_texts):
            return None
        if self.options.concatenates:
            raise OptionError(
                'pack="concatenate" counts its rows from the stored lengths, which augment can '
                'change. Pass pack=True with too_long="split", or omit augment.'
            )
        # Members share the objects that are slow to build, such as a subword sampler.
        shared_state: dict[tuple[Any, ...], Any] = {}
        # An augmentation that sizes its output must respect the stricter limit.
        limits = (self.options.max_length, getattr(self.resolved.layout, "max_source_length", None))
        max_length = min(filter(None, limits), default=None)
        bound_augments: list[BoundAugment | None] = []
        members = zip(self.data.members, augments, self.costs.variants, strict=True)
        for member, augment, variant in members:
            if not augment:
                bound_augments.append(None)
                continue
            bind = partial(
                augment.bind,
                load_tokenizer=self.inputs.tokenizers.load_for_field,
                cache=shared_state,
                max_length=max_length,
            )
            function, fallback = self.inputs.policy.bind_augment(
                bind, augment.fallback, member, self.collator.get_field_names(variant)
            )
            truncated_input = augment.get_truncated_input(member.schema, max_length)
            bound_augments.append(BoundAugment(function, fallback, truncated_input))
        growth = max((augment.growth for augment in augments if augment), default=0.0)
        if self.costs.draws_texts:
            # The trial reads only a few blocks, and the draws of others may be no shorter than
            # planned. A window that exceeds its quota has no stored form to fall back on.
            growth = max(growth, 1.0)
        return Augmenter(self.costs, bound_augments, self.stats, growth)


@runtime_checkable
class _IndexedDataset(Protocol):
    _reader: DatasetReader


def get_dataset_reader(dataset: _IndexedDataset) -> DatasetReader:
    """Return the reader of a `ShardDataset` or a `RandomAccessDataset`.

    Those classes have only documented public names, so other packages call this function.
    """
    return dataset._reader


def find_dataset_reader(value: object) -> DatasetReader | None:
    """Like `get_dataset_reader`, but return None for any other value. It imports no torch."""
    # Other classes, such as `Loader`, have an attribute of that name too.
    if isinstance(value, _IndexedDataset) and isinstance(value._reader, DatasetReader):
        return value._reader
    return None


def _concatenate_sources(inputs: ReaderInputs, resolved: ResolvedSources) -> SampleCosts:
    """Check that the members fit one layout, and project each onto the fields that it reads."""
    members = [member for source in resolved.members for member in source]
    members = unify_tokenizer_keys(members, inputs.tokenizers)
    # A field that was added to only some of the datasets must not keep them from being read.
    common_names = set.intersection(*(set(member.stored_names) for member in members))
    for index, member in enumerate(members):
        extra_names = {field.name for field in member.schema.fields if field.is_extra}
        members[index] = remove_fields(member, extra_names - common_names)
    # Without a layout to select fields, samples have those that all members have.
    if not inputs.options.yields_batches:
        members = keep_common_fields(members)

    augments = _list_member_augments(inputs, resolved)
    collator, variants = _create_collator(members, inputs, resolved)
    if collator.options.yields_batches and any(member.added_fields for member in members):
        # Without the added fields that it does not read, a run is as if they did not exist.
        for index, augment in enumerate(augments):
            if not (augment and augment.reads_all_fields):
                member = members[index]
                added_names = {field.name for field in member.schema.fields if field.is_added}
                read_names = collator.get_field_names(variants[index])
                members[index] = remove_fields(member, added_names.difference(read_names))
        collator, variants = _create_collator(members, inputs, resolved)

    names_by_member = [collator.get_field_names(variant) for variant in variants]
    if collator.schema_collators:
        # The layout reads different fields of each schema, so only the tokenizers must agree.
        check_same_tokenizers(members, names_by_member)
    else:
        for name in names_by_member[0]:
            check_same_classes(members, name)
        check_same_fields(members, names_by_member[0])

    if collator.options.yields_batches:
        for index, augment in enumerate(augments):
            if not (augment and augment.reads_all_fields):
                members[index] = members[index].project(names_by_member[index])
    # Regroup the flat list of members by source.
    remaining_members = iter(members)
    sources = [list(islice(remaining_members, len(source))) for source in resolved.members]
    return SampleCosts(ConcatSource(sources), collator, variants)


def _create_collator(
    members: Sequence[MemberSource], inputs: ReaderInputs, resolved: ResolvedSources
) -> tuple[Collator, Array]:
    """Return the collator, and each member's variant. Members with equal schemas share one."""
    variant_by_schema: dict[Schema, int] = {}
    for member in members:
        variant_by_schema.setdefault(member.schema, len(variant_by_schema))
    variants = downcast_unsigned(np.array([variant_by_schema[member.schema] for member in members]))
    return Collator(resolved.layout, list(variant_by_schema), inputs.options), variants


def _list_member_augments(
    inputs: ReaderInputs, resolved: ResolvedSources
) -> Sequence[Augment | None]:
    sources = zip(inputs.augments, resolved.members, strict=True)
    return [augment for augment, members in sources for _ in members]
