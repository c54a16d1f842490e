"""With real DataLoader workers, and real ranks."""

import json
import pickle
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

from shardstream import Batch, OptionError, ShardDataset
from tests.processes import run_torchrun
from tests.support import assert_each_once, list_indices, simulate_workers, unpad_batch


@pytest.mark.parametrize("workers", range(6))
def test_workers_deliver_the_written_samples_in_the_planned_order(corpus, pairs, workers):
    dataset = ShardDataset(corpus, max_tokens=150, window_bytes=9000)
    planned = simulate_workers(dataset, workers)
    batches = list(DataLoader(dataset, batch_size=None, num_workers=workers))
    assert_each_once(batches, 503)
    assert list_indices(batches) == list_indices(planned)
    for batch in batches:
        assert unpad_batch(batch) == [pairs[i] for i in batch.indices]
        assert {tensor.dtype for tensor in batch.values()} == {torch.int64}


@pytest.mark.usefixtures("preloaded_spawn")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_set_epoch_reaches_persistent_workers(corpus, method):
    dataset = pickle.loads(pickle.dumps(ShardDataset(corpus, batch_size=50)))
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": method}
    loader = DataLoader(dataset, batch_size=None, timeout=100, **options)
    seen = []
    for epoch in (4, 5, 0):
        dataset.set_epoch(epoch)
        seen.append(list_indices(simulate_workers(dataset, 2)))
        assert list_indices(loader) == seen[-1]
    assert seen[0] != seen[1] != seen[2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_default_dataloader_adds_no_dimension(corpus, workers):
    dataset = ShardDataset(corpus, max_tokens=300)
    batches = list(DataLoader(dataset, num_workers=workers))
    assert {batch["input_ids"].ndim for batch in batches} == {2}
    assert_each_once(batches, 503)
    with pytest.raises(OptionError, match="batch_size=None"):
        list(DataLoader(dataset, batch_size=4, num_workers=workers))


def test_ranks_stay_in_step_when_a_dataloader_batches_samples(corpus):
    by_rank = [
        list(
            DataLoader(
                ShardDataset(corpus, rank=r, world_size=3), 32, num_workers=2, collate_fn=list
            )
        )
        for r in range(3)
    ]
    assert len({tuple(map(len, batches)) for batches in by_rank}) == 1
    assert_each_once([s for batches in by_rank for batch in batches for s in batch], 503)


def change_batch(batch):
    batch["labels"].numpy()[:, 0] = -(2**40)
    batch["weights"] = torch.full((2,), 0.5)
    return batch


def test_changes_made_in_a_worker_arrive(corpus):
    dataset = ShardDataset(corpus, batch_size=2)
    loader = DataLoader(dataset, None, num_workers=1, collate_fn=change_batch)
    batch = next(iter(loader))
    assert batch["labels"][:, 0].tolist() == [-(2**40)] * 2
    assert batch["weights"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    "boundary", [s * 2**b + d for s in (1, -1) for b in (7, 15, 31) for d in (-1, 0)]
)
def test_no_id_wraps_between_processes(boundary):
    batch = pickle.loads(pickle.dumps(Batch(ids=torch.tensor([[0, boundary], [1, 2]]).T)))
    assert batch["ids"].tolist() == [[0, 1], [boundary, 2]]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_two_real_ranks_finish_two_epochs_with_an_all_reduce_at_every_step(
    corpus, tmp_path, method
):
    run_torchrun("tests/programs/all_reduce.py", corpus, tmp_path, method)
    by_rank = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for first, second in zip(*by_rank, strict=True):
        assert len(first) == len(second)
        assert Counter(i for rows in first + second for i in rows) == Counter(range(503))
    assert len(by_rank[0]) == 2
    assert by_rank[0][0] != by_rank[0][1]


class ThreeEpochs(torch.utils.data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        for epoch in range(3):
            self.dataset.set_epoch(epoch)
            yield from self.dataset


@pytest.mark.parametrize("workers", [0, 2])
def test_a_wrapper_may_set_the_epoch_inside_a_worker(corpus, workers):
    dataset = ShardDataset(corpus, batch_size=300)
    loader = DataLoader(ThreeEpochs(dataset), None, num_workers=workers)
    assert [batch.state["epoch"] for batch in loader] == [0, 0, 1, 1, 2, 2]
