import json
import shutil

import msgpack
import numpy as np
import pytest

from shardstream import DamagedDataError, ShardDataset, VersionError, Vocabulary
from tests.processes import ROOT, run_cli, run_process
from tests.support import read_samples, unpad_batch
from tools import golden_orders

GOLDEN = sorted(path.parent for path in ROOT.glob("tests/golden/*/encoded"))
needs_zstd = pytest.mark.skipif(not shutil.which("zstd"), reason="the zstd program is missing")


@pytest.mark.parametrize("golden", GOLDEN, ids=lambda path: path.name)
def test_golden_datasets_yield_all_samples(golden):
    samples = list(map(json.loads, (golden / "encoded.jsonl").read_text().splitlines()))
    assert read_samples(golden / "encoded") == samples
    batches = ShardDataset(golden / "encoded", max_tokens=20)
    rows = {}
    for batch in batches:
        rows.update(zip(batch.indices, unpad_batch(batch), strict=True))
    expected_rows = [{"src": sample["src"], "tgt": sample["tgt"]} for sample in samples]
    assert rows == dict(enumerate(expected_rows))
    assert read_samples(golden / "text")[0] == {"src": [3, 4, 5, 1], "tgt": [3, 7, 8, 1]}
    assert "ein Baum" in run_cli("head", golden / "text").stdout


@pytest.mark.parametrize("golden", GOLDEN, ids=lambda path: path.name)
def test_golden_vocabularies_and_stored_tokenizers_open(golden):
    vocabulary = Vocabulary.load(golden / "vocabulary.json")
    assert vocabulary["tokens"].id("haus") == 4
    assert list(vocabulary["labels"]) == ["yes", "no"]
    dataset = ShardDataset(golden / "labelled", shuffle=False)
    sample = next(iter(dataset))
    assert [dataset.decode(sample[name], name) for name in ("src", "tgt")] == [
        "ein haus",
        "a house",
    ]
    assert dataset.labels[sample["label"]] == "yes"
    assert sample["tgt_text"] == "a house"


@pytest.mark.parametrize("golden", GOLDEN, ids=lambda path: path.name)
def test_golden_states_of_packing_mixes_and_streams_yield_the_remaining_batches(golden):
    loaders = golden_orders.loaders(golden)
    for saved in map(json.loads, (golden / "orders.jsonl").read_text().splitlines()):
        loaders[saved["name"]].load_state_dict(saved["state"])
        assert golden_orders.rest_of(loaders[saved["name"]]) == saved["rest"] != [], saved["name"]


@needs_zstd
def test_tar_and_zstd_read_a_shard(corpus):
    shard = min(corpus.glob("*.tar.zst"))
    run_process("zstd", "-t", shard)
    listing = run_process("tar", "--zstd", "-tf", shard)
    *blocks, last_member = listing.stdout.split()
    assert blocks[:2] == ["000000.mp", "000001.mp"]
    assert last_member == "__index__"
    assert listing.stderr == ""


@needs_zstd
def test_stock_webdataset_and_the_spec_give_the_samples(corpus, pairs):
    import webdataset

    def split_rows(column):
        values, lengths = (
            np.frombuffer(data, "<" + dtype)
            for dtype, data in (column["values"], column["lengths"])
        )
        return [ids.tolist() for ids in np.split(values, lengths.cumsum()[:-1])]

    urls = [f"pipe:zstd -dc {shard}" for shard in sorted(corpus.glob("*.tar.zst"))]
    blocks = [block["mp"] for block in webdataset.WebDataset(urls, shardshuffle=False).decode()]
    for name in ("src", "tgt"):
        assert [ids for block in blocks for ids in split_rows(block[name])] == [
            pair[name] for pair in pairs
        ]


def test_the_trailer_locates_an_index_of_blocks_and_lengths(corpus, pairs):
    import xxhash
    import zstandard

    data = min(corpus.glob("*.tar.zst")).read_bytes()
    size, checksum = np.frombuffer(data[-24:-8], "<u8").tolist()
    frame = data[-32 - size : -32]
    assert data[-8:] == b"SHRDSTRM"
    assert xxhash.xxh3_64_intdigest(frame) == checksum
    member = zstandard.decompress(frame)
    index = msgpack.unpackb(member[512:][: int(member[124:135], 8)])
    table = {
        name: np.frombuffer(values, "<" + dtype)
        for name, (dtype, values) in index["blocks"].items()
    }
    sample_count = table["samples"].sum()
    assert list(index["lengths"]["src"][1]) == [len(pair["src"]) for pair in pairs[:sample_count]]
    assert table["bytes"].sum() == len(data) - size - 32


def copy_with_edited_manifest(corpus, tmp_path, change):
    copy = shutil.copytree(corpus, tmp_path / "copy")
    manifest = json.loads((copy / "manifest.json").read_text())
    change(manifest)
    (copy / "manifest.json").write_text(json.dumps(manifest))
    return copy


def test_a_manifest_from_a_newer_version_says_to_upgrade(corpus, tmp_path):
    copy = copy_with_edited_manifest(
        corpus, tmp_path, lambda manifest: manifest.update(version=99, shards="something new")
    )
    with pytest.raises(VersionError, match=r"copy/manifest.json has format version 99.*Upgrade"):
        ShardDataset(copy)
    result = run_cli("info", copy, check=False)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.clear(),
        lambda manifest: manifest["shards"].pop(),
        lambda manifest: manifest["shards"][0].update(file="../outside.tar.zst"),
        lambda manifest: manifest["schema"]["fields"][0].update(pad_id=7),
        lambda manifest: manifest.update(index=[]),
    ],
)
def test_invalid_manifest_raises_with_its_name(corpus, tmp_path, change):
    with pytest.raises(DamagedDataError, match=r"manifest\.json is damaged"):
        ShardDataset(copy_with_edited_manifest(corpus, tmp_path, change))
