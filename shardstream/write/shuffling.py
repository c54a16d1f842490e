"""Shuffles more samples than fit in memory."""

import pickle
import tempfile
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from shardstream.encode.columns import take_rows
from shardstream.format.block import Block, Column, concatenate_blocks, count_samples
from shardstream.ragged import Array

RUN_BYTES = 2**26
_BUCKET_COUNT = 1024
# The name of the column of random keys. No field can have an empty name.
_KEY_COLUMN = ""


class Shuffler:
    """An external sort by random keys. The order depends on `seed`, not on how samples are batched.

    Each `RUN_BYTES` of samples are sorted and written to a temporary file as one run, partitioned
    into buckets by key range. `finish` then reads the same buckets of all runs together.
    """

    def __init__(self, seed: int) -> None:
        self._key_generator = np.random.PCG64(seed)
        self._buffered: list[Block] = []
        self._buffered_bytes = 0
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        # For each run: the file offset of each bucket, and of the end of the last one.
        self._run_offsets: list[Array] = []

    def push(self, samples: Block) -> None:
        """Add `samples`. The caller may modify them after the call."""
        keys = Column(self._key_generator.random_raw(count_samples(samples)))
        # Concatenating copies the columns.
        block = concatenate_blocks([{**samples, _KEY_COLUMN: keys}])
        self._buffered.append(block)
        for column in block.values():
            # Each row also takes 8 bytes for its length or offset.
            self._buffered_bytes += column.values.nbytes + 8 * len(column)
        if self._buffered_bytes >= RUN_BYTES:
            self._spill_run()

    def finish(self) -> Iterator[Block]:
        """Yield all samples in shuffled order."""
        if not self._run_offsets:
            yield from self._drain_buffer()
            return
        self._spill_run()
        # Group consecutive buckets so that each group has about `RUN_BYTES` over all runs.
        bucket_bytes = np.sum([np.diff(offsets) for offsets in self._run_offsets], 0)
        group_starts = np.flatnonzero(np.diff(bucket_bytes.cumsum() // RUN_BYTES, prepend=-1))
        for start_bucket, stop_bucket in pairwise([*group_starts, _BUCKET_COUNT]):
            for offsets in self._run_offsets:
                self._spool.seek(offsets[start_bucket])
                while self._spool.tell() < offsets[stop_bucket]:
                    # Unpickling is safe: this process wrote the file, which has no name.
                    self._buffered.append(pickle.load(self._spool))
            yield from self._drain_buffer()

    def close(self) -> None:
        """Delete the temporary file."""
        self._spool.close()

    def _drain_buffer(self) -> Iterator[Block]:
        if self._buffered:
            samples = self._pop_sorted()
            del samples[_KEY_COLUMN]
            yield samples

    def _pop_sorted(self) -> Block:
        """Empty the buffer, and return its samples sorted by key."""
        samples = concatenate_blocks(self._buffered)
        self._buffered = []
        self._buffered_bytes = 0
        return take_rows(samples, np.argsort(samples[_KEY_COLUMN].values, kind="stable"))

    def _spill_run(self) -> None:
        if not self._buffered:
            return
        samples = self._pop_sorted()
        buckets = samples[_KEY_COLUMN].values // np.uint64(2**64 // _BUCKET_COUNT)
        bucket_bounds = buckets.searchsorted(np.arange(_BUCKET_COUNT + 1, dtype=np.uint64))
        offsets = [self._spool.tell()]
        for start, stop in pairwise(bucket_bounds.tolist()):
            if start < stop:
                bucket = {name: column.slice(start, stop) for name, column in samples.items()}
                pickle.dump(bucket, self._spool, pickle.HIGHEST_PROTOCOL)
            # An empty bucket gets an offset too, so that all runs have the same number.
            offsets.append(self._spool.tell())
        self._run_offsets.append(np.array(offsets))
