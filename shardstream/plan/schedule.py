"""Which batches of an epoch each rank takes at each step, and each of its workers reads."""

from collections.abc import Generator, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from shardstream.errors import OptionError, StateError
from shardstream.plan.batcher import WindowPlan
from shardstream.plan.cursor import Cursor, Topology
from shardstream.plan.epoch import EpochPlan, EpochPlanner
from shardstream.plan.measurements import MeasurementRequest, Planning, WorkRequest
from shardstream.plan.shape import split_batches
from shardstream.ragged import Array, ceil_div, compute_offsets, concatenate_ranges

_MAX_UPDATE_BATCHES = 2**20


class PartialBatch(NamedTuple):
    """`size` rows of one batch of the plan, from `first_row` on."""

    batch: int
    first_row: int
    size: int
    is_filler: bool = False


@dataclass(frozen=True)
class BatchRanges:
    """Batches of the plan: `sizes[i]` full ones from each `starts[i]`, and then `partial`."""

    starts: Array
    sizes: Array
    partial: tuple[PartialBatch, ...] = ()

    @property
    def full_count(self) -> int:
        return int(self.sizes.sum())

    def select(self, starts: Array, stops: Array, partial: tuple[PartialBatch, ...]) -> BatchRanges:
        """Return the full batches at each `starts[i]:stops[i]` of these, and then `partial`."""
        is_nonempty = starts < stops
        starts = starts[is_nonempty]
        stops = stops[is_nonempty]
        # Intersect each selection with every range that it overlaps.
        bounds = compute_offsets(self.sizes)
        first_ranges = bounds.searchsorted(starts, "right") - 1
        range_counts = bounds.searchsorted(stops) - first_ranges
        indices = concatenate_ranges(first_ranges, range_counts)
        low = np.maximum(np.repeat(starts, range_counts), bounds[indices])
        high = np.minimum(np.repeat(stops, range_counts), bounds[indices + 1])
        return BatchRanges(self.starts[indices] + low - bounds[indices], high - low, partial)


@dataclass(frozen=True)
class WindowTask:
    """Batches to make from one window, in order, as slices of its arranged samples."""

    window_index: int
    window: WindowPlan
    starts: Array
    sizes: Array
    is_filler: Array

    def compute_batch_keys(self) -> list[int]:
        """Return an integer for each batch, which is the same whichever worker makes it."""
        return list((self.starts + (self.window_index << 32)).tolist())


class TaskGroup(NamedTuple):
    """Tasks whose batches are interleaved."""

    tasks: Sequence[WindowTask]
    # Batch `i` is the next one of `tasks[task_indices[i]]`. It is empty for a single task.
    task_indices: Sequence[int] = ()
    # The indices of the windows that should stay in memory for later groups.
    retained_windows: Set[int] = frozenset()


# The task groups of a lane, each after the requests that planning it needs.
type LanePlanning = Generator[TaskGroup | MeasurementRequest, Any]


def check_topology(topology: Topology) -> None:
    """Raise `OptionError` if one update of `topology` has too many batches to plan."""
    rank_count, _, step_multiple = topology
    if rank_count * step_multiple > _MAX_UPDATE_BATCHES:
        raise OptionError(
            f"world_size x step_multiple must be at most {_MAX_UPDATE_BATCHES:,}, got "
            f"world_size={rank_count:,} and step_multiple={step_multiple:,}. Pass the number of "
            "data-parallel ranks, and the gradient accumulation steps."
        )


def count_steps(planner: EpochPlanner, topology: Topology) -> int:
    """Return the steps that every rank of `topology` takes in a whole epoch of `planner`."""
    check_topology(topology)
    options = planner.options
    update_batches = options.global_batches or topology.ranks * topology.step_multiple
    if not options.drop_last:
        return ceil_div(planner.batch_count, update_batches) * topology.step_multiple
    update_count = planner.full_batch_count // update_batches
    if update_count:
        return update_count * topology.step_multiple
    if options.padding_free:
        raise OptionError(
            f"drop_last leaves no steps: an update needs {update_batches:,} batches, and there "
            f"are {planner.batch_count:,}. Omit drop_last, or lower max_tokens."
        )
    update_samples = (options.batch_size or 1) * update_batches
    raise OptionError(
        f"drop_last leaves no steps: an update needs {update_samples:,} samples, and there "
        f"are {planner.sample_count:,}. Omit drop_last, or lower batch_size."
    )


