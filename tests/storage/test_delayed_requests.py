"""No delayed request undoes or corrupts a later write."""

import json
import os
import random
import signal
import threading
from contextlib import ExitStack
from functools import partial

import pytest

from shardstream import (
    DatasetNotFoundError,
    Retries,
    ShardDataset,
    StorageError,
    Writer,
)
from shardstream.inspection.verify import check_files
from shardstream.storage.opening import Storage
from shardstream.storage.shards import Snapshot
from shardstream.write.names import parse_generation
from tests.processes import start_forked, wait_for_exit
from tests.programs import rival_write
from tests.proxy import RESET, Request, get_endpoint, make_s3_error, run_proxy, with_proxy_endpoint
from tests.support import make_pairs, read_samples, write_samples

on_s3 = pytest.mark.parametrize("server", ["moto", "seaweedfs"], indirect=True)
on_moto = pytest.mark.parametrize("server", ["moto"], indirect=True)
ROUNDS = int(os.environ.get("SHARDSTREAM_TEST_ROUNDS", 5))


class FaultyNetwork:
    """Delays requests, repeats them and drops their responses, at random."""

    def __init__(self, rng):
        self.delayed_requests = []
        self._rng = rng
        self._lock = threading.Lock()

    def handle_request(self, writer, request):
        with self._lock:  # moto's create-only write is not atomic
            if self._rng.random() < 0.02:
                self.release(1)
            draw = self._rng.random()
            is_mutation = request.method in ("PUT", "DELETE")
            writer["remaining_requests"] -= 1
            if is_mutation and (draw < 0.3 or not writer["remaining_requests"]):
                self.delayed_requests.append(request)
            if not writer["remaining_requests"]:
                os.kill(writer["process"].pid, signal.SIGKILL)
                return RESET
            if draw < 0.1:
                return make_s3_error(503, "SlowDown")
            response = request.send()
            return RESET if 0.2 < draw < 0.35 else response

    def release(self, count):
        for _ in range(min(count, len(self.delayed_requests))):
            self.delayed_requests.pop(self._rng.randrange(len(self.delayed_requests))).send()


def read_contents(url, options):
    """Verify the dataset, and return the content of each of its writes, by generation."""
    try:
        snapshot = Snapshot(Storage(options).open_directory(url))
    except DatasetNotFoundError:
        return {}
    assert not [problem for _, problem in check_files(snapshot) if problem]
    first_ids = [
        sample["src"][0] for sample in ShardDataset(url, shuffle=False, storage_options=options)
    ]
    generations = [parse_generation(shard.file) for shard in snapshot.shards]
    assert first_ids[::2] == first_ids[1::2]
    assert generations[::2] == generations[1::2]
    return dict(zip(generations, first_ids, strict=True))


@pytest.mark.parametrize(
    ("server", "writer_count"),
    [("moto", 1), ("moto", 3), ("seaweedfs", 2), ("seaweedfs", 3)],
    indirect=["server"],
)
def test_successful_writes_persist_until_overwritten_and_dataset_stays_intact(
    store, tmp_path, writer_count
):
    url = store[0]
    options = store[1]["storage_options"]
    rng = random.Random(writer_count)
    network = FaultyNetwork(random.Random(writer_count))
    successes = {}
    latest_generation = 0

    def check_dataset(may_be_replaced):
        nonlocal latest_generation
        contents = read_contents(url, options)
        assert max(contents, default=0) >= latest_generation
        latest_generation = max(contents, default=0)
        for generation, content in list(successes.items()):
            if may_be_replaced and generation < min(contents):
                del successes[generation]
            else:
                assert contents[generation] == content

    with ExitStack() as stack:
        proxies = [
            stack.enter_context(run_proxy(get_endpoint(options))) for _ in range(writer_count)
        ]
        has_overwrite = False
        for round_index in range(ROUNDS):
            running = []
            for index, proxy in enumerate(proxies):
                directory = tmp_path / f"{round_index}-{index}"
                directory.mkdir()
                mode = rng.choice(["append"] * 4 + ["overwrite", "create"])
                has_overwrite |= mode == "overwrite"
                # Few contents, so that writers often make files of the same name and bytes.
                writer = {"remaining_requests": rng.choice([999, 999, rng.randrange(4, 40)])}
                writer |= {"content": rng.choice([5, 6]), "directory": directory}
                proxy.answer = partial(network.handle_request, writer)
                arguments = (
                    url,
                    with_proxy_endpoint(options, proxy),
                    mode,
                    writer["content"],
                    rng.random() < 0.2,
                )
                writer["process"] = start_forked(rival_write.write, *arguments, directory)
                running.append(writer)
            for writer in running:
                assert wait_for_exit(writer["process"]) in (0, -signal.SIGKILL)
                success_file = writer["directory"] / "success"
                if success_file.exists():
                    generation = json.loads(success_file.read_text())
                    assert generation not in successes
                    successes[generation] = writer["content"]
            check_dataset(has_overwrite)
            network.release(rng.randrange(4))
            check_dataset(has_overwrite)
    network.release(len(network.delayed_requests))
    check_dataset(has_overwrite)
    assert latest_generation


