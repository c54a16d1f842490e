"""Filtering and counting bad records, test sets, copies and other samples."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from shardstream import Corpus, Filters, InputError, OptionError, ShardDataset, Stream, Vocabulary
from shardstream.condition import Condition
from shardstream.encode.exclusion import are_equal, normalize_texts
from shardstream.ingest import line_ranges, splits
from shardstream.write import shuffling
from tests.processes import run_command
from tests.support import (
    read_corpus_rows,
    read_file_bytes,
    read_samples,
    write_corpus,
    write_samples,
)

T5 = "--tokenizer=google-t5/t5-small"


@pytest.fixture
def write_filtered(tmp_path):
    """Write TSV rows with the command. Return the kept text of src, and the summary's counts."""

    def write_filtered(lines, *flags):
        (tmp_path / "in.tsv").write_text("\n".join(["de\ten\tscore\tdomain", *lines]))
        output_directory, common_flags = (
            tmp_path / "out",
            ["--overwrite", "--json", "--keep-text=src", "--processes=1", T5],
        )
        if not any("--where=score" in str(flag) for flag in flags):
            common_flags.append("--ignore=score")
        summary = json.loads(
            run_command(
                "write", output_directory, "--input", tmp_path / "in.tsv", *common_flags, *flags
            )
        )
        return [sample["src_text"] for sample in read_samples(output_directory)], summary[
            "filtered"
        ]

    return write_filtered


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("a.tsv", b"%d\t1", [b"1", b"1\t2\t3", b"\xff\t1", b"x\t1"]),
        ("a.csv", b"%d,1", [b'"1"2,3', b"1,2,3", b"1,\xe4"]),
        (
            "a.jsonl",
            b'{"a": "%d", "b": "1"}',
            [
                b'{"a": "1',
                b'{"a": "1"}',
                b"[",
                b'{"a": "\\ud83d", "b": "1"}',
                b'{"a": "\xff", "b": "1"}',
                b'{"a": {}, "b": "1"}',
            ],
        ),
    ],
)
@pytest.mark.parametrize("use_splits", [False, True])
def test_bad_records_are_skipped_listed_and_counted(
    tmp_path, monkeypatch, name, good, bad, use_splits
):
    if use_splits:
        monkeypatch.setattr(splits, "MIN_SPLIT_BYTES", 1000)
        monkeypatch.setattr(line_ranges, "CHUNK_BYTES", 200)
    bad_indices = sorted(random.Random(0).sample(range(1, 999), len(bad)))
    lines = [bad[bad_indices.index(n)] if n in bad_indices else good % n for n in range(999)]
    (file := tmp_path / name).write_bytes(b"\n".join(lines))
    fields = {"src": "a", "tgt": "b"} if "json" in name else {"src": 1, "tgt": 2}
    with pytest.raises(InputError, match="pass skip_bad=True"):
        read_corpus_rows(Corpus.records(file, fields, ids=True))
    output_directory = write_corpus(
        tmp_path / "out", Corpus.records(file, fields, ids=True, skip_bad=True, line_numbers=True)
    )
    rows = [(s["src"], s["file"], s["line"]) for s in read_samples(output_directory)]
    assert rows == [([n], name, n + 1) for n in range(999) if n not in bad_indices]
    summary = json.loads(run_command("info", output_directory, "--json"))
    assert summary["filtered"] == {"bad": len(bad)}
    assert {*summary["provenance"][0]["corpora"][0]["bad"]} == {
        f"{name}, line {n + 1}" for n in bad_indices
    }


