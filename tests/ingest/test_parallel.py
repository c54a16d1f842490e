import gzip
import os
import random
import sys
import threading

import pytest

from shardstream import Corpus, InputError
from shardstream.ingest import pipes
from shardstream.ingest.lines import MAX_RECORD_BYTES
from tests.processes import run_cli, run_process
from tests.support import read_corpus_rows, read_samples


@pytest.fixture
def read_pair(tmp_path):
    def read_pair(src, tgt, **options):
        (tmp_path / "a.txt").write_bytes(src)
        (tmp_path / "b.txt").write_bytes(tgt)
        return read_corpus_rows(Corpus.parallel(tmp_path / "a.txt", tmp_path / "b.txt", **options))

    return read_pair


@pytest.mark.parametrize(
    "src",
    [b"1 2\n3\n", b"1 2\n3", b"1 2\r\n3\r\n", b"\xef\xbb\xbf1 2\n3\n", b" 01\t 2 \n3\n\n \r\n"],
)
def test_ids_are_parsed_with_any_line_end_and_whitespace(read_pair, src):
    assert read_pair(src, b"4\n5", ids=True) == [([1, 2], [4]), ([3], [5])]


@pytest.mark.parametrize("seed", range(3))
def test_ids_of_every_width_match_python_int(read_pair, seed):
    rng = random.Random(seed)
    max_digits = [8, 12, 18][seed]
    words = [
        [str(rng.randrange(10**max_digits))[: rng.randint(1, max_digits)] for _ in range(n % 9)]
        for n in range(9000)
    ]
    words += [["0" * 30 + "7", str(2**63 - 1), "99999999", "100000000"]]
    data = "\n".join(map(" ".join, words)).encode()
    assert read_pair(data, data, ids=True) == [(list(map(int, row)),) * 2 for row in words]


def test_only_a_newline_ends_a_line(read_pair):
    line = "a\rb\u2028c\x85d\x0ce\0f"
    assert read_pair(f"{line}\nx\n".encode(), b"1\n2\n") == [(line, "1"), ("x", "2")]


def test_sides_stay_aligned_across_reads(read_pair):
    pairs = [(f"{i} " + "é" * (i % 200), str(i)) for i in range(60_000)]
    assert read_pair(*("\r\n".join(side).encode() for side in zip(*pairs, strict=True))) == pairs


@pytest.mark.parametrize("word", ["-1", "1.0", "x", "0x1F", "1,2", "9" * 19, "1" * 5000, "1\r2"])
def test_invalid_id_error_has_file_and_line(read_pair, word):
    valid_lines = b"1 2 3\n" * 200_000
    with pytest.raises(InputError, match=r"b.txt, line 200,001: .* is not an id"):
        read_pair(valid_lines + b"1\n", valid_lines + f"5 {word}\n".encode(), ids=True)


@pytest.mark.parametrize(
    ("src", "message"),
    [
        (b"a\nb\nc\n", "a.txt has 3 lines but .*b.txt has 2 lines"),
        (b"", "a.txt has 0 lines but .*b.txt has 2 lines"),
        (b"a\n\xe9\n", "a.txt, line 2: the byte 0xe9"),
        (b"a\r" * 2**21 + b"\nb", r"a.txt ends some lines in \\r and others in"),
        (b"a\n" + b"x" * (MAX_RECORD_BYTES + 1), "a.txt, line 2: the record is longer"),
    ],
    ids=range(5),
)
def test_invalid_file_error_has_its_name(read_pair, src, message):
    with pytest.raises(InputError, match=message):
        read_pair(src, b"1\n2\n")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "gb18030"])
def test_another_encoding_is_read_when_it_is_named(read_pair, encoding):
    data = "é\r\nü\n".encode(encoding)
    assert read_pair(data, data, encoding=encoding) == [("é", "é"), ("ü", "ü")]
    with pytest.raises(InputError, match=r"line 1: .* (not utf-8|UTF-16).*(with|Pass) encoding"):
        read_pair(data, data)


