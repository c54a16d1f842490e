"""The same tests on each real server. Two of them run only where a variable names their program."""

import json

import fsspec.config
import pyarrow as pa
import pytest
from torch.utils.data import DataLoader

from shardstream import (
    Corpus,
    DamagedDataError,
    DatasetExistsError,
    DatasetNotFoundError,
    ShardDataset,
    ShardstreamError,
    StorageError,
    Writer,
)
from shardstream.storage.opening import Storage
from shardstream.write import directory_commit
from tests import servers
from tests.processes import run_cli
from tests.support import (
    assert_each_once,
    list_indices,
    read_corpus_rows,
    read_file_bytes,
    read_samples,
    write_samples,
)

SIZES = {"block_samples": 16, "shard_bytes": 6000}


def read_objects(fs, url):
    fs.invalidate_cache()
    return {path.rpartition("/")[2]: fs.cat_file(path) for path in fs.find(url)}


def test_a_url_gets_the_same_bytes_and_gives_the_same_batches(store, corpus, pairs):
    url, access, fs = store
    with pytest.raises(DatasetNotFoundError):
        ShardDataset(url, **access)
    write_samples(url, pairs, **SIZES, **access)
    assert read_objects(fs, url) == read_file_bytes(corpus)
    options = {"max_tokens": 200, "window_bytes": 20_000}
    dataset = ShardDataset(url, **options, **access)
    assert list_indices(dataset) == list_indices(ShardDataset(corpus, **options))
    forked_loader = DataLoader(
        dataset, None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert_each_once(forked_loader, 503)


def test_append_keeps_open_readers_and_overwrite_keeps_user_files(store, pairs):
    url, access, fs = store
    write_samples(url, pairs[:20], **access)
    reader = ShardDataset(url, batch_size=4, **access)
    first = next(iter(reader))
    with pytest.raises(DatasetExistsError):
        Writer(url, **access)
    write_samples(url, pairs[20:30], mode="append", **access)
    assert_each_once(reader, 20)
    resumed = ShardDataset(url, batch_size=4, **access)
    resumed.load_state_dict(first.state)
    assert_each_once([first, *resumed], 20)
    assert read_samples(url, **access) == pairs[:30]
    fs.pipe_file(f"{url}/notes", b"user data")
    write_samples(url, pairs[:3], mode="overwrite", **access)
    assert read_samples(url, **access) == pairs[:3]
    new_files = {"manifest.json", "index-0003.mp", "shard-0003-000000.tar.zst"}
    assert {name for name in read_objects(fs, url) if not name.startswith("manifest-")} == {
        *new_files,
        "notes",
    }


def test_of_two_writers_on_two_machines_one_fails(store, monkeypatch):
    url, access, _ = store
    monkeypatch.setattr(directory_commit, "is_running", lambda marker: None)
    first, second = (Writer(url, mode="append", **access) for _ in range(2))
    for index, writer in enumerate((first, second)):
        writer.write_table(pa.table({"src": [[index]]}))
    second.close()
    with pytest.raises(ShardstreamError, match="Another writer"):
        first.close()
    assert read_samples(url, **access) == [{"src": [1]}]


def test_writes_are_create_only(store):
    url, access, _ = store
    if url.startswith("gs:"):
        pytest.skip("gcp-storage-emulator ignores the precondition")
    directory = Storage(access["storage_options"]).open_directory(url)
    assert [directory.create("a", data) for data in (b"1", b"2")] == [True, False]
    assert directory.read("a") == b"1"


@pytest.fixture
def credentials_environment(store, monkeypatch):
    """The store's FSSPEC_ variable. This process applies it too, as fsspec's import would."""
    url, access, _ = store
    protocol = url[:2]
    environment = {f"FSSPEC_{protocol.upper()}": json.dumps(access["storage_options"])}
    monkeypatch.setitem(fsspec.config.conf, protocol, {})
    fsspec.config.set_conf_env(fsspec.config.conf, environment)
    return environment


def test_verify_reports_missing_shard_with_credentials_from_the_environment(
    store, pairs, credentials_environment
):
    url, access, fs = store
    write_samples(url, pairs[:200], **SIZES, **access)
    assert "none damaged" in run_cli("verify", url).stdout
    fs.rm_file(f"{url}/shard-0001-000001.tar.zst")
    result = run_cli("verify", url, env=credentials_environment, check=False)
    assert result.returncode == 1
    assert "shard-0001-000001.tar.zst is missing" in result.stdout
    with pytest.raises(DamagedDataError, match="shard-0001-000001"):
        list(ShardDataset(url, **access))


def test_a_corpus_is_read_from_a_url(store):
    url, access, fs = store
    fs.pipe_file(f"{url}/a.ids", b"1 2\n3\n" * 20_000)
    assert (
        read_corpus_rows(Corpus.parallel(f"{url}/*.ids", ids=True, **access))
        == [([1, 2],), ([3],)] * 20_000
    )


def test_wrong_credentials_fail_immediately_and_are_redacted(tmp_path):
    with servers.serve(tmp_path, status=403) as (url, requests):
        access = {"key": servers.KEY, "secret": servers.SECRET, "endpoint_url": url}
        with pytest.raises(StorageError) as error_info:
            ShardDataset("s3://bucket/data", storage_options=access)
    assert "s3://bucket/data/manifest.json" in str(error_info.value)
    assert servers.SECRET not in str(error_info.value)
    assert len(requests) <= 3  # s3fs asks for the size, the listing and the object


def test_gcs_is_read_with_the_class_that_survives_a_fork(start_server):
    import gcsfs

    url, options = start_server("gcs_emulator")
    fs, _ = Storage(options).open_remote(url).locate("", 5)
    assert type(fs) is gcsfs.core.GCSFileSystem is not gcsfs.GCSFileSystem


@pytest.mark.usefixtures("credentials_environment")
def test_export_writes_to_a_url(store, corpus):
    url, _, fs = store
    run_cli("export", corpus, f"{url}/a.jsonl")
    assert read_objects(fs, url)["a.jsonl"].count(b"\n") == 503
