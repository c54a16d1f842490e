"""The position at which the next iteration starts, for every kind of loop."""

import copy
import sys
import time
from itertools import chain, islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from shardstream import Loader, ShardDataset, StateError, Stream
from tests.processes import run_process
from tests.support import assert_each_once, list_indices, simulate_workers

OPTIONS = {"max_tokens": 200, "window_bytes": 12_000}
# Loops that track the consumer's position, as (wrapper, worker count).
LOOPS = {
    "plain loop": (lambda dataset: dataset, 0),
    "DataLoader": (lambda dataset: DataLoader(dataset, None), 0),
    "Loader": (Loader, 0),
    "Loader with workers": (lambda dataset: Loader(dataset, num_workers=2), 2),
}
WORKERS = {
    "new": {},
    "persistent": {"persistent_workers": True},
    "forked": {"multiprocessing_context": "fork"},
    "forked persistent": {"multiprocessing_context": "fork", "persistent_workers": True},
}


class Wrapped(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        yield from self.dataset


def read_epochs(corpus, workers=0, count=4, **options):
    dataset, by_epoch = ShardDataset(corpus, **{**OPTIONS, **options}), []
    for epoch in range(count):
        dataset.set_epoch(epoch)
        by_epoch.append(simulate_workers(dataset, workers))
    return by_epoch


@pytest.fixture(params=LOOPS)
def loop(request):
    return LOOPS[request.param]


def test_an_interrupted_shuffled_iteration_continues_into_the_next_epoch(corpus, loop):
    wrap, workers = loop
    loader, (first, second, *_) = (
        wrap(ShardDataset(corpus, **OPTIONS)),
        read_epochs(corpus, workers),
    )
    size = len(first) // 4 + 1
    seen = [batch for _ in range(6) for batch in islice(loader, size)]
    assert list_indices(seen) == list_indices(first + second[: 2 * size])
    assert [b.state for b in seen] == [b.state for b in first + second[: 2 * size]]


def test_a_new_iteration_continues_after_a_live_iterator(corpus, loop):
    wrap, workers = loop
    loader = wrap(ShardDataset(corpus, **OPTIONS))
    live_iterator = iter(loader)
    seen = [*islice(live_iterator, 5), *loader]
    del live_iterator
    assert list_indices([*seen, *loader]) == list_indices(chain(*read_epochs(corpus, workers, 2)))


def test_zip_with_a_shorter_loader_covers_the_longer_one(corpus):
    small, big = (Loader(ShardDataset(corpus, batch_size=size)) for size in (100, 10))
    assert_each_once([batch for _ in range(9) for _, batch in zip(small, big, strict=False)], 503)
    # zip takes an item from its first argument before it learns that the second has ended.
    small.set_epoch(0)
    rounds = [list_indices(batch for batch, _ in zip(big, small, strict=False)) for _ in range(5)]
    assert len({i for batches in rounds for rows in batches for i in rows}) == 5 * 6 * 10


def test_an_unshuffled_iteration_starts_at_the_first_batch(corpus, loop):
    loader = loop[0](ShardDataset(corpus, shuffle=False, **OPTIONS))
    assert (
        list_indices(islice(loader, 5))
        == list_indices(islice(loader, 5))
        == list_indices(loader)[:5]
    )


@pytest.mark.parametrize("stop", [0, 7, -1])
def test_a_peek_at_one_batch_does_not_advance_the_cursor(corpus, loop, stop):
    wrap, workers = loop
    dataset, expected = ShardDataset(corpus, **OPTIONS), read_epochs(corpus, workers)[2]
    dataset.set_epoch(2)
    if stop:
        dataset.load_state_dict(expected[stop - 1].state)
    loader = wrap(dataset)
    next(iter(dataset))
    assert list_indices([next(iter(loader))] * 2) == list_indices(
        [next(iter(loader)), expected[stop]]
    )
    assert list_indices(loader) == list_indices(expected[stop:])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_peek_at_a_dataloaders_batch_of_samples_does_not_advance_the_cursor(corpus, workers):
    loader = DataLoader(dataset := ShardDataset(corpus), 16, num_workers=workers, collate_fn=list)
    first = next(iter(loader))
    batches = list(loader)
    assert (list_indices(batches[0]), dataset.epoch) == (list_indices(first), 1)
    assert_each_once([sample for batch in batches for sample in batch], 503)


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Wrapped], ids=["bare", "wrapped"])
@pytest.mark.parametrize("workers", WORKERS)
def test_dataloader_workers_advance_the_epoch_but_not_on_a_peek(corpus, wrap, workers):
    dataset, expected = ShardDataset(corpus, **OPTIONS), read_epochs(corpus, 3)
    loader = DataLoader(wrap(dataset), None, num_workers=3, timeout=100, **WORKERS[workers])

    def read_iteration(stop=None):
        torch.manual_seed(0)  # so that the workers' seeds do not distinguish the iterations
        return list_indices(islice(loader, stop))

    assert [read_iteration(1), read_iteration(), read_iteration()] == [
        list_indices(batches) for batches in (expected[0][:1], *expected[:2])
    ]
    assert dataset.epoch == 2
    # Workers prefetch and cannot detect where a loop exited, so a new epoch follows.
    assert [read_iteration(20), read_iteration()] == [
        list_indices(expected[2][:20]),
        list_indices(expected[3]),
    ]
    dataset.load_state_dict(expected[1][4].state)
    assert [read_iteration(1), read_iteration(), read_iteration()] == [
        list_indices(batches) for batches in (expected[1][5:6], expected[1][5:], expected[2])
    ]


