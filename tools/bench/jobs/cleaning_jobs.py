"""shardstream's filters on JSON Lines. The text is stored untokenized, as datatrove stores it."""

from collections.abc import Iterator

import pandas  # noqa: F401  (Arrow imports it for its first table, if it is installed)

import shardstream.read.reader
import shardstream.write.writer  # noqa: F401
from shardstream import Corpus, Filters, Writer
from tools.bench.jobs import Figures
from tools.bench.jobs.removal import measure_removal


def remove_overlap(file: str, test_file: str, out: str) -> Figures:
    return _measure_write(file, out, Filters(exclude=test_file))


def remove_near_duplicates(file: str, out: str) -> Figures:
    # This is the threshold of datatrove's default of 14 buckets of 8 hashes.
    return _measure_write(file, out, Filters(near_duplicates=0.72))


def _measure_write(file: str, out: str, filters: Filters) -> Figures:
    def write() -> None:
        with Writer(out, filters=filters) as writer:
            writer.write_all(Corpus.records(file, {"src": "text", "id": "id"}))

    def read_kept_ids() -> Iterator[str]:
        for table in Corpus.records(out):
            yield from table["id"].to_pylist()

    return measure_removal(write, file, read_kept_ids)
