"""The planner of padding-free batches, on real pairs, chats and preferences."""

import logging
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shardstream import Causal, Corpus, Mix, Preference, Seq2Seq, ShardDataset, Stream, Writer
from shardstream.plan.cursor import Cursor
from shardstream.read.reader import get_dataset_reader
from shardstream.read.windows import WindowReader
from tools.bench import real
from tools.bench.harness import Bench, report
from tools.bench.opening import write_repeated_dataset
from tools.bench.tuning import MODEL

_PAIR_CORPORA = ("multi", "cjk")
_LONG_CHAT_FILE = "kto_en"
_CHAT_FILES = ("alpaca_en", _LONG_CHAT_FILE)
_PREFERENCE_FILE = "dpo_en"
_PAIR_MAX_LENGTH = 256
# The chat files fill fewer batches than 64 ranks take in a few steps, so a mix repeats them.
_CHAT_EPOCH_SAMPLES = 50_000
# This many copies of the first corpus have a billion pairs.
_HUGE_COPY_COUNT = 3963


def benchmark_padding_free(bench: Bench) -> None:
    data = real.get_data_directory()
    if not data:
        return
    # Every dataset would log its truncated samples.
    logging.getLogger("shardstream").setLevel(logging.ERROR)
    _write_datasets(data, bench.directory)
    for name in (*_PAIR_CORPORA, *_CHAT_FILES):
        path = bench.directory / name
        for max_tokens in (4096, 1024):
            _report_padding(name, ShardDataset(path, **_get_options(name, max_tokens, True)))
        source: Any = path
        if name in _CHAT_FILES:
            source = Mix({name: path}, epoch_samples=_CHAT_EPOCH_SAMPLES)
        options = _get_options(name, 4096, True)
        dataset = ShardDataset(source, **options)
        for rank_count in (8, 64):
            _report_useful_work(name, dataset, rank_count)
        if name == _LONG_CHAT_FILE:
            dataset = ShardDataset(source, balance=True, **options)
            _report_useful_work(f"{name} with balance", dataset, 64)
        if name in _PAIR_CORPORA:
            dataset = ShardDataset(source, drop_last=True, **options)
            _report_useful_work(f"{name} with drop_last", dataset, 64)
            _report_stream_padding(name, path)
        _report_reading(name, path, bench.rounds)
    _report_preferences(bench.directory / _PREFERENCE_FILE)
    _report_opening(bench.directory)


def _write_datasets(data: Path, directory: Path) -> None:
    for name in _PAIR_CORPORA:
        files = real.extract_text_files(name, directory)
        with Writer(directory / name, tokenizer=real.learn_model(files, "bpe")) as writer:
            writer.write_all(Corpus.parallel(files["src"], files["tgt"]))
    for name in (*_CHAT_FILES, _PREFERENCE_FILE):
        with Writer(directory / name, tokenizer=MODEL, chat=True) as writer:
            writer.write_all(Corpus.records(data / f"llamafactory/{name}_demo.json"))


def _get_options(name: str, max_tokens: int, padding_free: bool) -> dict[str, Any]:
    if name in _PAIR_CORPORA:
        layout = Seq2Seq(padding_free=padding_free)
        return {"layout": layout, "max_tokens": max_tokens, "max_length": _PAIR_MAX_LENGTH}
    chat_layout = Causal(padding_free=padding_free, drop_undesirable=False)
    return {"layout": chat_layout, "max_tokens": max_tokens, "max_length": max_tokens}


def _count_real_tokens(batch: Any) -> int:
    """Return the tokens in the segments of a padding-free batch that are samples."""
    keys = [key for key in batch if key.endswith("cu_seq_lens_q")]
    return sum(int(batch[key][len(batch.indices)]) for key in keys)


def _report_padding(name: str, dataset: ShardDataset) -> None:
    budgets = get_dataset_reader(dataset).options.budgets
    assert budgets
    token_count = sum(map(_count_real_tokens, dataset))
    padding = 1 - token_count / (len(dataset) * sum(budgets.token_counts.values()))
    widths = " and ".join(f"{count:,}" for count in budgets.token_counts.values())
    report(
        f"padding, {name}, rows of {widths} tokens",
        f"{padding:.2%} of {len(dataset):,} batches, with a mean of "
        f"{dataset.num_samples / len(dataset):.1f} samples and at most {budgets.max_sample_count}",
    )


