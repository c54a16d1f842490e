"""The suite `concatenation`. All rates are by CPU time."""

import statistics
from collections import deque
from functools import partial

import numpy as np

from shardstream import RandomAccessDataset, ShardDataset
from tools.bench.jobs import Figures, measure_cpu_rate


def compare_layouts(path: str, max_length: int, batch_size: int, rounds: int) -> Figures:
    """Return the fill of the rows, and the median tokens a second of interleaved epochs."""
    token_count = int(RandomAccessDataset(path, layout="causal").lengths.sum())
    batch_tokens = max_length * batch_size
    options = {"max_length": max_length, "batch_size": batch_size}
    packed = ShardDataset(path, layout="packed", too_long="split", **options)
    datasets = {
        "concatenated": ShardDataset(path, layout="concatenated", **options),
        "causal": ShardDataset(path, layout="causal", max_tokens=batch_tokens),
    }
    row_count = 0
    for batch in datasets["concatenated"]:
        # The pieces of documents are the first segments.
        row_count += int(np.ceil(int(batch["cu_seq_lens_q"][len(batch.indices)]) / max_length))
    rates: dict[str, list[float]] = {name: [] for name in datasets}
    for _ in range(rounds):
        for name, dataset in datasets.items():
            rates[name].append(measure_cpu_rate(partial(deque, dataset, 0), token_count)["rate"])
    return {
        "fill": token_count / (row_count * max_length),
        "fill_with_blank_rows": token_count / (len(datasets["concatenated"]) * batch_tokens),
        "packed_fill": token_count / (len(packed) * batch_tokens),
        **{name: statistics.median(values) for name, values in rates.items()},
    }
