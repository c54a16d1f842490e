"""Hugging Face's Trainer: `torchrun examples/with_trainer.py DATASET OUT`. Run again to resume."""

import sys
from pathlib import Path

import torch
from tiny_model import tiny_t5
from transformers import Seq2SeqTrainingArguments

from shardstream import Seq2Seq, ShardDataset
from shardstream.integrations.transformers import ShardSeq2SeqTrainer

if __name__ == "__main__":
    dataset, out = sys.argv[1:]
    trainer = ShardSeq2SeqTrainer(
        model=tiny_t5(),
        args=Seq2SeqTrainingArguments(
            out,
            num_train_epochs=2,
            save_steps=5,
            label_smoothing_factor=0.1,
            predict_with_generate=True,
            use_cpu=not torch.cuda.is_available(),
        ),
        train_dataset=ShardDataset(dataset, layout=Seq2Seq(padding_free=True), max_tokens=1024),
        # `generate` takes padded batches.
        eval_dataset=ShardDataset(dataset, max_tokens=1024, shuffle=False),
    )
    trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
    print(trainer.evaluate())