def test_a_bad_line_also_drops_its_parallel_line(tmp_path):
    (tmp_path / "a").write_bytes("ä\n".encode() + b"\xe4\nc\nd\n")
    (tmp_path / "b").write_bytes(b"1\n2\n3\xff\n4\n")
    with pytest.raises(InputError, match="skip_bad=True") as caught:
        read_corpus_rows(Corpus.parallel(tmp_path / "a", tmp_path / "b"))
    assert "with encoding" not in str(caught.value)
    corpus = Corpus.parallel(tmp_path / "a", tmp_path / "b", skip_bad=True)
    assert (read_corpus_rows(corpus), corpus.read_stats.bad_locations) == (
        [("ä", "1"), ("d", "4")],
        ["a, line 2", "b, line 3"],
    )


def test_too_many_bad_records_stop_the_write(tmp_path):
    (tmp_path / "a").write_text("1\n" * 89 + "x\n" * 11)
    flags = "write", tmp_path / "out", "--src", tmp_path / "a", "--ids", "--skip-bad"
    with pytest.raises(InputError, match=r"11 of 100 records .* 1.00%.*with --max-bad.*line 90"):
        run_command(*flags)
    assert not (tmp_path / "out").exists()
    assert "a, line 90; a, line 91" in run_command(*flags, "--max-bad=0.2")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("test.en", "the  STREET .\nGROSSE STRASSE\n\n"),
        ("test.tsv", "x\tThe\u00a0street.\nGroße Straße\ty"),
        ("test.jsonl", '{"de": "große straße", "en": "the street."}'),
        (
            "test.sgm",
            '<doc docid="a"><seg id="1">The street.</seg><seg id="2">Große Straße</seg></doc>',
        ),
    ],
)
def test_a_test_set_is_excluded_whatever_the_case_and_spacing(write_filtered, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    lines = [
        "Die Straße.\tThe street.\t1\ta",
        "Große Straße\tMain road\t1\ta",
        "Ja\tThe street is.\t1\ta",
    ]
    assert write_filtered(lines, "--exclude", tmp_path / name) == (["Ja"], {"excluded": 2})


def test_copies_conditions_and_duplicates_are_each_counted_once(write_filtered):
    lines = ["Hotel\thotel \t1\tnews", "Ja\tNo\t0\tnews", "Ja\tYes\t0.9\tnews", "Ja\tYeah\t1\tnews"]
    lines += ["Nein\tNo\t\tnews", "Gut\tGood\t1\tweb", "\t\t1\tnews"]
    flags = "--drop-copies", "--dedup-on=src", "--where=score > 0.7", "--where=domain != 'web'"
    assert write_filtered(lines, *flags) == (
        ["Ja"],
        {"copy": 1, "duplicate": 1, "empty": 1, "where": 3},
    )


def test_a_pair_that_is_too_long_makes_no_later_pair_a_duplicate(write_filtered):
    lines = ["Ja\t" + "yes " * 30 + "\t1\ta", "Ja\tYes\t1\ta"]
    assert write_filtered(lines, "--dedup-on=src", "--max-length=9") == (
        ["Ja"],
        {"duplicate": 0, "too_long": 1},
    )


def test_line_numbers_make_no_duplicate_distinct(write_filtered):
    assert write_filtered(["Ja\tYes\t1\ta"] * 2, "--dedup", "--keep-line-numbers") == (
        ["Ja"],
        {"duplicate": 1},
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0 < n <= 2", [0, 1, 1]),
        ("not (n == -1 or s in ('b', 'c'))", [0, 0, 1]),
        ("a.b >= n and s not in ['a']", [0, 1, 0]),
    ],
)
def test_a_condition_compares_and_joins(text, expected):
    columns = {
        "n": np.array([-1, 1, 2]),
        "a.b": np.array([0.5, 1, 9]),
        "s": np.array([*"aba"], object),
    }
    assert Condition(text)(columns).tolist() == expected


@pytest.mark.parametrize(
    "text",
    ["", "n", "n = 1", "len(s) > 1", "n + 1 > 2", "1 > 0", "n in ()", "n is None", "(" * 999],
)
def test_an_unsupported_expression_raises_and_is_not_evaluated(text):
    with pytest.raises(OptionError, match="not a condition"):
        Filters(where=text)


