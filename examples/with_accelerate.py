"""Accelerate: `accelerate launch examples/with_accelerate.py DATASET OUT`. Run again to resume."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from tiny_model import tiny_t5

from shardstream import Loader, Seq2Seq, ShardDataset
from shardstream.integrations.transformers import prepare_model

if __name__ == "__main__":
    dataset, out = sys.argv[1:]
    accelerator = Accelerator()
    model = tiny_t5()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-3))
    layout = Seq2Seq(padding_free=True)  # one shape, for torch.compile
    batches = ShardDataset(dataset, layout=layout, max_tokens=512, global_batches=4)
    prepare_model(model, batches)
    # The loader needs no `prepare()`: it detects its rank, and moves batches to the device.
    loader = Loader(batches, device=accelerator.device)
    accelerator.register_for_checkpointing(loader)
    if Path(out).exists():
        accelerator.load_state(out)
    accelerator.wait_for_everyone()
    while loader.epoch < 2:
        for step, update in enumerate(loader.updates(), 1):
            for batch in update.no_sync(model):
                accelerator.backward(model(**batch).loss * batch.loss_weight)
            optimizer.step()
            optimizer.zero_grad()
            if step % 5 == 0:
                accelerator.save_state(out, safe_serialization=False)
    accelerator.end_training()
