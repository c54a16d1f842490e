"""Guarantee 8: corrupt data raises an error, and is never delivered."""

import json
import shutil

import numpy as np
import pytest
from torch.utils.data import DataLoader

from shardstream import DamagedDataError, ShardDataset
from tests.processes import run_cli
from tests.support import make_pairs, unpad_batch, write_samples


def flip_bit(file, rng):
    data = bytearray(file.read_bytes())
    offset = rng.choice([rng.integers(len(data)), len(data) - rng.integers(1, 200)])
    data[offset] ^= 1 << rng.integers(8)
    file.write_bytes(data)


def truncate_file(file, rng):
    data = file.read_bytes()
    file.write_bytes(data[: rng.choice([0, rng.integers(len(data)), len(data) - 1])])


def truncate_between_frames(file, rng):
    data = file.read_bytes()
    file.write_bytes(data[: data.rindex(b"\x28\xb5\x2f\xfd", 0, rng.integers(4, len(data)))])


def delete_file(file, rng):
    file.unlink()


def replace_with_other_shard(file, rng):
    shutil.copy(rng.choice(sorted(set(file.parent.glob("*.tar.zst")) - {file})), file)


# The corruptions with few seeds have few outcomes: they draw only a shard or a frame.
SEED_COUNTS = {
    flip_bit: 60,
    truncate_file: 30,
    truncate_between_frames: 20,
    delete_file: 10,
    replace_with_other_shard: 10,
}


@pytest.mark.parametrize(
    ("corrupt", "seed"),
    [(corrupt, seed) for corrupt, count in SEED_COUNTS.items() for seed in range(count)],
)
def test_corrupt_shard_raises_with_its_name_and_yields_no_wrong_row(
    corpus, pairs, tmp_path, corrupt, seed
):
    rng = np.random.default_rng(seed)
    copy = shutil.copytree(corpus, tmp_path / "copy")
    shard = rng.choice(sorted(copy.glob("*.tar.zst")))
    corrupt(shard, rng)
    delivered = []
    with pytest.raises(DamagedDataError, match=shard.name):
        delivered.extend(ShardDataset(copy, max_tokens=200, window_bytes=5000, seed=seed))
    assert all(
        unpad_batch(batch) == [pairs[index] for index in batch.indices] for batch in delivered
    )


@pytest.mark.parametrize("corrupt", [flip_bit, truncate_file, delete_file])
def test_corrupt_index_raises_with_its_name(corpus, tmp_path, corrupt):
    copy = shutil.copytree(corpus, tmp_path / "copy")
    corrupt(copy / "index-0001.mp", np.random.default_rng(1))
    with pytest.raises(DamagedDataError, match="index-0001"):
        ShardDataset(copy)


def test_shard_from_another_dataset_raises_through_a_worker(tmp_path):
    directory, other_directory = (
        write_samples(tmp_path / str(seed), make_pairs(9, seed)) for seed in (1, 2)
    )
    shutil.copy(next(other_directory.glob("*.tar.zst")), directory)
    with pytest.raises(DamagedDataError, match="shard-0001-000000"):
        list(DataLoader(ShardDataset(directory, batch_size=2), None, num_workers=1))


def test_verify_reports_exactly_the_corrupt_shards(corpus, tmp_path):
    assert "none damaged" in run_cli("verify", corpus).stdout
    copy = shutil.copytree(corpus, tmp_path / "copy")
    shards = sorted(copy.glob("*.tar.zst"))[1:5]
    for corrupt, shard in zip(
        (flip_bit, truncate_file, replace_with_other_shard, delete_file), shards, strict=True
    ):
        corrupt(shard, np.random.default_rng(0))
    result = run_cli("verify", copy, "--json", check=False)
    assert result.returncode == 1
    assert list(json.loads(result.stdout)["damaged"]) == [shard.name for shard in shards]
