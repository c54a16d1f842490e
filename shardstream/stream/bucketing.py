"""The stage that fills windows as samples arrive, and makes batches of them."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from shardstream.batch.collator import Collator, find_truncated_samples
from shardstream.batch.from_samples import BlockBuilder
from shardstream.batch.layout import Layout
from shardstream.batch.window import Window
from shardstream.format.block import Block, concatenate_blocks, get_lengths
from shardstream.loader.items import Batch, Sample, make_batches
from shardstream.plan.budgets import compute_token_counts
from shardstream.plan.epoch import MIN_SAMPLE_BYTES
from shardstream.plan.fill import FillSamples
from shardstream.plan.options import BatchingConfig
from shardstream.plan.rng import Draw
from shardstream.plan.streams import fill_window, plan_window
from shardstream.ragged import Array, concatenate_ranges
from shardstream.read.legacy_orders import adapt_layout
from shardstream.stream.stages import Items, Lane

# The samples from which the schema is inferred.
_SCHEMA_SAMPLES = 64
# Windows end at chunk boundaries, so the chunk sizes are part of the order of saved states.
_CHUNK_BYTES = 2**18
_log = logging.getLogger("shardstream")


class _Chunk(NamedTuple):
    """Consecutive samples of the stream. The arrays are by sample."""

    block: Block
    variants: Array
    costs: Array
    indices: Array
    sources: Array  # -1 for a sample that is not from a mix

    @classmethod
    def concatenate(cls, chunks: Sequence[_Chunk]) -> _Chunk:
        blocks, *columns = zip(*chunks, strict=True)
        return cls(concatenate_blocks(blocks), *(np.concatenate(arrays) for arrays in columns))

    def slice(self, start: int, stop: int) -> _Chunk:
        block = {name: column.slice(start, stop) for name, column in self.block.items()}
        return _Chunk(block, *(array[start:stop] for array in self[1:]))

    @property
    def size_bytes(self) -> int:
        # An id counts as at least two bytes, as in stored blocks.
        size_bytes = sum(
            column.values.size * max(column.values.itemsize, 2) for column in self.block.values()
        )
        return int(max(size_bytes, MIN_SAMPLE_BYTES * len(self.costs)))


@dataclass(frozen=True)
class Bucketing:
    """The stage of `Stream.bucket`, with that method's arguments.

    `side_totals` has the result of `sum_side_tokens`, to which padding-free budgets are then
    proportional.
    """

    layout: Layout
    options: BatchingConfig
    pad_id: int | None
    side_totals: Mapping[str, int] | None = None

    def __call__(self, items: Items, lane: Lane, stage_index: int) -> Iterator[Batch]:
        first_samples = list(islice(items, _SCHEMA_SAMPLES))
        if not first_samples:
            return
        layout = adapt_layout(self.layout, lane.rules)
        options = replace(self.options, rules=lane.rules)
        builder = BlockBuilder(layout, options, lane.schemas, first_samples, self.pad_id)
        draw = lane.make_draw(stage_index)
        batcher = _WindowBatcher(self._apply_side_totals(builder.collator), lane, draw)
        chunks: list[_Chunk] = []
        size_bytes = 0
        # The batches of the previous window, and by how many samples the input is ahead of them.
        pending_batches: Iterator[Batch] = iter(())
        backlog = 0
        for chunk in self._iterate_chunks(builder, chain(first_samples, items), lane):
            chunks.append(chunk)
            size_bytes += chunk.size_bytes
            backlog += len(chunk.indices)
            if size_bytes >= self.options.window_bytes:
                yield from pending_batches
                window_samples, chunks = batcher.split_remainder(_Chunk.concatenate(chunks))
                pending_batches = batcher.batch_window(window_samples)
                size_bytes = 0
                backlog = 0
            # One window drains as the next fills, so the consumer never waits for a whole window.
            while backlog >= 0:
                batch = next(pending_batches, None)
                if not batch:
                    break
                backlog -= len(batch.indices)
                yield batch
        yield from pending_batches
        if chunks:
            yield from batcher.batch_window(_Chunk.concatenate(chunks))
        batcher.report_losses()

    def sum_side_tokens(self, items: Items, lane: Lane) -> dict[str, int]:
        """Return the tokens on each side of those `items` that the options keep."""
        first_samples = list(islice(items, _SCHEMA_SAMPLES))
        if not first_samples:
            return {}
        builder = BlockBuilder(self.layout, self.options, lane.schemas, first_samples, self.pad_id)
        collator = builder.collator
        totals: Counter[str] = Counter()
        for chunk in self._iterate_chunks(builder, chain(first_samples, items), lane):
            is_kept = collator.options.are_kept(chunk.costs, collator.min_cost)
            window = Window(collator, [chunk.block], chunk.variants)
            for name, side in window.sides.items():
                totals[name] += int(side.lengths[is_kept].sum())
        return dict(totals)

    def _apply_side_totals(self, collator: Collator) -> Collator:
        options = collator.options
        budgets = options.budgets
        if not (budgets and self.side_totals):
            return collator
        totals = [self.side_totals.get(side, 0) for side in budgets.max_lengths]
        token_counts = compute_token_counts(totals, budgets.max_lengths, options.max_tokens or 0)
        budgets = replace(budgets, token_counts=token_counts)
        return collator.with_options(replace(options, budgets=budgets))

    def _iterate_chunks(self, builder: BlockBuilder, items: Items, lane: Lane) -> Iterator[_Chunk]:
        window_bytes = self.options.window_bytes
        chunk_bytes = min(_CHUNK_BYTES, window_bytes // 4)
        # The first chunk assumes 1 KiB per sample, and each later one the size in the previous.
        sample_count = min(_SCHEMA_SAMPLES, window_bytes // 2**10 + 1)
        start = 0
        while True:
            samples = list(islice(items, sample_count))
            if not samples:
                return
            # These are the indices in the source, if the lanes take its items round-robin.
            default_indices = np.arange(start, start + len(samples)) * lane.count + lane.index
            indices = _gather_attribute(samples, "index", default_indices)
            sources = _gather_attribute(samples, "source", np.full(len(samples), -1))
            chunk = _Chunk(*builder.build_block(samples, start), indices, sources)
            yield chunk
            sample_count = 1 + len(samples) * chunk_bytes // chunk.size_bytes
            start += len(samples)


def _gather_attribute(samples: list[Any], name: str, default: Array) -> Array:
    """Return the attribute `name` of each sample, or `default` if they are not from a dataset."""
    if type(samples[0]) is not Sample or not hasattr(samples[0], name):
        return default
    return np.array([getattr(sample, name, -1) for sample in samples])


class _WindowBatcher:
    """Batches the windows of one lane, and counts the dropped and the truncated samples."""

    def __init__(self, collator: Collator, lane: Lane, draw: Draw) -> None:
        self._collator = collator
        self._lane = lane
        self._draw = draw
        self._sample_count = 0
        self._dropped_count = 0
        self._truncated_count = 0

    def _find_kept_rows(self, chunk: _Chunk) -> Array:
        return np.flatnonzero(self._collator.options.are_kept(chunk.costs, self._collator.min_cost))

    def split_remainder(self, chunk: _Chunk) -> tuple[_Chunk, list[_Chunk]]:
        """Return the samples that make full batches, and the remainder for the next window."""
        rows = self._find_kept_rows(chunk)
        remainder = len(rows) % (self._collator.options.fixed_rows or 1)
        if not remainder:
            return chunk, []
        boundary = int(rows[-remainder])
        # Concatenating copies the remainder, so that it does not keep the window in memory.
        remaining_samples = _Chunk.concatenate([chunk.slice(boundary, len(chunk.costs))])
        return chunk.slice(0, boundary), [remaining_samples]

    def batch_window(self, chunk: _Chunk) -> Iterator[Batch]:
        """Plan `chunk` as one window now, and return a lazy iterator over its batches."""
        collator = self._collator
        options = collator.options
        rows = self._find_kept_rows(chunk)
        self._sample_count += len(chunk.costs)
        self._dropped_count += len(chunk.costs) - len(rows)
        # Scanning the masks is slow, and only a template with a `length_key` needs the result.
        has_length_key = any(
            template.length_key
            for variant in range(len(collator.costs))
            for template in collator.get_templates(variant).values()
        )
        lengths = get_lengths(chunk.block, include_masks=has_length_key)
        for variant in np.unique(chunk.variants).tolist():
            terms = collator.costs[variant].terms
            is_truncated = find_truncated_samples(terms, options.max_length, lengths)
            self._truncated_count += int((is_truncated & (chunk.variants == variant))[rows].sum())
        if not len(rows):
            return iter(())
        window = Window(collator, [chunk.block], chunk.variants)
        if options.padding_free:
            order, sizes = fill_window(self._measure_samples(window, rows), options, self._draw)
            rows = rows[order]
        else:
            plan = plan_window(chunk.costs[rows], options, self._lane.epoch, self._draw)
            sizes = plan.sizes
            rows = window.arrange_samples(plan, rows)[concatenate_ranges(plan.starts, sizes)]
        sources = None
        if chunk.sources.max() >= 0:
            sources = chunk.sources[rows]
        return _iterate_batches(window, rows, sizes, chunk.indices[rows], sources)

    def _measure_samples(self, window: Window, rows: Array) -> FillSamples:
        lengths = np.stack([side.lengths.take(rows) for side in window.sides.values()], 1)
        if not self._collator.options.separates_texts:
            return FillSamples(lengths)
        text_hashes = np.array([text.compute_hashes(rows) for text in window.sequences.values()])
        return FillSamples(lengths, text_hashes=text_hashes)

    def report_losses(self) -> None:
        if self._dropped_count or self._truncated_count:
            _log.warning(
                "Of a stream's %s samples on %s, %s were truncated, and %s were "
                "dropped as too long, as having nothing to learn, or for KTO's label=false.",
                f"{self._sample_count:,}",
                self._lane,
                f"{self._truncated_count:,}",
                f"{self._dropped_count:,}",
            )


def _iterate_batches(
    window: Window, rows: Array, sizes: Array, indices: Array, sources: Array | None
) -> Iterator[Batch]:
    layout = window.collator.layout
    options = window.collator.options
    # `row_tokens` marks a batch that `pad_steps.py` may split into any number of rows.
    is_splittable = (
        layout
        and options.shape.has_row_per_sample
        and not layout.shapes
        and options.rows_per_sample * options.rows_multiple_of == 1
    )
    for batch, token_counts in make_batches(window, rows, sizes, indices, sources):
        if is_splittable:
            batch.row_tokens = token_counts
        yield batch
