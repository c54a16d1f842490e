"""shardstream's trainers, on padded and on padding-free batches."""

from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import TrainingArguments
from trl import DPOConfig, SFTConfig

from shardstream import BiEncoder, Causal, Preference, Seq2Seq, ShardDataset
from shardstream.integrations.sentence_transformers import ShardSentenceTransformerTrainer
from shardstream.integrations.transformers import ShardTrainer
from shardstream.integrations.trl import ShardDPOTrainer, ShardSFTTrainer
from tools.training_speed.settings import Settings

_LAYOUTS = {"seq2seq": Seq2Seq, "bi_encoder": BiEncoder, "sft": Causal, "dpo": Preference}


def open_dataset(
    workload: str, directory: Path, max_tokens: int, max_length: int, padding_free: bool
) -> Any:
    return ShardDataset(
        directory / "shards",
        layout=_LAYOUTS[workload](padding_free=padding_free),
        max_tokens=max_tokens,
        max_length=max_length,
    )


def build_trainer(settings: Settings, padding_free: bool) -> Any:
    workload = settings.workload
    dataset = open_dataset(
        workload, settings.data_directory, settings.max_tokens, settings.max_length, padding_free
    )
    arguments = settings.get_training_arguments()
    model = settings.build_model()
    if workload == "seq2seq":
        return ShardTrainer(model, TrainingArguments(**arguments), train_dataset=dataset)
    if workload == "bi_encoder":
        args = SentenceTransformerTrainingArguments(**arguments)
        loss = MultipleNegativesRankingLoss(model)
        return ShardSentenceTransformerTrainer(model, args, dataset, loss=loss)
    keywords = {"train_dataset": dataset, "processing_class": settings.tokenizer}
    if workload == "sft":
        return ShardSFTTrainer(model, SFTConfig(**arguments), **keywords)
    return ShardDPOTrainer(model, settings.build_model(), DPOConfig(**arguments), **keywords)
