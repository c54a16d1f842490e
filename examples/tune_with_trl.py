"""Tune a language model on instructions with TRL's SFTTrainer.

    shardstream write sft/ --input alpaca.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
    torchrun --nproc-per-node 2 examples/tune_with_trl.py sft/ HuggingFaceTB/SmolLM2-135M-Instruct

Run it again, on any number of GPUs, and it resumes from its last checkpoint.
"""

import sys
from pathlib import Path

import torch
from trl import SFTConfig

from shardstream import Causal, ShardDataset
from shardstream.integrations.trl import ShardSFTTrainer


def main(data, model, out="tuned", max_length=2048, **options):
    if torch.cuda.is_available():
        options.setdefault("torch_compile_mode", "reduce-overhead")
    limits = {"max_length": max_length, "max_tokens": 2 * max_length}
    dataset = ShardDataset(data, layout=Causal(padding_free=True), global_batches=8, **limits)
    trainer = ShardSFTTrainer(model, SFTConfig(out, **options), train_dataset=dataset)
    trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:]).save_model()
