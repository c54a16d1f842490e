"""Resolving locations, lists and `Source` values to views of the datasets that they name."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from shardstream.condition import Condition
from shardstream.errors import OptionError, format_option
from shardstream.format.schema import Field
from shardstream.ragged import Array, compute_offsets
from shardstream.read.documents import attach_context
from shardstream.read.fields import StoredTokenizers, add_tags, rename_fields, replace_prefixes
from shardstream.read.groups import mark_held_out_groups
from shardstream.read.histograms import make_scan_key
from shardstream.read.holdout import Member, select_part
from shardstream.read.lengths import read_length_columns
from shardstream.read.order_policy import OrderPolicy
from shardstream.sources.classes import check_same_classes, renumber_classes
from shardstream.sources.mask import BitMask
from shardstream.sources.mix import Mix
from shardstream.sources.source import Source
from shardstream.sources.view import View
from shardstream.storage.patterns import normalize_url


def _iterate_parts(source: Any) -> Iterator[Any]:
    """Yield the `Source` values of a list, and the runs of plain locations between them."""
    items: Sequence[Any] = [source]
    if isinstance(source, list | tuple):
        items = source
    if any(isinstance(item, Mix) for item in items):
        raise OptionError("A list or a Source cannot hold a Mix. Put the Mix in another Mix.")
    if not any(isinstance(item, Source) for item in items):
        yield source
        return
    for is_plain, run in groupby(items, lambda item: not isinstance(item, Source)):
        if is_plain:
            yield list(run)
        else:
            yield from run


def iterate_locations(source: Any) -> Iterator[Any]:
    """Yield the locations of `source`, in the order in which `resolve_members` consumes them."""
    for part in _iterate_parts(source):
        if isinstance(part, Source):
            yield from iterate_locations(part.location)
        else:
            yield part


def resolve_members(
    source: Any,
    datasets: Iterator[list[View]],
    tokenizers: StoredTokenizers,
    policy: OrderPolicy,
) -> list[Member]:
    """Return a member for each dataset that `source` names, with its options applied.

    `datasets` yields the opened views of each location of `iterate_locations(source)`.
    """
    members: list[Member] = []
    for part in _iterate_parts(source):
        if not isinstance(part, Source):
            members += map(Member, next(datasets))
            continue
        inner_members = resolve_members(part.location, datasets, tokenizers, policy)
        # Selection comes first, so `where` uses the field names from before this renaming.
        for member in _select_samples(inner_members, part, policy):
            if part.context:
                member = attach_context(member, part.context)
            members.append(member._replace(view=_map_fields(member.view, part, tokenizers)))
    if len(members) > 1:
        _check_no_duplicates([member.view for member in members])
    return members


def _map_fields(view: View, source: Source, tokenizers: StoredTokenizers) -> View:
    if source.fields:
        view = rename_fields(view, source.fields, tokenizers)
    if source.prefixes:
        view = replace_prefixes(view, source.prefixes, tokenizers)
    if source.tags:
        view = add_tags(view, source.tags, tokenizers)
    for name, classes in source.classes_by_field.items():
        view = renumber_classes(view, name, classes)
    return view


def get_location(view: View) -> tuple[str, str]:
    """Return the directory and the first shard file of `view`, which identify where it is."""
    return normalize_url(view.directory.name), view.stored.shards[0].file


def _check_no_duplicates(views: Sequence[View]) -> None:
    counts: Counter[tuple[Any, ...]] = Counter()
    for view in views:
        # The block hashes reflect the selection, so different subsets of one dataset are allowed.
        block_hashes = view.blocks["hash"].tobytes()
        counts[*get_location(view), view.schema, *view.stored_names.values(), block_hashes] += 1
    for (name, *_), count in counts.items():
        if count > 1:
            raise OptionError(
                f"{name} is named twice in the same way, so its samples would repeat. Name it "
                "once. To use data more often, give it a weight in a Mix."
            )


def _select_samples(members: list[Member], source: Source, policy: OrderPolicy) -> list[Member]:
    """Return `members` with the `indices`, `where` and split of `source` applied."""
    if source.where is None and source.indices is None and not source._split:
        return members
    views = [member.view for member in members]
    masks = [view.selection for view in views]
    if source.indices is not None:
        index_masks = _convert_indices_to_masks(source.indices, [mask.size for mask in masks])
        masks = list(map(BitMask.intersect, masks, index_masks))
    if source.where is not None:
        condition = Condition(source.where, policy.compares_exactly)
        _check_condition(views, condition, policy)
        for index, view in enumerate(views):
            key = make_scan_key(view, "where", source.where, policy.compares_exactly)
            evaluate = partial(_evaluate_condition, view, condition)
            matches = BitMask.load_or_compute(masks[index].size, key, evaluate)
            masks[index] = masks[index].intersect(matches)
    if not any(mask.count() for mask in masks):
        raise OptionError(
            f"{source!r:.200} takes none of the {sum(mask.size for mask in masks):,} samples. "
            "Check where and indices."
        )
    if not source._split:
        return [
            member._replace(view=member.view.select(mask))
            for member, mask in zip(members, masks, strict=True)
        ]
    if source._split.by:
        held_out_masks = mark_held_out_groups(source._split, members, masks)
    else:
        held_out_masks = policy.mark_held_out(source._split, members, masks)
    return [
        select_part(member, source._split, mask, is_held_out)
        for member, mask, is_held_out in zip(members, masks, held_out_masks, strict=True)
    ]


def _convert_indices_to_masks(indices: Array, sizes: Sequence[int]) -> list[BitMask]:
    """Return a mask for each of `sizes`. `indices` spans all of them."""
    ranges = list(pairwise(compute_offsets(sizes).tolist()))
    sample_count = sum(sizes)
    if indices.dtype.kind == "b":
        if len(indices) != sample_count:
            raise OptionError(
                f"indices is a mask of {len(indices):,}, for {sample_count:,} samples."
            )
        return [BitMask.from_array(indices[start:stop]) for start, stop in ranges]
    for index in (indices.min(), indices.max()):
        if not 0 <= index < sample_count:
            raise OptionError(
                f"indices holds {index:,}, and samples go from 0 to {sample_count - 1:,}."
            )
    indices = np.sort(indices).astype(np.int64, copy=False)
    if (indices[1:] == indices[:-1]).any():
        raise OptionError(
            "indices names a sample twice. Name it once. To use samples more often, give them a "
            "weight in a Mix."
        )
    parts = np.split(indices, indices.searchsorted([stop for _, stop in ranges[:-1]]))
    return [
        BitMask.from_indices(stop - start, part - start)
        for (start, stop), part in zip(ranges, parts, strict=True)
    ]


def _evaluate_condition(view: View, condition: Condition) -> BitMask:
    """Return the mask of the stored samples that satisfy `condition`."""
    return BitMask.from_chunks(view.stored.sample_count, _iter_shard_matches(view, condition))


def _iter_shard_matches(view: View, condition: Condition) -> Iterator[Array]:
    fields = [field for field in view.schema.fields if field.name in condition.types]
    shard_scalars = view.read_scalars(list(condition.types))
    for columns in read_length_columns(view, condition):
        if condition.types:
            columns |= next(shard_scalars)
        for field in fields:
            if field.labels and condition.types[field.name] == "string":
                # The condition compares class names. An id out of range maps to the empty name.
                ids = columns[field.name].astype(np.int64).clip(-1, len(field.labels))
                columns[field.name] = np.array([*field.labels, ""], object)[ids]
        yield condition(columns)


def _check_condition(views: Sequence[View], condition: Condition, policy: OrderPolicy) -> None:
    """Raise unless every view has the fields, and some view the classes, of `condition`."""
    where = f"where={condition.text!r}"
    fields: dict[str, list[Field]] = {name: [] for name in condition.types}
    for view in views:
        for name in fields:
            field = view.schema.get(name)
            if not field or field.is_list or field in view.schema.sequence_fields:
                option = format_option(
                    f"fields={{{name!r}: COLUMN}}", flag=f"--field {name}=COLUMN"
                )
                raise OptionError(
                    f"{where} needs the number or string {name!r}, and {view.directory.name} holds "
                    f"{view.schema.describe()}. Name one of those, or write the dataset with "
                    f"{option}."
                )
            fields[name].append(field)
        if policy.checks_class_conditions:
            condition.check_classes({name: fields[name][-1].labels for name in fields})
    for name, value_type in condition.types.items():
        if value_type != "string":
            # The condition compares class ids, which must mean the same in all views.
            if policy.checks_class_conditions:
                check_same_classes(views, name)
        elif all(field.labels for field in fields[name]):
            # One dataset of a list may lack a class that the others have.
            classes = dict.fromkeys(label for field in fields[name] for label in field.labels)
            unknown_classes = sorted(condition.strings[name] - classes.keys())
            if unknown_classes:
                raise OptionError(
                    f"{where} names {unknown_classes[0]!r}, and the classes are "
                    f"{list(classes)!r:.300}."
                )
