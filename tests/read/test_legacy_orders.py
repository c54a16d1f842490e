"""Saved states keep the samples that they had left, even where the order has since changed."""

import json

import pytest

from shardstream import Loader, Mix, ShardDataset, Source, SpanCorruption, Stream
from tests.processes import ROOT
from tests.support import list_indices

GOLDEN = ROOT / "tests/golden/v1"


def open_unshuffled_mix(**size):
    mix = Mix(dict.fromkeys("ab", GOLDEN / "encoded"), weights={"a": 1, "b": 2})
    return ShardDataset(mix, shuffle=False, window_bytes=6000, **size)


LOADERS = {
    "unshuffled mix": lambda: Loader(open_unshuffled_mix(max_tokens=30)),
    "unshuffled mix of fixed sizes": lambda: Loader(
        open_unshuffled_mix(batch_size=4), num_workers=2
    ),
    "stream of an unshuffled mix": lambda: Loader(
        Stream(open_unshuffled_mix()).bucket(30, shuffle=False)
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_finishes_its_epoch_in_the_old_order_and_the_next_is_in_the_new(name):
    saved, loader = json.loads((GOLDEN / "old_orders.json").read_text())[name], LOADERS[name]()
    loader.load_state_dict(saved["state"])
    remaining = list(loader)
    assert list_indices(remaining) == saved["rest"]
    assert list_indices(loader) == list_indices(LOADERS[name]())
    loader.load_state_dict(remaining[1].state)
    assert list_indices(loader) == saved["rest"][2:]


def make_version_2_sources():
    path = ROOT / "tests/golden/v2/encoded"
    swapped = Source(path, fields={"src": "tgt", "tgt": "src"}, tags={"src": 9}).split(5)[0]
    mix = Mix({"a": path, "b": swapped}, weights={"a": 1, "b": 3}, schedule={1: 5.0})
    spans = SpanCorruption(sentinels=range(90, 99))
    return {
        "scheduled mix": (mix, {"max_tokens": 40}),
        "packed mix": (mix, {"layout": "packed", "max_length": 32, "batch_size": 2}),
        "global batches": (swapped, {"batch_size": 3, "global_batches": 4}),
        "augmented": (path, {"max_tokens": 40, "augment": spans}),
        "no duplicates": (mix, {"layout": "bi_encoder", "batch_size": 6}),
    }


@pytest.mark.parametrize("name", make_version_2_sources())
def test_a_state_of_version_2_has_the_same_samples_left(name):
    saved = json.loads((ROOT / "tests/golden/v2/source_states.json").read_text())[name]
    source, options = make_version_2_sources()[name]
    loader = Loader(ShardDataset(source, window_bytes=6000, **options))
    loader.load_state_dict(saved["state"])
    assert list_indices(loader) == saved["rest"] != []
