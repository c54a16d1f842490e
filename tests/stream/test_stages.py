import io
import logging
import multiprocessing
import os
import pickle
import random
import sys
from collections import Counter
from itertools import chain, count, islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from shardstream import (
    InputError,
    Loader,
    Mix,
    OptionError,
    Seq2Seq,
    ShardDataset,
    ShardstreamError,
    StateError,
    Stream,
)
from shardstream.stream.pad_steps import mark_as_filler
from tests.processes import ROOT, run_process
from tests.support import assert_each_once, list_indices, unpad_batch


def duplicate_items(items):
    for item in items:
        yield from (item, item)


def test_stages_are_lazy_return_new_streams_and_flush_their_buffers():
    calls = []
    base = Stream(range(10))
    stream = base.map(lambda n: calls.append(n) or n + 1).filter(lambda n: n != 3)
    stream = (
        stream.flat_map(lambda n: [n] * (n % 2))
        .apply(duplicate_items)
        .sort(3, lambda n: -n)
        .batch(5)
    )
    assert not calls
    assert list(stream) == list(stream) == [[5, 1, 1, 7, 7], [5, 9, 9]]
    assert list(base) == list(range(10))
    for sized in (stream, Loader(stream)):
        with pytest.raises(TypeError, match="no len"):
            len(sized)


def test_stop_iteration_in_a_function_raises():
    with pytest.raises(RuntimeError):
        list(Stream(range(5)).map(lambda _: next(iter(()))))
    with pytest.raises(RuntimeError):
        list(Loader(Stream(range(5)), transform=lambda _: next(iter(()))))


@pytest.mark.parametrize("size", [1, 7, 100, 1000])
def test_a_shuffle_loses_nothing_and_differs_by_seed_and_epoch(size):
    orders = []
    for seed, epoch in ((0, 0), (0, 0), (0, 1), (1, 0)):
        stream = Stream(range(100), seed=seed).shuffle(size)
        stream.set_epoch(epoch)
        orders.append(tuple(stream))
        assert sorted(orders[-1]) == list(range(100))
    assert (orders[0] == orders[1], len(set(orders))) == (True, 3 if size > 1 else 1)


def test_workers_partition_items_and_shuffle_independently_in_each_epoch():
    stream = Stream(lambda: iter(range(200))).shuffle(50)
    loader = DataLoader(stream, None, num_workers=2, persistent_workers=True, timeout=60)
    first = list(loader)
    stream.set_epoch(1)
    second = list(loader)
    assert sorted(first) == sorted(second) == list(range(200))
    assert first != sorted(first)
    assert first != second
    assert [n + 1 for n in first[::2]] != first[1::2]


@pytest.mark.parametrize("window_bytes", [1, 9000, 2**23])
@pytest.mark.parametrize("array_type", [list, np.array, torch.tensor])
@pytest.mark.parametrize("size", [{"max_tokens": 200}, {"batch_size": 7}])
def test_bucket_gives_each_sample_once_within_the_budget(pairs, window_bytes, array_type, size):
    samples = [
        {"src": array_type(p["src"]), "tgt": array_type(p["tgt"]), "other": b"?"} for p in pairs
    ]
    batches = list(Stream(samples).bucket(**size, window_bytes=window_bytes, pad_id=1))
    assert_each_once(batches, 503)
    for batch in batches:
        assert unpad_batch(batch) == [pairs[index] for index in batch.indices]
        assert (batch["input_ids"][batch["attention_mask"] == 0] == 1).all()
        assert max(tensor.numel() for tensor in batch.values()) <= size.get("max_tokens", 7 * 40)


@pytest.mark.parametrize("layout", ["seq2seq", "pair", "causal", "packed", Seq2Seq(shapes=[40])])
def test_bucketing_dataset_samples_matches_the_dataset_batches(corpus, layout):
    for path in (corpus, ROOT / "tests/golden/v1/text"):
        options = {"max_tokens": 400, "max_length": 40, "layout": layout, "shuffle": False}
        actual = Stream(ShardDataset(path, shuffle=False)).bucket(**options)
        reference = ShardDataset(path, **options)
        assert sum(b.num_tokens for b in actual) == sum(b.num_tokens for b in reference)
        if layout != "packed":  # whose rows are in random order
            torch.testing.assert_close(list(map(dict, actual)), list(map(dict, reference)))


