"""Guarantee 6: a saved state resumes with exactly the remaining samples, on any topology."""

import json
import shutil
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shardstream import Batch, Loader, Seq2Seq, ShardDataset, StateError, VersionError
from tests.cases import make_random_case
from tests.processes import ROOT
from tests.seeds import RESUME_SEEDS
from tests.support import (
    assert_each_once,
    list_indices,
    list_real_indices,
    make_pairs,
    simulate_workers,
    write_samples,
)

OPTIONS = {"max_tokens": 400, "window_bytes": 12_000}


def resume_dataset(path, state, **options):
    dataset = ShardDataset(path, **options)
    dataset.load_state_dict(json.loads(json.dumps(state)))
    return dataset


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 3), (4, 2), (7, 5)])
@pytest.mark.parametrize("size", [{"max_tokens": 400}, {"batch_size": 13}])
def test_resuming_from_every_step_yields_exactly_the_unseen_batches(corpus, ranks, workers, size):
    options = {**size, "window_bytes": 12_000, "rank": ranks - 1, "world_size": ranks}
    dataset = ShardDataset(corpus, **options)
    dataset.set_epoch(2)
    expected = simulate_workers(dataset, workers)
    for stop, batch in enumerate(expected, 1):
        remaining = simulate_workers(resume_dataset(corpus, batch.state, **options), workers)
        assert list_indices(remaining) == list_indices(expected[stop:])
        assert [b.state for b in remaining] == [b.state for b in expected[stop:]]


@pytest.mark.parametrize("seed", RESUME_SEEDS)
def test_chains_of_topologies_keep_every_guarantee(tmp_path, seed):
    """The cost grows with ranks x workers, so only `test_chains_through_64_ranks` has many."""
    case = make_random_case(tmp_path, seed)
    link_count = case.rng.integers(2, 6)
    rank_counts = (1, 1, 1, 2, 2, 2, 3, 3, 4, 5, 7)
    check_chain(tmp_path, case, [case.draw_topology(rank_counts) for _ in range(link_count)])


@pytest.mark.parametrize(
    ("seed", "topologies"),
    [
        (4, [(64, 2), (3, 1), (64, 0)]),  # 1,201 samples, fixed batch sizes
        (6, [(2, 3), (64, 5)]),  # fewer samples than ranks, with step_multiple
        (12, [(16, 3), (64, 1), (1, 0)]),  # 1,201 samples, a token budget
        (13, [(64, 3), (16, 2)]),  # not shuffled
        (16, [(7, 0), (64, 2), (2, 4)]),  # dropped samples, with step_multiple
    ],
)
def test_chains_through_64_ranks(tmp_path, seed, topologies):
    check_chain(tmp_path, make_random_case(tmp_path, seed), topologies)


