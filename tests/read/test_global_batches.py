"""`global_batches`: the same updates on any numbers of ranks and workers."""

import json
from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

from shardstream import Loader, Mix, OptionError, Seq2Seq, ShardDataset, Stream
from shardstream.sources.concat import ConcatSource
from tests.cases import make_random_case
from tests.seeds import GLOBAL_BATCHES_SEEDS
from tests.support import list_indices, make_pairs, simulate_workers, write_samples


def count_rows(batches):
    return Counter(
        row
        for batch in batches
        if not batch.is_filler
        for row in zip(getattr(batch, "sources", 0 * batch.indices), batch.indices, strict=True)
    )


def run_ranks(source, options, ranks, workers=0, state=None):
    """Return the batches of all ranks, step by step."""
    by_rank = []
    for rank in range(ranks):
        dataset = ShardDataset(source, rank=rank, world_size=ranks, **options)
        dataset.set_epoch(1)
        if state:
            dataset.load_state_dict(json.loads(json.dumps(state)))
        by_rank.append(simulate_workers(dataset, workers))
        assert state or len(by_rank[-1]) == len(dataset)
    return list(zip(*by_rank, strict=True))


def group_into_updates(steps, options, ranks):
    size = -(-options["global_batches"] // ranks)
    assert len(steps) % size == 0
    return [[b for step in steps[i : i + size] for b in step] for i in range(0, len(steps), size)]


def check_chain(source, options, rng, check=lambda update: None, rank_counts=None):
    """Stop anywhere, also inside an update, and resume on other topologies. Return the updates."""
    expected = list(map(count_rows, group_into_updates(run_ranks(source, options, 1), options, 1)))
    state, actual = None, [Counter()]
    if rank_counts is None:
        rank_counts = rng.choice([1, 1, 2, 2, 3, 4, 7], rng.integers(1, 5)).tolist()
    for link_number, ranks in enumerate(rank_counts, 1):
        is_last = link_number == len(rank_counts)
        workers = int(rng.integers(4))
        ranks += bool(state and state["progress"][-1][0] == ranks)
        steps, size = (
            run_ranks(source, options, ranks, workers * (ranks < 8), state),
            -(-options["global_batches"] // ranks),
        )
        for update in group_into_updates(steps, options, ranks):
            check(update)
            # A bi-encoder's batches are never split, so fillers can accompany full batches.
            if options.get("layout") != "bi_encoder" and any(b.is_filler for b in update):
                assert {len(batch.indices) for batch in update} == {1}
        stop = len(steps) if is_last else int(rng.integers(len(steps) + 1))
        for step_number, step in enumerate(steps[:stop], 1):
            actual[-1] += count_rows(step)
            actual += [Counter()] * (step_number % size == 0)
        if stop:
            state = steps[stop - 1][0].state
            assert all(batch.state == state for batch in steps[stop - 1])
    assert actual[:-1] == expected
    return expected


@pytest.mark.parametrize("seed", GLOBAL_BATCHES_SEEDS)
def test_updates_are_the_same_through_any_chain_of_topologies(tmp_path, seed):
    case = make_random_case(tmp_path, seed)
    size = int(case.rng.choice([1, 2, 5, 8, 12, 64]))
    case.options |= {"global_batches": size, "step_multiple": 1}
    if "max_tokens" not in case.options:
        case.options.setdefault("batch_size", 7)
    if len(case.expected) > 300:
        case.options["window_bytes"] = max(case.options["window_bytes"], 6000)
    updates = check_chain(tmp_path, case.options, case.rng, lambda u: case.check_steps([u]))
    assert sum(updates, Counter()) == Counter((0, index) for index in case.expected)


@pytest.mark.parametrize(
    ("global_batches", "rank_counts"), [(5, [64, 16, 2]), (64, [3, 64, 7]), (100, [16, 2, 64])]
)
def test_updates_are_the_same_through_64_ranks(corpus, global_batches, rank_counts):
    """Each rank opens the dataset, so the random chains stop at 7 ranks."""
    options = {"max_tokens": 100, "global_batches": global_batches, "window_bytes": 12_000}
    rng = np.random.default_rng(global_batches)
    updates = check_chain(corpus, options, rng, rank_counts=rank_counts)
    assert sum(updates, Counter()) == Counter((0, index) for index in range(503))


LAYOUTS = {
    "pair": {"layout": "pair", "max_tokens": 300},
    "bi_encoder": {"layout": "bi_encoder", "batch_size": 6},
    "causal": {"layout": "causal", "max_tokens": 100},
    "packed": {"layout": "packed", "max_length": 128, "batch_size": 1},
    "fields": {"layout": "fields", "max_tokens": 200},
    "shapes": {"layout": Seq2Seq(shapes=[16, 40]), "max_tokens": 160},
    "unbucketed": {"max_tokens": 200, "bucket": False},
    "unshuffled": {"batch_size": 6, "shuffle": False},
    "drop_last": {"batch_size": 6, "drop_last": True},
}


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_updates_are_the_same_for_every_layout_and_for_a_mix(corpus, name, is_mixed):
    options = {**LAYOUTS[name], "global_batches": 9, "window_bytes": 12_000}
    mix = Mix({"a": corpus, "b": corpus}, weights={"a": 1, "b": 2}, epoch_samples=900)

    def check(update):
        assert max(
            b["labels" if "labels" in b else next(iter(b))].numel() for b in update
        ) <= options.get("max_tokens", 999)

    rng = np.random.default_rng([len(name), is_mixed])
    row_counts = sum(check_chain(mix if is_mixed else corpus, options, rng, check), Counter())
    count = 900 if is_mixed else 503
    assert row_counts.total() == (count // 54 * 54 if name == "drop_last" else count)


def test_real_workers_give_the_same_batches_and_states_as_none(corpus):
    def open_dataset():
        return ShardDataset(corpus, max_tokens=150, global_batches=8, rank=1, world_size=3)

    expected = list(open_dataset())
    for loader in (
        Loader(open_dataset(), num_workers=3),
        DataLoader(open_dataset(), None, num_workers=2),
    ):
        batches = list(loader)
        assert (list_indices(batches), batches[4].state) == (
            list_indices(expected),
            expected[4].state,
        )
    (loader := Loader(open_dataset(), num_workers=2)).load_state_dict(expected[3].state)
    assert list_indices(loader) == list_indices(expected[4:])


@pytest.fixture(scope="module")
def large_corpus(tmp_path_factory):
    return write_samples(
        tmp_path_factory.mktemp("large"), make_pairs(24_000, max_length=9), block_samples=20
    )


@pytest.mark.parametrize(("ranks", "copies"), [(1, 1.2), (3, 1.8), (8, 1.4), (64, 10)])
def test_ranks_read_few_copies(large_corpus, monkeypatch, ranks, copies):
    read, iterate_blocks = [], ConcatSource.iterate_blocks
    monkeypatch.setattr(
        ConcatSource, "iterate_blocks", lambda s, n: read.append(n) or iterate_blocks(s, n)
    )
    options = {"batch_size": 8, "global_batches": 64, "window_bytes": 20_000}
    steps = run_ranks(large_corpus, options, ranks)
    assert count_rows(batch for step in steps for batch in step).total() == 24_000
    assert 1 <= sum(map(len, read)) / 1200 <= copies


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batches": 4}, "need max_tokens or batch_size"),
        ({"balance": True}, "need max_tokens or batch_size"),
        ({"batch_size": 2, "global_batches": 0}, "global_batches must be"),
        ({"batch_size": 2, "global_batches": 4, "balance": True}, "Leave out balance"),
        ({"batch_size": 2, "global_batches": 4, "step_multiple": 2}, "Leave out step_multiple"),
        ({"batch_size": 9, "global_batches": 64, "drop_last": True}, "no steps"),
        ({"batch_size": 2, "layout": "packed", "max_length": 99, "bucket": False}, "Packing"),
    ],
)
def test_options_that_conflict_with_global_batches_raise(corpus, options, message):
    with pytest.raises(OptionError, match=message):
        ShardDataset(corpus, **options)


def test_a_stream_over_global_batches_raises(corpus):
    with pytest.raises(OptionError, match="no step_multiple or global_batches"):
        Stream(ShardDataset(corpus, batch_size=2, global_batches=4))
