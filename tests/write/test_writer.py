import sys

import numpy as np
import pyarrow as pa
import pytest
import torch

from shardstream import (
    DatasetExistsError,
    InputError,
    ShardDataset,
    ShardstreamError,
    Writer,
)
from shardstream.write import directory_commit
from tests.processes import run_process
from tests.support import (
    assert_each_once,
    make_pairs,
    read_file_bytes,
    read_samples,
    unpad_batch,
    write_samples,
)


def write_tables(path, *tables, **options):
    with Writer(path, **options) as writer:
        for table in tables:
            writer.write_table(table)
    return path


def test_the_bytes_do_not_depend_on_how_samples_arrive(tmp_path):
    pairs = make_pairs(5000, max_length=150)
    table = pa.Table.from_pylist(pairs)
    narrow = table.cast(pa.schema(dict.fromkeys(("src", "tgt"), pa.large_list(pa.uint16()))))
    expected = read_file_bytes(write_samples(tmp_path / "samples", pairs, shard_bytes=300_000))
    assert read_file_bytes(write_tables(tmp_path / "table", table, shard_bytes=300_000)) == expected
    with Writer(tmp_path / "mixed", shard_bytes=300_000) as writer:
        writer.write_table(narrow[:1])
        writer.write({"tgt": torch.tensor(pairs[1]["tgt"]), "src": tuple(pairs[1]["src"])})
        writer.write_table(table[:0])
        writer.write_table(pa.concat_tables([narrow[2:77], narrow[77:3001]]))
        writer.write_table(table[3001:].select(["tgt", "src"]).to_batches()[0])
    assert read_file_bytes(tmp_path / "mixed") == expected
    assert read_samples(tmp_path / "mixed") == pairs


@pytest.mark.parametrize("large_id", [255, 256, 65_535, 65_536, 2**32 - 1, 2**32, 2**63 - 1])
def test_an_id_that_needs_a_wider_dtype_gets_one(tmp_path, large_id):
    pairs = [{"src": [1, 2], "tgt": [3]}] * 3 + [{"src": [large_id], "tgt": [large_id, 1]}]
    with Writer(tmp_path, block_samples=2, pad_id=70_000) as writer:
        small = pa.schema(dict.fromkeys(("src", "tgt"), pa.list_(pa.uint8())))
        writer.write_table(pa.Table.from_pylist(pairs[:3], small))
        writer.write(pairs[3])
    [batch] = ShardDataset(tmp_path, batch_size=4, shuffle=False)
    assert unpad_batch(batch) == pairs
    assert batch["input_ids"][3].tolist() == [large_id, 70_000]


def test_every_field_type_round_trips(tmp_path):
    samples = [
        {"ids": [1], "mask": [1], "label": -2, "score": 0.1, "text": "né\0", "x": [[0.5, 1.0]]},
        {"ids": [], "mask": [0, 1], "label": 2**62, "score": 3.0, "text": "", "x": []},
    ]
    assert read_samples(write_samples(tmp_path / "samples", samples)) == samples
    table = pa.Table.from_pylist(samples)
    assert read_file_bytes(write_tables(tmp_path / "table", table)) == read_file_bytes(
        tmp_path / "samples"
    )


def test_float_arrays_keep_their_dtype(tmp_path):
    frames = [np.random.default_rng(n).random((n, 3)).astype("f2") for n in (0, 5, 2)]
    write_samples(tmp_path, [{"src": x, "label": np.int8(1)} for x in frames])
    for sample, expected in zip(ShardDataset(tmp_path, shuffle=False), frames, strict=True):
        np.testing.assert_array_equal(sample["src"], expected, strict=True)


def test_the_caller_may_reuse_its_buffers(tmp_path):
    ids = np.array([1, 2])
    with Writer(tmp_path) as writer:
        writer.write_table(pa.table({"src": pa.ListArray.from_arrays([0, 2], ids)}))
        ids += 2
        writer.write({"src": ids})
        ids += 2
    assert read_samples(tmp_path) == [{"src": [1, 2]}, {"src": [3, 4]}]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    "bad", [[3, -1], [1.5], np.array([1.0]), [2**63], None, [1, None], [[1]], ["a"], b"ab", {1}]
)
def test_a_bad_sample_is_named_and_the_writer_continues(tmp_path, bad, first):
    good = {"src": [1], "tgt": [2]}
    with Writer(tmp_path) as writer:
        if not first:
            writer.write(good)
        # The first sample may make `tgt` a list of positives. `src` is never a list.
        is_text_list = isinstance(bad, list) and isinstance(bad[0], list | str)
        name = "src" if first and is_text_list else "tgt"
        with pytest.raises(InputError, match=f"'{name}' of sample {1 - first}"):
            writer.write({"src": [9], "tgt": [9], name: bad})
        writer.write(good)
    assert read_samples(tmp_path) == [good] * (2 - first)


@pytest.mark.parametrize(
    ("column", "sample"),
    [
        ([[1], [2, -5]], 2),
        ([[1], None], 2),
        ([[], [None, 1]], 2),
        (pa.array([[1], [2**63]], pa.list_(pa.uint64())), 2),
        ([[1.0], [2.0]], 1),
        (["a", "b"], 1),
    ],
)
def test_a_bad_table_is_named_and_adds_nothing(tmp_path, column, sample):
    with Writer(tmp_path) as writer:
        writer.write({"src": [7]})
        with pytest.raises(InputError, match=f"'src' of sample {sample}"):
            writer.write_table(pa.table({"src": column}))
    assert read_samples(tmp_path) == [{"src": [7]}]


