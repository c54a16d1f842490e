"""The schedule for `global_batches`: updates that hold the same samples on any topology.

An update has a slot for each of its batches. The plan is cut into about the square root of that
many lanes, and each slot is filled from one lane. So a rank with many slots loads few windows, and
a window serves few ranks. Slots are also divided into a few strata, each of which gets batches of
similar work. Ranks take the slots in order, so that the ranks of a step are in one stratum.
"""

import math
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from shardstream.plan.batcher import WindowPlan
from shardstream.plan.cursor import Cursor
from shardstream.plan.epoch import EpochPlanner
from shardstream.plan.measurements import Planning, WorkRequest
from shardstream.plan.rng import compute_spread_order
from shardstream.plan.schedule import LanePlanning, TaskGroup, WindowTask, check_steps
from shardstream.ragged import Array, ceil_div, compute_offsets, distribute_evenly

MAX_STRATA = 4
_MAX_GROUP_BATCHES = 1024
# A batch's window index, its first sample in that window, its size, and whether it is a filler.
type _TaskEntry = tuple[int, int, int, bool]


class BatchSlice(NamedTuple):
    """The batch of `slot`, or a part of it: each `(i, n)` in `splits` takes part `i` of `n`."""

    slot: int
    splits: tuple[tuple[int, int], ...] = ()
    is_filler: bool = False

    def get_rows(self, size: int) -> tuple[int, int]:
        """Return the first row and the row count, if the whole batch has `size` rows."""
        first_row = 0
        for index, part_count in self.splits:
            # The first `remainder` parts get one more row.
            size, remainder = divmod(size, part_count)
            first_row += index * size + min(index, remainder)
            if index < remainder:
                size += 1
        if self.is_filler:
            return first_row, 1
        return first_row, size


def _count_strata(slot_count: int) -> int:
    """Return a count that gives each stratum two slots or more, and equally many if possible."""
    for count in range(MAX_STRATA, 1, -1):
        if slot_count >= 2 * count and slot_count % count == 0:
            return count
    if slot_count >= 2 * MAX_STRATA:
        return MAX_STRATA
    # With one stratum, all samples of an update would have similar lengths, which trains worse.
    return min(slot_count, 2)


class _Window:
    """A window whose batches at `indices` are to be matched to slots with `keys`."""

    def __init__(
        self, window_index: int, plan: WindowPlan, indices: Array, keys: Array, first_batch: int
    ) -> None:
        self._window_index = window_index
        self._plan = plan
        self._indices = indices
        self._keys = keys
        self._first_batch = first_batch
        self._matched_plan: WindowPlan | None = None

    @cached_property
    def min_sizes(self) -> Array:
        """For each matched batch, a lower bound of its size that needs no measurement."""
        return self._plan.compute_min_sizes(self._indices, self._keys)

    def match_batches(self) -> Planning[WindowPlan]:
        """Return the matched plan. Only the first call requests a measurement."""
        if self._matched_plan is None:
            work = yield WorkRequest(self._window_index, self._plan)
            plan = self._plan.match_batches(self._indices, self._keys, work)
            if plan.options.separates_steps:
                # On any topology a step lies within an update, so updates are separated.
                batches = np.arange(len(plan.sizes))
                updates = (self._first_batch + batches) // (plan.options.global_batches or 1)
                plan = plan.with_steps(batches, updates)
            self._matched_plan = plan
        return self._matched_plan


