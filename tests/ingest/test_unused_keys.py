"""Every key of every record is used, is listed as ignored, or stops the write."""

import csv
import io
import json
import re
import shlex
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import Corpus, InputError, OptionError, Writer
from shardstream.ingest import files, line_ranges, splits
from shardstream.ingest.formats import json_files
from tests.processes import run_command
from tests.support import read_corpus_rows, read_samples

T5_FLAG = "--tokenizer=google-t5/t5-small"
CHAT_FLAG = "--tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ("jsonl", "json", "parquet", "arrow", "csv", "tar", "dicts", "table")
PROSE = "The ferry leaves the island at noon on every day but Sunday."
MESSAGES = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At noon."}]
SHAREGPT = [{"from": "human", "value": "Where?"}, {"from": "gpt", "value": "At the pier."}]


@pytest.fixture
def save_records(tmp_path, monkeypatch):
    """Return a function that stores records in one of `FORMATS`, and returns the source."""
    # Short reads make JSON Lines take the Arrow path after its first records.
    monkeypatch.setattr(files, "_READ_BYTES", 1000)

    def save_records(format_name, records):
        file = tmp_path / f"records.{format_name}"
        names = list(dict.fromkeys(key for record in records for key in record))
        if format_name == "dicts":
            return records
        if format_name == "jsonl":
            file.write_text("".join(json.dumps(record) + "\n" for record in records))
        elif format_name == "json":
            file.write_text("[" + ",\n".join(map(json.dumps, records)) + "]")
        elif format_name == "csv":
            with file.open("w", newline="") as stream:
                writer = csv.DictWriter(stream, names)
                writer.writeheader()
                writer.writerows(records)
        elif format_name == "tar":
            with tarfile.open(file, "w") as archive:
                for number, record in enumerate(records, 1):
                    data = json.dumps(record).encode()
                    member = tarfile.TarInfo(f"{number}.json")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
        else:
            table = pa.table({name: [record.get(name) for record in records] for name in names})
            if format_name == "table":
                return table
            if format_name == "parquet":
                pq.write_table(table, file, row_group_size=50)
            else:
                with pa.ipc.new_file(file, table.schema) as writer:
                    writer.write_table(table, 50)
        return file

    return save_records


def make_questions(count=130, **last_values):
    records = [{"question": f"Day {index}?", "answer": "Sunny."} for index in range(count)]
    records[-1] |= last_values
    return records


def get_ignored_keys(corpus):
    read_corpus_rows(corpus)
    return corpus.get_provenance().get("ignored", [])


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(
    ("name", "value"),
    [("rewardScore", 3), ("rationale", "Dry."), ("zq", PROSE), ("zq", 0.25), ("zq", False)],
)
def test_late_key_raises_with_its_location_unless_ignored(save_records, format_name, name, value):
    source = save_records(format_name, make_questions(**{name: value}))
    number = 131 if format_name == "csv" else 130
    with pytest.raises(InputError, match=rf"\w+ {number}: the key '(json\.)?{name}'.*ignore="):
        read_corpus_rows(Corpus.records(source, skip_bad=True))
    corpus = Corpus.records(source, ignore=[name])
    assert len(read_corpus_rows(corpus)) == 130
    assert [key.removeprefix("json.") for key in get_ignored_keys(corpus)] == [name]


@pytest.mark.parametrize("format_name", FORMATS)
def test_metadata_and_empty_values_are_listed(save_records, format_name):
    metadata = {"prompt_id": "a7", "url": "x.org/1", "notes": PROSE, "zq": "fold 3", "hint": ""}
    source = save_records(format_name, make_questions(**metadata))
    ignored_keys = get_ignored_keys(Corpus.records(source))
    assert [key.removeprefix("json.") for key in ignored_keys] == sorted(metadata)


def test_known_key_is_checked_in_every_run_of_the_arrow_path(save_records):
    records = [record | {"zq": {"parts": ["short"]}} for record in make_questions()]
    records[99]["zq"] = {"parts": ["short", PROSE]}
    for format_name in ("jsonl", "parquet"):
        with pytest.raises(InputError, match="100: the key 'zq'"):
            read_corpus_rows(Corpus.records(save_records(format_name, records)))


