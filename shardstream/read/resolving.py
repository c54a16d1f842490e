"""Resolving a reader's arguments to the block sources that it concatenates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from shardstream.augment.base import Augment
from shardstream.augment.function import resolve_augments
from shardstream.batch.layout import Layout
from shardstream.errors import OptionError
from shardstream.format.schema import LABEL
from shardstream.layouts.bi_encoder import BiEncoder
from shardstream.plan.options import BatchingConfig
from shardstream.read.candidates import select_candidates
from shardstream.read.context_layouts import check_supports_context, create_context_view
from shardstream.read.fields import StoredTokenizers, rename_fields
from shardstream.read.holdout import Member
from shardstream.read.order_policy import OrderPolicy
from shardstream.read.splitting import SplitView
from shardstream.read.views import iterate_locations, resolve_members
from shardstream.sources.mix import Mix
from shardstream.sources.view import MemberSource, View
from shardstream.storage.cache import Cache
from shardstream.storage.directory import Location
from shardstream.storage.locations import open_datasets
from shardstream.storage.retries import Retries


@dataclass(frozen=True, eq=False, kw_only=True)
class ReaderInputs:
    """A reader's arguments, with their datasets opened. They determine all that the reader does.

    Attributes:
        sources: The sources of `mix` by name, or else the one source under the empty name.
        datasets: For each location that `sources` names, a view of each of its datasets.
        augments: Each source's augmentation.
    """

    mix: Mix | None
    sources: Mapping[str, Any]
    datasets: Sequence[list[View]]
    tokenizers: StoredTokenizers
    layout: Layout | None
    options: BatchingConfig
    augments: Sequence[Augment | None]
    policy: OrderPolicy

    @classmethod
    def open(
        cls,
        source: Any,
        layout: Layout | None,
        options: BatchingConfig,
        *,
        augment: Any = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: Cache | Location | None = None,
        retries: Retries | None = None,
    ) -> Self:
        """Read the manifest and the index of each dataset. The arguments are `ShardDataset`'s."""
        mix = None
        sources = {"": source}
        source_names: tuple[str, ...] = ()
        if isinstance(source, Mix):
            mix = source
            if len(mix.phases) > 1 and not options.shuffle:
                raise OptionError(
                    "shuffle=False makes every epoch the same. Leave out the schedule."
                )
            sources = dict(mix.iter_leaves())
            source_names = tuple(sources)
            options = replace(options, one_source_per_batch=bool(mix.one_source_per_batch))
        augments = resolve_augments(augment, source_names)
        locations = [location for leaf in sources.values() for location in iterate_locations(leaf)]
        # One call opens the datasets of all sources, so that all see the same snapshot.
        datasets = []
        for stored_datasets in open_datasets(locations, storage_options, cache, retries):
            datasets.append([View.from_shards(shards) for shards in stored_datasets])
        return cls(
            mix=mix,
            sources=sources,
            datasets=datasets,
            tokenizers=StoredTokenizers([view for views in datasets for view in views]),
            layout=layout,
            options=options,
            augments=augments,
            policy=OrderPolicy(),
        )


class UndesirableCounts(NamedTuple):
    """The samples that are dropped because KTO's `label` marks them as undesirable."""

    by_source: tuple[int, ...] = ()
    # Whether some dataset has KTO's labels, and none has classes in that field.
    has_only_kto_labels: bool = False

    @property
    def total(self) -> int:
        return sum(self.by_source)


@dataclass(frozen=True, eq=False, kw_only=True)
class ResolvedSources:
    """The sources after all selecting, renaming and splitting.

    Attributes:
        members: The members of each source.
        layout: The layout of those members, which splitting and context change.
        tags: By member and field, the ids of the tag.
        error_message: Why no new epoch may read these sources, if that is so.
    """

    members: Sequence[Sequence[MemberSource]]
    layout: Layout | None
    tags: Sequence[Mapping[str, tuple[int, ...]]]
    undesirable: UndesirableCounts
    error_message: str | None


def resolve_sources(inputs: ReaderInputs) -> ResolvedSources:
    """Apply each `Source`, and then what the augmentations, the layout and `too_long` require."""
    # Each source consumes the views of its locations, in order.
    datasets = iter(inputs.datasets)
    members_by_name = {
        name: resolve_members(source, datasets, inputs.tokenizers, inputs.policy)
        for name, source in inputs.sources.items()
    }
    # `DatasetReader.check_sources` raises this later, so that an older state can finish.
    error_message = inputs.policy.find_error(members_by_name, inputs.tokenizers, inputs.layout)

    sources = []
    for members, augment in zip(members_by_name.values(), inputs.augments, strict=True):
        sources.append(
            [_copy_fields(member.view, augment, inputs.tokenizers) for member in members]
        )
    tags = [_get_tags(view) for views in sources for view in views]

    layout = inputs.layout
    undesirable = UndesirableCounts()
    if layout and inputs.options.rules.drops_undesirable:
        sources, undesirable = _drop_undesirable(sources, layout)

    final_sources: Sequence[Sequence[MemberSource]] = sources
    source_members = list(members_by_name.values())
    if any(member.documents for members in source_members for member in members):
        final_sources, layout = _add_context(source_members, sources, inputs)
    elif inputs.options.too_long == "split":
        split_sources = _split_long_samples(sources, inputs)
        final_sources = split_sources
        layout = split_sources[0][0].layout
    elif isinstance(layout, BiEncoder) and inputs.options.yields_batches:
        final_sources, layout = select_candidates(
            sources, layout, inputs.options.one_source_per_batch
        )
    return ResolvedSources(
        members=final_sources,
        layout=layout,
        tags=tags,
        undesirable=undesirable,
        error_message=error_message,
    )


