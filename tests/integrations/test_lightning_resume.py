"""A resume under Lightning continues with exactly the remaining batches, or raises."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from shardstream import Loader, ShardDataset, StateError
from tests.support import make_pairs, write_samples

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.steps = []

    def training_step(self, batch):
        self.steps.append((self.current_epoch, batch["labels"].tolist()))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Wrapper(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        yield from map(dict, self.dataset)


def run_fit(loader, checkpoint=None, **options):
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, **options)
    recorder = Recorder()
    trainer.fit(recorder, loader, ckpt_path=checkpoint)
    return trainer, recorder.steps


@pytest.mark.parametrize(
    ("stop_step", "options"),
    [
        (2, {"max_epochs": 3}),
        (5, {"max_epochs": 3}),
        (5, {"max_steps": 13}),
        (7, {"max_steps": 13}),
        (3, {"max_steps": 8, "limit_train_batches": 3}),
        (4, {"max_epochs": 3, "limit_train_batches": 0.6}),
    ],
)
def test_resume_after_max_steps_finishes_the_epoch(tmp_path, stop_step, options):
    path = write_samples(tmp_path / "data", make_pairs(10))
    _, expected = run_fit(Loader(ShardDataset(path, batch_size=2)), **options)
    loader = Loader(ShardDataset(path, batch_size=2))
    trainer, first = run_fit(loader, **options | {"max_steps": stop_step})
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    _, rest = run_fit(Loader(ShardDataset(path, batch_size=2)), tmp_path / "last.ckpt", **options)
    assert first + rest == expected


@pytest.mark.parametrize("stop_step", [2, 5])
def test_resume_of_a_wrapped_dataset_raises(tmp_path, stop_step):
    path = write_samples(tmp_path / "data", make_pairs(10))

    class Saver(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == stop_step == 2:
                trainer.save_checkpoint(tmp_path / "last.ckpt")

        def on_train_end(self, trainer, _):
            if stop_step == 5:
                trainer.save_checkpoint(tmp_path / "last.ckpt")

    def make_loader():
        return DataLoader(Wrapper(ShardDataset(path, batch_size=2)), batch_size=None)

    _, steps = run_fit(make_loader(), max_epochs=1, callbacks=[Saver()])
    assert len(steps) == 5
    with pytest.raises(StateError, match="wrapped"):
        run_fit(make_loader(), tmp_path / "last.ckpt", max_epochs=2)
