"""Corpora, runners and checks that many tests share."""

from collections import Counter
from itertools import zip_longest
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

import shardstream

# Imported on first use, because many programs that use this module do not need torch.
lazy from shardstream.loader.dataset import copy_dataset, get_cursor


def make_pairs(count, seed=0, max_length=40, min_length=1):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(min_length, max_length + 1, (count, 2))
    return [
        {"src": rng.integers(3, 999, s).tolist(), "tgt": rng.integers(3, 999, t).tolist()}
        for s, t in lengths
    ]


def write_samples(path, samples, **options):
    with shardstream.Writer(path, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return path


def read_samples(path, **options):
    """Return the samples in write order, as plain Python values."""
    return [
        {name: value.tolist() if hasattr(value, "tolist") else value for name, value in s.items()}
        for s in shardstream.ShardDataset(path, shuffle=False, **options)
    ]


def read_corpus_rows(corpus):
    return [tuple(row.values()) for table in corpus for row in table.to_pylist()]


def write_corpus(path, source, **options):
    with shardstream.Writer(path, **options) as writer:
        writer.write_all(source)
    return path


def read_file_bytes(path):
    return {file.name: file.read_bytes() for file in Path(path).iterdir()}


def get_item_indices(item):
    return item.indices.tolist() if isinstance(item, shardstream.Batch) else [item.index]


def list_indices(items):
    return [get_item_indices(item) for item in items]


def list_real_indices(items):
    return [index for item in items if not item.is_filler for index in get_item_indices(item)]


def simulate_workers(dataset, workers):
    """Return what a DataLoader would yield, without the cost of processes.

    The dataset's cursor does not advance. Tests with real workers check that the two agree.
    """
    lanes = []
    for worker in range(max(workers, 1)):
        clone = copy_dataset(dataset, get_cursor(dataset).get_next_start())
        info = SimpleNamespace(id=worker, num_workers=workers) if workers else None
        with mock.patch("shardstream.loader.ranks.get_worker_info", return_value=info):
            lanes.append(list(clone))
    return [item for lane_items in zip_longest(*lanes) for item in lane_items if item is not None]


def unpad_batch(batch):
    """Return a seq2seq batch's rows as samples."""
    lists = zip(
        *(batch[k].tolist() for k in ("input_ids", "attention_mask", "labels")), strict=True
    )
    return [
        {"src": ids[: sum(mask)], "tgt": [label for label in labels if label != -100]}
        for ids, mask, labels in lists
    ]


def assert_each_once(items, count):
    assert Counter(list_real_indices(items)) == Counter(range(count))