@on_s3
@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_manifest_delayed_past_a_later_write_changes_nothing(proxied, mode):
    url, access, proxy = proxied
    for index in range(4):
        write_samples(url, [{"src": [index]}], mode=mode, **access)
    delayed_requests = [
        request for request in proxy.requests if request.method in ("PUT", "DELETE")
    ]
    Writer(url, mode="append", **access).abort()  # it cleans up while manifest.json is current
    for request in reversed(delayed_requests):
        request.send()
    first_index = 3 if mode == "overwrite" else 0
    expected = [{"src": [index]} for index in range(first_index, 4)]
    directory = Storage(access["storage_options"]).open_directory(url)
    assert json.loads(directory.read("manifest.json"))["generation"] == 2
    assert read_samples(url, **access) == expected
    write_samples(url, [{"src": [4]}], mode="append", **access)
    assert read_samples(url, **access) == [*expected, {"src": [4]}]
    current_files = {entry.file for entry in Snapshot(directory).files} | {"manifest.json"}
    assert [
        name[:13]
        for name in directory.list_file_sizes().keys() - current_files
        if "-after-" not in name
    ] == ["manifest-0005"]


@on_moto
@pytest.mark.parametrize("damage", ["truncated", "deleted"])
def test_delayed_manifest_does_not_undo_the_overwrite_of_a_corrupt_one(proxied, store, damage):
    url, access, proxy = proxied
    for index in range(3):
        write_samples(url, [{"src": [index]}], mode="append", **access)
    delayed_requests = [
        request
        for request in proxy.requests
        if request.method == "PUT" and request.path.endswith("/manifest.json")
    ]
    if damage == "deleted":
        store[2].rm_file(f"{url}/manifest.json")
    else:
        store[2].pipe_file(f"{url}/manifest.json", b'{"ver')
    write_samples(url, [{"src": [7]}], mode="overwrite", **access)
    assert len(delayed_requests) > 2
    for request in delayed_requests:
        request.send()
        assert read_samples(url, **access) == [{"src": [7]}]
    write_samples(url, [{"src": [8]}], mode="append", **access)
    delayed_requests[-1].send()
    assert read_samples(url, **access) == [{"src": [7]}, {"src": [8]}]


@on_moto
def test_delayed_deletes_of_an_abort_do_not_affect_a_rerun(proxied):
    url, access, proxy = proxied
    samples = [{"src": [5] * 2**19}] * 9
    sizes = {"block_samples": 3, "shard_bytes": 1}
    with Writer(url, **sizes, **access) as writer:
        writer.write_all(samples)
        writer.abort()
    deletes = [request for request in proxy.requests if request.method == "DELETE"]
    assert any("shard-" in request.path for request in deletes)
    assert list(Storage(access["storage_options"]).open_directory(url).list_file_sizes()) == [
        "unfinished-0001-closed"
    ]
    write_samples(url, samples, **sizes, **access)
    for request in deletes:
        request.send()
    assert len(list(ShardDataset(url, **access))) == 9


