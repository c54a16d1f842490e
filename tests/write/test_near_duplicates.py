"""`Filters.near_duplicates`, and the file of rejected records."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from shardstream import Chat, Corpus, Filters, InputError, OptionError, Vocabulary, Writer
from shardstream.ingest import line_ranges, splits
from shardstream.write import near_duplicates, pipeline
from shardstream.write.near_duplicates import NearDuplicateIndex
from shardstream.write.shards import ShardSink
from tests.support import read_samples, write_corpus, write_samples

CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEAR = Filters(near_duplicates=0.7)
WORDS = [consonant + vowel + end for consonant in "bdklmnst" for vowel in "aeiou" for end in "nrst"]
TOKENIZER = Vocabulary(lowercase=True)
TOKENIZER.extend(WORDS + [f"{word}{mark}" for word in WORDS for mark in ",!"] + ["a", "b", "c"])


def make_text(rng, word_count=40):
    return " ".join(rng.choices(WORDS, k=word_count))


def make_records(count):
    """Return records, of which every third is an edited copy of an earlier one."""
    rng = random.Random(0)
    records = []
    for index in range(count):
        record = {"src": make_text(rng), "tgt": make_text(rng)}
        if index % 3 == 2:
            record = dict(records[rng.randrange(index // 3 + 1) * 3])
            record["src"] = f"{record['src'].upper()}, {rng.choice(WORDS)}!"
        records.append(record | {"id": index})
    return records


def read_ids(path):
    return [sample["id"] for sample in read_samples(path)]


def read_entries(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("tokenizer", [None, TOKENIZER])
def test_edited_copies_are_dropped_also_in_an_append(tmp_path, tokenizer):
    records = make_records(90)
    expected = [index for index in range(90) if index % 3 != 2]
    options = {"tokenizer": tokenizer, "filters": NEAR}
    assert read_ids(write_samples(tmp_path / "all", records, **options)) == expected
    write_samples(tmp_path / "parts", records[:2], tokenizer=tokenizer)
    for part in (records[2:50], records[50:], records[2:3]):
        write_samples(tmp_path / "parts", part, mode="append", **options)
    assert read_ids(tmp_path / "parts") == expected


def test_a_filtered_sample_hides_no_near_duplicate(tmp_path):
    ids = list(range(100, 160))
    samples = [{"src": [*ids, 7, 8], "id": 0}, {"src": ids, "id": 1}, {"src": ids[1:], "id": 2}]
    filters = Filters(near_duplicates=0.8, max_length=60)
    assert read_ids(write_samples(tmp_path, samples, filters=filters)) == [1]


def test_the_index_does_not_depend_on_batches_and_keeps_a_similar_sample(monkeypatch):
    monkeypatch.setattr(near_duplicates, "_MERGE_ENTRIES", 50)
    rng = np.random.default_rng(0)
    # Variants of few templates fill the buckets, and have similarities around the threshold.
    signatures = rng.integers(1, 2**16, (3, 128), np.uint16)[rng.integers(0, 3, 600)]
    is_changed = rng.random(signatures.shape) < rng.uniform(0.05, 0.3, (600, 1))
    signatures[is_changed] = rng.integers(1, 2**16, is_changed.sum())
    results = []
    for batch_count in (1, 7, 40):
        index = NearDuplicateIndex(0.8)
        results.append(
            np.concatenate([index.add(b) for b in np.array_split(signatures, batch_count)])
        )
        index.close()
    assert all((result == results[0]).all() for result in results)
    similarities = (signatures[:, None] == signatures).mean(axis=2)
    has_kept_match = (np.tril(similarities >= 0.8, -1) & ~results[0]).any(axis=1)
    assert has_kept_match[results[0]].all()
    assert results[0][has_kept_match].mean() > 0.9


@pytest.mark.parametrize("is_appended", [False, True])
def test_chats_are_not_duplicates_by_their_system_message_or_earlier_turns(tmp_path, is_appended):
    rng = random.Random(0)
    system = make_text(rng, 300)

    def make_chat(*texts):
        roles = ["system", *["user", "assistant"] * 2]
        messages = [{"role": r, "content": t} for r, t in zip(roles, [system, *texts], strict=True)]
        return {"messages": messages}

    question = make_text(rng, 80)
    chats = [
        make_chat(question, "One", "More", "Two"),
        make_chat("Is it late?", "No", "Why?", "It is noon"),
        make_chat("Where are we?", "Here", "And then?", "There"),
        make_chat(f"{question} please", "One", "More", "Two"),
    ]
    options = {"tokenizer": CHAT_TOKENIZER, "chat": Chat(split_turns=True), "filters": NEAR}
    if is_appended:
        write_samples(tmp_path, chats[:2], **options)
        write_samples(tmp_path, chats[2:], mode="append", **options)
    else:
        write_samples(tmp_path, chats, **options)
    assert len(read_samples(tmp_path)) == 6


@pytest.mark.parametrize("threshold", [0, 1.5, True, "0.8", float("nan")])
def test_an_invalid_threshold_raises(threshold):
    with pytest.raises(OptionError, match="similarity"):
        Filters(near_duplicates=threshold)


@pytest.fixture
def noisy_file(tmp_path):
    """A JSON Lines file, with the reason for which each dropped line is dropped."""
    lines = [json.dumps(record) for record in make_records(1200)]
    reasons = {index + 1: "near_duplicate" for index in range(2, 1200, 3)}
    for line, reason, text in [
        (5, "empty", '{"src": " ", "tgt": "Größe", "id": 4}'),
        (302, "duplicate", lines[0]),
        (602, "where", '{"src": "a", "tgt": "b", "id": -1}'),
        (1001, "bad", '{"src": "a", '),
        (1100, "bad", '{"src": "a", "id": 1}'),
    ]:
        lines[line - 1] = text
        reasons[line] = reason
    (tmp_path / "in.jsonl").write_text("\n".join(lines) + "\n")
    return tmp_path / "in.jsonl", reasons


def write_noisy_file(file, output_directory, **options):
    corpus = Corpus.records(file, {"src": "src", "tgt": "tgt", "id": "id"}, skip_bad=True)
    filters = Filters(near_duplicates=0.7, duplicates=True, where="id >= 0")
    rejected = output_directory.with_suffix(".jsonl")
    options |= {"filters": filters, "rejected": rejected, "block_samples": 32}
    with Writer(output_directory, tokenizer=TOKENIZER, **options) as writer:
        writer.write_all(corpus)
    return read_entries(rejected), writer.manifest


def test_each_dropped_record_is_listed_however_the_write_runs(noisy_file, tmp_path, monkeypatch):
    file, reasons = noisy_file
    entries, manifest = write_noisy_file(file, tmp_path / "sequential")
    assert sorted((e["line"], e["reason"]) for e in entries) == sorted(reasons.items())
    assert {entry["file"] for entry in entries} == {str(file)}
    assert Counter(entry["reason"] for entry in entries) == manifest.filtered
    assert "not JSON" in entries[0]["error"]
    assert '"tgt":"Größe"' in (tmp_path / "sequential.jsonl").read_text()

    monkeypatch.setattr(splits, "MIN_SPLIT_BYTES", 60_000)
    monkeypatch.setattr(line_ranges, "CHUNK_BYTES", 10_000)
    with ThreadPoolExecutor(3) as executor:
        for name, options in [("one", {}), ("three", {"executor": executor, "processes": 3})]:
            split_entries, split_manifest = write_noisy_file(file, tmp_path / name, **options)
            assert len(split_manifest.shards) > 2
            assert split_entries == entries
            assert read_samples(tmp_path / name) == read_samples(tmp_path / "sequential")


def test_an_interrupted_write_continues_with_the_same_result(noisy_file, tmp_path, monkeypatch):
    file, _ = noisy_file
    monkeypatch.setattr(pipeline, "TEXT_TASK_BYTES", 30_000)
    expected, manifest = write_noisy_file(file, tmp_path / "expected", shard_bytes=15_000)
    finish_shard = ShardSink.finish_shard
    calls = []

    def interrupt_fourth_shard(sink, is_last):
        calls.append(is_last)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return finish_shard(sink, is_last)

    monkeypatch.setattr(ShardSink, "finish_shard", interrupt_fourth_shard)
    with pytest.raises(KeyboardInterrupt):
        write_noisy_file(file, tmp_path / "out", shard_bytes=15_000)
    entries, resumed = write_noisy_file(file, tmp_path / "out", shard_bytes=15_000)
    assert len(calls) == len(manifest.shards) + 1
    assert (entries, resumed.filtered) == (expected, manifest.filtered)
    assert read_samples(tmp_path / "out") == read_samples(tmp_path / "expected")


def test_rows_that_reading_drops_are_listed(tmp_path):
    file = tmp_path / "in.tsv"
    rows = ["text\tlabel", "a\t0", "b\t-1", "text\tlabel", "c\t1", "d\t2\tx", "e\t2", "f\t-", "\t"]
    file.write_text("\n".join(rows))
    corpus = Corpus.records(file, {"src": "text"}, label="label", skip_bad=True)
    with Writer(tmp_path / "out", rejected=tmp_path / "rejected.jsonl", shuffle=True) as writer:
        writer.write_all(corpus)
    entries = read_entries(tmp_path / "rejected.jsonl")
    assert sorted(entry["line"] for entry in entries) == [3, 4, 6, 8]
    assert Counter(entry["reason"] for entry in entries) == writer.manifest.filtered


def test_samples_from_python_are_numbered_and_listed_if_none_is_left(tmp_path):
    rejected = tmp_path / "new" / "rejected.jsonl"
    options = {"tokenizer": TOKENIZER, "filters": Filters(min_length=5), "rejected": rejected}
    with pytest.raises(InputError, match="All 3"):
        write_corpus(
            tmp_path / "out", [{"src": "a"}, pa.table({"src": ["b"]}), {"src": "c"}], **options
        )
    assert read_entries(rejected) == [
        {"file": None, "line": line, "reason": "too_short", "sample": {"src": text}}
        for line, text in enumerate("abc", 1)
    ]


def test_rejected_does_not_overwrite_an_input(noisy_file, tmp_path):
    file, _ = noisy_file
    with pytest.raises(OptionError, match="would overwrite"):
        write_corpus(tmp_path / "out", Corpus.records(file), rejected=file)
