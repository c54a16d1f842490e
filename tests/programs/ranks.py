"""Four ranks: loaders that differ on one of them, and loaders for two model-parallel pairs."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from shardstream import Loader, OptionError, ShardDataset
from shardstream.loader import consistency


def read_indices_or_error(path, num_workers=0, epoch=0, state=None, **options):
    dataset = ShardDataset(path, **{"max_tokens": 300, **options})
    dataset.set_epoch(epoch)
    if state:
        dataset.load_state_dict(state)
    dist.barrier()
    try:
        return [int(i) for batch in Loader(dataset, num_workers=num_workers) for i in batch.indices]
    except OptionError as error:
        return str(error)


if __name__ == "__main__":
    corpus, other, output_directory = sys.argv[1:]
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    changes = {
        "seed": {"seed": 1},
        "max_tokens": {"max_tokens": 400},
        "data": {"path": other},
        "num_workers": {"num_workers": 2},
        "epoch": {"epoch": 1},
        "progress": {"state": next(iter(ShardDataset(corpus, max_tokens=300))).state},
        "rank": {"rank": 0, "world_size": 4},
    }
    results = {
        name: read_indices_or_error(**{"path": corpus, **(change if rank == 2 else {})})
        for name, change in changes.items()
    }
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    results["group"] = read_indices_or_error(corpus, process_group=groups[rank % 2])
    results["arguments"] = read_indices_or_error(corpus, rank=rank // 2, world_size=2)
    consistency._TIMEOUT_SECONDS = 0.2
    if rank == 0:
        next(iter(Loader(ShardDataset(corpus, max_tokens=300))))
    results["after a peek"] = read_indices_or_error(corpus)
    Path(output_directory, f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
