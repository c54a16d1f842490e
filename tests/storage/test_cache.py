import multiprocessing
import os
from collections import Counter

import pytest
from torch.utils.data import DataLoader

from shardstream import Cache, ShardDataset, StorageError
from shardstream.format.wire import compute_hash
from tests.servers import serve
from tests.support import assert_each_once, list_indices

OPTIONS = {"max_tokens": 200, "window_bytes": 9000}


def get_data_requests(requests):
    return [path for path, _, _ in requests if "manifest" not in path]


def list_entries(directory):
    return [file for file in directory.iterdir() if not file.name.startswith("shardstream")]


def test_second_epoch_makes_no_data_request_and_corrupt_entry_is_refetched(corpus, tmp_path):
    expected = list_indices(ShardDataset(corpus, **OPTIONS))
    with serve(corpus) as (url, requests):
        dataset = ShardDataset(url, cache=tmp_path, **OPTIONS)
        assert_each_once(DataLoader(dataset, None, num_workers=2), 503)
        requests.clear()
        dataset.set_epoch(1)
        assert_each_once(dataset, 503)
        assert not requests
        assert list_indices(ShardDataset(f"{url}/.", cache=tmp_path, **OPTIONS)) == expected
        assert not get_data_requests(requests)
        list_entries(tmp_path)[0].write_bytes(b"damaged")
        for _ in range(2):
            assert list_indices(ShardDataset(url, cache=tmp_path, **OPTIONS)) == expected
            assert len(get_data_requests(requests)) == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no device that is always full")
def test_a_full_or_unusable_disk_costs_only_fetches(corpus, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with serve(corpus) as (url, _):
        assert_each_once(ShardDataset(url, cache=tmp_path / "file", **OPTIONS), 503)
        write_bytes = type(tmp_path).write_bytes
        full_device = type(tmp_path)("/dev/full")
        monkeypatch.setattr(
            type(tmp_path), "write_bytes", lambda _, data: write_bytes(full_device, data)
        )
        assert_each_once(ShardDataset(url, cache=tmp_path / "cache", **OPTIONS), 503)


def fill_cache(cache):
    for _ in range(100):
        cache.put((compute_hash(data), data) for data in (os.urandom(900), os.urandom(300)))


def test_concurrent_processes_respect_max_bytes_and_evict_least_recently_used(tmp_path):
    (tmp_path / "shardstream notes").write_text("user data")
    cache = Cache(tmp_path, max_bytes=10_000)
    # A spawned process would spend seconds on importing torch with this module.
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.map_async(fill_cache, [cache] * 3).get(100)
    assert 7000 < sum(file.stat().st_size for file in list_entries(tmp_path)) <= 10_000
    hot_data = b"used" * 200
    cache.put([(compute_hash(hot_data), hot_data)])
    for _ in range(30):
        for file in list_entries(tmp_path):
            os.utime(file, (0, file.stat().st_mtime - 1))
        assert cache.get(compute_hash(hot_data), 800) == hot_data
        data = os.urandom(900)
        cache.put([(compute_hash(data), data)])
    assert (tmp_path / "shardstream notes").exists()


def test_server_without_ranges_requires_cache_and_sends_each_shard_once(corpus, tmp_path):
    with serve(corpus, ranges=False) as (url, requests):
        for cache in (None, Cache(tmp_path / "small", 1000)):
            with pytest.raises(StorageError, match=r"ignores range.*cache="):
                list(ShardDataset(url, cache=cache))
        assert not [path for path in get_data_requests(requests) if "shard-" in path]
        requests.clear()
        dataset = ShardDataset(url, cache=tmp_path / "large", **OPTIONS)
        assert_each_once(DataLoader(dataset, None, num_workers=2), 503)
        dataset.set_epoch(0)
        assert list_indices(dataset) == list_indices(ShardDataset(corpus, **OPTIONS))
    assert set(Counter(get_data_requests(requests)).values()) == {1}
