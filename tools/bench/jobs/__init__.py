"""One module for each library. A job is a function that returns its figures."""

import itertools
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tools.bench.corpus import Corpus

Figures = dict[str, float]
# Starts the output line that has a job's result.
FIGURES_PREFIX = "FIGURES "
_seeds = itertools.count()


def get_next_seed() -> int:
    """Return a seed that this process has not used, so that no epoch reuses a cached plan."""
    return next(_seeds)


def measure_rate(function: Callable[[], object], pairs: int) -> Figures:
    start = time.perf_counter()
    function()
    return {"rate": pairs / (time.perf_counter() - start)}


def measure_cpu_rate(function: Callable[[], object], pairs: int) -> Figures:
    start = time.process_time()
    function()
    return {"rate": pairs / (time.process_time() - start)}


def measure_write(write: Callable[[Corpus], object], corpus: str, out: str) -> Figures:
    """Time a write from pairs that are already in memory."""
    pairs = Corpus.load(Path(corpus))
    figures = measure_rate(lambda: write(pairs), len(pairs))
    stored = sum(file.stat().st_size for file in Path(out).rglob("*") if file.is_file())
    return {**figures, "bytes": stored / len(pairs)}


def measure_read(open_batches: Callable[[], Iterable[Any]]) -> Figures:
    """Time one epoch, from opening the dataset to the last padded batch."""
    start = time.perf_counter()
    pairs = 0
    for batch in open_batches():
        pairs += batch["input_ids"].shape[0]
    return {"rate": pairs / (time.perf_counter() - start), "pairs": pairs}


def get_memory_bytes(name: str) -> int:
    [kilobytes] = re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
