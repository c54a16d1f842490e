"""Two epochs under torchrun, with ranks that only torch.distributed knows."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from shardstream import ShardDataset

if __name__ == "__main__":
    corpus, output_directory, method = sys.argv[1:]
    dataset = ShardDataset(corpus, max_tokens=170, window_bytes=9000)
    dist.init_process_group("gloo")
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": method}
    loader = DataLoader(dataset, batch_size=None, **workers)
    epochs = []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        epochs.append([])
        total = 0
        for batch in loader:
            rows = torch.tensor(len(batch.indices))
            dist.all_reduce(rows)
            total += int(rows)
            epochs[-1].append(batch.indices.tolist())
        assert (total, len(epochs[-1])) == (dataset.num_samples, len(loader))
    Path(output_directory, f"{dist.get_rank()}.json").write_text(json.dumps(epochs))
    dist.destroy_process_group()
