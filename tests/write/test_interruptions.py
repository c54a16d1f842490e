"""Writers that are killed, run out of space, or run concurrently."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import (
    Corpus,
    DatasetNotFoundError,
    ShardstreamError,
    StorageError,
    Vocabulary,
    Writer,
)
from shardstream.encode.encoder import Encoder
from shardstream.ingest import splits
from shardstream.write import directory_commit, pipeline
from tests.processes import run_process
from tests.programs import killed_write
from tests.support import make_pairs, read_file_bytes, read_samples, write_corpus, write_samples


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    for change in killed_write.SMALL_SIZE_PATCHES:
        monkeypatch.setattr(*change)


@pytest.fixture
def source(tmp_path):
    rng = random.Random(0)
    lines = [" ".join(map(str, rng.choices(range(999), k=rng.randint(1, 9)))) for _ in range(900)]
    (tmp_path / "ids").write_text("\n".join(lines + lines[::7]) + "\n")
    return tmp_path / "ids"


def try_read_samples(path):
    try:
        return read_samples(path)
    except DatasetNotFoundError:
        return None


@pytest.mark.parametrize("use_splits", [False, True])
@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_after_sigkill_the_old_or_new_dataset_opens_and_a_rerun_gives_the_same_bytes(
    tmp_path, source, mode, use_splits
):
    (tmp_path / "start").mkdir()
    if mode != "create":
        write_samples(tmp_path / "start", [{"src": [1]}, {"src": [2]}])
    reference = shutil.copytree(tmp_path / "start", tmp_path / "reference")
    killed_write.write(reference, source, mode, use_splits)
    old, new, seen = try_read_samples(tmp_path / "start"), read_samples(reference), []
    result = run_process(sys.executable, killed_write.__file__, tmp_path, source, mode, use_splits)
    *exit_codes, last_exit_code = map(int, result.stdout.split())
    assert (set(exit_codes), last_exit_code) == ({-signal.SIGKILL}, 0), result.stderr
    for kill_index in range(len(exit_codes)):
        output_directory = tmp_path / str(kill_index)
        seen.append(try_read_samples(output_directory))
        assert seen[-1] in (old, new)
        if seen[-1] == old:
            killed_write.write(output_directory, source, mode, use_splits)
        else:  # the next writer deletes obsolete files, even if it aborts
            Writer(output_directory, mode="append").abort()
        assert read_file_bytes(output_directory) == read_file_bytes(reference)
    assert old in seen
    assert new in seen


@pytest.fixture
def fill_disk(monkeypatch):
    """Run a write on a disk that is full from the fourth shard on."""

    def fill_disk(run_write):
        link, shards = os.link, []

        def link_until_full(temporary_path, path):
            shards.extend([path] * path.endswith(".tar.zst"))
            if len(shards) > 3:
                raise OSError(errno.ENOSPC, "No space left on device")
            link(temporary_path, path)

        with monkeypatch.context() as patch:
            patch.setattr(os, "link", link_until_full)
            with pytest.raises(StorageError, match="No space") as caught:
                run_write()
        assert "Run the write again" in caught.value.__notes__[0]

    return fill_disk


@pytest.fixture
def encode_calls(monkeypatch):
    calls, call = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *arguments: calls.append(1) or call(*arguments))
    return calls


@pytest.mark.parametrize("use_splits", [False, True])
def test_a_resumed_append_drops_the_samples_that_are_stored(
    tmp_path, source, fill_disk, use_splits
):
    killed_write.write(tmp_path / "all", source, "create", use_splits)
    all_samples = read_samples(tmp_path / "all")
    stored_samples = all_samples[::60]
    output_directory = write_samples(tmp_path / "out", stored_samples)
    fill_disk(lambda: killed_write.write(output_directory, source, "append", use_splits))
    killed_write.write(output_directory, source, "append", use_splits)
    new_samples = [sample for sample in all_samples if sample not in stored_samples]
    assert read_samples(output_directory) == stored_samples + new_samples


@pytest.mark.parametrize("use_splits", [False, True])
@pytest.mark.parametrize(
    "change", [None, "early line", "late line", "shorter", "option", "lost shard"]
)
def test_a_rerun_reuses_only_the_shards_that_are_still_valid(
    tmp_path, source, fill_disk, encode_calls, change, use_splits
):
    output_directory, options = tmp_path / "out", {"pad_id": 5} if change == "option" else {}
    fill_disk(lambda: killed_write.write(output_directory, source, "create", use_splits))
    mtimes = {file: file.stat().st_mtime_ns for file in sorted(output_directory.glob("*.tar.zst"))}
    assert (len(mtimes), try_read_samples(output_directory)) == (3, None)
    lines = source.read_text().split("\n")
    if change in ("early line", "late line"):
        lines[0 if change == "early line" else 480] = "7 7"
    source.write_text("\n".join(lines[:100] if change == "shorter" else lines))
    if change == "lost shard":
        list(mtimes)[1].unlink()
    encode_calls.clear()
    killed_write.write(output_directory, source, "create", use_splits, **options)
    rerun_task_count = len(encode_calls)
    killed_write.write(tmp_path / "reference", source, "create", use_splits, **options)
    assert read_file_bytes(output_directory) == read_file_bytes(tmp_path / "reference")
    reused = [file.exists() and file.stat().st_mtime_ns == mtime for file, mtime in mtimes.items()]
    assert reused[0] == (change in (None, "late line", "lost shard"))
    assert all(reused) == (not change)
    assert change or rerun_task_count < len(encode_calls) - rerun_task_count


def test_text_from_python_resumes_however_it_arrives(
    tmp_path, source, fill_disk, encode_calls, monkeypatch
):
    monkeypatch.setattr(pipeline, "TEXT_TASK_BYTES", 1000)
    (vocabulary := Vocabulary()).extend(map(str, range(900)))
    table = pa.table({"src": source.read_text().split("\n")})

    def run_write(name, rows):
        with Writer(tmp_path / name, tokenizer=vocabulary, block_samples=50, shard_bytes=2500) as w:
            w.write_all(table.to_batches(rows))

    run_write("reference", 999)
    total_task_count = len(encode_calls)
    fill_disk(lambda: run_write("out", 7))
    encode_calls.clear()
    run_write("out", 100)
    assert read_file_bytes(tmp_path / "out") == read_file_bytes(tmp_path / "reference")
    assert len(encode_calls) < 0.6 * total_task_count


def test_a_second_writer_on_the_same_machine_raises_immediately(tmp_path):
    with Writer(tmp_path) as first:
        with pytest.raises(ShardstreamError, match=r"Another writer .* is running"):
            Writer(tmp_path, mode="overwrite")
        first.write({"src": [1]})
    assert read_samples(tmp_path) == [{"src": [1]}]


def append_when_all_are_ready(directory, writer_index, ready, results):
    directory_commit.is_running = lambda marker: None  # as if on separate machines
    rng = random.Random(writer_index)
    for iteration in range(15):
        ready.wait(60)
        samples = [{"src": [writer_index, iteration, i]} for i in range(rng.randint(1, 4))]
        try:
            write_samples(
                directory, samples, mode="append", block_samples=1, shard_bytes=1, eos_id=0
            )
            results.put(samples)
        except ShardstreamError as error:
            results.put([] if "Another writer" in str(error) else [str(error)])


def test_racing_appends_lose_no_commit_and_the_others_fail_clearly(tmp_path):
    context = multiprocessing.get_context("fork")
    ready, results = context.Barrier(3), context.Queue()
    writers = [
        context.Process(
            target=append_when_all_are_ready, args=(tmp_path, n, ready, results), daemon=True
        )
        for n in range(3)
    ]
    for writer in writers:
        writer.start()
    committed = [sample for _ in range(45) for sample in results.get(timeout=100)]
    assert committed
    assert sorted(read_samples(tmp_path), key=str) == sorted(committed, key=str)


def test_a_user_function_prevents_shard_reuse(tmp_path, source, fill_disk, monkeypatch):
    monkeypatch.setattr(pipeline, "TEXT_TASK_BYTES", 1000)

    def run_write(name, split):
        (vocabulary := Vocabulary(split=split)).extend(map(str, range(999)))
        sizes = {"block_samples": 50, "shard_bytes": 1500}
        write_corpus(tmp_path / name, Corpus.parallel(source), tokenizer=vocabulary, **sizes)

    fill_disk(lambda: run_write("out", str.split))
    run_write("out", list)
    run_write("reference", list)
    assert read_file_bytes(tmp_path / "out") == read_file_bytes(tmp_path / "reference")


def test_renamed_parquet_columns_prevent_shard_reuse(tmp_path, fill_disk, monkeypatch):
    monkeypatch.setattr(splits, "MIN_SPLIT_BYTES", 2000)
    table = pa.Table.from_pylist(make_pairs(20))

    def run_write(name, names):
        for file_index in range(9):
            renamed = table.rename_columns(names if file_index == 1 else ["src", "tgt"])
            pq.write_table(renamed, tmp_path / f"{file_index}.parquet")
        corpus = Corpus.records(tmp_path / "*.parquet")
        write_corpus(tmp_path / name, corpus, block_samples=20, shard_bytes=1)

    fill_disk(lambda: run_write("out", ["tgt", "src"]))
    run_write("out", ["src", "tgt"])
    assert read_samples(tmp_path / "out") == make_pairs(20) * 9


def test_a_failed_executor_leaves_the_finished_shards(tmp_path, source):
    class FailingExecutor(ThreadPoolExecutor):
        def submit(self, *arguments):
            if len(list(tmp_path.glob("out/*.tar.zst"))) > 1:
                raise RuntimeError("the scheduler is gone")
            # Done on return, so that shards are written before the next task is sent.
            wait([future := super().submit(*arguments)])
            return future

    with FailingExecutor(1) as executor, pytest.raises(ShardstreamError, match="scheduler is gone"):
        killed_write.write(tmp_path / "out", source, "create", executor=executor)
    assert len(list(tmp_path.glob("out/*.tar.zst"))) > 1


def test_shards_whose_manifest_is_damaged_survive_a_failed_overwrite(tmp_path):
    write_samples(tmp_path, make_pairs(9))
    (tmp_path / "manifest.json").write_text("{")
    before = read_file_bytes(tmp_path)
    with pytest.raises(ShardstreamError, match="holds -1"):
        write_samples(tmp_path, [{"src": [-1]}], mode="overwrite")
    assert read_file_bytes(tmp_path) == before
