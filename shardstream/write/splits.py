"""The tasks that a worker runs on an input split: hashing its samples, and writing its shards."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from shardstream.encode.chat import split_turns
from shardstream.encode.columns import convert_table
from shardstream.encode.duplicates import DuplicateKeys
from shardstream.encode.encoder import Encoder
from shardstream.errors import InaccessiblePathError, InputError, StorageError, UnreadableError
from shardstream.format.block import Block, count_samples
from shardstream.ingest.splits import InputSplit
from shardstream.ingest.stats import ReadStats
from shardstream.ragged import Array
from shardstream.storage.threads import check_stop
from shardstream.write.pipeline import Job, Pipeline
from shardstream.write.pool import Pool, get_subtask_pool
from shardstream.write.rejected import attach_locations, split_locations
from shardstream.write.result import WriteResult
from shardstream.write.resume import Checkpoint
from shardstream.write.shards import Numbering
from shardstream.write.uploader import Uploader


@dataclass(frozen=True)
class SplitTask:
    """One split to write.

    Attributes:
        split: The input.
        shard_index: The index in the names of all of its shards.
        checkpoints: Those that an interrupted write left for this split.
        statuses: The `DuplicateStatus` of each sample, if duplicates are dropped.
    """

    split: InputSplit
    shard_index: int
    checkpoints: Sequence[Checkpoint]
    statuses: Array | None


def compute_split_keys(encoder: Encoder, split: InputSplit) -> list[DuplicateKeys]:
    """Return the keys by which duplicates are found, for consecutive samples of `split`."""
    keys = []
    for block in _read_blocks(encoder, split, split.create_stats()):
        samples = {field.name: block[field.name] for field in encoder.input_fields}
        keys.append(encoder.compute_keys(samples))
    return keys


def write_split(job: Job, task: SplitTask, pool: Pool | None = None) -> WriteResult:
    """Write a split's shards. They do not depend on where this runs, or on `pool`."""
    pool = pool or get_subtask_pool()
    is_in_worker = not pool
    uploader = job.output.uploader
    # The pool catches this error, and runs the task in the writer instead.
    if is_in_worker and not _can_write(uploader):
        raise InaccessiblePathError(f"A worker cannot reach {uploader.directory.name}.")
    find_duplicates = None
    if task.statuses is not None:
        find_duplicates = _StatusReader(task.statuses, task.split).read

    numbering = Numbering(task.shard_index)
    rejected_chunks: list[bytes] = []
    pipeline = Pipeline(
        job, numbering, task.checkpoints, pool or Pool(), find_duplicates, rejected_chunks.append
    )
    with closing(pipeline):
        read_stats = task.split.create_stats()
        sample_count = 0
        for block in _read_blocks(job.encoder, task.split, read_stats):
            pipeline.push(block)
            sample_count += count_samples(block)
        if task.statuses is not None and sample_count != len(task.statuses):
            raise _make_changed_error(task.split)
        result = pipeline.finish()
    result.read_stats = read_stats
    result.rejected_chunks = rejected_chunks
    return result


class _StatusReader:
    """Returns consecutive slices of the `statuses` that an earlier pass over `split` computed."""

    def __init__(self, statuses: Array, split: InputSplit) -> None:
        self._remaining = statuses
        self._split = split

    def read(self, block: Block) -> Array:
        sample_count = count_samples(block)
        if len(self._remaining) < sample_count:
            raise _make_changed_error(self._split)
        statuses: Array = self._remaining[:sample_count]
        self._remaining = self._remaining[sample_count:]
        return statuses


def _make_changed_error(split: InputSplit) -> UnreadableError:
    return UnreadableError(f"{split.name} changed during the write. Do not modify it meanwhile.")


def _can_write(uploader: Uploader) -> bool:
    # A worker may see a different directory at this path, or lack credentials or the file system.
    try:
        return uploader.can_write()
    except StorageError:
        return False


def _read_blocks(encoder: Encoder, split: InputSplit, read_stats: ReadStats) -> Iterator[Block]:
    for location, located_tables in groupby(split.read_tables(read_stats), itemgetter(0)):
        # Errors number the rows within each location.
        first_row = 0
        for _, table in located_tables:
            check_stop()
            try:
                table, locations = split_locations(table)
                blocks = convert_table(encoder.input_fields, table, first_row)
                for block in attach_locations(blocks, locations):
                    yield split_turns(encoder.config.chat, block)
            except InputError as error:
                raise error.with_location(location) from None
            first_row += len(table)
