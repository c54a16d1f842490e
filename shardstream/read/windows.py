"""Loading the windows that a schedule asks for."""

import copy
import logging
from collections.abc import Generator, Iterable, Iterator, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardstream.batch.buffer import ValueBuffer, move_to_buffers
from shardstream.batch.window import Window, create_buffers
from shardstream.format.block import Block, count_samples
from shardstream.plan.batcher import WindowContents, WindowPlan
from shardstream.plan.concatenated import RowCuts
from shardstream.plan.cursor import Cursor
from shardstream.plan.fill import FillSamples, fill_batches
from shardstream.plan.measurements import CutRequest, MeasurementRequest, Planning
from shardstream.plan.options import BatchingConfig
from shardstream.plan.schedule import Schedule, SharedWindowSchedule, TaskGroup
from shardstream.plan.step_duplicates import separate_filled_steps, separate_steps
from shardstream.plan.updates import UpdateSchedule
from shardstream.ragged import Array, compute_offsets, downcast_unsigned, take_ranges
from shardstream.read.augmented_samples import AugmentedSamples, QuotaError
from shardstream.read.legacy_orders import get_reader_for_cursor
from shardstream.read.reader import DatasetReader
from shardstream.read.side_lengths import compute_block_side_lengths

_log = logging.getLogger("shardstream")


@dataclass(frozen=True)
class LoadedWindow:
    """A window in memory, with an ordered selection of its samples.

    Attributes:
        window: All samples of the window's blocks.
        rows: The rows in `window` of the selected samples.
        row_indices: By row of `window`, the sample's index in its dataset.
        row_sources: By row of `window`, the index of the sample's source, or None without a mix.
        row_bounds: With concatenation, the samples are pieces, and a plan's ranges count rows of
            batches. These are the bounds of those rows among the pieces.
        range_sizes: After `take_ranges`, the number of samples in each range.
    """

    window: Window
    rows: Array
    row_indices: Array
    row_sources: Array | None
    row_bounds: Array | None = None
    range_sizes: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    @cached_property
    def indices(self) -> Array:
        """The index of each selected sample in its dataset."""
        return self.row_indices.take(self.rows)

    @cached_property
    def sources(self) -> Array | None:
        """The source index of each selected sample, or None without a mix."""
        if self.row_sources is None:
            return None
        return self.row_sources.take(self.rows)

    def take_ranges(self, starts: Array, sizes: Array) -> LoadedWindow:
        """Return the selection of a plan's ranges, which are `sizes[i]` long from `starts[i]`."""
        if self.row_bounds is not None:
            stops = self.row_bounds[starts + sizes]
            starts = self.row_bounds[starts]
            sizes = stops - starts
        rows = take_ranges(self.rows, starts, sizes)
        return replace(self, rows=rows, row_bounds=None, range_sizes=sizes)

    def cut_rows(self, cuts: RowCuts) -> LoadedWindow:
        """Return the pieces of the selected samples, which are concatenated and cut at `cuts`."""
        text, *_ = self.window.sequences.values()
        pieces = cuts.cut_samples(text.lengths.take(self.rows))
        samples = self.select(pieces.samples)
        window = self.window.cut_pieces(samples.rows, pieces.offsets, pieces.lengths)
        rows = np.arange(len(pieces.samples))
        return LoadedWindow(window, rows, samples.indices, samples.sources, pieces.row_bounds)

    def select(self, positions: Array) -> LoadedWindow:
        """Return the selection of the samples at `positions`, in that order."""
        rows = self.rows.take(positions)
        return LoadedWindow(self.window, rows, self.row_indices, self.row_sources)


class _LoadedBlocks(NamedTuple):
    """The blocks of a window, after any augmentation."""

    blocks: list[Block]
    member_indices: Array  # by block
    indices: Array  # by row of the concatenated blocks: the sample's index in its dataset
    rows: Array  # those of the window's samples
    buffers: dict[str, ValueBuffer] | None = None  # by template, if the blocks are views of these


