"""Load balance across ranks."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardstream import Writer
from tools.bench.corpus import generate_corpus
from tools.bench.harness import Bench, make_job, report, run_warm_job
from tools.bench.jobs import Figures

_CASES = {
    "seq2seq, `max_tokens=4096`": ("pairs", {"layout": "seq2seq", "max_tokens": 4096}),
    "seq2seq, `batch_size=128`": ("pairs", {"layout": "seq2seq", "batch_size": 128}),
    "causal, `max_tokens=16384`": ("documents", {"layout": "causal", "max_tokens": 16384}),
    "causal, `batch_size=4`": ("documents", {"layout": "causal", "batch_size": 4}),
    "packed, one row of 8,192": (
        "documents",
        {"layout": "packed", "batch_size": 1, "max_length": 8192},
    ),
}
_DDP_STEPS = 96


def _write_dataset(path: Path, lengths: np.ndarray) -> None:
    """Only lengths matter here, so all ids are equal."""
    np.save(path.with_suffix(".npy"), lengths)
    with Writer(path) as writer:
        for part in np.array_split(lengths, 20, axis=1):
            bounds = [np.append(0, side.cumsum()).astype(np.int32) for side in part]
            sides = [pa.ListArray.from_arrays(b, np.full(b[-1], 300, np.uint16)) for b in bounds]
            writer.write_table(pa.table(sides, ["src", "tgt"][: len(sides)]))


def _format_utilization(figures: Figures) -> str:
    return f"{figures['busy']:.1%} busy, {figures['useful']:.1%} useful"


def benchmark_busy_fraction(bench: Bench) -> None:
    get_path = bench.directory.joinpath
    pairs = generate_corpus(bench.pairs)
    _write_dataset(get_path("pairs"), np.diff([pairs.src[1], pairs.tgt[1]]))
    documents = np.random.default_rng(0).lognormal(6.4, 1.1, (1, bench.pairs // 20))
    _write_dataset(get_path("documents"), documents.clip(2, 8191).astype(int))
    for case, (name, options) in _CASES.items():
        size = {key: options[key] for key in ("max_tokens", "batch_size") if key in options}
        for ranks in (8, 64):
            data = {"lengths": get_path(f"{name}.npy"), "ranks": ranks}
            label = f"{case}, {ranks} ranks"
            measure = partial(
                run_warm_job,
                "ranks",
                "measure_busy_fraction",
                path=get_path(name),
                **data,
                **options,
            )
            report(f"{label}, no option", _format_utilization(measure()))
            for option in ({"balance": True}, {"global_batches": 4 * ranks}):
                measured = measure(**option)
                report(
                    f"{label}, `{next(iter(option))}`",
                    _format_utilization(measured),
                )
            if options["layout"] != "packed":
                _report_peers(label, data, size)


def _report_peers(label: str, data: dict[str, object], size: dict[str, int]) -> None:
    """Each peer gets the best of a few settings."""

    def format_best(measured: list[Figures]) -> str:
        return _format_utilization(max(measured, key=lambda figures: figures["useful"]))

    if "batch_size" in size:
        grouped = partial(run_warm_job, "ranks", "measure_group_by_length", **data, **size)
        report(
            f"{label}, `group_by_length`", format_best([grouped(accumulation=n) for n in (1, 4)])
        )
    sample = partial(run_warm_job, "lhotse", "measure_busy_fraction", **data, **size)
    report(f"{label}, Lhotse", format_best([sample(buckets=n) for n in (30, 100)]))


def benchmark_two_ranks(bench: Bench) -> None:
    path = bench.directory / "pairs"
    with Writer(path) as writer:
        writer.write_table(generate_corpus(bench.pairs // 10, vocabulary=2000).to_table())
    train = partial(
        make_job, "ranks", "train_two_ranks", cores=2, path=path, batch_size=64, steps=_DDP_STEPS
    )
    pairs = {
        "`balance`": ({}, {"balance": True}),
        "`global_batches=8`": ({"step_multiple": 4}, {"global_batches": 8}),
    }
    for name, (baseline_options, option) in pairs.items():
        results = bench.measure_medians(
            {"without": train(**baseline_options), "with": train(**option)}
        )
        times = f"{results['with']['seconds']:.1f} s against {results['without']['seconds']:.1f} s"
        ratio = results["with"]["rate"] / results["without"]["rate"]
        report(
            f"{_DDP_STEPS} steps of DDP on two cores, {name}",
            f"{times}; {ratio:.2f}x the tokens a second",
        )
