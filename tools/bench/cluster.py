"""The CPU time and I/O of the writer's process when a Dask cluster runs the tasks."""

import gzip
from pathlib import Path

import psutil
import pyarrow as pa
from distributed import LocalCluster

from tools.bench.harness import Bench, report, run_job
from tools.bench.real import get_data_directory
from tools.bench.text import download_tokenizer

_BYTES_PER_PAIR = 1000  # of `--pairs`, so 2 GB by default


def _get_cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _write_corpora(
    directory: Path, data_directory: Path, size_bytes: int
) -> dict[str, tuple[list[str], int]]:
    """Return the flags and the plain size of real text, repeated, in two forms."""
    sides = {
        s: pa.input_stream(data_directory / f"real-text/multi.{s}.zst").read()
        for s in ("src", "tgt")
    }
    copy_bytes = sum(map(len, sides.values()))
    copies = -(-size_bytes // copy_bytes)
    for side, text in sides.items():
        with (directory / side).open("wb") as file:
            file.writelines([text] * copies)
        compressed = gzip.compress(text, 6)
        for index in range(copies):
            (directory / f"{index:03d}.{side}.gz").write_bytes(compressed)
    plain_flags = [f"--{side}={directory / side}" for side in sides]
    gzip_flags = [f"--{side}={directory}/*.{side}.gz" for side in sides]
    return {
        "two text files": (plain_flags, copies * copy_bytes),
        f"{copies} pairs of gzip files": (gzip_flags, copies * copy_bytes),
    }


def benchmark_cluster(bench: Bench) -> None:
    data_directory = get_data_directory()
    if not data_directory:
        return
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    corpora = _write_corpora(bench.directory, data_directory, bench.pairs * _BYTES_PER_PAIR)
    with LocalCluster(n_workers=2, **options) as dask:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        for name, (flags, size) in corpora.items():
            out = bench.directory / "out"
            start_seconds = _get_cpu_seconds(processes)
            flags += [
                f"--tokenizer={download_tokenizer('WordPiece')}",
                f"--scheduler={dask.scheduler_address}",
            ]
            writer_stats = run_job("cluster", "write", cores=2, out=out, flags=flags)
            total = writer_stats["cpu"] + _get_cpu_seconds(processes) - start_seconds
            label = f"{size / 1e9:.1f} GB in {name}"
            fraction = writer_stats["cpu"] / total
            working_fraction = writer_stats["working"] / total
            figure = f"{fraction:.1%} of {total:.0f} s; {working_fraction:.1%} after its imports"
            report(f"{label}: the writer's CPU time", figure)
            io_bytes = writer_stats["bytes"]
            figure = f"{io_bytes / size:.2%} of the text ({io_bytes / 1e6:.1f} MB)"
            report(
                f"{label}: bytes that it reads, writes, sends or receives",
                figure,
            )
