"""shardstream's augmentations, and SentencePiece's own sampling."""

from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece

from shardstream import ShardDataset, SpanCorruption, SubwordSampling
from tools.bench.jobs import Figures, measure_read
from tools.bench.tail import Batches, bucket_runs

# SentencePiece caches nothing, so its rate does not depend on the number of lines.
_PEER_LINE_STEP = 8
_AUGMENT_FACTORIES = {
    "subwords": SubwordSampling,
    "spans": lambda: SpanCorruption(sentinels=range(32_000, 32_100)),
    "function": lambda: lambda sample, _: sample,
    "none": lambda: None,
}


def _open_dataset(path: str, augmentation: str, max_tokens: int) -> ShardDataset:
    return ShardDataset(
        path, max_tokens=max_tokens, max_length=1024, augment=_AUGMENT_FACTORIES[augmentation]()
    )


def read_epoch(**options: Any) -> Figures:
    return measure_read(lambda: _open_dataset(**options))


def measure_padding(max_tokens: int, **options: Any) -> Figures:
    sums: Counter[str] = Counter()
    dataset = _open_dataset(max_tokens=max_tokens, **options)
    for batch in dataset:
        cells = batch["input_ids"].numel(), batch["labels"].numel()
        tokens = int(batch["attention_mask"].sum()) + batch.num_tokens
        sums.update(tokens=tokens, cells=sum(cells), used=max(cells))
    used = sums["used"] / (max_tokens * len(dataset))
    return {"padding": 1 - sums["tokens"] / sums["cells"], "budget": used}


def read_sentencepiece_epoch(
    src: str, tgt: str, model: str, alpha: float, max_tokens: int
) -> Figures:
    """Encode a regular sample of the lines, with one call for each side."""

    def read_lines(file: str) -> list[str]:
        return Path(file).read_bytes().decode().split("\n")[:-1:_PEER_LINE_STEP]

    def open_batches() -> Batches:
        encode = sentencepiece.SentencePieceProcessor(model).encode
        options = {"enable_sampling": True, "alpha": alpha, "nbest_size": -1, "add_eos": True}
        runs = []
        lengths = []
        for lines in sides:
            rows = [row[:1024] for row in encode(lines, num_threads=1, **options)]
            runs.append([np.fromiter(chain.from_iterable(rows), np.int32)])
            lengths.append(np.fromiter(map(len, rows), np.int64))
        return bucket_runs(runs, lengths, max_tokens)

    sides = [read_lines(src), read_lines(tgt)]
    return measure_read(open_batches)
