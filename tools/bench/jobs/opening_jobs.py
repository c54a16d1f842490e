"""Opening a huge dataset. Each case runs in a forked process, with no stored counts at first."""

import contextlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from shardstream import Causal, Mix, Preference, Seq2Seq, ShardDataset, Source, Writer
from shardstream.loader import worker_start
from shardstream.plan.cursor import Cursor, Segment
from shardstream.plan.measurements import CutRequest
from shardstream.read.windows import WindowReader
from tools.bench.corpus import Corpus
from tools.bench.jobs import Figures, get_memory_bytes

_RANKS = 1024
_WORKERS = 4
_EPOCH = 400
_PACKED = {"layout": "packed", "max_length": 2048}
_PADDING_FREE = {"layout": Seq2Seq(padding_free=True)}


def _mix(path: str, other_path: str, **options: Any) -> Mix:
    return Mix({"huge": path, "small": other_path}, weights={"huge": 9, "small": 1}, **options)


# By name: a function of the huge and a small dataset's path that gives the source, and the options.
CASES: dict[str, tuple[Callable[[str, str], Any], dict[str, Any]]] = {
    "padded": (lambda path, _: path, {}),
    "global_batches": (lambda path, _: path, {"global_batches": 2048}),
    "packed": (lambda path, _: path, _PACKED),
    "concatenated": (
        lambda path, _: path,
        {"layout": Causal(response="tgt", pack="concatenate"), "max_length": 2048},
    ),
    "padding-free": (lambda path, _: path, _PADDING_FREE),
    "pair": (lambda path, _: path, {"layout": "pair"}),
    "bi-encoder": (lambda path, _: path, {"layout": "bi_encoder"}),
    "preference": (lambda path, _: path, {"layout": Preference("src", "tgt", "tgt")}),
    "prompt": (lambda path, _: path, {"layout": "prompt"}),
    "split(2000)": (lambda path, _: Source(path).split(2000)[0], {}),
    "the held-out part of split(2000)": (lambda path, _: Source(path).split(2000)[1], {}),
    "split(0.01)": (lambda path, _: Source(path).split(0.01)[0], {}),
    "where": (lambda path, _: Source(path, where="score >= 30"), {}),
    "a list": (lambda *paths: list(paths), {}),
    "a Mix": (_mix, {}),
    "a packed Mix": (_mix, _PACKED),
    "a packed Mix with epochs of 300,000": (
        lambda *paths: _mix(*paths, epoch_samples=300_000),
        _PACKED,
    ),
    "a padding-free Mix": (_mix, _PADDING_FREE),
}
_SCALED_CASES = ("concatenated", "preference", "prompt", "split(0.01)")


def write_scored(corpus: str, out: str) -> Figures:
    """Write the pairs with a `score` from 0 to 99."""
    table = Corpus.load(Path(corpus)).to_table()
    scores = np.random.default_rng(0).integers(0, 100, len(table))
    with Writer(out) as writer:
        writer.write_table(table.append_column("score", [scores]))
    return {}


class _PlanningReader(WindowReader):
    """Plans without loading a window, which is the first batch's cost and not that of opening."""

    def _measure_window(self, request: Any) -> Any:
        if isinstance(request, CutRequest):
            raise _WindowNeeded
        return request.window.sizes


class _WindowNeeded(Exception):
    """Planning cannot continue without the samples of a window."""


def open_case(name: str, path: str, other_path: str) -> Figures:
    """Open the dataset, and plan a worker's first window of a late epoch."""
    make_source, options = CASES[name]
    start_bytes = get_memory_bytes("VmRSS")
    start = time.process_time()
    source = make_source(path, other_path)
    dataset = ShardDataset(source, max_tokens=4096, rank=0, world_size=_RANKS, **options)
    segment = Segment(*dataset._reader.get_topology(_RANKS, _WORKERS, 1), 0)
    reader = _PlanningReader(dataset._reader, Cursor(_EPOCH, (segment,)))
    with contextlib.suppress(_WindowNeeded):
        next(reader.iterate_tasks(reader.build_schedule(), 0, 0, _WORKERS))
    seconds = time.process_time() - start
    memory = get_memory_bytes("VmHWM") - start_bytes
    payload, _ = worker_start._dump_argument(dataset)
    return {"seconds": seconds, "memory": memory, "pickle": len(payload)}


def _compile_kernels() -> None:
    for name in ("fill", "split"):
        import_module(f"shardstream.plan.{name}_kernel")
    histogram_kernel = import_module("shardstream.plan.histogram_kernel")
    for dtype in (np.uint8, np.uint16):
        ones = np.ones(1, np.uint8)
        histograms = histogram_kernel.CompiledHistograms(ones, ones.astype(dtype), ones)
        histograms.sum_by_block(histograms.count_by_cost())


def open_cases(path: str, other_path: str, group: str) -> Figures:
    """Return CPU seconds, and the peak memory that opening adds to that of the imports."""
    figures = {"imports": float(get_memory_bytes("VmRSS"))}
    context = multiprocessing.get_context("fork")
    # Numba compiles each kernel once for an installation, which is no part of opening.
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(_compile_kernels).result()
    names = [name for name in CASES if name not in _SCALED_CASES]
    if group == "scaled":
        names = list(_SCALED_CASES)
    for name in names:
        with tempfile.TemporaryDirectory() as counts_directory:
            os.environ["SHARDSTREAM_COUNTS_DIR"] = counts_directory
            for attempt in ("first", "again"):
                with ProcessPoolExecutor(1, context) as pool:
                    result = pool.submit(open_case, name, path, other_path).result()
                figures |= {f"{name}/{attempt}/{key}": value for key, value in result.items()}
                if not os.listdir(counts_directory):
                    break
    return figures
