"""Options that only state version 2 accepted open for its states, and raise in a new epoch."""

import pytest

from shardstream import Causal, OptionError, ShardDataset
from tests.support import write_samples

SAMPLES = [{"src": [5 + index] * (1 + index % 3), "tgt": [9, 8, 7]} for index in range(20)]
# Saved by the last release after two batches.
STATE = {
    "version": 2,
    "epoch": 0,
    "progress": [[1, 1, 1, 2]],
    "data": {"samples": 20, "blocks": 1, "hash": "b16e1526dba63f98"},
    "options": {
        "max_tokens": None,
        "batch_size": 2,
        "shuffle": True,
        "seed": 0,
        "max_length": None,
        "too_long": "truncate",
        "drop_last": False,
        "window_bytes": 33554432,
        "pad_to_multiple_of": 1,
        "fields": "tgt+0",
        "layout": "Causal",
        "reads": "tgt",
    },
}


def test_older_state_finishes_before_the_error(tmp_path):
    masked = write_samples(
        tmp_path / "m", [sample | {"loss_mask": [0, 1, 1]} for sample in SAMPLES]
    )
    dataset = ShardDataset(masked, batch_size=2, layout=Causal(response="tgt"))
    with pytest.raises(OptionError, match="would ignore"):
        next(iter(dataset))
    dataset.load_state_dict(STATE)
    assert len({index for batch in dataset for index in batch.indices.tolist()}) == 16
    with pytest.raises(OptionError, match="would ignore"):
        next(iter(dataset))
