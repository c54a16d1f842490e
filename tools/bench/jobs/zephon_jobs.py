"""Zephon's shuffled `Pipeline` over uncompressed Parquet, with a block of pairs in each row."""

import pyarrow.parquet as pq
from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from tools.bench.corpus import Corpus
from tools.bench.jobs import Figures, measure_read, measure_write
from tools.bench.jobs.blocks import bucket_blocks, decode_block, make_block_table
from tools.bench.tail import Batches


def write(corpus: str, out: str) -> Figures:
    def write_parquet(pairs: Corpus) -> None:
        options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        pq.write_table(make_block_table(pairs), f"{out}/0.parquet", row_group_size=1, **options)

    return measure_write(write_parquet, corpus, out)


def read(path: str, max_tokens: int) -> Figures:
    def open_batches() -> Batches:
        source = StaticMixtureWorkSource(
            [Dataset.from_path("pairs", path)],
            {"pairs": 1.0},
            chunk_size=128,
            shuffle_within_shard=True,
            exhausted_policy="redistribute",  # the default drops or repeats the last chunk
        )
        pipeline = Pipeline(source).options(runner="inline", auto_validation="off")
        return bucket_blocks((decode_block(record.payload) for record in pipeline), max_tokens)

    return measure_read(open_batches)
