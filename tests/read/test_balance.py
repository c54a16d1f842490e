"""Balanced work across the ranks of a step, unbucketed batches, and `batch_at`."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest

from shardstream import Loader, Mix, Seq2Seq, ShardDataset, StateError
from shardstream.sources.concat import ConcatSource
from tests.cases import make_random_case
from tests.read.test_mix import sentences
from tests.support import assert_each_once, list_indices, list_real_indices, simulate_workers


@pytest.fixture(scope="module")
def news(tmp_path_factory):
    return sentences(tmp_path_factory.mktemp("news"), 60_000, 0, block_samples=200)


def measure_work(path, ranks, state=None, workers=0, work=None, **options):
    """Return the work of each rank at each step, and the last rank's batches."""
    work = work or (lambda batch: batch["input_ids"].numel() + 2 * batch["labels"].numel())
    by_rank = []
    for rank in range(ranks):
        dataset = ShardDataset(path, rank=rank, world_size=ranks, window_bytes=2**21, **options)
        if state:
            dataset.load_state_dict(state)
        by_rank.append(list(map(work, batches := simulate_workers(dataset, workers))))
    return np.array(by_rank), batches


def compute_utilization(work):
    return work.mean(0).sum() / work.max(0).sum()


@pytest.mark.parametrize("size", [{"batch_size": 32}, {"max_tokens": 1024}])
@pytest.mark.parametrize("option", [{"balance": True}, {"global_batches": 16}])
def test_the_ranks_of_a_step_get_similar_work_also_after_a_resume(news, size, option):
    assert compute_utilization(measure_work(news, 4, **size)[0]) < 0.93
    work, batches = measure_work(news, 4, workers=2, **size, **option)
    assert compute_utilization(work) > 0.96
    assert compute_utilization(measure_work(news, 2, batches[99].state, **size, **option)[0]) > 0.96


def test_an_update_spans_several_strata_and_ranks_get_similar_totals(news):
    work, _ = measure_work(news, 4, batch_size=32, global_batches=16)
    quantiles = np.argsort(np.argsort(work.ravel())).reshape(work.shape) / work.size
    by_update = np.sort(quantiles.mean(0).reshape(-1, 4))[:-1]
    assert np.abs(np.diff(by_update) - 0.25).mean() < 0.03
    assert compute_utilization(work.reshape(4, -1, 4).sum(2)) > 0.97


def test_balance_uses_the_layouts_work_estimate(news):
    @dataclass(frozen=True)
    class HeavySource(Seq2Seq):
        def estimate_work(self, widths):
            return widths["source"] ** 3

    def work(batch):
        return len(batch.indices) * batch["input_ids"].shape[1] ** 3

    options = {"max_tokens": 1024, "balance": True, "work": work}
    assert compute_utilization(measure_work(news, 4, **options)[0]) < 0.6
    assert compute_utilization(measure_work(news, 4, layout=HeavySource(), **options)[0]) > 0.9


@pytest.mark.parametrize("seed", range(50))
def test_balance_keeps_every_guarantee_through_chains_of_topologies(tmp_path, seed):
    case = make_random_case(tmp_path, 1000 + seed)
    case.options["balance"] = True
    if "batch_size" not in case.options:
        case.options.setdefault("max_tokens", 400)
    state, seen = None, []
    # The cost grows with the ranks, so only every fifth seed can have 16.
    rank_counts = [1, 2, 3, 7, 16] if seed % 5 == 0 else [1, 2, 2, 3, 5]
    for is_last in [False] * case.rng.integers(1, 4) + [True]:
        ranks, workers, by_rank = int(case.rng.choice(rank_counts)), case.rng.integers(3), []
        for rank in range(ranks):
            dataset = ShardDataset(tmp_path, rank=rank, world_size=ranks, **case.options)
            if state:
                dataset.load_state_dict(state)
            by_rank.append(simulate_workers(dataset, int(workers)))
        case.check_steps(by_rank)
        stop = len(by_rank[0]) if is_last else case.rng.integers(len(by_rank[0]) + 1)
        seen += [batch for batches in by_rank for batch in batches[:stop]]
        if stop:
            dataset.load_state_dict(state := by_rank[0][stop - 1].state)
            assert list_indices(simulate_workers(dataset, int(workers))) == list_indices(
                by_rank[-1][stop:]
            )
    assert Counter(list_real_indices(seen)) == Counter(case.expected.keys())


@pytest.mark.parametrize("option", [{"balance": True}, {"global_batches": 8}, {"bucket": False}])
def test_a_state_does_not_load_under_other_balancing_options(corpus, option):
    state = next(iter(ShardDataset(corpus, batch_size=8))).state
    with pytest.raises(StateError, match=f"{next(iter(option))} is None in the state"):
        ShardDataset(corpus, batch_size=8, **option).load_state_dict(state)


@pytest.mark.parametrize("size", [{"batch_size": 20}, {"max_tokens": 4000}])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_without_bucketing_batches_are_uniformly_random(news, size, is_mixed):
    dataset = ShardDataset(Mix({"a": news}) if is_mixed else news, bucket=False, **size)
    batches = list(dataset)
    assert_each_once(batches, 60_000)
    assert max(tensor.numel() for batch in batches for tensor in batch.values()) <= 4000
    lengths = np.array([batch["attention_mask"].sum(1).tolist() for batch in batches])
    assert lengths.shape == (len(dataset), 20)
    assert lengths.mean(1).var() * 20 == pytest.approx(lengths.var(), rel=0.1)


@pytest.mark.parametrize("option", [{}, {"balance": True}, {"global_batches": 10}])
@pytest.mark.parametrize("workers", [0, 2])
def test_batch_at_gives_a_steps_batch_from_one_window(corpus, monkeypatch, option, workers):
    options = {"max_tokens": 200, "window_bytes": 9000, "rank": 1, **option}
    dataset = ShardDataset(corpus, world_size=2, **options)
    dataset.set_epoch(3)
    expected, reads, iterate_blocks = (
        simulate_workers(dataset, workers),
        [],
        ConcatSource.iterate_blocks,
    )
    monkeypatch.setattr(
        ConcatSource, "iterate_blocks", lambda s, n: reads.append(n) or iterate_blocks(s, n)
    )
    replayed = [dataset.batch_at(step, num_workers=workers) for step in range(len(expected) - 5)]
    assert len(reads) == len(replayed)
    assert [(b.state, b["labels"].tolist()) for b in replayed] == [
        (b.state, b["labels"].tolist()) for b in expected[:-5]
    ]
    # batch_at accounts for the steps before a resume, and for a Loader's workers.
    loader = Loader(dataset := ShardDataset(corpus, world_size=3, **options), num_workers=workers)
    loader.load_state_dict(expected[6].state)
    seen = [*expected[:7], *islice(loader, 5)]
    assert list_indices(map(dataset.batch_at, range(12))) == list_indices(seen)
    assert list_indices(map(dataset.batch_at, range(12, 12 + loader.steps_left()))) == list_indices(
        loader
    )
    with pytest.raises(IndexError, match="no step"):
        dataset.batch_at(len(dataset))
