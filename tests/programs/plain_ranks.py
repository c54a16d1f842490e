"""Two ranks with different seeds and no Loader: `plain_ranks.py CORPUS OUT`."""

import json
import sys
from pathlib import Path

import torch.distributed as dist
from torch.utils.data import DataLoader

from shardstream import OptionError, ShardDataset

LOOPS = {
    "plain loop": lambda dataset: dataset,
    "no workers": lambda dataset: DataLoader(dataset, None),
    "forked": lambda dataset: DataLoader(dataset, None, num_workers=2),
    "spawned": lambda d: DataLoader(d, None, num_workers=1, multiprocessing_context="spawn"),
}


def read_indices_or_error(loop):
    dist.barrier()
    try:
        return [int(index) for batch in loop for index in batch.indices]
    except OptionError as error:
        return str(error)


if __name__ == "__main__":
    corpus, output_directory = sys.argv[1:]
    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {}
    for name, wrap in LOOPS.items():
        results[name] = read_indices_or_error(
            wrap(ShardDataset(corpus, max_tokens=200, seed=42 + rank))
        )
    if rank == 0:  # a peek needs no other rank
        next(iter(LOOPS["forked"](ShardDataset(corpus, batch_size=3))))
    loader = LOOPS["forked"](ShardDataset(corpus, max_tokens=200, seed=42))
    results["same seed"] = [read_indices_or_error(loader), read_indices_or_error(loader)]
    Path(output_directory, f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
