"""The forecast of an epoch, from its plan and from a sample of its windows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import numpy as np

from shardstream.plan.batcher import WindowContents, WindowPlan
from shardstream.plan.cursor import Cursor
from shardstream.plan.measurements import CutRequest
from shardstream.plan.options import BatchingConfig
from shardstream.plan.schedule import Schedule, TaskGroup
from shardstream.plan.updates import UpdateSchedule
from shardstream.ragged import Array
from shardstream.read.reader import DatasetReader
from shardstream.read.windows import WindowReader

_MEASURED_WINDOWS = 2
# Limits on the simulation, which keep its time independent of the size of the run.
_MAX_IO_RANKS = 8
_MAX_BUSY_RANKS = 128
_MAX_BUSY_STEPS = 256
# A worker's peak memory in window sizes, as measured by the benchmarks: two windows with their
# indexes, and the blocks and sort keys of a third.
_BASE_MEMORY_FACTOR = 6
_EXTRA_WINDOW_MEMORY_FACTOR = 2  # for each additional window that is loaded at the same time


@dataclass(frozen=True)
class Forecast:
    """The figures of one epoch. The field names are the keys of `shardstream plan --json`."""

    steps: int
    samples: int
    dropped: int
    truncated: int
    windows: int
    measured_samples: int  # the sample size of the next four figures
    padding: float  # as a fraction of all cells
    shapes: int  # the distinct combinations of the shapes of a batch's rows
    batch_samples: dict[str, int]  # the minimum, median and maximum of samples per batch
    busy_share: float  # the mean work of a step's ranks, divided by the maximum
    worker_memory_bytes: int
    rank_bytes: int
    rank_requests: int
    copies: float  # the bytes that all ranks read, divided by the dataset's size


@dataclass
class Measurements:
    """Totals over the batches of the measured windows."""

    token_count: int = 0
    cell_count: int = 0
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    batch_sizes: list[int] = field(default_factory=list)
    # For each window, the work of its batches in length order.
    work: list[Array] = field(default_factory=list)

    @property
    def padding(self) -> float:
        return 1 - self.token_count / self.cell_count


def forecast_epoch(
    reader: DatasetReader,
    measurements: Measurements,
    world_size: int,
    lane_count: int,
    step_multiple: int,
) -> Forecast:
    """Forecast epoch 0 of `reader` on `world_size` ranks with `lane_count` lanes each.

    `measurements` is the result of `measure_windows(reader)`. The step count is a multiple of
    `step_multiple`. The figures for a rank are means over a sample of ranks, and exclude the
    requests that open the dataset.
    """
    start = Cursor(0).with_topology(reader.get_topology(world_size, lane_count, step_multiple))
    estimator = _WorkEstimator(reader, start, measurements.work)
    schedule = estimator.build_schedule()
    plan = schedule.plan

    sampled_ranks = _sample_ranks(world_size, _MAX_IO_RANKS)
    request_sizes: list[int] = []
    peak_memory_bytes = 0
    for rank in sampled_ranks:
        for lane in range(lane_count):
            planning = schedule.list_windows(rank, lane, lane_count)
            window_indices, loaded_count = estimator.run_planning(planning)
            memory_factor = _BASE_MEMORY_FACTOR + _EXTRA_WINDOW_MEMORY_FACTOR * (loaded_count - 1)
            for window_index in window_indices:
                blocks = plan.get_contents(window_index).blocks
                request_sizes += reader.data.get_request_sizes(blocks)
                window_bytes = int(reader.stats.block_bytes[blocks].sum())
                peak_memory_bytes = max(peak_memory_bytes, memory_factor * window_bytes)

    rank_bytes = sum(request_sizes) // len(sampled_ranks)
    shards = [shard for member in reader.data.members for shard in member.stored.shards]
    batch_sizes = measurements.batch_sizes
    return Forecast(
        steps=schedule.step_count,
        samples=plan.planner.sample_count,
        dropped=reader.counts.dropped_count,
        truncated=reader.counts.truncated_count,
        windows=len(plan.window_starts) - 1,
        measured_samples=sum(batch_sizes),
        padding=measurements.padding,
        shapes=len(measurements.shapes),
        batch_samples={
            "least": min(batch_sizes),
            "median": int(np.median(batch_sizes)),
            "most": max(batch_sizes),
        },
        busy_share=_estimate_busy_fraction(schedule, estimator),
        worker_memory_bytes=peak_memory_bytes,
        rank_bytes=rank_bytes,
        rank_requests=round(len(request_sizes) / len(sampled_ranks)),
        copies=rank_bytes * world_size / sum(shard.bytes for shard in shards),
    )


def measure_windows(reader: DatasetReader) -> Measurements:
    """Read the first windows of epoch 0, and measure their batches."""
    # Windows do not depend on the topology.
    start = Cursor(0).with_topology(reader.get_topology(1, 1, 1))
    plan = WindowReader(reader, start).build_schedule().plan
    measurements = Measurements()
    window_count = len(plan.window_starts) - 1
    for window_index in range(min(_MEASURED_WINDOWS, window_count)):
        is_empty = plan.window_starts[window_index] == plan.window_starts[window_index + 1]
        if is_empty:
            break
        # A new reader for each window releases the previous one's memory.
        window_reader = WindowReader(reader, start)
        window_plan = window_reader.run_planning(plan.plan_window(window_index))
        loaded = window_reader.load_window(window_index, window_plan)
        batches = loaded.take_ranges(window_plan.starts, window_plan.sizes)
        placements = batches.window.place_rows(batches.rows, batches.range_sizes)
        for placement in placements:
            measurements.token_count += int(placement.lengths.sum())
            measurements.cell_count += int(placement.shapes.prod(1).sum())
        shapes = np.hstack([placement.shapes for placement in placements])
        measurements.shapes.update(map(tuple, shapes.tolist()))
        measurements.batch_sizes += batches.range_sizes.tolist()
        work = batches.window.estimate_work(batches.rows, batches.range_sizes)
        measurements.work.append(work[np.argsort(window_plan.starts)])
    return measurements


def _sample_ranks(world_size: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced ranks."""
    ranks = np.linspace(0, world_size - 1, max_count).astype(int)
    return list(np.unique(ranks).tolist())