@pytest.mark.parametrize("format_name", FORMATS)
def test_explicit_fields_list_all_other_keys(save_records, format_name):
    source = save_records(format_name, make_questions(score=0.5))
    prefix = "json." if format_name == "tar" else ""
    corpus = Corpus.records(source, {"src": f"{prefix}question"})
    assert get_ignored_keys(corpus) == [f"{prefix}answer", f"{prefix}score"]


@pytest.mark.parametrize(
    ("records", "name", "line"),
    [
        ([{"messages": MESSAGES, "images": ["pier.png"]}], "images", 1),
        ([{"question": "ferry", "answer": "At noon.", "score": 0.3}], "score", 1),
        (make_questions(context="It rained."), "context", 130),
        (
            [{"prompt": "1", "completion": "2"}] * 110
            + [{"prompt": "1", "completion": "3", "label": False}],
            "label",
            111,
        ),
    ],
)
def test_suggested_ignore_flag_works_and_is_summarized(save_file, tmp_path, records, name, line):
    arguments = "write", tmp_path / "out", "--input", save_file("a.jsonl", records), CHAT_FLAG
    with pytest.raises(InputError, match=f"a.jsonl, line {line}: the key '{name}'") as caught:
        run_command(*arguments)
    flags = shlex.split(re.search(r"pass (--ignore \w+)", str(caught.value))[1])
    assert re.search(rf"^ignored +{name}$", run_command(*arguments, *flags), re.MULTILINE)


def test_ignore_hides_a_column_from_inference(read_records):
    record = {"question": "When?", "context": PROSE, "answer": "At noon."}
    with pytest.raises(InputError, match=r"ignore=\['context'\]"):
        read_records("a.jsonl", [record])
    assert read_records("a.jsonl", [record], ignore="Context") == [("When?", "At noon.")]
    [(chat,)] = read_records("a.jsonl", [{"messages": MESSAGES, "system": "Hi"}], ignore="system")
    assert json.loads(chat) == MESSAGES


def test_ignore_that_matches_nothing_raises(save_file, tmp_path):
    file = save_file("a.jsonl", make_questions(url="x.org"))
    with pytest.raises(OptionError, match=r"--ignore names 'uri'.*are: url"):
        run_command("write", tmp_path / "out", "--input", file, T5_FLAG, "--ignore=uri")
    with pytest.raises(OptionError, match="both selected"):
        Corpus.records(file, {"src": "question"}, ignore="question")
    with pytest.raises(OptionError, match="--ignore requires --input"):
        run_command("write", tmp_path / "out", "--src", file, T5_FLAG, "--ignore=url")


def test_filter_uses_a_key_and_a_test_set_may_have_any(save_file, tmp_path):
    chats = save_file("a.jsonl", [{"messages": MESSAGES, "score": score} for score in (0.2, 0.9)])
    run_command("write", tmp_path / "chats", "--input", chats, CHAT_FLAG, "--where=score > 0.5")
    assert len(read_samples(tmp_path / "chats")) == 1
    train_file = save_file("train.jsonl", make_questions(3))
    test_file = save_file("test.jsonl", [{"question": "Day 1?", "answer": "Wet.", "score": 0.5}])
    run_command("write", tmp_path / "out", "--input", train_file, T5_FLAG, "--exclude", test_file)
    assert len(read_samples(tmp_path / "out")) == 2


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"prompt": "When?", "messages": MESSAGES}, "prompt"),
        ({"instruction": "Add.", "output": "3", "text": "### Task\nAdd.\n### Reply\n3"}, "text"),
        ({"problem": "6 * 7?", "solution": "It is 42.", "answer": "42"}, "answer"),
    ],
)
def test_column_that_repeats_used_text_is_listed(record, name):
    assert get_ignored_keys(Corpus.records([record])) == [name]
    with pytest.raises(InputError, match=f"record 2: the key '{name}'"):
        read_corpus_rows(Corpus.records([record, record | {name: PROSE}]))


@pytest.mark.parametrize("format_name", ["jsonl", "csv", "parquet"])
def test_score_of_two_sentences_is_the_label(save_records, format_name):
    scores = [4] * 120 + [0.5]
    records = [{"score": score, "sentence1": "a", "sentence2": "b"} for score in scores]
    rows = read_corpus_rows(Corpus.records(save_records(format_name, records)))
    assert rows == [("a", "b", float(score)) for score in scores]
    records[-1]["score"] = None
    with pytest.raises(InputError, match="score is missing"):
        read_corpus_rows(Corpus.records(save_records(format_name, records)))


