"""Common misconfigurations raise immediately, with a message that names the fix."""

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader

from examples.tiny_model import tiny_t5
from shardstream import Loader, OptionError, ShardDataset
from shardstream.integrations.transformers import ShardTrainer
from tests.processes import run_torchrun
from tests.programs.wrappers import SizedWrapper, Wrapper
from tests.support import assert_each_once


def test_two_real_ranks_reject_a_second_split(corpus):
    output = run_torchrun("tests/programs/second_split.py", corpus).stdout
    assert output.count("rejected 5") == 2
    assert output.count("steps a prepared scheduler 2 times") == 2


def test_updates_raise_if_accelerate_accumulates_gradients(corpus):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = Loader(ShardDataset(corpus, max_tokens=200), device=accelerator.device)
    assert_each_once(loader, 503)
    with pytest.raises(OptionError, match="gradient_accumulation_steps=2"):
        next(loader.updates())
    accelerator.gradient_accumulation_steps = 1  # all accelerators share this value


def test_prepare_passes_a_loader_through_and_rejects_a_dataloader(corpus):
    accelerator, dataset = Accelerator(cpu=True), ShardDataset(corpus, max_tokens=200)
    assert_each_once(accelerator.prepare(Loader(dataset)), 503)
    with pytest.raises(OptionError, match=r"shardstream\.Loader"):
        next(iter(accelerator.prepare(DataLoader(dataset, batch_size=None))))


def test_a_plain_trainer_is_rejected(corpus, tmp_path):
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    trainer = transformers.Trainer(tiny_t5(999), args, None, ShardDataset(corpus, max_tokens=200))
    with pytest.raises(OptionError, match="ShardSeq2SeqTrainer"):
        trainer.train()


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(batch)
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def make_lightning_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, **quiet, **options)


@pytest.mark.parametrize("shuffle", [True, False])
def test_lightning_rejects_a_dataloader_for_training_only(corpus, shuffle):
    dataset, model = ShardDataset(corpus, max_tokens=999, shuffle=shuffle), Recorder()
    with pytest.raises(OptionError, match=r"shardstream\.Loader"):
        make_lightning_trainer(max_epochs=2).fit(model, DataLoader(dataset, batch_size=None))
    assert not model.trained
    valid = DataLoader(ShardDataset(corpus, max_tokens=999), batch_size=None)
    make_lightning_trainer(max_epochs=1, precision="64-true").fit(model, Loader(dataset), valid)
    assert_each_once(model.trained, 503)
    assert_each_once(model.validated, 503)


def test_a_lightning_hook_can_call_len(corpus):
    class Sized(Recorder):
        def train_dataloader(self):
            dataset = ShardDataset(corpus, batch_size=200)
            assert len(dataset) == len(DataLoader(dataset, None)) == 3
            return Loader(dataset)

    make_lightning_trainer(max_epochs=1).fit(model := Sized())
    assert_each_once(model.trained, 503)


@pytest.mark.parametrize(("workers", "start_method"), [(0, None), (2, "fork"), (2, "forkserver")])
@pytest.mark.parametrize("wrapper", [Wrapper, SizedWrapper])
def test_a_wrapped_dataset_advances_its_epoch_under_lightning(
    corpus, workers, start_method, wrapper
):
    dataset = wrapper(ShardDataset(corpus, batch_size=26))
    loader = DataLoader(dataset, None, num_workers=workers, multiprocessing_context=start_method)
    make_lightning_trainer(max_epochs=3).fit(model := Recorder(), loader)
    assert [batch.state["epoch"] for batch in model.trained] == [0] * 20 + [1] * 20 + [2] * 20


def test_lightnings_sanity_check_consumes_no_validation_samples(corpus):
    trainer, model = make_lightning_trainer(max_epochs=1), Recorder()
    trainer.num_sanity_val_steps = 2
    valid = DataLoader(ShardDataset(corpus, batch_size=50), None)
    trainer.fit(model, Loader(ShardDataset(corpus, batch_size=200)), valid)
    assert_each_once(model.validated[2:], 503)


@pytest.mark.parametrize("interval", [{"every_n_train_steps": 1}, {"every_n_epochs": 1}])
def test_lightning_resumes_from_every_checkpoint(corpus, tmp_path, interval):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def fit(checkpoint=None, callbacks=None):
        model = Recorder()
        trainer = make_lightning_trainer(max_epochs=3)
        trainer.callbacks += callbacks or []
        loaders = [Loader(ShardDataset(corpus, batch_size=200)) for _ in range(2)]
        trainer.fit(model, *loaders, ckpt_path=checkpoint)
        return [batch.indices.tolist() for batch in model.trained]

    expected = fit(callbacks=[ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **interval)])
    assert len(expected) == 9
    checkpoints = sorted(tmp_path.iterdir())
    assert len(checkpoints) >= 3
    for checkpoint in checkpoints:
        assert fit(checkpoint) == expected[int(checkpoint.stem.removeprefix("step=")) :]


def test_lightning_rejects_a_dataloader_whose_len_is_too_low(corpus):
    loader = DataLoader(ShardDataset(corpus), 16, num_workers=2, collate_fn=list)
    with pytest.raises(OptionError, match="one worker"):
        make_lightning_trainer().validate(Recorder(), loader)


def test_a_batch_keeps_its_attributes_when_a_framework_rebuilds_it(corpus):
    from accelerate.utils import convert_to_fp32
    from torch.distributed.utils import _apply_to_tensors, _to_kwargs

    batch = next(iter(ShardDataset(corpus, max_tokens=200)))
    # DDP rebuilds only a batch whose tensors change their device.
    [[by_ddp]], _ = _to_kwargs((batch,), None, torch.device("meta"), False)
    for rebuilt in (by_ddp, convert_to_fp32(batch), _apply_to_tensors(torch.clone, batch)):
        assert rebuilt is not batch
        assert (rebuilt.num_tokens, rebuilt.state) == (batch.num_tokens, batch.state)
        assert {type(key) for key in rebuilt} == {type(key) for key, _ in batch.items()} == {str}


def test_accumulation_that_conflicts_with_global_batches_raises(corpus, tmp_path):
    dataset = ShardDataset(corpus, batch_size=9, global_batches=4)
    with pytest.raises(OptionError, match="accumulate_grad_batches=3"):
        make_lightning_trainer(accumulate_grad_batches=3).fit(Recorder(), Loader(dataset))
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, gradient_accumulation_steps=3)
    with pytest.raises(OptionError, match="gradient_accumulation_steps=3"):
        ShardTrainer(tiny_t5(999), args, train_dataset=dataset).train()
