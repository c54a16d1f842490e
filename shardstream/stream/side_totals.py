"""Measuring the start of a stream, for the budgets of its padding-free batches."""

import copy
from contextlib import closing
from dataclasses import replace
from itertools import islice

from shardstream.errors import OptionError
from shardstream.integrations import RankInfo
from shardstream.layouts.bi_encoder import BiEncoder
from shardstream.layouts.seq2seq import Seq2Seq
from shardstream.loader.ranks import Worker
from shardstream.plan.rules import OrderRules
from shardstream.stream.bucketing import Bucketing
from shardstream.stream.pipeline import Pipeline
from shardstream.stream.sources import IterableSource
from shardstream.stream.stages import Items, IteratorTransform, Lane, Stage

_MEASURED_ITEMS = 2**13


def add_side_totals(bucketing: Bucketing, pipeline: Pipeline) -> Bucketing:
    """Return `bucketing` with the side totals of the first items of `pipeline`, if it can use them.

    They are read as by a single process in epoch 0, so every rank, worker and run gets the same.
    """
    if not (_can_have_unequal_budgets(bucketing) and _can_read_again(pipeline)):
        return bucketing
    # A shuffle changes no length. Limiting the source bounds the reading for a selective filter.
    limit = Stage("limit", IteratorTransform(_take_first_items))
    stages = [stage for stage in pipeline.stages if stage.makes_batches or not stage.shuffles]
    if stages and isinstance(pipeline.source, IterableSource):
        # A stage may modify the list's items in place, and the epoch would then apply it twice.
        stages.insert(0, Stage("copy", IteratorTransform(_copy_items)))
    start = replace(pipeline, stages=(limit, *stages, limit), epoch_steps=None)
    # A shuffled lane interleaves several files.
    lane = Lane(RankInfo(0, 1), Worker(), pipeline.seed, 0, is_shuffled=True, rules=OrderRules())

    def measure_totals() -> dict[str, int]:
        with closing(start.run(lane)) as items:
            return bucketing.sum_side_tokens(items, lane)

    side_totals = measure_totals()
    can_drop_items = any(stage.max_buffered_items is not None for stage in stages)
    # A filter of duplicates, for example, would drop the measured samples from the epoch.
    if can_drop_items and measure_totals() != side_totals:
        raise OptionError(
            "bucket read the start of the stream twice, to derive the padding-free widths, and got "
            "different samples. So an earlier stage keeps state between passes, or is random. Pass "
            "a generator function to apply, and create the state or a seeded generator in it."
        )
    return replace(bucketing, side_totals=side_totals)


def _can_have_unequal_budgets(bucketing: Bucketing) -> bool:
    layout = bucketing.layout
    if not (isinstance(layout, Seq2Seq | BiEncoder) and layout.padding_free):
        return False
    # Without a lower limit, a later sample may need all of `max_tokens` on any side.
    max_tokens = bucketing.options.max_tokens or 0
    return (bucketing.options.max_length or max_tokens) < max_tokens


def _can_read_again(pipeline: Pipeline) -> bool:
    """Return whether all ranks have the same source, and reading it consumes nothing."""
    source = pipeline.source
    is_shared = pipeline.split in ("auto", "all")
    return is_shared and not (source.is_single_pass or source.runs_user_code)


def _take_first_items(items: Items) -> Items:
    return islice(items, _MEASURED_ITEMS)


def _copy_items(items: Items) -> Items:
    return map(copy.deepcopy, items)
