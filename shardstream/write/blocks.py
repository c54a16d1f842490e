"""Groups samples into blocks, whose boundaries do not depend on how the samples are batched."""

from collections.abc import Iterator
from math import prod

import numpy as np

from shardstream.format.block import Block, concatenate_blocks, count_samples
from shardstream.format.schema import Field
from shardstream.ragged import Array, compute_offsets

BLOCK_BYTES = 256_000


def _estimate_sample_bytes(fields: tuple[Field, ...], samples: Block) -> Array:
    sample_bytes = np.zeros(count_samples(samples), np.int64)
    for field in fields:
        column = samples[field.name]
        # An id counts as two bytes in any dtype, so that dtypes do not move block boundaries.
        item_bytes = 2 if field.kind == "tokens" else column.values.itemsize * prod(field.shape)
        if column.lengths is None:
            sample_bytes += item_bytes
        else:
            sample_bytes += item_bytes * column.lengths.astype(np.int64)
    return sample_bytes


class BlockSplitter:
    """Ends a block with its `max_samples`th sample, or with the one that reaches `target_bytes`."""

    def __init__(self, fields: tuple[Field, ...], max_samples: int, target_bytes: int) -> None:
        self._fields = fields
        self._max_samples = max_samples
        self._target_bytes = target_bytes
        # The samples of the incomplete block.
        self._buffered: list[Block] = []
        self._buffered_samples = 0
        self._buffered_bytes = 0

    def push(self, samples: Block) -> Iterator[Block]:
        """Yield the blocks that `samples` complete, and buffer a copy of the remainder."""
        byte_offsets = compute_offsets(_estimate_sample_bytes(self._fields, samples))
        sample_count = len(byte_offsets) - 1
        start = 0
        while start < sample_count:
            free_bytes = self._target_bytes - self._buffered_bytes
            free_samples = self._max_samples - self._buffered_samples
            stop_by_bytes = int(byte_offsets.searchsorted(byte_offsets[start] + free_bytes))
            # The block ends at the first limit that it reaches, which may be beyond `samples`.
            block_stop = min(stop_by_bytes, start + free_samples)
            stop = min(block_stop, sample_count)
            rows = {name: column.slice(start, stop) for name, column in samples.items()}
            if stop == block_stop:
                self._buffered.append(rows)
                yield from self.flush()
            else:
                # Concatenating copies the rows, which may be views of the caller's memory.
                self._buffered.append(concatenate_blocks([rows]))
                self._buffered_samples += stop - start
                self._buffered_bytes += int(byte_offsets[stop] - byte_offsets[start])
            start = stop

    def flush(self) -> Iterator[Block]:
        """Yield the buffered samples as one block, if there are any."""
        buffered = self._buffered
        self._buffered = []
        self._buffered_samples = 0
        self._buffered_bytes = 0
        if len(buffered) == 1:
            yield buffered[0]
        elif buffered:
            yield concatenate_blocks(buffered)