def test_a_condition_needs_its_fields_and_their_kinds(tmp_path):
    for where, message in {
        "m > 1": "needs m",
        "src > 1": "needs src",
        "n == 'a'": "a string with a number",
    }.items():
        with pytest.raises(OptionError, match=message):
            write_samples(tmp_path, [{"src": [1], "n": 1}], filters=Filters(where=where))


def is_even(sample):
    return sample["n"] % 2 == 0 and len(sample["src"]) == 1


def test_a_function_keeps_samples_in_a_write_and_in_a_stream(tmp_path):
    samples, filters = (
        [{"src": [n], "n": n} for n in range(6)],
        Filters(keep=is_even, where="n > 0"),
    )
    assert read_samples(write_samples(tmp_path, samples, filters=filters)) == samples[2::2]
    stream = Stream.from_corpus(Corpus.records(samples, {"src": "src", "n": "n"}), filters=filters)
    assert sorted(sample["n"] for sample in stream) == [2, 4]


def test_a_shuffled_write_is_uniform_and_the_same_however_much_fits_in_memory(
    tmp_path, monkeypatch
):
    samples = [
        {"src": [n] * (n % 5), "n": n, "s": "é" * (n % 3), "f": np.ones((n % 2, 2), "f4")}
        for n in range(3000)
    ]
    in_memory = write_samples(tmp_path / "a", samples, shuffle=True)
    monkeypatch.setattr(shuffling, "RUN_BYTES", 20_000)
    monkeypatch.setattr("shardstream.write.writer.MAX_SLICE_BYTES", 5000)
    assert read_file_bytes(write_samples(tmp_path / "b", samples, shuffle=True)) == read_file_bytes(
        in_memory
    )
    shuffled = read_samples(in_memory)
    assert sorted(shuffled, key=lambda sample: sample["n"]) == read_samples(
        write_samples(tmp_path / "c", samples)
    )
    order = [sample["n"] for sample in shuffled]
    assert abs(np.corrcoef(order, range(3000))[0, 1]) < 0.06
    assert read_samples(write_samples(tmp_path / "d", samples, shuffle=True, seed=1)) != shuffled


def test_a_dataset_is_filtered_without_encoding_or_reencoded_from_its_text(tmp_path):
    texts = [
        ("Ja", "Yes", 0.9),
        ("Nein", "No", 0.1),
        ("Gut", "Good", 0.8),
        ("Danke", "Thanks", 1.0),
    ]
    samples = [{"src": a, "tgt": b, "score": score} for a, b, score in texts]
    bert, t5 = "google-bert/bert-base-cased", "google-t5/t5-small"
    first = write_samples(tmp_path / "first", samples, tokenizer=bert, keep_text=["src"])
    (tmp_path / "test.en").write_text("GOOD\n")
    run_command(
        "write",
        tmp_path / "a",
        "--input",
        first,
        "--where=score > 0.7",
        "--exclude",
        tmp_path / "test.en",
    )
    direct = write_samples(tmp_path / "b", samples[::3], tokenizer=bert, keep_text=["src"])
    actual, expected = (
        {n: d for n, d in read_file_bytes(f).items() if n != "manifest.json"}
        for f in (tmp_path / "a", direct)
    )
    assert actual == expected
    run_command("write", tmp_path / "c", "--input", first, f"--tokenizer=src={t5}")
    reencoded = write_samples(
        tmp_path / "d", samples, tokenizer={"src": t5, "tgt": bert}, keep_text=["src"]
    )
    assert read_samples(tmp_path / "c") == read_samples(reencoded)
    assert ShardDataset(tmp_path / "c").decode(read_samples(reencoded)[0]["tgt"]) == "Yes"
    with pytest.raises(OptionError, match="--keep-text tgt"):
        run_command("write", tmp_path / "e", "--input", first, T5)