def check_chain(path, case, topologies):
    """Run a part of one epoch on each `(ranks, workers)`, and the rest on the last."""
    if "max_tokens" not in case.options:
        case.options.setdefault("batch_size", 3)
    state, seen, steps = None, [], 0
    for link_number, (ranks, workers) in enumerate(topologies, 1):
        by_rank = []
        for rank in range(ranks):
            dataset = ShardDataset(path, rank=rank, world_size=ranks, **case.options)
            if state:
                dataset.load_state_dict(state)
            by_rank.append(simulate_workers(dataset, workers))
        case.check_steps(by_rank)
        length = len(by_rank[0])
        assert (steps + length) % case.options["step_multiple"] == 0
        consumed_count = length
        if link_number < len(topologies):
            consumed_count = case.rng.choice([length // 3, length // 2, max(0, length - 1)])
        seen += [batch for batches in by_rank for batch in batches[:consumed_count]]
        if consumed_count:
            state, steps = by_rank[0][consumed_count - 1].state, steps + consumed_count
            assert all(batches[consumed_count - 1].state == state for batches in by_rank)
            assert len(json.dumps(state)) < 450
    assert Counter(list_real_indices(seen)) == Counter(case.expected.keys())


@pytest.mark.parametrize("drop_last", [False, True])
def test_fixed_size_batches_stay_full_on_another_topology(corpus, drop_last):
    options = {"batch_size": 10, "drop_last": drop_last, "window_bytes": 9000}
    before = [list(ShardDataset(corpus, rank=r, world_size=2, **options))[:4] for r in range(2)]
    state = before[0][-1].state
    after = [list(resume_dataset(corpus, state, rank=r, world_size=5, **options)) for r in range(5)]
    assert {len(b.indices) for rank in after for b in (rank if drop_last else rank[:-1])} == {10}
    seen = list_real_indices(batch for rank in before + after for batch in rank)
    assert len(seen) == len(set(seen)) == (480 if drop_last else 503)


def test_half_the_ranks_can_resume_with_twice_the_accumulation(corpus):
    before = [
        list(ShardDataset(corpus, rank=r, world_size=2, step_multiple=2, **OPTIONS))[:6]
        for r in (0, 1)
    ]
    after = list(resume_dataset(corpus, before[0][-1].state, step_multiple=4, **OPTIONS))
    assert len(after) % 4 == 0
    assert_each_once([*before[0], *before[1], *after], 503)


def test_a_resume_reads_no_consumed_window(corpus, monkeypatch):
    from shardstream.storage.shards import Snapshot

    expected, windows, read_blocks = list(ShardDataset(corpus, **OPTIONS)), [], Snapshot.read_blocks
    monkeypatch.setattr(
        Snapshot, "read_blocks", lambda s, n: windows.append(n) or read_blocks(s, n)
    )
    assert len(list(resume_dataset(corpus, expected[-2].state, **OPTIONS))) == len(windows) == 1


@pytest.mark.parametrize(
    "workers",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
)
@pytest.mark.usefixtures("preloaded_spawn")
def test_a_restored_position_applies_to_one_iteration_of_a_plain_dataloader(corpus, workers):
    dataset = ShardDataset(corpus, **OPTIONS)
    dataset.set_epoch(1)
    epoch_batches = simulate_workers(dataset, workers.get("num_workers", 0))
    dataset.set_epoch(0)
    loader = DataLoader(dataset, batch_size=None, **workers)
    for stop in (5, 8):
        dataset.load_state_dict(epoch_batches[stop - 1].state)
        for expected in (epoch_batches[stop:], epoch_batches):
            torch.manual_seed(0)  # so that the workers' seeds do not distinguish the iterations
            dataset.set_epoch(1)
            assert list_indices(loader) == list_indices(expected)


def test_probing_keeps_a_position_and_another_epoch_drops_it(corpus):
    expected = list(ShardDataset(corpus, **OPTIONS))
    dataset = resume_dataset(corpus, expected[3].state, **OPTIONS)
    iter(dataset)
    assert list_indices(dataset) == list_indices(expected[4:])
    dataset.load_state_dict(expected[3].state)
    dataset.set_epoch(1)
    assert_each_once(dataset, 503)


def test_a_state_resumes_at_another_url_and_after_an_append(corpus, tmp_path):
    expected = list(ShardDataset(corpus, **OPTIONS))
    copy = shutil.copytree(corpus, tmp_path / "copy")
    write_samples(copy, make_pairs(100, seed=1, max_length=90), mode="append")
    dataset = resume_dataset(copy, expected[4].state, **OPTIONS)
    remaining = list(dataset)
    assert list_indices(remaining) == list_indices(expected[5:])
    assert list_indices(resume_dataset(copy, remaining[2].state, **OPTIONS)) == list_indices(
        expected[8:]
    )
    dataset.set_epoch(1)
    assert_each_once(dataset, 603)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 7}, "seed is 0 in the state but 7 here"),
        ({"max_tokens": 500}, "max_tokens is 400 in the state but 500 here"),
        ({"layout": Seq2Seq("tgt", "src")}, r"'src\+0 tgt\+0' in the state but 'tgt\+0 src\+0'"),
        ({}, "data is .*'samples': 503.* in the state but .*'samples': 502"),
    ],
)
def test_a_mismatched_state_raises_with_both_values_and_a_remedy(corpus, tmp_path, change, message):
    state = next(iter(ShardDataset(corpus, **OPTIONS))).state
    path = corpus if change else write_samples(tmp_path, make_pairs(502))
    dataset = ShardDataset(path, **{**OPTIONS, **change})
    with pytest.raises(StateError, match=rf"{message}.*set_epoch\(1\)"):
        dataset.load_state_dict(state)
    dataset.load_state_dict(state, strict=False)
    assert dataset.epoch == 1
    assert_each_once(dataset, dataset.num_samples)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 4},
        {"epoch": -1},
        {"data": None},
        {"progress": [[0, 1, 1, 1]]},
        {"progress": [[1, 1, 1, 999]]},
    ],
)
def test_an_invalid_or_newer_state_raises(corpus, change):
    state = next(iter(ShardDataset(corpus, **OPTIONS))).state
    with pytest.raises(VersionError if "version" in change else StateError):
        resume_dataset(corpus, {**state, **change}, **OPTIONS)


GOLDEN = sorted(path.parent for path in ROOT.glob("tests/golden/*/states.json"))


@pytest.mark.parametrize("golden", GOLDEN, ids=lambda path: path.name)
def test_golden_states_resume_as_they_did(golden):
    for case in json.loads((golden / "states.json").read_text()):
        dataset = resume_dataset(golden / "encoded", case["state"], **case["options"])
        assert list_indices(simulate_workers(dataset, 2)) == case["rest"]


def test_samples_resume_through_a_loader(corpus):
    expected, loader = list(ShardDataset(corpus)), Loader(ShardDataset(corpus))
    for _ in zip(range(100), loader, strict=False):
        pass
    assert list_indices(resume_dataset(corpus, loader.state_dict())) == list_indices(expected[100:])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{"batch_size": 70}, {}])
def test_a_stateful_dataloader_resumes_from_every_step(corpus, workers, options):
    def open_loader(epoch, **rank_options):
        dataset = ShardDataset(corpus, window_bytes=9000, **options, **rank_options)
        dataset.set_epoch(epoch)
        batching = {"batch_size": None} if options else {"batch_size": 70, "collate_fn": list}
        return StatefulDataLoader(dataset, num_workers=workers, **batching)

    def get_step_indices(step):
        return list_real_indices([step] if isinstance(step, Batch) else step)

    loader = open_loader(3)
    expected, states = zip(
        *[(get_step_indices(step), loader.state_dict()) for step in loader], strict=True
    )
    for stop, state in enumerate(states, 1):
        loader = open_loader(3)
        loader.load_state_dict(state)
        assert tuple(map(get_step_indices, loader)) == expected[stop:]
    loader = open_loader(3, rank=0, world_size=2)
    loader.load_state_dict(states[1])
    with pytest.raises(StateError, match=r"batch\.state"):
        list(loader)