def test_score_with_trailing_zeros_is_the_label(read_records):
    text = "score\ttext_a\ttext_b\n2.500\ta\tb\n0.2\tc\td\n"
    assert read_records("a.tsv", text) == [("a", "b", 2.5), ("c", "d", 0.2)]
    assert read_records("a.tsv", text, {"src": "text_a", "y": "score"}) == [("a", 2.5), ("c", 0.2)]


def test_keys_beside_a_streamed_list_are_checked(save_file, monkeypatch):
    monkeypatch.setattr(files, "_READ_BYTES", 200)
    monkeypatch.setattr(json_files, "_WRAPPER_MIN_CHARACTERS", 300)
    text = json.dumps({"version": 2, "data": make_questions(), "weights": [1, 0]}, indent=1)
    file = save_file("a.json", text)
    with pytest.raises(InputError, match="the key 'weights'"):
        read_corpus_rows(Corpus.records(file))
    assert get_ignored_keys(Corpus.records(file, ignore="weights")) == ["version", "weights"]


def test_files_of_different_styles_go_into_one_write(save_file, tmp_path):
    alpaca = save_file("a.jsonl", [{"instruction": "When?", "input": "", "output": "At noon."}])
    sharegpt = save_file("b.jsonl", [{"conversations": SHAREGPT}])
    second_chat = [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": "At the pier."},
    ]
    reference = save_file("c.jsonl", [{"messages": MESSAGES}, {"messages": second_chat}])
    run_command("write", tmp_path / "expected", "--input", reference, CHAT_FLAG)
    expected = read_samples(tmp_path / "expected")
    summary = run_command("write", tmp_path / "ab", "--input", alpaca, sharegpt, CHAT_FLAG)
    assert "completion=output" in summary
    assert "messages=conversations" in summary
    assert read_samples(tmp_path / "ab") == expected
    run_command("write", tmp_path / "ba", "--input", sharegpt, alpaca, CHAT_FLAG)
    assert read_samples(tmp_path / "ba") == expected[::-1]


def test_languages_keep_their_sides_in_later_files(save_file):
    sources = [save_file("a.csv", "de,en\nJa,Yes\n"), save_file("b.csv", "en,de\nNo,Nein\n")]
    assert read_corpus_rows(Corpus.records(sources)) == [("Ja", "Yes"), ("Nein", "No")]


def test_files_whose_fields_differ_raise(save_file):
    pairs = save_file("a.jsonl", [{"anchor": "boat", "positive": "ship"}])
    triplets = save_file("b.jsonl", [{"anchor": "sun", "positive": "star", "negative": "mud"}])
    with pytest.raises(InputError, match=r"b.jsonl, line 1: the key 'negative'"):
        read_corpus_rows(Corpus.records([pairs, triplets]))
    with pytest.raises(InputError, match=r"a.jsonl.*first file gives the fields negative, src"):
        read_corpus_rows(Corpus.records([triplets, pairs]))
    rows = read_corpus_rows(Corpus.records([triplets, pairs], ignore="negative"))
    assert rows == [("sun", "star"), ("boat", "ship")]


def test_workers_report_their_keys(save_file, tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "MIN_SPLIT_BYTES", 2000)
    monkeypatch.setattr(line_ranges, "CHUNK_BYTES", 500)
    monkeypatch.setattr(files, "_READ_BYTES", 500)
    records = [{"src": [5, index + 6], "tgt": [7]} for index in range(400)]
    records[250]["url"] = "x.org"
    records[390]["weight"] = 0
    sources = [save_file("a.jsonl", records), save_file("b.jsonl", [{"input": [5], "output": [8]}])]

    def write_splits(name, **options):
        with ThreadPoolExecutor(2) as pool, Writer(tmp_path / name, executor=pool) as writer:
            writer.write_all(Corpus.records(sources, **options))
        return writer.manifest

    with pytest.raises(InputError, match="line 391: the key 'weight'"):
        write_splits("refused")
    with pytest.raises(OptionError, match="'score'"):
        write_splits("unmatched", ignore=["weight", "score"])
    manifest = write_splits("out", ignore="weight")
    assert len(manifest.shards) > 1
    [corpus] = manifest.provenance[0]["corpora"]
    assert corpus["ignored"] == ["url", "weight"]
    assert corpus["other_columns"] == [{"src": "input", "tgt": "output"}]
