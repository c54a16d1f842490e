"""Two ranks read uneven streams, with a collective at each step: `stream_ranks.py DIR`."""

import json
import sys
import time
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist

from shardstream import Corpus, Loader, ShardstreamError, Stream


def run_steps(loader, describe, stop=None):
    records = []
    for item in islice(loader, stop):
        dist.all_reduce(torch.ones(1))
        records.append({"filler": getattr(item, "is_filler", False), **describe(item)})
    return records


def describe_batch(batch):
    return {"rows": batch["input_ids"][:, 0].tolist(), "tokens": batch.num_tokens}


def describe_list(items):
    return {"rows": list(items)}


def make_file_loader(directory, workers, keep=lambda sample: sample["src"][0] % 7 == 0):
    stream = Stream(Corpus.records(directory / "*.jsonl")).filter(keep).shuffle(30)
    return Loader(stream.bucket(40, window_bytes=4000), num_workers=workers)


def make_rank_stream(*counts):
    rank = dist.get_rank()
    return Stream(range(1000 * rank, 1000 * rank + counts[rank]), split="workers")


def fail_late(value):
    if value == 1500:
        time.sleep(0.3)  # so that the other rank is waiting
        raise KeyError(value)
    return value


def main(directory):
    results = {
        f"files {n}": run_steps(make_file_loader(directory, n), describe_batch) for n in (0, 2)
    }
    results["one side"] = run_steps(
        make_file_loader(directory, 0, lambda s: s["src"][0] % 2 == 0), describe_batch
    )
    run_steps(loader := make_file_loader(directory, 2), describe_batch, stop=9)
    states = [loader.state_dict()]
    dist.broadcast_object_list(states)
    (loader := make_file_loader(directory, 2)).load_state_dict(states[0])
    results["resumed"] = run_steps(loader, describe_batch)
    for counts in ((900, 850), (900, 100), (0, 300), (0, 0), (1, 2)):
        results[f"lists {counts}"] = run_steps(
            Loader(make_rank_stream(*counts).batch(5)), describe_list
        )
    results["tuples"] = run_steps(Loader(make_rank_stream(3, 1).map(lambda n: (n,))), describe_list)
    results["tensors"] = run_steps(
        Loader(make_rank_stream(0, 2).map(torch.tensor)), lambda t: {"rows": [t.item()]}
    )
    try:
        list(islice(Loader(make_rank_stream(900, 900).batch(1)), 1 if dist.get_rank() else None))
    except ShardstreamError as error:
        results["left alone"] = str(error)
    try:
        list(Loader(make_rank_stream(900, 900).map(fail_late).batch(2)))
    except (KeyError, ShardstreamError) as error:
        results["failed"] = type(error).__name__
    rows = [{"ids": torch.tensor([index]), "tags": {"a", "b"}} for index in range(40)]
    results["shared list"] = len(list(Loader(Stream(rows))))
    try:
        list(Loader(Stream(rows[dist.get_rank() :: 2])))
    except ShardstreamError as error:
        results["split list"] = str(error)
    (directory / f"{dist.get_rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(Path(sys.argv[1]))
    dist.barrier()
    dist.destroy_process_group()
