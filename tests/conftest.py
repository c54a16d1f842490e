import atexit
import gc
import multiprocessing
import os
import time
from multiprocessing import resource_tracker, spawn
from pathlib import Path

import pytest
lazy import torch

# Tests also reach the Hub through transformers and huggingface_hub, whose HTTP client raises
# OverflowError for a timeout above about 24 days. They read this variable when they are imported.
if float(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
# By default OpenMP's idle threads spin. With more processes than cores, they then take the CPU
# from the thread that they wait for. torch reads this variable when it is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from shardstream.storage import retries
from shardstream.write import local_workers
from tests.processes import CHILD_MODULES, TORCH_MODULES, open_session_directory, start_fork_server
from tests.support import make_pairs, write_samples
from tests.tokenizer_cache import cache_tokenizers

# Cloud clients get dummy credentials, and look for no others. Tests give them loopback endpoints.
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    GCSFS_NO_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)
# The fork server reads this list once, so it cannot be left to whichever test starts the server.
multiprocessing.set_forkserver_preload(list(CHILD_MODULES))


def pytest_configure():
    open_session_directory()  # before xdist starts its workers, so that they inherit it
    cache_tokenizers()
    # At the default of 2,000, parsing one tokenizer.json triggers hundreds of collections, which
    # free nothing.
    gc.set_threshold(20_000)
    # Or Triton's bindings report their frozen objects as leaks. pytest runs five collections
    # before this, each of which would take seconds.
    atexit.register(gc.unfreeze)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # importing the frameworks creates few cycles
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_collection_finish():
    # By now the frameworks are imported. Each full collection would scan all their objects.
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def freeze_surviving_objects():
    """Keep late imports and caches out of the full collection that each trainer runs."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def real_data():
    if "SHARDSTREAM_TEST_DATA" not in os.environ:
        pytest.skip("SHARDSTREAM_TEST_DATA does not name the directory of real corpora")
    return Path(os.environ["SHARDSTREAM_TEST_DATA"])


@pytest.fixture(scope="session")
def pairs():
    return make_pairs(503)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, pairs):
    """`pairs`, in several shards of several blocks. Tests must not change it."""
    return write_samples(
        tmp_path_factory.mktemp("corpus"), pairs, block_samples=16, shard_bytes=6000
    )


@pytest.fixture
def single_torch_thread():
    """For tests that run a model: on busy cores, a second thread doubles the CPU time."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def preloaded_spawn():
    """Start the children of the spawn method with torch imported. They share no other state."""
    resource_tracker.ensure_running()  # it outlives the test, so it needs the real executable
    executable = spawn.get_executable()
    spawn.set_executable(start_fork_server(TORCH_MODULES))
    yield
    spawn.set_executable(executable)


@pytest.fixture
def worker_processes(monkeypatch):
    """Make a writer with several processes use its workers, which small inputs would not start."""
    instances = []
    initialize = local_workers.LocalWorkers.__init__

    def initialize_with_busy_writer(workers, *arguments):
        initialize(workers, *arguments)
        workers.acquire(workers.add_task())  # the writer's own slot, which is never released
        instances.append(workers)

    monkeypatch.setattr(local_workers, "MIN_REMAINING_SECONDS", 0)
    monkeypatch.setattr(local_workers.LocalWorkers, "__init__", initialize_with_busy_writer)
    yield
    assert any(workers._has_used_workers for workers in instances)


@pytest.fixture
def clock(monkeypatch):
    """Record retry delays instead of sleeping. `now()` includes the recorded delays."""

    class Clock(list):
        def now(self):
            return time.monotonic() + sum(self)

    monkeypatch.setattr(retries, "sleep", (delays := Clock()).append)
    monkeypatch.setattr(retries, "monotonic", delays.now)
    return delays
