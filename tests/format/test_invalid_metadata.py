"""Invalid stored metadata leads to a `ShardstreamError` or to correct data, and nothing else."""

import json
import random
import shutil
import sys

import msgpack
import numpy as np
import pytest

from shardstream import ShardDataset, ShardstreamError
from shardstream.format.block import pack_block, unpack_block
from shardstream.format.manifest import Index
from shardstream.format.wire import compute_hex_hash, wrap_parse_errors
from shardstream.storage.opening import Storage
from shardstream.storage.shards import Snapshot
from tests.processes import ROOT, run_process
from tests.support import unpad_batch

EDGE_VALUES = [None, -1, 0, 1, 2**62, 10**30, 1.5, "", "../x", "/etc/passwd", [], {}, [1], True]


def mutate_value(value, rng):
    """Return a copy of `value` with one part replaced or removed."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(EDGE_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy = value.copy()
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutate_value(value[key], rng)
    return copy


def try_read(path, pairs):
    """Return False if reading raises a `ShardstreamError`. Otherwise assert that it is right."""
    try:
        batches = list(ShardDataset(path, max_tokens=999))
    except ShardstreamError:
        return False
    rows = {}
    for batch in batches:
        rows.update(zip(batch.indices, unpad_batch(batch), strict=True))
    assert rows == dict(enumerate(pairs))
    return True


def write_index(directory, manifest, data):
    """Store `data` as the index, and a copy of `manifest` that has its size and hash."""
    (directory / manifest["index"]["file"]).write_bytes(data)
    entry = {**manifest["index"], "bytes": len(data), "hash": compute_hex_hash(data)}
    (directory / "manifest.json").write_text(json.dumps({**manifest, "index": entry}))


def test_mutated_manifests_and_indexes_raise_or_yield_correct_data(corpus, pairs, tmp_path):
    copy = shutil.copytree(corpus, tmp_path / "copy")
    rng = random.Random(0)
    manifest = json.loads((corpus / "manifest.json").read_text())
    outcomes = []
    for _ in range(400):
        (copy / "manifest.json").write_text(json.dumps(mutate_value(manifest, rng)))
        outcomes.append(try_read(copy, pairs))
    index = Snapshot(Storage().open_directory(corpus)).index
    for _ in range(200):
        blocks = index.blocks.copy()
        data = bytearray(index.pack())
        blocks[rng.choice(blocks.dtype.names)][rng.randrange(len(blocks))] = rng.choice(
            [0, 7, 2**40]
        )
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        write_index(
            copy, manifest, rng.choice([data, Index(index.schema, blocks, index.histograms).pack()])
        )
        outcomes.append(try_read(copy, pairs))
    assert 0 < sum(outcomes) < len(outcomes) / 2


def test_block_round_trips_and_mutations_raise_or_keep_the_sample_count():
    snapshot = Snapshot(Storage().open_directory(ROOT / "tests/golden/v1/encoded"))
    rng = random.Random(0)
    [block] = snapshot.read_blocks(np.array([1]))
    data = pack_block(block, snapshot.schema)
    error_count = 0
    assert pack_block(unpack_block(data, snapshot.schema, 6), snapshot.schema) == data
    for _ in range(1000):
        mutated = mutate_value(msgpack.unpackb(data), rng)
        try:
            with wrap_parse_errors("a block"):
                unpacked = unpack_block(msgpack.packb(mutated, default=str), snapshot.schema, 6)
            assert {len(column) for column in unpacked.values()} == {6}
        except ShardstreamError:
            error_count += 1
    assert error_count > 900


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize(
    "invalid_value", ["shard size", "samples", "block size", "frame size", "path"]
)
def test_huge_declared_sizes_raise_within_a_memory_limit(corpus, tmp_path, invalid_value):
    copy = shutil.copytree(corpus, tmp_path / "copy")
    manifest = json.loads((corpus / "manifest.json").read_text())
    index = Snapshot(Storage().open_directory(corpus)).index
    data = index.pack()
    shard = manifest["shards"][0]
    if invalid_value == "block size":
        index.blocks["raw_bytes"][0] = 2**39
        data = index.pack()
    elif invalid_value == "frame size":
        header = b"\x28\xb5\x2f\xfd\xe0" + (2**39).to_bytes(8, "little") + b"\x01\0\0"
        data = msgpack.packb({**msgpack.unpackb(data), "blocks": header})
    else:
        overrides = {"shard size": {"bytes": 2**39}, "samples": {"samples": 2**39, "blocks": 2**30}}
        shard.update(overrides.get(invalid_value, {"file": "../outside"}))
        manifest["samples"] = sum(entry["samples"] for entry in manifest["shards"])
    write_index(copy, manifest, data)
    command = f"ulimit -v 1000000; exec {sys.executable} -m shardstream verify {copy}"
    result = run_process("sh", "-c", command, check=False, timeout=60)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "is damaged" in result.stderr
    assert "MemoryError" not in result.stderr
