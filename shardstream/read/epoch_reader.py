"""The `EpochReader` of a `ShardDataset`: the windows of a plan, as batches or samples."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import count, starmap
from typing import Any

import numpy as np

from shardstream.batch.samples import iter_window_samples
from shardstream.errors import StateError
from shardstream.integrations import RankInfo
from shardstream.loader.items import Batch, Sample, make_batches
from shardstream.loader.protocol import DatasetCapabilities, EpochReader, Items
from shardstream.loader.ranks import RankResolver, Worker
from shardstream.loader.threads import prefetch_in_thread
from shardstream.plan.cursor import Cursor, Topology, parse_state
from shardstream.plan.options import BatchingConfig
from shardstream.plan.schedule import TaskGroup, WindowTask, count_steps
from shardstream.read.legacy_orders import get_reader_for_cursor
from shardstream.read.reader import DatasetReader
from shardstream.read.windows import LoadedWindow, WindowReader

# A worker sends items in chunks, which amortizes the cost of each transfer.
_CHUNK_TOKENS = 2**17
_MAX_CHUNK_BATCHES = 32
_CHUNK_SAMPLES = 256
# Without `max_tokens`, this estimates the size of a batch.
_ASSUMED_ROW_TOKENS = 128


def choose_chunk_size(options: BatchingConfig) -> int:
    """Return the number of items that a worker sends at a time under `options`."""
    if not options.yields_batches:
        return _CHUNK_SAMPLES
    batch_tokens = options.max_tokens or _ASSUMED_ROW_TOKENS * (options.batch_size or 1)
    return min(max(_CHUNK_TOKENS // batch_tokens, 1), _MAX_CHUNK_BATCHES)


class ShardEpochReader(EpochReader):
    """Seeks to any step through the plan, and reads only the windows from there on.

    Args:
        reader: The opened data.
        capabilities: How the dataset must be iterated.
        ranks: Determines the rank of this process.
    """

    def __init__(
        self, reader: DatasetReader, capabilities: DatasetCapabilities, ranks: RankResolver
    ) -> None:
        super().__init__(capabilities, ranks)
        self._reader = reader

    def read_lane(
        self, start: Cursor, rank: RankInfo, worker: Worker, skip_count: int = 0
    ) -> Items:
        # A DataLoader requests worker 0's batch first, also when resuming, so the lanes rotate.
        first_step = worker.id + skip_count * worker.lane_count
        window_reader = WindowReader(self._reader, start)
        groups = window_reader.read_task_groups(rank.rank, first_step, worker.lane_count)
        builder = self._make_item_builder(start, count(first_step + 1, worker.lane_count))
        # Each window is fetched and sorted while the one before it is consumed.
        with closing(prefetch_in_thread(groups, may_block=True)) as loaded_groups:
            # A loop variable would keep a consumed window in memory while the next one loads.
            for items in starmap(builder.build_items, loaded_groups):
                yield from items

    def read_item(self, cursor: Cursor, rank: RankInfo) -> Any:
        """Return the item that `rank` takes next from `cursor`. It reads only that one's window."""
        lane_count = cursor.segments[-1].lanes
        groups = WindowReader(self._reader, cursor).read_task_groups(rank.rank, 0, lane_count)
        group, windows = next(groups)
        return next(self._make_item_builder(cursor, count(1)).build_items(group, windows))

    def count_steps(self, cursor: Cursor) -> int:
        # An epoch that has not begun can be counted without planning it.
        if not cursor.steps:
            planner = get_reader_for_cursor(self._reader, cursor).planners.get_planner(cursor)
            return count_steps(planner, cursor.segments[-1].topology)
        schedule = WindowReader(self._reader, cursor).build_schedule()
        return schedule.step_count - cursor.segments[-1].steps

    def describe(self, cursor: Cursor) -> dict[str, Any]:
        return get_reader_for_cursor(self._reader, cursor).description.to_json(cursor)

    def load_state(self, state: Mapping[str, Any], strict: bool = True) -> Cursor:
        try:
            return super().load_state(state, strict)
        except StateError as error:
            saved_blocks = parse_state(state, is_stream=False).blocks or ()
            has_more_datasets = len(saved_blocks) < len(self._reader.data.members)
            if not (self._reader.inputs.mix and "mix" in state["options"] and has_more_datasets):
                raise
            remedy = (
                "A source that is added to a Mix must come last, and have the weight 0 in all "
                f"epochs that have begun. {error.remedy}"
            )
            raise StateError(error.problem, remedy=remedy) from None

    def get_topology(self, rank: RankInfo, lane_count: int) -> Topology:
        step_multiple = self.capabilities.step_multiple
        return self._reader.get_topology(rank.world_size, lane_count, step_multiple)

    def check_start(self, start: Cursor) -> None:
        # The constructor cannot check this, since a state of an earlier version must still finish.
        reader = get_reader_for_cursor(self._reader, start)
        reader.check_sources()
        # A missing value raises now, and not hours later when its window is read.
        data = reader.data
        block_counts = np.add.reduceat(
            reader.planners.get_block_mask(start), data.member_bounds[:-1], dtype=np.int64
        )
        for member, block_count in zip(data.members, block_counts.tolist(), strict=True):
            member.check_loaded_values(block_count)

    def _make_item_builder(self, start: Cursor, step_counts: Iterator[int]) -> _ItemBuilder:
        # All batches share this string, so a batch's state costs only a step count.
        start_state = json.dumps(self.dump_state(start))
        return _ItemBuilder(bool(self.capabilities.layout), start_state, step_counts)