def test_late_decode_error_has_its_line(read_pair):
    valid_lines = "éé\n".encode() * 700_001
    with pytest.raises(InputError, match="line 700,002: the byte 0xc3"):
        read_pair(valid_lines + b"\xc3", valid_lines + b"a")


def test_corpora_concatenate_in_order_and_each_must_be_aligned(tmp_path):
    for name, text in {"a.de": "1", "a.en": "A", "a.e.de": "2\n3", "a.e.en": "B\nC"}.items():
        (tmp_path / name).write_text(text)
    merged = [("1", "A"), ("2", "B"), ("3", "C")]
    assert read_corpus_rows(Corpus.parallel(tmp_path / "*.de", tmp_path / "*.en")) == merged
    src = [tmp_path / "a.de", tmp_path / "a.e.de"]
    tgt = [tmp_path / "a.en", tmp_path / "a.e.en"]
    assert read_corpus_rows(Corpus.parallel(src, tgt)) == merged
    with pytest.raises(InputError, match=r"a\.de has 1 lines but .*a\.e\.en has 2"):
        read_corpus_rows(Corpus.parallel(src, [tgt[1], tgt[1]]))
    with pytest.raises(InputError, match="different orders"):
        Corpus.parallel(src, tgt[::-1])
    with pytest.raises(InputError, match=r"2 source files.*1 target"):
        Corpus.parallel(src, tgt[0])
    with pytest.raises(InputError, match="0 target"):
        Corpus.parallel(src, [])


def test_one_program_can_feed_two_named_pipes_in_either_order(tmp_path):
    def feed_pipes():
        with open(tmp_path / "tgt", "w") as tgt, open(tmp_path / "src", "w") as src:
            for i in range(50_000):
                print(i, i, file=src)
                print(i, file=tgt)

    os.mkfifo(tmp_path / "src")
    os.mkfifo(tmp_path / "tgt")
    threading.Thread(target=feed_pipes, daemon=True).start()
    corpus = Corpus.parallel(tmp_path / "src", tmp_path / "tgt", ids=True)
    assert corpus.get_progress() is None
    assert read_corpus_rows(corpus) == [([i, i], [i]) for i in range(50_000)]


@pytest.mark.parametrize("uses_stdin", [False, True])
def test_one_pipe_may_be_filled_before_the_other_is_opened(tmp_path, monkeypatch, uses_stdin):
    # The first pipe overflows the memory buffer, and the limit on buffered bytes several times.
    monkeypatch.setattr(pipes, "_MEMORY_BYTES", 20_000)
    monkeypatch.setattr(pipes, "_STALL_SECONDS", 0.01)
    expected = [(f"source {i}", f"target {i}") for i in range(50_000)]
    source_path = tmp_path / "src.gz"
    os.mkfifo(source_path)
    if uses_stdin:
        read_descriptor, target = os.pipe()
        monkeypatch.setattr(sys, "stdin", os.fdopen(read_descriptor))
    else:
        target = tmp_path / "tgt"
        os.mkfifo(target)

    def feed_pipes():
        with open(target, "w") as file:
            file.writelines(f"{text}\n" for _, text in expected)
        with gzip.open(source_path, "wt") as file:
            file.writelines(f"{text}\n" for text, _ in expected)

    threading.Thread(target=feed_pipes, daemon=True).start()
    assert read_corpus_rows(Corpus.parallel(source_path, "-" if uses_stdin else target)) == expected


def test_standard_input_and_process_substitution_are_read(tmp_path):
    command = f"{sys.executable} -m shardstream write {tmp_path}/a --ids --src - --tgt <(echo 3)"
    run_process("bash", "-c", command, stdin="1 2\n")
    flags = ["--input", "-", "--format", "jsonl"]
    run_cli("write", tmp_path / "b", *flags, stdin='{"tgt": [3], "src": [1, 2]}')
    expected = [{"src": [1, 2], "tgt": [3]}]
    assert read_samples(tmp_path / "a") == read_samples(tmp_path / "b") == expected
