"""From text files to shards."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from huggingface_hub import hf_hub_download

from shardstream.format.block import concatenate_blocks
from shardstream.sources.concat import ConcatSource
from tools.bench import real
from tools.bench.corpus import generate_corpus
from tools.bench.harness import Bench, make_job, report, report_speed, run_job
from tools.bench.jobs import Figures
from tools.bench.text_corpus import write_lines, write_text

TOKENIZERS = {
    "Unigram": "google-t5/t5-small",
    "WordPiece": "google-bert/bert-base-cased",
    "byte-level BPE": "openai-community/gpt2",
}
TOKENIZERS_VERSIONS = ("0.23.3", "1.0.1")


def download_tokenizer(kind: str) -> str:
    return hf_hub_download(
        {**TOKENIZERS, "XLM-R": "FacebookAI/xlm-roberta-base"}[kind], "tokenizer.json"
    )


def write_text_files(bench: Bench, pairs: int) -> dict[str, object]:
    files = {side: bench.directory / f"{pairs}.{side}" for side in ("src", "tgt")}
    for seed, file in enumerate(files.values()):
        write_text(file, pairs, seed, download_tokenizer("Unigram"))
    return {**files, "pairs": pairs, "out": bench.directory / "out"}


def benchmark_tokenizing(bench: Bench) -> None:
    """Use real text only: synthetic text repeats words, which favors a tokenizer's cache."""
    if not real.get_data_directory():
        return
    out = bench.directory / "out"
    for name, kinds in (("multi", TOKENIZERS), ("cjk", ["XLM-R"])):
        files = real.extract_text_files(name, bench.directory)
        cases = {}
        for kind, version in product(kinds, TOKENIZERS_VERSIONS):
            cases[f"{kind}, tokenizers {version}"] = (download_tokenizer(kind), version)
        if name == "multi":
            for kind in ("bpe", "unigram"):
                cases[f"SentencePiece {kind}"] = (real.learn_model(files, kind), "")
        for case, (file, version) in cases.items():
            options = {"tokenizers": version, "tokenizer": file, "out": out}
            peer_figures = run_job("datasets", "write_text", **options, **files)
            figures = run_job("command", "write_text", **options, **files)
            report_speed(f"text, {name}, {case}", figures, "`datasets.map`", peer_figures)
            if case == f"byte-level BPE, tokenizers {TOKENIZERS_VERSIONS[1]}":
                _report_dedicated(f"text, {name}, {case}", figures, file, files, out)


def _report_dedicated(
    label: str, figures: Figures, file: str, files: dict[str, Any], out: Path
) -> None:
    """Compare with the fastest dedicated tokenizer that reproduces the ids in `out`."""
    data = ConcatSource.open(out)
    ids = concatenate_blocks(data.read_blocks(np.arange(len(data.blocks))))
    expected = out.with_suffix(".npz")
    np.savez(expected, **{side: ids[side].values for side in ids})
    figures_by_library = {
        library: run_job(
            "fast_tokenizers", "encode", engine=library, tokenizer=file, expected=expected, **files
        )
        for library in ("gigatoken", "fastokens")
    }
    matching = {
        library: peer_figures
        for library, peer_figures in figures_by_library.items()
        if peer_figures["is_same"]
    }
    if matching:
        best = max(matching, key=lambda library: matching[library]["rate"])
        report_speed(label, figures, f"{best}, encoding alone", matching[best])
    else:
        report(label, "no dedicated tokenizer gives the same ids")


def _benchmark_two_processes(bench: Bench) -> None:
    """Compare `--processes=2` with 1 on two cores, by wall time, with start-up."""
    data = real.get_data_directory()
    if not data:
        return
    small_files = {
        "src": data / "ntrex/newstest2019-ref.deu.txt",
        "tgt": data / "ntrex/newstest2019-src.eng.txt",
        "pairs": 1997,
    }

    def write(files: dict[str, Any], kind: str, processes: int) -> Figures:
        arguments = ["--src", files["src"], "--tgt", files["tgt"], f"--processes={processes}"]
        arguments += ["--tokenizer", download_tokenizer(kind)]
        options = {"arguments": arguments, "pairs": files["pairs"], "out": bench.directory / "out"}
        return {"rate": run_job("command", "write_in_new_process", cores=2, **options)["wall_rate"]}

    corpora = (small_files, real.extract_text_files("multi", bench.directory))
    for files, kind in product(corpora, ("byte-level BPE", "WordPiece")):
        results = bench.measure_medians(
            {str(processes): partial(write, files, kind, processes) for processes in (1, 2)}
        )
        label = f"two processes, {files['pairs']:,} real pairs, {kind}"
        report_speed(label, results["2"], "one process", results["1"])


def benchmark_scaling(bench: Bench) -> None:
    _benchmark_two_processes(bench)
    small, large = (
        write_text_files(bench, pairs) for pairs in (bench.pairs // 4, 5 * bench.pairs // 2)
    )
    write = partial(
        run_job,
        "command",
        "write_text",
        tokenizers=TOKENIZERS_VERSIONS[1],
        tokenizer=download_tokenizer("Unigram"),
    )
    one_core, two_cores = (write(cores=cores, **large) for cores in (1, 2))
    report_speed("made-up text on two cores", two_cores, "one core", one_core)
    small_mb = write(**small)["memory"] / 1e6
    large_mb = one_core["memory"] / 1e6
    report("writer memory, text", f"{small_mb:.0f} MB; {large_mb:.0f} MB at 10x the input")


def benchmark_id_lines(bench: Bench) -> None:
    table = generate_corpus(bench.pairs).to_table()
    files = {side: Path(bench.directory, side) for side in table.column_names}
    for side, file in files.items():
        write_lines(pc.binary_join(table[side].chunk(0).cast(pa.list_(pa.string())), " "), file)
    write = partial(
        make_job, name="write_text", pairs=len(table), out=bench.directory / "out", **files
    )
    results = bench.measure_medians({name: write(name) for name in ("command", "parquet")})
    report_speed("`write --ids`", results["command"], "Arrow to zstd Parquet", results["parquet"])
