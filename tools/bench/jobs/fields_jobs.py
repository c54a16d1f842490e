"""shardstream's jobs for added fields."""

import statistics
import time
import uuid
from collections import defaultdict
from pathlib import Path

import numpy as np

from shardstream import Seq2Seq, ShardDataset, Source, Writer, add_fields
from tools.bench.corpus import Corpus
from tools.bench.jobs import Figures


def write(corpus: str, out: str, copies: int) -> Figures:
    table = Corpus.load(Path(corpus)).to_table()
    open_writer = Writer  # imported before the clock starts, as the peer is
    start = time.process_time()
    with open_writer(out) as writer:
        for _ in range(copies):
            writer.write_table(table)
    return {"seconds": time.process_time() - start}


def add_float(path: str) -> Figures:
    scores = np.random.default_rng(0).random(ShardDataset(path).num_samples, np.float32)
    add = add_fields
    start = time.process_time()
    add(path, {uuid.uuid4().hex: scores})
    return {"seconds": time.process_time() - start}


def read(path: str, max_tokens: int, rounds: int) -> Figures:
    """Return the pairs in a CPU second, from opening to the last batch, of interleaved epochs."""
    pair_count = ShardDataset(path).num_samples
    add_fields(path, {"score": np.random.default_rng(0).random(pair_count, np.float32)})
    cases = {
        "plain": (path, Seq2Seq()),
        "keep": (path, Seq2Seq(keep=["score"])),
        "where": (Source(path, where="score >= 0"), Seq2Seq()),
    }
    rates = defaultdict(list)
    for _ in range(rounds):
        for name, (source, layout) in cases.items():
            start = time.process_time()
            dataset = ShardDataset(source, max_tokens=max_tokens, layout=layout)
            assert sum(len(batch.indices) for batch in dataset) == pair_count
            rates[name].append(pair_count / (time.process_time() - start))
    return {name: statistics.median(values) for name, values in rates.items()}
