"""Compute fields under torchrun, and log the samples that each rank's function sees."""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

from shardstream import ShardDataset, collect_outputs, compute_fields

WINDOW_BYTES = 9000


def compute_values(batch):
    lengths = batch["attention_mask"].sum(1)
    return {
        "score": batch["input_ids"].sum(1) / lengths,
        "hypothesis": batch["labels"],
        "note": [f"sample {index}" for index in batch.indices],
    }


def open_dataset(path, **options):
    return ShardDataset(path, max_tokens=200, window_bytes=WINDOW_BYTES, **options)


def run_logged(path, log_file, kill_step):
    steps = []

    def compute_and_log(batch):
        if len(steps) == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)
        steps.append(batch.indices.tolist())
        # torchrun kills the other ranks at any moment, which must not leave an empty log.
        temporary_file = log_file.with_suffix(".tmp")
        temporary_file.write_text(json.dumps(steps))
        temporary_file.replace(log_file)
        return compute_values(batch)

    return compute_fields(open_dataset(path), compute_and_log)


def get_error_name(path):
    def fail_on_last_rank(batch):
        if dist.get_rank() == dist.get_world_size() - 1:
            raise ZeroDivisionError
        return {"other": batch.indices}

    try:
        compute_fields(open_dataset(path), fail_on_last_rank)
    except Exception as error:
        return type(error).__name__


def get_indices(batch):
    assert not batch.is_filler
    return {"index": batch.indices}


def main(directory, name, kill_step):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    if kill_step >= 0:
        run_logged(directory / "resumed", directory / f"{name}-{rank}.log", kill_step)
    replica = {"rank": rank // 2, "world_size": (dist.get_world_size() + 1) // 2}
    result = {
        "count": run_logged(directory / name, directory / f"{name}-{rank}.log", -1),
        "error": get_error_name(directory / name),
        "outputs": collect_outputs(open_dataset(directory / name), get_indices),
        "replicated": collect_outputs(open_dataset(directory / name, **replica), get_indices),
        # One sample leaves the other ranks with fillers.
        "tiny": collect_outputs(open_dataset(directory / "tiny"), get_indices),
        "tiny_count": compute_fields(open_dataset(directory / "tiny"), get_indices),
    }
    (directory / f"{name}-{rank}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
