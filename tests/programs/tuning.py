"""Run the examples of the three trainers, and record the samples that each step trains on."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from examples import train_embeddings, tune_preferences, tune_with_trl
from shardstream.integrations.trainer import ShardTrainerMixin

EXAMPLES = {
    "sft": (tune_with_trl, "llama", 16),
    "dpo": (tune_preferences, "llama", 16),
    "embeddings": (train_embeddings, "bert", 30),
}


def train(name, directory, **options):
    """Return the trainer, and the indices of its batches."""
    (example, model, size), seen, step = EXAMPLES[name], [], ShardTrainerMixin.training_step

    def record_step(self, model, batch, *arguments):
        seen.append([] if batch.is_filler else batch.indices.tolist())
        return step(self, model, batch, *arguments)

    options |= {"use_cpu": True, "bf16": False, "num_train_epochs": 1, "disable_tqdm": True}
    paths = (str(Path(directory, child_name)) for child_name in (name, model, f"run-{name}"))
    with mock.patch.object(ShardTrainerMixin, "training_step", record_step):
        return example.main(*paths, size, **options), seen


if __name__ == "__main__":
    for name in EXAMPLES:
        _, seen = train(name, sys.argv[1], max_steps=2, save_steps=2)
        Path(sys.argv[1], f"{name}-{os.environ['RANK']}.json").write_text(json.dumps(seen))
