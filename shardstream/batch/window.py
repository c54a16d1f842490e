"""The samples that are in memory, and the batches that are gathered from them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from shardstream.batch.buffer import ValueBuffer
from shardstream.batch.collator import Collator
from shardstream.batch.gather import Gather, Rows
from shardstream.batch.joined import Side
from shardstream.batch.pieces import PieceSequences
from shardstream.batch.template import Sequences
from shardstream.format.block import Block, Column, count_samples
from shardstream.plan.batcher import WindowPlan
from shardstream.plan.duplicates import separate_duplicates
from shardstream.plan.shape import Placement
from shardstream.ragged import Array, compute_offsets, concatenate_ranges, split_by_total

# Consecutive batches with about this many samples share one set of segment tables. Looking up
# fewer at a time makes nearly every lookup in the window's tables a cache miss.
_CHUNK_SAMPLE_COUNT = 2**16


class Window:
    """Loaded blocks, in which a sample is identified by its row: its index over all blocks.

    Args:
        collator: Provides the layout and the templates.
        blocks: The samples, without special tokens.
        variants: By sample, its index into `collator.schemas`. None if there is one schema.
        buffers: The result of `create_buffers`, if `blocks` have been moved to it.

    Attributes:
        sequences: The rows of each template, by name.
        sides: The rows that have a position of their own in a batch. They differ from `sequences`
            only if batches are padding-free.
        columns: The fields that are in no template, by name.
    """

    def __init__(
        self,
        collator: Collator,
        blocks: Sequence[Block],
        variants: Array | None = None,
        buffers: Mapping[str, ValueBuffer] | None = None,
    ) -> None:
        self.collator = collator
        schemas = collator.schemas
        options = collator.options
        names = [name for template in collator.templates[0].values() for name in template.fields]
        names += collator.scalar_names
        columns = {name: [block[name] for block in blocks] for name in names}
        if collator.layout:
            shortened_columns = collator.layout.shorten_fields(columns, schemas, variants, options)
            if shortened_columns:
                columns |= shortened_columns
                buffers = None
        if not buffers:
            buffers = {
                name: ValueBuffer.from_columns(template.fields, columns)
                for name, template in collator.templates[0].items()
            }
        self.sequences: dict[str, Sequences] = {}
        for name, buffer in buffers.items():
            templates = [schema_templates[name] for schema_templates in collator.templates]
            self.sequences[name] = Sequences(templates, schemas, columns, buffer, variants, options)
        self.sides: Mapping[str, Side] = self.sequences
        if collator.layout and options.padding_free:
            self.sides = collator.layout.build_sides(self.sequences)
        self.columns = {name: Column.join(columns[name]) for name in collator.scalar_names}

    @classmethod
    def from_blocks(
        cls,
        collator: Collator,
        blocks: Sequence[Block],
        variants: Array,
        buffers: Mapping[str, ValueBuffer] | None = None,
    ) -> Window:
        """Return the window of stored `blocks`, where `variants` has each block's schema index."""
        if collator.schema_collators:
            converted_blocks = [
                convert_to_common_form(collator.schema_collators[variant], block)
                for variant, block in zip(variants, blocks, strict=True)
            ]
            return cls(collator, converted_blocks)
        if len(collator.schemas) == 1:
            return cls(collator, blocks, None, buffers)
        sample_counts = [count_samples(block) for block in blocks]
        return cls(collator, blocks, variants.repeat(sample_counts), buffers)

    def arrange_samples(self, plan: WindowPlan, rows: Array, sources: Array | None = None) -> Array:
        """Return `rows` in the order of `plan`. In a mix, `sources` has each sample's source."""
        layout = self.collator.layout
        options = self.collator.options
        sides = list(self.sequences.values())
        bucketing_name = layout and layout.get_bucketing_template(options)
        if bucketing_name:
            sides = [self.sequences[bucketing_name]]
        rows = plan.arrange(rows, [side.lengths for side in sides])
        if not options.separates_texts:
            return rows

        # Swap samples between batches so that no batch has a text twice.
        batch_starts = np.sort(plan.starts)
        batch_sizes = plan.sizes[np.argsort(plan.starts)]
        positions = concatenate_ranges(batch_starts, batch_sizes)
        batched_rows = rows[positions]
        text_hashes = np.array([side.compute_hashes(batched_rows) for side in sides])
        widths = options.compute_widths(
            np.max([side.lengths.take(batched_rows) for side in sides], 0)
        )
        # A batch may receive only samples that keep it within the token budget and, if each batch
        # has one source, only samples of that source.
        max_widths = (plan.options.max_tokens or 2**62) // batch_sizes
        if options.one_source_per_batch and sources is not None:
            batch_groups = np.asarray(sources)[rows[batch_starts]]
        else:
            batch_groups = np.zeros_like(batch_sizes)
        order = separate_duplicates(text_hashes, widths, batch_sizes, max_widths, batch_groups)
        rows[positions] = batched_rows[order]
        return rows

    def cut_pieces(self, rows: Array, offsets: Array, lengths: Array) -> Window:
        """Return a window whose row `i` is `lengths[i]` tokens of `rows[i]`, from `offsets[i]`."""
        pieces = copy.copy(self)
        pieces.sequences = {
            name: PieceSequences(whole, rows, offsets, lengths)
            for name, whole in self.sequences.items()
        }
        pieces.sides = pieces.sequences
        pieces.columns = {name: column.take(rows) for name, column in self.columns.items()}
        return pieces

    def iter_batches(self, rows: Array, sizes: Array) -> Iterator[tuple[dict[str, Any], Array]]:
        """Yield a batch of the next `sizes[b]` of `rows`, with its `Layout.count_tokens`."""
        layout = self.collator.layout
        assert layout
        if self.collator.options.rules.checks_schemas:
            # Checked here and not on opening, so that an epoch of an earlier state can be finished.
            for schema in self.collator.schemas:
                layout.check_schema(schema)
        bounds = compute_offsets(sizes)
        chunk_bounds = [0, 1]
        if len(sizes) != 1:  # a `collate_fn` has one batch, and would pay for this in every call
            chunk_bounds = split_by_total(sizes, _CHUNK_SAMPLE_COUNT).tolist()
        for first, stop in pairwise(chunk_bounds):
            chunk_rows = rows[bounds[first] : bounds[stop]]
            batch_bounds = bounds[first : stop + 1] - bounds[first]
            for batch_rows in self._gather_chunk(chunk_rows, batch_bounds):
                batch = layout.collate(batch_rows)
                yield batch, layout.count_tokens(batch_rows, batch)

    def estimate_work(self, rows: Array, sizes: Array) -> Array:
        """Return the layout's work estimate for each batch of the next `sizes[b]` of `rows`."""
        layout = self.collator.layout
        assert layout

        def estimate_sample_work(widths: Mapping[str, Array]) -> Array:
            float_widths = {name: side.astype(np.float64) for name, side in widths.items()}
            return layout.estimate_work(float_widths)

        return self.collator.options.shape.estimate_work(
            self._get_lengths(rows),
            compute_offsets(sizes),
            self.collator.padding,
            estimate_sample_work,
        )

    def place_rows(self, rows: Array, sizes: Array) -> list[Placement]:
        """Return the placement of each side but masks, in the batches of `rows` and `sizes`."""
        placements = self.collator.options.shape.place_samples(
            self._get_lengths(rows), compute_offsets(sizes), self.collator.padding
        )
        mask_names = [name for name, side in self.sequences.items() if side.template.is_mask]
        return [placement for name, placement in placements.items() if name not in mask_names]

    def _gather_chunk(self, rows: Array, bounds: Array) -> Iterator[Rows]:
        """Yield a `Rows` for each batch `b`, which holds `rows[bounds[b]:bounds[b + 1]]`."""
        shape = self.collator.options.shape
        segments = {name: side.get_segments(rows) for name, side in self.sides.items()}
        lengths = {name: side.total_lengths for name, side in segments.items()}
        placements = shape.place_samples(lengths, bounds, self.collator.padding)
        gathers = {
            name: Gather(side, segments[name], placements[name], shape)
            for name, side in self.sides.items()
        }
        for previous_name, name in pairwise(self.sequences):
            mask = self.sequences[name]
            # A mask that is not a side takes the position of the template before it.
            if mask.template.is_mask and name not in gathers:
                mask_segments = mask.get_segments(rows)
                gathers[name] = Gather(mask, mask_segments, placements[previous_name], shape)
        # All templates have the same blank rows.
        blank_counts = next(iter(placements.values())).blank_counts.tolist()
        for batch, (first, stop) in enumerate(pairwise(bounds.tolist())):
            yield Rows(shape, gathers, self.columns, batch, rows[first:stop], blank_counts[batch])

    def _get_lengths(self, rows: Array) -> dict[str, Array]:
        return {name: side.lengths.take(rows).astype(np.int64) for name, side in self.sides.items()}


def create_buffers(collator: Collator) -> dict[str, ValueBuffer]:
    """Return an empty buffer for each template, or none if stored blocks must be converted."""
    if collator.schema_collators:
        return {}
    return {name: ValueBuffer(template.fields) for name, template in collator.templates[0].items()}


def convert_to_common_form(collator: Collator, block: Block) -> Block:
    """Return `block`, which has the only schema of `collator`, in its layout's common form."""
    assert collator.layout
    return collator.layout.to_common_form(Window(collator, [block]).sequences)
