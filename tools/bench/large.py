"""A dataset of ten times the pairs: reading, `global_batches`, resuming and the commands."""

from dataclasses import replace
from functools import partial
from pathlib import Path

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

COPY_COUNT = 10
GLOBAL_BATCHES = 64


def benchmark_large_dataset(bench: Bench) -> None:
    corpus = bench.save("main", generate_corpus(bench.pairs))
    for library in ("shardstream", "numpy"):
        out = bench.directory / library
        run_warm_job(library, "write", corpus=corpus, out=out, copies=COPY_COUNT)
    label = f"{COPY_COUNT * bench.pairs:,} pairs"
    path = bench.directory / "shardstream"
    _report_reading(label, path)
    _report_resuming(bench, label, path)
    _report_commands(replace(bench, rounds=min(bench.rounds, 3)), label, path)


def _report_reading(label: str, path: Path) -> None:
    """Read once in a new process each, for the peak memory."""
    read = partial(run_job, name="read", max_tokens=MAX_TOKENS)
    plain = read("shardstream", path=path)
    peer = read("numpy", path=path.with_name("numpy"))
    report_speed(f"read, {label}", plain, "hand-written NumPy", peer)
    report(f"memory above torch, {label}", f"{plain['memory'] / 1e6:.0f} MB")
    label += f", `global_batches={GLOBAL_BATCHES}`"
    figures = read("shardstream", path=path, global_batches=GLOBAL_BATCHES)
    report_speed(f"read, {label}", figures, "without", plain)
    report(f"memory above torch, {label}", f"{figures['memory'] / 1e6:.0f} MB")


def _report_resuming(bench: Bench, label: str, path: Path) -> None:
    options = {"path": path, "max_tokens": MAX_TOKENS}
    state = run_warm_job("shardstream", "save_state", fraction=0.99, **options)
    read = partial(make_warm_job, "shardstream", "read_first_batch", **options)
    results = bench.measure_warm_medians(
        {
            "at the start": read(),
            "resumed at 99%": read(state=state),
            "resumed at 99% on 8 ranks": read(state=state, ranks=8),
        }
    )
    for name, figures in results.items():
        report(f"first batch, {label}, {name}", f"{figures['seconds'] * 1e3:.0f} ms")


def _report_commands(bench: Bench, label: str, path: Path) -> None:
    flags_by_command = {
        "info": [],
        "head": [],
        "plan": [f"--max-tokens={MAX_TOKENS}", "--world-size=8", "--workers=2"],
        "verify": [],
    }
    results = bench.measure_medians(
        {
            name: make_warm_job("command", "measure_latency", arguments=[name, path, *flags])
            for name, flags in flags_by_command.items()
        }
    )
    for name, figures in results.items():
        report(f"`{name}`, {label}", f"{figures['seconds']:.2f} s")
