"""`ValueBuffer`, into which blocks are moved while a window loads."""

import weakref

import numpy as np

from shardstream.batch.buffer import ValueBuffer, move_to_buffers
from shardstream.format.block import Column


def make_block(length, dtype):
    values = np.iinfo(dtype).max - np.arange(length, dtype=np.uint32) % 200
    return {
        "a": Column(values.astype(dtype), np.array([length])),
        "b": Column(np.arange(3, dtype=np.uint8), np.array([3])),
    }


def test_a_buffer_grows_and_widens_when_the_estimates_are_wrong():
    shapes = [(0, "u1"), (5, "u1"), (9000, "u1"), (7, "u4"), (50_000, "u2")]
    blocks = [make_block(*shape) for shape in shapes]
    buffer = ValueBuffer(["a", "b"])
    moved_blocks = move_to_buffers(blocks, np.array([0, 900, 1, 1, 1]), [buffer])

    assert buffer.values.dtype == np.uint32
    for name, offsets in buffer.offsets.items():
        for block, moved_block, offset in zip(blocks, moved_blocks, offsets, strict=True):
            expected = block[name].values.tolist()
            assert moved_block[name].values.tolist() == expected
            assert buffer.values[offset : offset + len(expected)].tolist() == expected


def test_decoded_blocks_are_freed_while_later_ones_are_read():
    references = []
    live_counts = []

    def iterate_blocks():
        for _ in range(6):
            block = make_block(100, "u2")
            references.append(weakref.ref(block["a"].values))
            live_counts.append(sum(reference() is not None for reference in references))
            yield block

    move_to_buffers(iterate_blocks(), np.ones(6, int), [ValueBuffer(["a"])])
    assert max(live_counts) == 2
