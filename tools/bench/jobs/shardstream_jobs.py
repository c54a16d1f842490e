"""shardstream's jobs that write and read encoded pairs."""

import time
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch  # noqa: F401  (imported before the clock starts, as in the peers' jobs)

import shardstream
from tools.bench.corpus import Corpus
from tools.bench.jobs import Figures, get_memory_bytes, get_next_seed, measure_read, measure_write

_DOMAINS = 16


def write(corpus: str, out: str, copies: int = 1) -> Figures:
    open_writer = shardstream.Writer  # imported before the clock starts, as the peers are

    table = Corpus.load(Path(corpus)).to_table()  # Arrow imports pandas for its first table

    def write_table(_: Corpus) -> None:
        with open_writer(out) as writer:
            for _copy in range(copies):
                writer.write_table(table)

    return measure_write(write_table, corpus, out)


def write_samples(corpus: str, out: str) -> Figures:
    open_writer = shardstream.Writer

    def write_pairs(pairs: Corpus) -> None:
        with open_writer(out) as writer:
            for src, tgt in pairs.iterate_pairs():
                writer.write({"src": src, "tgt": tgt})

    return measure_write(write_pairs, corpus, out)


def _make_dataset_factory(endpoint: str | None) -> Any:
    storage_options = endpoint and {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
    return partial(shardstream.ShardDataset, storage_options=storage_options)


def read_all_ranks(path: str, max_tokens: int, endpoint: str, ranks: int, workers: int) -> Figures:
    pairs = 0
    for rank in range(ranks):
        dataset = _make_dataset_factory(endpoint)(
            path, max_tokens=max_tokens, rank=rank, world_size=ranks
        )
        pairs += sum(shardstream.Loader(dataset, num_workers=workers, transform=_count_rows))
    return {"pairs": pairs}


def read_tokens(path: str, width: int, rows: int) -> Figures:
    options = {"layout": "packed", "max_length": width, "batch_size": rows, "seed": get_next_seed()}
    return measure_read(partial(shardstream.ShardDataset, path, **options))


def _count_rows(batch: Any) -> int:
    return len(batch.indices)


def read(
    path: str,
    max_tokens: int,
    loader: bool = False,
    endpoint: str | None = None,
    global_batches: int | None = None,
) -> Figures:
    baseline_bytes = get_memory_bytes("VmRSS")
    open_dataset = _make_dataset_factory(endpoint)
    open_loader = shardstream.Loader

    def open_batches() -> Iterable[Any]:
        dataset = open_dataset(
            path, max_tokens=max_tokens, global_batches=global_batches, seed=get_next_seed()
        )
        if loader:
            return open_loader(dataset)
        return dataset

    return {**measure_read(open_batches), "memory": get_memory_bytes("VmHWM") - baseline_bytes}


def measure_quality(path: str, max_tokens: int) -> Figures:
    """Padding, use of the budget, and how well batches mix 16 equal ranges of the corpus."""
    dataset = shardstream.ShardDataset(path, max_tokens=max_tokens)
    cells = tokens = budget = 0
    indices = []
    for batch in dataset:
        sizes = batch["input_ids"].numel(), batch["labels"].numel()
        cells = cells + sum(sizes)
        budget = budget + max(sizes)
        tokens += int(batch["attention_mask"].sum() + (batch["labels"] != -100).sum())
        indices.append(batch.indices)
    samples = dataset.num_samples
    shuffled = np.random.default_rng(0).permutation(samples)
    shuffled_batches = np.split(shuffled, np.cumsum([len(rows) for rows in indices])[:-1])

    def compute_distance(batches: list[Any]) -> float:
        mixes = [np.bincount(b * _DOMAINS // samples, minlength=_DOMAINS) / len(b) for b in batches]
        return float(np.abs(np.array(mixes) - 1 / _DOMAINS).sum(1).mean())

    return {
        "padding": 1 - tokens / cells,
        "budget": budget / (max_tokens * len(indices)),
        "shuffle": compute_distance(indices) / compute_distance(shuffled_batches),
    }


def save_state(path: str, max_tokens: int, fraction: float) -> dict[str, Any]:
    dataset = shardstream.ShardDataset(path, max_tokens=max_tokens)
    return next(islice(dataset, int(fraction * len(dataset)), None)).state


def read_first_batch(
    path: str, max_tokens: int, state: Any = None, ranks: int = 1, endpoint: str | None = None
) -> Figures:
    open_dataset = _make_dataset_factory(endpoint)
    start = time.perf_counter()
    dataset = open_dataset(path, max_tokens=max_tokens, rank=0, world_size=ranks)
    if state:
        dataset.load_state_dict(state)
    batches = iter(dataset)
    next(batches)
    seconds = time.perf_counter() - start
    del batches
    return {"seconds": seconds}