def test_a_write_stops_at_mostly_unknown_tokens_and_at_ids_beyond_the_tokenizer(tmp_path):
    (vocabulary := Vocabulary()).extend(["a"])
    with pytest.raises(InputError, match=r"67% of the tokens of tgt are unknown.*max_unknown=1"):
        write_samples(tmp_path / "a", [{"src": "a b", "tgt": "a b c"}], tokenizer=vocabulary)
    with pytest.raises(InputError, match=r"src holds the id 32100, .* has only 32,100"):
        write_samples(
            tmp_path / "a", [{"src": [32099]}, {"src": [32100]}], tokenizer="google-t5/t5-small"
        )
    assert not (tmp_path / "a").exists()


def test_no_character_changes_its_signature_when_it_is_normalized():
    texts = pa.array([chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000])
    assert are_equal(texts, normalize_texts(texts)).all()


@pytest.mark.parametrize("text", ['"a"\t"Öl ""x"""\n', 'a ||| Öl "x"\n', 'O\u0308l "x"\n'])
def test_a_test_sets_rows_and_accents_match_however_they_are_written(
    write_filtered, tmp_path, text
):
    (tmp_path / "test.txt").write_text(text)
    lines = ['Öl "x"\tOil\t1\tb', "Ja\tYes\t1\tb"]
    assert write_filtered(lines, "--exclude", tmp_path / "test.txt") == (["Ja"], {"excluded": 1})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("test", '{"src": "Ja"}\n', "ends in .jsonl"),
        ("test.csv", "Q,A\nJa,Yes\n", "is read with the input's options"),
        ("test.xml", None, "test.xml"),
    ],
)
def test_an_unreadable_test_set_raises_with_the_reason(
    write_filtered, tmp_path, name, text, message
):
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        write_filtered(["Ja\tYes\t1\ta"], "--exclude", tmp_path / name)


def test_ids_are_excluded_though_the_tokenizer_changed_their_text(tmp_path):
    texts = ["Er kam nach Łódź und blieb dort sehr lange", "Na ja\u2026", "Ja"]
    first = write_samples(
        tmp_path / "a", [{"src": t} for t in texts], tokenizer="google-t5/t5-small"
    )
    (tmp_path / "test.de").write_text("\n".join(texts[:2]))
    run_command("write", tmp_path / "b", "--input", first, "--exclude", tmp_path / "test.de")
    assert read_samples(tmp_path / "b") == read_samples(first)[2:]


def test_a_float32_score_equals_its_decimal_literal(tmp_path):
    table = pa.table({"src": [[1], [2], [3]], "score": pa.array([0.7, 0.8, 0.1], pa.float32())})
    write_corpus(
        tmp_path / "a",
        Corpus.records(table, {"src": "src"}),
        filters=Filters(where="0.7 <= score <= 0.8"),
    )
    assert read_samples(tmp_path / "a") == [{"src": [1]}, {"src": [2]}]


def test_a_vocabulary_is_learned_from_a_datasets_kept_text(tmp_path):
    first = write_samples(
        tmp_path / "a",
        [{"src": "Łódź ja"}],
        tokenizer="google-t5/t5-small",
        keep_text=["src"],
        filters=Filters(max_unknown=1),
    )
    run_command("vocab", tmp_path / "words", "--input", first)
    assert "Łódź".encode() in b"".join(read_file_bytes(tmp_path / "words").values())


def test_a_datasets_copies_are_detected_by_its_kept_text(tmp_path):
    pairs = [{"src": "Das ist 猫", "tgt": "Das ist 犬"}, {"src": "Hotel", "tgt": "hotel"}]
    first = write_samples(
        tmp_path / "a", pairs, tokenizer="google-t5/t5-small", keep_text=["src", "tgt"]
    )
    run_command("write", tmp_path / "b", "--input", first, "--drop-copies")
    assert read_samples(tmp_path / "b") == read_samples(first)[:1]
