"""Counting the tokens that a loss is taken over, for `Mix(by="loss_tokens")`.

No stored length gives the ones of a mask or the result of an augmentation. So blocks are read and
collated, and the layout counts as it does for `batch.num_tokens`.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from shardstream.batch.collator import Collator
from shardstream.batch.window import Window
from shardstream.errors import OptionError
from shardstream.format.block import Block
from shardstream.plan.batcher import WindowContents
from shardstream.plan.epoch import LengthStats
from shardstream.plan.options import NO_LIMIT, BatchingConfig
from shardstream.plan.shape import compute_greedy_sizes
from shardstream.ragged import Array, ceil_div
from shardstream.read.augmenting import Augmenter
from shardstream.read.costs import SampleCosts

# A larger source is estimated from this many blocks, which bounds the time of opening it.
MAX_COUNTED_BLOCKS = 64
# An augmentation may be slow, so it is applied to at most this many samples of a block.
_MAX_AUGMENTED_SAMPLES = 256
_BATCH_TOKENS = 2**16


class LossTokenCounter:
    """Counts the loss tokens of the samples that `stats` keeps, after any augmentation."""

    def __init__(self, costs: SampleCosts, stats: LengthStats, augmenter: Augmenter | None) -> None:
        if not costs.collator.layout:
            raise OptionError(
                'by="loss_tokens" counts the labels of a layout, so it needs max_tokens or '
                'batch_size. For single samples, pass by="tokens".'
            )
        self._costs = costs
        self._stats = stats
        self._augmenter = augmenter
        self._collators = [
            _create_padded_collator(costs.collator, variant)
            for variant in range(len(costs.collator.costs))
        ]
        # By cost: a sample's size, to which the estimate takes its loss tokens to be proportional.
        max_length = stats.options.max_length or NO_LIMIT
        self._sizes = np.arange(len(stats.is_kept)).clip(1, max_length) * stats.is_kept
        self._block_sizes = stats.histograms.sum_by_block(self._sizes)

    def count_by_source(self) -> list[int]:
        """Return the count of each source, which is the same in every process."""
        block_ranges = pairwise(self._costs.data.source_bounds.tolist())
        return [self._count_source(first, stop) for first, stop in block_ranges]

    def _count_source(self, first_block: int, stop_block: int) -> int:
        block_indices = first_block + np.flatnonzero(self._block_sizes[first_block:stop_block])
        # By counted block: the size of the data that it represents.
        weights = self._block_sizes[block_indices]
        if len(block_indices) > MAX_COUNTED_BLOCKS:
            # The blocks at evenly spaced tokens represent each dataset of a list in proportion.
            stride = int(weights.sum()) // MAX_COUNTED_BLOCKS
            positions = np.arange(MAX_COUNTED_BLOCKS) * stride + stride // 2
            chosen = block_indices[weights.cumsum().searchsorted(positions, "right")]
            block_indices, hit_counts = np.unique(chosen, return_counts=True)
            weights = hit_counts * stride
        blocks = self._costs.data.read_blocks(block_indices)
        total = 0
        for index, block, weight in zip(block_indices, blocks, weights.tolist(), strict=True):
            token_count, size = self._count_block(int(index), block)
            total += token_count * weight // size
        return total

    def _count_block(self, block_index: int, block: Block) -> tuple[int, int]:
        """Return the loss tokens of some or all of a block's kept samples, and their size."""
        costs = self._costs.compute_block_costs(block_index, block)
        rows = self._stats.get_kept_rows(block_index, costs, by_cost=False)
        if self._augmenter:
            rows = rows[:: ceil_div(len(rows), _MAX_AUGMENTED_SAMPLES)]
        size = int(self._sizes.take(costs[rows], mode="clip").sum())
        block_indices = np.array([block_index])
        blocks = [block]
        if self._augmenter:
            augmented = self._augmenter.augment_window(
                WindowContents(block_indices), blocks, rows, 0, self._stats.options
            )
            blocks = augmented.build_blocks(None)
            rows = augmented.rows
        [variant] = self._costs.get_block_variants(block_indices)
        return _count_rows(Window(self._collators[variant], blocks), rows), size


def _create_padded_collator(collator: Collator, variant: int) -> Collator:
    """Return a collator with the same labels for the schema `variant`, and for any batch size."""
    if collator.schema_collators:
        collator = collator.schema_collators[variant]
        variant = 0
    assert collator.layout
    overrides: dict[str, Any] = {"padding": "longest", "shapes": (), "rows_multiple_of": 1}
    for keyword in ("pack", "padding_free"):
        if hasattr(collator.layout, keyword):
            overrides[keyword] = False
    options = collator.options
    padded_options = BatchingConfig(
        batch_size=1, max_length=options.max_length, too_long=options.too_long, rules=options.rules
    )
    layout = replace(collator.layout, **overrides)
    return Collator(layout, [collator.schemas[variant]], padded_options)


def _count_rows(window: Window, rows: Array) -> int:
    """Return the loss tokens of `rows`, which are collated in order of length to limit padding."""
    side_lengths = [side.lengths.take(rows) for side in window.sequences.values()]
    widths = np.max(side_lengths, 0).clip(1, _BATCH_TOKENS)
    counts = np.bincount(widths)
    sizes = compute_greedy_sizes(counts, _BATCH_TOKENS // np.arange(len(counts)).clip(1))
    batches = window.iter_batches(rows[np.argsort(widths)[::-1]], sizes)
    return sum(int(token_counts.sum()) for _, token_counts in batches)
