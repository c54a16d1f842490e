"""Two ranks with no launcher, one late or crashed: `lost_rank.py CORPUS PORT RANK CASE`."""

import os
import sys
import time

import torch.distributed as dist

from shardstream import Loader, ShardDataset, ShardstreamError, Stream
from shardstream.stream import exchange

if __name__ == "__main__":
    corpus, port, rank, case = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]
    exchange._HEARTBEAT_SECONDS /= 20
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    loader = Loader(Stream(range(2000)).batch(2))
    dist.barrier()
    if case == "late":
        steps = 0
        for steps, _ in enumerate(loader, 1):
            time.sleep(3 * (rank == 1 and steps == 470))  # longer than the crash detection timeout
        dataset = Loader(ShardDataset(corpus, batch_size=50))
        steps += len(list(dataset))
        if rank == 1:
            sys.stdin.readline()  # until rank 0, which holds the store, has exited
            steps += len(list(dataset))
        print(steps)
    else:
        try:
            for step, _ in enumerate(loader):
                if step == 100 and str(rank) == case:
                    os._exit(0)
        except ShardstreamError as error:
            print(error)
