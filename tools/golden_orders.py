"""Golden states for packing, mixes and streams, each with the batches that follow it."""

import json
from itertools import islice
from pathlib import Path

from shardstream import Loader, Mix, ShardDataset, Stream, Writer


def loaders(directory: Path) -> dict[str, Loader]:
    encoded = directory / "encoded"
    masked = directory / "masked"
    mix = Mix(
        {"a": encoded, "b": encoded},
        weights={"a": 1, "b": 6},
        tags={"b": {"src": 9}},
        epoch_samples=210,
    )
    options = {"seed": 5, "window_bytes": 6000}
    stream = Stream(ShardDataset(encoded, seed=5), seed=5).shuffle(7).bucket(14, window_bytes=900)
    datasets = {
        "pair": ShardDataset(encoded, layout="pair", max_tokens=24, **options),
        "packed": ShardDataset(encoded, layout="packed", max_length=16, batch_size=2, **options),
        "masked": ShardDataset(masked, layout="causal", max_length=6, max_tokens=12, **options),
        "mix": ShardDataset(mix, max_tokens=30, **options),
        "mix of fixed sizes": ShardDataset(mix, batch_size=4, **options),
        "mix of large sizes": ShardDataset(mix, batch_size=25, **options),
        "balance": ShardDataset(encoded, max_tokens=14, balance=True, **options),
        "global batches": ShardDataset(encoded, max_tokens=14, global_batches=4, **options),
        "global batches of a mix": ShardDataset(mix, batch_size=4, global_batches=8, **options),
        "no buckets": ShardDataset(encoded, batch_size=3, bucket=False, **options),
        "stream": stream,
        "endless stream": stream.endless(9),
    }
    return {name: Loader(dataset) for name, dataset in datasets.items()}


def rest_of(loader: Loader) -> list[list[int]]:
    return [batch.indices.tolist() for batch in loader]


def write_orders(directory: Path) -> None:
    with Writer(directory / "masked", block_samples=6) as writer:
        for n in range(30):
            ids = range(3, 5 + n % 8)
            writer.write({"input_ids": ids, "loss_mask": [int(i > n % 11) for i in ids]})
    lines = []
    for name, loader in loaders(directory).items():
        loader.set_epoch(1)
        state = list(islice(loader, 2))[-1].state
        loader.load_state_dict(state)
        lines.append(json.dumps({"name": name, "state": state, "rest": rest_of(loader)}) + "\n")
    (directory / "orders.jsonl").write_text("".join(lines))
