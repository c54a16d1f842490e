import json

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from tokenizers import Tokenizer, models
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from shardstream import OptionError, ShardDataset, Source
from shardstream.integrations.sentence_transformers import ShardSentenceTransformerTrainer
from shardstream.integrations.transformers import ShardTrainer
from shardstream.integrations.trl import ShardDPOTrainer, ShardSFTTrainer
from tests.processes import ROOT, run_torchrun
from tests.programs import tuning
from tests.support import read_samples, write_samples

FIELDS = {
    "sft": ("src", "tgt"),
    "dpo": ("prompt", "chosen", "rejected"),
    "embeddings": ("src", "tgt", "negative"),
}
SIZES = {
    "vocab_size": 99,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
SAMPLES = 90


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("tuning"), np.random.default_rng(0)
    for name, fields in FIELDS.items():
        write_samples(
            directory / name,
            [{f: rng.integers(3, 99, rng.integers(2, 8)) for f in fields} for _ in range(SAMPLES)],
        )
    words = Tokenizer(models.WordLevel({str(n): n for n in range(99)}, "2"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    torch.manual_seed(0)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    for name, model in (
        ("llama", llama),
        ("bert", transformers.BertModel(transformers.BertConfig(**SIZES, **dropout))),
    ):
        model.save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)
    return directory


def make_trainers(name, directory, output_directory, dataset):
    """Yield the shardstream trainer, then its base class's trainer, each with a new model."""
    options = {
        "use_cpu": True,
        "bf16": False,
        "max_steps": 4,
        "logging_steps": 1,
        "learning_rate": 0.01,
    }
    options |= {
        "save_strategy": "no",
        "disable_tqdm": True,
        "accelerator_config": {"dispatch_batches": False},
    }
    texts, llama = (
        Dataset.from_dict({k: ["3"] for k in ("prompt", "chosen", "rejected", "text")}),
        str(directory / "llama"),
    )
    if name == "embeddings":
        variants = ((ShardSentenceTransformerTrainer, dataset), (SentenceTransformerTrainer, texts))
        for trainer_class, data in variants:
            model = SentenceTransformer(str(directory / "bert"))
            args = SentenceTransformerTrainingArguments(str(output_directory), **options)
            yield trainer_class(model, args, data, loss=MultipleNegativesRankingLoss(model))
        return
    config, *trainer_classes = {
        "sft": (SFTConfig, ShardSFTTrainer, SFTTrainer),
        "dpo": (DPOConfig, ShardDPOTrainer, DPOTrainer),
    }[name]
    texts = texts.select_columns("text") if name == "sft" else texts
    for trainer_class, data in zip(trainer_classes, (dataset, texts), strict=True):
        yield trainer_class(
            llama, args=config(str(output_directory), **options), train_dataset=data
        )


@pytest.mark.parametrize(
    ("name", "layout"),
    [("sft", "causal"), ("sft", "packed"), ("dpo", "preference"), ("embeddings", "bi_encoder")],
)
def test_losses_equal_those_of_the_base_class_on_the_same_batches(
    directory, tmp_path, name, layout
):
    def open_dataset():
        return ShardDataset(directory / name, layout=layout, max_length=16, max_tokens=96)

    def collect_losses(trainer):
        trainer.train()
        return [log["loss"] for log in trainer.state.log_history if "loss" in log]

    shard_trainer, base_trainer = make_trainers(name, directory, tmp_path, open_dataset())
    base_trainer.get_train_dataloader = lambda: [dict(batch) for batch in open_dataset()]
    shard_losses = collect_losses(shard_trainer)
    assert shard_losses == pytest.approx(collect_losses(base_trainer), rel=1e-4)
    assert len(set(shard_losses)) == 4
    assert np.isfinite(shard_trainer.evaluate(open_dataset())["eval_loss"])


def test_a_run_on_two_processes_resumes_on_one(directory):
    run_torchrun("tests/programs/tuning.py", directory, env={"PYTHONPATH": str(ROOT)})
    for name in FIELDS:
        before = [
            b for n in range(2) for b in json.loads((directory / f"{name}-{n}.json").read_text())
        ]
        _, after = tuning.train(name, directory)
        assert sorted(index for batch in before + after for index in batch) == list(range(SAMPLES))
        assert len(after) > 1


@pytest.mark.parametrize(
    ("family", "config_options"),
    [
        ("Lfm2", {"layer_types": ["conv"], "num_key_value_heads": 2}),
        ("Bloom", {}),
        ("Mamba", {}),
        ("GPT2", None),
    ],
)
def test_a_model_that_attends_across_packed_samples_raises(
    directory, tmp_path, family, config_options
):
    config = getattr(transformers, f"{family}Config")(**SIZES, **config_options or {})
    model = transformers.AutoModelForCausalLM.from_config(config)
    dataset = ShardDataset(directory / "sft", layout="packed", max_length=16, batch_size=2)
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=1, save_strategy="no")
    trainer = ShardTrainer(model, args, train_dataset=dataset)
    if config_options is None:
        assert trainer.train().global_step == 1
        return
    with pytest.raises(OptionError, match="see each other"):
        trainer.train()


@pytest.mark.parametrize(
    "option",
    [
        {"packing": True},
        {"max_length": 64},
        {"assistant_only_loss": True},
        {"pad_to_multiple_of": 8},
    ],
)
def test_options_for_preparing_samples_are_not_ignored(directory, tmp_path, option):
    dataset = ShardDataset(directory / "sft", layout="causal", batch_size=2)
    args = SFTConfig(str(tmp_path), use_cpu=True, bf16=False, **option)
    with pytest.raises(OptionError, match="does not apply"):
        ShardSFTTrainer(str(directory / "llama"), args, train_dataset=dataset)


def make_trl_config(config, output_directory, **options):
    quiet = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    return config(str(output_directory), **quiet, **options)


def select_model_metrics(logs):
    excluded = ("runtime", "per_second", "preparation_time", "epoch", "step")
    return {name: value for name, value in logs.items() if not name.endswith(excluded)}


def test_dpo_equals_trl_on_one_batch_of_all_pairs(directory, tmp_path):
    def run(trainer_class, dataset, **options):
        torch.manual_seed(1)
        reference = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
        options |= {"loss_type": ["sigmoid", "sft"], "max_steps": 1, "logging_steps": 1}
        args = make_trl_config(DPOConfig, tmp_path, **options)
        trainer = trainer_class(str(directory / "llama"), reference, args, train_dataset=dataset)
        metrics = trainer.evaluate(dataset)
        trainer.train()
        return select_model_metrics(metrics | trainer.state.log_history[-2])

    class TokenizedDPOTrainer(DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    rows = [
        {f"{name}_ids": ids for name, ids in s.items()} for s in read_samples(directory / "dpo")
    ]
    pair_count = 7
    sizes = {"per_device_train_batch_size": pair_count, "per_device_eval_batch_size": pair_count}
    expected = run(TokenizedDPOTrainer, Dataset.from_list(rows[:pair_count]), **sizes)
    assert {"eval_rewards/margins", "rewards/margins", "grad_norm"} <= expected.keys()
    source = Source(directory / "dpo", indices=range(pair_count))
    # Batches of unequal size, and then single pairs with two fillers.
    for limit in ({"batch_size": 5}, {"batch_size": 1, "step_multiple": pair_count + 2}):
        dataset = ShardDataset(source, layout="preference", **limit)
        actual = run(ShardDPOTrainer, dataset, gradient_accumulation_steps=len(dataset))
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("loss_type", ["aot", "aot_unpaired"])
def test_dpo_loss_that_depends_on_the_batch_raises(directory, tmp_path, loss_type):
    dataset = ShardDataset(directory / "dpo", layout="preference", batch_size=2)
    args = make_trl_config(DPOConfig, tmp_path, loss_type=["sigmoid", loss_type])
    with pytest.raises(OptionError, match=f"'{loss_type}' sorts"):
        ShardDPOTrainer(str(directory / "llama"), args=args, train_dataset=dataset)


def test_positional_arguments_follow_the_signature_of_the_base_trainer(directory, tmp_path):
    dataset = ShardDataset(directory / "dpo", layout="preference", batch_size=4)
    reference = transformers.AutoModelForCausalLM.from_pretrained(directory / "llama")
    args = make_trl_config(DPOConfig, tmp_path)
    trainer = ShardDPOTrainer(str(directory / "llama"), reference, args, None, dataset)
    assert trainer.ref_model is reference
    assert trainer.args is args
    assert trainer.train_dataset is dataset


def test_sft_counts_samples_and_tokens_without_padding(directory, tmp_path):
    def run(dataset):
        options = {"num_train_epochs": 1, "include_num_input_tokens_seen": "non_padding"}
        args = make_trl_config(SFTConfig, tmp_path, **options)
        trainer = ShardSFTTrainer(str(directory / "llama"), args, train_dataset=dataset)
        return trainer.evaluate(dataset), trainer.train().metrics

    samples = read_samples(directory / "sft")
    token_count = sum(len(sample["src"]) + len(sample["tgt"]) for sample in samples)
    packed = ShardDataset(directory / "sft", layout="packed", max_length=17, batch_size=16)
    evaluation, training = run(packed)
    assert training["num_tokens"] == training["num_input_tokens_seen"] == token_count
    sample_count = training["train_samples_per_second"] * training["train_runtime"]
    assert sample_count == pytest.approx(SAMPLES, rel=0.02)
    step_count = evaluation["eval_steps_per_second"] * evaluation["eval_runtime"]
    assert step_count == pytest.approx(len(packed), rel=0.05)
    expected, _ = run(ShardDataset(directory / "sft", layout="causal", batch_size=SAMPLES))
    assert select_model_metrics(evaluation) == pytest.approx(select_model_metrics(expected))
