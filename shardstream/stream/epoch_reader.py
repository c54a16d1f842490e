"""The `EpochReader` of a `Stream`, which reaches a step by replaying its pipeline."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

from shardstream.batch.layout import Layout
from shardstream.errors import OptionError, StateError
from shardstream.integrations import RankInfo
from shardstream.loader.iterator import ENCLOSING_DATA_LOADER
from shardstream.loader.protocol import DatasetCapabilities, EpochReader, Items
from shardstream.loader.ranks import RankResolver, Worker
from shardstream.plan.cursor import Cursor
from shardstream.stream.exchange import start_heartbeat
from shardstream.stream.join import equalize_steps
from shardstream.stream.pipeline import Pipeline

_CHUNK_BATCHES = 8
_CHUNK_SAMPLES = 64
# The ranks of a finite stream exchange their item counts once for this many chunks.
_CHUNKS_PER_ROUND = 4


class StreamEpochReader(EpochReader):
    """Runs a pipeline from its start, and discards the items before the cursor.

    Args:
        pipeline: The source and its stages.
        layout: The layout of the batches, if the pipeline makes any.
        ranks: Determines the rank of this process.
    """

    def __init__(self, pipeline: Pipeline, layout: Layout | None, ranks: RankResolver) -> None:
        source = pipeline.source
        chunk_size = _CHUNK_SAMPLES
        if any(stage.makes_batches for stage in pipeline.stages):
            chunk_size = _CHUNK_BATCHES
        is_shuffled = pipeline.shuffles or source.is_shuffled
        capabilities = DatasetCapabilities(
            seed=pipeline.seed,
            layout=layout,
            chunk_size=chunk_size,
            continues_after_break=is_shuffled or bool(pipeline.epoch_steps),
            resumes_by_replay=True,
            hides_workers=source.runs_user_code and pipeline.split != "none",
            may_block=source.is_single_pass,
        )
        super().__init__(capabilities, ranks)
        self.pipeline = pipeline

    def read_lane(
        self, start: Cursor, rank: RankInfo, worker: Worker, skip_count: int = 0
    ) -> Items:
        # Step `s` belongs to lane `s % lane_count`, and worker 0 delivers the first resumed step.
        first_step = self._count_replayed_steps(start) + worker.id
        replayed_count, lane_index = divmod(first_step, worker.lane_count)
        lane = self.pipeline.make_lane(start, rank, worker._replace(id=lane_index))
        return _skip_items(self.pipeline.run(lane), replayed_count + skip_count)

    def read_rank(
        self,
        start: Cursor,
        rank: RankInfo,
        worker_count: int,
        read_lanes: Callable[[Cursor], Items],
    ) -> Items:
        pipeline = self.pipeline
        # A source that workers cannot share raises here, before any of them starts.
        first_lane = pipeline.make_lane(start, rank, Worker(0, worker_count))
        pipeline.source.prepare(first_lane, pipeline.split)
        # Lanes end at different steps, so the replay is skipped after they are interleaved.
        replay_start = replace(start, segments=())
        if pipeline.epoch_steps:
            replay_start = replace(replay_start, epoch=0)
        items = read_lanes(replay_start)
        if rank.world_size > 1 and not pipeline.epoch_steps:
            items = equalize_steps(items, rank, _CHUNKS_PER_ROUND * self.capabilities.chunk_size)
        return _skip_items(items, self._count_replayed_steps(start))

    def count_steps(self, cursor: Cursor) -> int | None:
        saved = cursor.segments[0]
        current = cursor.segments[-1]
        if (saved.ranks, saved.lanes) != (current.ranks, current.lanes):
            raise StateError(
                f"This state is of {saved.ranks} rank(s) x {saved.lanes} lane(s), and a stream "
                f"cannot resume on {current.ranks} x {current.lanes}. Use the same numbers of "
                f"ranks and workers, continue with set_epoch({cursor.epoch + 1}), or write the "
                "data to shards, which resume on any."
            )
        if self.pipeline.epoch_steps is None:
            return None
        return max(self.pipeline.epoch_steps - cursor.steps, 0)

    def describe(self, cursor: Cursor) -> dict[str, Any]:
        return {"stream": self.pipeline.describe(cursor)}

    def describe_for_ranks(self) -> dict[str, Any]:
        if self.pipeline.split != "auto":
            return {}
        # The key appears in the error message, so it carries the remedy.
        key = 'the digest of the source (pass split="workers" if each rank has its own)'
        return {key: self.pipeline.source.compute_digest()}

    def check_direct_iteration(self, start: Cursor, rank: RankInfo, worker: Worker) -> None:
        # An endless stream has the same number of steps on every rank.
        if self.pipeline.epoch_steps:
            return
        explicit_rank = self.ranks.explicit_rank
        if rank.world_size > 1 and (
            not explicit_rank or explicit_rank.members or ENCLOSING_DATA_LOADER.get()
        ):
            raise OptionError(
                f"The {rank.world_size} ranks would take different numbers of steps from this "
                "stream, and training would hang. Read it through shardstream.Loader(stream), or "
                "set the steps with stream.endless(steps). Where ranks do not wait for each other, "
                "pass rank and world_size to the Stream, and iterate over it directly."
            )
        if start.steps and worker.lane_count > 1:
            raise StateError(
                "Workers end at different steps, so resume through shardstream.Loader."
            )

    def prepare_loader(self) -> None:
        explicit_rank = self.ranks.explicit_rank
        is_single_rank = explicit_rank and explicit_rank.world_size == 1
        # Other ranks may wait for this one before it iterates, and must not consider it crashed.
        if not (self.pipeline.epoch_steps or is_single_rank):
            start_heartbeat()

    def _count_replayed_steps(self, start: Cursor) -> int:
        # An endless stream is one sequence, which its epochs divide.
        return start.epoch * (self.pipeline.epoch_steps or 0) + start.steps


def _skip_items(items: Items, skip_count: int) -> Items:
    if skip_count and sum(1 for _ in islice(items, skip_count)) < skip_count:
        raise StateError(
            f"The stream ended before step {skip_count:,}, where this state was saved. Resuming "
            "needs a source that gives the same items again."
        )
    return items
