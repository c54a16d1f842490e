"""Workers under forkserver, the default start method, which inherit nothing from their parent."""

import json
import os
import runpy
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shardstream import Loader, OptionError, RandomAccessDataset, Seq2Seq, ShardDataset, Stream
from tests.processes import ROOT, run_process, run_torchrun
from tests.support import list_indices, simulate_workers

LOADERS = {
    "Loader": lambda dataset: Loader(dataset, num_workers=2),
    "DataLoader": lambda dataset: DataLoader(dataset, None, num_workers=2),
    "StatefulDataLoader": lambda dataset: StatefulDataLoader(dataset, None, num_workers=2),
}
every_loader = pytest.mark.parametrize("make_loader", LOADERS.values(), ids=LOADERS)


def make_local_layout():
    class LocalLayout(Seq2Seq):
        pass

    return LocalLayout()


@every_loader
def test_local_classes_and_lambdas_work_and_the_epoch_advances(corpus, make_loader):
    token_id = 1234

    class LocalDataset(ShardDataset):
        pass

    dataset = LocalDataset(
        corpus,
        batch_size=100,
        layout=make_local_layout(),
        augment=lambda sample, rng: {**sample, "src": [token_id]},
    )
    loader = make_loader(dataset)
    for epoch in range(2):
        assert dataset.epoch == epoch
        expected = simulate_workers(dataset, 2)
        batches = list(loader)
        assert list_indices(batches) == list_indices(expected)
        assert [batch.state for batch in batches] == [batch.state for batch in expected]
        assert all((batch["input_ids"] == token_id).all() for batch in batches)


@every_loader
def test_instances_of_local_classes_return_from_workers(make_loader):
    @dataclass
    class Example:
        value: int

    stream = Stream(lambda: range(9)).filter(lambda value: value % 3).map(Example)
    examples = sorted(make_loader(stream), key=lambda example: example.value)
    assert examples == [Example(value) for value in (1, 2, 4, 5, 7, 8)]


def test_a_transform_may_use_a_lazy_import_that_is_still_unresolved():
    namespace = {"__name__": "script"}
    exec("lazy from math import isqrt\ntransform = lambda value: isqrt(value)", namespace)
    loader = Loader(Stream([4, 9]), num_workers=1, transform=namespace["transform"])
    assert list(loader) == [2, 3]


def test_a_local_class_keeps_its_qualified_name_in_a_worker():
    layout = make_local_layout()
    loader = Loader(Stream([0]).map(lambda _: type(layout).__qualname__), num_workers=1)
    assert list(loader) == ["make_local_layout.<locals>.LocalLayout"]


def test_random_access_takes_a_local_layout(corpus):
    dataset = RandomAccessDataset(corpus, layout=make_local_layout())
    loader = DataLoader(dataset, batch_size=503, num_workers=1, collate_fn=dataset.collate)
    assert list_indices(loader) == [list(range(503))]


def test_a_transform_copies_its_tensors_unless_they_are_shared(corpus):
    weights = [torch.ones(1) for _ in range(300)]  # more than a worker's file descriptors
    call_count = torch.zeros(1).share_memory_()

    def transform(batch):
        call_count.add_(1)
        return sum(weights).item()

    loader = Loader(ShardDataset(corpus, batch_size=300), num_workers=1, transform=transform)
    assert list(loader) == [300, 300]
    assert call_count.item() == 2
    assert not weights[0].is_shared()


def test_an_unpicklable_closure_raises():
    lock = threading.Lock()
    loader = Loader(Stream(range(3)).map(lambda _: lock.locked()), num_workers=1)
    with pytest.raises(OptionError, match=r"_thread\.lock.*num_workers=0"):
        list(loader)


@every_loader
def test_workers_see_the_current_environment(monkeypatch, make_loader):
    stream = Stream(range(2)).map(lambda _: os.environ.get("SHARDSTREAM_TEST_VALUE", "unset"))
    for value in ("first", "second"):
        monkeypatch.setenv("SHARDSTREAM_TEST_VALUE", value)
        assert list(make_loader(stream)) == [value, value]
    monkeypatch.delenv("SHARDSTREAM_TEST_VALUE")
    assert list(make_loader(stream)) == ["unset", "unset"]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("loader_class", [DataLoader, StatefulDataLoader])
def test_out_of_order_delivery_raises(corpus, loader_class, method):
    options = {"num_workers": 2, "in_order": False, "multiprocessing_context": method}
    for dataset in (ShardDataset(corpus, batch_size=50), Stream(range(9))):
        with pytest.raises(OptionError, match="in_order=False"):
            next(iter(loader_class(dataset, None, **options)))


def test_datasets_that_workers_open_know_their_rank(corpus, tmp_path):
    run_torchrun("tests/programs/worker_ranks.py", corpus, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for name in ("wrapper", "function", "closure"):
        assert sorted(first[name] + second[name]) == list(range(503))
    assert (first["variables"], second["variables"]) == (["0", "2"], ["1", "2"])


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_scripts_workers_are_preloaded_and_exit_when_it_is_killed(corpus):
    command = [sys.executable, ROOT / "tests/programs/worker_start.py", corpus]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        try:
            results = json.loads(script.stdout.readline())
            descendants = psutil.Process(script.pid).children(recursive=True)
        finally:
            script.kill()
    deadline = time.monotonic() + 60
    while any(is_running(child.pid) for child in descendants) and time.monotonic() < deadline:
        time.sleep(0.05)
    survivors = [child for child in descendants if is_running(child.pid)]
    for survivor in survivors:
        survivor.kill()
    assert not survivors
    assert len({child.pid for child in descendants} & set(results.pop("worker_pids"))) == 4
    assert results == {
        "server_has_torch": True,
        "server_has_numba": True,
        "has_user_preload": True,
        "is_cuda_initialized": False,
        "values": [0, 10, 20, 30],
    }


def test_a_script_without_a_main_guard_runs_once_and_gets_one_error(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from torch.utils.data import DataLoader\n"
        "from shardstream import Stream\n"
        "print('started')\n"
        "list(DataLoader(Stream(range(9)), None, num_workers=2))\n"
    )
    result = run_process(sys.executable, script, check=False)
    assert (result.returncode, result.stdout) == (1, "started\n")
    assert result.stderr.count("Traceback") == 1
    assert "train.py, line 4, starts worker processes outside a main guard" in result.stderr


@pytest.mark.parametrize(
    "code",
    [
        "list(Loader(Stream(range(9)), num_workers=2))",
        "list(Loader(Stream(lambda: range(9)), num_workers=2))",
        "def main(): list(Loader(Stream(range(9)), num_workers=2))\nmain()",
        "list(Loader(Stream(range(9)), num_workers=2))\nif __name__ == '__main__': pass",
    ],
)
def test_a_loader_outside_the_main_guard_raises(tmp_path, code):
    script = tmp_path / "train.py"
    script.write_text(f"from shardstream import Loader, Stream\n{code}\n")
    with pytest.raises(OptionError, match="outside a main guard"):
        runpy.run_path(str(script), run_name="__main__")
