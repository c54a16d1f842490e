"""Train a tiny model by updates: `updates.py CORPUS OUT MODE...`, once for each mode.

`ddp` saves after every update, resumes from there, and is killed after update $KILL_AT.
"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shardstream import Loader, ShardDataset

OPTIONS = {"max_tokens": 120, "global_batches": 5, "window_bytes": 9000}
RATE, EPOCHS = 0.5, 2


class Tiny(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.output = torch.nn.Embedding(999, 8), torch.nn.Linear(8, 999)

    def forward(self, input_ids, attention_mask, labels):
        mask = attention_mask[..., None]
        logits = self.output((self.embedding(input_ids) * mask).sum(1) / mask.sum(1))
        logits = logits[..., None].expand(-1, -1, labels.shape[1])
        return {"loss": torch.nn.functional.cross_entropy(logits, labels)}


def train(model, loader, backward=torch.Tensor.backward, after_update=lambda update: None):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(loader.epoch, EPOCHS):
        for update in loader.updates():
            for batch in update.no_sync(model):
                backward(model(**batch)["loss"] * batch.loss_weight)
            optimizer.step()
            optimizer.zero_grad()
            after_update(update)


def train_ddp(corpus, output_directory, options=OPTIONS):
    model, loader, token_counts, syncs = Tiny(), Loader(ShardDataset(corpus, **options)), [], []
    if options is OPTIONS and (output_directory / "saved.pt").exists():
        weights, state, token_counts = torch.load(output_directory / "saved.pt")
        model.load_state_dict(weights)
        loader.load_state_dict(state)

    def reduce_bucket(_, bucket):
        syncs.append(len(token_counts))
        future = dist.all_reduce(bucket.buffer().div_(dist.get_world_size()), async_op=True)
        return future.get_future().then(lambda summed: summed.value()[0])

    def save(update):
        assert syncs.count(len(token_counts)) == 1
        token_counts.append(update.num_tokens)
        if options is OPTIONS and not dist.get_rank():
            torch.save(
                (model.state_dict(), update.state, token_counts), output_directory / "saved.pt"
            )
        if len(token_counts) == int(os.environ.get("KILL_AT", 0)):
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    LIVE_OBJECTS.append(parallel := DistributedDataParallel(model))
    parallel.register_comm_hook(None, reduce_bucket)
    train(parallel, loader, after_update=save)
    return model.state_dict()


def train_step_multiple(corpus, output_directory):
    return train_ddp(corpus, output_directory, {"max_tokens": 120, "step_multiple": 3})


def train_fsdp(corpus, output_directory):
    from torch.distributed.fsdp import fully_shard

    train(model := fully_shard(Tiny()), Loader(ShardDataset(corpus, **OPTIONS), num_workers=1))
    return {name: weight.full_tensor() for name, weight in model.state_dict().items()}


def train_accelerate(corpus, output_directory):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    LIVE_OBJECTS.append(parallel := accelerator.prepare(model := Tiny()))
    loader = Loader(ShardDataset(corpus, **OPTIONS), device=accelerator.device)
    train(parallel, loader, accelerator.backward)
    return model.state_dict()


def train_trainer(corpus, output_directory):
    from transformers import TrainingArguments

    from shardstream.integrations.transformers import ShardTrainer

    sgd_options = {
        "optim": "sgd",
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "use_cpu": True,
    }
    args = TrainingArguments(
        output_directory,
        learning_rate=RATE,
        num_train_epochs=EPOCHS,
        save_strategy="no",
        **sgd_options,
    )
    LIVE_OBJECTS.append(
        ShardTrainer(model := Tiny(), args, train_dataset=ShardDataset(corpus, **OPTIONS))
    )
    LIVE_OBJECTS[-1].train()
    return model.state_dict()


def train_lightning(corpus, output_directory):
    from lightning import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Tiny()

        def training_step(self, batch):
            return self.model(**batch)["loss"] * batch.loss_weight

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    for limit, resumed in (
        ({"max_steps": 5}, None),
        ({"max_epochs": EPOCHS}, output_directory / "step=4.ckpt"),
    ):
        saver = ModelCheckpoint(output_directory, "{step}", every_n_train_steps=4, save_top_k=-1)
        LIVE_OBJECTS.append(
            Trainer(devices=dist.get_world_size(), callbacks=[saver], **limit, **quiet)
        )
        LIVE_OBJECTS[-1].fit(
            module := Module(), Loader(ShardDataset(corpus, **OPTIONS)), ckpt_path=resumed
        )
    return module.model.state_dict()


# Freeing a DDP model just after its last step can deadlock in gloo.
LIVE_OBJECTS = []

if __name__ == "__main__":
    corpus, output_directory, *modes = sys.argv[1:]
    dist.init_process_group("gloo")
    for mode in modes:
        weights = globals()[f"train_{mode}"](corpus, Path(output_directory))
        if not dist.get_rank():
            torch.save(weights, Path(output_directory, f"{mode}.pt"))
    dist.barrier()
    os._exit(0)