def test_a_dataset_is_not_split_twice_and_rows_keep_their_sources(corpus):
    batches = []
    for rank in range(3):
        dataset = ShardDataset(Mix({"a": corpus, "b": corpus}), rank=rank, world_size=3)
        batches += Stream(dataset).shuffle(9).bucket(300)
    rows = [row for b in batches for row in zip(b.sources, b.indices, strict=True)]
    assert Counter(rows) == Counter((s, i) for s in range(2) for i in range(503))
    loader = Loader(Stream(ShardDataset(corpus)).bucket(300), num_workers=2)
    assert_each_once(loader, 503)


@pytest.mark.parametrize(
    ("invalid_sample", "message"),
    [
        ({"src": [5]}, "'tgt' of sample 70 is missing"),
        ({"src": [5], "tgt": [1.5]}, r"'tgt' of sample 70 is \[1.5\]"),
        ({"src": [-1], "tgt": [5]}, "'src' of sample 70"),
        ({"src": "text", "tgt": [5]}, "'src' of sample 70 is 'text'"),
    ],
)
def test_bucket_reports_the_index_of_an_invalid_sample(pairs, invalid_sample, message):
    with pytest.raises(InputError, match=message):
        list(Stream([*pairs[:70], invalid_sample, *pairs]).bucket(200))


def test_long_samples_are_an_error_or_are_counted(pairs, caplog):
    with pytest.raises(OptionError, match="max_tokens=30 cannot hold"):
        list(Stream(pairs).bucket(30))
    kept_count = sum(
        map(len, list_indices(Stream(pairs).bucket(30, max_length=30, too_long="drop")))
    )
    assert kept_count == sum(max(map(len, pair.values())) <= 30 for pair in pairs)
    assert [
        (r.levelno, f"{503 - kept_count} were dropped" in r.message) for r in caplog.records
    ] == [(logging.WARNING, True)]


class RangeDataset(IterableDataset):
    def __iter__(self):
        return iter(range(4))


def test_unshareable_or_exhausted_source_raises(monkeypatch):
    single_pass = Stream(iter(range(3)))
    assert list(single_pass.batch(2)) == [[0, 1], [2]]
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\nb\n"))
    rank_options = {"rank": 0, "world_size": 2}
    for stream, message in (
        (single_pass, "only once"),
        (Loader(Stream(iter(range(3))), num_workers=1), "workers cannot share"),
        (Stream(sys.stdin, **rank_options), "Standard input cannot be shared by 2 ranks"),
        (Stream({"a", "b"}, **rank_options), "another order in each process"),
        (Stream(RangeDataset(), **rank_options), "may split itself"),
    ):
        with pytest.raises(OptionError, match=message):
            list(stream)
    assert list(Stream(sys.stdin, split="none", **rank_options)) == ["a\n", "b\n"]
    assert list(Stream(RangeDataset(), split="all", **rank_options)) == [0, 2]
    items = iter(range(3))
    wrapped_iterator = Stream(lambda: items)
    assert list(wrapped_iterator) == [0, 1, 2]
    with pytest.raises(OptionError, match="cannot be read twice"):
        list(wrapped_iterator)


def test_finite_stream_on_several_ranks_requires_loader_and_process_group(monkeypatch):
    ranked_stream = Stream(range(9), rank=1, world_size=2)
    assert list(ranked_stream) == [1, 3, 5, 7]
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    workers = DataLoader(ranked_stream, None, num_workers=1, timeout=60)
    for iterable in (DataLoader(ranked_stream, None), workers, Stream(range(9))):
        with pytest.raises(OptionError, match=r"would hang.*shardstream\.Loader"):
            list(iterable)
    with pytest.raises(OptionError, match=r"Start torch\.distributed"):
        list(Loader(ranked_stream))
    assert list(DataLoader(Stream(range(9)).endless(6), None)) == [1, 3, 5, 7, 0, 2]


