"""Lightning: `python examples/with_lightning.py DATASET OUT`. Run it again to resume."""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tiny_model import tiny_t5

from shardstream import Loader, Seq2Seq, ShardDataset
from shardstream.integrations.transformers import prepare_model


class Translator(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny_t5()

    def training_step(self, batch):
        return self.model(**batch).loss * batch.loss_weight

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


if __name__ == "__main__":
    dataset, out = sys.argv[1:]
    checkpoints = ModelCheckpoint(
        out, "latest", every_n_train_steps=5, enable_version_counter=False
    )
    trainer = lightning.Trainer(devices=2, max_epochs=2, callbacks=[checkpoints], logger=False)
    latest = Path(out, "latest.ckpt")
    layout = Seq2Seq(padding_free=True)  # one shape, for torch.compile
    # Lightning sets the loader's epoch, and keeps its state in each checkpoint.
    loader = Loader(ShardDataset(dataset, layout=layout, max_tokens=512, global_batches=4))
    translator = Translator()
    prepare_model(translator, loader)
    trainer.fit(translator, loader, ckpt_path=latest if latest.exists() else None)