@pytest.mark.parametrize("sample", [{"src": [1]}, {"src": [1], "tgt": [1], "x": 1}, ([1], [2])])
def test_every_sample_has_the_same_fields(tmp_path, sample):
    with pytest.raises(InputError, match="Sample 1 "):
        write_samples(tmp_path / "out", [{"src": [1], "tgt": [2]}, sample])
    assert not (tmp_path / "out").exists()


def test_no_samples_is_an_error(tmp_path):
    with pytest.raises(InputError, match="No samples"):
        write_samples(tmp_path / "out", [])
    assert not (tmp_path / "out").exists()


def test_a_dataset_is_replaced_only_on_overwrite_and_atomically(tmp_path):
    old, new = make_pairs(9), make_pairs(20_000, seed=1, max_length=3)
    write_samples(tmp_path, old)
    (tmp_path / "notes.txt").write_text("mine")
    before = read_file_bytes(tmp_path)
    with pytest.raises(DatasetExistsError, match="overwrite"):
        Writer(tmp_path)
    with pytest.raises(InputError):
        write_samples(tmp_path, [*new, None], mode="overwrite", shard_bytes=1)
    assert read_file_bytes(tmp_path) == before
    with Writer(tmp_path, mode="overwrite", shard_bytes=1) as writer:
        writer.write_table(pa.Table.from_pylist(new))
        assert read_samples(tmp_path) == old
    assert read_samples(tmp_path) == new
    assert before.keys() & read_file_bytes(tmp_path).keys() == {"manifest.json", "notes.txt"}


def test_appending_keeps_old_readers_on_their_snapshot(tmp_path):
    pairs = make_pairs(50)
    write_samples(tmp_path, pairs[:30], pad_id=1)
    reader = ShardDataset(tmp_path, max_tokens=99)
    write_samples(tmp_path, pairs[30:], mode="append")
    assert_each_once(reader, 30)
    assert_each_once(ShardDataset(tmp_path, max_tokens=99), 50)
    assert read_samples(tmp_path) == pairs


@pytest.mark.parametrize(
    ("sample", "options"),
    [({"src": [1]}, {}), ({"src": [1], "tgt": "a"}, {}), ({"src": [1], "tgt": [1]}, {"pad_id": 5})],
)
def test_appending_another_schema_raises(tmp_path, sample, options):
    before = read_file_bytes(write_samples(tmp_path, make_pairs(3)))
    with pytest.raises(InputError, match="cannot be added"):
        write_samples(tmp_path, [sample], mode="append", **options)
    assert read_file_bytes(tmp_path) == before


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_a_commit_conflict_raises_and_changes_nothing(tmp_path, mode, monkeypatch):
    monkeypatch.setattr(
        directory_commit, "is_running", lambda marker: None
    )  # as on another machine
    slow = Writer(tmp_path / "both", mode=mode, block_samples=1, shard_bytes=1)
    slow.write_table(pa.table({"src": [[1]] * 3}))
    write_samples(tmp_path / "both", [{"src": [2]}])
    with pytest.raises(ShardstreamError, match="Another writer"):
        slow.close()
    assert read_file_bytes(tmp_path / "both") == read_file_bytes(
        write_samples(tmp_path / "alone", [{"src": [2]}])
    )


def test_writing_does_not_import_torch(tmp_path):
    program = f"""
import sys, shardstream
with shardstream.Writer({str(tmp_path)!r}) as writer:
    writer.write({{"src": [1]}})
print("torch" in sys.modules)
"""
    assert run_process(sys.executable, "-c", program).stdout == "False\n"


def test_a_closed_writer_rejects_samples(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write({"src": [1]})
        writer.close()
    with pytest.raises(ShardstreamError, match="is closed"):
        writer.write({"src": [2]})


def test_overwriting_repairs_a_damaged_manifest(tmp_path):
    (tmp_path / "manifest.json").write_text("{")
    with pytest.raises(ShardstreamError, match="damaged"):
        Writer(tmp_path)
    assert read_samples(write_samples(tmp_path, [{"src": [1]}], mode="overwrite")) == [{"src": [1]}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_id": {"trg": 1}}, "trg"),
        ({"pad_id": 2**63}, "at most"),
        ({"filters": {"a": 1}}, "Filters"),
    ],
)
def test_bad_options_are_rejected(tmp_path, options, message):
    with pytest.raises(ShardstreamError, match=message):
        write_samples(tmp_path / "out", make_pairs(1), **options)
    assert not (tmp_path / "out").exists()


def test_provenance_takes_paths(tmp_path):
    with Writer(tmp_path, provenance={"from": tmp_path}) as writer:
        writer.write({"src": [1]})
    assert writer.manifest.provenance[0]["from"] == str(tmp_path)


def test_abort_inside_the_block_leaves_nothing(tmp_path):
    with Writer(tmp_path / "out", block_samples=1, shard_bytes=1) as writer:
        writer.write_table(pa.table({"src": [[1] * 10**6] * 2}))
        assert list(tmp_path.glob("out/*.tar.zst"))
        writer.abort()
    assert not (tmp_path / "out").exists()