class Schedule:
    """The remainder of an epoch, cut into a range for each rank and a lane for each worker.

    A slot is one step of one rank, and slots are numbered by step and then by rank. Full batches
    fill the first slots and partial ones the last, so short batches and fillers end an epoch.

    Args:
        plan: The epoch's batches.
        remaining: Those that have not been delivered.
        topology: The ranks and lanes that deliver them.
        step_count: The steps in which they do so.
        previous: The schedule of the epoch's previous topology.
        completed_steps: The earlier steps that count towards the step multiple.
    """

    def __init__(
        self,
        plan: EpochPlan,
        remaining: BatchRanges,
        topology: Topology,
        step_count: int,
        previous: Schedule | None = None,
        completed_steps: int = 0,
    ) -> None:
        self.plan = plan
        self.topology = topology
        self.step_count = step_count
        self._remaining = remaining
        self._previous = previous
        self._completed_steps = completed_steps
        # Fitting is lazy: it may need measurements, and many callers only read `step_count`.
        self._fitted_batches: BatchRanges | None = None

    @classmethod
    def from_cursor(cls, planner: EpochPlanner, cursor: Cursor) -> Planning[Schedule]:
        """Return the schedule of the last segment of `cursor`, by replanning the earlier ones."""
        options = planner.options
        topology = cursor.segments[0].topology
        step_count = count_steps(planner, topology)
        batch_count = planner.batch_count
        # A padding-free window needs its whole quota, even if `drop_last` omits some of it.
        if not options.padding_free:
            batch_count = min(batch_count, step_count * topology.ranks)
        batch_size = options.fixed_rows
        spare_batch_count = 0
        if batch_size and options.drop_last and options.rules.restores_dropped_batches:
            # A later topology may have steps for these.
            spare_batch_count = planner.sample_count // batch_size - batch_count
            batch_count += spare_batch_count
        partial: tuple[PartialBatch, ...] = ()
        if batch_size and not options.drop_last and planner.sample_count % batch_size:
            partial = (PartialBatch(batch_count - 1, 0, planner.sample_count % batch_size),)
        all_batches = BatchRanges(np.array([0]), np.array([batch_count - len(partial)]), partial)
        plan = planner.plan_epoch(cursor.epoch, batch_count)
        plan.spare_batch_count = spare_batch_count
        schedule = cls(plan, all_batches, topology, step_count)
        for segment, next_segment in pairwise(cursor.segments):
            check_steps(cursor, segment.steps, schedule.step_count)
            yield from schedule._fit_batches()
            schedule = schedule._reschedule(segment.steps, next_segment.topology)
        check_steps(cursor, cursor.segments[-1].steps, schedule.step_count)
        return schedule

    @property
    def _batches(self) -> BatchRanges:
        assert self._fitted_batches is not None, "_fit_batches must run first"
        return self._fitted_batches

    def _fit_batches(self) -> Planning[None]:
        """Give `_batches` exactly one batch for each slot. Splitting never exceeds a budget."""
        if self._fitted_batches is not None:
            return
        remaining = self._remaining
        slot_count = self.step_count * self.topology.ranks
        extra_count = slot_count - remaining.full_count - len(remaining.partial)
        if extra_count <= 0:
            stops = np.array([remaining.full_count + extra_count])
            self._fitted_batches = remaining.select(np.array([0]), stops, remaining.partial)
            return
        chosen = yield from self._choose_batches_to_split(extra_count)
        parts = _split_parts(sorted([*remaining.partial, *chosen.values()]), extra_count)
        # Fillers take the slots for which there are too few rows.
        filler = PartialBatch(self.plan.batch_count - 1, 0, 1, is_filler=True)
        parts += [filler] * (len(remaining.partial) + len(chosen) + extra_count - len(parts))
        # The batches between the chosen ones stay full.
        gaps = np.array([-1, *sorted(chosen), remaining.full_count])
        self._fitted_batches = remaining.select(gaps[:-1] + 1, gaps[1:], tuple(parts))

    def _choose_batches_to_split(self, extra_count: int) -> Planning[dict[int, PartialBatch]]:
        """Return, by index, the last full batches that can be split into `extra_count` more."""
        plan = self.plan
        chosen: dict[int, PartialBatch] = {}
        # The search would otherwise plan all windows and find nothing.
        if not plan.planner.has_divisible_batches:
            return chosen
        partial = self._remaining.partial
        missing_rows = extra_count - sum(part.size - 1 for part in partial)
        # More batches give more even parts, but only those of the final steps may be short.
        update_batches = self.topology.ranks * self.topology.step_multiple
        min_count = min(extra_count, update_batches - extra_count) - len(partial)
        index = self._remaining.full_count
        runs = reversed(list(_split_by_window(plan, self._remaining)))
        for window_index, window_runs in groupby(runs, itemgetter(0)):
            if plan.options.fixed_rows:  # balancing then changes no batch's size
                window = yield from plan.plan_window(window_index)
            else:
                window = yield from self._plan_previous_window(window_index)
            for _, run in window_runs:
                for batch in reversed(run):
                    index -= 1
                    size = int(window.sizes[batch - plan.window_starts[window_index]])
                    if size <= 1:
                        continue
                    if missing_rows <= 0 and len(chosen) >= min_count:
                        return chosen
                    chosen[index] = PartialBatch(batch, 0, size)
                    missing_rows -= size - 1
        return chosen

    @cached_property
    def _lane_bounds(self) -> Array:
        """The bounds of the lanes among the full batches, ordered by rank and then by lane."""
        rank_count, lane_count, _ = self.topology
        # Of `n` items that go round-robin to `k` owners, owner `i` gets `ceil((n - i) / k)`.
        rank_sizes = ceil_div(self._batches.full_count - np.arange(rank_count), rank_count)
        lane_sizes = ceil_div(rank_sizes[:, None] - np.arange(lane_count), lane_count)
        return compute_offsets(lane_sizes.ravel())

    def _plan_previous_window(self, window_index: int) -> Planning[WindowPlan]:
        """Return a window's plan after the reordering by all earlier topologies."""
        if self._previous:
            return self._previous._plan_window(window_index)
        return self.plan.plan_window(window_index)

    def _plan_window(self, window_index: int) -> Planning[WindowPlan]:
        """Return a window's plan. With `balance`, its batches are matched to their steps."""
        window = yield from self._plan_previous_window(window_index)
        if not self.plan.options.balance or self.topology.ranks == 1:
            return window
        batches, steps = self._find_scheduled(window_index)
        if not len(batches):
            return window
        work = yield WorkRequest(window_index, window)
        return window.match_batches(batches, self.plan.compute_step_keys(steps), work)

    def _find_scheduled(self, window_index: int) -> tuple[Array, Array]:
        """Return the indices in a window of the full batches that it delivers, and their steps."""
        start, stop = self.plan.window_starts[window_index : window_index + 2]
        batches = self._batches
        low = batches.starts.clip(start, stop)
        high = (batches.starts + batches.sizes).clip(start, stop)
        first_indices = compute_offsets(batches.sizes)[:-1] + low - batches.starts
        steps = self._get_steps(concatenate_ranges(first_indices, high - low))
        return concatenate_ranges(low - start, high - low), steps

    def _get_steps(self, indices: Array) -> Array:
        """Return the step that delivers the full batch at each of `indices`."""
        lane_count = self.topology.lanes
        lanes = self._lane_bounds.searchsorted(indices, "right") - 1
        return np.asarray((indices - self._lane_bounds[lanes]) * lane_count + lanes % lane_count)

    def _reschedule(self, step: int, topology: Topology) -> Schedule:
        """Return a schedule for `topology` of the batches from `step` on."""
        check_topology(topology)
        options = self.plan.options
        delivered_partial_count = max(0, step * self.topology.ranks - self._batches.full_count)
        undelivered = self._batches.partial[delivered_partial_count:]
        partial = tuple(part for part in undelivered if not part.is_filler)
        remaining = self._batches.select(*self._get_lane_ranges(step), partial)
        if options.drop_last and options.rules.restores_dropped_batches:
            dropped = self._remaining.select(
                np.array([self._batches.full_count]), np.array([self._remaining.full_count]), ()
            )
            starts = np.append(remaining.starts, dropped.starts)
            remaining = BatchRanges(starts, np.append(remaining.sizes, dropped.sizes), partial)
        batch_count = remaining.full_count + len(partial)
        multiple = topology.step_multiple
        # Under another multiple, the training loop restarts its count of steps in an update.
        completed_steps = 0
        if multiple == self.topology.step_multiple:
            completed_steps = self._completed_steps + step
        if options.drop_last:
            total_steps = (completed_steps + batch_count // topology.ranks) // multiple * multiple
            total_steps = max(completed_steps, total_steps)
        else:
            total_steps = completed_steps + ceil_div(batch_count, topology.ranks)
            total_steps = ceil_div(total_steps, multiple) * multiple
        step_count = total_steps - completed_steps
        return type(self)(self.plan, remaining, topology, step_count, self, completed_steps)

    def plan_tasks(self, rank: int, step: int, lane_count: int) -> LanePlanning:
        """Yield the tasks of `rank` for `step`, and for every `lane_count`th step after it."""
        yield from self._fit_batches()
        for window_index, pairs in groupby(self._iterate_parts(rank, step), itemgetter(0)):
            window = yield from self._plan_window(window_index)
            parts = [part for _, part in pairs]
            first_batch = self.plan.window_starts[window_index]
            yield TaskGroup([_build_task(window_index, window, first_batch, parts)])

    def list_windows(
        self, rank: int, step: int, lane_count: int
    ) -> Planning[tuple[list[int], int]]:
        """Return the windows of `plan_tasks` with these arguments, and how many it retains."""
        yield from self._fit_batches()
        pairs = self._iterate_parts(rank, step)
        return [window_index for window_index, _ in groupby(pairs, itemgetter(0))], 1

    def _iterate_parts(self, rank: int, step: int) -> Iterator[tuple[int, range | PartialBatch]]:
        """Yield the batches of the lane of `step` from there on, with their window indices."""
        batches = self._get_lane_batches(rank, step)
        yield from _split_by_window(self.plan, batches)
        for part in batches.partial:
            yield self.plan.find_window(part.batch), part

    def _get_lane_batches(self, rank: int, step: int) -> BatchRanges:
        """Return the batches of `rank` from `step` on in its lane, `step % lane_count`."""
        rank_count, lane_count, _ = self.topology
        partial = []
        for slot, part in enumerate(self._batches.partial, self._batches.full_count):
            slot_step, slot_rank = divmod(slot, rank_count)
            if slot_rank == rank and slot_step >= step and (slot_step - step) % lane_count == 0:
                partial.append(part)
        starts, stops = self._get_lane_ranges(step)
        lane = [rank * lane_count + step % lane_count]
        return self._batches.select(starts[lane], stops[lane], tuple(partial))

    def _get_lane_ranges(self, step: int) -> tuple[Array, Array]:
        """Return, by lane, the start and the stop of its full batches from `step` on."""
        rank_count, lane_count, _ = self.topology
        delivered_counts = np.tile(ceil_div(step - np.arange(lane_count), lane_count), rank_count)
        return self._lane_bounds[:-1] + delivered_counts, self._lane_bounds[1:]


class SharedWindowSchedule(Schedule):
    """All ranks share each lane, and a step takes its next batch for each rank.

    A step's batches then lie in one window, so each rank sees all texts of the step, but reads
    every window. It requires `drop_last`, under which there are no partial batches.
    """

    @cached_property
    def _lane_bounds(self) -> Array:
        rank_count, lane_count, _ = self.topology
        lane_step_counts = ceil_div(self.step_count - np.arange(lane_count), lane_count)
        return compute_offsets(lane_step_counts * rank_count)

    def _get_steps(self, indices: Array) -> Array:
        rank_count, lane_count, _ = self.topology
        lanes = self._lane_bounds.searchsorted(indices, "right") - 1
        return np.asarray((indices - self._lane_bounds[lanes]) // rank_count * lane_count + lanes)

    def _get_lane_ranges(self, step: int) -> tuple[Array, Array]:
        rank_count, lane_count, _ = self.topology
        delivered_counts = ceil_div(step - np.arange(lane_count), lane_count) * rank_count
        return self._lane_bounds[:-1] + delivered_counts, self._lane_bounds[1:]

    def _plan_window(self, window_index: int) -> Planning[WindowPlan]:
        window = yield from super()._plan_window(window_index)
        # With one rank a step is one batch, whose texts are already distinct.
        if self.topology.ranks == 1:
            return window
        return window.with_steps(*self._find_scheduled(window_index))

    def _iterate_parts(self, rank: int, step: int) -> Iterator[tuple[int, range | PartialBatch]]:
        rank_count, lane_count, _ = self.topology
        starts, stops = self._get_lane_ranges(step)
        lane = [step % lane_count]
        lane_batches = self._batches.select(starts[lane], stops[lane], ())
        slot = 0
        for window_index, run in _split_by_window(self.plan, lane_batches):
            rank_batches = run[(rank - slot) % rank_count :: rank_count]
            slot += len(run)
            if rank_batches:
                yield window_index, rank_batches


def check_steps(cursor: Cursor, saved_steps: int, step_count: int) -> None:
    """Raise `StateError` if a segment of `cursor` has more `saved_steps` than its `step_count`."""
    if saved_steps > step_count:
        raise StateError(
            f"This state counts {saved_steps:,} steps where epoch {cursor.epoch} had "
            f"{step_count:,}. Use a state as it was saved."
        )


def _split_parts(parts: Sequence[PartialBatch], extra_count: int) -> list[PartialBatch]:
    """Split `parts` into `extra_count` more, or into single rows if they have too few."""
    sizes = np.array([part.size for part in parts], np.int64)
    split = split_batches(sizes, min(extra_count, int(sizes.sum()) - len(sizes)))
    return [
        PartialBatch(parts[index].batch, parts[index].first_row + first_row, size)
        for index, first_row, size in np.transpose(split).tolist()
    ]


def _build_task(
    window_index: int, window: WindowPlan, first_batch: int, parts: Iterable[range | PartialBatch]
) -> WindowTask:
    """`first_batch` is the index in the plan of the window's first batch."""
    # Each table has the rows `starts`, `sizes` and `is_filler`, and a column for each batch.
    tables = []
    for part in parts:
        if isinstance(part, PartialBatch):
            start = window.starts[part.batch - first_batch] + part.first_row
            tables.append(np.array([[start], [part.size], [part.is_filler]]))
        else:
            batches = slice(part.start - first_batch, part.stop - first_batch, part.step)
            is_filler = np.zeros(len(part), int)
            tables.append(np.stack([window.starts[batches], window.sizes[batches], is_filler]))
    return WindowTask(window_index, window, *np.concatenate(tables, 1))


def _split_by_window(plan: EpochPlan, batches: BatchRanges) -> Iterator[tuple[int, range]]:
    """Yield each range of full batches that lies in one window, after that window's index."""
    for start, size in zip(batches.starts.tolist(), batches.sizes.tolist(), strict=True):
        stop = start + size
        while start < stop:
            window_index = plan.find_window(start)
            run_stop = min(stop, int(plan.window_starts[window_index + 1]))
            yield window_index, range(start, run_stop)
            start = run_stop
