"""Compares DPO on stored reference log-probabilities with DPO on a live reference model."""

import shutil
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from trl import DPOConfig

from shardstream import InputError, Mix, Source
from shardstream.integrations.trl import ShardDPOTrainer
from tests.programs import trainer_parity as parity

NAMES = ["ref_chosen_logps", "ref_rejected_logps"]
PADDED = {"batch_size": 5}
PADDING_FREE = {"max_tokens": 60, "layout": {"padding_free": True}}


def copy_pairs(directory, destination):
    return shutil.copytree(directory / "preferences", destination)


def open_pairs(source, **options):
    # This truncates the longest pairs.
    return parity.open_dataset(None, "dpo", source, **{"max_length": 12} | (options or PADDED))


def make_trainer(directory, dataset, model="llama", eval_dataset=None, ref_model=None, **options):
    defaults = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    defaults |= {"max_steps": 3, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.05}
    defaults |= {"max_grad_norm": 0, "gradient_checkpointing": False}
    args = DPOConfig(**{"output_dir": str(directory / "run")} | defaults | options)
    return ShardDPOTrainer(
        str(directory / model), ref_model, args, train_dataset=dataset, eval_dataset=eval_dataset
    )


def check_parity(directory, first, second, limits, fill_options):
    """Train on a mix of `first` and `second`, with each value of `precompute_ref_log_probs`."""

    def run(**options):
        listed = [Source(first, indices=range(3, 9)), Source(second, indices=range(12))]
        train_mix = Mix({"list": listed, "rest": Source(first, indices=range(12, 24))})
        # On two ranks, the single pair needs a filler.
        eval_mix = Mix({"one": Source(first, indices=[0]), "rest": Source(second, indices=[9, 20])})
        trainer = make_trainer(
            directory,
            open_pairs(train_mix, **limits),
            eval_dataset={"mix": open_pairs(eval_mix, **limits)},
            **options,
        )
        logs = parity.train(trainer)
        metrics = trainer.evaluate()
        return trainer, logs, {key: metrics[key] for key in metrics if "loss" in key}

    live_trainer, expected_logs, expected_losses = run()
    assert live_trainer.ref_model is not None
    assert len(expected_losses) == 3
    for fills in fill_options:
        trainer, logs, losses = run(precompute_ref_log_probs=fills)
        assert trainer.ref_model is None
        assert trainer.args.precompute_ref_log_probs is fills
        parity.assert_same_updates(logs, expected_logs)
        assert losses == pytest.approx(expected_losses, abs=1e-5)


if __name__ == "__main__":
    directory, first, second = map(Path, sys.argv[1:])
    check_parity(directory, first, second, PADDING_FREE, [True])
    assert dist.get_world_size() == 2
    with pytest.raises(InputError, match="another model"):
        make_trainer(directory, open_pairs(Source(first, indices=[0])), "llama-reference")
