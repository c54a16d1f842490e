"""Restore a dataset, and only then start the ranks, as `torch.multiprocessing.spawn` does."""

import json
import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from shardstream import ShardDataset


def finish(rank, dataset, output_directory):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork")
    Path(output_directory, str(rank)).write_text(
        json.dumps([int(i) for b in loader for i in b.indices])
    )


if __name__ == "__main__":
    corpus, output_directory, method = sys.argv[1:]
    dataset = ShardDataset(corpus, max_tokens=300)
    first = next(iter(dataset))
    Path(output_directory, "first").write_text(json.dumps(first.indices.tolist()))
    dataset.load_state_dict(first.state)
    torch.multiprocessing.start_processes(
        finish, (dataset, output_directory), 2, start_method=method
    )
