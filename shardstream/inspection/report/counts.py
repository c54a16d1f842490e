"""The numbers of a report: lengths, dropped samples, and the shares of a mix."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from shardstream.inspection.length_distribution import LengthDistribution, summarize_lengths
from shardstream.plan.cursor import Cursor
from shardstream.plan.in_order import InOrderEpochPlanner
from shardstream.plan.mixed import MixedEpochPlanner
from shardstream.ragged import Array, compute_offsets
from shardstream.read.reader import DatasetReader
from shardstream.read.splitting import SplitView
from shardstream.read.windows import WindowReader
from shardstream.storage.shards import Snapshot

_MAX_BINS = 40
_MAX_SHARE_WINDOWS = 5
_MAX_SHARE_INTERVALS = 20


class DropCount(NamedTuple):
    """`count` of the `total` samples that reached `stage` were affected for `reason`."""

    stage: str
    reason: str
    sample_count: int
    total: int


class SourceCount(NamedTuple):
    name: str
    size: int  # the samples that the options keep
    epoch_count: int


class ShareInterval(NamedTuple):
    """Consecutive batches of an epoch."""

    start_fraction: float
    counts: Array  # the samples of each source


def measure_lengths(reader: DatasetReader) -> dict[str, LengthDistribution]:
    """Return by title the histogram of all samples' longest rows, and of a window's rows."""
    counts = reader.stats.counts
    max_length = reader.options.max_length
    if max_length and len(counts) > max_length:
        counts = np.append(counts[:max_length], counts[max_length:].sum())
    templates = reader.collator.templates[0]
    names = [name for name, template in templates.items() if not template.is_mask]
    if len(names) == 1:
        return {"All samples": _summarize_counts(counts)}
    histograms = {"Longest row, in all samples": _summarize_counts(counts)}

    window_reader = WindowReader(reader, _get_single_rank_start(reader))
    window_plan = window_reader.run_planning(window_reader.build_schedule().plan.plan_window(0))
    loaded = window_reader.load_window(0, window_plan)
    for name in names:
        lengths = loaded.window.sequences[name].lengths.take(loaded.rows)
        side_counts = np.bincount(lengths.astype(np.int64))
        histograms[f"{name}, in the first window"] = _summarize_counts(side_counts)
    return histograms


def _summarize_counts(counts: Array) -> LengthDistribution:
    """Summarize `counts`, which has the number of samples of each length from 0."""
    return summarize_lengths(np.arange(len(counts)), counts, _MAX_BINS)


def count_drops(reader: DatasetReader) -> list[DropCount]:
    """Return what the writer's filters, each `Source` and the batching options removed."""
    views = [
        member.unsplit if isinstance(member, SplitView) else member
        for member in reader.data.members
    ]
    # Several sources may read one dataset.
    datasets = {view.stored.shards[0]: view.stored for view in views}.values()
    filtered: Counter[str] = Counter()
    for dataset in datasets:
        if isinstance(dataset, Snapshot):
            filtered.update(dataset.manifest.filtered)
    record_count = filtered.total() + sum(dataset.sample_count for dataset in datasets)
    drops = [
        DropCount("Writing", reason.replace("_", " "), count, record_count)
        for reason, count in filtered.most_common()
    ]

    stored_count = sum(view.stored.sample_count for view in views)
    selected_count = sum(int(view.blocks["samples"].sum()) for view in views)
    undesirable_count = reader.resolved.undesirable.total
    unselected_count = stored_count - selected_count - undesirable_count
    drops.append(DropCount("Source", "not selected", unselected_count, stored_count))
    total = reader.data.sample_count + undesirable_count
    drops.append(DropCount("Batching", "label is false", undesirable_count, total))
    unusable_count = reader.counts.dropped_count - undesirable_count
    drops.append(DropCount("Batching", "too long, or nothing to learn", unusable_count, total))
    drops.append(DropCount("Batching", "truncated, but kept", reader.counts.truncated_count, total))
    return [drop for drop in drops if drop.sample_count]


def count_sources(reader: DatasetReader) -> list[SourceCount]:
    """Return the size of each source of a mix, and its samples in epoch 0."""
    bounds = reader.data.source_bounds
    sizes = np.diff(compute_offsets(reader.stats.block_samples)[bounds])
    planner = reader.planners.get_planner(Cursor(0))
    if isinstance(planner, InOrderEpochPlanner):
        block_sources = bounds.searchsorted(planner.stored_blocks, "right") - 1
        totals = np.bincount(block_sources, planner.stats.block_samples, minlength=len(sizes))
        epoch_counts = totals.astype(np.int64).tolist()
    else:
        assert isinstance(planner, MixedEpochPlanner)
        epoch_counts = list(planner.quotas.counts)
    return list(map(SourceCount, reader.source_names, sizes.tolist(), epoch_counts))


def measure_shares(reader: DatasetReader) -> list[ShareInterval]:
    """Count each source's samples in the batches of a few windows, spread over epoch 0."""
    start = _get_single_rank_start(reader)
    plan = WindowReader(reader, start).build_schedule().plan
    window_indices = np.flatnonzero(np.diff(plan.window_starts))
    chosen = np.linspace(0, len(window_indices) - 1, _MAX_SHARE_WINDOWS).round().astype(int)
    window_indices = window_indices[np.unique(chosen)]
    batch_counts = np.diff(plan.window_starts)[window_indices]

    intervals = []
    for window_index, batch_count in zip(window_indices.tolist(), batch_counts, strict=True):
        # A new reader for each window releases the previous one's memory.
        window_reader = WindowReader(reader, start)
        window_plan = window_reader.run_planning(plan.plan_window(window_index))
        loaded = window_reader.load_window(window_index, window_plan)
        interval_count = _MAX_SHARE_INTERVALS * batch_count // batch_counts.sum()
        all_batches = np.arange(len(window_plan.sizes))
        for batches in np.array_split(all_batches, np.clip(interval_count, 1, len(all_batches))):
            selection = loaded.take_ranges(window_plan.starts[batches], window_plan.sizes[batches])
            assert selection.sources is not None
            counts = np.bincount(selection.sources, minlength=len(reader.source_names))
            first_batch = plan.window_starts[window_index] + batches[0]
            intervals.append(ShareInterval(first_batch / plan.window_starts[-1], counts))
    return intervals


def _get_single_rank_start(reader: DatasetReader) -> Cursor:
    # Windows do not depend on the topology.
    return Cursor(0).with_topology(reader.get_topology(1, 1, 1))
