"""The records of FlagEmbedding and `mine_hard_negatives`, from the file to the stored lists."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from shardstream import (
    BiEncoder,
    Corpus,
    Filters,
    InputError,
    OptionError,
    ShardDataset,
    Source,
    add_fields,
    export,
)
from shardstream.cli.app import app
from tests.support import write_corpus

WORDS = ["[PAD]", "[SEP]", "[UNK]", "[CLS]", "find:", *"abcdefghijklmnopqrstuvwxyz"]
FLAG_RECORDS = [
    {"query": "a b", "pos": ["c", "d e"], "neg": [], "pos_scores": [3, 2], "neg_scores": []},
    {
        "query": "f",
        "pos": ["g"],
        "neg": ["h i", "j"],
        "pos_scores": [1.5],
        "neg_scores": [0.5, -1.0],
    },
]
FLAG_SAMPLES = [
    {"src": "a b", "tgt": ["c", "d e"], "negative": [], "scores": [3, 2]},
    {"src": "f", "tgt": ["g"], "negative": ["h i", "j"], "scores": [1.5, 0.5, -1]},
]
PAIR = {"query": "a", "answer": "b"}
SIDES = {"src": "a", "tgt": "b"}
RANKING = {"src": "a", "tgt": ["b"], "negative": ["c", "d"]}
# The input records, and the samples that are stored.
FORMATS = {
    "flag": (FLAG_RECORDS, FLAG_SAMPLES),
    "flag prompt": (
        [{"query": "a", "pos": ["b"], "neg": ["c", "d"], "prompt": "find: ", "type": "normal"}],
        [RANKING | {"src": "find: a"}],
    ),
    "triplet": (
        [PAIR | {"negative": "c", "scores": [0.5, 0.25]}],
        [SIDES | {"negative": "c", "scores": [0.5, 0.25]}],
    ),
    "n-tuple": (
        [PAIR | {"negative_1": "c", "negative_2": "d", "scores": [3.0, 2.0, 1.0]}],
        [SIDES | {"negative_1": "c", "negative_2": "d", "scores": [3, 2, 1]}],
    ),
    "labeled-pair": ([PAIR | {"label": 0}], [SIDES | {"label": 0}]),
    "scored pair": ([PAIR | {"score": 0.25}], [SIDES | {"label": 0.25}]),
    "labeled-list": ([{"query": "a", "answer": ["c", "b", "d"], "labels": [0, 1, 0]}], [RANKING]),
    "scored list": (
        [{"anchor": "a", "positive": ["b", "c", "d"], "scores": [3.0, 2.0, 1.0]}],
        [RANKING | {"scores": [3, 2, 1]}],
    ),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.BertProcessing(("[SEP]", 1), ("[CLS]", 3))
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    backend.save(str(path))
    return str(path)


def save_records(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def run_command(*arguments):
    app([str(argument) for argument in arguments], standalone_mode=False)


def export_samples(path, decode=True):
    [file] = export(path, path.with_suffix(".out.jsonl"), decode=decode, overwrite=True)
    with open(file) as lines:
        return [json.loads(line) for line in lines]


@pytest.mark.parametrize("name", FORMATS)
def test_format_needs_no_options(tmp_path, tokenizer, name):
    records, expected = FORMATS[name]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for file in (save_records(tmp_path / "a.jsonl", records), tmp_path / "a.parquet"):
        path = tmp_path / file.suffix[1:]
        run_command("write", path, "--input", file, "--tokenizer", tokenizer, "--processes=1")
        assert export_samples(path) == expected
    path = write_corpus(tmp_path / "python", Corpus.records(records), tokenizer=tokenizer)
    assert export_samples(path) == expected


def test_runs_of_empty_lists_and_integer_scores_keep_their_types(tmp_path, tokenizer):
    records = FLAG_RECORDS[:1] * 1100 + FLAG_RECORDS[1:] * 1100 + FLAG_RECORDS[:1] * 1100
    path = write_corpus(tmp_path / "out", Corpus.records(records), tokenizer=tokenizer)
    assert export_samples(path)[::1100] == [*FLAG_SAMPLES, FLAG_SAMPLES[0]]


def test_scores_follow_the_numbers_of_unordered_columns(tmp_path, tokenizer):
    record = PAIR | {"negative_10": "d", "negative_2": "c", "scores": [3.0, 2.0, 1.0]}
    path = write_corpus(tmp_path / "out", Corpus.records([record]), tokenizer=tokenizer)
    [batch] = ShardDataset(path, layout=BiEncoder(label="scores"), batch_size=1)
    keys = [key for key in batch if key.endswith("input_ids")]
    assert [WORDS[batch[key][0, 1]] for key in keys] == list("abcd")


def test_lists_survive_copies_and_exports(tmp_path, tokenizer, capsys):
    options = {"tokenizer": tokenizer, "shuffle": True, "block_samples": 1}
    path = write_corpus(tmp_path / "out", FLAG_SAMPLES[::-1], **options)
    expected = export_samples(path)
    assert sorted(expected, key=str) == FLAG_SAMPLES
    assert export_samples(write_corpus(tmp_path / "source", Source(path))) == expected
    run_command("write", tmp_path / "copy", "--input", path, "--processes=1")
    assert export_samples(tmp_path / "copy") == expected
    # The exported records are read again, as text and as ids.
    for decode in (True, False):
        [file] = export(path, tmp_path / f"{decode}.parquet", decode=decode)
        copy = write_corpus(tmp_path / str(decode), Corpus.records(file), tokenizer=tokenizer)
        assert export_samples(copy, decode=False) == export_samples(path, decode=False)
    export(path, tmp_path / "out.tar")
    with pytest.raises(OptionError, match="lists of texts"):
        export(path, tmp_path / "out.txt")

    capsys.readouterr()
    index = expected.index(FLAG_SAMPLES[1])
    run_command("head", path, "--index", index)
    lines = [line[3:].split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert lines[2:] == [["negative", "h i"], ["negative", "j"], ["scores", "1.5 0.5 -1"]]
    run_command("head", path, "--index", index, "--ids", "--json")
    assert json.loads(capsys.readouterr().out)["negative"] == [[3, 12, 13, 1], [3, 14, 1]]
    # A reader of version 2 would take a list for one text.
    assert json.loads((path / "manifest.json").read_text())["version"] == 3
    with pytest.raises(OptionError, match="cannot be a list"):
        add_fields(path, {"hard_negative": pa.array([["a"], ["b"]])})


def test_kept_texts_are_tokenized_again(tmp_path, tokenizer):
    options = {"tokenizer": tokenizer, "keep_text": ["src", "tgt", "negative"]}
    path = write_corpus(tmp_path / "out", Corpus.records(FLAG_RECORDS), **options)
    arguments = ["--input", path, "--tokenizer", tokenizer, "--processes=1"]
    run_command("write", tmp_path / "again", *arguments)
    assert export_samples(tmp_path / "again") == export_samples(path)


@pytest.mark.parametrize(
    ("filters", "kept_indices"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"duplicates": True}, [0, 1, 3, 4]),
        ({"near_duplicates": 0.9}, [0, 3, 4]),
        ({"exclude": Corpus.records([{"query": "z", "pos": ["y", "C D"]}])}, [1, 3, 4]),
        ({"max_length": 4}, [0, 1, 2, 3]),
        ({"min_length": 2}, [3]),
        ({"where": "length(negative) < 3"}, [0, 1, 2, 3]),
    ],
)
def test_filters_see_each_text(tmp_path, tokenizer, filters, kept_indices):
    lists = [
        (["b"], ["c d", "e"]),
        (["b"], ["c", "d e"]),
        (["b"], ["c d", "e"]),
        (["b b"], []),
        (["b"], ["e", "f g h"]),
        ([], ["c"]),
        (["b"], ["e", " "]),
    ]
    records = [{"query": "a a", "pos": pos, "neg": neg} for pos, neg in lists]
    options = {"tokenizer": tokenizer, "filters": Filters(**filters)}
    rejected = tmp_path / "rejected.jsonl"
    path = write_corpus(tmp_path / "out", Corpus.records(records), rejected=rejected, **options)
    stored = [(sample["tgt"], sample["negative"]) for sample in export_samples(path)]
    assert stored == [lists[index] for index in kept_indices]
    assert json.loads(rejected.read_text().splitlines()[-1])["sample"]["negative"] == ["e", " "]
    if "duplicates" in filters:
        records.append({"query": "a a", "pos": ["b"], "neg": ["c d e"]})
        write_corpus(path, Corpus.records(records), mode="append", **options)
        assert len(export_samples(path)) == len(kept_indices) + 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"neg_scores": [0.5]}, "line 2: neg_scores has 1 values for 2 texts"),
        ({"neg_scores": [0.5, None]}, "line 2: neg_scores holds a value that is missing"),
        ({"neg": ["h", None]}, "line 2: neg holds a null"),
        ({"pos": "g"}, "line 2"),
    ],
)
def test_invalid_record_is_located(tmp_path, tokenizer, change, message):
    file = save_records(tmp_path / "a.jsonl", [FLAG_RECORDS[1], FLAG_RECORDS[1] | change])
    with pytest.raises(InputError, match=message):
        write_corpus(tmp_path / "out", Corpus.records(file), tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a", "answer": ["b", "c"]}, "answer.1"),
        ({"query": "a", "answer": ["b", "c"], "labels": [2, 0]}, "graded relevance"),
        ({"query": "a", "pos": '["b"]', "neg": '["c"]'}, "holds a list as one text"),
    ],
)
def test_ambiguous_list_raises(tmp_path, tokenizer, record, message):
    with pytest.raises(InputError, match=message):
        write_corpus(tmp_path / "out", Corpus.records([record]), tokenizer=tokenizer)
