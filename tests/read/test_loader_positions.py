"""Peeks, and other loops over a Loader's dataset, consume no samples of that Loader."""

import copy
from itertools import islice

import lightning
import pytest
import torch

from shardstream import Loader, ShardDataset
from tests.support import assert_each_once, list_indices


@pytest.fixture
def open_dataset(corpus):
    return lambda **options: ShardDataset(corpus, batch_size=25, **options)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("trained_count", [0, 3])
@pytest.mark.parametrize("iterate", [iter, Loader.updates])
def test_a_state_saved_after_a_peek_skips_nothing(open_dataset, shuffle, trained_count, iterate):
    loader = Loader(open_dataset(shuffle=shuffle))
    trained = list(islice(loader, trained_count))
    next(iterate(loader))
    resumed = Loader(open_dataset(shuffle=shuffle))
    resumed.load_state_dict(loader.state_dict())
    assert_each_once([*trained, *resumed], 503)


def test_a_state_saved_inside_the_first_step_counts_that_step(open_dataset):
    loader = Loader(open_dataset())
    resumed = Loader(open_dataset())
    for batch in loader:
        resumed.load_state_dict(loader.state_dict())
        assert_each_once([batch, *resumed], 503)
        break


@pytest.mark.parametrize("wrap", [Loader, lambda dataset: dataset])
def test_an_evaluation_between_loops_consumes_no_training_batches(open_dataset, wrap):
    dataset = open_dataset()
    training = wrap(dataset)
    evaluation = Loader(dataset)
    trained = list(islice(training, 4))
    assert_each_once(evaluation, 503)
    evaluation.set_epoch(7)
    list(islice(evaluation, 6))
    list(islice(Loader(dataset), 6))
    assert list_indices([*trained, *training]) == list_indices(open_dataset())


def test_an_evaluation_inside_a_loop_gets_every_sample_and_keeps_the_state(open_dataset):
    dataset = open_dataset()
    training = Loader(dataset)
    trained = []
    for batch in training:
        trained.append(batch)
        if len(trained) == 4:
            assert_each_once(Loader(dataset), 503)
            list(islice(dataset, 6))
            break
    assert (training.epoch, training.state_dict()) == (0, trained[-1].state)
    assert_each_once([*trained, *training], 503)


def test_a_new_loader_continues_after_the_latest_loop(open_dataset):
    reference = open_dataset()
    expected = [batch for _ in range(3) for batch in reference]
    dataset = open_dataset()
    batches = [*islice(dataset, 3), *islice(Loader(dataset), 4)]
    for _ in range(3):
        batches += Loader(dataset)
    assert list_indices(batches) == list_indices(expected)


def test_the_dataset_sets_the_position_of_all_of_its_loaders(open_dataset):
    expected = list(open_dataset())
    dataset = open_dataset()
    dataset, loaders = copy.deepcopy((dataset, [Loader(dataset), Loader(dataset)]))
    list(islice(loaders[0], 3))
    list(loaders[1])
    dataset.set_epoch(1)
    assert [(loader.epoch, loader.steps_left()) for loader in loaders] == [(1, len(expected))] * 2
    dataset.load_state_dict(expected[4].state)
    assert [list_indices(loader) for loader in loaders] == [list_indices(expected[5:])] * 2
    assert dataset.epoch == 1


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.trained = []
        self.validated = []

    def training_step(self, batch):
        self.trained.append(batch)
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def make_trainer(**options):
    return lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )


def test_a_single_step_under_lightning_counts_in_the_state(open_dataset):
    model = Recorder()
    loader = Loader(open_dataset())
    make_trainer(max_steps=1).fit(model, loader)
    assert [loader.state_dict()] == [batch.state for batch in model.trained]


def test_lightning_validates_on_the_training_dataset_in_mid_epoch(open_dataset):
    model = Recorder()
    dataset = open_dataset()
    make_trainer(max_epochs=1, val_check_interval=15).fit(model, Loader(dataset), Loader(dataset))
    assert_each_once(model.trained, 503)
    assert_each_once(model.validated, 503)
