"""`too_long="split"`: a view that splits long samples into pieces of at most `max_length`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from shardstream.augment.base import BlockFunction, SampleSeeds
from shardstream.batch.collator import Collator
from shardstream.batch.layout import Layout
from shardstream.batch.window import convert_to_common_form
from shardstream.errors import OptionError
from shardstream.format.block import Block, Column, get_first_one_key, get_lengths
from shardstream.format.schema import INPUT_IDS, LOSS_MASK
from shardstream.format.shard import Footer
from shardstream.plan.options import BatchingConfig
from shardstream.plan.rng import hash_integers
from shardstream.ragged import (
    Array,
    ceil_div,
    compute_offsets,
    concatenate_ranges,
    downcast_unsigned,
)
from shardstream.sources.view import MemberSource, View
from shardstream.storage.field_files import FieldFiles

# Prefixes of the further columns that a block holds for `augment_pieces`.
_STORED_PREFIX = "stored/"
_SPECIAL_PREFIX = "special/"


@dataclass(frozen=True, eq=False, kw_only=True)
class SplitView(MemberSource):
    """Its samples are pieces of rows in the layout's common form: ids, and their mask.

    Attributes:
        unsplit: The view whose samples are split.
        layout: The layout that makes batches of the pieces.
        row_collator: Makes the unsplit row of a sample of `unsplit`.
        row_lengths: The length of each of those rows.
        first_rows: The index in `row_lengths` of each block's first sample.
        includes_stored_fields: Whether blocks also hold what `augment_pieces` needs.
    """

    unsplit: View
    layout: Layout
    max_length: int
    row_collator: Collator
    row_lengths: Array
    first_rows: Array
    includes_stored_fields: bool = False

    @classmethod
    def from_view(cls, view: View, layout: Layout, options: BatchingConfig) -> Self:
        """Return `view` with each row split into pieces of at most `options.max_length` tokens."""
        overrides: dict[str, Any] = {"padding": "longest", "rows_multiple_of": 1}
        for keyword in ("pack", "padding_free"):
            if hasattr(layout, keyword):
                overrides[keyword] = False
        row_layout = replace(layout, **overrides)
        collator = Collator(row_layout, [view.schema], BatchingConfig(batch_size=1))
        common_form = layout.resolve_defaults(view.schema, options).get_common_form(view.schema)
        if not common_form:
            raise OptionError('too_long="split" is for the layouts "causal" and "packed".')
        piece_layout, piece_schema = common_form
        row_fields = collator.get_field_names(0)
        text, *_ = collator.templates[0].values()
        shard_lengths = [text.term(footer.lengths) for _, footer in view.read_footers()]
        row_lengths = downcast_unsigned(np.concatenate(shard_lengths))
        first_rows = compute_offsets(view.blocks["samples"])
        max_length = options.max_length or 0
        blocks = view.blocks.copy()
        first_pieces = compute_offsets(_count_pieces(row_lengths, max_length))
        blocks["samples"] = np.diff(first_pieces[first_rows])
        return cls(
            stored=view.stored,
            added_fields=view.added_fields,
            schema=piece_schema,
            blocks=blocks,
            stored_names=dict.fromkeys((INPUT_IDS, LOSS_MASK), view.stored_names[row_fields[0]]),
            class_ids=view.class_ids,
            is_renamed=view.is_renamed,
            unsplit=view.project(row_fields),
            layout=piece_layout,
            max_length=max_length,
            row_collator=collator,
            row_lengths=row_lengths,
            first_rows=first_rows,
        )

    @property
    def has_stored_indices(self) -> bool:
        return False

    @property
    def loaded_added_fields(self) -> dict[str, FieldFiles]:
        return self.unsplit.loaded_added_fields

    def check_loaded_values(self, block_count: int) -> None:
        self.unsplit.check_loaded_values(block_count)

    def _get_piece_lengths(self, row_lengths: Array) -> Array:
        """Return the lengths of all pieces of rows of `row_lengths`."""
        piece_counts = _count_pieces(row_lengths, self.max_length)
        lengths = np.full(piece_counts.sum(), self.max_length)
        last_pieces = piece_counts.cumsum() - 1
        lengths[last_pieces] = row_lengths - (piece_counts - 1) * self.max_length
        # A piece of one token has nothing to predict, so it takes one from the piece before it.
        short_pieces = last_pieces[(lengths[last_pieces] == 1) & (piece_counts > 1)]
        lengths[short_pieces] = 2
        lengths[short_pieces - 1] = self.max_length - 1
        return lengths

    def get_indices(self, block_index: int) -> Array:
        row_lengths = self.row_lengths[
            self.first_rows[block_index] : self.first_rows[block_index + 1]
        ]
        return self.unsplit.get_indices(block_index).repeat(
            _count_pieces(row_lengths, self.max_length)
        )

    def read_blocks(self, block_indices: Array) -> Iterator[Block]:
        for block in self.unsplit.read_blocks(block_indices):
            rows = convert_to_common_form(self.row_collator, block)
            piece_lengths = self._get_piece_lengths(np.diff(rows[INPUT_IDS].bounds))
            split_block = {
                name: Column(column.values, piece_lengths) for name, column in rows.items()
            }
            if self.includes_stored_fields:
                split_block |= self._split_stored_fields(block)
            yield split_block

    @property
    def row_fields(self) -> list[str]:
        """The stored fields that the rows and their masks are made of."""
        return self.row_collator.get_field_names(0)

    def with_stored_fields(self) -> Self:
        """Return a view whose blocks also hold what `augment_pieces` needs."""
        unsplit = self.unsplit.project(list(self.unsplit.stored_names))
        return replace(self, unsplit=unsplit, includes_stored_fields=True)

    def _split_stored_fields(self, block: Block) -> Block:
        """Return each piece's slice of the fields and special tokens that make its row."""
        text, *masks = self.row_collator.templates[0].values()
        row_lengths = text.term(get_lengths(block, include_masks=False)).astype(np.int64)
        piece_lengths = self._get_piece_lengths(row_lengths)
        piece_counts = _count_pieces(row_lengths, self.max_length)
        piece_rows = np.arange(len(row_lengths)).repeat(piece_counts)
        # A field outside the row, such as a label, is repeated for each piece.
        columns = {
            _STORED_PREFIX + name: column.take(piece_rows)
            for name, column in block.items()
            if name not in self.row_fields
        }
        # Where each piece starts, relative to the start of the current part of its row.
        starts = compute_offsets(piece_lengths)[:-1] - compute_offsets(row_lengths)[piece_rows]
        for index, part in enumerate(text.parts):
            if isinstance(part, str):
                key = _STORED_PREFIX + part
                column = block[part]
            else:
                key = f"{_SPECIAL_PREFIX}{index}"
                ids = np.tile(downcast_unsigned(np.array(part, np.uint64)), len(row_lengths))
                column = Column(ids, np.full(len(row_lengths), len(part)))
            part_lengths = np.diff(column.bounds)[piece_rows]
            ends = starts + piece_lengths
            lengths = ends.clip(0, part_lengths) - starts.clip(0, part_lengths)
            columns[key] = Column(column.values, lengths)
            starts -= part_lengths
        for mask in masks:
            [name] = mask.fields
            columns[_STORED_PREFIX + name] = Column(
                block[name].values, columns[_STORED_PREFIX + text.fields[-1]].lengths
            )
        return columns

    def augment_pieces(self, function: BlockFunction, block: Block, seeds: SampleSeeds) -> Block:
        """Apply a function of the stored fields to each piece, and make the rows again."""
        stored = {
            field.name: block[_STORED_PREFIX + field.name] for field in self.unsplit.schema.fields
        }
        # Pieces share their sample's index, and would otherwise share its random choices too.
        ids = block[INPUT_IDS]
        id_sums = np.diff(compute_offsets(ids.values)[ids.bounds])
        augmented = function(stored, seeds._replace(keys=hash_integers(id_sums, seeds.keys)))

        text, *masks = self.row_collator.templates[0].values()
        id_parts = []
        mask_parts = []
        for index, part in enumerate(text.parts):
            if isinstance(part, str):
                column = augmented[part]
            else:
                column = block[f"{_SPECIAL_PREFIX}{index}"]
            id_parts.append(column)
            if masks and isinstance(part, str):
                mask_parts.append(augmented[masks[0].fields[0]])
                continue
            # A row ends in the response and its suffix.
            is_learned = not masks and index >= len(text.parts) - 2
            mask_parts.append(Column(np.full(len(column.values), is_learned, "u1"), column.lengths))
        return {INPUT_IDS: _concatenate_rows(id_parts), LOSS_MASK: _concatenate_rows(mask_parts)}

    def read_footers(self) -> Iterator[tuple[str, Footer]]:
        text, *_ = self.row_collator.templates[0].values()
        first_learned_key = get_first_one_key(LOSS_MASK)
        block_ranges = pairwise(self.stored.first_blocks)
        for shard, (first, stop) in zip(self.stored.shards, block_ranges, strict=True):
            row_lengths = self.row_lengths[self.first_rows[first] : self.first_rows[stop]]
            piece_lengths = self._get_piece_lengths(row_lengths)
            if len(self.row_fields) == 1:
                # In plain text, the loss starts after the prefix, or at the second token.
                first_pieces = compute_offsets(_count_pieces(row_lengths, self.max_length))[:-1]
                first_learned = np.ones_like(piece_lengths)
                first_learned[first_pieces] = max(len(text.parts[0]), 1)
            else:
                # Only the blocks show where the loss starts in a piece of a prompt or a chat.
                block_indices = first + np.flatnonzero(self.blocks["samples"][first:stop])
                blocks = self.read_blocks(block_indices)
                parts = [get_lengths(block)[first_learned_key] for block in blocks]
                first_learned = np.concatenate([piece_lengths[:0], *parts])
            lengths = {
                INPUT_IDS: piece_lengths,
                LOSS_MASK: piece_lengths,
                first_learned_key: np.minimum(first_learned, piece_lengths),
            }
            footer = Footer(self.schema, self.blocks[first:stop], lengths, {})
            yield self.directory.describe(shard.file), footer


def _count_pieces(row_lengths: Array, max_length: int) -> Array:
    return ceil_div(row_lengths.astype(np.int64), max_length).clip(1)


def _concatenate_rows(parts: list[Column]) -> Column:
    """Return the column in which each row is that row of all `parts`, concatenated."""
    joined = Column.join(parts)
    # Both arrays have the shape (rows, parts).
    starts = joined.bounds[:-1].reshape(len(parts), -1).T
    lengths = np.diff(joined.bounds).reshape(len(parts), -1).T
    value_indices = concatenate_ranges(starts.ravel(), lengths.ravel())
    return Column(joined.values[value_indices], lengths.sum(1))
