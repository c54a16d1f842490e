"""The histograms of a large dataset: from its index where possible, or else from stored counts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from shardstream.errors import OptionError
from shardstream.format.block import count_samples, get_lengths
from shardstream.format.lengths import Histograms, LengthFunction
from shardstream.ragged import Array, downcast_unsigned, split_by_total
from shardstream.sources.view import MemberSource, View
from shardstream.storage.counts import Chunk, is_large, iter_stored_chunks, make_key
from shardstream.storage.spool import concatenate_chunks
lazy import shardstream.plan.histogram_kernel as histogram_kernel

_CHUNK_BINS = 2**20
# From this size on, the kernels save more time than importing Numba takes.
_MIN_COMPILED_BINS = 2**24
# A length function is tested on at most this many combinations of lengths.
_MAX_TESTED_LENGTHS = 2**22


def read_large_histograms(
    members: Sequence[MemberSource], functions: Sequence[LengthFunction]
) -> Histograms:
    """Return each member's `read_histograms(function)`, joined, in bounded memory."""
    chunks = (
        chunk
        for member, function in zip(members, functions, strict=True)
        for chunk in _iter_member_chunks(member, function)
    )
    arrays = concatenate_chunks(chunks)
    if len(arrays["costs"]) >= _MIN_COMPILED_BINS:
        return histogram_kernel.CompiledHistograms(**arrays)
    return Histograms(**arrays)


def make_scan_key(member: MemberSource, *inputs: object) -> str | None:
    """Return the key of a scan of `member` that also depends on `inputs`, if it is to be stored."""
    if not (isinstance(member, View) and is_large(member.stored.sample_count)):
        return None
    return make_key(member.describe_contents(), inputs)


def _iter_member_chunks(member: MemberSource, function: LengthFunction) -> Iterator[Chunk]:
    if not isinstance(member, View):
        return map(_convert_to_chunk, member.iter_shard_histograms(function))
    if member.has_stored_indices:
        parts = _derive_from_index(member, function)
        if parts:
            return map(_convert_to_chunk, parts)

    def scan() -> Iterator[Chunk]:
        parts = _patch_index(member, function) or member.iter_shard_histograms(function)
        return map(_convert_to_chunk, parts)

    return iter_stored_chunks(make_scan_key(member, "histograms", function), scan)


def _convert_to_chunk(histograms: Histograms) -> Chunk:
    return {"bins": histograms.bins, "costs": histograms.costs, "counts": histograms.counts}


def _derive_from_index(view: View, function: LengthFunction) -> Iterator[Histograms] | None:
    """Return the histograms of `view` in parts, if its index determines them."""
    plain_function = LengthFunction(
        tuple(term._replace(max_length=None) for term in function.terms)
    )
    # The filter of a custom layout might use more than the lengths of a sample's rows.
    if function != plain_function and not make_key(function):
        return None
    stored = view.get_stored_histograms(plain_function)
    if not stored:
        return None
    bounds = split_by_total(stored.bins, _CHUNK_BINS).tolist()
    parts = (stored.slice_blocks(start, stop) for start, stop in pairwise(bounds))
    if function == plain_function:
        return parts
    new_costs = _tabulate_costs(view, function, plain_function, stored.max_cost)
    if new_costs is None:
        return None
    if np.array_equal(new_costs, np.arange(len(new_costs))):
        return parts
    return (replace(part, costs=new_costs.take(part.costs)) for part in parts)


def _tabulate_costs(
    view: View, function: LengthFunction, plain_function: LengthFunction, max_cost: int
) -> Array | None:
    """Return the result of `function` by that of `plain_function`, if the second determines it.

    The test covers all combinations of lengths that the index allows.
    """
    ranges = {}
    for name in {name for term in function.terms for name in term.fields}:
        summary = view.get_length_summary(name)
        ranges[name] = range(max_cost + 1)
        if summary:
            ranges[name] = range(summary.min_length, summary.max_length + 1)
    combination_count = math.prod(map(len, ranges.values()))
    if combination_count > _MAX_TESTED_LENGTHS:
        return None
    axes = (np.arange(values.start, values.stop, dtype=np.int32) for values in ranges.values())
    lengths = {name: grid.ravel() for name, grid in zip(ranges, np.meshgrid(*axes), strict=True)}
    plain_costs = plain_function(lengths, combination_count)
    try:
        costs = function(lengths, combination_count)
    except KeyError, OptionError:
        # It needs further lengths, or it rejects a combination that may not occur.
        return None
    is_possible = plain_costs <= max_cost
    plain_costs = plain_costs[is_possible]
    costs = costs[is_possible]
    if np.array_equal(plain_costs, costs):
        return np.arange(max_cost + 1)
    table = np.zeros(max_cost + 1, np.int64)
    table[plain_costs] = costs
    # The kept samples of a block must stay in order of cost.
    is_sorted = (np.diff(table[table > 0]) >= 0).all()
    if not (is_sorted and np.array_equal(table[plain_costs], costs)):
        return None
    return downcast_unsigned(table)


def divides_few_blocks(view: View) -> bool:
    """Return whether the blocks that `view` selects a part of are smaller than all footers."""
    stored = view.stored
    footer_bytes = sum(shard.bytes - shard.footer_offset for shard in stored.shards)
    return int(stored.blocks["bytes"][view.is_block_divided].sum()) <= footer_bytes


def _patch_index(view: View, function: LengthFunction) -> Iterator[Histograms] | None:
    """Return the histograms of a selection in parts, if it divides few blocks, which are read."""
    if view.has_stored_indices or not divides_few_blocks(view):
        return None
    unselected = replace(view, blocks=view.stored.blocks, selection_bits=None)
    index_parts = _derive_from_index(unselected, function)
    if not index_parts:
        return None
    is_divided = view.is_block_divided
    is_empty = view.blocks["samples"] == 0
    empty = Histograms.from_blocks(np.zeros(0, np.int64), np.zeros(1, np.int64))

    def iter_parts() -> Iterator[Histograms]:
        first_block = 0
        for part in index_parts:
            block_count = len(part.bins)
            blocks = slice(first_block, first_block + block_count)
            divided_blocks = np.flatnonzero(is_divided[blocks])
            patches = []
            for block in view.read_blocks(first_block + divided_blocks):
                costs = function(get_lengths(block, include_masks=False), count_samples(block))
                patches.append(Histograms.from_block(costs))
            # By block: its index in the joined histograms.
            indices = np.where(is_empty[blocks], block_count, np.arange(block_count))
            indices[divided_blocks] = block_count + 1 + np.arange(len(divided_blocks))
            yield Histograms.join([part, empty, *patches]).take(indices)
            first_block = blocks.stop

    return iter_parts()
