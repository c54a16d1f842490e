"""Save a state of each case in `tools.golden_cases`: `python -m tools.golden_states DIRECTORY`.

Run it once for each state version, into tests/golden/vN. Never rewrite the file of a release: it
stands for what users have stored.
"""

import hashlib
import json
import sys
from itertools import islice
from pathlib import Path
from typing import Any

from shardstream import Batch, Loader, Sample
from tools.golden_cases import Case, is_retired, list_cases

FILE_NAME = "saved_states.jsonl"
_SOURCE_STRIDE = 1000  # more than any source's samples


def save_state(case: Case) -> dict[str, Any]:
    """Return the state after the case's history, in epoch 1."""
    state: dict[str, Any] = {}
    for rank_count, worker_count, step_count in case.history:
        dataset = case.open(rank=0, world_size=rank_count)
        loader = Loader(dataset, num_workers=worker_count)
        loader.set_epoch(1)
        if state:
            loader.load_state_dict(state)
        for _ in islice(loader, step_count):
            state = loader.state_dict()
    return state


def get_sample_ids(item: Any) -> list[int]:
    """Return a number for each sample of a batch, which tells its source and its index."""
    if isinstance(item, Sample):
        return [] if item.is_filler else [item.index]
    if not isinstance(item, Batch):
        return list(item)
    if item.is_filler:
        return []
    sources = getattr(item, "sources", None)
    if sources is None:
        return list(item.indices.tolist())
    pairs = zip(sources.tolist(), item.indices.tolist(), strict=True)
    return [source * _SOURCE_STRIDE + index for source, index in pairs]


def read_remaining(case: Case, state: dict[str, Any]) -> dict[str, Any]:
    """Return the samples that all ranks get after a state, and a digest of their batches."""
    batches = []
    for rank in range(case.rank_count):
        dataset = case.open(rank=rank, world_size=case.rank_count)
        dataset.load_state_dict(state)
        batches.append([get_sample_ids(item) for item in dataset])
    samples = sorted(sample for steps in batches for batch in steps for sample in batch)
    digest = hashlib.sha256(json.dumps(batches).encode()).hexdigest()[:16]
    return {"samples": samples, "order": digest}


def write_states(directory: Path) -> None:
    lines = []
    for name, case in list_cases().items():
        if is_retired(name):
            continue
        state = save_state(case)
        saved = {"name": name, "state": state, **read_remaining(case, state)}
        lines.append(json.dumps(saved, separators=(",", ":")) + "\n")
    directory.mkdir(exist_ok=True)
    (directory / FILE_NAME).write_text("".join(lines))


if __name__ == "__main__":
    write_states(Path(sys.argv[1]))
