"""shardstream's layouts, mixes, random access and streams."""

import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from shardstream import Mix, RandomAccessDataset, Seq2Seq, ShardDataset, Source, Stream
from tools.bench import corpus as synthetic
from tools.bench.jobs import Figures, get_memory_bytes, get_next_seed, measure_rate, measure_read
from tools.bench.tail import bucket_pairs


def _drain(items: Iterable[Any]) -> None:
    for _ in items:
        pass


def read_epoch(source: Any, mix: dict[str, Any] | None = None, **options: Any) -> Figures:
    shapes = options.pop("shapes", None)
    if shapes:
        options["layout"] = Seq2Seq(shapes=shapes)
    start = time.perf_counter()
    view = options.pop("view", None)
    if view is not None:
        source = Source(source, **view)
        held_out_count = options.pop("split", 0)
        if held_out_count:
            source, _ = source.split(held_out_count)
    dataset = ShardDataset(
        source if mix is None else Mix(source, **mix), seed=get_next_seed(), **options
    )
    _drain(dataset)
    return {"rate": dataset.num_samples / (time.perf_counter() - start)}


def measure_fill(source: str, max_length: int, batch_size: int, mixed: bool) -> Figures:
    """Return the fraction of packed cells that hold a token, blank rows included."""
    options = {"max_length": max_length, "batch_size": batch_size}
    lengths = RandomAccessDataset(source, layout="causal", max_length=max_length).lengths
    parts = dict(zip("ab", Source(source).split(0.2), strict=True))
    mix = Mix(parts, weights={"a": 3, "b": 2})  # repeats samples of one part, subsamples the other
    tokens = cells = 0
    for batch in ShardDataset(mix if mixed else source, layout="packed", **options):
        tokens = tokens + lengths[batch.indices].sum()
        cells = cells + batch["input_ids"].numel()
    return {"fill": tokens / cells}


def measure_mix_quality(source: dict[str, str], mix: dict[str, Any], max_tokens: int) -> Figures:
    """The first source is the smallest."""
    dataset = ShardDataset(Mix(source, **mix), max_tokens=max_tokens)
    sums = Counter()
    sources = []
    for batch in dataset:
        counts = np.unique(batch.indices[batch.sources == 0], return_counts=True)[1]
        tokens = int(batch["attention_mask"].sum()) + batch.num_tokens
        cells = batch["input_ids"].numel(), batch["labels"].numel()
        sums.update(
            shared=counts[counts > 1].sum(),
            tokens=tokens,
            cells=sum(cells),
            used=max(cells),
        )
        sources.append(batch.sources)
    all_sources = np.concatenate(sources)
    fractions = [
        np.bincount(part, minlength=len(source)) / len(part)
        for part in np.array_split(all_sources, 10)
    ]
    return {
        "shared": sums["shared"] / (all_sources == 0).sum(),
        "tenth": abs(fractions - np.mean(fractions, 0)).max(),
        "padding": 1 - sums["tokens"] / sums["cells"],
        "budget": sums["used"] / (max_tokens * len(dataset)),
    }


def read_random(path: str, count: int, size: int) -> Figures:
    def read_at_random() -> None:
        pairs = RandomAccessDataset(path)
        for rows in (
            np.random.default_rng(0).integers(len(pairs), size=(count // size, size)).tolist()
        ):
            pairs.__getitems__(rows) if size > 1 else pairs[rows[0]]

    return measure_rate(read_at_random, count)


def _load_samples(corpus: str) -> list[dict[str, Any]]:
    pairs = synthetic.Corpus.load(Path(corpus)).iterate_pairs()
    return [{"src": source, "tgt": target} for source, target in pairs]


def bucket(corpus: str, max_tokens: int, tail: bool = False) -> Figures:
    samples = _load_samples(corpus)
    if tail:
        return measure_read(
            lambda: bucket_pairs(((s["src"], s["tgt"]) for s in samples), max_tokens)
        )
    return measure_read(lambda: Stream(samples).bucket(max_tokens))


def read_shards(path: str, max_tokens: int) -> Figures:
    stream = Stream.from_webdataset(f"{path}/*.tar").shuffle(1000)
    pairs = stream.map(lambda sample: {"src": sample["mp"][0], "tgt": sample["mp"][1]})
    return measure_read(lambda: pairs.bucket(max_tokens))


def measure_endless_memory(corpus: str, max_tokens: int, steps: list[int]) -> Figures:
    """The peak memory after each number of steps."""
    stream = Stream(_load_samples(corpus)).shuffle(10_000).endless(steps[-1]).bucket(max_tokens)
    baseline_bytes = get_memory_bytes("VmRSS")
    peaks = {}
    for step, _ in enumerate(stream, 1):
        if step in steps:
            peaks[str(step)] = get_memory_bytes("VmHWM") - baseline_bytes
    return peaks