class UpdateSchedule:
    """The steps of the last segment of `cursor`. An update takes `topology.step_multiple` steps.

    In the plan, each lane has its batches of all updates but the last, in update order. The
    batches of the last update follow the lanes.
    """

    def __init__(self, planner: EpochPlanner, cursor: Cursor) -> None:
        options = planner.options
        slot_count = options.global_batches or 1
        batch_count = planner.batch_count
        if options.drop_last:
            batch_count = planner.full_batch_count // slot_count * slot_count
        self._batch_count = batch_count
        # A padding-free window needs its whole quota, even if `drop_last` omits some of it.
        if options.padding_free:
            self.plan = planner.plan_epoch(cursor.epoch, planner.batch_count)
        else:
            self.plan = planner.plan_epoch(cursor.epoch, batch_count)
        self.topology = cursor.segments[-1].topology
        self._slot_count = slot_count
        self._last_update = (batch_count - 1) // slot_count
        lane_count = math.isqrt(slot_count)
        if options.separates_steps:
            lane_count = 1  # so that all batches of an update lie in one window
        # In spread order, any consecutive slots cover all lanes evenly.
        lanes = compute_spread_order(lane_count).astype(np.int64)
        self._slot_lanes = tuple(np.resize(lanes, slot_count).tolist())
        # The slots sorted by lane, the bounds of the lanes among those, and each slot's index.
        self._sorted_slots = np.argsort(self._slot_lanes, kind="stable")
        self._lane_bounds = compute_offsets(np.bincount(self._slot_lanes))
        self._sorted_indices: list[int] = np.argsort(self._sorted_slots).tolist()
        self._window_starts: list[int] = self.plan.window_starts.tolist()
        # The recently used windows, and the latest update with its slices.
        self._windows: OrderedDict[int, _Window] = OrderedDict()
        self._assignment: tuple[int, Sequence[BatchSlice]] = (-1, ())
        self._first_update = 0
        # The rank count and step count of each earlier segment within the first update.
        self._partial_segments: list[tuple[int, int]] = []
        self._skip_earlier_segments(cursor)

    def _skip_earlier_segments(self, cursor: Cursor) -> None:
        for index, segment in enumerate(cursor.segments):
            steps_per_update = ceil_div(self._slot_count, segment.ranks)
            self.step_count = (self._last_update + 1 - self._first_update) * steps_per_update
            check_steps(cursor, segment.steps, self.step_count)
            if index == len(cursor.segments) - 1:
                break
            update_count, remaining_steps = divmod(segment.steps, steps_per_update)
            self._first_update += update_count
            if update_count > 0:
                self._partial_segments.clear()
            if remaining_steps > 0:
                self._partial_segments.append((segment.ranks, remaining_steps))

    def plan_tasks(self, rank: int, step: int, lane_count: int) -> LanePlanning:
        """Yield the tasks of `rank` for `step`, and for every `lane_count`th step after it."""
        entries: list[_TaskEntry] = []
        plans: dict[int, WindowPlan] = {}
        # By lane: its latest update, and the windows that it used there.
        lane_updates: dict[int, int] = {}
        lane_windows: dict[int, set[int]] = {}
        # The group size doubles, so that the first step does not wait for many batches.
        group_size = 1
        for lane_step in range(step, self.step_count, lane_count):
            update, batch_slice = yield from self._get_slice(rank, lane_step)
            window_index, batch = self._locate(update, batch_slice.slot)
            lane = self._slot_lanes[batch_slice.slot]
            if lane_updates.get(lane) != update:
                lane_updates[lane] = update
                lane_windows[lane] = set()
            lane_windows[lane].add(window_index)
            # A group ends before a new window, which is then read while the group is consumed.
            if entries and (len(entries) == group_size or window_index not in plans):
                retained = {index for indices in lane_windows.values() for index in indices}
                yield _build_group(entries, plans, retained)
                entries = []
                group_size = min(2 * group_size, _MAX_GROUP_BATCHES)
                plans = {index: plan for index, plan in plans.items() if index in retained}
            if window_index not in plans:
                window = yield from self._get_window(window_index)
                plans[window_index] = yield from window.match_batches()
            plan = plans[window_index]
            first_row, size = batch_slice.get_rows(int(plan.sizes[batch]))
            start = int(plan.starts[batch]) + first_row
            entries.append((window_index, start, size, batch_slice.is_filler))
        if entries:
            yield _build_group(entries, plans, set())

    def list_windows(
        self, rank: int, step: int, lane_count: int
    ) -> Planning[tuple[list[int], int]]:
        """Estimate the windows of `plan_tasks` with these arguments, and how many it retains."""
        lane_slots = {}
        for lane_step in range(step, self.step_count, lane_count)[: self.topology.step_multiple]:
            _, batch_slice = yield from self._get_slice(rank, lane_step)
            lane_slots[self._slot_lanes[batch_slice.slot]] = batch_slice.slot
        windows = {self.plan.find_window(self._batch_count - 1)}
        for slot in lane_slots.values():
            first_window, _ = self._locate(0, slot)
            last_window, _ = self._locate(max(self._last_update - 1, 0), slot)
            windows.update(range(first_window, last_window + 1))
        return sorted(windows), min(len(lane_slots), len(windows))

    def _get_slice(self, rank: int, step: int) -> Planning[tuple[int, BatchSlice]]:
        """Return the update of `step`, and the slice that `rank` takes at that step."""
        rank_count, _, steps_per_update = self.topology
        update = self._first_update + step // steps_per_update
        assigned_update, slices = self._assignment
        if update != assigned_update:
            slices = yield from self._assign_update(update)
            self._assignment = (update, slices)
        return update, slices[step % steps_per_update * rank_count + rank]

    def _assign_update(self, update: int) -> Planning[Sequence[BatchSlice]]:
        # The last update may have fewer batches than slots.
        remaining_count = self._batch_count - update * self._slot_count
        slices = _make_unsplit_slices(min(self._slot_count, remaining_count))
        if update == self._first_update:
            # Replay the earlier topologies, to find what they did not deliver.
            for rank_count, step_count in self._partial_segments:
                assigned = yield from self._assign_slices(update, slices, rank_count)
                remaining = assigned[step_count * rank_count :]
                slices = tuple(sorted(part for part in remaining if not part.is_filler))
        return (yield from self._assign_slices(update, slices, self.topology.ranks))

    def _assign_slices(
        self, update: int, slices: tuple[BatchSlice, ...], rank_count: int
    ) -> Planning[Sequence[BatchSlice]]:
        """Return a slice for each step and rank. Splitting a batch never exceeds a budget."""
        total = ceil_div(self._slot_count, rank_count) * rank_count
        missing_count = total - len(slices)
        extra_counts = np.zeros(len(slices), np.int64)
        # Half a contrastive batch has half the negatives, so the other ranks get fillers instead.
        splits_batches = not self.plan.options.is_contrastive
        has_one_shape = self.plan.options.padding_free or self.plan.options.concatenates
        if has_one_shape and update < self._last_update:
            # A part takes as long as a whole batch, and every rank would read all lanes for sizes.
            splits_batches = False
        if missing_count and splits_batches:
            spare_rows = yield from self._count_spare_rows(update, slices, is_exact=False)
            # Exact sizes require reading other ranks' windows.
            if spare_rows.sum() < missing_count:
                spare_rows = yield from self._count_spare_rows(update, slices, is_exact=True)
            extra_counts = distribute_evenly(min(missing_count, int(spare_rows.sum())), spare_rows)
        return _arrange_slices(
            slices, tuple(extra_counts.tolist()), self._slot_lanes, rank_count, total
        )

    def _count_spare_rows(
        self, update: int, slices: Sequence[BatchSlice], *, is_exact: bool
    ) -> Planning[Array]:
        """Return the rows that each slice has beyond one. Unless `is_exact`, a lower bound."""
        counts = []
        for batch_slice in slices:
            window_index, batch = self._locate(update, batch_slice.slot)
            window = yield from self._get_window(window_index)
            sizes = window.min_sizes
            if is_exact:
                plan = yield from window.match_batches()
                sizes = plan.sizes
            _, row_count = batch_slice.get_rows(sizes[batch])
            counts.append(max(row_count - 1, 0))
        return np.array(counts, int)

    def _locate(self, update: int, slot: int) -> tuple[int, int]:
        """Return the window of the batch in `slot` of `update`, and its index in that window."""
        batch = update * self._slot_count + slot
        if update < self._last_update:
            lane = self._slot_lanes[slot]
            start, stop = self._lane_bounds[lane : lane + 2].tolist()
            lane_start = start * self._last_update
            batch = lane_start + update * (stop - start) + self._sorted_indices[slot] - start
        window_index = bisect_right(self._window_starts, batch) - 1
        return window_index, batch - self._window_starts[window_index]

    def _get_window(self, window_index: int) -> Planning[_Window]:
        if window_index not in self._windows:
            start, stop = self._window_starts[window_index : window_index + 2]
            # With a fixed size the plan's last batch may be short, so it is not reordered.
            if self.plan.options.fixed_rows and stop == self._batch_count:
                stop -= 1
            batches = np.arange(start, min(stop, self._batch_count))
            plan = yield from self.plan.plan_window(window_index)
            keys = self._compute_keys(batches)
            self._windows[window_index] = _Window(window_index, plan, batches - start, keys, start)
            # Within an update, a lane may cross from one window to the next.
            if len(self._windows) > 2 * len(self._lane_bounds):
                self._windows.popitem(last=False)
        self._windows.move_to_end(window_index)
        return self._windows[window_index]

    def _compute_keys(self, batches: Array) -> Array:
        """Return the keys of the slots that `batches` fill."""
        # First invert `_locate`.
        updates, slots = np.divmod(batches, self._slot_count)
        is_in_lane = updates < self._last_update
        lane_batches = batches[is_in_lane]
        lanes = (self._lane_bounds * self._last_update).searchsorted(lane_batches, "right") - 1
        starts = self._lane_bounds[lanes]
        offsets = lane_batches - starts * self._last_update
        updates[is_in_lane], indices = np.divmod(offsets, np.diff(self._lane_bounds)[lanes])
        slots[is_in_lane] = self._sorted_slots[starts + indices]
        last_update_size = self._batch_count - self._last_update * self._slot_count
        update_sizes = np.where(is_in_lane, self._slot_count, last_update_size)
        stratum_count = _count_strata(self._slot_count)
        strata = (slots * stratum_count // update_sizes).astype(np.uint64)
        # The sum wraps around, so the strata of an update are spaced evenly over all keys.
        stratum_offsets = strata * np.uint64((2**64 - 1) // stratum_count)
        return np.asarray(self.plan.compute_step_keys(updates) + stratum_offsets)


@lru_cache(2)
def _make_unsplit_slices(slot_count: int) -> tuple[BatchSlice, ...]:
    return tuple(BatchSlice(slot) for slot in range(slot_count))


@lru_cache(8)
def _arrange_slices(
    slices: tuple[BatchSlice, ...],
    extra_counts: tuple[int, ...],
    slot_lanes: tuple[int, ...],
    rank_count: int,
    total: int,
) -> Sequence[BatchSlice]:
    """Split `slices` into `extra_counts` more, add fillers up to `total`, and order by step."""
    parts = []
    # Parts of one size are adjacent, so that they share a step.
    pairs = sorted(zip(slices, extra_counts, strict=True), key=lambda pair: pair[1])
    for batch_slice, extra_count in pairs:
        if not extra_count:
            parts.append(batch_slice)
            continue
        for index in range(extra_count + 1):
            splits = (*batch_slice.splits, (index, extra_count + 1))
            parts.append(BatchSlice(batch_slice.slot, splits))
    parts += [BatchSlice(0, is_filler=True)] * (total - len(parts))
    # Within a step the ranks are sorted by lane, so that each rank reads few lanes.
    arranged = []
    for start in range(0, total, rank_count):
        step_parts = parts[start : start + rank_count]
        arranged += sorted(step_parts, key=lambda part: slot_lanes[part.slot])
    return arranged


def _build_group(
    entries: list[_TaskEntry], plans: dict[int, WindowPlan], retained_windows: set[int]
) -> TaskGroup:
    columns = np.array(entries).T
    entry_windows = columns[0]
    window_indices, task_indices = np.unique(entry_windows, return_inverse=True)
    tasks = [
        WindowTask(index, plans[index], *columns[1:, entry_windows == index])
        for index in window_indices.tolist()
    ]
    return TaskGroup(tasks, task_indices.tolist(), retained_windows)
