"""`Loader.updates()`, alone and with real ranks, against a plain loop over samples."""

from itertools import islice

import pytest
import torch

from shardstream import Loader, OptionError, ShardDataset, Stream
from tests.processes import run_torchrun
from tests.programs import updates as program
from tests.support import (
    assert_each_once,
    list_indices,
    list_real_indices,
    make_pairs,
    write_samples,
)

PAIRS = make_pairs(150)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("data"), PAIRS, block_samples=16)


def train_reference_weights(data, ranks=1, size=5, options=program.OPTIONS):
    """Train on each update's samples one by one, with no padding and no weights."""
    model = program.Tiny()
    optimizer = torch.optim.SGD(model.parameters(), program.RATE)
    datasets = [ShardDataset(data, rank=r, world_size=ranks, **options) for r in range(ranks)]
    for _ in range(program.EPOCHS):
        steps = zip(*datasets, strict=True)
        while update := [PAIRS[i] for step in islice(steps, size) for i in list_real_indices(step)]:
            for pair in update:
                ids, labels = torch.tensor([pair["src"]]), torch.tensor([pair["tgt"]])
                token_fraction = len(pair["tgt"]) / sum(len(other["tgt"]) for other in update)
                (model(ids, torch.ones_like(ids), labels)["loss"] * token_fraction).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert (model.output.bias - program.Tiny().output.bias).abs().max() > 1e-2
    return model.state_dict()


def assert_weights(file, expected):
    torch.testing.assert_close(torch.load(file), expected, rtol=0, atol=1e-5)


def test_weights_are_equal_on_any_ranks_also_after_a_kill_and_an_elastic_resume(data, tmp_path):
    expected = train_reference_weights(data)
    for name, runs in {"one": [(1, 0)], "three": [(3, 0)], "killed": [(2, 4), (3, 0)]}.items():
        (output_directory := tmp_path / name).mkdir()
        for ranks, kill_at in runs:
            options = {"ranks": ranks, "env": {"KILL_AT": str(kill_at)}, "check": not kill_at}
            run_torchrun("tests/programs/updates.py", data, output_directory, "ddp", **options)
            assert (output_directory / "ddp.pt").exists() != bool(kill_at)
        assert_weights(output_directory / "ddp.pt", expected)
        tokens = torch.load(output_directory / "saved.pt")[2]
        assert sum(tokens) == program.EPOCHS * sum(len(pair["tgt"]) for pair in PAIRS)


def test_two_ranks_take_the_same_updates_under_every_framework(data, tmp_path):
    modes, expected = (
        ["ddp", "fsdp", "accelerate", "trainer", "lightning"],
        train_reference_weights(data),
    )
    run_torchrun("tests/programs/updates.py", data, tmp_path, "step_multiple", *modes)
    for mode in modes:
        assert_weights(tmp_path / f"{mode}.pt", expected)
    options = {"max_tokens": 120, "step_multiple": 3}
    assert_weights(tmp_path / "step_multiple.pt", train_reference_weights(data, 2, 3, options))


def test_updates_peek_and_continue_as_batch_iteration_does(data):
    loader = Loader(ShardDataset(data, batch_size=4, global_batches=4))
    first = next(loader.updates())
    rounds = [update for _ in range(4) for update in islice(loader.updates(), 3)]
    assert (list_indices(first), len(rounds), loader.epoch) == (list_indices(rounds[0]), 10, 1)
    assert_each_once([batch for update in rounds for batch in update], 150)
    for update in rounds:
        assert update.num_tokens == sum(len(PAIRS[i]["tgt"]) for i in list_real_indices(update))
        assert sum(batch.loss_weight for batch in update) == pytest.approx(1)
    loader.load_state_dict(rounds[2].state)
    assert list(map(list_indices, loader.updates())) == list(map(list_indices, rounds[3:]))
    loader.load_state_dict(rounds[2][0].state)
    assert list(map(len, loader.updates())) == [3] + [4] * 7


def test_without_accumulation_an_update_is_one_batch(data):
    for dataset in (ShardDataset(data, batch_size=40), Stream(PAIRS).bucket(batch_size=40)):
        assert [[b.loss_weight for b in u] for u in Loader(dataset).updates()] == [[1]] * 4


def test_a_weight_that_cannot_be_known_is_an_error(data):
    with pytest.raises(OptionError, match="made of batches, not of a Sample"):
        next(Loader(ShardDataset(data)).updates())
    loader = Loader(ShardDataset(data, batch_size=4, rank=0, world_size=2))
    with pytest.raises(OptionError, match=r"Loader\.updates"):
        _ = next(iter(loader)).loss_weight
    with pytest.raises(OptionError, match=r"start torch\.distributed"):
        _ = next(loader.updates())[0].loss_weight
