"""The writer's worker processes: the user code that they receive, and their lifetime."""

import gzip
import os
import subprocess
import sys
import threading

import psutil
import pytest

from shardstream import Corpus, Filters, OptionError, Writer
from shardstream.ingest import splits
from shardstream.text import byte_level
from shardstream.write import local_workers, pipeline
from shardstream.write.pool import ParallelPool
from tests.processes import run_process
from tests.support import read_file_bytes, read_samples

# Worker processes are slow to start, so one script checks every kind of user code.
USER_CODE_SCRIPT = """
import gzip, os, sys, threading
lazy import math
lazy from operator import mod

from shardstream import Corpus, Filters, Tokenization, Writer, learn_words
from shardstream.ingest import splits
from shardstream.write import local_workers
from shardstream.write.pool import ParallelPool

LOCK = threading.Lock()


def keep_under_lock(sample):
    with LOCK:
        return True


def call_shared(function, argument):
    return function(argument), os.getpid()


def run_tasks_in_workers(pool):
    local_workers.MIN_REMAINING_SECONDS = 0
    pool._local_workers.acquire(pool._local_workers.add_task())


def main(directory):
    divisor = 3

    class LocalFilter:
        def __call__(self, sample):
            open(f"{directory}/filtered-in-{os.getpid()}", "w").close()
            return mod(math.floor(float(sample["src"].split("|")[0])), divisor) == 0

    def split_at_bars(text):
        return text.split("|")

    splits.MIN_SPLIT_BYTES = 1  # so that each file is a task
    for number in range(3):
        with gzip.open(f"{directory}/{number}.gz", "wt") as file:
            file.writelines(f"{i % 7}|{i % 5}\\n" for i in range(100))
    corpus = Corpus.parallel(f"{directory}/*.gz")
    vocabulary = learn_words(corpus, split=split_at_bars)
    tokenizer = Tokenization(vocabulary, split=lambda text: split_at_bars(text)[::-1])
    # The parallel write comes first, while the lazy imports are unresolved.
    for processes in (2, 1):
        options = {"tokenizer": tokenizer, "filters": Filters(keep=LocalFilter())}
        with Writer(f"{directory}/{processes}", processes=processes, **options) as writer:
            if processes > 1:
                run_tasks_in_workers(writer._pool)
            writer.write_all(corpus)

    pool = ParallelPool(2, None)
    run_tasks_in_workers(pool)
    result, worker_pid = pool.submit(call_shared, keep_under_lock, {}).result()
    assert result and worker_pid != os.getpid()
    print(worker_pid, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1])
"""


def test_workers_run_local_user_code_and_exit_with_a_killed_parent(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(USER_CODE_SCRIPT)
    command = [sys.executable, script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        try:
            worker = psutil.Process(int(parent.stdout.readline()))
            assert worker.ppid() == parent.pid
        finally:
            parent.kill()
        # The worker inherited this pipe, which ends only when every process has exited.
        assert parent.stdout.read() == b""
    assert len(list(tmp_path.glob("filtered-in-*"))) == 2
    samples = read_samples(tmp_path / "2")
    assert len(samples) == 3 * sum(i % 7 % 3 == 0 for i in range(100))
    assert samples == read_samples(tmp_path / "1")


def test_a_worker_writes_the_same_chats_as_the_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(local_workers, "MIN_REMAINING_SECONDS", 0)
    monkeypatch.setattr(pipeline, "TEXT_TASK_BYTES", 2000)
    # This process uses gigatoken, and the worker uses the tokenizers library.
    monkeypatch.setattr(byte_level, "MIN_BYTES_PER_TOKEN", 0)
    options = {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "chat": True}
    for processes in (1, 2):
        with Writer(tmp_path / str(processes), processes=processes, **options) as writer:
            if processes > 1:
                # This occupies the writer's slot, so that the worker runs the tasks.
                workers = writer._pool._local_workers
                workers.acquire(workers.add_task())
            for number in range(100):
                question = {"role": "user", "content": f"Is {number} \u2265 7?"}
                writer.write({"messages": [question, {"role": "assistant", "content": "Né"}]})
    assert read_file_bytes(tmp_path / "1") == read_file_bytes(tmp_path / "2")


def test_short_work_starts_no_worker(monkeypatch):
    monkeypatch.setattr(local_workers, "MIN_REMAINING_SECONDS", 1000)
    pool = ParallelPool(3, None)
    assert list(pool.run_all([os.getpid] * 50)) == [os.getpid()] * 50
    assert pool._local_workers.executor is None
    pool.close(wait=True)


def test_no_task_waits_for_a_worker_that_is_still_starting(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import functools, multiprocessing, threading, time\n"
        "if __name__ != '__main__':\n"
        "    threading.Event().wait()\n"
        "from shardstream.write import local_workers, pool\n"
        "local_workers.MIN_REMAINING_SECONDS = 0\n"
        "tasks = pool.ParallelPool(2, None)\n"
        "results = list(tasks.run_all([functools.partial(time.sleep, 0.05)] * 6))\n"
        "print(len(results), len(multiprocessing.active_children()))\n"
        "tasks.close(wait=True)\n"
    )
    result = run_process(sys.executable, script)
    assert (result.stdout, result.stderr) == ("6 1\n", "")


def test_a_script_without_a_main_guard_gets_one_error_before_any_write(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import shardstream\n"
        "print('started')\n"
        "with shardstream.Writer('out', processes=2) as writer:\n"
        "    writer.write({'src': [1]})\n"
    )
    result = run_process(sys.executable, script, cwd=tmp_path, check=False)
    assert result.stdout == "started\n"
    assert result.stderr.count("Traceback") == 1
    assert "line 3, starts worker processes outside a main guard" in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_closure_over_an_unpicklable_object_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "MIN_SPLIT_BYTES", 1)
    for number in range(3):
        (tmp_path / f"{number}.gz").write_bytes(gzip.compress(b"1 2\n"))
    lock = threading.Lock()
    filters = Filters(keep=lambda sample: not lock.locked())
    with (
        pytest.raises(OptionError, match=r"cannot be sent .*lock.*processes=1"),
        Writer(tmp_path / "out", filters=filters, processes=2) as writer,
    ):
        writer.write_all(Corpus.parallel(tmp_path / "*.gz", ids=True))