def test_a_restored_epoch_is_not_restarted_by_a_loop_from_zero(corpus):
    expected, loader = read_epochs(corpus)[3], Loader(ShardDataset(corpus, **OPTIONS))
    for state in (expected[4].state, {**expected[4].state, "progress": []}):
        loader.load_state_dict(state)
        for owner in (loader, loader.dataset, loader.sampler):
            with pytest.raises(StateError, match=r"epoch 3 .* range\(loader\.epoch"):
                owner.set_epoch(0)
        loader.set_epoch(loader.epoch)
        assert list_indices(loader) == list_indices(expected[5:] if state["progress"] else expected)
    loader.set_epoch(0)
    assert_each_once(loader, 503)


def test_steps_left_and_the_state_track_an_interrupted_loop(corpus):
    loader = Loader(ShardDataset(corpus, **OPTIONS))
    for requested_count, consumed_count in ((1, 0), (4, 4), (2, 6), (1, 6)):
        state = loader.state_dict()
        batches = list(islice(loader, requested_count))
        if requested_count > 1:
            state = batches[-1].state
        assert (loader.state_dict(), loader.steps_left()) == (state, len(loader) - consumed_count)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [None, 25])
def test_an_interrupted_stream_continues_without_restarting(tmp_path, workers, steps):
    def generate_numbers():
        with (tmp_path / "starts").open("a") as file:
            file.write("x")
        return range(10**9 if steps else 3000)

    def make_loader():
        stream = Stream(generate_numbers).shuffle(9).batch(3)
        return Loader(stream.endless(steps) if steps else stream, num_workers=workers)

    interrupted = make_loader()
    seen = [group for _ in range(5) for group in islice(interrupted, 10)]
    assert (tmp_path / "starts").read_text() == "x" * max(workers, 1)
    reference = make_loader()
    assert seen == [*reference, *reference][: len(seen)]
    assert len(seen) == (45 if steps else 50)


def test_a_dataset_inside_a_stream_does_not_advance(corpus):
    dataset = ShardDataset(corpus, **OPTIONS)
    loader = Loader(Stream(lambda: (batch for batch in dataset)))
    expected = list(loader)
    loader.load_state_dict(expected[4].state)
    assert (list_indices(loader), dataset.epoch) == (list_indices(expected[5:]), 0)


@pytest.mark.parametrize("requested_count", [1, 4])
def test_a_live_iterator_does_not_keep_the_state_from_advancing(corpus, requested_count):
    loader = Loader(ShardDataset(corpus, **OPTIONS))
    live_iterator = iter(loader)
    list(islice(live_iterator, requested_count))
    for current_loader in (copy.deepcopy(loader), loader):
        for epoch in (1, 2):
            list(current_loader)
            assert (current_loader.state_dict()["epoch"], current_loader.steps_left()) == (
                epoch,
                len(current_loader),
            )
    assert next(live_iterator).state == loader.state_dict()


def collate_slowly(batch):
    time.sleep(0.05)
    return batch


def test_prefetching_does_not_affect_the_position(corpus):
    dataset, expected = ShardDataset(corpus, **OPTIONS), read_epochs(corpus, 2)[3]
    loader = DataLoader(dataset, None, num_workers=2, prefetch_factor=8, collate_fn=collate_slowly)
    assert [list(islice(loader, 2))[-1].state["epoch"] for _ in range(3)] == [0, 1, 2]
    dataset.load_state_dict(expected[-3].state)
    peek_iterator = iter(loader)
    next(peek_iterator)
    time.sleep(0.5)  # its workers reach the end
    del peek_iterator
    assert (dataset.epoch, list_indices(loader), dataset.epoch) == (
        3,
        list_indices(expected[-2:]),
        4,
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_dataloader_saved_after_its_loop_resumes_at_the_next_epoch(corpus, workers):
    loaders = [
        StatefulDataLoader(ShardDataset(corpus, **OPTIONS), None, num_workers=workers)
        for _ in range(4)
    ]
    loaders[0].dataset.set_epoch(2)
    list(loaders[0])
    for loader in loaders[1:]:
        loader.load_state_dict(loaders[0].state_dict())
        assert list_indices(loader) == list_indices(read_epochs(corpus, workers)[3])


@pytest.mark.parametrize("wrap", [Loader, lambda stream: stream])
def test_a_stream_interrupted_at_its_last_item_continues_with_the_next_epoch(wrap):
    interrupted, reference = (wrap(Stream(range(30)).shuffle(9)) for _ in range(2))
    assert [list(islice(interrupted, 30)) for _ in range(3)] == [list(reference) for _ in range(3)]


def test_a_program_with_an_interrupted_stream_exits_without_errors():
    program = """if True:
        import datasets
        from itertools import islice
        from shardstream import Loader, Stream
        loaders = [Loader(Stream(lambda: range(9999)).shuffle(9), num_workers=n) for n in (0, 2)]
        loaders.append(Loader(Stream(range(9999)).shuffle(9), num_workers=2))
        datasets.kept = loaders
        print([len(list(islice(loader, 5))) for loader in loaders])
    """
    result = run_process(sys.executable, "-W", "ignore", "-c", program)
    assert (result.stdout, result.stderr) == ("[5, 5, 5]\n", "")
