"""The part of a write that runs in the writer's process: it orders the pipelines' shards."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from itertools import repeat
from typing import Any

import numpy as np

from shardstream.encode.chat import split_turns
from shardstream.encode.duplicates import DuplicateKeys
from shardstream.format.block import Block
from shardstream.format.manifest import Manifest
from shardstream.ingest.splits import InputSplit
from shardstream.ingest.stats import ReadStats
from shardstream.ragged import Array
from shardstream.write.commit import Commit
from shardstream.write.deduplication import Deduplicator
from shardstream.write.pipeline import Job, Pipeline
from shardstream.write.pool import Pool
from shardstream.write.rejected import RejectedFile
from shardstream.write.result import (
    WriteResult,
    build_manifest,
    check_rejected_chats,
    check_unknown_fraction,
)
from shardstream.write.resume import group_checkpoints
from shardstream.write.shards import Numbering
from shardstream.write.shuffling import Shuffler
from shardstream.write.splits import SplitTask, compute_split_keys, write_split

# One process can parse and store about as fast as this many workers tokenize.
_WORKERS_PER_PIPELINE = 8


class Coordinator:
    """Runs pushed samples through a pipeline in this process, and input splits on workers.

    Args:
        job: The encoder and the output settings.
        commit: The transaction that publishes the shards.
        pool: Runs the tasks.
        seed: The seed for shuffling pushed samples, or None to keep their order.
        rejected_file: Collects the dropped samples, if they are to be listed.
    """

    def __init__(
        self,
        job: Job,
        commit: Commit,
        pool: Pool,
        seed: int | None,
        rejected_file: RejectedFile | None,
    ) -> None:
        self.encoder = job.encoder
        self._job = job
        self._commit = commit
        self._pool = pool
        self._checkpoints_by_pipeline = group_checkpoints(commit.checkpoints)
        self._rejected_file = rejected_file
        self._deduplicator = None
        if job.encoder.config.filters.compares_samples:
            self._deduplicator = Deduplicator(job.encoder, commit.base)
        self._shuffler = None
        if seed is not None:
            self._shuffler = Shuffler(seed)
        # The combined results of the finished pipelines, in sample order.
        self._result = WriteResult()
        self._next_shard_index = 0
        self._pipeline: Pipeline | None = None

    def push(self, samples: Block) -> None:
        """Add `samples`. The caller may modify them after the call."""
        samples = split_turns(self.encoder.config.chat, samples)
        if self._shuffler:
            self._shuffler.push(samples)
        else:
            self._push_to_pipeline(samples)

    def add_filtered_counts(self, counts: Mapping[str, int]) -> None:
        """Record how many samples were dropped while reading, by reason."""
        self._result.filtered_counts.update(counts)

    def write_splits(self, splits: Sequence[InputSplit]) -> Iterator[tuple[InputSplit, ReadStats]]:
        """Write `splits` in parallel. Yield each in order, with its statistics, once stored."""
        self._finish_pipeline()
        results = self._pool.iter_results(self._submit_splits(splits))
        for split, result in zip(splits, results, strict=True):
            self._result.extend(result)
            for chunk in result.rejected_chunks:
                self._add_rejected(chunk)
            yield split, result.read_stats

    def publish(self, provenance: Mapping[str, Any]) -> Manifest:
        """Store the remaining samples, and commit a manifest that records `provenance`."""
        if self._shuffler:
            for samples in self._shuffler.finish():
                self._push_to_pipeline(samples)
        self._finish_pipeline()
        # The file explains the errors below too, such as that no sample is left.
        if self._rejected_file:
            self._rejected_file.save()
        config = self.encoder.config
        # These limits apply to the entire write, so they can be checked only now.
        check_unknown_fraction(self._result, config.filters.max_unknown)
        check_rejected_chats(self._result, config.max_bad_fraction or 0)
        manifest = build_manifest(
            self._result, self._job.output.schema, self._commit, self.encoder.tokenizers, provenance
        )
        return self._commit.publish(manifest, self._result.staged)

    def close(self) -> None:
        """Delete the temporary files."""
        if self._pipeline:
            self._pipeline.close()
        if self._shuffler:
            self._shuffler.close()
        if self._deduplicator:
            self._deduplicator.close()

    def _push_to_pipeline(self, samples: Block) -> None:
        if not self._pipeline:
            first_block = self._result.block_count
            if self._commit.base:
                first_block += len(self._commit.base.blocks)
            numbering = Numbering(self._next_shard_index, first_block)
            checkpoints = self._checkpoints_by_pipeline[self._next_shard_index]
            find_duplicates = self._find_duplicates if self._deduplicator else None
            self._pipeline = Pipeline(
                self._job, numbering, checkpoints, self._pool, find_duplicates, self._add_rejected
            )
        self._pipeline.push(samples)

    def _finish_pipeline(self) -> None:
        if self._pipeline:
            result = self._pipeline.finish()
            self._result.extend(result)
            self._next_shard_index += len(result.shards)
            self._pipeline = None

    def _submit_splits(self, splits: Sequence[InputSplit]) -> Iterator[Future[WriteResult]]:
        job = self._job
        pool = self._pool
        total_bytes = sum(split.size_bytes for split in splits)
        max_worker_bytes = 1.5 * total_bytes / min(pool.processes, _WORKERS_PER_PIPELINE)
        can_send_output = pool.can_send(job.output)
        split_statuses: Iterator[Array | None] = repeat(None)
        pool.expect_tasks(len(splits) * (2 if self._deduplicator else 1))
        if self._deduplicator:
            # Workers hash the splits. Only this process sees all keys, in order.
            split_keys = pool.map(compute_split_keys, job.encoder, splits)
            split_statuses = map(self._classify_samples, split_keys)

        def write_with_pool(job: Job, task: SplitTask) -> WriteResult:
            return write_split(job, task, pool)

        for split, statuses in zip(splits, split_statuses, strict=False):
            shard_index = self._next_shard_index
            self._next_shard_index += 1
            checkpoints = self._checkpoints_by_pipeline[shard_index]
            task = SplitTask(split, shard_index, checkpoints, statuses)
            # One worker would be a straggler on a large indivisible split. Such a split is read
            # here instead, and all workers tokenize it.
            is_too_large = split.is_oversized and split.size_bytes > max_worker_bytes
            if is_too_large or not can_send_output:
                yield pool.submit(write_with_pool, job, task, inline=True)
            else:
                yield pool.submit(write_split, job, task)

    def _classify_samples(self, keys: Sequence[DuplicateKeys]) -> Array:
        assert self._deduplicator
        # The empty array covers a split without samples.
        return np.concatenate([np.zeros(0, np.uint8), *map(self._deduplicator.classify, keys)])

    def _find_duplicates(self, samples: Block) -> Array:
        return self._classify_samples([self.encoder.compute_keys(samples)])

    def _add_rejected(self, chunk: bytes) -> None:
        assert self._rejected_file
        self._rejected_file.add_chunk(chunk)
