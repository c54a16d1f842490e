"""Power failures, and mounts that lack rename, hard links or locks."""

import errno
import fcntl
import os
import re
import shutil
import stat
from itertools import product
from types import SimpleNamespace

import filelock
import pytest

from shardstream import Cache, DatasetNotFoundError, ShardDataset, StorageError, Writer
from shardstream.format.wire import compute_hash
from shardstream.write import directory_commit
from tests.processes import ROOT
from tests.servers import serve
from tests.support import assert_each_once, make_pairs, read_file_bytes, read_samples, write_samples


class PowerFailureSimulator:
    """Records, after each system call, the disk images that a power failure could leave."""

    def __init__(self, directory, patch):
        self.images = []
        self._directory = directory
        self._open_files = []
        self._synced_inodes = self._list_inodes()
        self._synced_contents = {
            inode: (directory / name).read_bytes() for name, inode in self._synced_inodes.items()
        }
        for name in ("fsync", "link", "replace", "remove"):
            patch.setattr(os, name, self._wrap_call(name, getattr(os, name)))

    def _list_inodes(self):
        # The inode number of an open file is not reused.
        self._open_files += [file.open("rb") for file in self._directory.iterdir()]
        return {file.name: file.stat().st_ino for file in self._directory.iterdir()}

    def _wrap_call(self, name, call):
        def call_and_record(*arguments):
            call(*arguments)
            inodes = self._list_inodes()
            if name == "fsync":
                self._record_sync(os.fstat(arguments[0]), inodes)
            self.images += self._iter_images(inodes)

        return call_and_record

    def _record_sync(self, status, inodes):
        if not stat.S_ISDIR(status.st_mode):
            [name, *_] = (name for name, inode in inodes.items() if inode == status.st_ino)
            self._synced_contents[status.st_ino] = (self._directory / name).read_bytes()
        elif status.st_ino == self._directory.stat().st_ino:
            self._synced_inodes = inodes

    def _iter_images(self, inodes):
        """Deletions, new manifests and other new entries may each have been persisted, or not."""
        for has_deletions, has_manifests, has_others in product((False, True), repeat=3):
            persisted = {}
            for name, inode in self._synced_inodes.items():
                if name in inodes or not has_deletions:
                    persisted[name] = inode
            for name, inode in inodes.items():
                is_manifest = re.match(r"manifest(-after|\.)", name)
                if has_manifests if is_manifest else has_others:
                    persisted[name] = inode
            yield {name: self._synced_contents.get(inode, b"") for name, inode in persisted.items()}

    def close(self):
        """Return the images that a power failure could leave now."""
        final_images = list(self._iter_images(self._list_inodes()))
        for file in self._open_files:
            file.close()
        return final_images


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_write_is_atomic_and_durable_under_power_failure(tmp_path, monkeypatch, mode):
    directory = tmp_path / "data"
    directory.mkdir()
    old_samples = (
        None if mode == "create" else read_samples(write_samples(directory, make_pairs(3)))
    )
    with monkeypatch.context() as patch:
        simulator = PowerFailureSimulator(directory, patch)
        write_samples(directory, make_pairs(4, seed=1), mode=mode, block_samples=2, shard_bytes=1)
    new_samples = read_samples(directory)
    final_images = simulator.close()

    def read_image(image):
        copy = tmp_path / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        copy.mkdir()
        for name, data in image.items():
            (copy / name).write_bytes(data)
        try:
            return read_samples(copy)
        except DatasetNotFoundError:
            return None

    distinct_images = {frozenset(image.items()) for image in simulator.images}
    assert {repr(read_image(dict(image))) for image in distinct_images} == {
        repr(old_samples),
        repr(new_samples),
    }
    assert all(read_image(image) == new_samples for image in final_images)


def raise_enosys(*arguments, **keywords):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.fixture
def bucket_mount(monkeypatch):
    """Simulate Mountpoint for S3: no rename, no links and no locks."""
    for module, name in ((os, "link"), (os, "replace"), (os, "rename"), (fcntl, "flock")):
        monkeypatch.setattr(module, name, raise_enosys)


