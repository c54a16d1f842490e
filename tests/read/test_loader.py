import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext
from itertools import islice
from multiprocessing import forkserver
from pathlib import Path

import psutil
import pytest
import torch

from shardstream import Loader, ShardDataset, ShardstreamError
from tests.processes import ROOT, run_process, run_script, run_torchrun
from tests.support import (
    assert_each_once,
    list_indices,
    make_pairs,
    simulate_workers,
    write_samples,
)

OPTIONS = {"max_tokens": 90, "window_bytes": 12_000}


def read_epoch(corpus, epoch, workers=0):
    dataset = ShardDataset(corpus, **OPTIONS)
    dataset.set_epoch(epoch)
    return simulate_workers(dataset, workers)


@pytest.mark.parametrize(("workers", "context"), [(0, None), (1, "spawn"), (2, "fork"), (3, None)])
def test_each_complete_iteration_is_a_new_epoch_in_the_planned_order(corpus, workers, context):
    dataset = ShardDataset(corpus, **OPTIONS)
    loader = Loader(dataset, num_workers=workers, multiprocessing_context=context)
    assert list_indices(loader) == list_indices(read_epoch(corpus, 0, workers))
    assert list_indices(islice(loader, len(loader))) == list_indices(read_epoch(corpus, 1, workers))
    assert list_indices(loader) == list_indices(read_epoch(corpus, 2, workers))


def test_set_epoch_overrides_the_cursor(corpus):
    dataset = ShardDataset(corpus, **OPTIONS)
    loader = Loader(dataset)
    for owner in (loader, dataset, loader.sampler):
        owner.set_epoch(5)
        assert len(list(islice(loader, 3))) == 3
        owner.set_epoch(5)
        assert list_indices(islice(loader, len(loader))) == list_indices(read_epoch(corpus, 5))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_state_counts_only_delivered_batches(corpus, workers):
    loader = Loader(ShardDataset(corpus, **OPTIONS), num_workers=workers)
    expected = []
    for batch in loader:
        expected.append(batch)
        assert loader.state_dict() == batch.state
    final_state = loader.state_dict()
    for stop in (1, 37, len(expected) - 1, len(expected)):
        other = Loader(ShardDataset(corpus, **OPTIONS), num_workers=workers)
        other.load_state_dict(expected[stop - 1].state)
        other.set_epoch(0)
        assert (other.state_dict(), other.steps_left()) == (
            expected[stop - 1].state,
            len(expected) - stop,
        )
        assert list_indices(other) == list_indices(expected[stop:])
        assert other.state_dict() == final_state
    other.load_state_dict(final_state)
    assert list_indices(other) == list_indices(read_epoch(corpus, 1, workers))


def test_a_peek_keeps_a_restored_position_and_a_complete_iteration_consumes_it(corpus):
    expected, loader = read_epoch(corpus, 0), Loader(ShardDataset(corpus, **OPTIONS))
    loader.load_state_dict(expected[9].state)
    next(iter(loader))
    next(iter(loader.dataset))
    assert list_indices(islice(loader, len(expected) - 10)) == list_indices(expected[10:])
    loader.set_epoch(0)
    assert list_indices(loader) == list_indices(expected)


