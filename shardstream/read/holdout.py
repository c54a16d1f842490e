"""Applying a split to views, and checking that no other view reads what it holds out.

Samples are identified by content, so a copy of a dataset, or its shards, count as that dataset.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache, partial
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from shardstream.format.manifest import MANIFEST, ShardEntry
from shardstream.format.schema import Field
from shardstream.plan.split import Candidates, choose_held_out
from shardstream.ragged import Array, compute_offsets
from shardstream.sources.context import Context
from shardstream.sources.mask import BitMask
from shardstream.sources.source import Split
from shardstream.sources.view import View
from shardstream.storage.counts import is_large, make_key
from shardstream.storage.manifest_chain import require_latest_manifest
from shardstream.storage.patterns import normalize_url
from shardstream.storage.shard_list import ShardList

# The part of a file name that all shards of one write share.
_GENERATION_PREFIX = re.compile(r"(shard-\d+-)?")


class Holdout(NamedTuple):
    """The samples that a split has removed from a view."""

    splits: tuple[Split, ...]  # the nested splits that select exactly those samples
    mask: BitMask  # over the view's stored samples


class Documents(NamedTuple):
    """A `Context`, with its `by` as the `field` of `view`, which no later renaming affects."""

    context: Context
    view: View
    field: Field


class Member(NamedTuple):
    """A view, with the splits that were applied to it from first to last."""

    view: View
    splits: tuple[Split, ...] = ()
    holdouts: tuple[Holdout, ...] = ()
    documents: Documents | None = None


class _MaskSlice(NamedTuple):
    """The items `source` of `mask`, which are copied to `destination` in another mask."""

    mask: BitMask
    source: slice
    destination: slice


def mark_held_out(
    split: Split, members: Sequence[Member], masks: Sequence[BitMask]
) -> list[BitMask]:
    """Return each member's mask of the samples that `split` holds out, among those of `masks`.

    A sample that several members select is on the same side of the split in all of them.
    """
    shard_lists = _list_dataset_shards([member.view for member in members])
    slices = [
        _slice_dataset(member.view, shards)
        for member, shards in zip(members, shard_lists, strict=True)
    ]
    # A dataset is identified by its first write, which neither a move nor an append changes.
    groups = defaultdict(list)
    for index, shards in enumerate(shard_lists):
        first_write = _group_by_write(shards)[0]
        groups[tuple(shard.hash for shard in first_write)].append(index)
    # Sorted, so that the order of the list breaks no tie.
    datasets = [groups[identity] for identity in sorted(groups)]

    candidates = []
    for indices in datasets:
        versions = {tuple(shard.hash for shard in shard_lists[index]) for index in indices}
        writes = _group_by_write(shard_lists[indices[0]])
        if len(versions) > 1:
            # These copies have had different appends, so they share only the first write.
            writes = writes[:1]
        # The union of the selections of all members that read this dataset.
        is_selected = _combine_slices(
            max(_count_samples(shard_lists[index]) for index in indices),
            [_MaskSlice(masks[index], *ranges) for index in indices for ranges in slices[index]],
        )
        write_ends = compute_offsets([_count_samples(shards) for shards in writes])[1:].tolist()
        depth = max(_count_fraction_splits(members[index]) for index in indices)
        candidates.append(Candidates(is_selected, write_ends, depth))

    chosen = load_held_out_masks(
        [dataset.is_selected for dataset in candidates],
        partial(choose_held_out, split, candidates),
        lambda: (split.size, split.seed, [dataset[1:] for dataset in candidates]),
    )
    held_out_masks = {}
    for indices, is_held_out in zip(datasets, chosen, strict=True):
        for index in indices:
            parts = [
                _MaskSlice(is_held_out, dataset_range, view_range)
                for view_range, dataset_range in slices[index]
            ]
            held_out_masks[index] = _combine_slices(masks[index].size, parts)
    return [held_out_masks[index].intersect(mask) for index, mask in enumerate(masks)]


def load_held_out_masks(
    masks: Sequence[BitMask], choose: Callable[[], list[BitMask]], get_inputs: Callable[[], object]
) -> list[BitMask]:
    """Return `choose()`, a subset of each of `masks`. Those of large data are stored.

    `get_inputs` returns all values other than `masks` that the result depends on.
    """
    if not is_large(sum(mask.size for mask in masks)):
        return choose()
    key = make_key("held out", [mask.compute_digest() for mask in masks], get_inputs())
    choose_once = cache(choose)

    def get_mask(index: int) -> BitMask:
        return choose_once()[index]

    return [
        BitMask.load_or_compute(mask.size, key and make_key(key, index), partial(get_mask, index))
        for index, mask in enumerate(masks)
    ]


def _combine_slices(size: int, parts: Sequence[_MaskSlice]) -> BitMask:
    """Return the mask of `size` that is true wherever one of `parts` is."""
    first = parts[0]
    is_identity = first.mask.size == size and first.source == first.destination == slice(0, size)
    if len(parts) == 1 and is_identity:
        return first.mask

    def get_range(start: int, stop: int) -> Array:
        result = np.zeros(stop - start, bool)
        for mask, source, destination in parts:
            low = max(start, destination.start)
            high = min(stop, destination.stop)
            if low < high:
                offset = source.start - destination.start
                result[low - start : high - start] |= mask.get_range(low + offset, high + offset)
        return result

    return BitMask.from_ranges(size, get_range)


def select_part(member: Member, split: Split, is_selected: BitMask, is_held_out: BitMask) -> Member:
    """Return `member` with only the part of the split that `split.is_held_out` names.

    `is_selected` masks the samples that are split, and `is_held_out` a subset of them.
    """
    splits = (*member.splits, split)
    if split.is_held_out:
        return member._replace(view=member.view.select(is_held_out), splits=splits)
    # The training part records what it excludes, for `find_leak`.
    holdout = Holdout((*member.splits, split._replace(is_held_out=True)), is_held_out)
    view = member.view.select(is_selected.subtract(is_held_out))
    return member._replace(view=view, splits=splits, holdouts=(*member.holdouts, holdout))


def find_leak(sources: Mapping[str, Sequence[Member]]) -> str | None:
    """Return an error message if a member reads samples that a split has removed from another.

    The held-out part of that same split may read them, since the user has asked for just those.
    `sources` has the members by their name in a mix, or under the empty name.
    """
    members = [member for source in sources.values() for member in source]
    names = [name for name, source in sources.items() for _ in source]
    reader_counts: Counter[str] = Counter()
    for member in members:
        reader_counts.update({shard.hash for shard in member.view.stored.shards})
    # Merged, so that the time is linear in the number of members that read one dataset.
    merged: dict[str, dict[tuple[Split, ...], Array]] = defaultdict(dict)
    for member in members:
        for splits, mask in member.holdouts:
            for shard, rows in _slice_shards(member.view):
                # A shard with a single reader cannot leak.
                if reader_counts[shard.hash] > 1:
                    shard_bits = np.packbits(mask.get_range(rows.start, rows.stop))
                    merged[shard.hash][splits] = merged[shard.hash].get(splits, 0) | shard_bits

    for member, name in zip(members, names, strict=True):
        leaked_counts: Counter[tuple[Split, ...]] = Counter()
        for shard, rows in _slice_shards(member.view):
            for splits, shard_bits in merged[shard.hash].items():
                # The held-out part of this split, and any subset of it, may read these samples.
                if member.splits[: len(splits)] != splits:
                    is_read = member.view.selection.get_range(rows.start, rows.stop)
                    leaked = shard_bits & np.packbits(is_read)
                    leaked_counts[splits] += int(np.bitwise_count(leaked).sum())
        if leaked_counts.total():
            [(splits, leaked_count)] = leaked_counts.most_common(1)
            subject = "A source in the list"
            if name:
                subject = f"The source {name!r}"
            return (
                f"{subject} reads {leaked_count:,} samples of {member.view.directory.name} that "
                f"another source holds out with {splits[-1].describe()}, so they would be trained "
                "on. Split the dataset once, and make every source from the training part, as in "
                "train, valid = Source(url).split(...) and Source(train, where=...)."
            )
    return None


def list_write_ends(view: View) -> list[int]:
    """Return the stored sample count of `view` after its first write, and after each append."""
    writes = _group_by_write(view.stored.shards)
    return list(compute_offsets([_count_samples(shards) for shards in writes])[1:].tolist())


def _list_dataset_shards(views: Sequence[View]) -> list[Sequence[ShardEntry]]:
    """Return all shards of each view's dataset, in write order.

    Shards that are named one by one belong to the dataset in their directory. If there is none,
    they form one, in the order of their file names.
    """
    indices_by_directory = defaultdict(list)
    for index, view in enumerate(views):
        if isinstance(view.stored, ShardList):
            indices_by_directory[normalize_url(view.directory.name)].append(index)
    shard_lists = [view.stored.shards for view in views]
    for indices in indices_by_directory.values():
        shards_by_hash = {
            shard.hash: shard for index in indices for shard in views[index].stored.shards
        }
        directory = views[indices[0]].directory
        shards: Sequence[ShardEntry] = ()
        if directory.exists(MANIFEST):
            shards = require_latest_manifest(directory).parse_manifest(directory).shards
        if shards_by_hash.keys() - {shard.hash for shard in shards}:
            shards = sorted(shards_by_hash.values(), key=lambda shard: shard.file)
        for index in indices:
            shard_lists[index] = shards
    return shard_lists


def _group_by_write(shards: Sequence[ShardEntry]) -> list[list[ShardEntry]]:
    """Return the shards of each write, which names them after its generation."""
    runs = groupby(shards, lambda shard: _GENERATION_PREFIX.findall(shard.file)[0])
    return [list(run) for _, run in runs]


def _slice_shards(view: View) -> Iterator[tuple[ShardEntry, slice]]:
    """Yield each shard with its range of the view's stored samples."""
    start = 0
    for shard in view.stored.shards:
        yield shard, slice(start, start + shard.samples)
        start += shard.samples


def _slice_dataset(view: View, shards: Sequence[ShardEntry]) -> list[tuple[slice, slice]]:
    """Return the ranges of the view's shards, in the view and in the dataset of `shards`."""
    if not isinstance(view.stored, ShardList):
        rows = slice(0, view.stored.sample_count)
        return [(rows, rows)]
    starts = compute_offsets([shard.samples for shard in shards]).tolist()
    ranges_by_hash = {
        shard.hash: slice(start, stop)
        for shard, (start, stop) in zip(shards, pairwise(starts), strict=True)
    }
    return [(rows, ranges_by_hash[shard.hash]) for shard, rows in _slice_shards(view)]


def _count_samples(shards: Sequence[ShardEntry]) -> int:
    return sum(shard.samples for shard in shards)


def _count_fraction_splits(member: Member) -> int:
    return sum(isinstance(split.size, Fraction) for split in member.splits)