def _report_stream_padding(name: str, path: Path) -> None:
    for shuffle in (True, False):
        stream = Stream(ShardDataset(path, shuffle=shuffle))
        token_count = 0
        cell_count = 0
        for batch in stream.bucket(**_get_options(name, 4096, True)):
            token_count += _count_real_tokens(batch)
            cell_count += batch["input_ids"].numel() + batch["labels"].numel()
        order = "shuffled" if shuffle else "stored"
        report(f"padding, {name}, a stream in {order} order", f"{1 - token_count / cell_count:.2%}")


def _report_useful_work(name: str, dataset: ShardDataset, rank_count: int) -> None:
    """Report real tokens over all tokens, and mean work over that of each step's slowest rank."""
    reader = get_dataset_reader(dataset)
    assert reader.options.budgets
    windows = WindowReader(reader, Cursor(0).with_topology(reader.get_topology(rank_count, 1, 1)))
    schedule = windows.build_schedule()
    token_count = 0
    work = []
    for rank in range(rank_count):
        for group in windows.iterate_tasks(schedule, rank, 0, 1):
            [task] = group.tasks
            loaded = windows.load_window(task.window_index, task.window)
            rows = loaded.take_ranges(task.starts, task.sizes).rows
            token_count += sum(side.lengths[rows].sum() for side in loaded.window.sides.values())
            work.append(loaded.window.estimate_work(rows, task.sizes))
    step_work = np.concatenate(work).reshape(rank_count, -1)
    busy_fraction = step_work.mean(0).sum() / step_work.max(0).sum()
    cell_count = step_work.size * sum(reader.options.budgets.token_counts.values())
    report(
        f"useful work, {name}, {rank_count} ranks",
        f"{token_count / cell_count:.1%} of tokens are real; ranks are "
        f"{busy_fraction:.1%} busy in {schedule.step_count} steps",
    )


def _measure_epoch_seconds(path: Path, options: Mapping[str, Any]) -> float:
    dataset = ShardDataset(path, **options)
    start = time.process_time()
    for _ in dataset:
        pass
    return time.process_time() - start


def _report_reading(name: str, path: Path, round_count: int) -> None:
    ratios = []
    for _ in range(round_count):
        padded_seconds = _measure_epoch_seconds(path, _get_options(name, 4096, False))
        ratios.append(padded_seconds / _measure_epoch_seconds(path, _get_options(name, 4096, True)))
    report(f"reading, {name}", f"{statistics.median(ratios):.2f}x the speed of padded batches")


def _report_preferences(path: Path) -> None:
    for max_tokens, max_length in ((16_384, None), (4096, 2048)):
        token_counts = []
        for padding_free in (True, False):
            layout = Preference(padding_free=padding_free)
            dataset = ShardDataset(
                path, layout=layout, max_tokens=max_tokens, max_length=max_length
            )
            token_counts.append(sum(batch["input_ids"].numel() for batch in dataset))
        report(
            f"preferences, max_tokens={max_tokens}, max_length={max_length}",
            f"{token_counts[0] / token_counts[1]:.3f} of the tokens of padded batches, padding "
            f"included ({token_counts[0]:,} against {token_counts[1]:,})",
        )


def _report_opening(directory: Path) -> None:
    name = _PAIR_CORPORA[0]
    write_repeated_dataset(directory / name, directory / "huge", _HUGE_COPY_COUNT)
    seconds = {}
    for padding_free in (False, True):
        start = time.process_time()
        dataset = ShardDataset(directory / "huge", **_get_options(name, 4096, padding_free))
        batch_count = len(dataset)
        seconds[padding_free] = time.process_time() - start
    # The large index repeats the corpus, so its samples have the same mean length.
    corpus = ShardDataset(directory / name, **_get_options(name, 4096, True))
    token_count = sum(map(_count_real_tokens, corpus)) * dataset.num_samples / corpus.num_samples
    budgets = get_dataset_reader(dataset).options.budgets
    assert budgets
    padding = 1 - token_count / (batch_count * sum(budgets.token_counts.values()))
    report(
        f"opening {dataset.num_samples:,} pairs",
        f"{seconds[True]:.1f} s, against {seconds[False]:.1f} s for padded batches; "
        f"{padding:.1%} padding",
    )
