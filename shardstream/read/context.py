"""`Source(context=...)`: a view whose samples start with the sentences before them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from shardstream.augment.base import BlockFunction, SampleSeeds
from shardstream.batch.context import ContextFormat
from shardstream.format.block import Block, Column, concatenate_blocks, count_samples, get_lengths
from shardstream.format.schema import LOSS_MASK, Schema
from shardstream.format.shard import Footer
from shardstream.format.wire import compute_hash
from shardstream.layouts.masks import check_mask
from shardstream.plan.rng import hash_integers
from shardstream.ragged import Array, compute_offsets, concatenate_ranges
from shardstream.sources.view import MemberSource, View
from shardstream.storage.field_files import FieldFiles

# For `augment_sentences`, a block has further columns with all sentences of each sample: their
# concatenated values and their lengths, by field, and their number.
_VALUES_PREFIX = "sentence values/"
_LENGTHS_PREFIX = "sentence lengths/"
_COUNT_KEY = "sentence count/"


@dataclass(frozen=True, eq=False, kw_only=True)
class ContextView(MemberSource):
    """Its samples are those of `sentences`, joined with as much context as fits.

    Attributes:
        sentences: The view of the samples without context.
        context_format: Builds the samples.
        max_counts: By sample, the number of sentences before it that may be its context.
        first_rows: The index in `max_counts` of each block's first sample.
        is_augmented: Whether blocks also hold what `augment_sentences` needs.
    """

    sentences: View
    context_format: ContextFormat
    max_counts: Array
    first_rows: Array
    is_augmented: bool

    @classmethod
    def from_view(
        cls,
        view: View,
        schema: Schema,
        context_format: ContextFormat,
        max_counts: Array,
        is_augmented: bool,
    ) -> Self:
        """Return a view with `schema`: the outputs of `context_format`, and scalars of `view`."""
        blocks = view.blocks.copy()
        first_rows = compute_offsets(blocks["samples"])
        sentence_counts = blocks["samples"] + np.diff(compute_offsets(max_counts)[first_rows])
        blocks["raw_bytes"] = blocks["raw_bytes"] * sentence_counts // blocks["samples"].clip(1)
        # A state identifies its data by the block hashes, and document ids can be replaced. The
        # dtype is fixed, since an append may widen that of `max_counts`.
        block_counts = np.split(max_counts.astype("<u2"), first_rows[1:-1])
        blocks["hash"] ^= np.array([compute_hash(c.tobytes()) for c in block_counts], np.uint64)
        # A generated field counts as the last field that it is made from.
        last_input = list(context_format.separators)[-1]
        stored_names = {
            field.name: view.stored_names.get(field.name, view.stored_names[last_input])
            for field in schema.fields
        }
        return cls(
            stored=view.stored,
            added_fields=view.added_fields,
            schema=schema,
            blocks=blocks,
            stored_names=stored_names,
            class_ids=view.class_ids,
            is_renamed=view.is_renamed,
            sentences=view,
            context_format=context_format,
            max_counts=max_counts,
            first_rows=first_rows,
            is_augmented=is_augmented,
        )

    @property
    def has_stored_indices(self) -> bool:
        return self.sentences.has_stored_indices

    @property
    def loaded_added_fields(self) -> dict[str, FieldFiles]:
        return self._project_sentences().loaded_added_fields

    def check_loaded_values(self, block_count: int) -> None:
        self._project_sentences().check_loaded_values(block_count)

    def get_indices(self, block_index: int) -> Array:
        return self.sentences.get_indices(block_index)

    def get_request_sizes(self, block_indices: Array) -> list[int]:
        return self._project_sentences().get_request_sizes(self._list_needed_blocks(block_indices))

    def list_input_names(self, names: Sequence[str]) -> list[str]:
        """Return the fields of `sentences` that this view's fields `names` are made from."""
        return [*self.context_format.input_names, *self._list_scalars(names)]

    def describe_format(self) -> list[Any]:
        """Return what determines the samples besides the blocks, as JSON values."""
        context_format = self.context_format
        input_names = [self.sentences.stored_names[name] for name in context_format.input_names]
        return [context_format.outputs, context_format.separators, input_names]

    def read_blocks(self, block_indices: Array) -> Iterator[Block]:
        needed_indices = self._list_needed_blocks(block_indices)
        stored_blocks = self._project_sentences().read_blocks(needed_indices)
        blocks_by_index = dict(zip(needed_indices.tolist(), stored_blocks, strict=True))
        for block_index in block_indices.tolist():
            start, stop = self.first_rows[block_index : block_index + 2].tolist()
            context_start = start - int(self.max_counts[start])
            parts = [blocks_by_index[index] for index in self._get_block_range(block_index)]
            # Only the last rows of the earliest block are context.
            skipped_count = sum(map(count_samples, parts)) - (stop - context_start)
            parts[0] = {
                name: column.slice(skipped_count, len(column)) for name, column in parts[0].items()
            }
            sentences = concatenate_blocks(parts)
            rows = np.arange(start, stop) - context_start
            lengths = get_lengths(sentences, include_masks=False)
            counts = self.context_format.fit_counts(lengths, rows, self.max_counts[start:stop])
            block = self._build_samples(sentences, rows, counts)
            if self.is_augmented:
                block |= _pack_sentences(sentences, rows, counts)
            yield block

    def augment_sentences(self, function: BlockFunction, block: Block, seeds: SampleSeeds) -> Block:
        """Apply `function` to each sentence of each sample, and join the results again."""
        sentences = _unpack_sentences(block)
        counts = block[_COUNT_KEY].values
        rows = compute_offsets(counts + 1)[1:] - 1
        distances = rows.repeat(counts + 1) - np.arange(rows[-1] + 1)
        # The offset separates these keys from those of redraws and of the steps of a list.
        keys = hash_integers(2**33 + distances, seeds.keys.repeat(counts + 1))
        indices = seeds.indices.repeat(counts + 1) - distances
        augmented = function(sentences, seeds._replace(keys=keys, indices=indices))
        # Sentences that have grown leave less space for context.
        lengths = get_lengths(augmented, include_masks=False)
        counts = self.context_format.fit_counts(lengths, rows, counts)
        return self._build_samples(augmented, rows, counts)

    def read_footers(self) -> Iterator[tuple[str, Footer]]:
        context_format = self.context_format
        max_count = int(self.max_counts.max(initial=0))
        # By field: the lengths of the last sentences of the earlier shards.
        tails = {name: np.zeros(0, np.int64) for name in context_format.separators}
        for shard_index, (shard_name, footer) in enumerate(self.sentences.read_footers()):
            first_block, stop_block = self.stored.first_blocks[shard_index : shard_index + 2]
            start, stop = self.first_rows[[first_block, stop_block]].tolist()
            lengths = {name: np.append(tail, footer.lengths[name]) for name, tail in tails.items()}
            lengths = {name: values.astype(np.int64) for name, values in lengths.items()}
            rows = np.arange(stop - start) + min(start, max_count)
            counts = context_format.fit_counts(lengths, rows, self.max_counts[start:stop])
            sample_lengths = context_format.compute_lengths(lengths, rows, counts)
            if context_format.stored_mask and stop > start:
                check_mask(context_format.stored_mask, list(tails)[-1], footer.lengths)
                sample_lengths |= self._read_mask_lengths(first_block, stop_block)
            tails = {
                name: values[max(len(values) - max_count, 0) :] for name, values in lengths.items()
            }
            blocks = self.blocks[first_block:stop_block]
            yield shard_name, Footer(self.schema, blocks, sample_lengths, {})

    def _read_mask_lengths(self, first_block: int, stop_block: int) -> dict[str, Array]:
        """Return `get_lengths` of the mask. A footer does not show a stored mask's first value."""
        block_indices = first_block + np.flatnonzero(self.blocks["samples"][first_block:stop_block])
        blocks = replace(self, is_augmented=False, projection=()).read_blocks(block_indices)
        parts = [get_lengths({LOSS_MASK: block[LOSS_MASK]}) for block in blocks]
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def _build_samples(self, sentences: Block, rows: Array, counts: Array) -> Block:
        block = self.context_format.join_sentences(sentences, rows, counts)
        for name in self._list_scalars(self.loaded_fields):
            # An augmentation may omit the fields that the layout does not read.
            if name in sentences:
                block[name] = sentences[name].take(rows)
        return block

    def _list_scalars(self, names: Sequence[str]) -> list[str]:
        sequence_names = {field.name for field in self.schema.sequence_fields}
        return [name for name in names if name not in sequence_names]

    def _project_sentences(self) -> View:
        # An augmentation that reads all fields leaves this view without a projection.
        if self.is_augmented and self.projection is None:
            return self.sentences
        return self.sentences.project(self.list_input_names(self.loaded_fields))

    def _get_block_range(self, block_index: int) -> range:
        """Return the blocks that hold the samples of `block_index` and their context."""
        start = int(self.first_rows[block_index])
        context_start = start - int(self.max_counts[start])
        first_block = int(self.first_rows.searchsorted(context_start, "right")) - 1
        return range(first_block, block_index + 1)

    def _list_needed_blocks(self, block_indices: Array) -> Array:
        ranges = map(self._get_block_range, block_indices.tolist())
        return np.array(sorted(set().union(*ranges)), np.int64)


def _pack_sentences(sentences: Block, rows: Array, counts: Array) -> Block:
    """Return columns in which each sample has its own copy of all its sentences."""
    sentence_rows = concatenate_ranges(rows - counts, counts + 1)
    sample_bounds = compute_offsets(counts + 1)
    columns = {_COUNT_KEY: Column(counts)}
    for name, column in sentences.items():
        copies = column.take(sentence_rows)
        value_counts = np.diff(copies.bounds[sample_bounds])
        columns[_VALUES_PREFIX + name] = Column(copies.values, value_counts)
        if copies.lengths is not None:
            columns[_LENGTHS_PREFIX + name] = Column(copies.lengths, counts + 1)
    return columns


def _unpack_sentences(block: Block) -> Block:
    """Return the sentences that `_pack_sentences` has put in `block`, one in each row."""
    sentences = {}
    for key, column in block.items():
        if not key.startswith(_VALUES_PREFIX):
            continue
        name = key.removeprefix(_VALUES_PREFIX)
        lengths = None
        if _LENGTHS_PREFIX + name in block:
            lengths = block[_LENGTHS_PREFIX + name].values
        sentences[name] = Column(column.values, lengths)
    return sentences
