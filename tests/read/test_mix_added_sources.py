"""A state resumes a `Mix` that has gained a source for a later phase."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from shardstream import Causal, Loader, Mix, ShardDataset, Source, StateError
from tests.processes import ROOT
from tests.support import simulate_workers, write_samples
from tools.golden_cases import PAIRS, list_cases
from tools.golden_states import FILE_NAME, read_remaining

SIZES = {"a": 60, "b": 45, "c": 30}
EARLY = {"a": 1, "b": 3}
LATE = {"a": 1, "b": 1, "c": 2}
OPTIONS = {"layout": "causal", "max_tokens": 128}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("added_sources")
    rng = np.random.default_rng(0)
    paths = {}
    for name, size in SIZES.items():
        # The added source has another field, and the longest samples.
        field, max_length = ("text", 32) if name == "c" else ("input_ids", 20)
        samples = [{field: [5] * length} for length in rng.integers(2, max_length, size)]
        paths[name] = write_samples(directory / name, samples, block_samples=7)
    return paths


def make_saved_mix(paths):
    return Mix({name: paths[name] for name in EARLY}, weights=EARLY)


def make_extended_mix(paths, first_epoch=2):
    return Mix(paths, weights={**EARLY, "c": 0}, schedule={first_epoch: LATE})


def list_samples(batches):
    return [list(zip(batch.sources, batch.indices, strict=True)) for batch in batches]


def count_samples(batches):
    real_batches = [batch for batch in batches if not batch.is_filler]
    return Counter(sample for samples in list_samples(real_batches) for sample in samples)


@pytest.mark.parametrize(
    "options",
    [
        OPTIONS,
        {**OPTIONS, "global_batches": 2},
        {**OPTIONS, "layout": "packed", "max_length": 32, "window_bytes": 5000},
        {**OPTIONS, "layout": "concatenated", "max_length": 32},
        {**OPTIONS, "layout": Causal(padding_free=True)},
    ],
)
def test_the_epoch_finishes_unchanged_and_the_source_joins_later(paths, options):
    saved = ShardDataset(make_saved_mix(paths), **options)
    first_epoch = list(saved)
    second_epoch = list(saved)
    state = json.loads(json.dumps(second_epoch[1].state))

    def resume(state, **ranks):
        dataset = ShardDataset(make_extended_mix(paths), **options, **ranks)
        dataset.load_state_dict(state)
        return dataset

    resumed = resume(state)
    remaining = list(resumed)
    assert list_samples(remaining) == list_samples(second_epoch[2:])
    assert list_samples(resume(remaining[0].state)) == list_samples(second_epoch[3:])
    ranks = [simulate_workers(resume(state, rank=rank, world_size=3), 2) for rank in range(3)]
    assert count_samples(ranks[0] + ranks[1] + ranks[2]) == count_samples(remaining)

    third_epoch = list(resumed)
    assert len(third_epoch) == len(first_epoch)
    assert list_samples(resume(third_epoch[0].state)) == list_samples(third_epoch[1:])
    sources = np.concatenate([batch.sources for batch in third_epoch])
    assert set(sources) == {0, 1, 2}
    if options["layout"] == "concatenated":
        # Its batches list pieces, and the rest counts whole samples.
        return
    assert np.mean(sources == resumed.sources.index("c")) == pytest.approx(0.5, abs=0.02)
    # Each source continues where it stopped.
    counts = count_samples(first_epoch + second_epoch + third_epoch)
    for source, size in enumerate(SIZES.values()):
        assert np.ptp([counts[source, index] for index in range(size)]) <= 1


def test_a_source_joins_at_an_epoch_that_has_not_begun(paths):
    saved = ShardDataset(make_saved_mix(paths), **OPTIONS)
    last_batch = list(saved)[-1]
    expected = ShardDataset(make_extended_mix(paths, 1), **OPTIONS)
    expected.set_epoch(1)
    expected_samples = list_samples(expected)
    unstarted_state = Loader(saved).state_dict()
    assert (unstarted_state["epoch"], unstarted_state["progress"]) == (1, [])
    for state in (unstarted_state, last_batch.state):
        resumed = ShardDataset(make_extended_mix(paths, 1), **OPTIONS)
        resumed.load_state_dict(state)
        assert list_samples(list(resumed) or resumed) == expected_samples


def test_a_change_of_an_epoch_that_has_begun_raises(paths):
    saved = ShardDataset(make_saved_mix(paths), **OPTIONS)
    saved.set_epoch(1)
    state = next(iter(saved)).state
    extended = make_extended_mix(paths)
    changed_mixes = [
        make_extended_mix(paths, 1),
        replace(extended, weights=LATE),
        replace(extended, weights=None),
        replace(extended, weights={"a": 1, "b": 2, "c": 0}),
        replace(extended, schedule={1: {"a": 1, "b": 1, "c": 0}, 2: LATE}),
        replace(extended, epoch_samples=80),
        replace(extended, sources={name: paths[name] for name in "cab"}),
        replace(extended, sources={**paths, "b": Source(paths["b"], indices=range(40))}),
        Mix({"a": paths["a"], "b": [paths["b"], paths["c"]]}, weights=EARLY),
    ]
    for mix in changed_mixes:
        with pytest.raises(StateError, match="must come last, and have the weight 0"):
            ShardDataset(mix, **OPTIONS).load_state_dict(state)


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize("name", ["mix", "mix by tokens", "nested mix, packed", "scheduled mix"])
def test_a_stored_state_resumes_a_mix_that_is_nested_to_add_a_source(version, name):
    lines = (ROOT / "tests/golden" / version / FILE_NAME).read_text().splitlines()
    [saved] = [saved for saved in map(json.loads, lines) if saved["name"] == name]
    case = list_cases()[name]
    [saved_mix] = case.open.args
    mix = Mix(
        {"old": saved_mix, "new": Source(PAIRS, indices=range(20))},
        weights={"old": 1, "new": 0},
        schedule={saved["state"]["epoch"] + 1: {"old": 1, "new": 1}},
    )
    case = replace(case, open=partial(ShardDataset, mix, **case.open.keywords))
    remaining = read_remaining(case, saved["state"])
    assert (remaining["samples"], remaining["order"]) == (saved["samples"], saved["order"])