class WindowReader:
    """Loads the windows of an epoch, and caches those that the schedule will need again.

    Args:
        reader: The opened data.
        start: Determines the epoch, the topology and the first step.
    """

    def __init__(self, reader: DatasetReader, start: Cursor) -> None:
        self._reader = get_reader_for_cursor(reader, start)
        self._start = start
        self._warns_of_repeats = False
        # By window index: the samples in planned order, and that order after `_separate_steps`.
        self._arranged_windows: dict[int, LoadedWindow] = {}
        self._separated_windows: dict[int, LoadedWindow] = {}
        # By window index: the contents that `fill_window` gave an arranged window.
        self._filled_contents: dict[int, WindowContents] = {}
        # By block index: the decoded block, and the rows of it that the options keep.
        self._blocks: dict[int, Block] = {}
        self._kept_rows: dict[int, Array] = {}
        # The latest window's key and samples, which planning and loading both need.
        self._augmented: tuple[tuple[int, bool], AugmentedSamples] | None = None

    def build_schedule(self) -> Schedule | UpdateSchedule:
        """Return the assignment of the epoch's batches to ranks and steps."""
        # All cursors share the planner, but `window_multiple` depends on the topology.
        planner = copy.copy(self._reader.planners.get_planner(self._start))
        options = planner.options
        if options.separates_steps:
            planner.window_multiple = options.global_batches or self._start.segments[0].ranks
        if options.global_batches:
            return UpdateSchedule(planner, self._start)
        schedule_class = SharedWindowSchedule if options.separates_steps else Schedule
        return self.run_planning(schedule_class.from_cursor(planner, self._start))

    def run_planning[T](self, planning: Planning[T]) -> T:
        """Send `planning` each measurement that it requests, and return its result."""
        measurement = None
        while True:
            try:
                request = planning.send(measurement)
            except StopIteration as stop:
                result: T = stop.value
                return result
            measurement = self._measure_window(request)

    def iterate_tasks(
        self, schedule: Schedule | UpdateSchedule, rank: int, step: int, lane_count: int
    ) -> Iterator[TaskGroup]:
        """Yield the groups of `schedule.plan_tasks`, and answer the requests between them."""
        planning = schedule.plan_tasks(rank, step, lane_count)
        measurement = None
        while True:
            try:
                item = planning.send(measurement)
            except StopIteration:
                return
            if isinstance(item, TaskGroup):
                measurement = None
                yield item
            else:
                measurement = self._measure_window(item)

    def read_task_groups(
        self, rank: int, skip_count: int, lane_count: int
    ) -> Generator[tuple[TaskGroup, list[LoadedWindow]]]:
        """Yield each task group of one lane of `rank`, with the samples of each of its tasks.

        The lane takes every `lane_count`th step, from `skip_count` steps after the start.
        """
        segment = self._start.segments[-1]
        # One rank's warning is enough, and a single rank gathers no negatives.
        self._warns_of_repeats = rank == 0 and segment.ranks > 1
        first_step = segment.steps + skip_count
        groups = self.iterate_tasks(self.build_schedule(), rank, first_step, lane_count)
        # Unlike a loop, `map` holds no reference to a group after yielding it.
        yield from map(self._load_group, groups)

    def _measure_window(self, request: MeasurementRequest) -> WindowContents | Array:
        if not isinstance(request, CutRequest):
            return self.measure_work(request.window_index, request.window)
        options = self._reader.planners.get_planner(self._start).options
        if options.padding_free:
            return self.fill_window(request, options)
        samples = self._augment_window(request.window_index, request.contents, options)
        return samples.plan_batches(request.contents, request.max_batches, options, request.draw)

    def fill_window(self, request: CutRequest, options: BatchingConfig) -> WindowContents:
        """Load a window, and return its contents with its padding-free batches."""
        window_index, contents, max_batches, draw = request
        if window_index in self._filled_contents:
            return self._filled_contents[window_index]
        reader = self._reader
        if reader.augmenter:
            contents, lengths = self._fit_augmented_window(request, options)
        stored = self._load_blocks(window_index, contents, options)
        if not reader.augmenter:
            variants = reader.costs.variants[stored.member_indices]
            lengths = compute_block_side_lengths(reader.collator, stored.blocks, variants)
            lengths = lengths.take(stored.rows, 0)
        loaded = self._build_window(stored, options)
        text_hashes = None
        if options.separates_texts:
            text_hashes = _compute_text_hashes(loaded)
        samples = FillSamples(lengths, contents.pools, options.one_source_per_batch, text_hashes)
        assert options.budgets
        order, sizes = fill_batches(samples, options.budgets, int(draw(1)[0]), max_batches)
        # Planning has loaded the window, so it is cached for its tasks.
        self._arranged_windows[window_index] = loaded.select(order)
        self._filled_contents[window_index] = replace(contents, packing=order, sizes=sizes)
        return self._filled_contents[window_index]

    def _fit_augmented_window(
        self, request: CutRequest, options: BatchingConfig
    ) -> tuple[WindowContents, Array]:
        """Return `AugmentedSamples.fit_side_lengths`, if necessary with shorter drawn texts."""
        window_index, contents, max_batches, _ = request
        try:
            samples = self._augment_window(window_index, contents, options)
            return samples.fit_side_lengths(contents, max_batches, options)
        except QuotaError:
            if not self._reader.costs.draws_texts:
                raise
        _log.warning(
            "%s: the drawn texts of a window exceed its %s batches, so in this epoch each text "
            "that is longer than the mean of its list is replaced by the shortest.",
            self._reader.data.name,
            f"{max_batches:,}",
        )
        contents = replace(contents, limits_draws=True)
        samples = self._augment_window(window_index, contents, options)
        return samples.fit_side_lengths(contents, max_batches, options)

    def measure_work(self, window_index: int, plan: WindowPlan) -> Array:
        """Return an estimate of a model's work for each batch of `plan`."""
        batches = self._arrange_window(window_index, plan).take_ranges(plan.starts, plan.sizes)
        return batches.window.estimate_work(batches.rows, batches.range_sizes)

    def _load_group(self, group: TaskGroup) -> tuple[TaskGroup, list[LoadedWindow]]:
        selections = []
        for task in group.tasks:
            loaded = self.load_window(task.window_index, task.window)
            selections.append(loaded.take_ranges(task.starts, task.sizes))
        self.retain_windows(group.retained_windows)
        return group, selections

    def retain_windows(self, window_indices: Set[int]) -> None:
        """Evict all cached windows except those of `window_indices`."""
        for cache in (self._arranged_windows, self._separated_windows, self._filled_contents):
            for window_index in cache.keys() - window_indices:
                del cache[window_index]
        self._augmented = None

    def load_window(self, window_index: int, plan: WindowPlan) -> LoadedWindow:
        """Return all of a window's samples, in the order in which its batches take them."""
        loaded = self._arrange_window(window_index, plan)
        if not plan.step_batches:
            return loaded
        if window_index not in self._separated_windows:
            self._separated_windows[window_index] = self._separate_steps(loaded, plan)
        return self._separated_windows[window_index]

    def _separate_steps(self, loaded: LoadedWindow, plan: WindowPlan) -> LoadedWindow:
        """Swap samples between steps, so that no text occurs twice in a step if possible."""
        hashes = _compute_text_hashes(loaded)
        # Samples are swapped only within a source, which matters only for `one_source_per_batch`.
        sources = np.zeros(len(loaded.rows), np.int64)
        if plan.options.one_source_per_batch and loaded.sources is not None:
            sources = loaded.sources
        draw = np.random.PCG64(int(plan.draw(1)[0])).random_raw
        for batches in plan.step_batches:
            if plan.options.budgets:
                sides = loaded.window.sides.values()
                lengths = np.stack([side.lengths.take(loaded.rows) for side in sides], 1)
                order, repeat_count = separate_filled_steps(
                    hashes, sources, batches, lengths, plan.options.budgets
                )
            else:
                order, repeat_count = separate_steps(hashes, sources, batches, draw)
            hashes = hashes[:, order]
            loaded = loaded.select(order)
        if repeat_count and self._warns_of_repeats:
            self._warns_of_repeats = False
            _log.warning(
                "%s: %s texts in a window of %s samples repeat within a step or an update, which "
                "a loss that gathers negatives treats as negatives. A text has more copies "
                "than the window has steps: make batches smaller, or raise window_bytes.",
                self._reader.data.name,
                f"{repeat_count:,}",
                f"{len(loaded.rows):,}",
            )
        return loaded

    def _arrange_window(self, window_index: int, plan: WindowPlan) -> LoadedWindow:
        """Return a window's samples in the order of `plan`, and cache them."""
        if window_index in self._arranged_windows:
            return self._arranged_windows[window_index]
        stored = self._load_blocks(window_index, plan.contents, plan.options)
        loaded = self._build_window(stored, plan.options, plan)
        if plan.contents.row_cuts:
            loaded = loaded.cut_rows(plan.contents.row_cuts)
        self._arranged_windows[window_index] = loaded
        return loaded

    def _load_blocks(
        self, window_index: int, contents: WindowContents, options: BatchingConfig
    ) -> _LoadedBlocks:
        reader = self._reader
        if reader.augmenter:
            augmented = self._augment_window(window_index, contents, options)
            blocks = augmented.build_blocks(contents.unaugmented)
            return _LoadedBlocks(
                blocks, augmented.member_indices, augmented.indices, augmented.rows
            )
        buffers = None
        # A mix keeps its blocks for the next window, and views would keep all of this one.
        if not reader.inputs.mix:
            buffers = create_buffers(reader.collator)
        blocks, rows = self._read_contents(contents, buffers)
        member_indices = reader.data.get_member_indices(contents.blocks)
        indices = reader.data.get_indices(contents.blocks)
        return _LoadedBlocks(blocks, member_indices, indices, rows, buffers)

    def _build_window(
        self, stored: _LoadedBlocks, options: BatchingConfig, plan: WindowPlan | None = None
    ) -> LoadedWindow:
        """Return the samples of `stored` in the order of `plan`, or without one in their order."""
        reader = self._reader
        blocks, member_indices, indices, rows, buffers = stored
        collator = reader.collator
        if options.padding_free:
            # An epoch that began before an append has the budgets of the earlier data.
            collator = collator.with_options(options)
        variants = reader.costs.variants[member_indices]
        window = Window.from_blocks(collator, blocks, variants, buffers)
        sources = None
        if reader.inputs.mix:
            block_sources = downcast_unsigned(reader.data.member_sources[member_indices])
            sources = block_sources.repeat([count_samples(block) for block in blocks])
        if plan and options.padding_free:
            rows = rows[plan.contents.packing]
        elif plan:
            rows = window.arrange_samples(plan, rows, sources)
        return LoadedWindow(window, rows, indices, sources)

    def _read_contents(
        self, contents: WindowContents, buffers: dict[str, ValueBuffer] | None = None
    ) -> tuple[list[Block], Array]:
        """Return the blocks of `contents`, and the rows of its samples in their concatenation.

        The blocks are moved to any `buffers`, for which none of them may be cached.
        """
        data = self._reader.data
        block_indices = contents.blocks.tolist()
        # Evicting before reading bounds the memory to one window's blocks.
        self._retain_blocks(block_indices)
        missing_indices = [index for index in block_indices if index not in self._blocks]
        new_blocks = data.iterate_blocks(np.array(missing_indices, int))
        if buffers:
            block_bytes = data.blocks["raw_bytes"][contents.blocks]
            new_blocks = move_to_buffers(new_blocks, block_bytes, buffers.values())
        self._blocks.update(zip(missing_indices, new_blocks, strict=True))
        blocks = [self._blocks[index] for index in block_indices]
        rows = self._find_sample_rows(contents)
        # Only in a mix does the next window take further slices of the same blocks.
        if not self._reader.inputs.mix:
            self._retain_blocks(())
        return blocks, rows

    def _augment_window(
        self, window_index: int, contents: WindowContents, options: BatchingConfig
    ) -> AugmentedSamples:
        key = (window_index, contents.limits_draws)
        if self._augmented and self._augmented[0] == key:
            return self._augmented[1]
        augmenter = self._reader.augmenter
        assert augmenter
        # The previous window's samples are freed before the new ones are allocated.
        self._augmented = None
        blocks, rows = self._read_contents(contents)
        samples = augmenter.augment_window(contents, blocks, rows, self._start.epoch, options)
        self._augmented = (key, samples)
        return samples

    def _retain_blocks(self, block_indices: Iterable[int]) -> None:
        for index in self._blocks.keys() - block_indices:
            del self._blocks[index]
            self._kept_rows.pop(index, None)

    def _find_sample_rows(self, contents: WindowContents) -> Array:
        """Return the rows of the window's samples in the concatenation of its cached blocks."""
        reader = self._reader
        block_indices = contents.blocks.tolist()
        # With pools, `contents.indices` counts each block's kept samples in order of cost.
        sorts_by_cost = contents.pools is not None
        block_starts = compute_offsets(reader.data.blocks["samples"][contents.blocks])
        kept_counts = reader.stats.block_samples[contents.blocks]
        if not sorts_by_cost and kept_counts.sum() == block_starts[-1]:
            # No sample is dropped, so no cost has to be computed.
            if contents.indices is None:
                return np.arange(block_starts[-1])
            return contents.indices
        for index in set(block_indices) - self._kept_rows.keys():
            costs = reader.costs.compute_block_costs(index, self._blocks[index])
            self._kept_rows[index] = reader.stats.get_kept_rows(index, costs, sorts_by_cost)
        rows = np.concatenate([self._kept_rows[index] for index in block_indices])
        rows += block_starts[:-1].repeat(kept_counts)
        if contents.indices is None:
            return rows
        return rows.take(contents.indices)


def _compute_text_hashes(loaded: LoadedWindow) -> Array:
    """Return a hash of each text of the selected samples, by text and sample."""
    sequences = loaded.window.sequences.values()
    return np.array([sequence.compute_hashes(loaded.rows) for sequence in sequences])
