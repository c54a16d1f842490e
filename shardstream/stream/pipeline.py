"""A stream's definition, and one lane's run of it."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from shardstream.errors import OptionError
from shardstream.integrations import RankInfo
from shardstream.loader.ranks import Worker
from shardstream.plan.cursor import Cursor
from shardstream.read.legacy_orders import get_rules
from shardstream.stream.sources import Split, StreamSource
from shardstream.stream.stages import Items, Lane, Stage

# A stage after endless() may consume this many items, or passes of a small source, without output.
_MAX_STALLED_ITEMS = 100_000
_MAX_STALLED_PASSES = 1000


@dataclass(frozen=True)
class Pipeline:
    """A source and its stages. `split` and `seed` are the arguments of `Stream`."""

    source: StreamSource
    split: Split
    seed: int
    stages: tuple[Stage, ...] = ()
    # The steps in an epoch of an endless stream, or None for a finite one.
    epoch_steps: int | None = None
    # The stages before endless(), which restart with the source.
    repeated_stage_count: int = 0

    def describe(self, cursor: Cursor) -> str:
        """Return the text that the state of `cursor` records, which is the same on every rank."""
        rules = get_rules(cursor)
        if self.split in ("auto", "all"):
            source = self.source.describe(rules)
        else:
            # Each rank may have a different source.
            source = f"split {self.split}"
        if self.source.is_split_by_size and rules.measures_remote_files:
            source += " by size"
        names = [stage.name for stage in self.stages]
        if self.epoch_steps:
            names.insert(self.repeated_stage_count, f"endless({self.epoch_steps})")
        return ", ".join([source, f"seed {self.seed}", *names])

    @property
    def shuffles(self) -> bool:
        return any(stage.shuffles for stage in self.stages)

    def make_lane(self, start: Cursor, rank: RankInfo, worker: Worker) -> Lane:
        """Return the lane of `worker` on `rank` for the epoch of `start`."""
        # An endless stream is one sequence, which always runs from its beginning.
        epoch = 0 if self.epoch_steps else start.epoch
        return Lane(rank, worker, self.seed, epoch, self.shuffles, get_rules(start))

    def run(self, lane: Lane) -> Generator[Any]:
        """Yield the items of `lane` for its epoch or, if the stream is endless, for all epochs."""
        stage_indices = range(len(self.stages))
        if not self.epoch_steps:
            items = self.source.read_items(lane, self.split)
            yield from self._apply_stages(items, stage_indices, lane)
            return
        later_indices = stage_indices[self.repeated_stage_count :]
        detectors = {
            index: _StallDetector(self.stages[index])
            for index in later_indices
            if self.stages[index].max_buffered_items is not None
        }
        items = self._repeat_source(lane, detectors.values())
        yield from self._apply_stages(items, later_indices, lane, detectors)
        raise OptionError("A stage after endless() has ended the stream. Put it before endless().")

    def _repeat_source(self, lane: Lane, detectors: Iterable[_StallDetector]) -> Generator[Any]:
        """Read the next partition in each pass.

        All lanes yield items at one rate. If each repeated its own partition, the samples of a
        partition that is smaller, or that a filter shrinks, would be oversampled.
        """
        partition_count = self._count_rotated_partitions(lane)
        empty_pass_count = 0
        for pass_index in count():
            pass_lane = replace(lane, epoch=pass_index)
            source_lane = pass_lane.rotate(pass_index, partition_count)
            items = self.source.read_items(source_lane, self.split)
            empty_pass_count += 1
            for item in self._apply_stages(items, range(self.repeated_stage_count), pass_lane):
                empty_pass_count = 0
                yield item
            if empty_pass_count == partition_count:
                raise OptionError(
                    f"The stream has no items on {lane}, so it cannot be endless. Use fewer "
                    "workers or more data, or omit endless()."
                )
            for detector in detectors:
                detector.end_pass(lane)

    def _count_rotated_partitions(self, lane: Lane) -> int:
        if self.split == "none" or not lane.rules.rotates_endless_partitions:
            return 1
        if self.split == "workers":
            return lane.worker.lane_count
        return lane.count

    def _apply_stages(
        self,
        items: Iterable[Any],
        stage_indices: Sequence[int],
        lane: Lane,
        detectors: dict[int, _StallDetector] | None = None,
    ) -> Generator[Any]:
        detectors = detectors or {}
        # Closing each stage's input on exit closes files and ends threads when a loop breaks.
        with ExitStack() as stack:
            for index in stage_indices:
                if hasattr(items, "close"):
                    stack.callback(items.close)
                stage = detectors.get(index) or self.stages[index]
                items = stage.run(iter(items), lane, index)
            yield from items


class _StallDetector:
    """Runs a stage of an endless stream, and raises if it consumes items without any output."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        # Both count from the stage's last output.
        self._item_count = 0
        self._pass_count = 0

    def run(self, items: Items, lane: Lane, stage_index: int) -> Iterator[Any]:
        for item in self._stage.run(self._count_items(items), lane, stage_index):
            self._item_count = 0
            self._pass_count = 0
            yield item

    def _count_items(self, items: Items) -> Items:
        for item in items:
            self._item_count += 1
            yield item

    def end_pass(self, lane: Lane) -> None:
        if self._item_count:
            self._pass_count += 1
        dropped_count = self._item_count - (self._stage.max_buffered_items or 0)
        is_stalled = (
            dropped_count > _MAX_STALLED_ITEMS
            or min(dropped_count, self._pass_count) > _MAX_STALLED_PASSES
        )
        # A selective filter over a large source may drop many items within one or two passes.
        if is_stalled and self._pass_count > 2:
            raise OptionError(
                f"The stage {self._stage.name} has produced no output for its last "
                f"{self._item_count:,} items on {lane}, during {self._pass_count:,} passes over "
                "the source. The endless stream would hang. Correct that stage, or use fewer "
                "workers."
            )
