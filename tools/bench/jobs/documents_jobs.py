"""The suite `documents`. All rates are input tokens a second of CPU time."""

import statistics
import time
from functools import partial

import numpy as np

from shardstream import (
    Causal,
    Context,
    Seq2Seq,
    ShardDataset,
    Source,
    SubwordSampling,
    TextAugmentation,
)
from tools.bench.jobs import Figures

_MIN_SECONDS = 0.2
# Text augmentation is slow, so it reads fewer pairs.
_AUGMENTED_PAIRS = range(4096)


def change_case(text: str, rng: np.random.Generator) -> str:
    if rng.random() < 0.1:
        return text.upper()
    return text


def read_epochs(path: str, kept_path: str, rounds: int) -> Figures:
    """Return each dataset's median rate over interleaved rounds."""
    open_dataset = partial(ShardDataset, max_tokens=4096, max_length=1024)
    documents = Source(path, context=Context(by="document", previous=3, separator=3))
    causal = Causal(separator=[3])
    noise = TextAugmentation(change_case)
    pairs = Source(path, indices=_AUGMENTED_PAIRS)
    kept_pairs = Source(kept_path, indices=_AUGMENTED_PAIRS)
    datasets = {
        "plain seq2seq": open_dataset(path),
        "seq2seq with context": open_dataset(documents, layout=Seq2Seq(decoder_start_id=0)),
        "plain causal": open_dataset(path, layout=causal),
        "causal with context": open_dataset(documents, layout=causal),
        "seq2seq with casing noise": open_dataset(pairs, augment=noise),
        "seq2seq with casing noise on kept text": open_dataset(kept_pairs, augment=noise),
        "seq2seq with casing noise and subword sampling": open_dataset(
            kept_pairs, augment=[noise, SubwordSampling()]
        ),
    }
    # This epoch also loads the kernel and fills the word caches.
    token_counts = {
        name: sum(int(batch["attention_mask"].sum()) for batch in dataset)
        for name, dataset in datasets.items()
    }
    rates: dict[str, list[float]] = {name: [] for name in datasets}
    for _ in range(rounds):
        for name, dataset in datasets.items():
            rates[name].append(token_counts[name] / _measure_epoch_seconds(dataset))
    return {name: statistics.median(values) for name, values in rates.items()}


def _measure_epoch_seconds(dataset: ShardDataset) -> float:
    start = time.process_time()
    epoch_count = 0
    while time.process_time() - start < _MIN_SECONDS:
        for _ in dataset:
            pass
        epoch_count += 1
    return (time.process_time() - start) / epoch_count
