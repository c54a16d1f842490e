"""shardstream's side of the suite `prompts`. All rates are by CPU time."""

import time

import gigatoken  # noqa: F401

import shardstream.text.jinja  # noqa: F401
from shardstream import ShardDataset
from shardstream.cli.app import app
from tools.bench.jobs import Figures, command_jobs, measure_cpu_rate  # noqa: F401  (its imports)

_EPOCH_COUNT = 10


def write(file: str, tokenizer: str, flags: list[str], pairs: int, out: str) -> Figures:
    arguments = ["write", out, "--input", file, "--tokenizer", tokenizer, "--processes=1", *flags]
    return measure_cpu_rate(lambda: app(arguments, standalone_mode=False), pairs)


def read(path: str, layout: str) -> Figures:
    """Return the tokens a second, after one epoch that compiles the kernel and counts them."""
    dataset = ShardDataset(path, layout=layout, max_tokens=4096)
    token_count = sum(int(batch["attention_mask"].sum()) for batch in dataset)
    start = time.process_time()
    for _ in range(_EPOCH_COUNT):
        for _ in dataset:
            pass
    return {"rate": _EPOCH_COUNT * token_count / (time.process_time() - start)}