@pytest.mark.parametrize("workers", [0, 3])
def test_endless_stream_continues_across_epochs(workers):
    stream = Stream(range(12)).shuffle(4).endless(5).map(str)
    loader = Loader(stream, num_workers=workers)
    epochs = [list(loader) for _ in range(5)]
    items = [int(item) for epoch in epochs for item in epoch]
    assert (len(loader), sorted(items[:12]), sorted(items[12:24])) == (5, *[list(range(12))] * 2)
    assert items[:12] != items[12:24]
    data_loader = DataLoader(stream, None, num_workers=workers)
    for epoch in (3, 1, 2):
        for iterable in (data_loader, loader):
            stream.set_epoch(epoch)
            assert list(iterable) == epochs[epoch]


def test_infinite_source_continues_and_empty_source_raises():
    for make_iterable in (Loader, lambda stream: stream):
        iterable = make_iterable(Stream(count()).endless(3))
        epochs = []
        for epoch in range(3):
            iterable.set_epoch(epoch)
            epochs.append(list(islice(iterable, 3)))
        assert epochs == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    with pytest.raises(OptionError, match="has no items"):
        list(Stream([]).endless(3))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [None, 50])
def test_resume_yields_remaining_batches(pairs, workers, steps):
    def make_loader():
        stream = Stream(pairs).shuffle(40).apply(duplicate_items).bucket(900, window_bytes=9000)
        return Loader(stream.endless(steps) if steps else stream, num_workers=workers)

    first = make_loader()
    first.set_epoch(2)
    expected = [(batch, first.state_dict()) for batch in first]
    assert all(batch.state == state for batch, state in expected)
    for stop in (1, 17, len(expected)):
        resumed = make_loader()
        resumed.load_state_dict(expected[stop - 1][1])
        resumed.set_epoch(2)
        assert list(map(unpad_batch, resumed)) == [
            unpad_batch(batch) for batch, _ in expected[stop:]
        ]
        assert resumed.state_dict() == first.state_dict()
    if not workers:
        stream = make_loader().dataset
        stream.load_state_dict(expected[4][1])
        assert [b.state for b in stream] == [state for _, state in expected[5:]]


def test_state_is_rejected_by_other_stages_topologies_and_shorter_data(corpus):
    data = list(range(50))
    loader = Loader(Stream(lambda: data).shuffle(5))
    list(islice(loader, 30))
    state = loader.state_dict()
    del data[20:]
    for other, message in (
        (Loader(Stream(lambda: data).shuffle(6)), r"shuffle\(5\)"),
        (Loader(loader.dataset, num_workers=2), "cannot resume on 1 x 2"),
        (loader, "ended before step 30"),
        (ShardDataset(corpus), "not a shardstream state"),
    ):
        with pytest.raises(StateError, match=message):
            other.load_state_dict(state) or list(other)


def test_a_source_that_splits_itself_is_not_split_twice(corpus, monkeypatch):
    import datasets

    reference = datasets.Dataset.from_dict({"n": range(40)}).to_iterable_dataset(num_shards=4)
    for source in (reference, lambda: (row for row in reference)):
        assert sorted(row["n"] for row in Loader(Stream(source), num_workers=2)) == list(range(40))
    inner = Stream(range(9))
    dataset = ShardDataset(corpus)
    twice = Stream(lambda: chain(inner, inner))
    assert sorted(Loader(twice, num_workers=2)) == sorted([*range(9)] * 2)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert_each_once(
        [s for r in range(2) for s in Stream(lambda: dataset, rank=r, world_size=2)], 503
    )
    with pytest.raises(OptionError, match="would split it again"):
        list(Stream(lambda: ShardDataset(corpus, rank=0, world_size=2), rank=0, world_size=2))


def test_a_script_ends_cleanly_with_an_endless_loader_and_with_an_idle_pipe():
    program = """if True:
        import os
        from shardstream import Loader, Stream
        loader = Loader(Stream(range(100)).endless(5), num_workers=2)
        print(list(loader))
        read_fd, write_fd = os.pipe()
        os.write(write_fd, b"x\\n" * 100)
        print(next(iter(Loader(Stream(open(read_fd))))), end="")
    """
    result = run_process(sys.executable, "-W", "ignore", "-c", program)
    assert (result.stdout, result.stderr) == ("[0, 1, 2, 3, 4]\nx\n", "")


