"""shardstream's command line, with its modules imported, as the peers' are."""

import os
import subprocess
import sys

import pandas  # noqa: F401  (Arrow imports it for its first table, if it is installed)

import shardstream.inspection.export.formats
import shardstream.inspection.export.tables
import shardstream.write.writer  # noqa: F401
from shardstream.cli.app import app
from tools.bench.jobs import Figures, get_memory_bytes, measure_rate

_CHATS_SCRIPT = """
import sys
from shardstream import Corpus, Writer
with Writer(sys.argv[1], tokenizer=sys.argv[2], chat=True) as writer:
    writer.write_all(Corpus.records(sys.argv[3]))
"""


def call(arguments: list[str], pairs: int, out: str = "") -> Figures:
    figures = measure_rate(lambda: app(arguments, standalone_mode=False), pairs)
    return {**figures, "memory": get_memory_bytes("VmHWM")}


def measure_latency(arguments: list[str]) -> Figures:
    """Time a command in a new process, including the interpreter's startup."""
    command = [sys.executable, "-m", "shardstream", *arguments]
    rate = measure_rate(lambda: subprocess.run(command, check=True, capture_output=True), 1)["rate"]
    return {"seconds": 1 / rate}


def write_text(src: str, tgt: str, pairs: int, out: str, tokenizer: str | None = None) -> Figures:
    flags = ["--tokenizer", tokenizer] if tokenizer else ["--ids"]
    return call(["write", out, "--src", src, "--tgt", tgt, *flags], pairs)


def write_records(file: str, tokenizer: str, pairs: int, out: str) -> Figures:
    fields = ["--field=src=src", "--field=tgt=tgt"] if file.endswith("sv") else []
    return call(["write", out, "--input", file, "--tokenizer", tokenizer, *fields], pairs)


def write_in_new_process(arguments: list[str], pairs: int, out: str) -> Figures:
    """Time `shardstream write` from the start of Python to its exit."""
    return _measure_process(["-m", "shardstream", "write", out, *arguments], pairs)


def write_chats_in_new_process(file: str, tokenizer: str, pairs: int, out: str) -> Figures:
    """Time a script that uses `Writer`, from the start of Python to its exit."""
    return _measure_process(["-c", _CHATS_SCRIPT, out, tokenizer, file], pairs)


def _measure_process(arguments: list[str], pairs: int) -> Figures:
    """Return the rate by CPU time, and `wall_rate`."""
    start = os.times()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    stop = os.times()
    cpu_seconds = stop.children_user + stop.children_system
    cpu_seconds -= start.children_user + start.children_system
    return {"rate": pairs / cpu_seconds, "wall_rate": pairs / (stop.elapsed - start.elapsed)}


def read_first_batch(
    file: str, flags: list[str], layout: str, tokenizer: str, pairs: int, out: str
) -> Figures:
    import torch  # noqa: F401  (imported before the clock starts, as is the kernel)

    import shardstream.batch.kernel  # noqa: F401
    from shardstream import ShardDataset

    def prepare() -> None:
        app(
            ["write", out, "--input", file, "--tokenizer", tokenizer, *flags], standalone_mode=False
        )
        next(iter(ShardDataset(out, layout=layout, max_length=2048, batch_size=8)))

    return measure_rate(prepare, pairs)


def export(path: str, dest: str, pairs: int, out: str) -> Figures:
    return call(["export", path, f"{out}/{dest}"], pairs)
