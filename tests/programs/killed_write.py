"""Write lines of ids, and die by SIGKILL before the file system call number `kill_index`."""

import multiprocessing
import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

from shardstream import Corpus, Filters, Writer
from shardstream.ingest import line_ranges, splits
from shardstream.write import pipeline

# So that a small file is split like a large one.
SMALL_SIZE_PATCHES = [
    (splits, "MIN_SPLIT_BYTES", 6000),
    (line_ranges, "CHUNK_BYTES", 256),
    (pipeline, "_IDS_TASK_BYTES", 1500),
]


def write(output_directory, source, mode, use_splits=True, **options):
    filters, corpus = Filters(duplicates=True, max_length=8), Corpus.parallel(source, ids=True)
    sizes = {"block_samples": 50, "shard_bytes": 2500}
    with Writer(output_directory, mode=mode, filters=filters, **sizes, **options) as writer:
        writer.write_all(corpus if use_splits else iter(corpus))


def write_until_killed(kill_index, *arguments):
    call_indices = count()

    def wrap_with_kill(call):
        def call_or_kill(*call_arguments):
            if next(call_indices) == kill_index:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*call_arguments)

        return call_or_kill

    for name in ("fsync", "link", "replace", "remove"):
        setattr(os, name, wrap_with_kill(getattr(os, name)))
    for module, name, value in SMALL_SIZE_PATCHES:
        setattr(module, name, value)
    write(*arguments)


def kill_at_each_call(directory, *arguments):
    """Write to copies of `directory`/start, named by `kill_index`, and print each exit code.

    This process does not import torch, so it forks many times faster than a test process.
    """
    # This write imports every module that the forks need.
    write(shutil.copytree(directory / "start", directory / "warm-up"), *arguments)
    for kill_index in count():
        output_directory = shutil.copytree(directory / "start", directory / str(kill_index))
        process = multiprocessing.get_context("fork").Process(
            target=write_until_killed, args=(kill_index, output_directory, *arguments)
        )
        process.start()
        process.join()
        print(process.exitcode, flush=True)
        if process.exitcode != -signal.SIGKILL:
            return


if __name__ == "__main__":
    directory, source, mode, use_splits = sys.argv[1:]
    kill_at_each_call(Path(directory), source, mode, use_splits == "True")