@on_moto
def test_only_one_of_two_identical_concurrent_appends_succeeds(proxied, tmp_path):
    url, access, proxy = proxied
    write_samples(url, [{"src": [1]}], eos_id=0, **access)
    barrier = threading.Barrier(2)
    lock = threading.Lock()

    def synchronize_commits(request):
        if request.method == "PUT" and "manifest-after" in request.path:
            barrier.wait(60)
        with lock:
            return request.send()

    proxy.answer = synchronize_commits
    directories = [tmp_path / "a", tmp_path / "b"]
    arguments = url, access["storage_options"], "append", 5, False
    processes = []
    for directory in directories:
        directory.mkdir()
        processes.append(start_forked(rival_write.write, *arguments, directory))
    for process in processes:
        assert wait_for_exit(process) == 0
    assert sum((directory / "success").exists() for directory in directories) == 1
    assert ShardDataset(url, **access).num_samples == 3


@on_moto
@pytest.mark.parametrize("trigger_path", ["manifest-after", "manifest-0002", "index-"])
def test_a_dataset_opens_during_an_append(proxied, store, trigger_path):
    url, access, proxy = proxied
    write_samples(url, [{"src": [0]}], **store[1])
    first_manifest = Storage(store[1]["storage_options"]).open_directory(url).read("manifest.json")
    write_samples(url, [{"src": [1]}], mode="append", **store[1])
    store[2].pipe_file(f"{url}/manifest.json", first_manifest)

    def append_first(request):
        if trigger_path in request.path:
            proxy.answer = Request.send
            write_samples(url, [{"src": [2]}], mode="append", **store[1])
        return request.send()

    proxy.answer = append_first
    assert read_samples(url, **access) == [{"src": [0]}, {"src": [1]}, {"src": [2]}]


@on_moto
def test_a_reader_needs_no_listing(proxied):
    url, access, proxy = proxied
    for _ in range(2):
        write_samples(url, make_pairs(5), mode="append", **access)

    def forbid_missing_keys(request):
        assert "list-type" not in request.path
        response = request.send()
        if response[0] == 404:
            return make_s3_error(403, "AccessDenied")
        return response

    proxy.answer = forbid_missing_keys
    assert read_samples(url, **access) == make_pairs(5) * 2


@on_moto
@pytest.mark.parametrize("behaviour", ["rejects", "ignores"])
def test_store_without_create_only_writes_raises_with_the_reason(proxied, behaviour):
    url, access, proxy = proxied

    def drop_precondition(request):
        if request.headers.pop("If-None-Match", None) and behaviour == "rejects":
            return make_s3_error(501, "NotImplemented")
        return request.send()

    proxy.answer = drop_precondition
    with pytest.raises(StorageError, match=r"If-None-Match.*Write to a local directory"):
        Writer(url, **access)
    assert not Storage(access["storage_options"]).open_directory(url).list_file_sizes()


@on_moto
def test_single_403_is_not_treated_as_a_missing_file(proxied):
    url, access, proxy = proxied
    denied_paths = set()

    def deny_once(request):
        if (
            request.method == "GET"
            and "-writer-" in request.path
            and request.path not in denied_paths
        ):
            denied_paths.add(request.path)
            return make_s3_error(403, "AccessDenied")
        return request.send()

    proxy.answer = deny_once
    assert read_samples(write_samples(url, make_pairs(5), **access), **access) == make_pairs(5)
    assert denied_paths


@on_moto
def test_commit_without_response_is_reported_as_possibly_published(proxied):
    url, access, proxy = proxied
    write_samples(url, [{"src": [1]}], **access)

    def drop_commit_response(request):
        response = request.send()
        return RESET if request.method == "PUT" and "-after-" in request.path else response

    proxy.answer = drop_commit_response
    with pytest.raises(StorageError, match="may have been published"):
        write_samples(url, [{"src": [2]}], mode="append", retries=Retries(attempts=2), **access)
    assert len(read_samples(url, **access)) == 2
