"""Turns input samples into consecutive shards, in the writer's process or in a worker."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xxhash

from shardstream.encode.encoder import Encoder, EncodeResult
from shardstream.format.block import Block
from shardstream.ingest.rows import LOCATION_COLUMNS
from shardstream.ragged import Array, downcast_unsigned
from shardstream.storage.threads import check_stop, wait_for_result
from shardstream.version import __version__
from shardstream.write.blocks import BlockSplitter
from shardstream.write.pool import Pool
from shardstream.write.rejected import format_dropped_samples
from shardstream.write.result import WriteResult
from shardstream.write.resume import Checkpoint, TaskSkipper
from shardstream.write.shards import Numbering, Output, ShardWriter

# Tokenizing is faster in large tasks, in which more words repeat. Ids do not benefit from them.
TEXT_TASK_BYTES = 2**23
_IDS_TASK_BYTES = 2**20
_MAX_TASK_SAMPLES = 2**17


@dataclass(frozen=True, eq=False)
class Job:
    """What all pipelines of a write share. It hashes by identity, so a pool pickles it once."""

    encoder: Encoder
    output: Output


class _Task(NamedTuple):
    samples: Block
    statuses: Array | None  # the `DuplicateStatus` of each sample
    locations: Block  # empty unless the dropped samples are to be listed
    task_index: int
    input_hash: str  # of the settings, and of all input up to the end of this task


class _PendingTask(NamedTuple):
    future: Future[tuple[EncodeResult, bytes]]
    task_index: int
    input_hash: str
    is_stored: bool


def _encode_task(encoder: Encoder, task: _Task) -> tuple[EncodeResult, bytes]:
    """Return the result, and the task's part of the file of rejected records."""
    result = encoder.encode(task.samples, task.statuses)
    if not task.locations:
        return result, b""
    return result, format_dropped_samples(encoder, task.samples, task.locations, result)


class Pipeline:
    """Splits samples into tasks, encodes those, and stores the results as blocks and shards.

    The shards depend neither on how the samples are batched nor on where they are encoded.

    Args:
        job: The encoder and the output settings.
        numbering: The names of this pipeline's shards and blocks.
        checkpoints: Those that an interrupted write left for this pipeline.
        pool: Runs the encoding tasks.
        find_duplicates: Receives all samples in order, and returns each one's `DuplicateStatus`.
        add_rejected: Receives the results of `format_dropped_samples`, in order, for the samples
            that have location columns.
    """

    def __init__(
        self,
        job: Job,
        numbering: Numbering,
        checkpoints: Sequence[Checkpoint],
        pool: Pool,
        find_duplicates: Callable[[Block], Array] | None,
        add_rejected: Callable[[bytes], object],
    ) -> None:
        encoder = job.encoder
        output = job.output
        self._encoder = encoder
        self._pool = pool
        self._find_duplicates = find_duplicates
        self._add_rejected = add_rejected
        task_bytes = TEXT_TASK_BYTES if encoder.tokenizes else _IDS_TASK_BYTES
        self._task_splitter = BlockSplitter(encoder.input_fields, _MAX_TASK_SAMPLES, task_bytes)
        self._task_count = 0
        self._is_single_task = False
        self._pending: deque[_PendingTask] = deque()
        self._shard_writer = ShardWriter(output, numbering)
        # A checkpoint is reused only if its hash matches, so this covers all that affects a shard.
        settings = [
            __version__,
            output.schema.to_json(),
            encoder.settings,
            numbering.first_block,
            output.base_hash,
            output.block_samples,
            output.shard_bytes,
        ]
        self._input_hasher = xxhash.xxh3_128(json.dumps(settings).encode())
        self._skipper: TaskSkipper[_Task] | None = None
        if checkpoints:
            self._skipper = TaskSkipper(checkpoints, self._shard_writer.restore)

    def push(self, samples: Block) -> None:
        """Add `samples`. The caller may modify them after the call."""
        self._add_tasks(self._task_splitter.push(self._downcast_ids(samples)))

    def finish(self) -> WriteResult:
        """Store all remaining samples, and return the pipeline's result."""
        self._is_single_task = not self._task_count
        self._add_tasks(self._task_splitter.flush())
        input_hash = self._input_hasher.hexdigest()
        # A checkpoint after the last task means that an earlier write finished this pipeline.
        is_restored = self._skipper and self._skipper.restore_shards(self._task_count, input_hash)
        self._stop_skipping()
        self._store_results(max_pending=0)
        if is_restored:
            return self._shard_writer.result
        return self._shard_writer.finish(self._task_count, input_hash)

    def close(self) -> None:
        """Delete the temporary file, if any."""
        if self._skipper:
            self._skipper.close()

    def _downcast_ids(self, samples: Block) -> Block:
        downcast = dict(samples)
        for field in self._encoder.input_fields:
            if field.kind == "tokens":
                column = samples[field.name]
                downcast[field.name] = replace(column, values=downcast_unsigned(column.values))
        return downcast

    def _add_tasks(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            check_stop()
            # Downcast each task again, so that its hash does not depend on the input's dtypes.
            task = self._make_task(self._downcast_ids(block))
            if not self._skipper:
                self._submit(task)
                continue
            if task.locations:
                # A checkpoint has only the counts of dropped samples, so those are found again.
                self._submit(task, is_stored=False)
                task = task._replace(locations={})
            self._skipper.restore_shards(task.task_index, task.input_hash)
            self._skipper.defer(task)
            if not self._skipper.has_checkpoint_after(task.task_index):
                self._stop_skipping()

    def _make_task(self, samples: Block) -> _Task:
        samples = dict(samples)
        locations = {name: samples.pop(name) for name in LOCATION_COLUMNS if name in samples}
        hasher = self._input_hasher
        for column in samples.values():
            hasher.update(column.values.dtype.str.encode())
            hasher.update(np.ascontiguousarray(column.values).data)
            hasher.update(column.bounds.data)
            if column.items is not None:
                hasher.update(column.flatten().bounds.data)
                hasher.update(column.items.bounds.data)
        statuses = None
        if self._find_duplicates:
            statuses = self._find_duplicates(samples)
            hasher.update(statuses.tobytes())
        task = _Task(samples, statuses, locations, self._task_count, hasher.hexdigest())
        self._task_count += 1
        return task

    def _stop_skipping(self) -> None:
        if self._skipper:
            for task in self._skipper.iter_deferred():
                self._submit(task)
            self._skipper.close()
            self._skipper = None

    def _submit(self, task: _Task, is_stored: bool = True) -> None:
        # Ids may be views of the caller's memory, so they are encoded before `push` returns. A
        # single task does not justify starting worker processes.
        inline = not self._encoder.tokenizes or self._is_single_task
        future = self._pool.submit(_encode_task, self._encoder, task, inline=inline)
        self._pending.append(_PendingTask(future, task.task_index, task.input_hash, is_stored))
        self._store_results(self._pool.max_pending)

    def _store_results(self, max_pending: int) -> None:
        """Store finished tasks in order, and wait until at most `max_pending` remain."""
        pending = self._pending
        while pending and (pending[0].future.done() or len(pending) > max_pending):
            future, task_index, input_hash, is_stored = pending.popleft()
            result, rejected_chunk = wait_for_result(future)
            if rejected_chunk:
                self._add_rejected(rejected_chunk)
            if is_stored:
                self._shard_writer.add(result, task_index, input_hash)
