"""LanceDB's shuffled `StreamingDataset`, with a block of pairs in each row."""

import lancedb
from lancedb.streaming import StreamingDataset

from tools.bench.jobs import Figures, measure_read, measure_write
from tools.bench.jobs.blocks import bucket_blocks, decode_block, make_block_table
from tools.bench.tail import Batches


def write(corpus: str, out: str) -> Figures:
    return measure_write(
        lambda pairs: lancedb.connect(out).create_table("pairs", make_block_table(pairs)),
        corpus,
        out,
    )


def read(path: str, max_tokens: int) -> Figures:
    def open_batches() -> Batches:
        rows = StreamingDataset(lancedb.connect(path).open_table("pairs"), transform_parallelism=1)
        return bucket_blocks(map(decode_block, rows), max_tokens)

    return measure_read(open_batches)
