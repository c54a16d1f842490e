"""Datasets that are opened inside workers, on ranks that only torch.distributed knows."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from shardstream import Loader, ShardDataset, Stream


class OpenedInWorker(IterableDataset):
    def __init__(self, corpus):
        self.corpus = corpus

    def __iter__(self):
        return iter(ShardDataset(self.corpus))


def read_rank_variables():
    return [(os.environ["RANK"], os.environ["WORLD_SIZE"])]


if __name__ == "__main__":
    corpus, output_directory = sys.argv[1:]
    dist.init_process_group("gloo")
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    dataset = ShardDataset(corpus)
    loaders = {
        "wrapper": DataLoader(OpenedInWorker(corpus), None, num_workers=1),
        "function": Loader(Stream(lambda: ShardDataset(corpus), split="none"), num_workers=1),
        "closure": Loader(Stream(lambda: dataset, split="workers"), num_workers=1),
    }
    results = {
        name: [sample.index for sample in loader if not sample.is_filler]
        for name, loader in loaders.items()
    }
    [results["variables"]] = Loader(Stream(read_rank_variables, split="none"), num_workers=1)
    Path(output_directory, f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
