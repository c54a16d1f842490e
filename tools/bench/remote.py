"""Reading from object storage with 30 ms of latency, and the bytes that many ranks fetch."""

from functools import partial

from tools.bench.corpus import generate_corpus
from tools.bench.harness import (
    MAX_TOKENS,
    Bench,
    make_warm_job,
    report,
    report_speed,
    run_job,
    run_warm_job,
)
from tools.bench.large import COPY_COUNT, GLOBAL_BATCHES
from tools.bench.slow_server import serve_with_latency

_RANKS = 8
_WORKERS = 4


def benchmark_remote(bench: Bench) -> None:
    bucket = bench.directory / "bucket"
    bucket.mkdir()
    corpus = bench.save("main", generate_corpus(bench.pairs))
    for library, write in (("shardstream", "write"), ("litdata", "write_blocks")):
        run_warm_job(library, write, corpus=corpus, out=bucket / library)
    with serve_with_latency(bench.directory) as traffic:
        make_remote_job = partial(make_warm_job, endpoint=traffic.url, max_tokens=MAX_TOKENS)
        make_own_job = partial(make_remote_job, "shardstream", path="s3://bucket/shardstream")
        results = bench.measure_warm_medians(
            {
                "first": make_own_job("read_first_batch"),
                "shardstream": make_own_job("read"),
                # `out` is LitData's download cache, which is emptied before each job.
                "litdata": make_remote_job(
                    "litdata",
                    "read_blocks",
                    path="s3://bucket/litdata",
                    out=bench.directory / "cache",
                ),
            }
        )
    report("S3 at 30 ms: first batch", f"{results['first']['seconds']:.2f} s")
    report_speed("S3 at 30 ms: read", results["shardstream"], "LitData", results["litdata"])


def benchmark_traffic(bench: Bench) -> None:
    path = bench.directory / "bucket/large"
    path.parent.mkdir()
    corpus = bench.save("main", generate_corpus(bench.pairs))
    run_warm_job("shardstream", "write", corpus=corpus, out=path, copies=COPY_COUNT)
    pair_count = COPY_COUNT * bench.pairs
    with serve_with_latency(bench.directory) as traffic:
        options = {"ranks": _RANKS, "workers": _WORKERS, "max_tokens": MAX_TOKENS}
        figures = run_job(
            "shardstream",
            "read_all_ranks",
            path="s3://bucket/large",
            endpoint=traffic.url,
            **options,
        )
    assert figures["pairs"] == pair_count
    copies = traffic.sent_bytes / sum(file.stat().st_size for file in path.iterdir())
    report(
        f"S3, {_RANKS} ranks x {_WORKERS} workers, {pair_count:,} pairs: bytes fetched",
        f"{copies:.2f}x the dataset; "
        f"{traffic.requests / pair_count * 1e6:,.0f} requests a million pairs",
    )
    options = {"ranks": 64, "global_batches": GLOBAL_BATCHES, "max_tokens": MAX_TOKENS}
    figures = run_job("ranks", "read_all_ranks", path=path, **options)
    assert figures["pairs"] == pair_count
    report(
        f"`global_batches={GLOBAL_BATCHES}` on 64 ranks: bytes read",
        f"{figures['copies']:.1f}x the dataset",
    )
