"""The steps of opening a dataset that an earlier state version did differently."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from shardstream.augment.base import BlockFunction, Fallback
from shardstream.batch.layout import Layout
from shardstream.format.lengths import Histograms
from shardstream.format.schema import Schema
from shardstream.plan.cycles import Cycles
from shardstream.plan.epoch import EpochPlanner, LengthStats
from shardstream.plan.in_order import InOrderEpochPlanner, list_source_runs
from shardstream.plan.phases import Phases
from shardstream.ragged import Array
from shardstream.read.context import ContextView
from shardstream.read.costs import SampleCosts
from shardstream.read.fields import StoredTokenizers
from shardstream.read.holdout import Member, find_leak, mark_held_out
from shardstream.read.special_tokens import find_misplaced_tokens
from shardstream.read.splitting import SplitView
from shardstream.sources.mask import BitMask
from shardstream.sources.mix import Mix, SourceSize
from shardstream.sources.source import Split
from shardstream.sources.view import MemberSource

# Binds an augmentation to a schema and to the names of the fields that the layout reads.
AugmentBinder = Callable[[Schema, Sequence[str]], BlockFunction]


class OrderPolicy:
    """The current behaviour. `read/legacy_orders.py` overrides it for earlier state versions."""

    compares_exactly = True  # whether `where` compares floats as float64
    checks_class_conditions = True  # whether an ambiguous `where` on classes raises

    def mark_held_out(
        self, split: Split, members: Sequence[Member], masks: Sequence[BitMask]
    ) -> list[BitMask]:
        """Return each member's mask of held-out samples, among those that `masks` selects."""
        return mark_held_out(split, members, masks)

    def find_error(
        self,
        sources: Mapping[str, Sequence[Member]],
        tokenizers: StoredTokenizers,
        layout: Layout | None,
    ) -> str | None:
        """Return a message if a source misplaces a prefix or a tag, or reads held-out samples."""
        for members in sources.values():
            for member in members:
                message = find_misplaced_tokens(member.view, tokenizers, layout)
                if message:
                    return message
        return find_leak(sources)

    def prepare_augmented_split(self, view: SplitView) -> SplitView:
        """Return the view that an augmented source reads under `too_long="split"`."""
        return view.with_stored_fields()

    def bind_augment(
        self, bind: AugmentBinder, fallback: Fallback, member: MemberSource, names: Sequence[str]
    ) -> tuple[BlockFunction, Fallback]:
        """Return the function that augments a member's blocks, and its fallback."""
        if isinstance(member, ContextView):
            function = bind(member.sentences.schema, member.list_input_names(names))
            return partial(member.augment_sentences, function), fallback
        if not isinstance(member, SplitView):
            return bind(member.schema, names), fallback
        function = bind(member.unsplit.schema, member.row_fields)
        # Splitting promises that no token is lost, so an augmented piece must not be truncated.
        return partial(member.augment_pieces, function), fallback._replace(avoids_truncation=True)

    def estimate_block_sizes(self, costs: SampleCosts, histograms: Histograms) -> Array:
        """Return the block table by whose `raw_bytes` windows are sized."""
        return costs.estimate_block_sizes(histograms)

    def create_mix_planner(
        self, mix: Mix, stats: LengthStats, sizes: Sequence[SourceSize], costs: SampleCosts
    ) -> EpochPlanner | Phases:
        """Return the planner of a mix's epochs. `sizes` are those of its sources."""
        bounds = costs.data.source_bounds
        if stats.options.shuffle or stats.options.one_source_per_batch:
            return Phases(mix, Cycles(stats, bounds, mix.find_first_epochs()), sizes)
        sample_counts = mix.compute_counts(*mix.compute_shares(sizes, 0))
        runs = list_source_runs(stats, bounds, sample_counts)
        # A histogram does not give the costs of a block's first samples, so the block is read.
        block_costs = {}
        for run in runs:
            if run.last_block_samples is not None:
                block_index = int(run.blocks[-1])
                [block] = costs.data.read_blocks(np.array([block_index]))
                block_costs[block_index] = costs.compute_block_costs(block_index, block)
        return InOrderEpochPlanner(stats, runs, block_costs)

    def is_recorded(self, key: str) -> bool:
        """Return whether a state's options have `key` where it applies."""
        return True
