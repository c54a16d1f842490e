"""Lance, read as shuffled ranges of rows."""

import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa

from tools.bench.corpus import Corpus
from tools.bench.jobs import Figures, measure_read, measure_write
from tools.bench.tail import WINDOW_PAIRS, bucket_tables

_RANGE_ROWS = 8192


def write(corpus: str, out: str) -> Figures:
    return measure_write(lambda pairs: lance.write_dataset(pairs.to_table(), out), corpus, out)


def read(path: str, max_tokens: int) -> Figures:
    def iterate_tables() -> Iterator[Any]:
        pairs = lance.dataset(path)
        starts = np.random.default_rng(0).permutation(range(0, pairs.count_rows(), _RANGE_ROWS))
        for window_starts in np.array_split(starts, -(-len(starts) * _RANGE_ROWS // WINDOW_PAIRS)):
            yield pa.concat_tables(
                [pairs.to_table(offset=n, limit=_RANGE_ROWS) for n in window_starts.tolist()]
            )

    return measure_read(lambda: bucket_tables(iterate_tables(), max_tokens))


def write_copies(corpus: str, out: str, copies: int) -> Figures:
    table = Corpus.load(Path(corpus)).to_table()
    lance.write_dataset(pa.concat_tables([table] * copies), out)
    return {}


def add_float(path: str) -> Figures:
    """Add values that are in memory, in row order, which needs no join and reads no column."""
    scores = np.random.default_rng(0).random(lance.dataset(path).count_rows(), np.float32)
    table = pa.table({uuid.uuid4().hex: scores})
    start = time.process_time()
    lance.dataset(path).add_columns(table.to_reader())
    return {"seconds": time.process_time() - start}
