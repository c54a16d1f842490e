import json
import sys
import time
from collections import Counter

import numpy as np
import psutil
import pyarrow as pa
import pytest

from shardstream import Filters, InputError, Vocabulary, Writer
from shardstream.encode.duplicates import SeenHashes
from tests.processes import run_cli, run_process
from tests.support import read_samples, write_samples


@pytest.mark.parametrize("seed", range(5))
def test_filters_equal_a_plain_loop_and_count_each_sample_once(tmp_path, seed):
    rng = np.random.default_rng(seed)
    pairs = [
        [rng.integers(2, size=n).tolist() for n in rng.integers(7, size=2)] for _ in range(900)
    ]
    kept, counts = [], Counter()
    for pair in pairs:
        short, long = sorted(map(len, pair))
        violations = {"empty": not short, "too_short": short < 2, "too_long": long > 5}
        violations |= {"ratio": long > 1.5 * short, "duplicate": pair in kept}
        counts[reason := next((name for name, fails in violations.items() if fails), None)] += 1
        kept += [pair] * (reason is None)
    filters = Filters(empty=True, min_length=2, max_length=5, max_ratio=1.5, duplicates=True)
    with Writer(tmp_path, filters=filters) as writer:
        for start, dtype in zip(
            range(0, 900, 300), (pa.uint8(), pa.int64(), pa.int32()), strict=True
        ):
            sides = zip(*pairs[start : start + 300], strict=True)
            writer.write_table(
                pa.table([pa.array(s, pa.list_(dtype)) for s in sides], ["src", "tgt"])
            )
    assert [list(sample.values()) for sample in read_samples(tmp_path)] == kept
    assert {**writer.manifest.filtered, None: len(kept)} == counts


def test_seen_hashes_equal_a_set():
    rng, seen, known = np.random.default_rng(0), SeenHashes(), set()
    for _ in range(200):
        hashes = rng.integers(1, 5000, size=rng.integers(100)).astype(np.uint64)
        expected = [i for i, h in enumerate(hashes.tolist()) if h not in known and not known.add(h)]
        assert np.flatnonzero(seen.add(hashes)).tolist() == expected
    assert sum(run.nbytes for run in seen._runs) == 8 * len(known)


def test_duplicates_are_detected_by_text_not_by_ids(tmp_path):
    samples = [{"src": "x", "tgt": "y"}, {"src": "y", "tgt": "x"}, {"src": "x", "tgt": "y"}]
    write_samples(
        tmp_path,
        samples,
        tokenizer=make_empty_vocabulary(),
        filters=Filters(duplicates=True, max_unknown=1),
    )
    assert read_samples(tmp_path) == [{"src": [1, 2], "tgt": [1, 2]}] * 2


def make_empty_vocabulary():
    (vocabulary := Vocabulary()).extend([])
    return vocabulary


def test_empty_text_is_dropped_by_default_and_keeping_nothing_is_an_error(tmp_path):
    blank = [{"src": " \u3000", "tgt": "a"}, {"src": "a", "tgt": ""}]
    write_samples(
        tmp_path / "a",
        [*blank, {"src": "a", "tgt": "b"}],
        tokenizer=make_empty_vocabulary(),
        filters=Filters(max_unknown=1),
    )
    assert len(read_samples(tmp_path / "a")) == 1
    with pytest.raises(InputError, match=r"All 2 samples were left out \(2 empty\)"):
        write_samples(tmp_path / "b", blank, tokenizer=make_empty_vocabulary())


def test_a_test_set_keeps_every_line_and_its_raw_text(tmp_path):
    make_empty_vocabulary().save(tmp_path)
    (file := tmp_path / "test.de").write_text("Ein  Haus \n\n \nBaum\n")
    flags = ["--tokenizer", tmp_path, "--keep-empty", "--keep-text", "src", "--max-unknown=1"]
    run_cli("write", tmp_path / "out", "--src", file, *flags)
    samples = read_samples(tmp_path / "out")
    assert [s["src_text"] for s in samples] == ["Ein  Haus ", "", " ", "Baum"]
    assert [s["src"] for s in samples] == [[1, 1, 2], [2], [2], [1, 2]]


def test_the_summary_and_the_manifest_count_each_filter(tmp_path):
    (file := tmp_path / "a.tsv").write_text("1\t2\n1\t2\n1 1 1\t2\n")
    flags = [
        "--field",
        "src=1",
        "--field",
        "tgt=2",
        "--ids",
        "--dedup",
        "--max-length",
        "2",
        "--max-ratio",
        "9",
    ]
    summary = run_cli("write", tmp_path / "out", "--input", file, *flags).stdout
    assert "1 duplicate" in summary
    assert "1 too long" in summary
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["filtered"] == {"duplicate": 1, "ratio": 0, "too_long": 1}


def test_workers_exit_when_their_writer_is_killed(tmp_path):
    program = f"""
import multiprocessing, os, pyarrow, shardstream.write.local_workers
shardstream.write.local_workers.MIN_REMAINING_SECONDS = 0
(vocabulary := shardstream.Vocabulary()).extend([])
writer = shardstream.Writer({str(tmp_path)!r}, tokenizer=vocabulary, processes=2)
for _ in range(30):
    writer.write_table(pyarrow.table({{"src": ["a " * 500] * 3000}}))
print(*(child.pid for child in multiprocessing.active_children()), flush=True)
os.kill(os.getpid(), 9)
"""
    # `run_process` returns only when every process that holds its pipes has ended.
    [pid] = map(
        int, run_process(sys.executable, "-c", program, check=False, timeout=60).stdout.split()
    )
    for _ in range(100):
        if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.1)
    pytest.fail("a worker outlived its writer")