def _copy_fields(view: View, augment: Augment | None, tokenizers: StoredTokenizers) -> View:
    """Add the fields that `augment` generates from copies of stored ones."""
    if not augment:
        return view
    copied_fields = augment.get_copied_fields(view.schema)
    if not copied_fields:
        return view
    return rename_fields(view, copied_fields, tokenizers)


def _get_tags(view: View) -> dict[str, tuple[int, ...]]:
    return {field.name: field.tag for field in view.schema.fields if field.tag}


def _drop_undesirable(
    sources: Sequence[Sequence[View]], layout: Layout
) -> tuple[list[list[View]], UndesirableCounts]:
    """Return each source's views without the samples that the layout must not learn."""
    filtered_sources = []
    counts = []
    has_kto_labels = False
    has_classes = False
    for views in sources:
        filtered_views = []
        for view in views:
            name = layout.get_desirability_field(view.schema)
            if not name:
                has_classes |= bool(view.schema.get(LABEL))
                filtered_views.append(view)
                continue
            labels = np.concatenate([columns[name] for columns in view.read_scalars([name])])
            # KTO's labels are boolean, so any other value shows that these are classes or scores.
            if not np.isin(labels, (0, 1)).all():
                has_classes = True
                filtered_views.append(view)
                continue
            has_kto_labels = True
            # A selection changes the data's fingerprint, so make none that drops nothing.
            if labels[view.get_selection()].all():
                filtered_views.append(view)
            else:
                filtered_views.append(view.select(labels == 1))
        kept_count = _count_samples(filtered_views)
        dropped_count = _count_samples(views) - kept_count
        if dropped_count and not kept_count:
            raise OptionError(
                f"All {dropped_count:,} samples of {views[0].directory.name} have label=0, "
                "which marks an undesirable answer in KTO's format. To learn them, pass "
                "layout=Causal(drop_undesirable=False)."
            )
        filtered_sources.append(filtered_views)
        counts.append(dropped_count)
    return filtered_sources, UndesirableCounts(tuple(counts), has_kto_labels and not has_classes)


def _count_samples(views: Sequence[View]) -> int:
    return sum(int(view.blocks["samples"].sum()) for view in views)


def _add_context(
    source_members: Sequence[Sequence[Member]],
    sources: Sequence[Sequence[View]],
    inputs: ReaderInputs,
) -> tuple[list[list[MemberSource]], Layout]:
    """Return each source's views with the context of their members, and the layout of all."""
    layout = check_supports_context(inputs.layout, inputs.options)
    context_sources = []
    context_layouts = []
    for members, views, augment in zip(source_members, sources, inputs.augments, strict=True):
        context_views: list[MemberSource] = []
        for member, view in zip(members, views, strict=True):
            context_view, context_layout = create_context_view(
                member, view, layout, inputs.options, inputs.tokenizers, augment
            )
            context_views.append(context_view)
            context_layouts.append(context_layout)
        context_sources.append(context_views)
    for context_layout in context_layouts:
        if context_layout != context_layouts[0]:
            raise OptionError(
                f"The sources cannot be read together: one gives {context_layouts[0]}, and another "
                f"{context_layout}. Give them the same fields, with Source(url, fields=...)."
            )
    return context_sources, context_layouts[0]


def _split_long_samples(
    sources: Sequence[Sequence[View]], inputs: ReaderInputs
) -> list[list[SplitView]]:
    if not inputs.layout:
        raise OptionError('too_long="split" needs the layout "causal" or "packed".')
    split_sources = [
        [SplitView.from_view(view, inputs.layout, inputs.options) for view in views]
        for views in sources
    ]
    for index, augment in enumerate(inputs.augments):
        if not augment:
            continue
        if not augment.supports_pieces:
            raise OptionError(
                f'{type(augment).__name__} does not go with too_long="split", whose pieces '
                'have fixed lengths. Pass too_long="truncate", or split the texts when writing.'
            )
        views = split_sources[index]
        split_sources[index] = [inputs.policy.prepare_augmented_split(view) for view in views]
    return split_sources