@pytest.mark.parametrize("item", [np.int64(3), np.ones(1), (3,), "a", {"a": 3}, {3}, 3.5])
def test_common_item_types_can_be_fillers(item):
    filler = pickle.loads(pickle.dumps(mark_as_filler(item)))
    assert (filler.is_filler, filler == item) == (True, True)


@pytest.mark.parametrize("window_bytes", [1, 5000])
def test_only_the_last_window_has_a_short_batch(pairs, window_bytes):
    stream = Stream(pairs).bucket(
        batch_size=48, max_length=38, too_long="drop", window_bytes=window_bytes
    )
    kept_count = sum(max(map(len, pair.values())) <= 38 for pair in pairs)
    assert sorted(map(len, list_indices(stream))) == [kept_count % 48] + [48] * (kept_count // 48)


def test_an_endless_stream_that_ends_and_a_position_that_would_be_lost_are_errors():
    with pytest.raises(OptionError, match="has ended the stream"):
        list(Loader(Stream(range(100)).endless(10).apply(lambda items: islice(items, 3))))
    loader = Loader(Stream(range(100)))
    outer = iter(loader)
    assert (list(islice(outer, 2)), next(iter(loader))) == ([0, 1], 0)
    loader.dataset.load_state_dict(loader.state_dict())
    with pytest.raises(StateError, match="lose the restored position"):
        loader.dataset.map(str)
    assert next(iter(loader.dataset)) == 2


@pytest.mark.parametrize(
    "stage",
    [
        lambda stream: stream.filter(lambda _: False),
        lambda stream: stream.shuffle(50).flat_map(lambda _: ()).batch(2),
        lambda stream: stream.bucket(9, max_length=1, too_long="drop", window_bytes=5000),
    ],
)
@pytest.mark.parametrize("size", [1, 40_000])
def test_stage_without_output_in_an_endless_stream_raises(stage, size):
    with pytest.raises(OptionError, match=r"The stage \w+.* has produced no output"):
        list(Loader(stage(Stream([{"src": [5, 6], "tgt": [7]}] * size).endless(3))))


def test_stages_may_buffer_or_drop_many_passes_of_an_endless_source():
    calls = count()
    stream = (
        Stream([{"src": [5], "tgt": [7]}] * 3).endless(2).filter(lambda _: next(calls) % 99 == 0)
    )
    assert [len(b.indices) for b in stream.bucket(batch_size=300, window_bytes=1)] == [300, 300]


def test_source_that_reads_worker_info_is_not_split_twice():
    def read_worker_partition():
        info = get_worker_info()
        return range(info.id, 40, info.num_workers) if info else range(40)

    for split in ("auto", "none"):
        assert sorted(Loader(Stream(read_worker_partition, split=split), num_workers=2)) == list(
            range(40)
        )
    assert sorted(
        DataLoader(Stream(read_worker_partition, split="none"), None, num_workers=2)
    ) == list(range(40))
    with pytest.raises(OptionError, match=r'Loader.*split="none"'):
        list(DataLoader(Stream(read_worker_partition), None, num_workers=2))


@pytest.mark.parametrize(
    ("fail", "error", "message"),
    [(lambda: {}["missing"], KeyError, "missing"), (lambda: os._exit(3), ShardstreamError, "died")],
)
def test_a_worker_that_fails_or_dies_ends_the_loop(fail, error, message):
    initial_children = multiprocessing.active_children()
    stream = Stream(lambda: range(999)).map(lambda n: fail() if n == 501 else n)
    with pytest.raises(error, match=message):
        list(Loader(stream, num_workers=2))
    assert set(multiprocessing.active_children()) <= set(initial_children)


def test_random_stage_draws_the_same_values_in_hidden_and_visible_workers():
    def draw_values(source):
        stream = Stream(source).map(lambda _: (random.random(), np.random.rand(), torch.rand(1)))
        return list(Loader(stream, num_workers=2))

    assert draw_values(range(9)) == draw_values(lambda: range(9))
