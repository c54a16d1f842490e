"""`shardstream plan` and `head --state` with each choice of batch shape."""

import json

import pytest

from shardstream import BiEncoder, Causal, Pair, Preference, Seq2Seq, ShardDataset
from shardstream.inspection.replay import open_reader_for_state, replay_last_steps
from tests.processes import run_cli
from tests.support import make_pairs, write_samples


def measure_epoch(path, layout, **options):
    """Return the number of shapes and the padding. Real ids are positive."""
    batches = list(ShardDataset(path, layout=layout, **options))
    keys = ["input_ids", "labels"] if isinstance(layout, Seq2Seq) else ["input_ids"]
    shapes = {tuple(batch[key].shape for key in keys) for batch in batches}
    tensors = [batch[key] for batch in batches for key in keys]
    padding_count = sum(int((tensor <= 0).sum()) for tensor in tensors)
    return len(shapes), pytest.approx(padding_count / sum(tensor.numel() for tensor in tensors))


@pytest.mark.parametrize(
    ("flags", "layouts"),
    [
        (
            ["--padding-free"],
            {
                "padded": Seq2Seq(),
                "shapes=(32, 40)": Seq2Seq(shapes=(32, 40)),
                "padding_free=True": Seq2Seq(padding_free=True),
            },
        ),
        (
            ["--layout=causal"],
            {
                "padded": Causal(),
                "shapes=(32, 64, 80)": Causal(shapes=(32, 64, 80)),
                "pack=True": Causal(pack=True),
                "padding_free=True": Causal(padding_free=True),
            },
        ),
    ],
)
def test_plan_reports_the_shapes_and_padding_of_each_choice(tmp_path, flags, layouts):
    write_samples(tmp_path, make_pairs(600))
    flags = ["plan", tmp_path, "--max-tokens=400", "--max-length=100", *flags, "--json"]
    report = json.loads(run_cli(*flags).stdout)
    reported = {row["name"]: (row["shapes"], row["padding"]) for row in report["choices"]}
    assert reported == {
        name: measure_epoch(tmp_path, layout, max_tokens=400, max_length=100)
        for name, layout in layouts.items()
    }
    selected_name = "padding_free=True" if "--padding-free" in flags else "padded"
    assert (report["shapes"], report["padding"]) == reported[selected_name]


@pytest.mark.parametrize(
    "layout",
    [
        Seq2Seq(padding_free=True),
        Causal(padding_free=True),
        Pair(padding_free=True),
        BiEncoder(padding_free=True),
        Preference(padding_free=True),
        Preference(padding_free=True, max_prompt_length=4),
    ],
)
def test_state_replays_a_padding_free_step(tmp_path, layout):
    samples = make_pairs(200)
    if isinstance(layout, Preference):
        samples = [
            {"prompt": pair["src"], "chosen": pair["tgt"], "rejected": pair["tgt"][::2]}
            for pair in samples
        ]
    options = {"layout": layout, "max_tokens": 300, "max_length": 45, "world_size": 2}
    write_samples(tmp_path, samples)
    batches = [list(ShardDataset(tmp_path, rank=rank, **options))[3] for rank in range(2)]
    replayed = replay_last_steps(*open_reader_for_state(tmp_path, batches[0].state), 1)
    assert [step.indices for step in replayed] == [batch.indices.tolist() for batch in batches]


def test_plan_omits_a_choice_that_cannot_hold_a_sample(tmp_path):
    write_samples(tmp_path, [{"prompt": [3] * 20, "chosen": [4], "rejected": [5]}])
    flags = ["--layout=preference", "--max-tokens=32", "--padding-free", "--json"]
    report = json.loads(run_cli("plan", tmp_path, *flags).stdout)
    assert [choice["name"] for choice in report["choices"]] == ["padding_free=True"]
