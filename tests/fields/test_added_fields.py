"""`add_fields` and `drop_fields`, and their values wherever stored ones are read."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch

from shardstream import (
    DamagedDataError,
    DatasetNotFoundError,
    Fields,
    InputError,
    OptionError,
    Pair,
    RandomAccessDataset,
    Seq2Seq,
    ShardDataset,
    Source,
    Stream,
    Writer,
    add_fields,
    drop_fields,
)
from shardstream.write import field_writer
from tests.processes import ROOT, run_cli
from tests.support import read_file_bytes, read_samples, unpad_batch, write_samples

GOLDEN = ROOT / "tests/golden"
SIZES = {"block_samples": 16, "shard_bytes": 6000}


@pytest.fixture
def path(corpus, tmp_path):
    return shutil.copytree(corpus, tmp_path / "data")


@pytest.fixture
def text_path(tmp_path):
    """Three pairs, whose tokenizer puts <s> (3) before a text and </s> (1) after it."""
    return shutil.copytree(GOLDEN / "v2/text", tmp_path / "text")


def make_values(indices):
    return {
        "score": [index / 7 for index in indices],
        "rank": [index * 2**33 - 5 for index in indices],
        "note": ["é" * (index % 3) for index in indices],
        "ids": [list(range(index, index + index % 4)) for index in indices],
        "frames": [[[index / 2, -1.0]] * (1 + index % 3) for index in indices],
    }


def merge_values(samples, values):
    return [
        sample | {name: column[index] for name, column in values.items()}
        for index, sample in enumerate(samples)
    ]


@pytest.mark.parametrize("file_bytes", [2**26, 300])
def test_every_kind_round_trips_and_shards_stay_unchanged(path, pairs, file_bytes, monkeypatch):
    monkeypatch.setattr(field_writer, "_FILE_BYTES", file_bytes)
    files_before = read_file_bytes(path)
    values = make_values(range(503))
    add_fields(path, values)
    expected = merge_values(pairs, values)
    assert read_samples(path) == expected
    del files_before["manifest.json"]
    assert files_before.items() <= read_file_bytes(path).items()
    assert RandomAccessDataset(path)[400]["score"] == 400 / 7
    assert [sample["note"] for sample in Stream(ShardDataset(path, shuffle=False))] == values[
        "note"
    ]
    assert "none damaged" in run_cli("verify", path).stdout
    assert json.loads(run_cli("head", path, "--index", 77, "--json").stdout) == expected[77]
    exported = run_cli("export", path, "-", "--format", "jsonl").stdout
    assert list(map(json.loads, exported.splitlines())) == expected
    selected = read_samples(Source(path, where="score > 50 and note == 'é' and length(ids) == 2"))
    assert selected == [expected[index] for index in range(351, 503) if index % 12 == 10]
    drop_fields(path, list(values))
    assert read_samples(path) == pairs


@pytest.mark.parametrize(
    "values",
    [
        np.array([0.1, np.inf, -3], np.float16),
        np.array([0.1, 1e-300, 2.0]),
        np.array([0.5, 0.25, 2.0], ">f8"),
        np.array([True, False, True]),
        np.array([1, 70_000, 2**63 - 1], np.uint64),
        np.array([-1, 0, 5], np.int8),
        np.arange(6)[::2],
        np.array(["a", "", "ü"]),
        np.arange(6).reshape(3, 2),
        np.arange(12, dtype=np.float32).reshape(3, 2, 2),
        torch.tensor([0.5, 1.25, 3], dtype=torch.bfloat16, requires_grad=True),
        pa.chunked_array([[], [1.5], [2.5, 3.5]], pa.float32()),
        pa.array([[1], [], [2, 3]]),
    ],
)
def test_arrays_and_tensors_are_stored_exactly(text_path, values):
    add_fields(text_path, {"value": values})
    expected = values.to_pylist() if hasattr(values, "to_pylist") else values.tolist()
    assert [sample["value"] for sample in read_samples(text_path)] == expected


def test_layouts_read_added_weights_labels_masks_and_targets(path, pairs):
    hypotheses = [pair["src"][::-1] for pair in pairs]
    masks = [[index % 2 for index in range(len(pair["tgt"]))] for pair in pairs]
    indices = np.arange(503)
    add_fields(path, {"weight": indices / 4, "label": indices % 3, "new": hypotheses, "m": masks})
    for batch in ShardDataset(path, max_tokens=300, layout=Seq2Seq(keep=["weight"])):
        assert batch["weight"].tolist() == (batch.indices / 4).tolist()
    for batch in ShardDataset(path, batch_size=99, layout=Pair(template=[("A", 0), ("B", 1)])):
        assert batch["labels"].tolist() == (batch.indices % 3).tolist()
    for batch in ShardDataset(Source(path, fields={"tgt": "new"}), max_tokens=300):
        assert batch["labels"].numel() <= 300
        assert [row["tgt"] for row in unpad_batch(batch)] == [hypotheses[i] for i in batch.indices]
    for batch in ShardDataset(path, batch_size=99, layout=Seq2Seq(mask="m", decoder_start_id=0)):
        expected = [pairs[index]["tgt"][1::2] for index in batch.indices]
        assert [row["tgt"] for row in unpad_batch(batch)] == expected


def test_like_gives_text_and_padded_ids_the_special_tokens_of_a_field(text_path):
    rows = [[1, 3, 7, 8, 1, 0], [3, 9, 1, 0, 0, 0], [0, 0, 7, 7, 7, -100]]
    like = {"generated": "tgt", "typed": "tgt"}
    add_fields(text_path, {"generated": rows, "typed": ["a house", "tree", ""]}, like=like)
    samples = read_samples(text_path)
    assert [row["generated"] for row in samples] == [[3, 7, 8, 1], [3, 9, 1], [3, 7, 7, 7, 1]]
    assert [row["typed"] for row in samples] == [[3, 7, 8, 1], [3, 9, 1], [3, 1]]
    assert json.loads(run_cli("head", text_path, "-n", 1, "--json").stdout)["typed"] == "a house"


@pytest.mark.parametrize(
    ("fields", "options", "error_type", "message"),
    [
        ({"x": [1.0, 2.0]}, {}, InputError, "has 2 values, and .* has 3 samples"),
        ({"x": [1, 2, 3], "y": range(4)}, {}, InputError, "'y' has 4 values"),
        ({"x": []}, {}, InputError, "has 0 values"),
        ({"x": [1.0, None, 2.0]}, {}, InputError, "'x' of sample 1 is None"),
        ({"x": np.ma.array([1, 2, 3], mask=[0, 0, 1])}, {}, InputError, "sample 2 is None"),
        ({"x": ["a", "b", 3]}, {}, InputError, "sample 2 is 3"),
        ({"x": [[1], [-2], [3]]}, {}, InputError, "sample 1 holds -2"),
        ({"x": "abc"}, {}, InputError, "one value for each sample"),
        ({"x": {1, 2, 3}}, {}, InputError, "one value for each sample"),
        ({"tgt": [1, 2, 3]}, {}, OptionError, "stored in the shards"),
        ({"old": [1, 2, 3]}, {}, OptionError, "overwrite=True"),
        ({}, {}, OptionError, "must map names"),
        ({"x": [[1]] * 3}, {"like": {"y": "tgt"}}, OptionError, "like names 'y'"),
        ({"x": [[1]] * 3}, {"like": {"x": "old"}}, OptionError, "not a token field"),
    ],
)
def test_invalid_input_raises_and_changes_no_file(text_path, fields, options, error_type, message):
    add_fields(text_path, {"old": [4, 5, 6]})
    files_before = read_file_bytes(text_path)
    with pytest.raises(error_type, match=message):
        add_fields(text_path, fields, **options)
    assert read_file_bytes(text_path) == files_before


def test_a_missing_dataset_or_field_raises(tmp_path, text_path):
    with pytest.raises(DatasetNotFoundError):
        add_fields(tmp_path / "absent", {"x": [1]})
    assert not (tmp_path / "absent").exists()
    with pytest.raises(OptionError, match="no added field 'x'"):
        drop_fields(text_path, "x")
    with pytest.raises(OptionError, match="stored in the shards"):
        drop_fields(text_path, "src")


def test_appended_samples_lack_the_field_until_it_is_filled(path, pairs):
    add_fields(path, make_values(range(503)))
    write_samples(path, pairs[:40], mode="append", **SIZES)
    message = r"Sample 503 .* has no value in the added field .* compute_fields"
    for source, layout in [
        (path, Seq2Seq(keep=["note"])),
        (path, Fields()),
        (Source(path, where="score > 1"), "seq2seq"),
        (Source(path, where="length(ids) < 1"), "seq2seq"),
        (Source(path, fields={"tgt": "ids"}), "seq2seq"),
    ]:
        with pytest.raises(InputError, match=message):
            next(iter(ShardDataset(source, batch_size=1, shuffle=False, layout=layout)))
    assert sum(len(batch.indices) for batch in ShardDataset(path, batch_size=99)) == 543
    expected = merge_values(pairs + pairs[:40], make_values(range(543)))
    assert read_samples(Source(path, indices=range(503))) == expected[:503]
    assert "no value" in run_cli("export", path, "-", "--format", "jsonl", check=False).stderr
    assert run_cli("export", path, "-", "--format", "jsonl", "--field", "src").stdout
    assert "float, added, missing in 40 samples" in run_cli("info", path).stdout
    with pytest.raises(InputError, match=r"40 samples of .* lack it"):
        add_fields(path, {"score": range(543)})
    add_fields(path, make_values(range(503, 543)))
    assert read_samples(path) == expected


def test_open_readers_go_on_and_obsolete_files_are_deleted(path, pairs):
    def list_field_files():
        return set(path.glob("field-*"))

    add_fields(path, {"score": range(503)})
    first_files = list_field_files()
    reader = ShardDataset(path, shuffle=False)
    add_fields(path, {"score": range(1, 504)}, overwrite=True)
    write_samples(path, pairs[:1], mode="append")
    add_fields(path, {"other": [0.5] * 504})
    assert [sample["score"] for sample in reader] == list(range(503))
    drop_fields(path, "score")
    assert not first_files & list_field_files()
    drop_fields(path, ["score", "other"], purge=True)
    assert not list_field_files()
    add_fields(path, {"score": range(504)})
    write_samples(path, pairs[:2], mode="overwrite")
    assert not list_field_files()
    assert read_samples(path) == pairs[:2]


def test_only_a_dataset_with_added_fields_has_version_3(tmp_path):
    def get_version():
        return json.loads((path / "manifest.json").read_text())["version"]

    path = shutil.copytree(GOLDEN / "v1/encoded", tmp_path / "data")
    samples = read_samples(path)
    add_fields(path, {"weight": range(40)})
    assert get_version() == 3
    assert read_samples(path) == merge_values(samples, {"weight": range(40)})
    drop_fields(path, "weight")
    assert get_version() == 2
    assert read_samples(path) == samples


def test_the_golden_dataset_with_added_fields_opens():
    path = GOLDEN / "v3/added_fields"
    samples = list(map(json.loads, path.with_suffix(".jsonl").read_text().splitlines()))
    assert read_samples(Source(path, fields={"partial": None})) == samples
    expected = merge_values(samples[:30], {"partial": [index / 3 for index in range(30)]})
    assert read_samples(Source(path, indices=range(30))) == expected
    with pytest.raises(InputError, match=r"Sample 30 .* 'partial'"):
        read_samples(path)


def test_a_copy_through_a_writer_stores_added_fields_in_its_shards(path, pairs, tmp_path):
    values = make_values(range(503))
    add_fields(path, values)
    with Writer(tmp_path / "copy") as writer:
        writer.write_all(Source(path))
    run_cli("write", tmp_path / "other", "--input", path)
    assert read_samples(tmp_path / "copy") == merge_values(pairs, values)
    assert read_samples(tmp_path / "other") == merge_values(pairs, values)


@pytest.mark.parametrize("position", [0, -1])
def test_a_damaged_field_file_is_detected(path, position):
    add_fields(path, {"score": np.arange(503) / 3})
    file = min(path.glob("field-*"))
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)
    with pytest.raises(DamagedDataError, match=file.name):
        read_samples(path)
    report = json.loads(run_cli("verify", path, "--json", check=False).stdout)
    assert list(report["damaged"]) == [file.name]


def test_commands_add_fields_from_records_and_lines(text_path, tmp_path):
    (tmp_path / "a.csv").write_text("id,quality,topic\n1,0.5,x\n2,1,y\n3,-2e3,z\n")
    (tmp_path / "b.jsonl").write_text('{"v": [0.5], "n": {"k": 4}}\n' * 3)
    (tmp_path / "c.txt").write_text("a tree\n\ntree\ttree\n")
    (tmp_path / "d.txt").write_text("0.25\n7\n1\n")
    for arguments in [
        "a.csv --field score=quality --field topic",
        "b.jsonl --field v --field k=n.k",
        "c.txt --lines --field new --like new=tgt",
        "d.txt --lines --field weight",
    ]:
        run_cli("add-fields", text_path, *arguments.split(), cwd=tmp_path)
    run_cli("drop-fields", text_path, "topic")
    assert read_samples(Source(text_path, fields={"src": None, "tgt": None})) == [
        {"score": 0.5, "v": [0.5], "k": 4, "new": [3, 7, 9, 1], "weight": 0.25},
        {"score": 1.0, "v": [0.5], "k": 4, "new": [3, 1], "weight": 7.0},
        {"score": -2000.0, "v": [0.5], "k": 4, "new": [3, 9, 9, 1], "weight": 1.0},
    ]
    (tmp_path / "d.txt").write_text("0.25\n7\n")
    arguments = ["d.txt", "--lines", "--field", "short"]
    result = run_cli("add-fields", text_path, *arguments, cwd=tmp_path, check=False)
    assert "has 2 values" in result.stderr
