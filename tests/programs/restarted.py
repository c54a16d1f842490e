"""A job whose second node fails at first, and that then resumes: `restarted.py CORPUS OUT WHEN`.

It fails before its first iteration, or in the middle of it.
"""

import json
import os
import sys
import time
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist

from shardstream import Loader, ShardDataset, Stream

if __name__ == "__main__":
    corpus, output_directory, when = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    rank, is_first_attempt = int(os.environ["RANK"]), not (output_directory / "failed").exists()
    if not is_first_attempt:  # gloo itself would read its peer's address from before the restart
        store, _, _ = next(dist.rendezvous("env://"))
        for key in store.list_keys():
            if f"cpu//0/{rank}" in key:
                store.delete_key(key)
        (output_directory / f"cleared-{rank}").touch()
        while not (output_directory / f"cleared-{1 - rank}").exists():
            time.sleep(0.05)
    dist.init_process_group("gloo")
    loaders = [
        Loader(Stream(range(900)).shuffle(50).batch(3)),
        Loader(ShardDataset(corpus, max_tokens=99)),
    ]
    if is_first_attempt:
        if when == "during":
            for loader_index, loader in enumerate(loaders):
                consumed = [list(getattr(item, "indices", item)) for item in islice(loader, 40)]
                saved = {
                    "state": loader.state_dict(),
                    "seen": [int(i) for t in consumed for i in t],
                }
                (output_directory / f"saved-{loader_index}-{rank}").write_text(json.dumps(saved))
            dist.barrier()
        if os.environ["GROUP_RANK"] == "1":
            time.sleep(1)
            (output_directory / "failed").touch()
            os._exit(1)
        list(loaders[0])
        time.sleep(100)
    time.sleep(2 * (rank == 0))  # so that the other rank reads the stale keys first
    results = []
    for loader_index, loader in enumerate(loaders):
        saved = {"seen": []}
        if when == "during":
            saved = json.loads((output_directory / f"saved-{loader_index}-{rank}").read_text())
            loader.load_state_dict(saved["state"])
        results.append(saved["seen"])
        for item in loader:
            dist.all_reduce(torch.ones(1))
            results[-1] += [] if item.is_filler else map(int, getattr(item, "indices", item))
    (output_directory / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
