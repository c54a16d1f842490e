import gzip
import json
import os
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster

from shardstream import (
    Corpus,
    DamagedDataError,
    Filters,
    InputError,
    ShardDataset,
    Vocabulary,
    Writer,
)
from shardstream.format.wire import compress, decompress
from shardstream.ingest import line_ranges, splits
from shardstream.ingest.stats import ReadStats
from shardstream.write.pool import Pool
from tests.processes import run_cli
from tests.support import (
    assert_each_once,
    read_corpus_rows,
    read_file_bytes,
    read_samples,
    write_corpus,
)

SIDES = {"src": "a", "tgt": "b"}


@pytest.fixture(autouse=True)
def small_splits(monkeypatch):
    """Workers in other processes keep the real size of a chunk, so only threads can read these."""
    monkeypatch.setattr(splits, "MIN_SPLIT_BYTES", 20_000)
    monkeypatch.setattr(line_ranges, "CHUNK_BYTES", 2000)


@pytest.fixture
def large_splits(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(splits, "MIN_SPLIT_BYTES", line_ranges.CHUNK_BYTES)


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster:
        yield cluster


def make_files(directory, count=5000, src_length=9):
    """Write the same pairs in each format. A tenth of them are duplicates."""
    rng = random.Random(0)
    pairs = [
        [" ".join(map(str, rng.choices(range(99), k=n))) for n in (src_length, 2)]
        for _ in range(count)
    ]
    pairs[9::10] = pairs[: count // 10]
    sides = list(map(list, zip(*pairs, strict=True)))
    (directory / "a").write_bytes(("\ufeff" + "\r\n".join(sides[0])).encode())
    (directory / "b").write_text("\n".join(sides[1]) + "\n\n")
    pq.write_table(pa.table(sides, ["a", "b"]), directory / "c.parquet", row_group_size=count // 7)
    records = [
        json.dumps({"a": a, "b": b}, indent=n % 50 == 7 or None) for n, (a, b) in enumerate(pairs)
    ]
    (directory / "c.jsonl").write_text("\n".join(records))
    (directory / "c.tsv").write_text(
        "title\na\tb\tc\n" + "".join(f'{a}\t{b}\t5" long\n' for a, b in pairs)
    )
    (directory / "c.csv").write_text("".join(f"{a},{b}\n" for a, b in pairs))
    for file_index in range(10):
        text = "\n".join(records[file_index * count // 10 : (file_index + 1) * count // 10])
        (directory / f"{file_index}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    return [{"src": list(map(int, a.split())), "tgt": list(map(int, b.split()))} for a, b in pairs]


CORPORA = {
    "lines": lambda directory, **ids: Corpus.parallel(directory / "a", directory / "b", **ids),
    "parquet": lambda directory, **ids: Corpus.records(directory / "c.parquet", SIDES, **ids),
    "jsonl": lambda directory, **ids: Corpus.records(directory / "c.jsonl", SIDES, **ids),
    "tsv": lambda directory, **ids: Corpus.records(directory / "c.tsv", SIDES, skip_rows=1, **ids),
    "csv": lambda directory, **ids: Corpus.records(
        directory / "c.csv", {"src": 1, "tgt": 2}, **ids
    ),
    "gzip": lambda directory, **ids: Corpus.records(directory / "*.gz", SIDES, **ids),
}


def list_splits(corpus):
    return (corpus.plan_splits(2**26, Pool().run_all, False) or (None, []))[1]


class CountingExecutor(ThreadPoolExecutor):
    """Counts the bytes that would cross the network."""

    transferred_bytes = 0

    def submit(self, function, *arguments):
        def call():
            result = function(*pickle.loads(sent := pickle.dumps(arguments)))
            self.transferred_bytes += len(sent) + len(pickle.dumps(result))
            return result

        return super().submit(call)


@pytest.mark.parametrize("duplicates", [False, True])
@pytest.mark.parametrize("corpus_format", CORPORA)
def test_splits_contain_every_record_once_and_any_executor_gives_the_same_bytes(
    tmp_path, corpus_format, duplicates
):
    expected, corpus = make_files(tmp_path), CORPORA[corpus_format](tmp_path, ids=True)
    expected = list({repr(pair): pair for pair in expected}.values()) if duplicates else expected
    filters = Filters(duplicates=duplicates)
    assert len(list_splits(corpus)) > 3
    assert read_samples(write_corpus(tmp_path / "one", corpus, filters=filters)) == expected
    with ThreadPoolExecutor(3) as threads:
        write_corpus(tmp_path / "many", corpus, filters=filters, processes=3, executor=threads)
    assert read_file_bytes(tmp_path / "many") == read_file_bytes(tmp_path / "one")
    serial = write_corpus(tmp_path / "serial", iter(corpus), filters=filters)
    split_manifest, serial_manifest = (
        json.loads((f / "manifest.json").read_text()) for f in (tmp_path / "one", serial)
    )
    assert all(
        split_manifest[key] == serial_manifest[key] for key in ("schema", "tokens", "filtered")
    )


def test_append_on_several_processes_drops_the_samples_that_are_stored(
    tmp_path, large_splits, worker_processes
):
    pairs = list({repr(pair): pair for pair in make_files(tmp_path, src_length=85)}.values())
    corpus = CORPORA["lines"](tmp_path, ids=True)
    assert len(list_splits(corpus)) > 3
    write_corpus(tmp_path / "out", pairs[::2])
    filters = Filters(duplicates=True)
    write_corpus(tmp_path / "out", corpus, filters=filters, mode="append", processes=2)
    assert read_samples(tmp_path / "out") == pairs[::2] + pairs[1::2]


def test_only_one_tokenizer_per_worker_and_no_samples_are_transferred(tmp_path, large_splits):
    (tmp_path / "a").write_text("".join(f"{n} " * 60 + "\n" for n in range(20_000)))
    (vocabulary := Vocabulary()).extend(map(str, range(20_000)))
    with CountingExecutor(1) as executor:
        write_corpus(
            tmp_path / "out",
            Corpus.parallel(tmp_path / "a"),
            tokenizer=vocabulary,
            executor=executor,
        )
    shards = len(list(tmp_path.glob("out/shard-*")))
    assert shards > 20
    assert (
        executor.transferred_bytes
        < 2 * len(compress(pickle.dumps(vocabulary))) + 200_000 + 5000 * shards
    )


def test_random_lines_are_split_without_loss(tmp_path, monkeypatch):
    rng = random.Random(0)
    for _ in range(60):
        monkeypatch.setattr(line_ranges, "CHUNK_BYTES", rng.choice([7, 64, 300]))
        monkeypatch.setattr(splits, "MIN_SPLIT_BYTES", rng.choice([20, 400]))
        count, sizes = rng.randint(100, 200), rng.choice([[0, 1, 9], [0, 3, 500], [6]])
        if 500 in sizes:  # each of these lines spans many chunks and splits
            count //= 5
        for name in "ab":
            lines = ["é" * rng.choice(sizes) for _ in range(count - 1)]
            (tmp_path / name).write_text(
                "\n".join([*lines, "x"]) + rng.choice(["", "\n", "\n\n"]) * (name == "a")
            )
        corpus = Corpus.parallel(tmp_path / "a", tmp_path / "b")
        tables = [
            table for split in list_splits(corpus) for _, table in split.read_tables(ReadStats())
        ]
        assert read_corpus_rows(tables or corpus) == read_corpus_rows(corpus)


def test_a_file_too_large_for_one_worker_is_distributed_with_the_same_bytes(tmp_path):
    make_files(tmp_path)
    (tmp_path / "9.jsonl.gz").write_bytes(gzip.compress((tmp_path / "c.jsonl").read_bytes() * 5))
    (vocabulary := Vocabulary()).extend(map(str, range(99)))
    options = {"tokenizer": vocabulary, "shard_bytes": 50_000}
    corpus = Corpus.records(tmp_path / "*.gz", SIDES)
    with ThreadPoolExecutor(4) as threads:
        write_corpus(tmp_path / "many", corpus, executor=threads, processes=4, **options)
    assert read_file_bytes(tmp_path / "many") == read_file_bytes(
        write_corpus(tmp_path / "one", corpus, **options)
    )
    assert read_samples(tmp_path / "one/*.tar.zst") == read_samples(tmp_path / "one")
    next(tmp_path.glob("one/*_000001.tar.zst")).unlink()
    with pytest.raises(DamagedDataError, match=r"_000001\.tar\.zst is missing"):
        ShardDataset(tmp_path / "one/*.tar.zst")


def test_splits_and_single_samples_keep_their_order(tmp_path):
    expected, sample = make_files(tmp_path), {"src": [1], "tgt": [2]}
    with Writer(tmp_path / "out") as writer:
        for _ in range(2):
            writer.write(sample)
            writer.write_all(CORPORA["lines"](tmp_path, ids=True))
        writer.write(sample)
    assert read_samples(tmp_path / "out/*.tar.zst") == [
        sample,
        *expected,
        sample,
        *expected,
        sample,
    ]


@pytest.mark.parametrize("inaccessible", ["input", "output"])
def test_paths_that_workers_cannot_access_are_handled_by_the_writer(
    tmp_path, monkeypatch, caplog, inaccessible
):
    make_files(tmp_path)
    (vocabulary := Vocabulary()).extend(map(str, range(99)))
    corpus, path_fragment = (
        CORPORA["jsonl"](tmp_path),
        b"c.jsonl" if inaccessible == "input" else b"/outside",
    )

    class RemoteExecutor(ThreadPoolExecutor):
        def submit(self, call, function, key, packed, task):
            def change_path(data):
                return data.replace(path_fragment, path_fragment.upper())

            packed = packed and compress(change_path(decompress(packed, 2**30)))
            return super().submit(
                call, function, key, packed, pickle.loads(change_path(pickle.dumps(task)))
            )

    with RemoteExecutor(2) as executor:
        write_corpus(
            tmp_path / "outside", corpus, tokenizer=vocabulary, executor=executor, processes=2
        )
    assert read_file_bytes(tmp_path / "outside") == read_file_bytes(
        write_corpus(tmp_path / "one", corpus, tokenizer=vocabulary)
    )
    assert caplog.text.count("goes through this machine") == 1


@pytest.mark.parametrize(
    ("name", "good", "bad", "message"),
    [
        ("a", b"1 2 3 4 5 6", b"x", "line 3,001: 'x'"),
        ("a", b"1 2 3 4 5 6", b"\xff", "line 3,001: the byte"),
        ("a.tsv", b"1 2 3\t4 5 6", b"1", "line 3,001: the row has 1 column.*line 1 has 2"),
        ("a.tsv", b"1 2 3\t4 5 6", b'1\t"2"', "line 3,001: .*"),
        (
            "a.jsonl",
            b'{"a": "1 2", "b": "3"}',
            b'{"a": "1"}',
            "line 3,001: the record has no column",
        ),
        ("a.jsonl", b'{"a": "1 2", "b": "3"}', b"{oh}", "line 3,001: this is not JSON"),
    ],
)
def test_a_worker_names_the_line_of_bad_input_and_nothing_is_written(
    tmp_path, name, good, bad, message
):
    (file := tmp_path / name).write_bytes((good + b"\n") * 3000 + bad + (b"\n" + good) * 9000)
    fields = {"src": 1, "tgt": 2} if "tsv" in name else SIDES
    corpus = (
        Corpus.records(file, fields, ids=True) if "." in name else Corpus.parallel(file, ids=True)
    )
    with ThreadPoolExecutor(2) as threads, pytest.raises(InputError, match=message):
        write_corpus(tmp_path / "out", corpus, executor=threads, processes=2)
    assert not (tmp_path / "out").exists()


def test_parallel_files_of_unequal_length_are_rejected_with_their_lengths(tmp_path):
    (tmp_path / "a").write_text("1 2 3\n" * 20_000)
    (tmp_path / "b").write_text("1 2 3\n" * 12_345)
    with pytest.raises(InputError, match=r"20,000 lines but .* 12,345 lines"):
        write_corpus(tmp_path / "out", Corpus.parallel(tmp_path / "a", tmp_path / "b", ids=True))


@pytest.mark.parametrize("position", [0, 0.5])
def test_a_worker_whose_input_file_differs_raises(tmp_path, position):
    make_files(tmp_path)
    input_splits, data = (
        list_splits(Corpus.parallel(tmp_path / "a")),
        bytearray((tmp_path / "a").read_bytes()),
    )
    data[int(position * len(data)) + 9] ^= 1
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InputError, match="differs between machines"):
        [list(split.read_tables(ReadStats())) for split in input_splits]


def test_an_empty_split_is_not_reported_as_a_missing_shard(tmp_path):
    first, last = ("".join(f"{n} {side}\n" for n in range(9000)) for side in (5, 6))
    (tmp_path / "a").write_text(first * 2 + last)
    output_directory = write_corpus(
        tmp_path / "out",
        Corpus.parallel(tmp_path / "a", ids=True),
        filters=Filters(duplicates=True),
    )
    numbers = sorted(int(file.name[11:17]) for file in output_directory.glob("shard-*"))
    assert numbers[-1] >= len(numbers)
    assert_each_once(ShardDataset(output_directory / "*.tar.zst"), 18_000)


def test_storage_options_that_cannot_be_sent_stay_in_the_writer(tmp_path):
    make_files(tmp_path)
    (vocabulary := Vocabulary()).extend(map(str, range(99)))
    url, access = f"memory://{tmp_path}", {"storage_options": {"lock": threading.Lock()}}
    with ThreadPoolExecutor(2) as threads:
        write_corpus(
            url, CORPORA["lines"](tmp_path), tokenizer=vocabulary, executor=threads, **access
        )
    assert ShardDataset(url).num_samples == 5000


# The tests that use `cluster` come last, since it polls until the module ends.
@pytest.mark.parametrize("corpus_format", ["lines", "gzip"])
def test_other_processes_give_the_same_bytes(
    tmp_path, cluster, large_splits, worker_processes, corpus_format
):
    make_files(tmp_path, src_length=85)
    corpus, filters = CORPORA[corpus_format](tmp_path, ids=True), Filters(duplicates=True)
    assert len(list_splits(corpus)) > 3
    write_corpus(tmp_path / "one", corpus, filters=filters)
    with Client(cluster) as client:
        for name, executor in {"helpers": None, "dask": client.get_executor(pure=False)}.items():
            write_corpus(tmp_path / name, corpus, filters=filters, processes=2, executor=executor)
            assert read_file_bytes(tmp_path / name) == read_file_bytes(tmp_path / "one")


def test_a_dask_worker_may_die(tmp_path, cluster, large_splits):
    make_files(tmp_path, 20_000, src_length=45)
    (vocabulary := Vocabulary()).extend(map(str, range(50)))
    corpus = Corpus.parallel(tmp_path / "a", tmp_path / "b")
    write_corpus(tmp_path / "one", corpus, tokenizer=vocabulary)
    with Client(cluster) as client:
        pids = client.run(os.getpid)

        def kill_one(records):
            if records > 1500 and len(pids) == 2:
                os.kill(pids.popitem()[1], 9)

        corpus.on_progress = kill_one
        executor = client.get_executor(pure=False)
        write_corpus(
            tmp_path / "dask", corpus, tokenizer=vocabulary, executor=executor, processes=2
        )
    assert len(pids) == 1
    assert read_file_bytes(tmp_path / "dask") == read_file_bytes(tmp_path / "one")


@pytest.mark.usefixtures("large_splits")
def test_the_command_runs_on_a_scheduler(tmp_path, cluster):
    (tmp_path / "a").write_text("1 22 333 4444 55555\n" * 90_000)
    flags = ["--src", "a", "--ids"]
    run_cli("write", "here", *flags, "--processes", "1", cwd=tmp_path)
    with Client(cluster) as client:

        def count_executed_tasks():
            return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

        client.wait_for_workers(2, timeout=60)
        before = count_executed_tasks()
        run_cli("write", "there", *flags, "--scheduler", cluster.scheduler_address, cwd=tmp_path)
        assert count_executed_tasks() > before
    assert read_file_bytes(tmp_path / "there") == read_file_bytes(tmp_path / "here")
