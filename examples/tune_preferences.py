"""Tune a language model on preferences with TRL's DPOTrainer.

shardstream write prefs/ --input pairs.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
python examples/tune_preferences.py prefs/ HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys
from pathlib import Path

import torch
from trl import DPOConfig

from shardstream import Preference, ShardDataset
from shardstream.integrations.trl import ShardDPOTrainer


def main(data, model, out="preferring", max_length=1024, **options):
    if torch.cuda.is_available():
        options.setdefault("torch_compile_mode", "reduce-overhead")
    limits = {"max_length": max_length, "max_tokens": 4 * max_length}
    dataset = ShardDataset(data, layout=Preference(padding_free=True), global_batches=8, **limits)
    trainer = ShardDPOTrainer(model, args=DPOConfig(out, **options), train_dataset=dataset)
    trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:]).save_model()