class _ItemBuilder:
    """Builds one lane's items. A batch's state is the next of `step_counts` after `start_state`."""

    def __init__(self, yields_batches: bool, start_state: str, step_counts: Iterator[int]) -> None:
        self._yields_batches = yields_batches
        self._start_state = start_state
        self._step_counts = step_counts

    def build_items(self, group: TaskGroup, windows: list[LoadedWindow]) -> Iterator[Any]:
        """Return the items of `group` in step order. `windows` has the samples of each task."""
        items_by_task: list[Iterator[Any]]
        if self._yields_batches:
            items_by_task = list(map(self._build_batches, group.tasks, windows))
        else:
            items_by_task = list(map(_build_samples, group.tasks, windows))
        # `task_indices` interleaves several tasks. A group of one task has none.
        if not group.task_indices:
            return items_by_task[0]
        return (next(items_by_task[task_index]) for task_index in group.task_indices)

    def _build_batches(self, task: WindowTask, loaded: LoadedWindow) -> Iterator[Batch]:
        batches = make_batches(
            loaded.window, loaded.rows, loaded.range_sizes, loaded.indices, loaded.sources
        )
        filler_flags = task.is_filler.tolist()
        plan_keys = task.compute_batch_keys()
        for (batch, _), plan_key, is_filler in zip(batches, plan_keys, filler_flags, strict=True):
            batch.set_state(self._start_state, next(self._step_counts))
            batch._plan_key = plan_key
            if is_filler:
                batch.is_filler = True
                # A filler repeats a sample to keep the ranks in step, and must carry no loss
                # weight.
                batch.num_tokens = 0
            yield batch


def _build_samples(task: WindowTask, loaded: LoadedWindow) -> Iterator[Sample]:
    # Fillers come last.
    first_filler = len(loaded.rows) - int(task.is_filler.sum())
    sources = None
    if loaded.sources is not None:
        sources = loaded.sources.tolist()
    samples = iter_window_samples(loaded.window, loaded.rows, Sample)
    rows = zip(samples, loaded.indices.tolist(), task.compute_batch_keys(), strict=True)
    for row, (sample, index, plan_key) in enumerate(rows):
        sample.index = index
        sample._plan_key = plan_key
        if sources:
            sample.source = sources[row]
        if row >= first_filler:
            sample.is_filler = True
        yield sample
