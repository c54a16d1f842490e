"""`Source.split(by=...)`: holds out whole groups of samples that share the value of a field.

A group is identified by a hash of that value. Its side of the split therefore depends on no
sample's index, and is the same in every dataset of a list.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash

from shardstream.errors import OptionError
from shardstream.format.block import Column
from shardstream.format.schema import Field
from shardstream.plan.rng import hash_integers
from shardstream.plan.split import Candidates, find_candidate_ends, make_split_key
from shardstream.ragged import Array
from shardstream.read.holdout import Member, list_write_ends, load_held_out_masks
from shardstream.sources.mask import BitMask
from shardstream.sources.source import Split
from shardstream.sources.view import View
from shardstream.storage.counts import is_large


class _ShardHashes(NamedTuple):
    """The groups of a shard's selected samples."""

    start: int  # the index of the shard's first sample
    is_selected: Array
    hashes: Array


def mark_held_out_groups(
    split: Split, members: Sequence[Member], masks: Sequence[BitMask]
) -> list[BitMask]:
    """Return each member's mask of the samples that `split` holds out, among those of `masks`."""
    fields = _find_group_fields(split, [member.view for member in members])
    # With the key of the split before it, a nested split would choose the same groups again.
    depth = max(sum(bool(earlier.by) for earlier in member.splits) for member in members)
    key = make_split_key(split.seed, depth)

    def get_inputs() -> object:
        views = [member.view for member in members]
        contents = [(view.describe_contents(), list_write_ends(view)) for view in views]
        return split.size, split.by, int(key), contents

    return load_held_out_masks(
        masks, partial(_choose_held_out, split, members, masks, fields, key), get_inputs
    )


def _choose_held_out(
    split: Split,
    members: Sequence[Member],
    masks: Sequence[BitMask],
    fields: Sequence[Field],
    key: np.uint64,
) -> list[BitMask]:
    def iter_shards(index: int) -> Iterator[_ShardHashes]:
        for shard in _iter_shard_hashes(members[index].view, fields[index], masks[index]):
            yield shard._replace(hashes=hash_integers(shard.hashes, key))

    # A count takes two passes. The hashes of large data are computed twice, to bound the memory.
    read_shards: Callable[[int], Iterable[_ShardHashes]] = iter_shards
    if not is_large(sum(mask.size for mask in masks)):
        read_shards = cache(lambda index: list(iter_shards(index)))

    sample_count = sum(mask.count() for mask in masks)
    chosen_hashes = np.zeros(0, np.uint64)
    if not isinstance(split.size, Fraction) and split.size < sample_count:
        chosen_hashes = _choose_groups(split.size, members, masks, read_shards)

    def mark_shard(shard: _ShardHashes) -> Array:
        is_held_out = np.zeros_like(shard.is_selected)
        if isinstance(split.size, Fraction):
            is_held_out[shard.is_selected] = shard.hashes < np.uint64(int(split.size * 2**64))
        else:
            is_held_out[shard.is_selected] = np.isin(shard.hashes, chosen_hashes)
        return is_held_out

    held_out_masks = [
        BitMask.from_chunks(mask.size, map(mark_shard, read_shards(index)))
        for index, mask in enumerate(masks)
    ]
    if not 0 < sum(mask.count() for mask in held_out_masks) < sample_count:
        shards = (shard for index in range(len(masks)) for shard in read_shards(index))
        group_count = len(np.unique(np.concatenate([np.unique(shard.hashes) for shard in shards])))
        raise OptionError(
            f"{split.describe()} of {sample_count:,} samples in {group_count:,} group(s) leaves "
            "one part empty. Give another size or seed, or a field with more distinct values."
        )
    return held_out_masks


