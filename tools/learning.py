"""The effect of each batching strategy on the loss: `python -m tools.learning`.

It trains a tiny Transformer for one epoch on real pairs from the directory that
SHARDSTREAM_TEST_DATA names, with eight batches an update, and prints validation losses.
Padding-free batches get the `max_tokens` with which they make as many updates as independent padded
batches, so that an update has equally many real tokens. It uses a GPU if there is one.
"""

import argparse
import bisect
import itertools
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence

from shardstream import (
    Batch,
    Corpus,
    Filters,
    Loader,
    Seq2Seq,
    ShardDataset,
    Writer,
    learn_subwords,
)
from tools.transformer import Transformer

_TRAIN_PAIRS = 54_000
_VALID_PAIRS = 3000
_VOCABULARY_SIZE = 2000
_MAX_LENGTH = 128
_SEED_COUNT = 3
_BATCHES_PER_UPDATE = 8
_SIZES = {"batch_size": {"batch_size": 12}, "max_tokens": {"max_tokens": 400}}
_STRATEGIES: dict[str, dict[str, Any]] = {
    "independent": {},
    "global_batches": {"global_batches": _BATCHES_PER_UPDATE},
    "balance": {"balance": True},
    "padding_free": {"layout": Seq2Seq(padding_free=True)},
}


class _RunResult(NamedTuple):
    loss: float
    update_count: int


def _write_datasets(directory: Path, train_pair_count: int) -> None:
    data = Path(os.environ["SHARDSTREAM_TEST_DATA"], "real-text")
    table = pa.concat_tables(Corpus.parallel(data / "multi.src.zst", data / "multi.tgt.zst"))
    parts = {
        "train": table.slice(0, train_pair_count),
        "valid": table.slice(_TRAIN_PAIRS, _VALID_PAIRS),
    }
    learn_subwords(Corpus.records(parts["train"]), directory / "subwords", size=_VOCABULARY_SIZE)
    for name, part in parts.items():
        options = {
            "tokenizer": directory / "subwords/tokenizer.model",
            "filters": Filters(max_length=_MAX_LENGTH),
        }
        with Writer(directory / name, **options) as writer:
            writer.write_table(part)


def _count_updates(directory: Path, options: dict[str, Any]) -> int:
    return len(ShardDataset(directory / "train", rank=0, world_size=_BATCHES_PER_UPDATE, **options))


def _make_options(directory: Path, size: str, strategy: str) -> dict[str, Any]:
    """Return the options of `ShardDataset` for a key of `_SIZES` and one of `_STRATEGIES`."""
    strategy_options = _STRATEGIES[strategy]
    if strategy != "padding_free":
        return _SIZES[size] | strategy_options
    padded_count = _count_updates(directory, _SIZES[size])

    def count_missing_updates(max_tokens: int) -> int:
        options = strategy_options | {"max_tokens": max_tokens}
        return padded_count - _count_updates(directory, options)

    # The longest sample has an end token too.
    budgets = range(_MAX_LENGTH + 1, 16 * _MAX_LENGTH)
    # Where no budget gives an equal count, padding-free batches get fewer updates, never more.
    index = bisect.bisect_left(budgets, 0, key=count_missing_updates)
    return strategy_options | {"max_tokens": budgets[index]}


def _pad_batch(batch: Batch) -> dict[str, Any]:
    """Return the samples of `batch` with a row for each, which gives the same loss."""
    if "attention_mask" in batch:
        return batch

    def pad_samples(row: torch.Tensor, prefix: str, fill: int) -> torch.Tensor:
        samples = row[0].split(batch[f"{prefix}cu_seq_lens_q"].diff().tolist())
        return pad_sequence(list(samples[: len(batch.indices)]), True, fill)

    return {
        "input_ids": pad_samples(batch["input_ids"], "", 0),
        "attention_mask": pad_samples(torch.ones_like(batch["input_ids"]), "", 0),
        "labels": pad_samples(batch["labels"], "decoder_", -100),
    }


def _compute_loss(model: Transformer, batch: Batch, device: str) -> torch.Tensor:
    """Return the sum of the losses of the labels of `batch`."""
    inputs = {key: tensor.to(device) for key, tensor in _pad_batch(batch).items()}
    loss: torch.Tensor = model(**inputs) * batch.num_tokens
    return loss


def _train_and_validate(
    directory: Path, seed: int, options: dict[str, Any], device: str
) -> _RunResult:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = Transformer(_VOCABULARY_SIZE, width=64, layers=1, dropout=0).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
    # One process takes each rank's batch in turn.
    ranks = [
        ShardDataset(
            directory / "train", seed=seed, rank=rank, world_size=_BATCHES_PER_UPDATE, **options
        )
        for rank in range(_BATCHES_PER_UPDATE)
    ]
    for step, update in enumerate(zip(*ranks, strict=True)):
        optimizer.param_groups[0]["lr"] = 5e-3 * min((step + 1) / 40, 1 - step / len(ranks[0]))
        token_count = sum(batch.num_tokens for batch in update)
        for batch in update:
            (_compute_loss(model, batch, device) / token_count).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    batches = list(Loader(ShardDataset(directory / "valid", max_tokens=4096, shuffle=False)))
    with torch.no_grad():
        total = sum(float(_compute_loss(model, batch, device)) for batch in batches)
    return _RunResult(total / sum(batch.num_tokens for batch in batches), len(ranks[0]))


def _parse_arguments() -> argparse.Namespace:
    default_device = torch.accelerator.current_accelerator(check_available=True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=_SIZES, default=list(_SIZES))
    parser.add_argument("--strategies", nargs="+", choices=_STRATEGIES, default=list(_STRATEGIES))
    parser.add_argument("--seeds", type=int, default=_SEED_COUNT, help="Runs of each strategy.")
    parser.add_argument("--pairs", type=int, default=_TRAIN_PAIRS, help="Training pairs.")
    parser.add_argument("--processes", type=int, help="Concurrent runs. By default one a CPU.")
    parser.add_argument("--device", default=str(default_device or "cpu"), help="A torch device.")
    arguments = parser.parse_args()
    if arguments.pairs > _TRAIN_PAIRS:
        parser.error(f"--pairs must be at most {_TRAIN_PAIRS}: the validation pairs follow those.")
    return arguments


def _format_results(results: list[_RunResult]) -> str:
    mean_loss = statistics.mean(result.loss for result in results)
    losses = ", ".join(f"{result.loss:.3f}" for result in results)
    update_count = statistics.mean(result.update_count for result in results)
    return f"{mean_loss:.3f} ({losses}) after {update_count:g} updates"


def main() -> None:
    arguments = _parse_arguments()
    print(f"Device: {arguments.device}", flush=True)
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as directory_name,
        ProcessPoolExecutor(arguments.processes, mp_context=context) as pool,
    ):
        directory = Path(directory_name)
        _write_datasets(directory, arguments.pairs)
        runs = {}
        for size, strategy in itertools.product(arguments.sizes, arguments.strategies):
            options = _make_options(directory, size, strategy)
            name = f"{_SIZES[size]}, {strategy}"
            if strategy == "padding_free":
                name += f" with max_tokens={options['max_tokens']}"
            runs[name] = [
                pool.submit(_train_and_validate, directory, seed, options, arguments.device)
                for seed in range(arguments.seeds)
            ]
        for name, futures in runs.items():
            results = [future.result() for future in futures]
            print(f"{name}: {_format_results(results)}", flush=True)


if __name__ == "__main__":
    main()
