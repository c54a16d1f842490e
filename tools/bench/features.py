"""Layouts, random access, other sources, mixes and streams."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardstream import Writer
from tools.bench.corpus import generate_corpus
from tools.bench.encoded import SLOW_PEER_PAIRS
from tools.bench.harness import (
    MAX_TOKENS,
    Bench,
    make_warm_job,
    report,
    report_speed,
    run_job,
    run_warm_job,
)

# The sources of a `Mix`, and its keyword arguments.
type MixCase = tuple[dict[str, Path], dict[str, int]]
_make_epoch_job = partial(make_warm_job, "features", "read_epoch", max_tokens=MAX_TOKENS)


def write_dataset(path: Path, table: pa.Table, **options: object) -> Path:
    with Writer(path, **options) as writer:
        writer.write_table(table)
    return path


def benchmark_layouts(bench: Bench) -> None:
    """All layouts read the same tokens, so sample rates are proportional to token rates."""
    get_path = bench.directory.joinpath
    pairs = generate_corpus(bench.pairs)
    labels = pa.array(np.arange(len(pairs)) % 3)
    source = write_dataset(get_path("pairs"), pairs.to_table().append_column("label", labels))
    bounds = pairs.src[1] + pairs.tgt[1]
    sizes = np.stack([np.diff(pairs.src[1]), np.diff(pairs.tgt[1])], 1).ravel()
    values = [
        np.concatenate([pairs.src[0], pairs.tgt[0]]),
        np.resize(np.uint8([0, 1]), len(sizes)).repeat(sizes),
    ]
    columns = [pa.ListArray.from_arrays(bounds, flat) for flat in values]
    masked = write_dataset(get_path("masked"), pa.table(columns, ["input_ids", "loss_mask"]))
    jobs = {
        n: _make_epoch_job(source=source, layout=n)
        for n in ("seq2seq", "pair", "bi_encoder", "causal", "fields")
    }
    jobs |= {
        "packed": _make_epoch_job(source=source, layout="packed", max_length=512),
        "causal with a mask": _make_epoch_job(source=masked, layout="causal"),
        "packed with a mask": _make_epoch_job(source=masked, layout="packed", max_length=512),
        "seq2seq in five shapes": _make_epoch_job(source=source, shapes=[16, 32, 64, 128, 256]),
    }
    results = bench.measure_warm_medians(jobs)
    for name in list(jobs)[1:]:
        report_speed(name, results[name], "seq2seq", results["seq2seq"])


def benchmark_random_access(bench: Bench) -> None:
    """Each job opens the dataset. Ours reads as many samples as it has, and so every block."""
    pair_count = bench.pairs // 4
    corpus = bench.save("main", generate_corpus(pair_count))
    get_path = bench.directory.joinpath
    for library in ("shardstream", "datasets"):
        run_warm_job(library, "write", corpus=corpus, out=get_path(library))
    for size, name in ((1, "one index a call"), (64, "64 a call")):
        read = partial(make_warm_job, name="read_random", size=size)
        results = bench.measure_warm_medians(
            {
                "shardstream": read("features", path=get_path("shardstream"), count=pair_count),
                # It maps its file and caches nothing, so its rate does not depend on `count`.
                "peer": read("datasets", path=get_path("datasets"), count=pair_count // 20),
            }
        )
        report_speed(f"random access, {name}", results["shardstream"], "datasets", results["peer"])


def write_mixes(directory: Path, table: pa.Table) -> dict[str, MixCase]:
    """Return mixes by name, each with about as many samples in an epoch as `table` has."""
    row_count = len(table)

    def write_sources(name: str, sizes: list[int]) -> dict[str, Path]:
        starts = np.cumsum([0, *sizes])
        return {
            str(index): write_dataset(
                directory / f"{name}-{index}", table.slice(starts[index], size)
            )
            for index, size in enumerate(sizes)
        }

    three = write_sources("three", [row_count // 20, row_count // 4, row_count * 7 // 10])
    skewed = write_sources("skewed", [row_count // 2000, row_count // 60, row_count // 2])
    sizes = np.geomspace(row_count // 2000, row_count // 55, 200).astype(int).tolist()
    options = {"temperature": 5}
    return {
        "3 sources": (three, options),
        "3 sources, 1,000 times apart in size": (skewed, {**options, "epoch_samples": row_count}),
        "200 sources": (write_sources("many", sizes), options),
    }


def benchmark_sources(bench: Bench) -> None:
    get_path = bench.directory.joinpath
    table = generate_corpus(bench.pairs).to_table()
    plain = write_dataset(get_path("plain"), table)
    scores = pa.array(np.random.default_rng(0).random(len(table), np.float32))
    scored = write_dataset(get_path("scored"), table.append_column("score", scores))
    mixes = write_mixes(bench.directory, table)
    jobs = {
        f"`Mix`, {name}": _make_epoch_job(source=sources, mix=options)
        for name, (sources, options) in mixes.items()
    }
    swapped = {"fields": {"src": "tgt", "tgt": "src"}, "tags": {"src": 5}}
    jobs |= {
        "a list of 3 datasets": _make_epoch_job(source=list(mixes["3 sources"][0].values())),
        "`Source`, swapped and tagged": _make_epoch_job(source=plain, view=swapped),
        "`Source`, all but 2,000 pairs": _make_epoch_job(source=plain, view={}, split=2000),
        "`Source`, 90% by a condition": _make_epoch_job(
            source=scored, view={"where": "score > 0.1"}
        ),
    }
    results = bench.measure_warm_medians({"plain": _make_epoch_job(source=plain), **jobs})
    for name in jobs:
        report_speed(name, results[name], "one dataset", results["plain"])


def benchmark_streams(bench: Bench) -> None:
    corpus = bench.save("main", generate_corpus(bench.pairs // 10))
    small_corpus = bench.save("small", generate_corpus(min(bench.pairs, SLOW_PEER_PAIRS)))
    shards = bench.directory / "shards"
    run_warm_job("webdataset", "write", corpus=small_corpus, out=shards)
    read = partial(make_warm_job, max_tokens=MAX_TOKENS)
    results = bench.measure_warm_medians(
        {
            "bucket": read("features", "bucket", corpus=corpus),
            "numpy": read("features", "bucket", corpus=corpus, tail=True),
            "shards": read("features", "read_shards", path=shards),
            "webdataset": read("webdataset", "read", path=shards),
        }
    )
    report_speed("`bucket`", results["bucket"], "the peers' NumPy routine", results["numpy"])
    report_speed("per-sample shards", results["shards"], "webdataset", results["webdataset"])
    steps = [bench.pairs // 400, bench.pairs // 40]
    peaks = run_job(
        "features",
        "measure_endless_memory",
        corpus=small_corpus,
        max_tokens=MAX_TOKENS,
        steps=steps,
    )
    figure = "; ".join(f"{peaks[str(n)] / 1e6:.0f} MB after {n:,} steps" for n in steps)
    report("memory of an endless stream", figure)