def _find_group_fields(split: Split, views: Sequence[View]) -> list[Field]:
    """Return the field `split.by` of each view. Raise unless their values are comparable."""
    fields = []
    for view in views:
        field = view.schema.get(split.by)
        if not field or field.kind == "array":
            raise OptionError(
                f"{split.describe()} needs {split.by!r} as a number, a string or tokens, and "
                f"{view.directory.name} holds {view.schema.describe()}."
            )
        fields.append(field)
    value_types = {_describe_value_type(field) for field in fields}
    if len(value_types) > 1:
        raise OptionError(
            f"{split.describe()} cannot compare {split.by!r} between the datasets, which store it "
            f"as {' and '.join(sorted(value_types))}. Split each dataset separately."
        )
    return fields


def _describe_value_type(field: Field) -> str:
    if field.kind == "tokens":
        return "tokens"
    if field.kind == "string" or field.labels:
        return "strings"
    return "numbers"


def _choose_groups(
    count: int,
    members: Sequence[Member],
    masks: Sequence[BitMask],
    read_shards: Callable[[int], Iterable[_ShardHashes]],
) -> Array:
    """Return the lowest hashes whose groups have at least `count` samples that no append added."""
    candidates = [
        Candidates(mask, list_write_ends(member.view), 0)
        for member, mask in zip(members, masks, strict=True)
    ]
    lowest = np.zeros(0, np.uint64)
    for index, end in enumerate(find_candidate_ends(candidates, count)):
        for shard in read_shards(index):
            # A write ends where a shard does.
            if shard.start >= end:
                break
            lowest = np.concatenate([lowest, shard.hashes])
            if len(lowest) > count:
                lowest = np.partition(lowest, count - 1)[:count]
    return np.unique(lowest)


def hash_values(view: View, field: Field, mask: Array) -> Array:
    """Return 64 bits for the value of `field` in each stored sample that `mask` selects."""
    shards = _iter_shard_hashes(view, field, BitMask.from_array(mask))
    return np.concatenate([shard.hashes for shard in shards])


def _iter_shard_hashes(view: View, field: Field, mask: BitMask) -> Iterator[_ShardHashes]:
    selected = view
    if field.has_lengths:
        selected = view.select(mask).project([field.name])
    shard_columns = view.read_scalars([field.name])
    # Datasets may number their classes differently, so the name is hashed.
    name_hashes = np.array(
        [xxhash.xxh3_64_intdigest(name.encode()) for name in field.labels], np.uint64
    )
    for first, stop in pairwise(view.stored.first_blocks.tolist()):
        start, end = view.stored.first_samples[[first, stop]].tolist()
        is_selected = mask.get_range(start, end)
        if field.has_lengths:
            block_indices = first + np.flatnonzero(selected.blocks["samples"][first:stop])
            blocks = selected.read_blocks(block_indices)
            parts = [_hash_rows(field, block[field.name]) for block in blocks]
            # The empty array covers a shard without selected samples.
            hashes = np.concatenate([np.zeros(0, np.uint64), *parts])
        elif field.labels:
            hashes = name_hashes[next(shard_columns)[field.name]][is_selected]
        else:
            hashes = _convert_numbers_to_bits(next(shard_columns)[field.name])[is_selected]
        yield _ShardHashes(start, is_selected, hashes)


def _hash_rows(field: Field, column: Column) -> Array:
    values = column.values
    if field.kind == "tokens":
        # Each block stores its ids in the narrowest dtype.
        values = values.astype("<i8")
    data = values.tobytes()
    byte_bounds = (column.bounds * values.itemsize).tolist()
    rows = (data[start:stop] for start, stop in pairwise(byte_bounds))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(column))


def _convert_numbers_to_bits(values: Array) -> Array:
    """Return 64 bits that are equal for equal numbers of any dtype. All NaNs are one group."""
    if values.dtype.kind != "f":
        return values.astype(np.int64).view(np.uint64)
    floats = values.astype(np.float64)
    floats[np.isnan(floats)] = np.nan
    is_integer = (floats == np.floor(floats)) & (np.abs(floats) < 2.0**63)
    bits = floats.view(np.int64).copy()
    bits[is_integer] = floats[is_integer]
    return bits.view(np.uint64)
