"""Stores the values of one added field, in files that are aligned with the dataset's blocks."""

from bisect import bisect_left
from collections import deque

import numpy as np

from shardstream.format.block import Column
from shardstream.format.field_file import FieldFileBuilder, make_empty_rows
from shardstream.format.manifest import AddedField, ShardEntry
from shardstream.format.schema import Field
from shardstream.format.wire import compute_hex_hash
from shardstream.ragged import Array
from shardstream.storage.field_files import FieldFiles
from shardstream.storage.shards import Snapshot
from shardstream.write.names import make_file_name
from shardstream.write.uploader import Uploader

# Strictly increasing indices in write order. A range saves an array with an item for each sample.
type Indices = range | Array

# A file is built in memory, so large values end it before its shard ends.
_FILE_BYTES = 2**26


class FieldWriter:
    """Takes values in write order, and uploads each file as soon as it is complete.

    Args:
        uploader: Stores the files.
        dataset: The dataset that gets the field.
        field: The new field.
        existing: The field's current files, if the values fill it. Its values are kept.
    """

    def __init__(
        self, uploader: Uploader, dataset: Snapshot, field: Field, existing: FieldFiles | None
    ) -> None:
        self.field = field
        self._uploader = uploader
        self._dataset = dataset
        self._existing = existing
        self._builder = FieldFileBuilder(field)
        self._files: list[ShardEntry] = []
        self._pending: deque[tuple[Indices, Column]] = deque()
        self._value_count = existing.entry.samples if existing else 0
        self._next_block = 0
        self._shard_index = 0

    def push(self, indices: Indices, column: Column) -> None:
        """Add the values of samples that have none, and that follow those of earlier calls."""
        if not len(indices):
            return
        self._pending.append((indices, column))
        self._value_count += len(indices)
        while self._pending and self._get_stop_sample() <= indices[-1] + 1:
            self._write_next()

    def finish(self) -> AddedField:
        """Store the remaining values, and return the field's entry in the manifest."""
        existing_count = self._existing.first_blocks[-1] if self._existing else 0
        while self._pending or self._is_within_shard or self._next_block < existing_count:
            self._write_next()
        return AddedField(self.field, self._value_count, tuple(self._files))

    @property
    def _is_within_shard(self) -> bool:
        return bool(self._next_block > self._dataset.first_blocks[self._shard_index])

    def _get_stop_block(self) -> int:
        """Return the end of the next unit of work: a block or, for numbers, a whole shard."""
        if self.field.has_lengths:
            return self._next_block + 1
        return int(self._dataset.first_blocks[self._shard_index + 1])

    def _get_stop_sample(self) -> int:
        return int(self._dataset.first_samples[self._get_stop_block()])

    def _write_next(self) -> None:
        dataset = self._dataset
        shard_stop = int(dataset.first_blocks[self._shard_index + 1])
        if not self._try_reuse_files(shard_stop):
            stop_block = self._get_stop_block()
            column, has_value = self._build_column(self._next_block, stop_block)
            sample_counts = dataset.blocks["samples"][self._next_block : stop_block]
            self._builder.add(column, sample_counts, has_value)
            self._next_block = stop_block
            if stop_block == shard_stop or self._builder.size_bytes >= _FILE_BYTES:
                self._upload_file()
        if self._next_block == shard_stop:
            self._shard_index += 1

    def _try_reuse_files(self, shard_stop: int) -> bool:
        """Keep the existing files of the next shard, unless it gets a new value."""
        existing = self._existing
        if not existing or self._is_within_shard or existing.first_blocks[-1] < shard_stop:
            return False
        if self._pending and self._pending[0][0][0] < self._dataset.first_samples[shard_stop]:
            return False
        first_file, stop_file = existing.first_blocks.searchsorted([self._next_block, shard_stop])
        self._files += existing.shards[first_file:stop_file]
        self._next_block = shard_stop
        return True

    def _build_column(self, first_block: int, stop_block: int) -> tuple[Column, Array | None]:
        """Return a row for each sample of some blocks and, unless all are values, their mask."""
        start, stop = self._dataset.first_samples[[first_block, stop_block]].tolist()
        parts = self._take_pending(stop)
        columns = [column for _, column in parts]
        if sum(map(len, columns)) == stop - start:
            column = columns[0] if len(columns) == 1 else Column.join(columns)
            return column, None

        existing = self._existing
        if existing and first_block < existing.first_blocks[-1]:
            blocks = existing.read_blocks(np.arange(first_block, stop_block))
            column = Column.join([block[self.field.name] for block in blocks])
            has_value = existing.get_value_mask(start, stop)
        else:
            column = make_empty_rows(self.field, stop - start)
            has_value = np.zeros(stop - start, bool)
        if parts:
            rows = np.concatenate([np.asarray(indices) for indices, _ in parts]) - start
            column = column.replace(rows, Column.join(columns))
            has_value[rows] = True
        return column, has_value

    def _take_pending(self, stop: int) -> list[tuple[Indices, Column]]:
        """Remove and return the pending values of the samples before `stop`."""
        parts = []
        while self._pending and self._pending[0][0][0] < stop:
            indices, column = self._pending.popleft()
            count = bisect_left(indices, stop)
            parts.append((indices[:count], column.slice(0, count)))
            if count < len(indices):
                self._pending.appendleft((indices[count:], column.slice(count, len(indices))))
        return parts

    def _upload_file(self) -> None:
        builder = self._builder
        data = builder.finish()
        # The footer has the hash of each chunk, so its own hash identifies the whole file.
        footer_hash = compute_hex_hash(data[builder.size_bytes :])
        name = make_file_name("field", self._uploader.generation, f"-{footer_hash}.bin")
        file = self._uploader.upload(name, data)
        entry = ShardEntry(
            file=file,
            bytes=len(data),
            hash=footer_hash,
            footer_offset=builder.size_bytes,
            blocks=builder.block_count,
            samples=builder.sample_count,
        )
        self._files.append(entry)
        self._builder = FieldFileBuilder(self.field)