class _WorkEstimator(WindowReader):
    """Estimates the work of any window from `measured_work`, without reading that window."""

    def __init__(
        self, reader: DatasetReader, start: Cursor, measured_work: Sequence[Array]
    ) -> None:
        super().__init__(reader, start)
        self._measured_work = measured_work

    def fill_window(self, request: CutRequest, options: BatchingConfig) -> WindowContents:
        """Give all padding-free batches about the same number of samples."""
        assert request.contents.sizes is not None
        sample_count = request.contents.sizes.sum()
        bounds = np.arange(request.max_batches + 1) * sample_count // request.max_batches
        return replace(request.contents, sizes=np.diff(bounds))

    def measure_work(self, window_index: int, plan: WindowPlan) -> Array:
        """Give each batch the work of the batch at its length quantile in a measured window."""
        work = self._measured_work[window_index % len(self._measured_work)]
        # A window's rows are sorted by length, so a batch's start gives its length order.
        sorted_indices = np.argsort(np.argsort(plan.starts))
        return work.take(sorted_indices * len(work) // len(sorted_indices))


def _estimate_busy_fraction(schedule: Schedule | UpdateSchedule, reader: WindowReader) -> float:
    """Return the mean work of the ranks divided by the maximum, over the first steps."""
    world_size, lane_count, _ = schedule.topology
    # The shape is (ranks, steps).
    work = []
    for rank in _sample_ranks(world_size, _MAX_BUSY_RANKS):
        groups = reader.iterate_tasks(schedule, rank, 0, lane_count)
        step_work = chain.from_iterable(_estimate_step_work(group, reader) for group in groups)
        work.append(list(islice(step_work, _MAX_BUSY_STEPS)))
    # Ranks synchronize at every step, so a step lasts as long as its slowest rank.
    return float(np.mean(work, axis=0).sum() / np.max(work, axis=0).sum())


def _estimate_step_work(group: TaskGroup, reader: WindowReader) -> list[float]:
    """Return the work of each batch of `group`, in step order."""
    work_by_task = []
    for task in group.tasks:
        window_plan = task.window
        # A task's batch may be a slice of a planned batch, and gets work in proportion to its size.
        order = np.argsort(window_plan.starts)
        batch_indices = order[window_plan.starts[order].searchsorted(task.starts, "right") - 1]
        work = reader.measure_work(task.window_index, window_plan)[batch_indices]
        work_by_task.append(iter(work * task.sizes / window_plan.sizes[batch_indices]))
    if len(group.task_indices) == 0:
        # The group has a single task, so there is nothing to interleave.
        return list(work_by_task[0])
    return [next(work_by_task[task_index]) for task_index in group.task_indices]
