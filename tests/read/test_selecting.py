"""`length(field)` in conditions, splits by group, and a `Source` as an input."""

import json
from unittest import mock

import numpy as np
import pytest

from shardstream import Corpus, Filters, OptionError, ShardDataset, Source, Writer, export
from shardstream.storage.shards import Shards
from tests.support import read_samples, write_corpus, write_samples

T5 = "google-t5/t5-small"


def make_samples(start, stop):
    return [
        {
            "src": [5 + index % 23 * 40] * (1 + index % 23 % 3),
            "tgt": [7] * (index % 5),
            "id": index,
            "document": index // 7,
            "weight": index // 7 / 2,
            "title": "é" * (index % 4) + str(index // 7),
        }
        for index in range(start, stop)
    ]


def write_dataset(path, start=0, stop=300, **options):
    return write_samples(
        path, make_samples(start, stop), block_samples=8, shard_bytes=3000, **options
    )


def read_ids(source):
    return [sample["id"] for sample in read_samples(source)]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("selecting"))


CONDITIONS = {
    "length(tgt) > 0": lambda sample: sample["tgt"],
    "length(src) < length(tgt) or id < 9": lambda s: len(s["src"]) < len(s["tgt"]) or s["id"] < 9,
    "length(title) in (1, 2)": lambda sample: len(sample["title"]) <= 2,
}


@pytest.mark.parametrize("where", CONDITIONS)
def test_length_selects_like_python_when_reading_and_writing(dataset, tmp_path, where):
    expected = [sample["id"] for sample in make_samples(0, 300) if CONDITIONS[where](sample)]
    assert read_ids(Source(dataset, where=where)) == expected
    nested = Source(Source(dataset, where="id > 99"), where=where)
    assert read_ids(nested) == [index for index in expected if index > 99]
    assert read_ids(write_dataset(tmp_path, filters=Filters(where=where))) == expected


def test_length_of_tokens_reads_no_blocks(dataset):
    with mock.patch.object(Shards, "read_blocks", side_effect=AssertionError):
        assert len(ShardDataset(Source(dataset, where="length(tgt) == 0"))) == 60


def test_length_counts_tokens_without_special_tokens(tmp_path):
    records = [{"src": "the", "score": 1}, {"src": "the cat", "score": 1}, {"src": "a", "score": 0}]
    filters = Filters(where="length(src) == 1 and score > 0")
    write_corpus(tmp_path, Corpus.records(records, {"src": "src"}), tokenizer=T5, filters=filters)
    assert read_samples(Source(tmp_path, where="length(src) == 1")) == [{"src": [8, 1]}]


@pytest.mark.parametrize(
    "where", ["length(id) > 1", "length(no) > 1", "length(src) == 'a'", "len(src) > 1"]
)
def test_an_invalid_length_raises(dataset, where):
    with pytest.raises(OptionError, match="length"):
        ShardDataset(Source(dataset, where=where))


@pytest.mark.parametrize("size", [0.3, 40])
@pytest.mark.parametrize("by", ["document", "weight", "title", "src"])
def test_groups_stay_in_one_part_after_an_append(tmp_path, by, size):
    write_dataset(tmp_path, 0, 150)
    train, held_out = Source(tmp_path).split(size, by=by)
    first_ids = read_ids(held_out)
    write_dataset(tmp_path, 150, 300, mode="append")
    train_samples = read_samples(train)
    held_out_samples = read_samples(held_out)
    assert sorted(s["id"] for s in train_samples + held_out_samples) == list(range(300))
    assert not {str(s[by]) for s in train_samples} & {str(s[by]) for s in held_out_samples}
    assert [s["id"] for s in held_out_samples if s["id"] < 150] == first_ids
    if size == 40:
        assert 40 <= len(first_ids) < 47


@pytest.mark.parametrize("by", ["weight", "title", "src"])
def test_groups_do_not_depend_on_filters_lists_or_sample_order(dataset, tmp_path, by):
    expected = read_ids(Source(dataset).split(0.3, by=by)[1])
    filtered = Source(dataset, where="id >= 100").split(0.3, by=by)[1]
    assert read_ids(filtered) == [index for index in expected if index >= 100]
    first = write_dataset(tmp_path / "a", 0, 5)
    second = write_dataset(tmp_path / "b", 5, 300, shuffle=True)
    assert sorted(read_ids(Source([second, first]).split(0.3, by=by)[1])) == expected


def test_a_nested_split_by_group_holds_out_other_groups(dataset):
    train, test = Source(dataset).split(0.3, by="document")
    _, valid = train.split(0.3, by="document")
    assert not set(read_ids(valid)) & set(read_ids(test))


@pytest.mark.parametrize(("by", "message"), [("no", "needs 'no'"), ("document", "1 group")])
def test_an_impossible_split_by_group_raises(dataset, by, message):
    with pytest.raises(OptionError, match=message):
        ShardDataset(Source(dataset, where="id < 7").split(3, by=by)[0])


def test_held_out_tatoeba_pairs_share_no_source_with_training(real_data, tmp_path):
    [file] = (real_data / "tatoeba-anki-cmn").glob("cmn*")
    write_corpus(tmp_path, Corpus.records(file, {"src": 1, "tgt": 2}, format="tsv"))
    shared_counts = []
    for by in (None, "src"):
        train, valid = map(read_samples, Source(tmp_path).split(1000, by=by))
        train_sources = {sample["src"] for sample in train}
        shared_counts.append(sum(sample["src"] in train_sources for sample in valid))
    assert shared_counts[0] > 50
    assert shared_counts[1] == 0


def test_a_source_is_written_and_exported_as_it_is_read(tmp_path):
    records = [{"a": f"Haus {i}", "b": f"house {i}", "c": "xy"[i % 2], "n": i} for i in range(40)]
    corpus = Corpus.records(records, {"src": "a", "tgt": "b", "n": "n"}, label="c")
    path = write_corpus(tmp_path / "in", corpus, tokenizer=T5, block_samples=4)
    swapped = {"src": "tgt", "tgt": "src"}
    source = Source(
        [
            Source(path, where="n > 30", tags={"src": "<extra_id_0>"}),
            Source(path, indices=np.array([1, 2]), fields=swapped, tags={"src": "<extra_id_1>"}),
        ],
        labels=["y", "x"],
    )
    expected = read_samples(source)
    assert len(expected) == 11
    copy = write_corpus(tmp_path / "copy", source)
    assert read_samples(copy) == expected
    assert ShardDataset(copy).labels == ("y", "x")
    [file] = export(source, tmp_path / "out.jsonl")
    with open(file) as lines:
        assert list(map(json.loads, lines)) == expected
    with (
        pytest.raises(OptionError, match="another tokenizer"),
        Writer(tmp_path / "other", tokenizer="openai-community/gpt2") as writer,
    ):
        writer.write_all(source)
