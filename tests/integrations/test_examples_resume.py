"""Each framework's example, in real processes: stopped mid-epoch, then resumed exactly."""

import json
import shutil
from collections import Counter
from functools import cache
from itertools import chain

import pytest

from tests.processes import ROOT, run_script, run_torchrun
from tests.support import make_pairs, write_samples

SAMPLES = 700


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    pairs = [
        {"src": [i // 100 + 3, i % 100 + 3] + [3] * len(pair["src"]), "tgt": [4] * len(pair["tgt"])}
        for i, pair in enumerate(make_pairs(SAMPLES))
    ]
    return write_samples(tmp_path_factory.mktemp("numbered"), pairs)


def train(example, dataset, directory, ranks, stop_at=-1):
    """Return the samples of each optimizer step, over all ranks."""
    batches = 4 // ranks if example in ("accelerate", "lightning") else 1
    (log_directory := directory / f"watch-{stop_at}").mkdir()
    env = {"WATCH": str(log_directory), "STOP_AT": str(stop_at * batches), "RANKS": str(ranks)}
    env |= {"ACCELERATE_USE_CPU": "true"}
    program = ("tests/programs/watched.py", ROOT / f"examples/with_{example}.py")
    arguments = (*program, dataset, directory / "out")
    if example == "lightning":  # its own launcher, which sets no RANK
        run_script(*arguments, env=env, cwd=ROOT)
    else:
        run_torchrun(*arguments, ranks=ranks, env=env)
    logs = [(log_directory / f"{rank}.jsonl").read_text().splitlines() for rank in range(ranks)]
    steps = [[i for line in step for i in json.loads(line)] for step in zip(*logs, strict=True)]
    return [
        sorted(chain(*steps[start : start + batches])) for start in range(0, len(steps), batches)
    ]


@pytest.fixture(scope="module")
def get_stopped_run(numbered, tmp_path_factory):
    """Cases that differ only in how they resume share one launch of the stopped run."""

    @cache
    def get_stopped_run(example, ranks):
        directory = tmp_path_factory.mktemp(example)
        return train(example, numbered, directory, ranks, stop_at=7), directory / "out"

    return get_stopped_run


@pytest.mark.parametrize(
    ("example", "ranks_before", "ranks_after"),
    [
        ("torchdata", 2, 2),
        ("accelerate", 2, 2),
        ("lightning", 2, 2),
        ("lightning", 1, 2),
        ("lightning", 2, 1),
        ("trainer", 2, 2),
        ("trainer", 1, 2),
        ("trainer", 2, 1),
    ],
)
def test_a_resumed_run_trains_on_every_sample_once_an_epoch(
    numbered, get_stopped_run, tmp_path, example, ranks_before, ranks_after
):
    stopped, output_directory = get_stopped_run(example, ranks_before)
    shutil.copytree(output_directory, tmp_path / "out")
    assert len(stopped) == 7
    resumed = train(example, numbered, tmp_path, ranks_after)
    seen = [i for step in stopped[:5] + resumed for i in step]  # the checkpoint is from step 5
    first, second = seen[:SAMPLES], seen[SAMPLES:]
    assert Counter(first) == Counter(second) == Counter(range(SAMPLES))
    assert first != second
    if ranks_before == ranks_after or example == "lightning":
        assert resumed[:2] == stopped[5:]
