import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from shardstream import (
    Causal,
    InputError,
    OptionError,
    Pair,
    RandomAccessDataset,
    ShardDataset,
    Stream,
)
from shardstream.sources.concat import ConcatSource
from tests.processes import ROOT
from tests.support import assert_each_once, read_samples, unpad_batch, write_samples


def to_lists(sample):
    return {k: v.tolist() if hasattr(v, "tolist") else v for k, v in sample.items()}


@pytest.mark.parametrize("name", ["encoded", "text", "labelled"])
@pytest.mark.parametrize("memory_bytes", [0, 2**30])
def test_indexing_gives_the_streamed_samples(name, memory_bytes):
    path = ROOT / "tests/golden/v1" / name
    dataset, samples = RandomAccessDataset(path, memory_bytes=memory_bytes), read_samples(path)
    assert list(map(to_lists, dataset)) == samples
    indices = [-1, 0, np.int64(2), torch.tensor(0), -len(samples)]
    assert list(map(to_lists, dataset.__getitems__(indices))) == [samples[i] for i in indices]
    dataset[0]["src"][:] = 0
    assert (to_lists(dataset[0]), dataset[-1].index) == (samples[0], len(samples) - 1)
    for index in (len(samples), -len(samples) - 1):
        with pytest.raises(IndexError):
            dataset[index]


@pytest.mark.usefixtures("preloaded_spawn")
def test_torchs_samplers_work(corpus, pairs):
    dataset = RandomAccessDataset(corpus)
    samplers = [
        range(len(dataset)),
        list(RandomSampler(dataset)),
        list(RandomSampler(dataset, replacement=True, num_samples=900)),
        DistributedSampler(dataset, 2, 1),
    ]
    for sampler in samplers:
        batches = BatchSampler(sampler, 32, drop_last=False)
        loader = DataLoader(dataset, batch_sampler=batches, collate_fn=dataset.collate)
        assert [row for batch in loader for row in unpad_batch(batch)] == [
            pairs[i] for i in sampler
        ]
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn", "timeout": 100}
    assert_each_once(DataLoader(dataset, 50, True, collate_fn=dataset.collate, **spawned), 503)


def test_memory_is_bounded_and_a_batch_fetches_each_block_once(corpus, monkeypatch):
    fetched, read_blocks = [], ConcatSource.read_blocks
    monkeypatch.setattr(
        ConcatSource, "read_blocks", lambda s, n: fetched.extend(n) or read_blocks(s, n)
    )
    dataset = RandomAccessDataset(corpus, memory_bytes=5000)
    dataset.__getitems__(list(range(503)) * 2)
    assert fetched == list(range(32))
    assert 0 < sum(block.size_bytes for block in dataset._decoded.values()) <= 5000
    dataset[502], dataset[0]
    assert fetched[32:] == [0]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    samples = [
        {"src": "a b " * (n % 9 + 1), "tgt": "c " * (n % 7 + 1), "label": n} for n in range(40)
    ]
    return write_samples(
        tmp_path_factory.mktemp("texts"), samples, tokenizer="FacebookAI/roberta-base"
    )


@pytest.mark.parametrize(
    "layout", ["seq2seq", "bi_encoder", "fields", Pair(padding_side="left"), Causal(separator=[9])]
)
@pytest.mark.parametrize("too_long", ["truncate", "drop"])
def test_collate_and_lengths_match_the_streamed_batches(texts, layout, too_long):
    options = {"layout": layout, "max_length": 14, "too_long": too_long}
    dataset = RandomAccessDataset(texts, **options)
    positions = {dataset[n].index: n for n in range(len(dataset))}
    streamed = ShardDataset(texts, batch_size=4, **options)
    assert (len(dataset), dataset.num_dropped) == (streamed.num_samples, streamed.num_dropped)
    for expected in streamed:
        rows = [positions[index] for index in expected.indices]
        batch = dataset.collate(dataset.__getitems__(rows))
        torch.testing.assert_close(dict(batch), dict(expected))
        assert (batch.num_tokens, list(batch.indices)) == (
            expected.num_tokens,
            list(expected.indices),
        )
        assert dataset.lengths[rows].max() == max(v.shape[1] for v in batch.values() if v.ndim > 1)


def test_collate_packs_into_as_many_rows_as_it_takes(tmp_path):
    write_samples(tmp_path, [{"src": [5, 6], "tgt": [7]}] * 5)
    dataset = RandomAccessDataset(tmp_path, layout="packed", max_length=7)
    batch = dataset.collate(list(dataset))
    assert batch["input_ids"].tolist() == [[5, 6, 7, 5, 6, 7, 0]] * 2 + [[5, 6, 7, 0, 0, 0, 0]]


def test_a_changed_sample_is_collated_unless_its_fields_must_be_joined(texts):
    dataset = RandomAccessDataset(texts)
    samples = [dataset[0], {**dataset[1], "src": [44, 45]}]
    assert [row["src"] for row in unpad_batch(dataset.collate(samples))] == [
        list(dataset[0]["src"]),
        [44, 45],
    ]
    with pytest.raises(InputError, match="Sample 1 lacks the special tokens"):
        RandomAccessDataset(texts, layout="pair").collate(samples)


def test_a_sample_wider_than_the_shapes_is_rejected(corpus):
    with pytest.raises(OptionError, match="the widest shape=16"):
        RandomAccessDataset(corpus, layout=Pair(shapes=(8, 16)))


def test_a_first_batch_of_empty_arrays_keeps_their_type(tmp_path):
    write_samples(tmp_path, [{"wave": np.ones(n, "f4")} for n in (0, 3)])
    dataset = RandomAccessDataset(tmp_path, layout="fields")
    assert [dataset.collate([s])["wave"].tolist() for s in dataset] == [[[0.0]], [[1.0] * 3]]


def test_a_stream_over_random_access_has_the_special_tokens(texts):
    options = {"batch_size": 40, "layout": "pair", "shuffle": False}
    [from_stream], [from_dataset] = (
        Stream(RandomAccessDataset(texts)).bucket(**options),
        ShardDataset(texts, **options),
    )
    assert torch.equal(from_stream["input_ids"], from_dataset["input_ids"])
