"""An epoch of a mix that is not shuffled: source after source, each in write order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardstream.errors import OptionError
from shardstream.format.lengths import Histograms
from shardstream.plan.batcher import WindowContents
from shardstream.plan.epoch import EpochPlan, LengthStats, PlainEpochPlan, PlainEpochPlanner
from shardstream.ragged import Array, compute_offsets, concatenate_ranges, downcast_unsigned

# Every repetition of a block takes memory in the plan.
_MAX_BLOCKS = 2**22


class SourceRun(NamedTuple):
    """The blocks that an epoch reads of one source. They repeat if the source is upsampled."""

    blocks: Array
    # The samples to take from the last block, or None if the run ends where the source does.
    last_block_samples: int | None


def list_source_runs(stats: LengthStats, bounds: Array, counts: Sequence[int]) -> list[SourceRun]:
    """Return the runs of `counts[i]` samples of each source, whose blocks start at `bounds[i]`."""
    runs = []
    for (first, stop), count in zip(pairwise(bounds.tolist()), counts, strict=True):
        if not count:
            continue
        blocks = first + np.flatnonzero(stats.block_samples[first:stop])
        block_starts = compute_offsets(stats.block_samples[blocks])
        sample_count = int(block_starts[-1])
        pass_count, last_sample = divmod(count - 1, sample_count)
        if pass_count * len(blocks) > _MAX_BLOCKS:
            raise OptionError(
                f"shuffle=False cannot repeat a source {pass_count:,} times. Pass shuffle=True."
            )
        last_block = int(block_starts.searchsorted(last_sample, "right")) - 1
        last_block_samples = None
        if count % sample_count:
            last_block_samples = last_sample + 1 - int(block_starts[last_block])
        repeated_blocks = np.resize(blocks, pass_count * len(blocks) + last_block + 1)
        runs.append(SourceRun(repeated_blocks, last_block_samples))
    return runs


class InOrderEpochPlanner(PlainEpochPlanner):
    """Plans a mix as one list of blocks, in which each repetition counts as a separate block.

    Args:
        stats: The statistics of the stored blocks.
        runs: The result of `list_source_runs`.
        block_costs: By block index, the sample costs of each run's partial last block.
    """

    def __init__(
        self, stats: LengthStats, runs: Sequence[SourceRun], block_costs: Mapping[int, Array]
    ) -> None:
        histograms = []
        pass_indices = []
        for blocks, last_block_samples in runs:
            pass_indices.append(np.arange(len(blocks)) // len(set(blocks.tolist())))
            if last_block_samples is None:
                histograms.append(stats.histograms.take(blocks))
                continue
            costs = block_costs[int(blocks[-1])]
            kept_costs = costs[stats.are_kept(costs)]
            histograms.append(stats.histograms.take(blocks[:-1]))
            histograms.append(Histograms.from_block(kept_costs[:last_block_samples]))
        self.stored_stats = stats
        # By planned block: the stored block, and the pass over its source.
        self.stored_blocks = np.concatenate([run.blocks for run in runs])
        self.pass_indices = np.concatenate(pass_indices)
        super().__init__(stats.select_blocks(self.stored_blocks, Histograms.join(histograms)))

    def plan_epoch(self, epoch: int, batch_count: int) -> EpochPlan:
        return _InOrderEpochPlan(self, epoch, batch_count)


class _InOrderEpochPlan(PlainEpochPlan):
    planner: InOrderEpochPlanner

    def _build_contents(self, window_index: int, start: int, stop: int) -> WindowContents:
        planner = self.planner
        contents = super()._build_contents(window_index, start, stop)
        # A window loads each stored block once, however often it repeats.
        blocks, inverse = np.unique(planner.stored_blocks[contents.blocks], return_inverse=True)
        block_starts = compute_offsets(planner.stored_stats.block_samples[blocks])
        sizes = planner.stats.block_samples[contents.blocks]
        indices = concatenate_ranges(block_starts[inverse], sizes)
        pass_indices = downcast_unsigned(planner.pass_indices[contents.blocks]).repeat(sizes)
        if contents.indices is not None:
            indices = indices[contents.indices]
            pass_indices = pass_indices[contents.indices]
        return replace(contents, blocks=blocks, indices=indices, pass_indices=pass_indices)