def test_a_peek_during_an_iteration_does_not_change_its_state(corpus):
    loader = Loader(ShardDataset(corpus, **OPTIONS))
    for step, batch in enumerate(loader):
        if step == 3:
            next(iter(loader))
        assert loader.state_dict() == batch.state
    assert loader.epoch == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_the_global_random_state_is_unchanged(corpus, workers):
    before = torch.get_rng_state()
    assert_each_once(Loader(ShardDataset(corpus, **OPTIONS), num_workers=workers), 503)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_batches_are_transformed_and_moved_with_their_attributes(corpus, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    dataset = ShardDataset(corpus, **OPTIONS)
    loader = Loader(dataset, device=device, pin_memory=True, transform=lambda b: (b, [b["labels"]]))
    iterator = iter(loader)
    batch, [labels] = next(iterator)
    assert {tensor.device.type for tensor in (*batch.values(), labels)} == {device}
    assert batch.state == loader.state_dict()
    pinned = next(iter(Loader(dataset, pin_memory=True)))
    assert pinned["labels"].is_pinned() == torch.cuda.is_available()
    assert pinned.indices.tolist() == batch.indices.tolist()


def test_a_subclass_may_change_batches_but_not_their_number(corpus):
    class Filtered(ShardDataset):
        def __iter__(self):
            return (batch for batch in super().__iter__() if 7 not in batch.indices)

    with pytest.raises(ShardstreamError, match="out of step"):
        list(Loader(Filtered(corpus, **OPTIONS)))


def fail(batch):
    raise KeyError("mine")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("exit_method", ["break", "raise", "transform"])
def test_exiting_a_loop_leaks_no_resources(corpus, workers, exit_method):
    def list_resources():
        for thread in threading.enumerate():
            if thread.name == "QueueFeederThread":  # it ends just after its queue is closed
                thread.join(5)
        children, files = multiprocessing.active_children(), psutil.Process().num_fds()
        return set(threading.enumerate()), set(children), files

    def exit_loop():
        transform = fail if exit_method == "transform" else None
        for _ in Loader(dataset, num_workers=workers, transform=transform):
            if exit_method == "raise":
                raise KeyError("mine")
            break

    dataset = ShardDataset(corpus, **OPTIONS)
    forkserver.ensure_running()  # it holds two descriptors for the life of this process
    gc.collect()
    threads, children, files = list_resources()
    with (
        nullcontext() if exit_method == "break" else pytest.raises(KeyError, match="mine") as caught
    ):
        exit_loop()
    assert list_resources()[:2] == (threads, children)
    del caught
    gc.collect()
    assert list_resources()[2] <= files


@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_leaks_no_resources(tmp_path, workers):
    write_samples(tmp_path, make_pairs(3000))
    command = [sys.executable, ROOT / "tests/programs/interrupted.py", tmp_path, str(workers)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as child:
        try:
            pids = [child.pid, *map(int, child.stdout.readline().split())]
            assert len(pids) == 1 + workers
            os.killpg(child.pid, signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "0 threads, 0 processes\n"
        finally:
            child.kill()
    assert not [file for pid in pids for file in Path("/dev/shm").glob(f"torch_{pid}_*")]


def test_ranks_that_differ_all_get_an_error_and_groups_share_their_data(corpus, tmp_path):
    other = write_samples(tmp_path / "other", make_pairs(400))
    run_torchrun("tests/programs/ranks.py", corpus, other, tmp_path, ranks=4)
    by_rank = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    for results in by_rank:
        for name in ("seed", "max_tokens", "data", "num_workers", "epoch", "progress"):
            assert f"{name} is " in results[name]
        assert "both take rank=0" in results["rank"]
        assert results["group"] == results["arguments"]
    assert by_rank[0]["group"] == by_rank[1]["group"] != by_rank[2]["group"] == by_rank[3]["group"]
    assert sorted(by_rank[0]["group"] + by_rank[2]["group"]) == list(range(503))
    assert sorted(i for results in by_rank for i in results["after a peek"]) == list(range(503))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_started_with_one_restored_dataset_each_resume(corpus, tmp_path, method):
    run_script("tests/programs/inherited.py", corpus, tmp_path, method)
    seen = [i for file in tmp_path.iterdir() for i in json.loads(file.read_text())]
    assert sorted(seen) == list(range(503))


@pytest.mark.parametrize("workers", [0, 2])
def test_exiting_a_loop_stops_a_slow_transform_and_exits_cleanly(corpus, workers):
    program = f"""if True:
        import itertools, multiprocessing, time, torch
        from shardstream import Loader, ShardDataset
        calls, has_left = iter(range(10**9)), multiprocessing.Event()
        def slow(batch):
            if next(calls) >= 15:  # the chunk of 16 that is in progress at the break
                print("slow", flush=True)
                has_left.wait(30)
                end = time.monotonic() + 3.5
                while time.monotonic() < end:
                    torch.ones(99, 99) @ torch.ones(99, 99)
        dataset = ShardDataset({str(corpus)!r}, max_tokens=64)
        batches = iter(Loader(dataset, num_workers={workers}, transform=slow))
        list(itertools.islice(batches, 15))
        has_left.set()
        del batches
    """
    assert run_process(sys.executable, "-c", program).stdout.count("slow") <= workers
