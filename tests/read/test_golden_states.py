"""A state that any release saved finishes its epoch with exactly the samples that it had left."""

import json

import pytest

from shardstream.plan.cursor import STATE_VERSION
from tests.processes import ROOT
from tests.support import list_indices
from tools.golden_cases import list_cases
from tools.golden_states import FILE_NAME, read_remaining

CASES = list_cases()
SAVED = [
    pytest.param(saved, id=f"{path.parent.name}: {saved['name']}")
    for path in sorted(ROOT.glob(f"tests/golden/*/{FILE_NAME}"))
    for saved in map(json.loads, path.read_text().splitlines())
]


@pytest.mark.parametrize("saved", SAVED)
def test_saved_state_yields_its_remaining_samples_in_order(saved):
    remaining = read_remaining(CASES[saved["name"]], saved["state"])
    assert remaining["samples"] == saved["samples"] != []
    assert remaining["order"] == saved["order"]


@pytest.mark.parametrize("name", ["bi_encoder", "packed, kto", "stream: bi_encoder"])
def test_epoch_after_an_old_state_has_the_current_order(name):
    [saved] = [param.values[0] for param in SAVED if param.id == f"v2: {name}"]
    resumed = CASES[name].open()
    resumed.load_state_dict(saved["state"])
    assert {batch.state["version"] for batch in resumed} == {2}
    expected = CASES[name].open()
    expected.set_epoch(2)
    next_epoch = list(resumed)
    assert list_indices(next_epoch) == list_indices(expected)
    assert {batch.state["version"] for batch in next_epoch} == {STATE_VERSION}
