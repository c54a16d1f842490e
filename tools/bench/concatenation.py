"""`pack="concatenate"`: how full its rows are, and its token rate against padded batches."""

from pathlib import Path

import numpy as np

from shardstream import Corpus, RandomAccessDataset, Writer
from shardstream.ragged import Array
from tools.bench import real
from tools.bench.harness import Bench, report, report_speed, run_warm_job
from tools.bench.text import download_tokenizer

_MAX_LENGTH = 2048
_BATCH_SIZE = 8
_DOCUMENT_COUNT = 12_000


def benchmark_concatenation(bench: Bench) -> None:
    length = _MAX_LENGTH * 6 // 10
    documents = list(np.random.default_rng(0).integers(1, 50_000, (_DOCUMENT_COUNT, length)))
    paths = {"documents of 0.6 x `max_length`": _write_ids(bench.directory / "equal", documents)}
    data = real.get_data_directory()
    if data:
        c4 = bench.directory / "c4"
        with Writer(c4, tokenizer=download_tokenizer("byte-level BPE")) as writer:
            writer.write_all(Corpus.records(data / "llamafactory/c4_demo.jsonl"))
        documents = [next(iter(sample.values())) for sample in RandomAccessDataset(c4)]
        copy_count = _DOCUMENT_COUNT // len(documents)
        paths["C4"] = c4
        paths[f"C4, {copy_count} copies"] = _write_ids(
            c4.with_name("copies"), documents * copy_count
        )
    for name, path in paths.items():
        figures = run_warm_job(
            "concatenation",
            "compare_layouts",
            path=path,
            max_length=_MAX_LENGTH,
            batch_size=_BATCH_SIZE,
            rounds=bench.rounds,
        )
        report(
            f"rows of {name}",
            f"{figures['fill']:.2%} full; with blank rows {figures['fill_with_blank_rows']:.2%}, "
            f"and for `packed` {figures['packed_fill']:.2%}",
        )
        rates = [{"rate": figures[key]} for key in ("concatenated", "causal")]
        report_speed(f"tokens read from {name}", rates[0], "`causal`", rates[1])


def _write_ids(path: Path, documents: list[Array]) -> Path:
    with Writer(path) as writer:
        for ids in documents:
            writer.write({"input_ids": ids})
    return path
