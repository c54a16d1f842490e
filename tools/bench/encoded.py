"""Reading and writing encoded pairs, compared with other libraries."""

from functools import partial
from pathlib import Path

from shardstream import Writer
from tools.bench import chart, real
from tools.bench.corpus import generate_corpus
from tools.bench.harness import (
    MAX_TOKENS,
    Bench,
    Job,
    make_job,
    make_warm_job,
    report,
    report_speed,
    run_warm_job,
)
from tools.bench.jobs import Figures

# The slowest peers get this many pairs. Their rates do not depend on the size.
SLOW_PEER_PAIRS = 50_000
# By name: the library, and its jobs for writing and for reading.
_READERS = {
    "shardstream": ("shardstream", "write", "read"),
    "hand-written NumPy": ("numpy", "write", "read"),
    "Lance": ("lance", "write", "read"),
    "LanceDB": ("lancedb", "write", "read"),
    "Zephon": ("zephon", "write", "read"),
    "LitData": ("litdata", "write_blocks", "read_blocks"),
    "datasets": ("datasets", "write", "read"),
}


def _prepare_read_jobs(bench: Bench, corpus: Path, max_tokens: int) -> dict[str, Job]:
    """Write the corpus for each reader, and return the jobs that read it."""
    # Some peers cache a dataset's metadata by path, so each corpus gets its own directory.
    directory = bench.directory / corpus.stem
    directory.mkdir()
    jobs = {}
    for name, (library, write, read) in _READERS.items():
        path = directory / library
        run_warm_job(library, write, corpus=corpus, out=path)
        jobs[name] = make_warm_job(library, read, path=path, max_tokens=max_tokens)
    return jobs


def _report_readers(label: str, results: dict[str, Figures], pair_count: int) -> None:
    for name in _READERS:
        assert results[name]["pairs"] == pair_count, (name, results[name])
        if name != "shardstream":
            report_speed(label, results["shardstream"], name, results[name])


def benchmark_main_case(bench: Bench) -> None:
    jobs = _prepare_read_jobs(bench, bench.save("main", generate_corpus(bench.pairs)), MAX_TOKENS)
    path = bench.directory / "main/shardstream"
    small_path = bench.directory / "by-pair"
    small_corpus = bench.save("small", generate_corpus(SLOW_PEER_PAIRS))
    run_warm_job("litdata", "write", corpus=small_corpus, out=small_path)
    by_pair = "LitData, a pair an item"
    read = partial(make_warm_job, name="read", max_tokens=MAX_TOKENS)
    jobs[by_pair] = read("litdata", path=small_path)
    jobs["loader"] = read("shardstream", path=path, loader=True)
    results = bench.measure_warm_medians(jobs)
    _report_readers("read", results, bench.pairs)
    report_speed("read", results["shardstream"], by_pair, results[by_pair])
    report_speed("read with `Loader`", results["loader"], "a plain loop", results["shardstream"])
    if bench.chart:
        rates = {name: results[name]["rate"] for name in (*_READERS, by_pair)}
        bench.chart.write_text(chart.render_bar_chart(rates))

    # The first epoch of a process also imports Numba and loads the compiled kernels.
    read = partial(make_job, name="read", max_tokens=MAX_TOKENS)
    results = bench.measure_medians(
        {name: read(name, path=path.with_name(name)) for name in ("shardstream", "lance")}
    )
    report_speed("read, in a new process", results["shardstream"], "Lance", results["lance"])
    report("reader memory above torch", f"{results['shardstream']['memory'] / 1e6:.0f} MB")


def benchmark_other_shapes(bench: Bench) -> None:
    """Corpora that differ from the main one in one way each, and real ones."""
    documents = generate_corpus(bench.pairs // 64, seed=4, scale=32)
    shapes = {
        **{name: (pairs, MAX_TOKENS) for name, pairs in real.load_corpora().items()},
        "1,000 pairs": (generate_corpus(1000, seed=1), MAX_TOKENS),
        "documents of up to 8k tokens": (documents, 32_768),
    }
    for index, (name, (pairs, max_tokens)) in enumerate(shapes.items()):
        jobs = _prepare_read_jobs(bench, bench.save(f"shape-{index}", pairs), max_tokens)
        _report_readers(f"read, {name}", bench.measure_warm_medians(jobs), len(pairs))

    get_path = bench.directory.joinpath
    corpus = bench.save("documents", documents)
    run_warm_job("litdata", "write_tokens", corpus=corpus, out=get_path("litdata"))
    with Writer(get_path("shardstream")) as writer:
        writer.write_table(documents.to_table().select(["src"]))
    results = bench.measure_warm_medians(
        {
            name: make_warm_job(name, "read_tokens", path=get_path(name), width=8192, rows=4)
            for name in ("shardstream", "litdata")
        }
    )
    label = "read, packed rows of 8,192"
    report_speed(label, results["shardstream"], "LitData's `TokensLoader`", results["litdata"])


def benchmark_table_writing(bench: Bench) -> None:
    corpus = bench.save("main", generate_corpus(bench.pairs))
    write = partial(make_warm_job, name="write", corpus=corpus, out=bench.directory / "out")
    peers = {"zstd Parquet": "parquet", "Lance": "lance", "datasets, uncompressed": "datasets"}
    jobs = {name: write(library) for name, library in peers.items()}
    jobs["shardstream"] = write("shardstream")
    small_corpus = bench.save("small", generate_corpus(bench.pairs // 10))
    jobs["samples"] = write("shardstream", name="write_samples", corpus=small_corpus)
    results = bench.measure_warm_medians(jobs)
    for peer in peers:
        report_speed("`write_table`", results["shardstream"], peer, results[peer])
    report_speed(
        "`write`, one pair a call", results["samples"], "`write_table`", results["shardstream"]
    )
    sizes = "; ".join(f"{peer} {results[peer]['bytes']:,.1f}" for peer in peers)
    report("bytes a pair", f"{results['shardstream']['bytes']:.1f}; {sizes}")
