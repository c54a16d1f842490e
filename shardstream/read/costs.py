"""The cost of each sample under a layout, and the bytes that a window keeps of each block."""

from collections import ChainMap
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from math import prod

import numpy as np

from shardstream.batch.collator import Collator
from shardstream.batch.template import Template
from shardstream.format.block import (
    Block,
    count_samples,
    get_item_count_key,
    get_lengths,
    get_mean_length_key,
    get_total_length_key,
)
from shardstream.format.lengths import Histograms, LengthFunction, Lengths, LengthTerm
from shardstream.format.schema import Field
from shardstream.plan.epoch import LengthStats
from shardstream.ragged import Array, downcast_unsigned
from shardstream.read.histograms import make_scan_key, read_large_histograms
from shardstream.sources.concat import ConcatSource
from shardstream.sources.view import MemberSource
from shardstream.storage.block_source import BlockSource
from shardstream.storage.counts import is_large, iter_stored_chunks

# A window reads at most this many times its size, however little of that it uses.
_MAX_READ_AMPLIFICATION = 32


class SampleCosts:
    """Applies a collator's length functions to the samples of `data`.

    A sample's cost is the length that counts against `max_tokens` and `max_length`.

    Attributes:
        variants: By member, the index of its schema in the collator.
        by_member: Each member's length function.
    """

    def __init__(self, data: ConcatSource, collator: Collator, variants: Array) -> None:
        self.data = data
        self.collator = collator
        self.variants = variants
        self.by_member: list[LengthFunction] = [collator.costs[variant] for variant in variants]

    @property
    def draws_texts(self) -> bool:
        """Whether some member draws texts. Its costs are then those of the longest candidates."""
        return any(member.draws_texts for member in self.data.members)

    def get_block_variants(self, block_indices: Array) -> Array:
        """Return the index in the collator of the schema of each of `block_indices`."""
        return np.asarray(self.variants[self.data.get_member_indices(block_indices)])

    def get_row_templates(self, variant: int) -> list[Template]:
        """Return the templates of a variant, without those of masks."""
        templates = self.collator.get_templates(variant).values()
        return [template for template in templates if not template.is_mask]

    def compute_block_costs(self, block_index: int, block: Block) -> Array:
        """Return the cost of each sample of `block`, which is at `block_index` in the data."""
        length_function = self.by_member[int(self.data.get_member_indices(np.array(block_index)))]
        # Scanning the masks is slow, and only a usability test needs the result.
        lengths = get_lengths(block, include_masks=bool(length_function.is_usable))
        return length_function(lengths, count_samples(block))

    def read_sample_costs(self) -> Array:
        """Return the cost of every sample, from the shards' footers."""
        costs = []
        for member, length_function in zip(self.data.members, self.by_member, strict=True):
            for _, footer in member.read_footers():
                shard_costs = length_function(footer.lengths, footer.blocks["samples"].sum())
                costs.append(downcast_unsigned(shard_costs))
        return np.concatenate(costs)

    def read_histograms(self) -> Histograms:
        """Return each block's histogram of costs."""
        members = self.data.members
        if is_large(sum(member.stored.sample_count for member in members)):
            return read_large_histograms(members, self.by_member)
        return Histograms.join(self.data.map_members(BlockSource.read_histograms, self.by_member))

    def sum_kept_samples(
        self, stats: LengthStats, compute_values: Callable[[int, Lengths], Array], name: str
    ) -> Array:
        """Return each block's sum of `compute_values(variant, lengths)` over its kept samples.

        The sums of a large dataset are stored. `name` must identify the function, which may depend
        only on the layout and on the limits of length.
        """

        def compute_kept_values(variant: int, lengths: Lengths, sample_count: int) -> Array:
            is_kept = stats.are_kept(self.collator.costs[variant](lengths, sample_count))
            return np.asarray(compute_values(variant, lengths) * is_kept)

        def sum_member(member: MemberSource, variant: int) -> Array:
            function = partial(compute_kept_values, variant)
            key = make_scan_key(member, name, self.describe_lengths(variant))
            [chunk] = iter_stored_chunks(key, lambda: [{"sums": member.sum_by_block(function)}])
            return chunk["sums"]

        return np.concatenate(self.data.map_members(sum_member, self.variants.tolist()))

    def describe_lengths(self, variant: int) -> tuple[object, ...]:
        """Return the values that determine the rows of a variant's samples, and which are kept."""
        collator = self.collator
        options = collator.options
        if collator.schema_collators:
            collator = collator.schema_collators[variant]
        limits = (options.max_length, options.too_long, self.collator.min_cost)
        return collator.layout, self.collator.costs[variant], limits

    def count_tokens(self, variant: int, lengths: Lengths) -> Array:
        """Return each sample's tokens in all its rows, after truncation to `max_length`."""
        max_length = self.collator.options.max_length or 2**30
        templates = self.get_row_templates(variant)
        lengths = self.compute_expected_lengths(variant, lengths)
        return np.asarray(sum(np.minimum(row.term(lengths), max_length) for row in templates))

    def compute_expected_lengths(self, variant: int, lengths: Lengths) -> Lengths:
        """Return `lengths` of a footer or a block, with the mean for each text that is drawn."""
        mean_lengths = {}
        for template in self.get_row_templates(variant):
            for name in template.fields:
                if get_mean_length_key(name) in lengths:
                    mean_lengths[name] = lengths[get_mean_length_key(name)]
                elif get_item_count_key(name) in lengths:
                    item_counts = lengths[get_item_count_key(name)].clip(1)
                    means = lengths[get_total_length_key(name)] / item_counts
                    mean_lengths[name] = np.rint(means).astype(np.int32)
        return ChainMap(mean_lengths, lengths)  # type: ignore[arg-type]

    def estimate_block_sizes(self, histograms: Histograms) -> Array:
        """Return the block table, where `raw_bytes` estimates the bytes that a window loads."""
        table = self.data.blocks.copy()
        block_ranges = pairwise(self.data.member_bounds.tolist())
        members = zip(self.data.members, self.by_member, block_ranges, strict=True)
        for member, length_function, (first, stop) in members:
            blocks = table[first:stop]
            # An added number is too small to matter, and so it changes no order.
            loaded_names = set(member.loaded_fields) - list_added_numbers(member)
            fields = {
                field.name: field for field in member.schema.fields if field.name in loaded_names
            }
            stored_names = {member.stored_names[name] for name in fields}
            loads_all = stored_names >= {field.name for field in member.stored.schema.fields}
            # A window holds all texts of a list, and not only those that it draws.
            loads_all |= member.draws_texts
            blocks["raw_bytes"] += _count_added_bytes(member)
            # No histogram gives the size of a string field, so the stored size applies there.
            has_strings = any(field.kind == "string" for field in fields.values())
            terms = length_function.terms
            names = tuple(name for term in terms for name in term.fields)
            # The same holds if the cost measures only a part of a field, such as a chat's prompt.
            if not (loads_all or has_strings) and fields.keys() >= set(names):
                total_length = LengthFunction((LengthTerm(names, 0),))
                exact_lengths = member.sum_stored_costs(total_length)
                if exact_lengths is not None:
                    used_bytes = exact_lengths * _get_item_bytes(fields[names[0]])
                else:
                    # This is an upper bound: no row is longer than the sample's cost.
                    item_bytes = sum(_get_item_bytes(fields[term.fields[0]]) for term in terms)
                    used_bytes = histograms.slice_blocks(first, stop).sum_by_block() * item_bytes
                # Each sample also has a length or a scalar of about 2 bytes in each field.
                used_bytes += 2 * len(fields) * blocks["samples"]
                blocks["raw_bytes"] = np.minimum(blocks["raw_bytes"], used_bytes)
            min_bytes = member.stored.blocks["raw_bytes"] // _MAX_READ_AMPLIFICATION
            blocks["raw_bytes"] = np.maximum(blocks["raw_bytes"], min_bytes)
        return table


def list_added_numbers(member: MemberSource) -> set[str]:
    """Return the names of the added int and float fields that no `Source` has renamed."""
    fields = member.schema.fields
    return {field.name for field in fields if field.is_added and not field.has_lengths}


def _count_added_bytes(member: MemberSource) -> Array:
    """Return each block's bytes in the added sequences and strings that `member` loads."""
    stored_blocks = member.stored.blocks
    added_bytes = np.zeros(len(stored_blocks), np.int64)
    for files in member.loaded_added_fields.values():
        if files.field.has_lengths:
            added_bytes[: len(files.blocks)] += files.blocks["raw_bytes"]
    # A selection takes the same fraction of them as of the shard's block.
    return np.asarray(added_bytes * member.blocks["raw_bytes"] // stored_blocks["raw_bytes"])


def _get_item_bytes(field: Field) -> int:
    return np.dtype(field.dtype or "u2").itemsize * prod(field.shape)
