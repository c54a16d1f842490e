"""Datasets on the Hugging Face Hub, through its own client."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import close_session, constants, get_session
from torch.utils.data import DataLoader

from shardstream import (
    Cache,
    Corpus,
    DatasetExistsError,
    DatasetNotFoundError,
    Retries,
    ShardDataset,
    ShardstreamError,
    StorageError,
    Writer,
)
from shardstream.ingest import line_ranges, splits
from shardstream.storage import hub as hub_storage
from shardstream.storage import shards
from shardstream.text.files import TokenizerFiles
from tests.hub import REPO, run_hub
from tests.proxy import RESET
from tests.support import (
    assert_each_once,
    list_indices,
    read_corpus_rows,
    read_file_bytes,
    read_samples,
    write_corpus,
    write_samples,
)

URL = f"hf://{REPO}/train"
SIZES = {"block_samples": 16, "shard_bytes": 6000}


@pytest.fixture
def hub():
    with run_hub() as (hub, proxy):
        hub.proxy = proxy
        hub.access = {"storage_options": hub.options}
        yield hub


def get_files(hub):
    return {path.removeprefix("train/"): data for path, data in hub.commits[-1].items()}


def test_each_write_is_one_commit_and_a_reader_keeps_its_snapshot(hub, corpus, pairs):
    with pytest.raises(DatasetNotFoundError):
        ShardDataset(URL, **hub.access)
    write_samples(URL, pairs, **SIZES, **hub.access)
    assert get_files(hub) == read_file_bytes(corpus)
    reader = ShardDataset(URL, max_tokens=200, **hub.access)
    with pytest.raises(DatasetExistsError):
        Writer(URL, **hub.access)
    write_samples(URL, pairs[:9], mode="append", **hub.access)
    assert read_samples(URL, **hub.access) == pairs + pairs[:9]
    write_samples(URL, pairs[:3], mode="overwrite", **hub.access)
    assert read_samples(URL, **hub.access) == pairs[:3]
    assert get_files(hub).keys() == {"manifest.json", "index-0003.mp", "shard-0003-000000.tar.zst"}
    assert len(hub.commits) == 1 + 3
    assert_each_once(DataLoader(reader, None, num_workers=2, timeout=60), 503)
    assert read_samples(f"hf://{REPO}@{1:040x}/train", **hub.access) == pairs


def test_commit_tolerates_unrelated_commits_and_fails_after_another_writer(hub):
    first, second = (Writer(URL, mode="append", **hub.access) for _ in range(2))
    for index, writer in enumerate((first, second)):
        writer.write({"src": [index]})
    hub.commits.append({"README.md": b"Mine"})
    first.close()
    with pytest.raises(ShardstreamError, match="Another writer"):
        second.close()
    assert read_samples(URL, **hub.access) == [{"src": [0]}]
    assert get_files(hub)["README.md"] == b"Mine"


def test_commit_with_lost_response_is_applied_once(hub, clock):
    def drop_commit_response(request):
        response = hub(request)
        return RESET if "/commit/" in request.path and response[0] == 200 else response

    hub.proxy.answer = drop_commit_response
    write_samples(URL, [{"src": [1]}], mode="append", **hub.access)
    assert read_samples(URL, **hub.access) == [{"src": [1]}]
    assert len(hub.commits) == 2


def test_workers_upload_shards_directly(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "MIN_SPLIT_BYTES", line_ranges.CHUNK_BYTES)
    (tmp_path / "a").write_text("".join(f"{index} 7\n" for index in range(200_000)))
    corpus = Corpus.parallel(tmp_path / "a", ids=True)
    with ThreadPoolExecutor(2) as threads:
        write_corpus(URL, corpus, executor=threads, processes=2, **hub.access)
    assert get_files(hub) == read_file_bytes(write_corpus(tmp_path / "local", corpus))
    assert len(get_files(hub)) > 5


def test_a_glob_sees_new_files(hub):
    for count in (1, 2):
        hub.commits.append({f"in/{index}.txt": b"line" for index in range(count)})
        assert (
            read_corpus_rows(Corpus.parallel(f"hf://{REPO}/in/*.txt", **hub.access))
            == [("line",)] * count
        )


def test_missing_repository_raises_with_a_remedy(hub):
    with pytest.raises(StorageError, match="Create it first"):
        Writer("hf://datasets/owner/other", **hub.access)


WRITE_ENDPOINTS = ["/tree/", "/preupload/", "/objects/batch", "/large/", "/commit/"]


@pytest.fixture
def without_xet(monkeypatch):
    """Upload shards by Git LFS, which the mock implements."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)


def count_requests(hub, endpoint):
    return sum(endpoint in request.path for request in hub.proxy.requests)


def fail_endpoint(hub, endpoint, response):
    hub.proxy.answer = lambda request: response if endpoint in request.path else hub(request)


@pytest.mark.parametrize("pattern", ["*.zst", "*.json", "index-*", "*-000001.tar.zst"])
def test_a_file_that_gitignore_matches_fails_the_write_and_keeps_the_dataset(hub, pairs, pattern):
    write_samples(URL, pairs[:3], **hub.access)
    hub.commits.append({**hub.commits[-1], ".gitignore": pattern.encode()})
    with pytest.raises(StorageError, match=r"\.gitignore matches train/.*Nothing was committed"):
        write_samples(URL, pairs, mode="overwrite", **SIZES, **hub.access)
    assert len(hub.commits) == 3
    assert read_samples(URL, **hub.access) == pairs[:3]


