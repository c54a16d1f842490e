"""Added fields in object stores, on the Hub and on web servers."""

import random
import shutil
import signal
from contextlib import ExitStack
from functools import partial

import pytest

from shardstream import (
    Cache,
    OptionError,
    ShardDataset,
    ShardstreamError,
    Source,
    Writer,
    add_fields,
    compute_fields,
    drop_fields,
)
from tests.hub import REPO, run_hub
from tests.processes import start_forked, wait_for_exit
from tests.programs import rival_fields
from tests.proxy import get_endpoint, run_proxy, with_proxy_endpoint
from tests.servers import serve
from tests.storage.test_delayed_requests import ROUNDS, FaultyNetwork, on_moto, on_s3
from tests.support import read_samples, write_samples

SIZES = {"block_samples": 4, "shard_bytes": 700}


@on_s3
def test_rival_and_killed_calls_lose_nothing(store, pairs, tmp_path):
    url, access, _ = store
    options = access["storage_options"]
    write_samples(url, pairs[:12], **access)
    rng = random.Random(0)
    network = FaultyNetwork(random.Random(0))
    # By field: whether it must exist. A field whose last call was killed may exist or not.
    expectations = {}
    exit_codes = set()

    def check_dataset():
        # Reading verifies every byte of the shards and of the fields.
        samples = read_samples(url, **access)
        names = samples[0].keys() - {"src", "tgt"}
        assert [{"src": row["src"], "tgt": row["tgt"]} for row in samples] == pairs[:12]
        for name in names:
            assert [row[name] for row in samples] == rival_fields.make_values(name, 12)
        assert {name: name in names for name in expectations} == expectations

    with ExitStack() as stack:
        proxies = [stack.enter_context(run_proxy(get_endpoint(options))) for _ in range(2)]
        for round_index in range(max(ROUNDS - 2, 3)):
            running = []
            for index, proxy in enumerate(proxies):
                action = "add"
                name = f"field-{round_index}-{index}"
                directory = tmp_path / name
                directory.mkdir()
                if round_index % 3 == 2 and not index and any(expectations.values()):
                    action = "drop"
                    name = max(expectations, key=expectations.get)
                    del expectations[name]
                call = {"remaining_requests": 999}
                if index and round_index % 2:
                    call["remaining_requests"] = rng.randrange(10, 18)
                proxy.answer = partial(network.handle_request, call)
                arguments = url, with_proxy_endpoint(options, proxy), action, name, 12, directory
                call["process"] = start_forked(rival_fields.change_fields, *arguments)
                running.append((call["process"], action, name, directory))
            for process, action, name, directory in running:
                exit_code = wait_for_exit(process)
                exit_codes.add(exit_code)
                is_success = (directory / "success").exists()
                if exit_code == 0:
                    expectations[name] = is_success == (action == "add")
            network.release(rng.randrange(4))
            check_dataset()
    network.release(len(network.delayed_requests))
    check_dataset()
    assert exit_codes == {0, -signal.SIGKILL}
    assert list(tmp_path.glob("*/success"))


@on_moto
def test_an_append_and_an_added_field_never_replace_each_other(store, pairs, tmp_path):
    url, access, _ = store
    write_samples(url, pairs[:3], **access)
    with pytest.raises(ShardstreamError, match="Another writer"):  # noqa: PT012, SIM117
        with Writer(url, mode="append", **access) as writer:
            writer.write(pairs[3])
            arguments = url, access["storage_options"], "add", "note", 3, tmp_path
            assert wait_for_exit(start_forked(rival_fields.change_fields, *arguments)) == 0
    assert [row["note"] for row in read_samples(url, **access)] == ["note 0", "note 1", "note 2"]


@on_moto
def test_an_unread_or_cached_field_costs_no_request(proxied, pairs, tmp_path):
    def count_field_requests(source, **options):
        proxy.requests.clear()
        list(ShardDataset(source, batch_size=9, **options, **access))
        return sum("/field-" in request.path for request in proxy.requests)

    url, access, proxy = proxied
    write_samples(url, pairs[:12], **access)
    dataset = ShardDataset(url, batch_size=5, **access)
    compute_fields(dataset, lambda batch: {"score": batch.indices, "new": batch["labels"]})
    assert [row["score"] for row in read_samples(url, **access)] == list(range(12))
    assert count_field_requests(url) == 0
    distilled = Source(url, where="score > 1", fields={"tgt": "new"})
    assert count_field_requests(distilled, cache=tmp_path) > 0
    assert count_field_requests(distilled, cache=tmp_path) == 0


def test_fields_are_added_computed_and_dropped_on_the_hub(pairs, tmp_path):
    url = f"hf://{REPO}/train"
    with run_hub() as (hub, _):
        access = {"storage_options": hub.options}
        write_samples(url, pairs[:12], **SIZES, **access)
        dataset = ShardDataset(url, batch_size=5, cache=tmp_path / "cache", **access)
        commit_count = len(hub.commits)
        add_fields(url, {"score": range(12), "other": [0.5] * 12}, **access)
        with pytest.raises(OptionError, match="checkpoint_directory"):
            compute_fields(dataset, dict)
        compute_fields(
            dataset, lambda batch: {"new": batch["labels"]}, checkpoint_directory=tmp_path / "saved"
        )
        drop_fields(url, "other", **access)
        assert len(hub.commits) == commit_count + 3
        expected = [{**pair, "score": i, "new": pair["tgt"]} for i, pair in enumerate(pairs[:12])]
        assert read_samples(url, cache=tmp_path / "cache", **access) == expected


@pytest.mark.parametrize("ranges", [True, False])
def test_a_copy_on_a_web_server_has_the_added_fields(pairs, tmp_path, ranges):
    path = write_samples(tmp_path / "data", pairs[:12], **SIZES)
    add_fields(path, {"score": range(12), "note": list("abcdefghijkl")})
    with serve(shutil.copytree(path, tmp_path / "copy"), ranges=ranges) as (url, _):
        assert read_samples(url, cache=Cache(tmp_path / "cache")) == read_samples(path)
