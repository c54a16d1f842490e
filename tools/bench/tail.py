"""Bucketing and padding in NumPy, shared by the peers that provide neither."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

POOL_PAIRS = 20_000  # of single pairs
WINDOW_PAIRS = 2**18  # for peers that yield blocks; about the size of shardstream's window
Batches = Iterator[dict[str, Any]]


def bucket_pairs(pairs: Iterable[tuple[Any, Any]], max_tokens: int) -> Batches:
    pairs = chain(pairs)  # LitData's dataset is its own iterator, and each iter() rewinds it
    while pool := list(islice(pairs, POOL_PAIRS)):
        sides = list(zip(*pool, strict=True))
        lengths = [np.fromiter(map(len, side), np.int64, len(pool)) for side in sides]
        yield from bucket_runs(sides, lengths, max_tokens, is_shuffled=True)


def bucket_tables(tables: Iterable[Any], max_tokens: int, is_shuffled: bool = False) -> Batches:
    """Bucket Arrow `tables` without a Python loop over their pairs."""
    for table in tables:
        sides = [table[name].chunks for name in ("src", "tgt")]
        lengths = [
            np.concatenate([c.value_lengths().to_numpy() for c in chunks]) for chunks in sides
        ]
        runs = [[chunk.flatten().to_numpy() for chunk in chunks] for chunks in sides]
        yield from bucket_runs(runs, lengths, max_tokens, is_shuffled)


def bucket_runs(runs: Any, lengths: Any, max_tokens: int, is_shuffled: bool = False) -> Batches:
    """Bucket `runs`, which holds for each side a list of arrays of concatenated ids."""
    flat = [
        np.concatenate([*side, np.zeros(max_tokens, np.asarray(side[0]).dtype)]) for side in runs
    ]
    return make_batches(flat, lengths, max_tokens, is_shuffled)


def make_batches(flat: Any, lengths: Any, max_tokens: int, is_shuffled: bool = False) -> Batches:
    """Shuffle, sort by the longer side, and pad. Each side of `flat` ends in a margin."""
    rng = np.random.default_rng(0)
    lengths = [side.astype(np.int64) for side in lengths]
    cost = np.maximum(*lengths).astype(np.uint16)
    order = np.arange(len(cost)) if is_shuffled else rng.permutation(len(cost))
    order = order[np.argsort(~cost[order], kind="stable")]
    starts = [(np.cumsum(side) - side)[order] for side in lengths]
    lengths = [side[order] for side in lengths]
    cost = cost[order]
    edges = [0]
    while edges[-1] < len(cost):
        edges.append(edges[-1] + max_tokens // int(cost[edges[-1]]))
    views = [sliding_window_view(side, int(cost[0])) for side in flat]
    columns = np.arange(cost[0])
    for batch_index in rng.permutation(len(edges) - 1).tolist():
        rows = slice(edges[batch_index], edges[batch_index + 1])
        padded_sides = []
        for view, side_starts, sizes, pad_id in zip(views, starts, lengths, (0, -100), strict=True):
            width = sizes[rows].max()
            ids = view[side_starts[rows], :width].astype(np.int64)
            is_padding = columns[:width] >= sizes[rows, None]
            np.putmask(ids, is_padding, pad_id)
            padded_sides.append((ids, is_padding))
        (ids, is_padding), (labels, _) = padded_sides
        arrays = {
            "input_ids": ids,
            "attention_mask": (~is_padding).astype(np.int64),
            "labels": labels,
        }
        yield {name: torch.from_numpy(array) for name, array in arrays.items()}