@pytest.mark.parametrize("endpoint", WRITE_ENDPOINTS)
def test_a_stalled_request_times_out_and_is_retried(hub, without_xet, endpoint):
    has_stalled = threading.Event()
    has_finished = threading.Event()

    def stall_once(request):
        if endpoint not in request.path or has_stalled.is_set():
            return hub(request)
        has_stalled.set()
        has_finished.wait()
        return RESET

    hub.proxy.answer = stall_once
    retries = Retries(timeout_seconds=0.05, pause_seconds=0.01)
    try:
        write_samples(URL, [{"src": [1]}], retries=retries, **hub.access)
    finally:
        has_finished.set()
    assert has_stalled.is_set()
    assert read_samples(URL, **hub.access) == [{"src": [1]}]


@pytest.mark.parametrize("response", [(503, {}, b""), (429, {}, b""), RESET], ids=str)
@pytest.mark.parametrize("endpoint", WRITE_ENDPOINTS)
def test_client_makes_one_request_for_each_attempt(hub, without_xet, clock, endpoint, response):
    fail_endpoint(hub, endpoint, response)
    with pytest.raises(StorageError):
        write_samples(URL, [{"src": [1]}], retries=Retries(attempts=3), **hub.access)
    assert count_requests(hub, endpoint) == 3


def test_other_users_of_the_client_get_its_usual_behaviour(hub):
    write_samples(URL, [{"src": [1]}], **hub.access)
    hub.proxy.answer = lambda request: (503, {}, b"")
    response = get_session().get(hub.url)
    assert response.status_code == 503
    assert response.request.extensions["timeout"]["read"] is None


@pytest.mark.parametrize(("remaining", "is_exhausted"), [(0, True), (10, False)])
def test_a_429_waits_for_the_reset_only_with_no_quota_left(hub, clock, remaining, is_exhausted):
    write_samples(URL, [{"src": [1]}], **hub.access)

    def reject_once(request):
        hub.proxy.answer = hub
        return 429, {"RateLimit": f'"api";r={remaining};t=280'}, b""

    hub.proxy.answer = reject_once
    assert read_samples(URL, **hub.access) == [{"src": [1]}]
    assert clock == [280] if is_exhausted else 0 < sum(clock) < 1


@pytest.mark.parametrize("endpoint", ["/preupload/", "/commit/"])
def test_401_fails_a_write_immediately(hub, clock, endpoint):
    fail_endpoint(hub, endpoint, (401, {}, b'{"error": "Invalid username or password."}'))
    with pytest.raises(StorageError, match="401") as error_info:
        write_samples(URL, [{"src": [1]}], **hub.access)
    assert count_requests(hub, endpoint) <= 2
    assert "may have been published" not in str(error_info.value)


def test_offline_mode_fails_immediately(hub, clock, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StorageError, match="HF_HUB_OFFLINE"):
        ShardDataset(URL, **hub.access)
    assert not clock


def test_a_huge_etag_timeout_does_not_break_requests(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    hub.commits.append({"in/a.txt": b"line"})
    close_session()  # only a new connection overflows
    assert read_corpus_rows(Corpus.parallel(f"hf://{REPO}/in/*.txt", **hub.access)) == [("line",)]


def test_a_huge_etag_timeout_does_not_break_a_tokenizer_download(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    url_template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    headers = {"ETag": '"1"', "X-Repo-Commit": "0" * 40, "Content-Length": 2}
    hub.proxy.answer = lambda request: (200, headers, b"{}")
    close_session()
    assert TokenizerFiles("owner/name").find("tokenizer.json").read_bytes() == b"{}"


def test_full_directory_raises_before_any_upload(hub):
    hub.commits.append({f"train/{index}.txt": b"" for index in range(9_998)})
    with pytest.raises(StorageError, match=r"10,001 files.*allows 10,000.*shard_bytes"):
        Writer(URL, **hub.access)
    assert count_requests(hub, "/preupload/") == 0


def test_a_write_may_fill_a_directory_and_stops_at_the_first_file_too_many(hub, pairs, monkeypatch):
    write_samples(URL, pairs, **SIZES, **hub.access)
    monkeypatch.setattr(hub_storage, "MAX_DIRECTORY_FILES", len(get_files(hub)))
    write_samples(URL, pairs, mode="overwrite", **SIZES, **hub.access)
    hub.proxy.requests.clear()
    with pytest.raises(StorageError, match="in a directory"):
        write_samples(URL, pairs * 9, mode="overwrite", **SIZES, **hub.access)
    assert count_requests(hub, "/preupload/") <= 1 + len(get_files(hub))
    assert len(hub.commits) == 3


def test_shuffled_reads_fetch_each_range_once(hub, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_READ_AHEAD_BYTES", 4096)
    local = write_samples(tmp_path / "local", pairs, block_samples=4, shard_bytes=20_000)
    hub.commits.append({f"train/{name}": data for name, data in read_file_bytes(local).items()})
    options = {"max_tokens": 200, "window_bytes": 4000}
    expected = list_indices(ShardDataset(local, **options))
    range_count = sum(-(-file.stat().st_size // 4096) for file in local.glob("shard-*"))
    assert range_count < len(pairs) / 4 / 5

    assert list_indices(ShardDataset(URL, **options, **hub.access)) == expected
    assert 0 < count_requests(hub, "shard-") <= range_count

    # A cache that would evict the neighbours gets only the blocks that are needed.
    hub.proxy.requests.clear()
    small_cache = Cache(tmp_path / "cache", max_bytes=5000)
    assert list_indices(ShardDataset(URL, cache=small_cache, **options, **hub.access)) == expected
    assert count_requests(hub, "shard-") > 3 * range_count
