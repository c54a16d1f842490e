"""Parquet with zstd, as Arrow writes it."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tools.bench.jobs import Figures, measure_rate, measure_write


def write(corpus: str, out: str) -> Figures:
    file = Path(out, "pairs.parquet")
    return measure_write(
        lambda pairs: pq.write_table(pairs.to_table(), file, compression="zstd"), corpus, out
    )


def write_text(src: str, tgt: str, pairs: int, out: str) -> Figures:
    """Lines of ids, split and parsed by Arrow."""

    def read_column(file: str) -> pa.Array:
        lines = pc.split_pattern(pa.array([Path(file).read_text()[:-1]], pa.large_string()), "\n")
        return pc.split_pattern(lines.flatten(), " ").cast(pa.list_(pa.uint16()))

    def write() -> None:
        table = pa.table({"src": read_column(src), "tgt": read_column(tgt)})
        pq.write_table(table, f"{out}/pairs.parquet", compression="zstd")

    return measure_rate(write, pairs)
