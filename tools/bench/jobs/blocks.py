"""Blocks of pairs as the items of a peer, which spares it Python calls for each pair."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from tools.bench.corpus import Corpus
from tools.bench.tail import WINDOW_PAIRS, Batches, bucket_runs

BLOCK_PAIRS = 2048
COLUMNS = ("src", "tgt", "src_lengths", "tgt_lengths")


def get_block(pairs: Corpus, start: int) -> tuple[Any, ...]:
    """Return the `COLUMNS` of the block whose first pair is `start`."""
    sides = [
        (ids, bounds[start : start + BLOCK_PAIRS + 1]) for ids, bounds in (pairs.src, pairs.tgt)
    ]
    return (
        *(ids[offsets[0] : offsets[-1]] for ids, offsets in sides),
        *(np.diff(offsets) for _, offsets in sides),
    )


def make_block_table(pairs: Corpus) -> pa.Table:
    """Return a row for each block. Its arrays are bytes, which no reader decodes by element."""
    blocks = [get_block(pairs, start) for start in range(0, len(pairs), BLOCK_PAIRS)]
    columns = [
        [array.astype(np.uint16, casting="same_value").tobytes() for array in arrays]
        for arrays in zip(*blocks, strict=True)
    ]
    return pa.table(columns, COLUMNS)


def decode_block(row: dict[str, bytes]) -> list[Any]:
    return [np.frombuffer(row[name], np.uint16) for name in COLUMNS]


def bucket_blocks(blocks: Iterable[Sequence[Any]], max_tokens: int) -> Batches:
    blocks = chain(blocks)  # LitData's dataset is its own iterator, and each iter() rewinds it
    while window := list(islice(blocks, WINDOW_PAIRS // BLOCK_PAIRS)):
        src, tgt, *lengths = zip(*window, strict=True)
        yield from bucket_runs([src, tgt], list(map(np.concatenate, lengths)), max_tokens)
