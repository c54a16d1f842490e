"""Load balance and read volume of simulated ranks, and a DDP run on two real ones."""

import os
import re
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardstream import Loader, ShardDataset
from tools.bench.jobs import Figures
from tools.bench.work import compute_utilization
from tools.transformer import Transformer


def measure_busy_fraction(path: str, lengths: str, ranks: int, **options: Any) -> Figures:
    sides = np.load(lengths)
    datasets = (ShardDataset(path, rank=r, world_size=ranks, **options) for r in range(ranks))
    by_rank = [[sides[:, batch.indices] for batch in dataset] for dataset in datasets]
    return compute_utilization(by_rank, packed=options["layout"] == "packed")


def measure_group_by_length(
    lengths: str, ranks: int, batch_size: int, accumulation: int
) -> Figures:
    """As Trainer does it: one sampler, whose batches the ranks take in turn."""
    from transformers.trainer_pt_utils import LengthGroupedSampler

    sides = np.load(lengths)
    torch.manual_seed(0)
    order = list(LengthGroupedSampler(batch_size * accumulation, lengths=sides.max(0).tolist()))
    batches = [sides[:, order[i : i + batch_size]] for i in range(0, len(order), batch_size)]
    return compute_utilization([batches[rank::ranks] for rank in range(ranks)])


def read_all_ranks(path: str, ranks: int, **options: Any) -> Figures:
    def get_read_bytes() -> int:
        return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])

    start_bytes = get_read_bytes()
    datasets = (ShardDataset(path, rank=r, world_size=ranks, **options) for r in range(ranks))
    pairs = sum(len(batch.indices) for dataset in datasets for batch in dataset)
    stored = sum(file.stat().st_size for file in Path(path).iterdir())
    return {"pairs": pairs, "copies": (get_read_bytes() - start_bytes) / stored}


def train_two_ranks(path: str, steps: int, **options: Any) -> Figures:
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(_train, (directory, path, steps, options), 2)
        seconds, tokens = map(float, Path(directory, "result").read_text().split())
    return {"seconds": seconds, "rate": tokens / seconds}


def _train(rank: int, directory: str, path: str, steps: int, options: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(Transformer(2000, width=64, layers=2))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    dataset = ShardDataset(path, **options)
    size = options.get("step_multiple", 1) * options.get("global_batches", 2) // 2
    start = tokens = 0
    for update_index, update in enumerate(islice(Loader(dataset).updates(), steps // size + 1)):
        if update_index == 1:  # the first warms up
            start = time.perf_counter()
            tokens = 0
        for batch in update.no_sync(model):
            (model(**batch) * batch.loss_weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        tokens += update.num_tokens
    dist.barrier()
    if not rank:
        Path(directory, "result").write_text(f"{time.perf_counter() - start} {tokens}")
    dist.barrier()
    os._exit(0)  # freeing a DDP model can deadlock in gloo
