"""Train a tiny mBART for an epoch with label smoothing, then evaluate it by generating."""

import sys
from pathlib import Path

import torch
from transformers import MBartConfig, MBartForConditionalGeneration, Seq2SeqTrainingArguments

from shardstream import ShardDataset
from shardstream.integrations.transformers import ShardSeq2SeqTrainer

OPTIONS = {"max_tokens": 60}
RATE, SMOOTHING, ACCUMULATION, NEW_TOKENS = 0.5, 0.1, 2, 5


def make_tiny_mbart():
    torch.manual_seed(0)
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sides.items()}
    ids = {"decoder_start_token_id": 2, "forced_eos_token_id": None}
    config = MBartConfig(vocab_size=999, d_model=16, dropout=0.0, init_std=0.5, **ids, **sizes)
    return MBartForConditionalGeneration(config).double()


if __name__ == "__main__":
    train, valid, output_directory = sys.argv[1:]
    metric_inputs = []
    trainer = ShardSeq2SeqTrainer(
        model=make_tiny_mbart(),
        args=Seq2SeqTrainingArguments(
            output_directory,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            gradient_accumulation_steps=ACCUMULATION,
            label_smoothing_factor=SMOOTHING,
            predict_with_generate=True,
            generation_max_length=NEW_TOKENS + 1,
            save_strategy="no",
            use_cpu=True,
        ),
        train_dataset=ShardDataset(train, **OPTIONS),
        compute_metrics=lambda result: metric_inputs.append(result.predictions.tolist()) or {},
    )
    trainer.train()
    results = {"weights": trainer.model.state_dict()}
    for name, options in {"budget": OPTIONS, "filler": {"batch_size": 1}}.items():
        dataset = ShardDataset(valid, shuffle=False, **options)
        loss = trainer.evaluate(dataset)["eval_loss"]
        predicted = trainer.predict(dataset)
        assert metric_inputs[-2:] == [predicted.predictions.tolist()] * 2
        results[name] = loss, predicted.predictions.tolist(), predicted.label_ids.tolist()
    if trainer.is_world_process_zero():
        torch.save(results, Path(output_directory, "results.pt"))
    torch.distributed.destroy_process_group()
