"""A guarded script that reports what its workers see, and then waits to be killed."""

import json
import multiprocessing
import sys
import time
from dataclasses import dataclass
from multiprocessing import forkserver

import psutil
import torch
from torch.utils.data import DataLoader

from shardstream import Loader, RandomAccessDataset, ShardDataset, Stream

scale = 1


@dataclass
class Example:
    value: int


def make_example(value):
    return Example(value * scale)


def collate(examples):
    return [example for example in examples if isinstance(example, Example)]


def get_worker_state(_):
    server_files = [region.path for region in psutil.Process().parent().memory_maps()]
    return {
        "server_has_torch": any("libtorch" in path for path in server_files),
        "server_has_numba": any("llvmlite" in path for path in server_files),
        "has_user_preload": "tabnanny" in sys.modules,
        "is_cuda_initialized": torch.cuda.is_initialized(),
    }


if __name__ == "__main__":
    corpus = sys.argv[1]
    multiprocessing.set_forkserver_preload(["tabnanny"])
    forkserver.ensure_running()  # without torch
    [results] = Loader(Stream([0]).map(get_worker_state), num_workers=1)

    scale = 10
    stream = Stream(range(4)).map(make_example)
    [examples] = DataLoader(stream, batch_size=4, num_workers=1, collate_fn=collate)
    results["values"] = [example.value for example in examples if type(example) is Example]

    loaders = [
        Loader(ShardDataset(corpus, batch_size=1), num_workers=1),
        Loader(Stream(lambda: range(10**9)), num_workers=1),
        DataLoader(ShardDataset(corpus), None, num_workers=1),
        DataLoader(RandomAccessDataset(corpus), None, num_workers=1),
    ]
    iterators = [iter(loader) for loader in loaders]
    for iterator in iterators:
        next(iterator)
    results["worker_pids"] = [child.pid for child in multiprocessing.active_children()]
    print(json.dumps(results), flush=True)
    time.sleep(200)
