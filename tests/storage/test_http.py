import re
import sys
from pathlib import Path

import aiohttp
import pytest
from huggingface_hub import hf_hub_download
from torch.utils.data import DataLoader

from shardstream import Corpus, DatasetNotFoundError, Retries, ShardDataset, StorageError
from shardstream.storage.opening import Storage
from tests.processes import run_process
from tests.proxy import run_proxy
from tests.servers import FAULTS, KEY, SECRET, serve
from tests.support import (
    assert_each_once,
    list_indices,
    make_pairs,
    read_samples,
    unpad_batch,
    write_samples,
)


def test_http_range_reads_yield_the_local_batches_also_in_forked_workers(corpus):
    options = {"max_tokens": 200, "window_bytes": 9000}
    with serve(corpus) as (url, requests):
        dataset = ShardDataset(f"{url}/?signature=abc", **options)
        assert list_indices(dataset) == list_indices(ShardDataset(corpus, **options))
        loader = DataLoader(
            dataset, None, num_workers=2, multiprocessing_context="fork", timeout=60
        )
        assert_each_once(loader, 503)
    assert all(byte_range for path, byte_range, _ in requests if "shard" in path)
    assert all(path.endswith("?signature=abc") for path, _, _ in requests)


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_through_a_faulty_server_an_epoch_equals_the_local_one(tmp_path, scheme):
    local = write_samples(
        tmp_path / "bucket", make_pairs(4000), block_samples=9, shard_bytes=90_000
    )
    options = {"max_tokens": 300, "window_bytes": 100_000}
    with serve(tmp_path, faults=FAULTS) as (url, requests):
        s3_options = {"key": KEY, "secret": SECRET, "endpoint_url": url} if scheme == "s3" else None
        source = "s3://bucket" if s3_options else f"{url}/bucket"
        retries = Retries(timeout_seconds=0.5, pause_seconds=0.01)
        batches = list(ShardDataset(source, retries=retries, storage_options=s3_options, **options))
    assert {fault for _, _, fault in requests} == {None, *FAULTS}
    expected = list(ShardDataset(local, **options))
    assert list_indices(batches) == list_indices(expected)
    assert list(map(unpad_batch, batches)) == list(map(unpad_batch, expected))


@pytest.mark.parametrize(
    ("server_options", "attempt_count"),
    [
        ({"status": 403}, 1),
        ({"status": 404}, 1),
        ({"status": 500}, 3),
        ({"faults": ["stall"], "fault_rate": 1}, 3),
    ],
)
def test_retries_are_bounded_and_skip_permanent_errors(corpus, server_options, attempt_count):
    with (
        serve(corpus, **server_options) as (url, requests),
        pytest.raises(StorageError, match="manifest"),
    ):
        ShardDataset(url, retries=Retries(3, timeout_seconds=0.3, pause_seconds=0))
    assert len(requests) == attempt_count


def test_input_is_fetched_once(tmp_path):
    (tmp_path / "bucket").mkdir()
    size = (tmp_path / "bucket/a").write_text(("word " * 99 + "\n") * 60_000)
    with serve(tmp_path) as (url, requests):
        s3_options = {"key": KEY, "secret": SECRET, "endpoint_url": url}
        assert sum(map(len, Corpus.parallel("s3://bucket/a", storage_options=s3_options))) == 60_000
    spans = [
        map(int, re.findall(r"\d+", byte_range)) for _, byte_range, _ in requests if byte_range
    ]
    assert sum(last + 1 - first for first, last in spans) == size


def test_adjacent_blocks_are_fetched_in_one_request(corpus):
    with serve(corpus) as (url, requests):
        assert_each_once(ShardDataset(url), 503)
    shard_requests = [path for path, _, _ in requests if "shard-" in path]
    assert len(shard_requests) == len(list(corpus.glob("shard-*")))


OPEN_WITHOUT_PACKAGES = """
import sys
sys.modules.update(dict.fromkeys(["s3fs", "gcsfs", "adlfs", "aiohttp"]))
from shardstream import StorageError
from shardstream.storage.opening import Storage
for url in sys.argv[1:]:
    try:
        Storage().open_directory(url).read("manifest.json")
    except StorageError as error:
        print(error)
"""


def test_a_missing_package_names_its_install_command():
    urls = [f"{scheme}://127.0.0.1/x" for scheme in ("s3", "gs", "az", "http")]
    output = run_process(sys.executable, "-c", OPEN_WITHOUT_PACKAGES, *urls).stdout
    assert re.findall(r"pip install (\w+)", output) == ["s3fs", "gcsfs", "adlfs", "aiohttp"]


def test_basic_auth_in_client_kwargs_is_sent(corpus):
    options = {"client_kwargs": {"auth": aiohttp.BasicAuth("dummy", "dummy")}}
    with serve(corpus) as (url, _), run_proxy(url) as proxy:
        assert_each_once(ShardDataset(proxy.url, storage_options=options), 503)
    assert {request.headers.get("Authorization") for request in proxy.requests} == {
        "Basic ZHVtbXk6ZHVtbXk="
    }


def test_an_error_names_the_object_and_no_secret(corpus):
    with serve(corpus, status=403) as (url, _), pytest.raises(StorageError) as error_info:
        ShardDataset(url.replace("//", "//user:secret@") + "/data?signature=secret")
    assert re.search(r"/data/manifest\.json.*403", str(error_info.value))
    assert "secret" not in str(error_info.value)


def test_dataset_round_trips_through_any_fsspec_file_system(pairs, tmp_path):
    assert read_samples(write_samples(f"memory://{tmp_path}", pairs)) == pairs


@pytest.mark.parametrize("name", ["a b", "x[1]*", "näme?#%20"])
def test_a_path_is_taken_literally(pairs, tmp_path, name):
    write_samples(tmp_path / name, pairs[:9])
    assert read_samples(f"file://{tmp_path / name}") == pairs[:9]


def test_missing_dataset_raises_with_its_path(tmp_path):
    with pytest.raises(DatasetNotFoundError, match="nowhere"):
        ShardDataset(tmp_path / "nowhere")


def test_the_hub_serves_ranges_of_a_file():
    content = Path(hf_hub_download("google-t5/t5-small", "tokenizer.json")).read_bytes()
    directory = Storage().open_directory("hf://google-t5/t5-small")
    assert directory.read_checked("tokenizer.json", 10, 30, bytes) == content[10:30]
