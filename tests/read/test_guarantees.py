"""Guarantees 1 to 5 and 7, over seeded corpora, options and topologies."""

from collections import Counter

import numpy as np
import pytest

from shardstream import Seq2Seq, ShardDataset
from shardstream.storage.directory import Directory
from tests.cases import make_random_case
from tests.seeds import EPOCH_SEEDS
from tests.support import (
    assert_each_once,
    get_item_indices,
    list_indices,
    list_real_indices,
    make_pairs,
    simulate_workers,
    unpad_batch,
    write_samples,
)


def run_ranks(path, ranks, workers, epoch=0, **options):
    results = []
    for rank in range(ranks):
        dataset = ShardDataset(path, rank=rank, world_size=ranks, **options)
        dataset.set_epoch(epoch)
        results.append(simulate_workers(dataset, workers))
        assert len(results[-1]) == len(dataset)
    return results


@pytest.mark.parametrize("seed", EPOCH_SEEDS)
def test_an_epoch_keeps_every_guarantee(tmp_path, seed):
    case = make_random_case(tmp_path, seed)
    ranks, workers = case.draw_topology()
    by_rank = run_ranks(tmp_path, ranks, workers, epoch=seed % 3, **case.options)
    case.check_steps(by_rank)
    items = [item for items in by_rank for item in items]
    assert Counter(list_real_indices(items)) == Counter(case.expected.keys())
    assert len(ShardDataset(tmp_path, rank=0, world_size=ranks, **case.options)) == len(by_rank[0])
    reopened = ShardDataset(tmp_path, rank=ranks - 1, world_size=ranks, **case.options)
    reopened.set_epoch(seed % 3)
    assert list_indices(simulate_workers(reopened, workers)) == list_indices(by_rank[-1])


@pytest.mark.parametrize("seed", range(40))
def test_with_batch_size_alone_only_the_final_steps_are_short(tmp_path, seed):
    rng = np.random.default_rng(seed)
    count, size, ranks, workers = map(int, rng.integers([1, 2, 1, 0], [900, 20, 9, 6]))
    write_samples(tmp_path, make_pairs(count, seed), block_samples=23)
    by_rank = run_ranks(tmp_path, ranks, workers, batch_size=size, window_bytes=9000)
    # A last step with fewer samples than ranks has to borrow from the step before it.
    short_steps = 2 if 0 < count % (size * ranks) < ranks else 1
    assert {len(b.indices) for batches in by_rank for b in batches[:-short_steps]} <= {size}
    assert len(by_rank[0]) == -(-count // (size * ranks))


def test_one_shard_of_one_block_supplies_64_ranks(tmp_path):
    write_samples(tmp_path, make_pairs(200))
    by_rank = run_ranks(tmp_path, 64, 2, max_tokens=4096)
    assert {len(batches) for batches in by_rank} == {1}
    assert not any(batches[0].is_filler for batches in by_rank)
    assert_each_once([batches[0] for batches in by_rank], 200)


def test_a_filler_is_a_real_sample_that_counts_no_tokens(tmp_path):
    pairs = make_pairs(2)
    write_samples(tmp_path, pairs)
    batches = [batch for [batch] in run_ranks(tmp_path, 5, 0, max_tokens=100)]
    fillers = [batch for batch in batches if batch.is_filler]
    assert [batch.num_tokens for batch in fillers] == [0, 0, 0]
    assert all(unpad_batch(batch) == [pairs[batch.indices[0]]] for batch in fillers)


@pytest.mark.parametrize("options", [{"max_tokens": 200}, {"batch_size": 8}, {}])
@pytest.mark.parametrize("window_bytes", [8000, 2**25])
def test_each_seed_and_epoch_has_a_distinct_order(corpus, options, window_bytes):
    orders = [
        str(
            list_indices(
                run_ranks(corpus, 1, 0, e, seed=s, window_bytes=window_bytes, **options)[0]
            )
        )
        for s in range(3)
        for e in range(3)
    ]
    assert len(set(orders)) == 9


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 0), (8, 0), (4, 3)])
@pytest.mark.parametrize("options", [{"max_tokens": 300}, {"batch_size": 7}])
def test_a_job_reads_about_one_copy(tmp_path, monkeypatch, ranks, workers, options):
    write_samples(tmp_path, make_pairs(6000), block_samples=10, shard_bytes=100_000)
    fetched, read_checked = [], Directory.read_checked

    def count_bytes(self, file, start, stop, *arguments):
        fetched.append(stop - start if file.endswith(".tar.zst") else 0)
        return read_checked(self, file, start, stop, *arguments)

    monkeypatch.setattr(Directory, "read_checked", count_bytes)
    windows = 20
    raw_bytes = ShardDataset(tmp_path)._reader.data.blocks["raw_bytes"].sum()
    run_ranks(tmp_path, ranks, workers, window_bytes=raw_bytes // windows, **options)
    copies = sum(fetched) / sum(file.stat().st_size for file in tmp_path.glob("*.tar.zst"))
    assert 1 <= copies <= 1.05 + ranks * max(workers, 1) / windows


def test_windows_draw_evenly_from_a_sorted_corpus(tmp_path):
    write_samples(tmp_path, make_pairs(12_800, max_length=4), block_samples=10)
    dataset = ShardDataset(tmp_path, batch_size=64, window_bytes=200_000)
    perfect = np.random.default_rng(0).permutation(12_800).reshape(-1, 64)

    def measure_distance(batches):
        return np.mean([abs(np.bincount(b // 800, minlength=16) - 4).sum() for b in batches])

    assert measure_distance(batch.indices for batch in dataset) < 1.15 * measure_distance(perfect)


@pytest.mark.parametrize("multiple", [1, 8])
def test_bucketing_leaves_little_padding(tmp_path, multiple):
    write_samples(tmp_path, make_pairs(20_000))
    layout = Seq2Seq(pad_to_multiple_of=multiple)
    cells = needed = 0
    for batch in ShardDataset(tmp_path, max_tokens=512, layout=layout):
        cells += batch["input_ids"].numel() + batch["labels"].numel()
        needed += sum(
            -(-len(s) // multiple) * multiple for r in unpad_batch(batch) for s in r.values()
        )
    assert needed / cells > 0.975


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (3, 2), (7, 1)])
@pytest.mark.parametrize("window_bytes", [5000, 2**25])
@pytest.mark.parametrize("batch_size", [None, 16])
def test_drop_last_yields_only_full_steps(corpus, ranks, workers, window_bytes, batch_size):
    options = {"batch_size": batch_size, "drop_last": True, "window_bytes": window_bytes}
    items = [item for items in run_ranks(corpus, ranks, workers, **options) for item in items]
    rows = batch_size or 1
    assert {len(get_item_indices(item)) for item in items} == {rows}
    assert len(set(list_real_indices(items))) == len(items) * rows == 503 - 503 % (rows * ranks)


def test_drop_last_drops_random_samples_not_the_longest_or_shortest(tmp_path):
    write_samples(tmp_path, [{"src": [5] * n, "tgt": [6]} for n in range(1, 191)])
    seen = set()
    for epoch in range(20):
        by_rank = run_ranks(tmp_path, 4, 0, epoch, batch_size=16, drop_last=True)
        kept = set(list_real_indices(batch for batches in by_rank for batch in batches))
        dropped = np.array(sorted(set(range(190)) - kept))
        assert 65 < dropped.mean() < 125
        assert np.diff(dropped).max() < 30
        seen |= kept
    assert seen == set(range(190))
