"""Writers, streams, readers and exports agree on ids, classes and conditions."""

import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import (
    Corpus,
    Filters,
    OptionError,
    Seq2Seq,
    ShardDataset,
    Source,
    Stream,
    Tokenization,
    Vocabulary,
    Writer,
)
from tests.processes import run_cli
from tests.support import read_samples, write_corpus, write_samples


@pytest.mark.parametrize(
    "where", ["score == 0.5009765625", "score > 0.50097656", "score >= 0.7", "score <= 0.7"]
)
def test_filter_selects_the_same_samples_as_a_source(tmp_path, where):
    scores = pa.array([0.5009765625, 0.7, 0.1, 0.9], pa.float32())
    table = pa.table({"src": [[3], [4], [5], [6]], "score": scores})
    write_corpus(tmp_path / "all", [table])
    write_corpus(tmp_path / "some", [table], filters=Filters(where=where))
    assert read_samples(tmp_path / "some") == read_samples(Source(tmp_path / "all", where=where))


def test_filter_keeps_a_float32_exact_value(tmp_path):
    samples = [{"src": [3], "score": 0.5009765625}, {"src": [4], "score": 0.5}]
    write_samples(tmp_path, samples, filters=Filters(where="score >= 0.5009765625"))
    assert read_samples(tmp_path) == samples[:1]


def test_stream_removes_padding_as_the_writer_does(tmp_path):
    paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    paths[0].write_text(json.dumps({"src": [5, 1], "tgt": [0, 6, 1, 0, 0]}))
    paths[1].write_text(json.dumps({"src": [7, 1, 0], "tgt": [0, 8, 9, 1, 0]}))
    tokenizer = "google-t5/t5-small"
    expected = [{"src": [5, 1], "tgt": [6, 1]}, {"src": [7, 1], "tgt": [8, 9, 1]}]
    write_corpus(tmp_path / "data", Corpus.records(paths), tokenizer=tokenizer)
    assert read_samples(tmp_path / "data") == expected
    samples = [
        {name: ids.tolist() for name, ids in sample.items()}
        for rank in range(2)
        for sample in Stream.from_corpus(
            Corpus.records(paths), tokenizer=tokenizer, rank=rank, world_size=2
        )
    ]
    assert sorted(samples, key=str) == expected


def test_reserved_prefix_is_one_id_among_characters(tmp_path):
    vocabulary = Vocabulary(split="character")
    namespace = vocabulary.extend(["<2de>", *"<2de>ab"], padded=True)
    tokenization = Tokenization(vocabulary, prefix="<2de>")
    write_samples(tmp_path, [{"src": "ab", "tgt": "b"}], tokenizer=tokenization)
    [sample] = read_samples(tmp_path)
    assert sample["src"][:-1] == [namespace.id(token) for token in ("<2de>", "a", "b")]


def test_parquet_export_keeps_classes(tmp_path):
    columns = {"fields": {"src": "src", "tgt": "tgt"}, "label": "label"}
    labels = pa.DictionaryArray.from_arrays([1, 0], ["yes", "no"], ordered=True)
    pq.write_table(
        pa.table({"src": [[3], [4]], "tgt": [[5], [6]], "label": labels}), tmp_path / "in.parquet"
    )
    write_corpus(tmp_path / "data", Corpus.records(tmp_path / "in.parquet", **columns))
    classes = ShardDataset(tmp_path / "data").labels
    run_cli("export", tmp_path / "data", tmp_path / "out.parquet")
    write_corpus(tmp_path / "copy", Corpus.records(tmp_path / "out.parquet", **columns))
    assert ShardDataset(tmp_path / "copy").labels == classes != ()
    assert read_samples(tmp_path / "copy") == read_samples(tmp_path / "data")
    features = datasets.Features.from_arrow_schema(pq.read_schema(tmp_path / "out.parquet"))
    assert tuple(features["label"].names) == classes


@pytest.mark.parametrize("open_source", [Corpus.records, ShardDataset])
def test_copy_keeps_the_chat_template(tmp_path, open_source):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    tokenizer = "HuggingFaceTB/SmolLM2-135M-Instruct"
    write_samples(tmp_path / "data", [{"messages": messages}], tokenizer=tokenizer, chat=True)
    with Writer(tmp_path / "copy") as writer:
        writer.write_all(open_source(tmp_path / "data"))
    [provenance] = writer.manifest.provenance
    assert "<|im_start|>" in provenance["chat_template"]["sources"][0]


def test_layout_swap_of_a_stored_prefix_raises(tmp_path):
    write_samples(
        tmp_path, [{"src": [7, 8, 9, index, 1], "tgt": [index, 1]} for index in range(10, 20)]
    )
    with pytest.raises(OptionError, match="task prefix"):
        list(ShardDataset(tmp_path, batch_size=2, layout=Seq2Seq("tgt", "src")))
