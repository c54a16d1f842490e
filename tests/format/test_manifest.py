import json
import math

import pytest

from shardstream import DamagedDataError, Writer
from shardstream.format.manifest import Manifest


@pytest.fixture(scope="module")
def manifest_bytes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dataset")
    provenance = {"score": math.nan, "caf\udce9": "caf\udce9.txt", "large": 10**30}
    with Writer(directory, provenance=provenance) as writer:
        writer.write({"src": [5, 6], "tgt": [7]})
    return (directory / "manifest.json").read_bytes()


def unpack_changed(manifest_bytes, change):
    data = json.loads(manifest_bytes)
    change(data)
    return Manifest.unpack(json.dumps(data).encode(), "manifest.json")


def test_round_trip_keeps_nan_surrogates_and_large_integers(manifest_bytes):
    assert b"NaN" in manifest_bytes
    assert Manifest.unpack(manifest_bytes, "manifest.json").pack() == manifest_bytes


def test_unknown_top_level_key_is_ignored(manifest_bytes):
    manifest = unpack_changed(manifest_bytes, lambda data: data.update(extra=1))
    assert manifest.pack() == manifest_bytes


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda data: data.pop("shards"), "missing required field `shards`"),
        (lambda data: data["shards"][0].update(extra=1), r"unknown field `extra`.*shards\[0\]"),
        (lambda data: data["shards"][0].update(blocks="1"), r"got `str`.*shards\[0\].blocks"),
        (lambda data: data["shards"][0].update(blocks=3), r"blocks must be .*got 3.*shards\[0\]"),
        (lambda data: data["tokens"].pop("tgt"), "token count of 'tgt'"),
    ],
)
def test_error_names_the_invalid_key(manifest_bytes, change, expected):
    with pytest.raises(DamagedDataError, match=rf"manifest\.json is damaged: .*{expected}"):
        unpack_changed(manifest_bytes, change)
