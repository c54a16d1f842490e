"""How a stream's source is partitioned among ranks and workers."""

from collections import Counter

import numpy as np
import pytest

from shardstream import Corpus, Loader, OptionError, ShardDataset, Stream
from tests.support import list_indices


@pytest.mark.parametrize(
    "make_source",
    [lambda rows: lambda: rows, iter, np.array, Corpus.records],
    ids=["function", "iterator", "array", "corpus"],
)
def test_an_opaque_source_needs_an_explicit_split_on_several_ranks(make_source):
    rows = [{"src": [5], "tgt": [index]} for index in range(10)]

    def read_targets(rank, rank_rows, **options):
        stream = Stream(make_source(rank_rows), rank=rank, world_size=2, **options)
        return [int(row["tgt"][0]) for row in stream]

    with pytest.raises(OptionError, match=r'split="all".*split="workers"'):
        read_targets(0, rows[::2])
    for rank in range(2):
        expected = list(range(rank, 10, 2))
        assert read_targets(rank, rows[rank::2], split="workers") == expected
        assert read_targets(rank, rows, split="all") == expected


def is_kept(value):
    return value % 2 == 0 or value % 10 == 1


@pytest.mark.parametrize(("rank_count", "worker_count"), [(2, 0), (1, 2), (2, 2), (10, 0)])
def test_an_endless_stream_is_uniform_after_an_uneven_filter(rank_count, worker_count):
    counts = Counter()
    for rank in range(rank_count):
        stream = Stream(range(100), rank=rank, world_size=rank_count).filter(is_kept).shuffle(7)
        stream = stream.endless(1200 // rank_count)
        counts.update(Loader(stream, num_workers=worker_count, multiprocessing_context="fork"))
    assert counts == dict.fromkeys(filter(is_kept, range(100)), 20)


def test_an_endless_state_of_version_2_finishes_its_epoch_without_rotation():
    stream = Stream(range(5), rank=1, world_size=2).endless(6)
    description = "5 items, seed 0, endless(6)"
    stream.load_state_dict(
        {"version": 2, "epoch": 0, "progress": [[2, 1, 1, 1]], "stream": description}
    )
    assert list(stream) == [3, 1, 3, 1, 3]


def test_a_dataset_that_a_function_reads_follows_the_epoch_of_the_stream(corpus):
    reference = ShardDataset(corpus, batch_size=50)
    dataset = ShardDataset(corpus, batch_size=50)
    loader = Loader(Stream(lambda: (batch for batch in dataset)))
    for _ in range(3):
        assert list_indices(loader) == list_indices(reference)