def test_mount_without_rename_supports_every_write_mode(tmp_path, bucket_mount):
    pairs = make_pairs(9)
    write_samples(tmp_path, pairs[:3])
    assert read_samples(write_samples(tmp_path, pairs[3:6], mode="append")) == pairs[:6]
    assert read_samples(write_samples(tmp_path, pairs[6:], mode="overwrite")) == pairs[6:]
    assert [
        name for name in read_file_bytes(tmp_path) if "manifest" not in name and "0003" not in name
    ] == []


def test_mount_without_links_rejects_a_second_machine(tmp_path, bucket_mount, monkeypatch):
    monkeypatch.setattr(directory_commit, "is_running", lambda marker: None)
    with Writer(tmp_path) as first:
        with pytest.raises(StorageError, match=r"cannot tell which.*delete unfinished-0001-writer"):
            write_samples(tmp_path, [{"src": [2]}])
        first.write({"src": [1]})
    assert read_samples(tmp_path) == [{"src": [1]}]


@pytest.mark.parametrize("is_old_filelock", [False, True])
def test_a_cache_and_a_writer_work_without_flock(corpus, tmp_path, monkeypatch, is_old_filelock):
    def raise_not_implemented(*arguments, **keywords):
        raise NotImplementedError

    monkeypatch.setattr(fcntl, "flock", raise_enosys)
    if is_old_filelock:
        monkeypatch.setattr(filelock.FileLock, "acquire", raise_not_implemented)
    assert read_samples(write_samples(tmp_path / "new", make_pairs(3))) == make_pairs(3)
    with serve(corpus) as (url, requests):
        for _ in range(2):
            requests.clear()
            assert_each_once(ShardDataset(url, cache=tmp_path / "cache"), 503)
    assert not [path for path, _, _ in requests if "shard-" in path]


def test_default_cache_uses_half_of_the_available_space(tmp_path, monkeypatch):
    def count_used_bytes(pattern="*"):
        return sum(file.stat().st_size for file in tmp_path.rglob(pattern) if file.is_file())

    def fill_cache():
        for _ in range(100):
            data = os.urandom(1000)
            Cache(tmp_path / "cache").put([(compute_hash(data), data)])

    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=60_000 - count_used_bytes())
    )
    fill_cache()
    assert 25_000 <= count_used_bytes("*-1000") <= 30_000
    (tmp_path / "checkpoint").write_bytes(bytes(30_000))
    fill_cache()
    assert 10_000 <= count_used_bytes("*-1000") <= 15_000


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_dataset_of_version_1_can_be_written_to(tmp_path, mode):
    directory = shutil.copytree(ROOT / "tests/golden/v1/masked", tmp_path / "data")
    old_samples = read_samples(directory)
    new_samples = [{"input_ids": [4, 5], "loss_mask": [0, 1]}]
    expected = old_samples + new_samples if mode == "append" else new_samples
    assert read_samples(write_samples(directory, new_samples, mode=mode)) == expected
    assert (directory / "shard-0001-000000.tar.zst").exists() == (mode == "append")
    assert not (directory / "index-0001.mp").exists()


def test_write_succeeds_in_directory_with_only_commit_records(tmp_path):
    for _ in range(2):
        write_samples(tmp_path, make_pairs(3), mode="append")
    for file in tmp_path.iterdir():
        if "-after-" not in file.name:
            file.unlink()
    assert read_samples(write_samples(tmp_path, make_pairs(3))) == make_pairs(3)


def test_overwrite_keeps_user_files_with_similar_names(tmp_path):
    user_files = {
        "shard-0001-000000.json",
        "index-0001.json",
        "manifest-0001.json",
        "tokenizer-0001-x.json",
    }
    write_samples(tmp_path, make_pairs(3))
    for name in user_files:
        (tmp_path / name).write_text("user data")
    assert (
        user_files
        <= read_file_bytes(write_samples(tmp_path, make_pairs(3), mode="overwrite")).keys()
    )
